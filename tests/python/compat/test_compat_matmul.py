"""The drop-in matmuls."""

import itertools
import random

import pytest
import torch

from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits
from tightbit.compat import sglang, vllm

GRID_M = (1, 16, 32, 64, 128, 512, 1024, 4096, 8192)
GRID_N = (16, 128, 512, 1024, 4096, 8192, 16384)
GRID_K = (512, 1024, 4096, 8192, 16384)
HALVES = (torch.float16, torch.bfloat16)


def check_int8_grid(device, k, sizes):
    """Every size is a corner of one product, so one exact sum serves them all."""
    rows, channels = (max(extents) for extents in zip(*sizes, strict=True))
    a, w = (
        torch.randint(-128, 128, (n, k), device=device, dtype=torch.int8) for n in (rows, channels)
    )
    scale_a, scale_b, bias = (torch.randn(n, device=device) for n in (rows, channels, channels))
    scaled = (a.double() @ w.double().T).float() * scale_a[:, None] * scale_b
    # In the first row the bias nearly cancels every other product, which shows a fused epilogue.
    bias[::2] = -scaled[0, ::2].clamp(-60_000, 60_000)
    for dtype, has_bias in itertools.product(HALVES, (False, True)):
        narrow_bias = bias.to(dtype)
        expected = (scaled + narrow_bias.float() if has_bias else scaled).to(dtype)
        for m, n in sizes:
            operands = (a[:m], w[:n].T, scale_a[:m], scale_b[:n])
            out = sglang.int8_scaled_mm(*operands, dtype, narrow_bias[:n] if has_bias else None)
            # Equality is stronger than assert_close, and much quicker.
            assert_same_bits(out, expected[:m, :n], f"{m} {n} {k} {dtype} bias={has_bias}")
        torch.testing.assert_close(out[:16], expected[: min(m, 16), :n])


@pytest.mark.parametrize("k", GRID_K)
def test_int8_scaled_mm_grid(backend, k):
    sizes = list(itertools.product(GRID_M, GRID_N))
    if backend.device == "cpu":
        affordable = [
            (m, n) for m, n in sizes if m <= 512 and m * n * k <= 2**26 and n * k <= 2**22
        ]
        for size in random.Random(f"{backend} {k}").sample(affordable, 2):
            check_int8_grid("cpu", k, [size])
    else:
        check_int8_grid("cuda", k, sizes)


def test_cutlass_scaled_mm_equals_int8_scaled_mm(backend):
    for m, dtype in itertools.product((1, 33, 130), HALVES):
        x, w = (samples.operand("int8", (n, 528), device=backend.device) for n in (m, 72))
        for bias in (None, torch.randn(72).to(backend.device, dtype)):
            arguments = (x.data, w.data.T, x.scale, w.scale, dtype, bias)
            out = vllm.cutlass_scaled_mm(*arguments)
            assert_same_bits(out, sglang.int8_scaled_mm(*arguments))
            assert_same_bits(out, oracle.integer_product(x, w, bias, dtype))


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "fp8_e4m3fnuz"])
def test_tensor_and_row_scales(device, format):
    other = sglang.int8_scaled_mm if format == "int8" else sglang.fp8_scaled_mm
    shapes = [(5, 48, 256), (1, 15, 33), (0, 16, 16), (4, 16, 0)]
    dtypes = itertools.cycle(oracle.FLOATS)
    for (m, n, k), *blocks in itertools.product(shapes, ("tensor", "row"), ("tensor", "row")):
        x = samples.operand(format, (m, k), blocks[0], device=device)
        w = samples.operand(format, (n, k), blocks[1], device=device)
        dtype = next(dtypes)
        bias = torch.randn(n).to(device, dtype)
        out = vllm.cutlass_scaled_mm(x.data, w.data.T, x.scale, w.scale.T, dtype, bias)
        assert out.dtype == dtype
        assert_product(out, x, w, bias, context=f"{m} {n} {k} {blocks}")
        row_major = samples.as_view(w.data, "transposed").T
        same = other(x.data, row_major, x.scale.flatten(), w.scale.flatten(), dtype, bias[None])
        assert_same_bits(same, out)


def test_leading_axes(device):
    x, w = (samples.operand("int8", shape, device=device) for shape in [(2, 3, 64), (16, 64)])
    for scale in (x.scale, x.scale.view(6, 1)):
        out = vllm.cutlass_scaled_mm(x.data, w.data.T, scale, w.scale, torch.bfloat16)
        assert_product(out, x, w)


def test_batched_groups_feed_the_blockwise_product(device):
    w = samples.operand("fp8_e4m3", (16, 256), (128, 128), device=device)
    values = torch.randn(2, 3, 256).to(device)
    codes, scale = vllm.per_token_group_quant_fp8(values, 128, column_major_scales=True)
    out = vllm.cutlass_scaled_mm(codes, w.data.T, scale, w.scale.T, torch.bfloat16)
    assert_product(out, samples.rounded(values, "fp8_e4m3", (1, 128)), w)


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_views_give_the_bits_of_their_dense_copy(backend, format):
    x, w = (samples.operand(format, (n, 272), device=backend.device) for n in (9, 40))
    dense = (x.data, w.data, x.scale, w.scale, torch.randn(40).to(backend.device, torch.half))

    def run(a, b, scale_a, scale_b, bias):
        return vllm.cutlass_scaled_mm(a, b.T, scale_a, scale_b, torch.half, bias)

    for kind in samples.VIEWS:
        assert_same_bits(run(*samples.operand_view(dense, kind)), run(*dense), kind)


@pytest.mark.parametrize("shape", [(7, 256, 384), (130, 200, 300), (1, 128, 256), (5, 384, 128)])
def test_blockwise_scales(backend, shape):
    m, n, k = shape
    x = samples.operand("fp8_e4m3", (m, k), (1, 128), exact=True, device=backend.device)
    w = samples.operand("fp8_e4m3", (n, k), (128, 128), exact=True, device=backend.device)
    expected = oracle.product(x, w).float().bfloat16()
    for scale_a in (samples.as_view(x.scale, "transposed"), x.scale):
        for function in (vllm.cutlass_scaled_mm, sglang.fp8_blockwise_scaled_mm):
            out = function(x.data, w.data.T, scale_a, w.scale.T, torch.bfloat16)
            assert torch.equal(out, expected)
    vectors = (x.scale.squeeze(0), w.scale.T.squeeze(1))
    out = sglang.fp8_blockwise_scaled_mm(x.data, w.data.T, *vectors, torch.bfloat16)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("m", [0, 1, 9, 130])
def test_azp(backend, m):
    device, dtype = backend.device, torch.bfloat16
    w, bias = samples.operand("int8", (40, 272), device=device), torch.randn(40).to(device, dtype)
    sums = w.data.sum(1, dtype=torch.int32)

    def run(x, *corrections):
        return vllm.cutlass_scaled_mm_azp(
            x.data, w.data.T, x.scale, w.scale, dtype, *corrections, bias
        )

    x = samples.operand("int8+zp", (m, 272), device=device)
    assert_same_bits(run(x, sums, x.zero_point), oracle.integer_product(x, w, bias, dtype))

    single = samples.operand("int8+zp", (m, 272), "tensor", device=device)
    expected = oracle.integer_product(single, w, bias, dtype)
    assert_same_bits(run(single, sums * single.zero_point, None), expected)
    assert_same_bits(run(single, sums, single.zero_point.expand(m, 1)), expected)

    # The given sums count, not the weight's own.
    uncorrected = oracle.integer_product(samples.with_fields(x, zero_point=None), w, bias, dtype)
    assert_same_bits(run(x, sums * 0, x.zero_point), uncorrected)
