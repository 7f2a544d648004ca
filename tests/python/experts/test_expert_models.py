"""A module of float experts is replaced only by one that computes the same."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import gelu, mish, silu

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import assert_same_logits, layers_of
from support.mixture_samples import EXPERTS, mixture
from support.round_trip import assert_near, expanded

COUNT, HIDDEN, WIDTH = 4, 64, 32


class Experts(torch.nn.Module):
    """Nothing but its behaviour says what it is."""

    def __init__(self, gate, after=None):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(4 * torch.randn(COUNT, 2 * WIDTH, HIDDEN))
        self.down_proj = torch.nn.Parameter(torch.randn(COUNT, HIDDEN, WIDTH))
        self.gate, self.after = gate, after

    def _apply_gate(self, projected):
        return self.gate(*projected.chunk(2, -1))

    def forward(self, x, ids, weights):
        hidden = self._apply_gate(torch.einsum("th,tknh->tkn", x, self.gate_up_proj[ids]))
        out = torch.einsum("tki,tkhi->tkh", hidden, self.down_proj[ids])
        return ((out if self.after is None else self.after(out)) * weights[..., None]).sum(1)


def swiglu(g, u):
    return silu(g) * u


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (swiglu, tb.Activation()),
        (lambda g, u: swiglu(g.float(), u.float()), tb.Activation()),
        (lambda g, u: gelu(g) * u, tb.Activation("gelu")),
        (lambda g, u: gelu(g, approximate="tanh") * u, tb.Activation("gelu_tanh")),
        (lambda g, u: g.relu().square() * u, tb.Activation("relu2")),
        (lambda g, u: g * (1.702 * g).sigmoid() * (u + 1), tb.Activation(alpha=1.702, up_offset=1)),
        (lambda g, u: swiglu(g.clamp(max=1e5), u.clamp(-1e5, 1e5)), tb.Activation(limit=1e5)),
        (
            lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7),
            tb.Activation(limit=7, limits_result=True),
        ),
        (lambda g, u: swiglu(g.clamp(max=50), u), None),
        (lambda g, u: swiglu(g, u.clamp(min=-1e6)), None),
        (lambda g, u: swiglu(g.clamp(-7, 7), u.clamp(-7, 7)), None),
        (lambda g, u: swiglu(g, u) * 1.001, None),
        (lambda g, u: swiglu(u, g), None),
        (lambda g, u: swiglu(g, u.flip(-1)), None),
        (lambda g, u: mish(g) * u, None),
    ],
)
def test_an_activation_is_fused_only_if_it_is_equal(gate, expected):
    module = Experts(gate).requires_grad_(False)
    layer = tb.nn.Experts.from_float(module, "int8", activations=None)
    assert layer.activation == expected or (expected is None and "own" in repr(layer))
    for name in ("gate_up_proj", "down_proj"):
        module.get_parameter(name).copy_(layer.get_submodule(name).weight.dequantize())
    x, (weights, ids) = torch.randn(9, HIDDEN), torch.rand(9, COUNT).topk(2)
    assert_near(layer(x, ids, weights), module(x, ids, weights), 1e-4, "forward")


@pytest.mark.parametrize(
    "after",
    [
        lambda out: out * out.square().mean(-1, keepdim=True).rsqrt(),
        lambda out: out.clamp(-1e4, 1e4),
        lambda out: 1.01 * out,
    ],
)
def test_a_forward_that_does_more_is_refused_before_any_change(after):
    parts = {"layer": torch.nn.Linear(64, 64), "experts": Experts(swiglu, after)}
    model = torch.nn.ModuleDict(parts)
    with pytest.raises(ValueError, match=r"computes something other.*name 'experts' in skip"):
        tb.quantize_model(model, "int8")
    assert dict(model.items()) == parts
    assert list(layers_of(tb.quantize_model(model, "int8", skip="experts"))) == ["layer"]


def test_other_modules_that_cannot_be_replaced():
    with pytest.raises(ValueError, match="from_float: a Linear has no 3-D parameters"):
        tb.nn.Experts.from_float(torch.nn.Linear(4, 4), "int8")
    with pytest.raises(ValueError, match=r"use nn\.Experts\.from_float"):
        tb.quantize_model(Experts(swiglu), "int8")
    first, second = Experts(swiglu), Experts(swiglu)
    second.down_proj = first.down_proj
    with pytest.raises(ValueError, match="tied to another module's"):
        tb.quantize_model(torch.nn.ModuleList([first, second]), "int8")
    first.forward = lambda *inputs: 2 * Experts.forward(first, *inputs)
    with pytest.raises(ValueError, match="has been replaced"):
        tb.nn.Experts.from_float(first, "int8")


def test_a_module_under_two_names_stays_one():
    model = tb.quantize_model(torch.nn.ModuleList([Experts(swiglu)] * 2), "int8")
    assert model[0] is model[1] and isinstance(model[0], tb.nn.Experts)


def test_a_model_with_an_activation_of_its_own(tmp_path):
    original = mixture("mixtral", hidden_act="mish")
    model = tb.quantize_model(copy.deepcopy(original), "int8", activations=None)
    assert not isinstance(model.get_submodule(EXPERTS).activation, tb.Activation)
    tb.save(model, tmp_path)
    pickled = pickle.dumps(model.get_submodule(EXPERTS))
    assert len(pickled) < original.get_submodule(EXPERTS).gate_up_proj.nbytes
    model.set_submodule(EXPERTS, pickle.loads(pickled))
    for each in (model, copy.deepcopy(model), tb.load(tmp_path)):
        assert_same_logits(each, expanded(original, model))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"activations": "nvfp4"}, (None, None)),
        ({"activations": "int8", "activation_block": "tensor"}, ("int8", "row")),
        ({"activations": "fp8_e4m3", "activation_block": (16, 32)}, ("fp8_e4m3", (1, 32))),
        ({"activations": "mxfp8", "round_weights": True}, ("mxfp8", None)),
    ],
)
def test_options_that_experts_cannot_take(tmp_path, options, expected):
    model = tb.quantize_model(mixture("mixtral"), "nvfp4", **options)
    tb.save(model, tmp_path)
    for each in (model, tb.load(tmp_path)):
        down = each.get_submodule(EXPERTS).down_proj
        assert (down.activations, down.activation_block) == expected
        assert each.get_submodule(samples.FIRST).activations == options["activations"]
        assert samples.logits_of(each).isfinite().all()


def test_gate_and_up_share_one_global_scale_for_each_expert():
    experts = tb.quantize_model(mixture("qwen3_moe"), "nvfp4").get_submodule(EXPERTS)
    scales = experts.gate_up_proj.weight.unpack().global_scale
    assert scales.shape == (4, 1, 1) and len(scales.unique()) == 4


def test_experts_are_quantized_whole_or_not_at_all():
    model = tb.quantize_model(mixture("mixtral"), "int8", skip="layers.0.mlp.experts.down_proj")
    assert [type(layer.mlp.experts) is tb.nn.Experts for layer in model.model.layers] == [0, 1]
    with pytest.warns(UserWarning, match=r"floats for 4 of 12 layers \(\S+gate_up_proj"):
        model = tb.quantize_model(mixture("mixtral", intermediate_size=48), "mxfp4")
    assert not any(isinstance(module, tb.nn.Experts) for module in model.modules())
    with pytest.warns(UserWarning, match="falls back to q5_0"):
        model = tb.quantize_model(mixture("mixtral", intermediate_size=256), "q4_k")
    formats = [layer.weight.format for layer in model.get_submodule(EXPERTS).children()]
    assert formats == ["q5_0", "q4_k"]


def test_the_new_module_keeps_what_was_attached_to_the_old():
    model, seen = mixture("gpt_oss").train(), []
    old = model.get_submodule(EXPERTS)
    old.register_forward_hook(lambda module, *_: seen.append(module))
    old.note = "kept"
    new = tb.quantize_model(model, "mxfp4").get_submodule(EXPERTS)
    model(samples.TOKENS)
    assert seen == [new] and new.note == "kept" and new.down_proj.training
    assert new.down_proj.bias is old.down_proj_bias


def test_a_model_on_the_meta_device_takes_a_state_dict():
    expected = tb.quantize_model(mixture("gpt_oss"), "nvfp4")
    model = mixture("gpt_oss")
    model.get_submodule(EXPERTS).to("meta")
    tb.quantize_model(model, "nvfp4").load_state_dict(expected.state_dict(), assign=True)
    assert_same_logits(model, expected, 0)


def test_trained_biases_resume_from_the_saved_tensors(tmp_path):
    trained, model = (tb.quantize_model(mixture("gpt_oss"), "mxfp4") for _ in range(2))
    trained.get_submodule(EXPERTS).gate_up_proj.bias += 1
    trained.save_pretrained(tmp_path)
    model.load_state_dict(samples.stored_tensors(tmp_path), strict=False)
    assert_same_logits(model, trained, 0)


def test_experts_that_the_configuration_does_not_describe_are_not_saved(tmp_path):
    model = tb.quantize_model(mixture("gpt_oss"), "mxfp4")
    model.get_submodule(EXPERTS).activation = tb.Activation(gate="even_rows")
    with pytest.raises(ValueError, match=r"experts', the model differs from the one"):
        tb.save(model, tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text"])
def test_gradients_match_those_of_the_float_twin(kind):
    model = tb.quantize_model(mixture(kind), "int8", activations=None)
    found = []
    for each in (model, expanded(mixture(kind), model)):
        inputs = torch.randn(1, 8, HIDDEN, generator=torch.manual_seed(0)).requires_grad_()
        each(inputs_embeds=inputs, labels=samples.TOKENS).loss.backward()
        found.append(inputs.grad)
    assert_near(*found, 1e-4, "gradient")


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text"])
@torch.no_grad()
def test_a_mixture_compiles_to_one_graph(kind):
    layer = tb.quantize_model(mixture(kind), "int8").model.layers[0]
    block, x = getattr(layer, "mlp", None) or layer.feed_forward, torch.randn(1, 5, HIDDEN)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert compiled(x)[0].equal(block(x)[0])
