"""Stacks of experts, and the routed block in float64."""

import math

import torch

from support import oracle, samples
from tightbit._core.stacks import matrix_of, stack


def stack_of(kind, shape, block="row", *, device="cpu", **options):
    """`samples.operand`, for each expert. One seed gives all their scales one dtype."""
    experts, *matrix = shape
    matrices = [samples.operand(kind, tuple(matrix), block, **options) for _ in range(experts)]
    if matrices[0].format == "int4":
        dtype = matrices[0].scale.dtype
        matrices = [samples.with_fields(w, scale=w.scale.to(dtype)) for w in matrices]
    return stack(matrices, experts).to(device)


def values_of(w):
    return torch.stack([oracle.exact_values(matrix_of(w, e)) for e in range(w.shape[0])])


def ends_of(sizes, device="cpu", dtype=torch.int32):
    return torch.tensor(sizes).cumsum(0).to(device, dtype)


def routing(tokens, experts, slots, device="cpu"):
    weights, ids = torch.rand(tokens, experts).topk(slots)
    return ids.to(device), weights.to(device)


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return gate * gate.sigmoid() * up


def block(x, gate_up, down, ids, weights, activation=swiglu, **options):
    """The sums, and those of their terms' magnitudes. `gate_up` and `down` are float64."""
    biases = [options.get(name) for name in ("gate_up_bias", "down_bias")]
    first, second = (
        w.new_zeros(w.shape[:2]) if b is None else b.double()
        for w, b in zip((gate_up, down), biases, strict=True)
    )
    weights_input = options.get("weights_input", False)
    out = gate_up.new_zeros(len(x), down.shape[1])
    magnitude = torch.zeros_like(out)
    for expert in range(len(down)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        factors = weights[tokens, slots, None].double()
        rows = x[tokens].double() * (factors if weights_input else 1)
        hidden = activation(rows @ gate_up[expert].T + first[expert])
        after = 1 if weights_input else factors
        out = out.index_add(0, tokens, after * (hidden @ down[expert].T + second[expert]))
        terms = hidden.abs() @ down[expert].abs().T + second[expert].abs()
        magnitude = magnitude.index_add(0, tokens, abs(after) * terms)
    return out, magnitude.detach()


def assert_block(out, expected, context=""):
    """Within a few roundings to the dtype of `out`, of the terms' magnitudes.

    A weight, the activation's result and the sum are each rounded at most once. An error in the
    first product grows as the root of its length, which float32 alone would show.
    """
    values, magnitude = expected
    assert out.shape == values.shape, context
    bound = max(2 * torch.finfo(out.dtype).eps, 2.0**-17) * magnitude
    error = (out.detach().double() - values.detach()).abs()
    worst = (error / bound).nan_to_num(0, math.inf).max() if out.numel() else 0
    assert (error <= bound).all(), f"{context}: an error is {worst:.3g} times its bound"
