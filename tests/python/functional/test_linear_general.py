"""Pairs of operands that no scheme takes have a general route, and never the generic kernel."""

import random

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_everywhere, assert_product
from support.every_choice import check_case, run_choices

pytestmark = pytest.mark.gpu

KINDS = [*tb.formats(), "int8+zp", "int4+zp"]


@pytest.mark.parametrize("kind", KINDS)
def test_float32_activations(gpu_backend, kind):
    draw = random.Random(kind)
    for m, exact in [(1, False), (19, True), (90, False)]:
        block = draw.choice(["row", (1, 64), (128, 128)])
        shape = (m, 136, 1280 if kind.endswith(("_k", "_xs")) else 1312)
        check_case(
            gpu_backend,
            draw,
            (torch.float32, kind),
            ("row", block),
            shape,
            exact,
            ["standard", "packed", "packed for others"],
        )


@pytest.mark.parametrize("kind", ["int8", "fp8_e4m3", "nvfp4", "int4", "q4_k", "q6_k"])
@pytest.mark.parametrize("m", [3, 200])
def test_float32_activations_keep_their_precision(gpu_backend, kind, m):
    """The bound for any sum is far too wide to show a lost limb."""
    x = torch.randn(m, 512, device="cuda")
    w = tb.quantize(
        torch.randn(72, 512, device="cuda"), kind, block=(128, 128) if kind == "fp8_e4m3" else None
    )
    expected = oracle.product(x, w)
    choices, outputs = run_choices(x, tb.pack(w), None, torch.float32)
    assert not choices[0].generic
    for choice, out in zip(choices, outputs[0], strict=True):
        assert (out - expected).norm() <= 1e-6 * expected.norm(), choice


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("m", [3, 200])
def test_float32_activations_at_the_ends_of_their_range(gpu_backend, kind, m):
    x = torch.zeros(m, 256, device="cuda")
    x[:3, 5] = torch.tensor([torch.finfo(torch.float32).max, -torch.inf, torch.nan])
    w = tb.quantize(torch.ones(8, 256, device="cuda"), kind, block="tensor", scale=1.0)
    _, outputs = run_choices(x, tb.pack(w), None, torch.float32)
    expected = x[:, 5:6]
    is_right = (outputs == expected) | (outputs.isnan() & expected.isnan())
    assert_everywhere(is_right, outputs, expected)


@pytest.mark.parametrize("kind", ["int8+zp", "fp8_e4m3", "int4+zp"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_blocks(gpu_backend, kind, dtype):
    draw = random.Random(f"{kind} {dtype}")
    for block, m, k in [
        ((1, 32), 1, 1100),
        ((3, 48), 16, 1152),
        ((1, 6), 70, 202),
        ((2, 100), 300, 1100),
    ]:
        for exact in (True, False):
            check_case(
                gpu_backend,
                draw,
                (dtype, kind),
                ("row", block),
                (m, 150, k),
                exact,
                ["standard", "packed"],
            )
        w = samples.operand(kind, (150, k), block, device="cuda")
        assert not tb.explain(samples.operand(dtype, (m, k), device="cuda"), w).generic


@pytest.mark.parametrize("m", [2, 100])
def test_float16_by_rows_that_it_cannot_hold(gpu_backend, m):
    """Only the small block meets activations, in channels of two different tiles."""
    w = samples.operand("int8", (70, 64), (1, 32), device="cuda")
    w.scale[[3, 69], 1] *= 2.0**-36
    x = torch.randn(m, 64, device="cuda").half()
    x[:, :32] = 0
    assert_product(tb.linear(x, w, out_dtype=torch.float32), x, w, target=gpu_backend.target)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_more_than_one_panel_and_one_pass(kind):
    x = samples.operand(torch.float32, (2100, 4096), exact=True, device="cuda")
    w = samples.operand(kind, (3000, 4096), (1, 128), exact=True, global_scale=True, device="cuda")
    bias = torch.arange(3000.0, device="cuda")
    out = tb.linear(x, tb.pack(w), bias)
    expected = oracle.product(x, w, bias).float()
    assert_everywhere(out == expected, out, expected)
