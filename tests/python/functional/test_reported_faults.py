"""Inputs on which other low-precision kernels have been reported to fail, with their right results.

Those that a test of their subject already holds are not repeated here.
"""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, poison, samples
from support.comparisons import (
    assert_everywhere,
    assert_product,
    assert_same_bits,
    assert_same_quantized,
    bits,
)
from support.every_choice import forms, run_choices
from support.guards import Guards, Placement
from tightbit.compat import aiter, sglang, trtllm, vllm

E4M3, HALF = torch.float8_e4m3fn, torch.bfloat16


def test_a_row_of_zeros_comes_back_as_zeros_from_every_quantizer(backend):
    x = torch.stack([torch.zeros(16), torch.randn(16)]).to(backend.device, HALF)
    alone, q = (tb.quantize(rows, "fp8_e4m3") for rows in (x[1:], x))
    assert_same_bits(q.data[1:], alone.data)
    assert_same_bits(q.scale[1:], alone.scale)
    fused = tb.rms_norm_quantize(x, x[1], "fp8_e4m3", eps=0), tb.silu_mul_quantize(x, x, "int8")
    for index, (codes, scale) in enumerate(
        [
            *((each.data, each.scale) for each in (q, *fused)),
            vllm.scaled_fp8_quant(x[:1]),
            vllm.scaled_fp8_quant(x, use_per_token_if_dynamic=True),
            vllm.per_token_group_quant_fp8(x, 16, eps=0.0),
            vllm.scaled_int8_quant(x)[:2],
            aiter.per_tensor_quant(x[:1], E4M3),
            aiter.rocm_aiter_per_token_quant(x, E4M3),
            aiter.rocm_aiter_group_fp8_quant(x, 16),
        ]
    ):
        assert not codes[0].float().any(), index
        assert scale.isfinite().all() and (scale > 0).all(), index


def test_an_all_zero_tensor_survives_its_infinite_global_scale(backend):
    """Callers of the FP4 functions pass `448 * 6 / amax`."""
    x, w = torch.zeros(2, 32).to(backend.device), torch.randn(3, 32).to(backend.device)
    scales = [448 * 6 / each.abs().max() for each in (x, w)]
    (a, a_sf), (b, b_sf) = map(trtllm.fp4_quantize, (x, w), scales, (16, 16))
    assert not a.any()
    assert not trtllm.e2m1_and_ufp8sf_scale_to_float_v2(a, a_sf, 1 / scales[0], 16, 1).any()
    assert not trtllm.fp4_gemm(a, b, a_sf, b_sf, 1 / (scales[0] * scales[1])).any()


def test_the_padding_of_swizzled_scales_is_written(backend):
    x = torch.full((1, 16), 6.0, dtype=HALF, device=backend.device)
    with poison.new_memory(backend.device):
        _, scales = vllm.scaled_fp4_quant(x, torch.ones(1, device=backend.device))
    assert bits(scales).flatten().tolist() == [0x38] + [0] * 511


def test_the_padding_of_swizzled_scales_is_never_multiplied(backend):
    for m in (1, 70):
        x, w = (samples.operand("nvfp4", (rows, 48), exact=True) for rows in (m, 15))
        scales = [oracle.swizzle(q.scale) for q in (x, w)]
        for table, q in zip(scales, (x, w), strict=True):
            table[oracle.swizzle(torch.ones_like(q.scale)) == 0] = samples.POISON
        operands = (x.data, w.data, *scales, x.global_scale * w.global_scale)
        out = trtllm.fp4_gemm(*(each.to(backend.device) for each in operands), False, torch.float32)
        assert_same_bits(out, oracle.product(x, w).float(), m)


def test_a_layer_whose_width_is_no_multiple_of_16(backend):
    floats = torch.nn.Linear(32, 15).to(backend.device, HALF)
    x = torch.randn(2, 32).to(backend.device, HALF)
    w = samples.rounded(floats.weight.detach(), "fp8_e4m3", "row")
    for activations, seen in [(None, x), ("fp8_e4m3", samples.rounded(x, "fp8_e4m3", "row"))]:
        layer = tb.nn.Linear.from_float(floats, "fp8_e4m3", activations=activations)
        assert_product(layer(x), seen, w, floats.bias, backend.target, activations)


@pytest.mark.parametrize("m", [1, 257, 8352])
def test_row_scales_are_not_read_beyond_a_partial_tile(gpu_backend, m):
    """To see every read, run it under `compute-sanitizer` with the caching allocator off."""
    x, w = (tb.quantize(torch.randn(rows, 4096, device="cuda"), "fp8_e4m3") for rows in (m, 1536))
    for a, b in ((x, w), Guards("cuda", [Placement(at_end=True)]).place((x, w))):
        out = vllm.cutlass_scaled_mm(a.data, b.data.T, a.scale, b.scale, HALF)
        assert_product(out, x, w, None, gpu_backend.target)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 16, 16), (16, 0, 16), (16, 16, 0)])
def test_scaled_matmuls_take_empty_operands(backend, m, k, n):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, device=backend.device).to(dtype)

    bias, blocks = torch.randn(n).to(backend.device), -(-k // 128)
    fp8, int8 = ((ones(m, k, dtype=d), ones(n, k, dtype=d).T) for d in (E4M3, torch.int8))
    rows = (ones(m, 1), ones(n, 1), torch.float32)
    blockwise = (ones(m, blocks), ones(blocks, -(-n // 128)), torch.float32)
    sums, azp = ones(n, dtype=torch.int32) * k, ones(m, dtype=torch.int32)
    with poison.new_memory(backend.device):
        outputs = [
            vllm.cutlass_scaled_mm(*fp8, ones(1), ones(1), torch.float32, bias),
            vllm.cutlass_scaled_mm(*fp8, *rows, bias),
            vllm.cutlass_scaled_mm(*fp8, *blockwise, bias),
            vllm.cutlass_scaled_mm_azp(*int8, *rows, sums, azp, bias),
            sglang.int8_scaled_mm(*int8, *rows, bias),
            sglang.fp8_scaled_mm(*fp8, *rows, bias),
            sglang.fp8_blockwise_scaled_mm(*fp8, *blockwise) + bias,
        ]
    for index, out in enumerate(outputs):
        assert torch.equal(out, bias.expand(m, n)), index


def test_the_first_columns_of_a_wider_tensor(backend):
    x = torch.arange(1, 65).view(2, 32).to(backend.device, HALF)[:, :16]
    expected = samples.rounded(x, "nvfp4")
    assert_same_quantized(tb.quantize(x, "nvfp4"), expected)
    codes, _ = vllm.scaled_fp4_quant(x, 1 / expected.global_scale)
    assert_same_bits(codes, expected.data)


def test_a_long_fp8_sum_loses_at_most_one_stretch_of_small_terms(backend):
    """Hopper's accumulator drops the terms beside 256, until it is emptied after 128 of them."""
    row = torch.full((1, 4096), 2.0**-5).index_fill(1, torch.tensor(0), 16).to(backend.device)
    exact = torch.tensor(256 + 4095 * 2.0**-10, device=backend.device)
    lost = 127 * 2.0**-10 if backend.target == "sm_90a" else 0
    for m in (1, 70):
        x, w = (tb.quantize(row.repeat(rows, 1), "fp8_e4m3", scale=1.0) for rows in (m, 1))
        for weight in forms(w, "fp8_e4m3"):
            choices, outputs = run_choices(x, weight, None, torch.float32)
            for choice, out in zip(choices, outputs[0], strict=True):
                assert_everywhere((exact - lost <= out) & (out <= exact), out, exact, choice)


def test_2000_calls_on_128_tokens_give_the_same_bits(device):
    n, k = (1024, 2048) if device == "cuda" else (40, 256)
    x = samples.operand("fp8_e4m3", (128, k), (1, 128), device=device)
    w = samples.operand("fp8_e4m3", (n, k), (128, 128), device=device)
    weights = itertools.cycle(forms(w, "fp8_e4m3"))
    first = [tb.linear(x, next(weights)) for _ in range(2)]
    for out in first:
        assert_product(out, x, w)
    # In bursts, so that on a GPU the calls overlap.
    for _ in range(20):
        outputs = torch.stack([tb.linear(x, next(weights)) for _ in range(100)])
        assert_same_bits(outputs, torch.stack(first * 50))


def test_4096_bytes_in_blocks_of_64_on_every_instruction_set(backend):
    for format in ("int8", "int4"):
        q = samples.operand(format, (4096 * (1 + (format == "int4")),), (1, 64))
        assert q.data.shape == (4096,)
        assert_same_bits(q.to(backend.device).dequantize(), oracle.dequantize(q, torch.float32))
