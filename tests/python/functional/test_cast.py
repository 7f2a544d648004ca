import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits, bits


def cast(x, format, device):
    return tb.cast(x.to(device), oracle.code_dtype(format))


def test_every_format_has_an_oracle():
    assert set(tb.formats()) == {*oracle.FORMATS, *oracle.GGUF}


@pytest.mark.parametrize("format", oracle.FP8)
def test_equals_ml_dtypes(backend, format):
    inputs = {
        "float16": samples.every_value(torch.float16),
        "bfloat16": samples.every_value(torch.bfloat16),
        "midpoints": samples.rounding_edges(format),
        "random bits": torch.randint(-(2**31), 2**31, (50_001,)).int().view(torch.float32),
    }
    for name, x in inputs.items():
        assert_same_bits(cast(x, format, backend.device), oracle.cast(x, format), name)


def test_known_e4m3_bytes(backend):
    known = {
        256.0: 0x78,
        288.0: 0x79,
        448.0: 0x7E,
        465.0: 0x7E,
        -1000.0: 0xFE,
        torch.inf: 0x7E,
        1.0625: 0x38,
        0.75 * 2**-9: 0x01,
        0.5 * 2**-9: 0x00,
        -(2.0**-20): 0x80,
    }
    codes = cast(torch.tensor(list(known)), "fp8_e4m3", backend.device)
    assert bits(codes).tolist() == list(known.values())


@pytest.mark.parametrize("format", oracle.FP8)
def test_edges_of_the_range(backend, format):
    values = oracle.code_values(format).float()
    top, smallest = oracle.top(format), values[1]
    binade = values[(values > top / 2) & (values <= top)]
    above_half = (smallest / 2).nextafter(smallest)
    x = torch.cat([binade, torch.tensor([above_half, -smallest / 2, -torch.inf, torch.nan])])
    expected = torch.cat([binade, torch.tensor([smallest, 0.0, -top, torch.nan])])
    actual = cast(x, format, backend.device).cpu().float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_any_shape_and_view(backend):
    for dtype in oracle.FLOATS:
        for shape in [(1,), (67,), (5, 131), (64, 256), (2, 3, 4, 17)]:
            x = samples.varied(shape, dtype).to(backend.device)
            expected = oracle.cast(x, "fp8_e4m3")
            for kind in samples.VIEWS:
                codes = tb.cast(samples.as_view(x, kind), torch.float8_e4m3fn)
                assert codes.is_contiguous()
                assert_same_bits(codes, expected, f"{dtype} {shape} {kind}")
    for shape in [(), (0,), (3, 0), (0, 2, 5)]:
        codes = cast(torch.ones(shape), "fp8_e5m2", backend.device)
        assert_same_bits(codes, torch.ones(shape).to(torch.float8_e5m2))


@pytest.mark.exhaustive
@pytest.mark.gpu
@pytest.mark.parametrize("quarter", range(4))
def test_cpu_and_gpu_cast_every_float32_alike(quarter):
    chunk = 2**26
    steps = torch.arange(chunk, dtype=torch.int32)
    for start in range((quarter - 2) * 2**30, (quarter - 1) * 2**30, chunk):
        x = (steps + start).view(torch.float32)
        on_gpu = x.cuda()
        for dtype in map(oracle.code_dtype, oracle.FP8):
            assert_same_bits(tb.cast(on_gpu, dtype), tb.cast(x, dtype), f"{dtype} {start:#x}")
