"""Sweeps and sizes that are too costly for every run."""

import pytest
import torch

import oracle
import samples
import tightbit as tb
from comparisons import assert_same_bits

pytestmark = pytest.mark.exhaustive

CHUNK = 2**26


@pytest.mark.gpu
@pytest.mark.parametrize("quarter", range(4))
def test_cpu_and_gpu_cast_every_float32_alike(quarter):
    steps = torch.arange(CHUNK, dtype=torch.int32)
    for start in range((quarter - 2) * 2**30, (quarter - 1) * 2**30, CHUNK):
        x = (steps + start).view(torch.float32)
        on_gpu = x.cuda()
        for dtype in map(oracle.code_dtype, oracle.FP8):
            assert_same_bits(tb.cast(on_gpu, dtype), tb.cast(x, dtype), f"{dtype} {start:#x}")


def test_offsets_past_32_bits(gpu_backend):
    """The last rows of a tensor with over 2^31 elements equal those rows on their own."""
    x = torch.randn(61_696, 34_816, dtype=torch.bfloat16, device="cuda")
    last = x[-128:].clone()
    fp8 = torch.float8_e4m3fn
    assert_same_bits(tb.cast(x, fp8)[-128:], tb.cast(last, fp8))
    for options in [{"block": (1, 128)}, {"block": (128, 128)}, {"scale": 0.05}, {"block": "row"}]:
        whole, alone = (tb.quantize(each, "int8", **options) for each in (x, last))
        assert_same_bits(whole.data[-128:], alone.data, options)
        values = whole.dequantize(x.dtype)[-128:]
        assert_same_bits(values, alone.dequantize(x.dtype), options)

    packed = tb.pack(whole, activations="int8")
    for rows in (8, 136):
        other = samples.operand("int8", (rows, x.shape[1]), device="cuda")
        assert_same_bits(tb.linear(whole, other)[-128:], tb.linear(alone, other), rows)
        for weight in (whole, packed):
            assert_same_bits(tb.linear(other, weight)[:, -128:], tb.linear(other, alone), rows)


def test_outputs_past_32_bits(gpu_backend):
    x, w = (samples.operand("int8", (rows, 128), device="cuda") for rows in (66_000, 33_000))
    last = samples.with_fields(x, data=x.data[-8:], scale=x.scale[-8:])
    assert_same_bits(tb.linear(x, w)[-8:], oracle.integer_product(last, w, None, torch.bfloat16))
