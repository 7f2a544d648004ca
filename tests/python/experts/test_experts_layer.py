"""`nn.Experts` and `nn.GroupedLinear` as torch modules."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save

import tightbit as tb
from support import experts
from support.comparisons import assert_same_bits, assert_same_quantized
from support.experts import assert_block, routing

E, H, WIDTH = 4, 64, 32


def layer_of(format="nvfp4", dtype=torch.float32, activations="auto", **options):
    parts = [
        tb.nn.GroupedLinear.from_float(
            (torch.randn(E, n, k) / k**0.5).to(dtype),
            format,
            bias=torch.randn(E, n).to(dtype),
            activations=activations,
        )
        for n, k in [(2 * WIDTH, H), (H, WIDTH)]
    ]
    return tb.nn.Experts(*parts, **options)


def inputs(device="cpu", tokens=5):
    return torch.randn(tokens, H, device=device), *routing(tokens, E, 2, device)


def expected_of(layer, x, *chosen):
    first, second = layer.gate_up_proj, layer.down_proj
    values = (part.weight.dequantize().double() for part in (first, second))
    return experts.block(x, *values, *chosen, gate_up_bias=first.bias, down_bias=second.bias)


@pytest.mark.parametrize("format", ["nvfp4", "int8", "fp8_e4m3", "q4_0"])
def test_it_is_moe_with_the_default_activations(device, format):
    layer, (x, *chosen) = layer_of(format).to(device), inputs(device)
    first, second = layer.gate_up_proj, layer.down_proj
    options = {"gate_up_bias": first.bias, "down_bias": second.bias, "activations": "auto"}
    expected = tb.moe(x, first.weight, second.weight, *chosen, **options)
    assert_same_bits(layer(x, *chosen), expected)


def test_each_expert_has_a_global_scale_of_its_own():
    floats = torch.randn(2, 16, 32) * torch.tensor([1e-6, 1e6]).view(2, 1, 1)
    values = tb.nn.GroupedLinear.from_float(floats, "nvfp4").weight.dequantize()
    for ours, given in zip(values, floats, strict=True):
        assert_same_bits(ours, tb.quantize(given, "nvfp4", scale_rule="mse").dequantize())


@pytest.mark.parametrize("format", ["nvfp4", "int4", "q8_0"])
def test_its_state_survives_files_copies_and_the_meta_device(device, format):
    options = {"activation": tb.Activation(limit=1), "expert_map": [3, -1, 0, 1]}
    layer, given = layer_of(format, **options).to(device), inputs(device)
    expected, state = layer(*given), load(save(layer.state_dict()))
    other = layer_of(format, **options).to(device)
    other.load_state_dict(state)
    empty = layer_of(format, **options).to("meta")
    assert empty(*(t.to("meta") for t in given)).shape == expected.shape
    empty.load_state_dict(state, assign=True)
    torch.save(layer, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (
        other,
        empty.to(device),
        saved,
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
    ):
        assert_same_bits(twin(*given), expected)


def test_casting_and_moving_keep_the_codes(device):
    layer = layer_of()
    before = layer.down_proj.weight.unpack()
    layer.to(device, torch.bfloat16)
    weight = layer.down_proj.weight
    assert (weight.shape, weight.dtype) == ((E, H, WIDTH), torch.bfloat16)
    assert_same_quantized(weight.unpack(), before)
    assert_same_bits(weight[2].T.clone(), before.dequantize(torch.bfloat16)[2].T)


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8_e4m3"])
def test_a_write_to_one_expert_leaves_the_others(device, format):
    layer = layer_of(format, torch.float16, activations=None).to(device).float()
    weight, new = layer.down_proj.weight, torch.randn(H, WIDTH, device=device) * 100
    before = weight.dequantize()
    weight[1] = new
    assert_same_bits(weight.dequantize()[[0, 2, 3]], before[[0, 2, 3]])
    assert (weight[1] - new).norm() < 0.12 * new.norm()
    given = inputs(device)
    assert_block(layer(*given), expected_of(layer, *given))


def test_hooks_on_a_projection_are_called():
    layer, given = layer_of(activations=None), inputs()
    with torch.no_grad():
        expected = expected_of(layer, *given)
        layer.down_proj.register_forward_hook(lambda module, arguments, out: -out)
        assert_block(-layer(*given), expected)


def test_floats_may_stand_in_for_a_weight():
    layer, given = layer_of(activations=None), inputs()
    floats = layer.down_proj.weight.dequantize().requires_grad_()
    out = torch.func.functional_call(layer, {"down_proj.weight": floats}, given)
    assert_block(out, expected_of(layer, *given))
    assert torch.autograd.grad(out.sum(), floats)[0].any()


def test_autocast_sets_the_dtype(device):
    layer, (x, *chosen) = layer_of().to(device), inputs(device)
    with torch.no_grad():
        expected = layer(x.bfloat16(), *chosen)
        with torch.autocast(device, torch.bfloat16):
            assert_same_bits(layer(x, *chosen), expected)


def test_it_compiles_and_exports(device):
    layer, given = layer_of(expert_map=[1, 0, -1, 2]).to(device), inputs(device)
    with torch.no_grad():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(*given), layer(*given))
    exported = torch.export.export(layer, given).module()
    x = given[0].requires_grad_()
    outs = [module(x, *given[1:]) for module in (exported, layer)]
    assert_same_bits(*outs)
    assert_same_bits(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


def test_a_write_before_the_backward_is_an_error():
    layer, (x, *chosen) = layer_of(), inputs()
    out = layer(x.requires_grad_(), *chosen)
    layer.down_proj.weight.mul_(0.75)
    with pytest.raises(RuntimeError, match="written to before its backward"):
        out.sum().backward()


def test_bad_parts_are_refused():
    gate_up, down = (tb.quantize(torch.randn(E, n, k), "int8") for n, k in [(64, H), (H, 32)])
    with pytest.raises(ValueError, match=r"got \[4, 64, 32\] for gate_up and \[4, 64, 64\] for"):
        tb.nn.Experts(down, gate_up)
    with pytest.raises(ValueError, match="integers from -1 to 3"):
        tb.nn.Experts(gate_up, down, expert_map=[0, 4])
    with pytest.raises(ValueError, match="scales of its own"):
        tb.nn.GroupedLinear(down, activations="nvfp4")
    with pytest.raises(ValueError, match=r"bias must have shape \[4, 64\]"):
        tb.nn.GroupedLinear(down, torch.randn(H))
    with pytest.raises(TypeError, match="use from_float"):
        tb.nn.GroupedLinear(torch.randn(E, H, 32))
