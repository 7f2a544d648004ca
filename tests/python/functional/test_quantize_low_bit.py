"""INT4, NVFP4, MX and the "mse" rule give the oracle's bytes on every back end."""

import itertools
import random

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits, assert_same_quantized

KINDS = ("int4", "int4+zp", "nvfp4", "mxfp4", "mxfp8")
RULES = ("absmax", "ceil", "mse")
SHAPES = ((1, 32), (96,), (3, 128), (5, 992), (130, 384), (2, 3, 5, 160), (2, 8224))
INT4_BLOCKS = ((1, 128), (1, 32), (1, 64), (1, 256), "row", "tensor", (128, 128), (3, 7))
FLOAT32 = torch.finfo(torch.float32)

every_kind = pytest.mark.parametrize("kind", KINDS)


def blocks_of(kind, count=None):
    return [oracle.FIXED_BLOCKS[kind]] if kind in oracle.FIXED_BLOCKS else INT4_BLOCKS[:count]


def quantize(x, kind, block=None, rule="absmax", scale=None):
    format = kind.removesuffix("+zp")
    return tb.quantize(
        x, format, block=block, symmetric=kind == format, scale_rule=rule, scale=scale
    )


def check_dynamic(x, kind, block, device, rule="absmax", global_scale=None):
    format = kind.removesuffix("+zp")
    given = None if global_scale is None else global_scale.to(device)
    q = quantize(x.to(device), kind, block, rule, given)
    expected = samples.rounded(x, format, block, kind == format, rule, global_scale)
    context = f"{kind} {x.dtype} {list(x.shape)} {block} {rule}"
    assert_same_bits(q.scale, expected.scale, f"{context} scale")
    assert_same_quantized(q, expected, context)
    return q


@every_kind
def test_dynamic(backend, kind):
    draw = random.Random(f"{backend} {kind}")
    for shape, rule in itertools.product(SHAPES, RULES):
        blocks = blocks_of(kind)
        for block in blocks * 2 if len(blocks) == 1 else [blocks[0], *draw.sample(blocks[1:], 2)]:
            x = samples.varied(shape, draw.choice(oracle.FLOATS))
            check_dynamic(x, kind, block, backend.device, rule)


@every_kind
def test_rows_that_end_inside_a_vector_and_many_rows(backend, kind):
    unit = blocks_of(kind)[0][1] if kind in oracle.FIXED_BLOCKS else 2
    shapes = [(7, unit), (3, 3 * unit), (3, 65 * unit), (70_001, unit)]
    if backend.device == "cuda":
        shapes.append((1100, 2048))
    for shape in shapes:
        x = samples.varied(shape, torch.bfloat16)
        x[-1, -1] = 30_000
        q = check_dynamic(x, kind, blocks_of(kind)[0], backend.device)
        assert_same_bits(q.dequantize(x.dtype), oracle.dequantize(q, x.dtype), shape)


@pytest.mark.parametrize("kind", ["int8", "int8+zp", "fp8_e4m3", "fp8_e5m2fnuz"])
def test_mse_in_8_bit_formats(backend, kind):
    dtypes = itertools.cycle(oracle.FLOATS)
    for block in ("row", "tensor", (1, 128), (3, 7)):
        check_dynamic(samples.varied((2, 5, 201), next(dtypes)), kind, block, backend.device, "mse")


def test_ties_go_to_the_even_code(backend):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x = torch.cat([ties, -ties]).repeat(2, 2).to(backend.device)
    for dtype in oracle.FLOATS:
        for q in (tb.quantize(x.to(dtype), "mxfp4"), tb.quantize(x.to(dtype), "nvfp4", scale=1.0)):
            assert q.dequantize()[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
            assert q.data[0, :8].tolist() == [0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]
    halves = torch.arange(-7.5, 8).repeat(2, 8).to(backend.device)
    assert torch.equal(tb.quantize(halves, "int4").dequantize(), halves.round().clamp(max=7))


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4", "mxfp8"])
def test_codes_round_the_true_quotient(backend, format):
    """Multiplying by a reciprocal would miss some of these by a step."""
    top, block = oracle.top(format), blocks_of(format)[0]
    edges = samples.rounding_edges(format) - (8 if format == "int4" else 0)
    edges = edges[edges.abs() <= top]
    edges = torch.nn.functional.pad(edges, (0, -len(edges) % 120)).view(-1, 15)
    edges = torch.nn.functional.pad(edges, (1, 0), value=top).flatten()
    wanted = torch.exp2(torch.rand(64, 1) * 17 - 9)
    scales = oracle.scale_values(oracle.stored_scales(wanted, format), format)
    given = (1 + torch.rand(64, 1)) / 3 if format == "nvfp4" else None
    for factor in [1.0] if given is None else [given, given[:1]]:
        x = edges * (scales * factor)
        x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)], -1)
        check_dynamic(x, format, block, backend.device, "absmax", None if given is None else factor)


@every_kind
def test_every_16_bit_value(backend, kind):
    """In order, the blocks take every scale, the subnormal ones too."""
    block = (1, 32) if kind.startswith("int4") else blocks_of(kind)[0]
    for dtype in (torch.float16, torch.bfloat16):
        values = samples.every_value(dtype)
        for rule in RULES:
            check_dynamic(values.view(-1, 256), kind, block, backend.device, rule)
        shuffled = values[torch.randperm(len(values))].view(-1, 128)
        check_dynamic(shuffled, kind, blocks_of(kind)[0], backend.device)


def test_nvfp4_under_any_global_scale(backend):
    scales = [1.0, 0.3, 2.0**-20, 3e4, -1.0, 2.0**-126, 3e-42, 2.0**127, 0.0, torch.inf, torch.nan]
    values = samples.every_value(torch.bfloat16)[::16].view(-1, 128)
    for scale, rule in itertools.product(scales, RULES):
        check_dynamic(values, "nvfp4", (1, 16), backend.device, rule, torch.tensor(scale))
    x = samples.varied((2, 5, 64))
    for shape in [(2, 1, 1), (5, 1), (2, 5, 1)]:
        check_dynamic(x, "nvfp4", (1, 16), backend.device, "mse", torch.rand(shape) + 0.1)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "nvfp4"])
def test_static(backend, kind):
    format, dtypes = kind.removesuffix("+zp"), itertools.cycle(oracle.FLOATS)
    for shape, block in itertools.product(SHAPES[:6], blocks_of(kind)):
        x = samples.varied(shape, next(dtypes))
        x.view(-1)[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        given = samples.operand(kind, shape, block)
        zeros = None if given.zero_point is None else torch.randint_like(given.zero_point, 24)
        given = samples.with_fields(given, zero_point=zeros).to(backend.device)
        tables = {"scale": given.scale, "zero_point": given.zero_point}
        q = tb.quantize(x.to(backend.device), format, block=block, **tables)
        assert_same_bits(q.data, oracle.encode(x, format, block, **tables), f"{shape} {block}")


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_every_static_scale_byte(backend, format):
    scale = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 4)
    x = torch.randn(256, 128) * oracle.scale_values(scale[:, :1], format).nan_to_num(1.0)
    q = tb.quantize(x.to(backend.device), format, scale=scale.to(backend.device))
    assert_same_bits(q.data, oracle.encode(x, format, (1, 32), scale))


@every_kind
def test_finite_input_stays_finite(backend, kind):
    sizes = [0.0, 2.0**-149, 2.0**-130, 2.0**-120, 1e-31, 1e-20, 1.0, 1e30, 2e30, FLOAT32.max]
    x = (torch.rand(len(sizes), 256) * 2 - 1) * torch.tensor(sizes)[:, None]
    x[-1, :2] = torch.tensor([FLOAT32.max, FLOAT32.min])
    for rows, rule in itertools.product([1, 3, 5, len(sizes)], RULES):
        q = check_dynamic(x[:rows], kind, blocks_of(kind)[0], backend.device, rule)
        assert oracle.scale_values(q.scale, q.format).isfinite().all()
        for dtype in oracle.FLOATS:
            values = q.dequantize(dtype)
            assert values.isfinite().all()
            assert (values[0] == 0).all()


@every_kind
def test_outliers_and_zero_blocks(backend, kind):
    for dtype, rule in itertools.product(oracle.FLOATS, RULES):
        x = torch.randn(6, 512) * 0.01
        x[:, 128:256] = 0
        x[1, 130], x[2, 7], x[3, 500] = -0.0, 6e4, -300
        q = check_dynamic(x.to(dtype), kind, blocks_of(kind)[0], backend.device, rule)
        assert (q.dequantize()[:, 128:256] == 0).all()


@every_kind
def test_a_non_finite_value_spoils_only_its_block(backend, kind):
    dtypes = itertools.cycle(oracle.FLOATS)
    faults = [torch.nan, -torch.nan, torch.inf, -torch.inf]
    for block, fault, rule in itertools.product(blocks_of(kind, 2), faults, ["absmax", "mse"]):
        x = torch.randn(9, 288).to(next(dtypes))
        row, column = torch.randint(9, ()), torch.randint(288, ())
        x[row, column] = fault
        q = check_dynamic(x, kind, block, backend.device, rule)
        owners = oracle.spread(torch.arange(q.scale.numel()).view(q.scale.shape), x.shape, block)
        assert torch.equal(q.dequantize().isnan().cpu(), owners == owners[row, column])


@every_kind
def test_dequantize(backend, kind):
    draw = random.Random(f"{backend} {kind}")
    for shape, block, dtype in itertools.product(SHAPES, blocks_of(kind), oracle.FLOATS):
        q = samples.operand(kind, shape, block, global_scale=draw.random() < 0.3)
        values = q.to(backend.device).dequantize(dtype)
        assert_same_bits(values, oracle.dequantize(q, dtype), f"{shape} {block} {dtype}")


@pytest.mark.parametrize("format", oracle.FIXED_BLOCKS)
def test_dequantize_every_code_under_every_scale_byte(backend, format):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    shape = oracle.to_codes(data, format).shape
    blocks = oracle.scale_shape(shape, oracle.FIXED_BLOCKS[format])
    scale = (torch.arange(256)[:, None] + 37 * torch.arange(blocks[1])).to(torch.uint8)
    for factor, dtype in itertools.product([None, 0.3, -3e37, 2.0**-140], oracle.FLOATS):
        global_scale = None if factor is None else torch.tensor(factor)
        q = tb.QuantizedTensor(format, shape, data, scale, global_scale=global_scale)
        values = q.to(backend.device).dequantize(dtype)
        assert_same_bits(values, oracle.dequantize(q, dtype), f"{factor} {dtype}")


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
def test_dequantize_int4_under_any_scale_and_zero_point(backend, scale_dtype):
    scale = samples.every_value(scale_dtype)[::32].view(256, 8)
    zero_point = (torch.arange(256)[:, None] + 37 * torch.arange(8)).to(torch.uint8)
    data = oracle.to_data(torch.arange(16, dtype=torch.uint8).repeat(256, 16), "int4")
    for zeros, dtype in itertools.product([None, zero_point], oracle.FLOATS):
        q = tb.QuantizedTensor("int4", (256, 256), data, scale, zero_point=zeros, block=(1, 32))
        values = q.to(backend.device).dequantize(dtype)
        assert_same_bits(values, oracle.dequantize(q, dtype), dtype)


@every_kind
def test_views_give_the_bits_of_their_dense_copy(backend, kind):
    dtypes = itertools.cycle(oracle.FLOATS)
    for shape, rule in itertools.product([(6, 256), (2, 3, 5, 160)], ["absmax", "mse"]):
        x = samples.varied(shape, next(dtypes)).to(backend.device)
        dense = quantize(x, kind, rule=rule)
        for view in samples.VIEWS:
            context = f"{shape} {rule} {view}"
            assert_same_quantized(
                quantize(samples.as_view(x, view), kind, rule=rule), dense, context
            )
            values = samples.operand_view(dense, view).dequantize(x.dtype)
            assert_same_bits(values, dense.dequantize(x.dtype), context)
        check_dynamic(x[:1].expand(shape), kind, dense.block, backend.device, rule)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4", "mxfp8"])
def test_nothing_is_written_outside_the_outputs(backend, format):
    for columns, margin in itertools.product([256, 96], [16, 3]):
        x = samples.varied((5, columns), torch.bfloat16).to(backend.device)
        samples.check_framed_quantize(x, tb.quantize(x, format), margin)


@every_kind
def test_empty(backend, kind):
    for shape, rule in itertools.product([(0,), (0, 32), (4, 0), (0, 3, 64), (2, 0, 32)], RULES):
        q = quantize(torch.empty(shape, device=backend.device), kind, rule=rule)
        assert q.scale.shape == oracle.scale_shape(shape, q.block)
        assert q.shape == q.dequantize().shape == shape
        assert kind != "nvfp4" or q.global_scale.item() == 2.0**-126


def test_defaults():
    x = torch.randn(4, 256)
    for dtype in oracle.FLOATS:
        scale_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
        q, static = (tb.quantize(x.to(dtype), "int4", scale=scale) for scale in (None, 0.5))
        assert (q.block, q.scale.dtype, q.data.shape) == ((1, 128), scale_dtype, (4, 128))
        assert (static.block, static.scale.dtype) == ("tensor", scale_dtype)
    scale = torch.tensor([0.5])
    assert tb.quantize(x, "nvfp4", scale=scale).global_scale is scale
    assert_same_bits(*(tb.quantize(x, "nvfp4", scale=each).scale for each in (scale, 0.5)))


@every_kind
def test_mse_has_less_error_on_normal_weights(kind):
    x = torch.randn(256, 1024)
    errors = {
        rule: (quantize(x, kind, rule=rule).dequantize() - x).norm() / x.norm()
        for rule in ("absmax", "mse")
    }
    assert errors["mse"] < errors["absmax"]
    if kind == "nvfp4":
        assert errors["mse"] <= 0.083 and errors["absmax"] == pytest.approx(0.095, abs=0.001)
