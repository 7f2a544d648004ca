"""GGUF's blocks against the `gguf` package, and against the errors of ggml's encoders."""

import numpy as np
import pytest
import torch

import tightbit as tb
from support import gguf_oracle, oracle, samples
from support.comparisons import assert_same_bits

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


def fp4_blocks(format):
    """Rows of blocks, each under one scale byte, and together with every code under every byte."""
    scales, size = {"mxfp4": (1, 17), "nvfp4": (4, 36)}[format]
    blocks = torch.randint(256, (256, 9, size), dtype=torch.uint8)
    blocks[:, 0, scales:] = torch.arange(size - scales) % 16 * 17
    blocks[:, :8, :scales] = torch.arange(256)[:, None, None]
    blocks[:, 8, :scales] %= 255
    return blocks.flatten(1)


def test_mxfp4_converts_losslessly(device):
    data = fp4_blocks("mxfp4")
    q = tb.QuantizedTensor.from_gguf(data.to(device), "MXFP4")
    assert (q.format, q.shape, q.nbytes) == ("mxfp4", (256, 288), data.nbytes)
    expected, largest = their_values(data, "mxfp4"), torch.finfo(torch.float32).max
    assert (expected[255].abs() == 2.0**127).any()
    assert_same_bits(q.dequantize(), expected.clamp(-largest, largest))


def test_nvfp4_converts_losslessly(device):
    data = fp4_blocks("nvfp4")
    expected = their_values(data, "nvfp4")
    expected[255, :512] = torch.nan
    q = tb.QuantizedTensor.from_gguf(data.to(device), "NVFP4")
    assert (q.format, q.shape, q.nbytes) == ("nvfp4", (256, 576), data.nbytes)
    assert_same_bits(q.dequantize(), expected)
    factor = torch.tensor([0.3], device=device)
    scaled = tb.QuantizedTensor.from_gguf(data.to(device), "nvfp4", global_scale=factor)
    assert_same_bits(scaled.dequantize(), expected * factor.cpu())


def test_tensors_of_a_file(tmp_path):
    values, path = torch.randn(2, 3, 256), tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for format in oracle.GGUF:
        writer.add_tensor(format, tb.quantize(values, format).data.numpy(), None, type_of(format))
    for format in ("mxfp4", "nvfp4"):
        data = fp4_blocks(format)[120:126].view(2, 3, -1)
        writer.add_tensor(format, data.numpy(), None, type_of(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = gguf.GGUFReader(path, "c").tensors
    assert len(tensors) == 14
    for tensor in tensors:
        data = torch.from_numpy(tensor.data)
        q = tb.QuantizedTensor.from_gguf(data, tensor.tensor_type.name)
        assert (q.format, list(q.shape)) == (tensor.name, tensor.shape.tolist()[::-1])
        assert (q.data.data_ptr() == data.data_ptr()) == (q.format in oracle.GGUF)
        assert_same_bits(q.dequantize(), their_values(data, q.format), q)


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


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_bytes_equal_the_package(backend, format):
    for dtype in oracle.FLOATS:
        x = (samples.varied((65, 1056)) * 0.02).to(dtype)
        expected = torch.from_numpy(gguf.quantize(x.float().numpy(), type_of(format)))
        assert_same_bits(tb.quantize(x.to(backend.device), format).data, expected, dtype)
