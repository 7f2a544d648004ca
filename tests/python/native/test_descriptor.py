"""The text that tells an op all but its tensors, and the type of the library's errors."""

import pytest
import torch

import tightbit as tb
from support.comparisons import assert_same_bits
from tightbit._functional.operands import op_arguments
from tightbit._native.descriptor import parse
from tightbit._native.library import ops, typed
from tightbit._native.linear import run_linear

GOOD = "format=int8 block=1x0"


@pytest.mark.parametrize(
    ("format", "block"),
    [("int8", "row"), ("int8", "tensor"), ("fp8_e4m3", (1, 128)), ("mxfp4", None)],
)
def test_quantized_activations_by_a_packed_weight(device, format, block):
    w = tb.pack(tb.quantize(torch.randn(24, 256, device=device), format), activations=format)
    x = tb.quantize(torch.randn(3, 2, 256, device=device).transpose(0, 1), format, block=block)
    bias = torch.randn(24, device=device)
    arguments = op_arguments(x, w, bias)
    assert_same_bits(ops._differentiable_linear(*arguments), ops.linear.default(*arguments))
    results = torch.library.opcheck(ops.linear.default, arguments, test_utils="test_faketensor")
    assert results == {"test_faketensor": "SUCCESS"}
    tb.linear(x, w, bias.requires_grad_()).sum().backward()
    assert bias.grad.eq(6).all()


def test_python_reads_the_fields_that_the_library_writes():
    q = tb.quantize(torch.randn(24, 256).half(), "int4", block=(1, 64), symmetric=False)
    x = torch.randn(2, 256)
    fields = parse(op_arguments(x, tb.pack(q), None, "int8", (1, 32), None, torch.float16)[2])
    assert (fields.format.name, fields.block, fields.shape) == ("int4", (1, 64), (24, 256))
    assert fields.has_zero_point and fields.global_scales == 0
    assert fields.scale_dtype == fields.out_dtype == torch.float16
    assert (fields.x_format, fields.activations.name, fields.x_block) == (None, "int8", (1, 32))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1 2 ",
        "format=int8",
        "block=1x0",
        "format=int8 block=1",
        "format=int8 block=-1x0",
        f"{GOOD} block=1x0",
        f"{GOOD} colour=red",
        f"{GOOD} shape=4x32",
        f"{GOOD} choice={'9' * 20}",
    ],
)
def test_a_bad_descriptor_is_refused(text):
    w = tb.quantize(torch.ones(4, 32), "int8")
    with pytest.raises(ValueError, match=r"tightbit\.linear: a descriptor .* got"):
        run_linear(torch.ones(1, 32), w.data, text, None, None, None, None, w.scale)


def test_only_the_librarys_own_refusal_becomes_a_value_error():
    with pytest.raises(ValueError, match="same number of columns"):
        tb.linear(torch.ones(1, 31), tb.quantize(torch.ones(4, 32), "int8"))
    other = RuntimeError("tightbit.linear: the weight was written to before its backward")
    assert typed(other) is other


@pytest.mark.parametrize("block", [None, "row"])
def test_static_scales_with_other_leading_axes_are_refused(block):
    x, w = torch.ones(2, 3, 32), tb.quantize(torch.ones(4, 32), "int8")
    options = {"activations": "int8", "activation_block": block}
    assert tb.linear(x, w, activation_scale=torch.ones(2, 3, 1), **options).shape == (2, 3, 4)
    with pytest.raises(ValueError, match=r"leading axes, got \[3, 2, 1\]"):
        tb.linear(x, w, activation_scale=torch.ones(3, 2, 1), **options)
