"""Experts on another device than their model, or divided among ranks, give the same logits."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tightbit as tb
from support import checkpoint_samples as samples
from support import expert_ranks
from support.checkpoint_samples import assert_same_files, assert_same_logits, load_as, refused
from support.mixture_samples import EXPERTS, mixture, write_separate
from support.ranks import run_ranks
from tightbit.checkpoints._experts_device import exchange_activations
from tightbit.checkpoints._load import build_model
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._open import open_checkpoint

FAMILIES = [
    ("qwen3_moe", "nvfp4"),
    ("gpt_oss", "mxfp4"),
    ("llama4_text", "int8"),
    ("mixtral", None),
]
RANKS = ["qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3", "uneven", "ordered", "apart"]


def saved(folder, kind, format, **changes):
    model = mixture(kind, **changes)
    if format is None:
        model.save_pretrained(folder)
    else:
        tb.save(tb.quantize_model(model, format, activations=None), folder)
    return folder


def devices_of(model):
    """Those of the experts' tensors, and those of all others."""
    found = {True: set(), False: set()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        found[".experts." in name].add(tensor.device.type)
    return found[True], found[False]


@pytest.mark.parametrize(("kind", "format"), FAMILIES)
def test_experts_on_the_cpu_give_the_logits_of_one_device(tmp_path, device, kind, format):
    folder = saved(tmp_path / "saved", kind, format)
    model, expected = tb.load(folder, device=device, experts_device="cpu"), tb.load(folder)
    assert devices_of(model) == ({"cpu"}, {device})
    assert_same_logits(model, expected)
    tokens = model.generate(samples.TOKENS.to(device), max_new_tokens=2, min_new_tokens=2)
    assert tokens.shape == (1, 10)
    if format is not None:
        tb.save(model, tmp_path / "again")
        assert_same_files(tmp_path / "again", folder)
    assert_same_logits(model.cpu(), expected)


@pytest.mark.parametrize(("kind", "format"), FAMILIES[:3])
def test_a_whole_mixture_on_one_device(tmp_path, device, kind, format):
    folder, floats = saved(tmp_path / "saved", kind, format), saved(tmp_path / "floats", kind, None)
    config = tb.TightbitConfig(format, activations=None)
    quantized = samples.from_pretrained(floats, quantization_config=config, device_map=device)
    for model in (tb.load(folder, device=device), quantized):
        assert devices_of(model) == ({device}, {device})
        assert_same_logits(model, tb.load(folder))
        tb.save(model, tmp_path / "again", force=True)
        assert_same_files(tmp_path / "again", folder)


@pytest.mark.parametrize(("kind", "format"), FAMILIES)
def test_only_the_experts_go_to_their_device(tmp_path, kind, format):
    """The meta device stands in for another."""
    location = Location(saved(tmp_path, kind, format))
    cpu, meta = torch.device("cpu"), torch.device("meta")
    model = build_model(location, open_checkpoint(location), cpu, torch.float32, None, None, meta)
    assert devices_of(model) == ({"meta"}, {"cpu"})


def test_activations_go_to_the_experts_and_come_back():
    """Fake tensors check devices as real ones do, and need no GPU."""
    with FakeTensorMode():
        module = torch.nn.Bilinear(4, 4, 4)
        exchange_activations(module)
        x = torch.empty(2, 4, device="cuda:0")
        assert module.requires_grad_(False)(x, input2=x).device == x.device


def test_experts_device_is_never_ignored(tmp_path):
    samples.write(tmp_path, "w8a8")
    assert "experts_device needs a model whose experts" in refused(tmp_path, experts_device="cpu")
    assert "not with device_map" in refused(tmp_path, experts_device="cpu", device_map="auto")
    assert "must be the CPU or CUDA" in refused(tmp_path, experts_device="meta")


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_a_device_map_offloads_experts(tmp_path, kind):
    pytest.importorskip("accelerate")
    floats = saved(tmp_path / "floats", kind, None)
    expected = tb.quantize_model(tb.load(floats), "mxfp4", activations=None)
    tb.save(expected, tmp_path / "saved")
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.norm", "lm_head")
    places = dict.fromkeys(parts, "cpu") | {"model.layers.0": "disk"}
    where = {"device_map": places, "offload_folder": tmp_path / "offload"}
    config = tb.TightbitConfig("mxfp4", activations=None)
    loads = [
        lambda: samples.from_pretrained(floats, quantization_config=config, **where),
        lambda: load_as(tmp_path / "saved", **where),
        lambda: tb.quantize_model(
            samples.from_pretrained(floats, **where), "mxfp4", activations=None
        ),
    ]
    for index, load in enumerate(loads):
        model = load()
        assert_same_logits(model, expected)
        assert model.get_submodule(EXPERTS).down_proj.weight.is_meta
        model.save_pretrained(tmp_path / str(index))
        assert_same_files(tmp_path / str(index), tmp_path / "saved")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One start of the ranks serves all the tests."""
    folder = tmp_path_factory.mktemp("ranks")
    # Half of an expert's width is no whole number of blocks.
    saved(folder / "qwen3_moe", "qwen3_moe", "mxfp4", moe_intermediate_size=96)
    saved(folder / "gpt_oss", "gpt_oss", "mxfp4")
    saved(folder / "llama4_text", "llama4_text", "int8")
    saved(folder / "deepseek_v3", "deepseek_v3", "nvfp4")
    saved(folder / "uneven", "granitemoe", "q8_0", num_local_experts=5)
    saved(folder / "apart", "olmoe", "int8")
    saved(folder / "too-few", "mixtral", "int8", num_local_experts=1, num_experts_per_tok=1)
    write_separate(folder / "ordered", "gptq-ordered", mixture("mixtral"))
    run_ranks(expert_ranks, folder)
    return folder


@pytest.mark.parametrize("case", RANKS)
def test_ranks_hold_whole_experts_and_agree_with_one_process(folder, case):
    whole = expert_ranks.observe(folder / case)
    first, second = (torch.load(folder / f"{rank}.pt")[case] for rank in range(2))
    assert torch.equal(first["logits"], second["logits"])
    # The matmul's bound at K = 128, as a share of the largest value.
    bound = (128 + 8) * 2**-23
    for part in (first, second):
        for name in ("logits", "gradient"):
            tolerance = bound * whole[name].abs().max()
            torch.testing.assert_close(part[name], whole[name], rtol=0, atol=tolerance)
        assert torch.equal(part["tokens"], whole["tokens"])
    assert whole["stacks"]
    for ours, theirs, both in zip(first["stacks"], second["stacks"], whole["stacks"], strict=True):
        assert len(ours) == 2 and torch.cat([ours, theirs]).equal(both)


@pytest.mark.parametrize(
    ("case", "expected"),
    [("too-few", "has 1 experts, for 2 ranks"), ("saved", "is sharded over a device_mesh")],
)
def test_what_cannot_be_divided_or_saved_is_refused_on_every_rank(folder, case, expected):
    for rank in range(2):
        assert expected in torch.load(folder / f"{rank}.pt")[case]
