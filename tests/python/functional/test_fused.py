"""rms_norm_quantize and silu_mul_quantize: right against float64, and the same bytes everywhere."""

import functools
import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_everywhere, assert_same_bits, assert_same_quantized

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FLOAT32_ERROR = 2.0**-20
"""The published bound on a value before it is quantized."""

# A partial span, warp and stretch, odd widths, the widest rows of each GPU kernel, and a batch.
SHAPES = [
    *((5, columns) for columns in (8, 77, 200, 4096, 7168)),
    (1, 16384 + 128),
    (1, 32768),
    (1, 32768 + 264),
    (2, 3, 384),
    (3, 1, 384),
    (384,),
]
OPTIONS = [
    *({"block": block} for block in ("row", (1, 64), (1, 128), (1, 512))),
    *({"block": block} for block in ("tensor", (1, 48), (2, 128))),
    {"block": (1, 256), "scale_rule": "ceil"},
    {"scale": 0.05},
]


def inputs(shape, dtype):
    """x, something like it, and a weight."""
    x, other = (samples.varied(shape, dtype).clamp(-200, 200) for _ in range(2))
    return x, other, (1 + torch.randn(shape[-1]) / 2).to(dtype)


def produce(kind, x, other, weight, format, **options):
    """The codes, and the new residual or None."""
    if kind == "silu":
        return tb.silu_mul_quantize(x, other, format, **options), None
    if kind == "norm":
        return tb.rms_norm_quantize(x, weight, format, **options), None
    return tb.rms_norm_quantize(x, weight, format, residual=other, **options)


def exact(kind, x, other, weight, eps=1e-6):
    x, other, weight = (tensor.cpu().double() for tensor in (x, other, weight))
    if kind == "silu":
        return x / (1 + torch.exp(-x)) * other
    z = x + other if kind == "residual" else x
    return z / (z.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def float32_values(kind, x, other, weight, **options):
    """The values before they are quantized, read from scales that have one value each."""
    q, _ = produce(kind, x, other, weight, "int8", block=(1, 1), **options)
    return (q.scale.double() * q.data.double()).cpu()


def assert_quantizes(q, values, context=""):
    """Each code is that of a number within the published bound of its value, under its scale."""
    block = q.block if q.block != "row" or values.dim() > 1 else "tensor"
    ends = [
        oracle.to_codes(oracle.encode((values * share).float(), q.format, block, q.scale), q.format)
        for share in (1 - FLOAT32_ERROR, 1 + FLOAT32_ERROR)
    ]
    codes = oracle.to_codes(q.data.cpu(), q.format)
    holds = torch.as_tensor((codes == ends[0]) | (codes == ends[1]))
    assert_everywhere(holds, q.dequantize().cpu(), values, context)


@pytest.fixture(params=["norm", "residual", "silu"])
def kind(request):
    return request.param


def test_codes_and_scales_are_those_of_the_exact_values(device, kind):
    for dtype, format, block in itertools.product(DTYPES, oracle.EIGHT_BIT, ("row", (1, 128))):
        operands = [tensor.to(device) for tensor in inputs((7, 712), dtype)]
        q, new_residual = produce(kind, *operands, format, block=block)
        values, context = exact(kind, *operands), (dtype, format, block)
        _, scale, _ = oracle.quantize(values.float(), format, block)
        holds = (q.scale.cpu() - scale).abs() <= FLOAT32_ERROR * scale
        assert_everywhere(holds, q.scale.cpu(), scale, context)
        assert_quantizes(q, values, context)
        if kind == "residual":
            assert_same_bits(new_residual, operands[0] + operands[1], context)


def test_silu_is_accurate_for_every_gate(backend):
    gates = torch.cat([samples.every_value(dtype).float() for dtype in DTYPES[:2]])
    gates = torch.cat([gates[gates.abs() < 1e30], torch.linspace(-90, 90, 100_001)])
    ones = torch.ones_like(gates)
    # Large enough that no scale meets its floor.
    up = torch.where(gates.abs() < 100, 2.0**100, ones)
    values = float32_values("silu", gates.to(backend.device), up.to(backend.device), None)
    expected = exact("silu", gates, up, ones)
    allowed = FLOAT32_ERROR * expected.abs() + 2.0**-149 * up
    allowed = torch.where(gates < -87, expected.abs(), allowed)
    assert_everywhere((values - expected).abs() <= allowed, values, expected)


@functools.cache
def scalar_results(kind):
    """Operands, a format, options and results. The CPU's vector kernels take no stepped views."""
    formats, results = itertools.cycle(oracle.EIGHT_BIT), []
    for shape, dtype in itertools.product(SHAPES, DTYPES):
        operands = inputs(shape, dtype)
        stepped = [samples.as_view(tensor, "stepped") for tensor in operands]
        for options, format in zip(OPTIONS, formats, strict=False):
            results.append((operands, format, options, produce(kind, *stepped, format, **options)))
    return results


def test_every_back_end_gives_the_bytes_of_the_scalar_kernels(backend, kind):
    for operands, format, options, expected in scalar_results(kind):
        here = [tensor.to(backend.device) for tensor in operands]
        q, new_residual = produce(kind, *here, format, **options)
        context = (q.shape, here[0].dtype, format, options)
        assert_same_quantized(q, expected[0], context)
        if kind == "residual":
            assert_same_bits(new_residual, expected[1], context)


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8"])
def test_many_rows_give_the_bytes_of_each_alone(device, kind, format):
    """A GPU divides this many rows in another way, and a CPU shares them among threads."""
    x, other, weight = inputs((600, 2048 + 72), torch.bfloat16)
    for options in (*OPTIONS[:4], OPTIONS[-1]):
        q, _ = produce(kind, x.to(device), other.to(device), weight.to(device), format, **options)
        for rows in (slice(0, 2), slice(299, 302), slice(598, 600)):
            alone, _ = produce(kind, x[rows], other[rows], weight, format, **options)
            assert_same_bits(q.data[rows], alone.data, options)
            if "scale" not in options:
                assert_same_bits(q.scale[rows], alone.scale, options)


def test_the_keywords_mean_what_they_do_for_quantize(device):
    """Gates this large pass through SiLU unchanged, so the values are exact."""
    gate = torch.randint(20, 100, (2, 5, 256)).to(device, torch.bfloat16)
    up = samples.varied((2, 5, 256), torch.bfloat16).to(device)
    values = gate.float() * up.float()
    by_row, by_group = (
        tb.quantize(values, "int8", block=block, symmetric=False) for block in ("row", (1, 128))
    )
    by_tile = tb.quantize(values, "int8", block=(2, 64))
    for options in (
        *OPTIONS,
        {"symmetric": False},
        {"block": (1, 64), "symmetric": False, "scale_rule": "mse"},
        {"scale_rule": "mse"},
        {"scale": 0.0},
        {"scale": by_row.scale},
        {"scale": by_row.scale, "zero_point": by_row.zero_point},
        {"scale": by_group.scale, "zero_point": by_group.zero_point, "block": (1, 128)},
        {"scale": by_tile.scale, "block": (2, 64)},
    ):
        q = tb.silu_mul_quantize(gate, up, "int8", **options)
        assert_same_quantized(q, tb.quantize(values, "int8", **options), options)


def test_views_give_the_bytes_of_dense_copies_and_are_not_written(device, kind):
    operands = [tensor.to(device) for tensor in inputs((2, 3, 328), torch.bfloat16)]
    expected, expected_residual = produce(kind, *operands, "fp8_e4m3", block=(1, 128))
    for view, which in itertools.product(samples.VIEWS, range(3)):
        views = [samples.as_view(t, view) if i == which else t for i, t in enumerate(operands)]
        q, new_residual = produce(kind, *views, "fp8_e4m3", block=(1, 128))
        assert_same_quantized(q, expected, (view, which))
        assert_same_bits(views[which], operands[which])
        if kind == "residual":
            assert_same_bits(new_residual, expected_residual, (view, which))
    x, other, weight = operands
    for views in ((x[:, :2], other[:, 1:]), (x[:1].expand_as(x), other[:, :1].expand_as(x))):
        dense = (view.contiguous() for view in views)
        pair = (produce(kind, *each, weight, "int8")[0] for each in (views, dense))
        assert_same_quantized(*pair)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 64), (0,)])
def test_empty_shapes(device, kind, shape):
    operands = [tensor.to(device) for tensor in inputs(shape, torch.float16)]
    for options in OPTIONS:
        q, new_residual = produce(kind, *operands, "int8", **options)
        assert_same_quantized(q, tb.quantize(operands[0], "int8", **options), options)
        assert kind != "residual" or new_residual.shape == shape


@pytest.mark.parametrize("columns", [256, 250])
def test_a_value_that_is_not_finite_spoils_only_what_depends_on_it(backend, kind, columns):
    clean = [tensor.to(backend.device) for tensor in inputs((3, columns), torch.bfloat16)]
    expected = produce(kind, *clean, "fp8_e4m3", block=(1, 128))[0].dequantize()
    expected[1, 128 if kind == "silu" else 0 :] = torch.nan
    for which, bad in itertools.product(range(1 + (kind != "norm")), ("nan", "inf", "-inf")):
        operands = [tensor.clone() for tensor in clean]
        operands[which][1, 130] = float(bad)
        q, _ = produce(kind, *operands, "fp8_e4m3", block=(1, 128))
        assert_same_bits(q.dequantize(), expected, (which, bad))


@pytest.mark.parametrize("columns", [256, 250])
def test_zero_and_huge_rows_are_normalized(backend, columns):
    x, _, weight = inputs((4, columns), torch.bfloat16)
    x[0] = 0
    x[1] = torch.randn(columns) * 1e30
    x[2] = torch.finfo(x.dtype).max
    q = tb.rms_norm_quantize(x.to(backend.device), weight.to(backend.device), "int8", eps=0)
    assert_quantizes(q, exact("norm", x, x, weight, eps=0).nan_to_num())
    assert q.scale.isfinite().all()


def test_nothing_overflows_the_inputs_dtype(backend):
    large = torch.full((2, 64), 60000.0, dtype=torch.float16, device=backend.device)
    assert (tb.silu_mul_quantize(large, large, "fp8_e4m3").dequantize() - 36e8).abs().max() <= 512
    q, new_residual = tb.rms_norm_quantize(large, torch.ones_like(large[0]), "int8", residual=large)
    assert (q.dequantize() - 1).abs().max() <= FLOAT32_ERROR
    assert new_residual.isinf().all()


def test_bad_arguments_are_named():
    x, other, weight = inputs((2, 32), torch.bfloat16)

    def norm(x=x, weight=weight, format="int8", **options):
        return "rms_norm_quantize", lambda: tb.rms_norm_quantize(x, weight, format, **options)

    def silu(gate=x, up=other, format="int8", **options):
        return "silu_mul_quantize", lambda: tb.silu_mul_quantize(gate, up, format, **options)

    for (op, call), message in [
        (norm(x=x.double()), "x must be float32.*float64"),
        (norm(x=x[0, 0]), "x must have at least one axis"),
        (norm(weight=weight[1:]), r"weight must have shape \[32\], got \[31\]"),
        (norm(weight=weight.float()), "weight must be torch.bfloat16, got torch.float32"),
        (norm(weight=None), "weight must be a tensor"),
        (norm(residual=other[:1]), r"residual must have shape \[2, 32\], got \[1, 32\]"),
        (norm(eps=-1.0), "eps must be finite and not negative, got -1.0"),
        (norm(eps=float("nan")), "eps must be finite and not negative, got nan"),
        (norm(eps=None), "eps must be a number, got None"),
        (norm(format="nvfp4"), "format must be one of fp8_e4m3.*int8, got 'nvfp4'"),
        (norm(zero_point=3), "zero_point goes with a scale"),
        (silu(up=other.T), r"up must have shape \[2, 32\], got \[32, 2\]"),
        (silu(format="fp8_e4m3", symmetric=False), "fp8_e4m3 has no zero points"),
        (silu(block=(0, 8)), "block"),
        (silu(scale=torch.ones(3)), "scale must have shape"),
        (silu(scale=1.0, scale_rule="ceil"), "a given scale is used as it is"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"tightbit.{op}: .*{message}"):
            call()
