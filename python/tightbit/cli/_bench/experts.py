"""A whole block of experts, from the routing to the weighted sum, against its floor and others'."""

import statistics
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from tightbit import moe, pack
from tightbit._core.stacks import stack
from tightbit._native.library import ops
from tightbit._tuning.timing import Contender, rotation
from tightbit.cli._bench import ggml, rivals
from tightbit.cli._bench.measure import (
    Baselines,
    Entry,
    Measurement,
    measure,
    random_bytes,
    random_floats,
)
from tightbit.cli._bench.plan import Case, Mixture, Pair, group_of
from tightbit.cli._terminal import first_line

SKEWED = "ours, skewed"
HUMMING = "Humming, products only"

_DISTINCT_EXPERTS = 7
"""The others repeat these, which saves making them."""
_SAMPLED_TOKENS = 8
_ROUTINGS = 16
_ERRORS = {None: 2**-6, "int8": 2**-5, "fp8_e4m3": 2**-3}
"""By the activations' format, the relative error that a token's row may have."""


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor


class Stacks:
    """Random experts, in the form that each contender takes. They serve every number of tokens."""

    def __init__(self, pair: Pair, mixture: Mixture, device: torch.device) -> None:
        self.device, self.count, self._pair = device, mixture.experts, pair
        shapes = (2 * mixture.width, mixture.hidden), (mixture.hidden, mixture.width)
        distinct = [
            [
                pair.w.quantize(random_floats(n, k, device) / k**0.5)
                for _ in range(_DISTINCT_EXPERTS)
            ]
            for n, k in shapes
        ]
        self.values = [torch.stack([w.dequantize() for w in each]) for each in distinct]
        self.quantized = [
            stack((each[e % _DISTINCT_EXPERTS] for e in range(self.count)), self.count)
            for each in distinct
        ]
        activations = None if pair.x is None else pair.x.format
        self.packed = [pack(w, activations=activations) for w in self.quantized]

    @cached_property
    def dense(self) -> list[Tensor]:
        owners = torch.arange(self.count, device=self.device) % _DISTINCT_EXPERTS
        return [values.bfloat16()[owners] for values in self.values]

    @cached_property
    def in_ggml(self) -> ggml.Experts | str:
        library = ggml.library()
        return library if isinstance(library, str) else ggml.Experts(library, *self.quantized)

    @cached_property
    def in_humming(self) -> list[rivals.GroupedMultiplier | str | None]:
        return [rivals.humming_grouped(w, self._pair) for w in self.quantized]

    def is_right(self, x: Tensor, error: float, result: tuple[Tensor, Routing]) -> bool:
        out, (ids, weights) = result
        tokens = torch.linspace(0, len(x) - 1, min(len(x), _SAMPLED_TOKENS)).long().to(x.device)
        gate_up, down = self.values
        rows = _swiglu(x[tokens].float() @ gate_up.mT) @ down.mT
        chosen = rows[ids[tokens] % _DISTINCT_EXPERTS, torch.arange(len(tokens))[:, None]]
        expected = (chosen * weights[tokens, :, None]).sum(1)
        return bool(((out[tokens] - expected).norm(dim=1) <= error * expected.norm(dim=1)).all())


def time_block(case: Case, stacks: Stacks) -> Measurement:
    assert case.tokens is not None and case.mixture is not None
    device, mixture, rounding = stacks.device, case.mixture, case.pair.x
    activations, block = (None, None) if rounding is None else (rounding.format, rounding.block)
    x = random_floats(case.tokens, mixture.hidden, device)
    uniform = _routings(mixture, case.tokens, device, is_skewed=False)

    def entry(
        run: Callable[[Tensor, Tensor], Tensor],
        format: str | None,
        routings: list[Routing] = uniform,
    ) -> Entry:
        contender = Contender(lambda routing: (run(*routing), routing), routings)
        return Entry(contender, partial(stacks.is_right, x, _ERRORS[format]))

    def ours(ids: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = stacks.packed
        return moe(x, gate_up, down, ids, weights, activations=activations, activation_block=block)

    baselines: Baselines = {}
    if group_of(case.tokens) != "prefill":
        used = statistics.mean(len(routing.ids.unique()) for routing in uniform)
        size = int(sum(w.nbytes for w in stacks.quantized) * used / mixture.experts)
        copies = rotation(random_bytes(size, device), device)
        baselines["read floor"] = Entry(Contender(ops.read_floor.default, copies))
    in_torch = _by_grouped_mm if device.type == "cuda" else _by_each_expert
    baselines["bf16 torch"] = entry(partial(in_torch, x, *stacks.dense), None)
    if device.type == "cpu" and activations == "int8" and ggml.has_format(case.pair.w.format):
        theirs = stacks.in_ggml
        baselines[ggml.NAME] = (
            theirs if isinstance(theirs, str) else entry(theirs.block(x, mixture.slots), "int8")
        )
    if theirs_alone := _humming_products(stacks, x, uniform, _ERRORS[activations]):
        baselines[HUMMING] = theirs_alone
    if case.tokens > 1:
        skewed = _routings(mixture, case.tokens, device, is_skewed=True)
        baselines[SKEWED] = entry(ours, activations, skewed)
    return measure(case, device, entry(ours, activations), baselines)


def _humming_products(
    stacks: Stacks, x: Tensor, routings: list[Routing], error: float
) -> Entry | str | None:
    """The rest of its block depends on the engine, so that is done outside the timed calls."""
    first, second = stacks.in_humming
    if not (callable(first) and callable(second)):
        return next(each for each in (first, second) if not callable(each))

    def prepare(routing: Routing) -> tuple[Routing, Tensor, Tensor, Tensor, Tensor]:
        experts, order = routing.ids.flatten().sort()
        starts = torch.searchsorted(experts, torch.arange(stacks.count + 1, device=x.device))
        rows = x[order // routing.ids.shape[1]]
        return routing, order, starts, rows, _swiglu(first(rows, starts))

    def run(prepared: tuple[Routing, Tensor, Tensor, Tensor, Tensor]) -> tuple[Any, ...]:
        routing, order, starts, rows, hidden = prepared
        first(rows, starts)
        return second(hidden, starts), order, routing

    def is_right(result: tuple[Tensor, Tensor, Routing]) -> bool:
        rows, order, routing = result
        return stacks.is_right(x, error, (_weighted_sum(rows, order, routing.weights), routing))

    try:
        return Entry(Contender(run, list(map(prepare, routings))), is_right)
    except Exception as failure:
        return f"it failed: {first_line(failure)}"


def _routings(
    mixture: Mixture, tokens: int, device: torch.device, is_skewed: bool
) -> list[Routing]:
    """Under skew, an expert's chance falls as one over its rank."""
    experts, slots = mixture.experts, mixture.slots
    if tokens == 1:
        # Each expert in turn, so that no cache holds it.
        ids = torch.randperm(experts)[: experts - experts % slots].view(-1, 1, slots)
    else:
        chances = 1 / torch.arange(1, experts + 1) if is_skewed else torch.ones(experts)
        draws = torch.multinomial(chances.expand(_ROUTINGS * tokens, -1), slots)
        ids = torch.randperm(experts)[draws].view(_ROUTINGS, tokens, slots)
    weights = torch.randn(ids.shape).softmax(-1)
    return list(map(Routing, ids.to(device), weights.to(device)))


def _swiglu(projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, -1)
    return silu(gate) * up


def _by_grouped_mm(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(
        experts, torch.arange(len(down), device=x.device), right=True, out_int32=True
    )
    hidden = _swiglu(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends))
    return _weighted_sum(torch._grouped_mm(hidden, down.mT, ends), order, weights)


def _weighted_sum(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    by_slot = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, weights.shape)
    return torch.bmm(weights.to(rows.dtype)[:, None], by_slot).squeeze(1)


def _by_each_expert(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        rows = linear(_swiglu(linear(x[tokens], gate_up[expert])), down[expert])
        out.index_add_(0, tokens, rows * weights[tokens, slots, None])
    return out
