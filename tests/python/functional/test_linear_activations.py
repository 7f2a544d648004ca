"""`activations=` is `quantize` and then `linear`, and loses no NaN."""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments

FORMATS = [format for format in tb.formats() if format not in oracle.WEIGHT_ONLY]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def test_int4_activations_in_float16_have_float16_scales(backend):
    x = torch.tensor([[1, 0.2]], dtype=torch.float16, device=backend.device)
    identity = tb.quantize(torch.eye(2, device=backend.device), "int8", scale=1.0)
    step = torch.tensor(1 / 7.5).half().item()
    out = tb.linear(x, identity, activations="int4", out_dtype=torch.float32)
    assert out.tolist() == [[7 * step, 2 * step]]


def static_options(x, format):
    if format in ("mxfp4", "mxfp8"):
        return {"block": (1, 32), "scale": tb.quantize(x.nan_to_num(0, 0, 0), format).scale}
    return {"block": oracle.FIXED_BLOCKS.get(format, "tensor"), "scale": 0.3}


def as_activations(format, options):
    return {"activations": format} | {f"activation_{key}": value for key, value in options.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_activations_get_the_values_of_quantize(backend, format, dtype):
    """Each output is one value of x, so the order of the sums does not matter."""
    identity = tb.quantize(torch.eye(256, device=backend.device), "int8", scale=1.0)
    fixed = oracle.FIXED_BLOCKS.get(format)
    blocks = [fixed] if fixed else ["tensor", "row", (1, 128), (2, 128), (64, 48)]
    for shape, w in [((1, 256), tb.pack(identity, activations=format)), ((7, 3, 256), identity)]:
        x = samples.varied(shape, dtype).to(backend.device)
        for options in [*({"block": block} for block in blocks), static_options(x, format)]:
            expected = tb.linear(tb.quantize(x, format, **options), w, out_dtype=torch.float32)
            actual = tb.linear(x, w, out_dtype=torch.float32, **as_activations(format, options))
            assert_same_bits(actual, expected, f"{shape} {options['block']}")
            assert actual.is_contiguous()


def spoiled(x):
    """A copy in which every other row has one value that is not finite, each in another place."""
    x, rows = x.clone(), range(0, len(x), 2)
    columns = torch.linspace(x.shape[1] - 1, 0, len(rows)).long().tolist()
    for row, column, value in zip(rows, columns, itertools.cycle(["nan", "inf", "-inf"])):
        x[row, column] = float(value)
    return x


def assert_only_spoiled_rows_are_nan(out, clean, context=""):
    assert out[::2].isnan().all(), context
    assert clean.isfinite().all(), context
    assert_same_bits(out[1::2], clean[1::2], context)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
@pytest.mark.parametrize("w_kind", ["int8", "int4", "q4_0"])
def test_a_static_scale_hides_no_nan(backend, w_kind, format, dtype):
    w = samples.operand(w_kind, (40, 160), device=backend.device)
    bias = torch.randn(40).to(backend.device)
    for m, weight in itertools.product([1, 6, 600], [w, tb.pack(w, activations=format)]):
        x = torch.randn(m, 160).to(backend.device, dtype)
        options = as_activations(format, static_options(x, format))
        clean = tb.linear(x, weight, bias, **options)
        for view in (spoiled(x), samples.as_view(spoiled(x), "transposed")):
            assert_only_spoiled_rows_are_nan(tb.linear(view, weight, bias, **options), clean, m)


@pytest.mark.parametrize("shape", [(1, 136, 96), (5, 136, 4640), (16, 1000, 5152), (40, 136, 1312)])
def test_no_kernel_hides_a_nan_under_a_static_scale(backend, shape):
    m, n, k = shape
    w = tb.pack(samples.operand("int8", (n, k), device=backend.device), activations="int8")
    x = torch.randn(m, k).to(backend.device, torch.bfloat16)
    for block, scale in [("tensor", 0.02), ("row", torch.rand(m, 1).to(x.device) / 50 + 0.01)]:
        options = as_activations("int8", {"block": block, "scale": scale})
        calls = [op_arguments(each, w, **options) for each in (spoiled(x), x)]
        for index, choice in enumerate(explain.choices(calls[0])):
            if not choice.generic:
                outputs = (explain.run_choice(call, index) for call in calls)
                assert_only_spoiled_rows_are_nan(*outputs, f"{block} {choice}")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("w_kind", ["int8", "fp8_e4m3", "nvfp4", "q4_0"])
def test_a_nan_reaches_its_token_in_every_format(backend, w_kind, format):
    w = tb.pack(samples.operand(w_kind, (40, 160), device=backend.device), activations=format)
    for m in (2, 40):
        x = torch.randn(m, 160).to(backend.device, torch.bfloat16)
        x[0, 77] = torch.nan
        for options in ({}, static_options(x, format)):
            out = tb.linear(x, w, **as_activations(format, options))
            assert out[0].isnan().all() and out[1:].isfinite().all(), (m, list(options))


def test_a_layer_with_a_static_scale_hides_no_nan(device):
    layer = tb.nn.Linear.from_float(torch.nn.Linear(64, 9).to(device), "int8", activation_scale=0.1)
    x = torch.randn(6, 64).to(device)
    with torch.no_grad():
        assert_only_spoiled_rows_are_nan(layer(spoiled(x)), layer(x))


def test_static_blocks_of_several_rows_hide_no_nan(device):
    w, x = samples.operand("int8", (9, 64), device=device), torch.randn(6, 64).to(device)
    options = as_activations("int8", {"block": (2, 32), "scale": x.new_full((2, 2, 2), 0.1)})
    outputs = (tb.linear(each.view(2, 3, 64), w, **options).view(6, 9) for each in (spoiled(x), x))
    assert_only_spoiled_rows_are_nan(*outputs)
