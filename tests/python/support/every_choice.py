"""Runs a product on every kernel and configuration that accepts it, and judges them all."""

import pytest
import torch

import tightbit as tb
from support import oracle, poison, samples
from support.comparisons import assert_everywhere, bits, has_block_scales, product_limits
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments

SLOW_PRODUCT = {"cpu": 10**6, "cuda": 10**9}
"""Above this many multiplications, the generic kernel runs only where it is the default."""


def forms(w, activations=None):
    return w, tb.pack(w, activations=activations)


def draw_shape(draw, backend, m, channels, depths, cpu_product):
    """With at most so many multiplications on a CPU, where some pairs run on the generic kernel."""
    while True:
        n, k = draw.choice(channels), draw.choice(depths)
        if backend.device == "cuda" or m * n * k <= cpu_product:
            return m, n, k


def run_choices(x, w, bias, dtype):
    """The choices, and their outputs twice over: [2, choices, M, N]."""
    arguments = op_arguments(x, w, bias, out_dtype=dtype)
    small = x.shape[0] * w.shape.numel() <= SLOW_PRODUCT[x.device.type]
    choices = {
        index: choice
        for index, choice in enumerate(explain.choices(arguments))
        if index == 0 or not choice.generic or small
    }
    outputs = samples.poisoned((2, len(choices), x.shape[0], w.shape[0]), dtype, x.device)
    for slot, index in enumerate(choices):
        with poison.new_memory(x.device.type):
            first = explain.run_choice(arguments, index)
        outputs[0, slot], outputs[1, slot] = first, explain.run_choice(arguments, index)
    return list(choices.values()), outputs


def judge(x, w, bias, dtype, target, exact):
    """What every output should be, and a test of outputs against it."""
    integers = all(
        getattr(q, "format", None) == "int8" and not has_block_scales(q) and q.global_scale is None
        for q in (x, w)
    )
    if exact:
        expected = oracle.product(x, w, bias).float().to(dtype)
    elif integers and {x.block, w.block} <= {"tensor", "row"}:
        expected = oracle.integer_product(x, w, bias, dtype)
    else:
        expected, allowed = product_limits(x, w, bias, dtype, target)
        return expected, lambda out: (out.double() - expected).abs() <= allowed
    return expected, lambda out: out == expected


def check_case(backend, draw, pair, layout, shape, exact, packed=None):
    m, n, k = shape
    x, w = (
        samples.operand(kind, (rows, k), block, exact=exact, global_scale=draw.random() < 0.15).to(
            backend.device
        )
        for kind, rows, block in zip(pair, (m, n), layout, strict=True)
    )
    dtype, bias_dtype = draw.choice(oracle.FLOATS), draw.choice([None, *oracle.FLOATS])
    bias = bias_dtype and samples.operand(bias_dtype, (n,), exact=exact, device=backend.device)
    expected, is_right = judge(x, w, bias, dtype, backend.target, exact)

    suited = None if isinstance(x, torch.Tensor) or x.format in oracle.WEIGHT_ONLY else x.format
    other = w.format if w.format in oracle.EIGHT_BIT else draw.choice(["int8", "fp8_e4m3"])
    weights = {
        "standard": lambda: w,
        "packed": lambda: tb.pack(w, activations=suited),
        "packed for others": lambda: tb.pack(w, activations=None if suited else other),
    }
    for form in packed or draw.choices(list(weights), weights=[2, 3, 1]):
        context = f"{pair} {layout} MNK={shape} {form} {dtype} bias={bias_dtype} exact={exact}"
        check_choices(x, weights[form](), bias, dtype, expected, is_right, context)


def check_choices(x, weight, bias, dtype, expected, is_right, context):
    """Every choice passes `is_right`, and repeats its bits."""
    choices, outputs = run_choices(x, weight, bias, dtype)
    if bool(is_right(outputs[0]).all() & (bits(outputs[0]) == bits(outputs[1])).all()):
        return
    faults = []
    for choice, first, second in zip(choices, *outputs, strict=True):
        name = f"{choice.kernel} ({choice.configuration})"
        try:
            assert_everywhere(is_right(first), first, expected, name)
            assert_everywhere(bits(first) == bits(second), second, first, f"{name} repeated")
        except AssertionError as fault:
            faults.append(str(fault))
    pytest.fail("\n".join([f"{context}: {len(faults)} of {len(choices)} choices", *faults]))


def pair_name(pair):
    return "-".join(str(kind).removeprefix("torch.") for kind in pair)
