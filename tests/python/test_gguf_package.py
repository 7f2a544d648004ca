"""GGUF's blocks against the `gguf` package, and against the errors of ggml's encoders."""

import numpy as np
import pytest
import torch

import gguf_oracle
import oracle
import samples
import tightbit as tb
from comparisons import assert_same_bits

gguf = pytest.importorskip("gguf")

GGML_ERRORS = {
    "q4_0": 0.0857,
    "q4_1": 0.0781,
    "q5_0": 0.0426,
    "q5_1": 0.0378,
    "q8_0": 0.00534,
    "q2_k": 0.296,
    "q3_k": 0.151,
    "q4_k": 0.0712,
    "q5_k": 0.0360,
    "q6_k": 0.0177,
    "iq4_nl": 0.0760,
    "iq4_xs": 0.0766,
}
"""Relative RMS error on standard normal values."""

every_format = pytest.mark.parametrize("format", oracle.GGUF)


def type_of(format):
    return gguf.GGMLQuantizationType[format.upper()]


@np.errstate(all="ignore")
def their_values(data, format):
    return torch.from_numpy(gguf.dequantize(data.cpu().numpy(), type_of(format)))


@every_format
def test_the_oracle_equals_the_package(format):
    data = gguf_oracle.arbitrary_bytes(format, (64, 1024))
    assert_same_bits(gguf_oracle.values(data, format), their_values(data, format))


@every_format
def test_dequantize_equals_the_package(backend, format):
    shape = (130, 2304)
    data = gguf_oracle.finite_blocks(format, shape)
    values = tb.QuantizedTensor(format, shape, data.to(backend.device)).dequantize()
    assert values.isfinite().all()
    assert_same_bits(values, their_values(data, format))


@every_format
def test_the_package_reads_our_blocks(device, format):
    for rule in ("absmax", "mse"):
        q = tb.quantize(samples.varied((33, 768)).to(device), format, scale_rule=rule)
        assert_same_bits(q.dequantize(), their_values(q.data, format), rule)


@every_format
def test_error_is_within_a_percent_of_ggml(device, format):
    x = torch.randn(256, 4096)
    error = their_values(tb.quantize(x.to(device), format).data, format) - x
    assert error.norm() / x.norm() <= 1.01 * GGML_ERRORS[format]


@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_bytes_equal_the_package(backend, format):
    for dtype in oracle.FLOATS:
        x = (samples.varied((65, 1056)) * 0.02).to(dtype)
        expected = torch.from_numpy(gguf.quantize(x.float().numpy(), type_of(format)))
        assert_same_bits(tb.quantize(x.to(backend.device), format).data, expected, dtype)
