"""A quantized Llama 4 block routes only the chosen tokens, wherever that gives its own result."""

import copy
import pickle

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import tightbit as tb
from support import checkpoint_samples as samples
from support.mixture_samples import mixture
from support.round_trip import assert_near, expanded

BLOCK = "model.layers.0.feed_forward"
HIDDEN, TOKENS = 64, 96


def llama4(count=8, k=2):
    model = mixture("llama4_text", num_local_experts=count, num_experts_per_tok=k)
    model.get_submodule(BLOCK).router.weight.normal_(0, 0.2)
    return model


def blocks(original):
    """The quantized one, and the model's own with the same values."""
    model = tb.quantize_model(copy.deepcopy(original), "int8", activations=None)
    return model.get_submodule(BLOCK), expanded(original, model).get_submodule(BLOCK)


def assert_same_outputs(ours, theirs, device="cpu"):
    x = torch.randn(2, 7, HIDDEN)
    for found, expected in zip(ours(x.to(device)), theirs(x), strict=True):
        assert_near(found.cpu(), expected, 1e-4, "block")


def largest_allocation(block):
    """It sees the ops' workspace too."""
    x = torch.randn(1, TOKENS, HIDDEN)
    block(x)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        block(x)
    events = seen.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def is_routed(block):
    """Whether it takes less than a copy of the tokens for each of 64 experts."""
    return largest_allocation(block) < 64 * TOKENS * HIDDEN * 4


@pytest.mark.parametrize("k", [1, 2, 8])
def test_it_gives_the_result_of_the_models_own_block(device, k):
    ours, theirs = blocks(llama4(k=k))
    ours.to(device)
    assert isinstance(ours, type(theirs))
    assert_same_outputs(ours, theirs, device)
    ours.router.top_k = theirs.router.top_k = 3
    assert_same_outputs(ours, theirs, device)


def test_its_memory_grows_with_k_and_not_with_the_experts():
    few, many = (blocks(llama4(count, 1)) for count in (4, 64))
    assert largest_allocation(many[1]) >= 16 * largest_allocation(few[1])
    assert largest_allocation(many[0]) <= 1.1 * largest_allocation(few[0])
    assert is_routed(many[0]) and not is_routed(many[1])


def test_it_is_routed_by_every_way_in(tmp_path):
    original = llama4(64, 1)
    original.save_pretrained(tmp_path / "floats")
    model = tb.quantize_model(original, "int8")
    model(samples.TOKENS, output_hidden_states=True)
    tb.save(model, tmp_path / "saved")
    block = model.get_submodule(BLOCK)
    plain = tb.load(tmp_path / "saved").get_submodule(BLOCK)
    for each in (
        block,
        copy.deepcopy(block),
        pickle.loads(pickle.dumps(plain)),
        tb.load(tmp_path / "saved", experts_device="cpu").get_submodule(BLOCK),
        samples.load_as(tmp_path / "floats", "int8").get_submodule(BLOCK),
        tb.quantize_model(tb.load(tmp_path / "floats").get_submodule(BLOCK), "int8"),
    ):
        assert is_routed(each)


def test_it_is_routed_under_accelerates_hooks():
    accelerate = pytest.importorskip("accelerate")
    original = llama4(64, 1)
    model = accelerate.cpu_offload(copy.deepcopy(original), "cpu")
    block = tb.quantize_model(model, "int8", activations=None).get_submodule(BLOCK)
    assert is_routed(block)
    assert_same_outputs(block, blocks(original)[1])


def every_expert(module, args, output):
    return output[1].sigmoid(), output[1]


def without_the_first_expert(module, args, output):
    return output.index_fill(0, torch.arange(len(output) // module.num_experts), 0)


def soft_router(block):
    class Soft(type(block.router)):
        def forward(self, x):
            return every_expert(self, x, super().forward(x))

    block.router.__class__ = Soft


def patched_router(block):
    own = block.router.forward
    block.router.forward = lambda x: every_expert(block.router, x, own(x))


def subclassed(before=lambda block, x: x, after=lambda out: out):
    def change(block):
        class Other(type(block)):
            def forward(self, x):
                out, logits = super().forward(before(self, x))
                return after(out), logits

        block.__class__ = Other

    return change


@pytest.mark.parametrize("is_early", [True, False], ids=["before quantizing", "after"])
@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.router.register_forward_hook(every_expert),
        lambda block: block.experts.register_forward_hook(without_the_first_expert),
        soft_router,
        patched_router,
        subclassed(after=lambda out: 1.01 * out),
        subclassed(before=lambda block, x: x.clamp(-2, 2)),
        subclassed(before=lambda block, x: x * (1 + block.training)),
    ],
)
def test_a_block_that_computes_something_else_keeps_doing_so(change, is_early):
    original = llama4().train()
    theirs = blocks(original)[1]
    ours = original.get_submodule(BLOCK)
    if is_early:
        change(ours)
    tb.quantize_model(original, "int8", activations=None)
    if not is_early:
        change(ours)
    change(theirs)
    assert_same_outputs(ours, theirs)


def test_a_copy_keeps_a_later_subclass():
    ours, theirs = blocks(llama4())
    for block in (ours, theirs):
        subclassed(after=lambda out: 2 * out)(block)
    assert_same_outputs(copy.deepcopy(ours), theirs)


@pytest.mark.parametrize("part", ["", "router"])
def test_a_later_patch_of_the_class_counts(monkeypatch, part):
    ours, theirs = blocks(llama4())
    kind = type(theirs.get_submodule(part))
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: tuple(y + 1 for y in own(self, x)))
    assert_same_outputs(ours, theirs)


@torch.no_grad()
def test_it_compiles_under_the_hooks_of_transformers():
    model = tb.quantize_model(llama4(64, 1), "int8")
    model(samples.TOKENS, output_hidden_states=True)
    block, x = model.get_submodule(BLOCK), torch.randn(1, 5, HIDDEN)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert compiled(x)[0].equal(block(x)[0]) and is_routed(compiled)


def test_float_experts_may_be_put_back():
    ours, theirs = blocks(llama4())
    ours.experts = theirs.experts
    assert_same_outputs(ours, theirs)
