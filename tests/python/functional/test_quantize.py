"""Every back end gives the oracle's bytes, and so the bytes of every other."""

import itertools
import random

import numpy as np
import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits, assert_same_quantized, bits

BLOCKS = ("tensor", "row", (1, 128), (128, 128), (1, 32), (1, 256), (3, 7), (64, 1), (1000, 1000))
SHAPES = ((1, 1), (77,), (3, 128), (5, 1000), (130, 384), (129, 257), (2, 3, 5, 136), (2, 130, 128))
SCHEMES = [pytest.param(format, True, id=format) for format in oracle.EIGHT_BIT]
SCHEMES.append(pytest.param("int8", False, id="int8+zp"))
FLOAT32 = torch.finfo(torch.float32)

every_scheme = pytest.mark.parametrize(("format", "symmetric"), SCHEMES)


def check_dynamic(x, format, block, device, symmetric=True, rule="absmax"):
    context = f"{format} {x.dtype} {list(x.shape)} {block} symmetric={symmetric} {rule}"
    q = tb.quantize(x.to(device), format, block=block, symmetric=symmetric, scale_rule=rule)
    data, scale, zero_point = oracle.quantize(x, format, block, symmetric, rule)
    expected = tb.QuantizedTensor(format, x.shape, data, scale, zero_point=zero_point, block=block)
    assert_same_bits(q.scale, scale, f"{context} scale")
    assert_same_quantized(q, expected, context)
    return q


def check_static(x, format, block, device, scale, zero_point=None):
    moved = None if zero_point is None else zero_point.to(device)
    q = tb.quantize(x.to(device), format, block=block, scale=scale.to(device), zero_point=moved)
    context = f"{format} {x.dtype} {list(x.shape)} {block} first scale {scale.flatten()[0]}"
    assert_same_bits(q.data, oracle.encode(x, format, block, scale, zero_point), context)


@every_scheme
def test_dynamic(backend, format, symmetric):
    draw = random.Random(f"{backend} {format}")
    for shape, block in itertools.product(SHAPES, BLOCKS):
        x = samples.varied(shape, draw.choice(oracle.FLOATS))
        check_dynamic(x, format, block, backend.device, symmetric, draw.choice(["absmax", "ceil"]))


@every_scheme
def test_static(backend, format, symmetric):
    draw = random.Random(f"{backend} {format}")
    for shape, block in itertools.product(SHAPES, BLOCKS):
        blocks = oracle.scale_shape(shape, block)
        scale = samples.varied(blocks) / oracle.top(format)
        zero_point = None if symmetric else torch.randint(-200, 200, blocks, dtype=torch.int32)
        x = samples.varied(shape, draw.choice(oracle.FLOATS))
        check_static(x, format, block, backend.device, scale, zero_point)


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8"])
def test_long_rows_and_many_rows(backend, format):
    shapes = [(3, 4096), (3, 7168), (2, 16384), (2, 28680), (2, 70_001), (70_001, 8)]
    if backend.device == "cuda":
        shapes += [(1, 2**20 + 8), (600, 2048)]
    dtypes = itertools.cycle([*oracle.FLOATS, torch.bfloat16])
    for shape, block in itertools.product(shapes, ["tensor", "row", (1, 128)]):
        x = samples.varied(shape, next(dtypes))
        x[0, -1] = 30_000
        check_dynamic(x, format, block, backend.device)
        if format == "int8":
            check_dynamic(x, format, block, backend.device, symmetric=False)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 4096), (130, 4104), (1300, 4104)])
def test_one_scale_finds_the_largest_value_anywhere(shape):
    x = torch.randn(shape).bfloat16()
    for place, value in ((0, -9.0), (x.numel() // 2 + 5, 11.0), (-1, -13.0), (77, torch.nan)):
        x.view(-1)[place] = value
        for block in ("tensor", (128, 128)):
            on_gpu, on_cpu = (tb.quantize(t, "fp8_e4m3", block=block) for t in (x.cuda(), x))
            assert_same_quantized(on_gpu, on_cpu, (place, block))


@pytest.mark.parametrize("format", oracle.EIGHT_BIT)
def test_codes_round_the_true_quotient(backend, format):
    """Multiplying by a reciprocal would miss some of these by a step."""
    edges = samples.rounding_edges(format)
    edges = edges[edges.abs() <= oracle.top(format)]
    edges = torch.nn.functional.pad(edges, (0, -len(edges) % 127)).view(-1, 127)
    edges = torch.nn.functional.pad(edges, (1, 0), value=oracle.top(format)).flatten()
    scales = (1 + torch.rand(48, 1)) * torch.exp2(torch.randint(-100, 100, (48, 1)).float())
    scales[:4, 0] = torch.tensor([1.0, 3.0, 2 - 2**-23, 1 + 2**-23])
    # Within two last places of a short number, a quotient comes nearest to half a place from a tie.
    scales[4:24] = (
        (bits(scales[4:24]) & -(2**17)).add(torch.randint(-2, 3, (20, 1))).int().view(scales.dtype)
    )
    x = edges * scales
    check_static(x, format, "row", backend.device, scales)
    for block in ("row", (1, 128)):
        check_dynamic(x, format, block, backend.device)


@every_scheme
def test_every_16_bit_value(backend, format, symmetric):
    for dtype in (torch.float16, torch.bfloat16):
        values = samples.every_value(dtype)
        for block in ("row", (1, 128)):
            check_dynamic(values.view(-1, 256), format, block, backend.device, symmetric)
        shuffled = values[torch.randperm(len(values))].view(-1, 128)
        check_dynamic(shuffled, format, "row", backend.device, symmetric)


@every_scheme
def test_any_static_scale(backend, format, symmetric):
    scales = [1.0, -1.0, 0.3, -7.0, 2.0**-126, 2.0**-127, 3e-42, 2.0**-149, 2.0**127, FLOAT32.max]
    scales += [0.0, -0.0, torch.inf, torch.nan]
    values = samples.every_value(torch.bfloat16)[::8]
    subnormals = torch.arange(-64, 64) * 2.0**-149
    zero_points = itertools.cycle([0, -128, 127, 5, 1000, -(2**31), 2**31 - 1, 2**24 + 1])
    for scale, x in itertools.product(scales, [values, torch.cat([values.float(), subnormals])]):
        zero_point = None if symmetric else torch.tensor(next(zero_points), dtype=torch.int32)
        check_static(
            x.view(-1, 128), format, "tensor", backend.device, torch.tensor(scale), zero_point
        )


@every_scheme
def test_finite_input_stays_finite(backend, format, symmetric):
    x = torch.rand(9, 256) * 2 - 1
    sizes = [0.0, 2.0**-149, 2.0**-130, 2.0**-120, 1e-20, 1.0, 1e30, FLOAT32.max, FLOAT32.max]
    x *= torch.tensor(sizes)[:, None]
    x[-1, :2] = torch.tensor([FLOAT32.max, FLOAT32.min])
    for block, rule in itertools.product(["tensor", "row", (1, 128), (2, 5)], ["absmax", "ceil"]):
        q = check_dynamic(x, format, block, backend.device, symmetric, rule)
        assert q.scale.isfinite().all()
        for dtype in oracle.FLOATS:
            values = q.dequantize(dtype)
            assert values.isfinite().all()
            assert (values[0] == 0).all()


@every_scheme
def test_all_zero_input_has_the_smallest_scale(backend, format, symmetric):
    for block in BLOCKS[:4]:
        x = torch.zeros(2, 256, dtype=torch.bfloat16)
        q = check_dynamic(x, format, block, backend.device, symmetric)
        assert (q.scale == 2.0**-126).all()
        assert (q.dequantize() == 0).all()


@every_scheme
def test_a_non_finite_value_spoils_only_its_block(backend, format, symmetric):
    dtypes = itertools.cycle(oracle.FLOATS)
    faults = [torch.nan, -torch.nan, torch.inf, -torch.inf]
    for block, fault in itertools.product([*BLOCKS[:4], (3, 7)], faults):
        x = torch.randn(130, 264).to(next(dtypes))
        row, column = torch.randint(130, ()), torch.randint(264, ())
        x[row, column] = fault
        q = check_dynamic(x, format, block, backend.device, symmetric)
        owners = torch.arange(q.scale.numel()).view(q.scale.shape)
        owners = oracle.spread(owners, x.shape, block).expand(x.shape)
        assert torch.equal(q.dequantize().isnan().cpu(), owners == owners[row, column])


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2fnuz", "int8"])
@pytest.mark.parametrize("columns", [3, 256])
def test_a_static_scale_of_zero_gives_zeros(backend, format, columns):
    x = torch.tensor([[0.0], [2.0]]).repeat(1, columns).to(backend.device)
    q = tb.quantize(x, format, scale=torch.zeros((), device=backend.device))
    assert (q.data[0].view(torch.uint8) == 0).all()
    assert (q.dequantize() == 0).all()


def test_numpy_numbers_serve_as_scales_and_extents():
    q = tb.quantize(torch.ones(2, 4), "int8", scale=np.float32(0.25), zero_point=np.int64(1))
    assert (q.data == 5).all()
    assert tb.QuantizedTensor(
        "int8", tuple(np.array([2, 4], np.uint64)), q.data, q.scale
    ).shape == (2, 4)


def test_static_scales_saturate_and_keep_nan(backend):
    x = torch.tensor([465.0, -1000.0, torch.inf, torch.nan], device=backend.device)
    fp8 = tb.quantize(x, "fp8_e4m3", scale=1.0).dequantize()
    assert_same_bits(fp8, torch.tensor([448, -448, 448, torch.nan]))
    assert tb.quantize(x, "int8", scale=1.0).dequantize().tolist() == [127, -128, 127, 0]
    assert tb.quantize(x, "int8", scale=1.0, zero_point=7).dequantize()[-1] == 0


def test_one_signed_rows_still_hold_zero(backend):
    x = torch.stack([torch.rand(200) + 5, -torch.rand(200) - 5, torch.full((200,), 3.0)])
    q = check_dynamic(x, "int8", "row", backend.device, symmetric=False)
    assert q.zero_point.flatten().tolist() == [-128, 127, -128]


@pytest.mark.parametrize("kind", [*oracle.EIGHT_BIT, "int8+zp"])
def test_dequantize(backend, kind):
    draw = random.Random(f"{backend} {kind}")
    for shape, block in itertools.product(SHAPES, BLOCKS):
        q = samples.operand(kind, shape, block, global_scale=draw.random() < 0.3)
        q = samples.with_fields(q, data=torch.randint(256, shape, dtype=torch.uint8))
        dtype = draw.choice(oracle.FLOATS)
        values = q.to(backend.device).dequantize(dtype)
        assert_same_bits(values, oracle.dequantize(q, dtype), f"{shape} {block} {dtype}")


@pytest.mark.parametrize("format", oracle.EIGHT_BIT)
def test_dequantize_every_code_under_extreme_scales(backend, format):
    sizes = [1.0, -0.3, 0.0, 2.0**-149, 2.0**-126, 2.0**-20, 600.0, 1e37, torch.inf, torch.nan]
    data = torch.arange(256, dtype=torch.uint8).repeat(len(sizes), 1)
    q = tb.QuantizedTensor(format, data.shape, data, torch.tensor(sizes)[:, None])
    for dtype in oracle.FLOATS:
        values = q.to(backend.device).dequantize(dtype)
        assert_same_bits(values, oracle.dequantize(q, dtype), dtype)


@pytest.mark.parametrize(("format", "symmetric"), [("fp8_e4m3", True), ("int8", False)])
def test_views_give_the_bits_of_their_dense_copy(backend, format, symmetric):
    dtypes = itertools.cycle(oracle.FLOATS)
    for shape, block in itertools.product([(6, 256), (2, 3, 5, 136)], [*BLOCKS[:4], (3, 7)]):
        x = samples.varied(shape, next(dtypes)).to(backend.device)
        dense = tb.quantize(x, format, block=block, symmetric=symmetric)
        for kind in samples.VIEWS:
            context = f"{shape} {block} {kind}"
            view, q = samples.as_view(x, kind), samples.operand_view(dense, kind)
            dynamic = tb.quantize(view, format, block=block, symmetric=symmetric)
            static = tb.quantize(view, format, block=block, scale=q.scale, zero_point=q.zero_point)
            assert dynamic.data.is_contiguous() and static.data.is_contiguous()
            assert_same_quantized(dynamic, dense, context)
            assert_same_bits(static.data, dense.data, context)
            assert_same_bits(q.dequantize(x.dtype), dense.dequantize(x.dtype), context)
        check_dynamic(x[:1].expand(shape), format, block, backend.device, symmetric)


def test_nothing_is_written_outside_the_outputs(backend):
    for columns, margin, block in itertools.product([256, 131], [16, 3], BLOCKS[:4]):
        x = samples.varied((5, columns), torch.bfloat16).to(backend.device)
        samples.check_framed_quantize(x, tb.quantize(x, "int8", block=block), margin)


@every_scheme
def test_empty(backend, format, symmetric):
    for shape, block in itertools.product(
        [(0,), (0, 16), (4, 0), (0, 3, 8), (2, 0, 8)], BLOCKS[:4]
    ):
        x = torch.empty(shape, device=backend.device)
        q = tb.quantize(x, format, block=block, symmetric=symmetric)
        assert q.scale.shape == oracle.scale_shape(shape, block)
        assert (q.scale == 2.0**-126).all()
        assert q.shape == q.dequantize().shape == shape
        assert tb.quantize(x, format, block=block, scale=q.scale).shape == shape


def test_defaults_and_given_scales():
    x = torch.randn(4, 16)
    assert tb.quantize(x, "int8").block == "row"
    scale = torch.tensor([0.5])
    q = tb.quantize(x, "int8", scale=scale)
    assert q.scale is scale and q.block == "tensor"
    assert torch.equal(bits(tb.quantize(x, "int8", scale=0.5).data), bits(q.data))
    assert not tb.quantize(x.requires_grad_(), "fp8_e4m3").scale.requires_grad


@pytest.mark.parametrize(
    ("format", "block"), [("int8", (1, 128)), ("fp8_e4m3", "row"), ("fp8_e4m3", "tensor")]
)
def test_large_outputs_are_the_same_in_used_memory_as_in_new(backend, format, block):
    """A CPU writes 16 MiB or more past the caches, if their pages are mapped already."""
    x = torch.randn(65, 4096).bfloat16().to(backend.device)
    few = tb.quantize(x, format, block=block)
    q = tb.quantize(x.repeat(64, 1), format, block=block)
    bits(q.data).fill_(1)
    torch.ops.tightbit.quantize_into(q.data, q.scale, x.repeat(64, 1), q._descriptor())
    assert torch.equal(bits(q.data), bits(few.data).repeat(64, 1))
    out = q.dequantize(torch.bfloat16, out=torch.ones(q.shape, dtype=x.dtype, device=x.device))
    assert torch.equal(out, few.dequantize(torch.bfloat16).repeat(64, 1))
