"""`torch.set_flush_denormal` changes no byte, and no call changes it."""

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.child_process import run_python
from support.comparisons import assert_same_leaves
from tightbit.compat import vllm


def is_flushing():
    return (torch.ones(1, dtype=torch.int32).view(torch.float32) * 1).view(torch.int32).item() == 0


def flushed(function):
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush on this processor")
    try:
        result = function()
        assert is_flushing()
    finally:
        torch.set_flush_denormal(False)
    return result


def assert_unchanged(function):
    assert_same_leaves(flushed(function), function())


def tiny(shape, device, dtype=torch.float32):
    """Rows of zeros, of subnormals, and of normal values whose scales or squares are subnormal."""
    factors = torch.tensor([0, 2.0**-140, 2.0**-128, 2.0**-122, 2.0**-66, 1])
    return (torch.randn(shape) * factors[torch.arange(shape[0]) % 6, None]).to(device, dtype)


def test_zeros_in_mxfp8(backend):
    q = flushed(lambda: tb.quantize(torch.zeros(1, 32, device=backend.device), "mxfp8"))
    assert not q.data.view(torch.uint8).any() and not flushed(q.dequantize).any()


@pytest.mark.parametrize("format", tb.formats())
def test_conversions_and_products(backend, format):
    ordinary = torch.randn(6, 256).to(backend.device)
    activations = "int8" if format in oracle.WEIGHT_ONLY else format

    def run(x):
        q = tb.quantize(x, format)
        packed = tb.pack(q, activations=activations)
        return [
            (q, tb.quantize(x, format, scale_rule="mse"), q.dequantize(x.dtype), packed.unpack()),
            [tb.linear(each, packed) for each in (x, ordinary, ordinary[:1])],
            [tb.linear(each, packed, activations=activations) for each in (x, ordinary)],
        ]

    for dtype in (torch.float32, torch.bfloat16):
        x = tiny((6, 256), backend.device, dtype)
        assert_unchanged(lambda x=x: run(x))


def test_given_scales_and_casts(backend):
    x, every = tiny((6, 64), backend.device), samples.every_value(torch.float16).to(backend.device)
    for value in (0.0, 2.0**-135):
        scale = torch.tensor(value, device=backend.device)
        for format in ("int8", "fp8_e4m3", "nvfp4"):
            assert_unchanged(lambda f=format, scale=scale: tb.quantize(x, f, scale=scale))
    assert_unchanged(lambda: [tb.cast(each, torch.float8_e5m2) for each in (x, every)])


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_fused_ops(backend, format):
    x = tiny((6, 256), backend.device)
    ones, near_least_mean = torch.ones_like(x), torch.randn_like(x) * 2.0**-62
    assert_unchanged(lambda: tb.rms_norm_quantize(x, ones[0], format, residual=x))
    assert_unchanged(lambda: tb.rms_norm_quantize(near_least_mean, ones[0], format, eps=2.0**-127))
    assert_unchanged(lambda: tb.silu_mul_quantize(ones, x, format))


def test_a_drop_in_whose_global_scale_has_a_subnormal_reciprocal(device):
    x, global_scale = tiny((6, 64), device), torch.tensor(2.0**127, device=device)
    assert_unchanged(lambda: vllm.scaled_fp4_quant(x, global_scale))


def test_an_error_leaves_the_mode_alone():
    def fail():
        with pytest.raises((RuntimeError, ValueError), match="scale_rule"):
            torch.ops.tightbit.quantize(torch.ones(1, 32), "format=fp8_e4m3 block=1x0", True, 7)

    flushed(fail)


@pytest.mark.parametrize("first_user", ["torch", "tightbit"])
def test_worker_threads(first_user):
    """They inherit the mode of the thread that starts them, whoever asks for them first."""
    result = run_python(
        f"""
        torch.set_num_threads(1)
        bits = torch.arange(1, 2**18 + 1, dtype=torch.int32).view(256, 1024)
        x, identity = bits.view(torch.float32) * 2**8, tb.quantize(torch.eye(1024), "int8")

        def run():
            q = tb.quantize(x, "mxfp8")
            fused = tb.rms_norm_quantize(x, x[-1], "int8", residual=x)
            out = [q.data, q.scale, q.dequantize(), fused[1], tb.linear(x[:4], identity)]
            return [each.view(torch.uint8) for each in out]

        def count_unflushed():
            return (bits.view(torch.float32) * 1).view(torch.int32).count_nonzero()

        expected = run()
        assert torch.set_flush_denormal(True)
        torch.set_num_threads(4)
        if {first_user == "torch"}:
            assert count_unflushed() == 0
        assert all(map(torch.equal, run(), expected))
        assert count_unflushed() == 0
        """
    )
    assert result.returncode == 0, result.stderr
