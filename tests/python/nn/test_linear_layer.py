import copy
import io
import json
import pickle

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits, assert_same_quantized
from tightbit._native import targets
from tightbit._native.library import ops

K, N = 200, 24


def make_layer(kind="int8+zp", device="cpu", **options):
    w = samples.operand(kind, (N, K), (1, 128), global_scale=True, device=device)
    return tb.nn.Linear(w, torch.randn(N).to(device), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"activations": None},
        {"activations": "int8"},
        {"activations": "fp8_e5m2", "activation_block": (1, 64)},
        {"activations": "int8", "activation_block": "tensor"},
        {"activations": "int8", "activation_block": (2, 64)},
        {"activations": "int8", "activation_scale": 0.03},
    ],
    ids=str,
)
def test_equals_linear(device, options):
    w, bias = samples.operand("int8", (N, K), device=device), torch.randn(N).to(device)
    packed = tb.pack(w, activations=options["activations"])
    x = torch.randn(2, 3, K).to(device, torch.bfloat16)
    for weight in (w, packed, tb.pack(w)):
        layer = tb.nn.Linear(weight, bias, **options)
        assert (layer.in_features, layer.out_features) == (K, N)
        assert layer.activations == options["activations"]
        assert_same_quantized(layer.weight.unpack(), w)
        assert_same_bits(layer(x), tb.linear(x, packed, bias, **options))
        # The general op, which a gradient needs, agrees with the direct one.
        assert_same_bits(layer(x.detach().requires_grad_()), layer(x))
        q = tb.quantize(x, "int8")
        assert_same_bits(layer(q), tb.linear(q, packed, bias))


def test_bad_input_is_named():
    layer = make_layer()
    for x, value in [(torch.ones(2, 7), "7"), (torch.ones(2, K).char(), "int8"), (None, "None")]:
        with pytest.raises((TypeError, ValueError), match=f"tightbit.linear.*{value}"):
            layer(x)


def test_a_bias_that_is_computed_is_used():
    layer, x = make_layer(), torch.randn(2, K)
    expected = tb.linear(x, layer.weight, layer.bias.tanh(), activations=layer.activations)
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.Tanh())
    with torch.no_grad():
        assert_same_bits(layer(x), expected)


def test_the_layers_cached_call_has_a_fake_kernel(device):
    layer, x = make_layer().to(device), torch.randn(2, 3, K).to(device, torch.float16)
    buffer, descriptor, scale = layer.weight._storage.calls[False]
    arguments = (x, buffer, descriptor, layer.bias.detach(), scale)
    results = torch.library.opcheck(ops.linear.default, arguments, test_utils="test_faketensor")
    assert results == {"test_faketensor": "SUCCESS"}


def test_takes_its_input_by_torchs_name():
    layer, x = make_layer(), torch.randn(2, K)
    assert_same_bits(layer(input=x), layer(x))


@pytest.mark.parametrize("name", ["activations", "activation_block", "activation_scale"])
def test_what_the_packing_depends_on_is_read_only(name):
    with pytest.raises(AttributeError):
        setattr(make_layer(), name, torch.ones(1))


def test_auto_follows_the_documented_rule(backend):
    def auto(format, block="row", **options):
        w = samples.operand(format, (N, 256), block, device=backend.device)
        layer = tb.nn.Linear(w, **options)
        return layer.activations, layer.activation_block

    fp8 = "fp8_e4m3" if "fp8_mma" in targets.built_targets(backend.device)[backend.target] else None
    on_cpu = backend.device == "cpu"
    for choice in (auto("int8"), auto("int8", "tensor"), auto("int8", (128, 128))):
        assert choice == (("int8", (1, 32)) if on_cpu else ("auto", None))
    for choice in (auto("fp8_e4m3"), auto("fp8_e4m3", (128, 128)), auto("int8+zp")):
        assert choice == (None if on_cpu else "auto", None)
    assert auto("int8", activation_scale=0.1) == ("int8", None)
    assert auto("int8", activation_block="row") == ("int8", "row")
    assert auto("fp8_e4m3", activation_scale=0.1) == (fp8, None)
    assert auto("int8", (1, 32)) == auto("fp8_e5m2") == auto("fp8_e4m3fnuz") == (None, None)


def test_auto_for_low_bit_weights(device):
    def auto(format, block=(1, 128)):
        layer = tb.nn.Linear(samples.operand(format, (N, 256), block, device=device))
        return layer.activations, layer.activation_block

    others = (auto("int4", (1, 32)), auto("int4", "row"))
    for choice in (*others, *map(auto, (*oracle.FOUR_BIT, *oracle.GGUF))):
        assert choice == (("int8", (1, 32)) if device == "cpu" else (None, None))
    assert auto("mxfp8") == (None, None)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("int4+zp", {"activations": None}),
        ("int4", {"activations": "int8"}),
        ("nvfp4", {"activations": "nvfp4", "activation_scale": 0.002}),
        ("nvfp4", {"activations": "nvfp4", "activation_block": (1, 16)}),
        ("mxfp4", {"activations": "fp8_e4m3"}),
        ("mxfp8", {"activations": "mxfp8"}),
    ],
    ids=str,
)
@torch.no_grad()
def test_low_bit_layers_equal_linear_and_survive_their_state_dict(device, kind, options):
    def weight():
        w = samples.operand(kind, (N, 256), (1, 128), device=device)
        return samples.with_column_order(w) if kind == "int4" else w

    w, x = weight(), torch.randn(2, 3, 256).to(device, torch.bfloat16)
    expected = tb.linear(x, tb.pack(w, activations=options["activations"]), **options)
    layer, other = (tb.nn.Linear(each, **options) for each in (w, weight()))
    state = layer.bfloat16().state_dict()
    assert_same_bits(state["weight"], w.data)
    assert ("weight_column_order" in state) == (kind == "int4")
    other.load_state_dict(state)
    for each in (layer, other, copy.deepcopy(layer)):
        assert_same_quantized(each.weight.unpack(), w)
        assert_same_bits(each(x), expected)


def test_from_float(device):
    module = torch.nn.Linear(K, N).to(device).eval()
    options = {"block": (1, 64), "symmetric": False, "scale_rule": "ceil"}
    layer = tb.nn.Linear.from_float(module, "int8", activations=None, **options)
    w = tb.quantize(module.weight, "int8", **options)
    assert_same_quantized(layer.weight.unpack(), w)
    assert layer.bias is module.bias and not layer.training
    x = torch.randn(5, K).to(device)
    assert_product(layer(x), x, w, module.bias)
    assert "in_features=200" in repr(layer) and "'int8'" in repr(layer)


@pytest.mark.parametrize(
    "convert",
    [
        lambda layer: layer.half(),
        lambda layer: layer.to(torch.float16),
        lambda layer: layer.type(torch.float16),
        lambda layer: torch.nn.Sequential(layer).to("cpu", torch.float16),
    ],
)
def test_a_new_dtype_leaves_the_codes_and_scales(convert):
    layer = make_layer(activation_scale=0.0301)
    before, address = layer.state_dict(), layer.weight.data_ptr()
    convert(layer)
    assert (layer.weight.data_ptr(), layer.weight.dtype) == (address, torch.float16)
    for key, tensor in layer.state_dict().items():
        assert_same_bits(tensor, before[key].half() if key == "bias" else before[key], key)
    assert layer(torch.ones(1, K).half()).dtype == torch.float16


@pytest.mark.gpu
def test_a_new_device_repacks_and_chooses_again():
    layer, x = make_layer("fp8_e4m3", activation_scale=0.01), torch.randn(5, K)
    w, on_cpu = layer.weight.unpack(), layer(x)
    layer.cuda()
    rounds = "fp8_mma" in targets.features_of(torch.device("cuda", 0))
    assert layer.activations == ("fp8_e4m3" if rounds else None)
    assert all(tensor.is_cuda for tensor in layer.state_dict().values())
    seen = tb.quantize(x.cuda(), "fp8_e4m3", scale=0.01) if rounds else x.cuda()
    assert_product(layer(x.cuda()), seen, w.to("cuda"), layer.bias)

    stream = io.BytesIO()
    torch.save(layer, stream)
    stream.seek(0)
    for returned in (torch.load(stream, map_location="cpu", weights_only=False), layer.cpu()):
        assert returned.activations is None
        assert_same_bits(returned(x), on_cpu)


def test_state_dict_holds_the_standard_layout():
    layer = make_layer(activation_scale=0.5)
    state, w = layer.state_dict(), layer.weight.unpack()
    descriptor = json.loads(bytes(state.pop("weight_descriptor").tolist()))
    assert descriptor == {"version": 1, "format": "int8", "shape": [N, K], "block": [1, 128]}
    expected = {
        "weight": w.data,
        "weight_scale": w.scale,
        "weight_zero_point": w.zero_point,
        "weight_global_scale": w.global_scale,
        "activation_scale": torch.tensor(0.5),
        "bias": layer.bias,
    }
    assert state.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_same_bits(state[key], tensor, key)


@pytest.mark.parametrize("kind", ["int8+zp", "fp8_e4m3"])
def test_state_dict_survives_safe_files(device, kind):
    safetensors = pytest.importorskip("safetensors.torch")
    source = torch.nn.Sequential(make_layer(kind, device, activation_scale=0.03))
    stream = io.BytesIO()
    torch.save(source.state_dict(), stream)
    stream.seek(0)
    x = torch.randn(3, K).to(device)
    for state in (
        torch.load(stream, weights_only=True),
        safetensors.load(safetensors.save(source.state_dict())),
    ):
        target = torch.nn.Sequential(make_layer(kind, device, activation_scale=1.0))
        target.load_state_dict(state)
        for tensor in state.values():
            tensor.zero_()
        assert_same_bits(target(x), source(x))


def descriptor(**changes):
    fields = {"version": 1, "format": "int8", "shape": [N, K], "block": [1, 128]} | changes
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_descriptor", descriptor(version=2), "'version' .* got 2"),
        ("weight_descriptor", descriptor(format="fp8_e4m3"), "fp8_e4m3"),
        ("weight_descriptor", descriptor(block=[1, 100]), r"\[1, 100\]"),
        ("weight_descriptor", torch.ones(3), "JSON"),
        ("weight_descriptor", None, "weight_descriptor"),
        ("weight_scale", None, "weight_scale"),
        ("weight_scale", torch.ones(N, 2).half(), "float16"),
        ("weight_scale", torch.ones(N, 1), r"\[24, 1\]"),
        ("weight", torch.ones(N, K), "float32"),
        ("weight_zero_point", torch.ones(N, 2).int(), "weight_zero_point"),
    ],
)
def test_a_wrong_state_dict_is_refused_whole(strict, key, value, message):
    layer, x = make_layer("int8"), torch.randn(2, K)
    before = layer(x)
    state = make_layer("int8").state_dict() | {key: value}
    with pytest.raises(RuntimeError, match=f"tightbit.nn.Linear.*{message}"):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=strict)
    assert_same_bits(layer(x), before)


def test_a_partial_load_may_leave_the_weight_out():
    layer = make_layer("int8")
    result = layer.load_state_dict({"bias": torch.zeros(N)}, strict=False)
    assert "weight" in result.missing_keys and not layer.bias.any()


@pytest.mark.parametrize("kind", ["int8+zp", "fp8_e4m3"])
def test_copies_and_pickles(device, kind):
    layer, x = make_layer(kind, device, activation_scale=0.03), torch.randn(3, K).to(device)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.weight.data_ptr() != layer.weight.data_ptr()
        assert_same_bits(other(x), layer(x))


def test_a_pickle_holds_no_packed_bytes():
    layer = make_layer()
    stored = []

    class Recorder(pickle.Pickler):
        def persistent_id(self, value):
            stored.append(value)

    Recorder(io.BytesIO()).dump(layer)
    shapes = {value.shape for value in stored if isinstance(value, torch.Tensor)}
    assert shapes == {(N, K), (N, 2), (N, 1), (N,)}


@pytest.mark.parametrize("strict", [True, False])
def test_export_with_a_dynamic_batch(device, strict):
    model = torch.nn.Sequential(torch.nn.Linear(K, 40), torch.nn.Linear(40, N, bias=False))
    tb.quantize_model(model.to(device), "int8")
    example, batch = torch.randn(4, K).to(device), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (example,), dynamic_shapes=(batch,), strict=strict)
    stream = io.BytesIO()
    torch.export.save(program, stream)
    stream.seek(0)
    for exported in (program.module(), torch.export.load(stream).module()):
        for m in (2, 70):
            x = torch.randn(m, K).to(device)
            assert_same_bits(exported(x), model(x))


def test_gradients_pass_through():
    layer = tb.nn.Linear.from_float(torch.nn.Linear(K, N), "fp8_e4m3")
    x = torch.randn(3, K, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.unpack().dequantize().sum(0).expand(3, K))
    assert (layer.bias.grad == 3).all()
