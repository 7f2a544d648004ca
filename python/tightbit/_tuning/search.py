"""Finds the fastest of a product's choices by timing them. It knows no format and no kernel."""

import contextlib
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch

from tightbit._core.checks import check_float_dtype
from tightbit._core.packed import PackedWeight, Weight, as_weight
from tightbit._functional.explain import Explanation, plan, run_choice
from tightbit._functional.operands import Activations, op_arguments
from tightbit._native.formats import FLOAT_DTYPES, Block
from tightbit._native.invariance import batch_invariant
from tightbit._tuning import cache, timing
from tightbit._tuning.cache import UNTUNED, Slot, Winner

_OP = "tune"
_DEFAULT = 0
"""The index of the untuned choice."""

_HOPELESS = 2.0
"""A choice whose single call takes so many times the quickest one's is timed no further."""
_HEAT_SIZE = 8
"""Each contender on a GPU holds a graph and its outputs, so only a few race at once."""
_HEAT_REPEATS = 3
_FEWEST_FINAL_REPEATS = 5
_LEAST_GAIN = 1.03
_LEAST_SHARE_OF_WINS = 0.9
_TOLERANCE = 2**-6
"""Of an element plus the spread of its column: a few steps of bfloat16."""


@dataclass(frozen=True)
class Tuning:
    """What `tune` found at one batch size."""

    batch_size: int
    untuned: Explanation
    untuned_seconds: float
    chosen: Explanation
    """The same as `untuned`, unless another choice was clearly faster."""
    seconds: float
    candidates: int
    """How many choices were tried."""


def tune(
    w: Weight | torch.Tensor,
    batch_sizes: Iterable[int],
    *,
    dtype: torch.dtype | None = None,
    activations: str | EllipsisType | None = ...,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    round_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> list[Tuning]:
    """Time the ways to run `linear` on weights like this one, and remember the fastest.

    The winners serve this process at once, and later ones through the tuning file. It waits for
    the device. The arguments that are not described here are those of `linear`.

    Args:
        w: The weight, packed or not, as `linear` will be given it.
        batch_sizes: Numbers of rows of `x`. Those that round up to the same power of two share a
            choice, and only the largest of them is timed.
        dtype: That of `x`. By default that of a layer's weight, and otherwise bfloat16.
        activations: By default a layer's weight meets what its layer would give it, and any other
            weight meets floats.

    Returns:
        A result for each batch size that was timed, smallest first. An empty weight has none.
    """
    given: Any = w
    w = as_weight(_OP, "w", given)
    is_of_layer = isinstance(given, torch.Tensor)
    if dtype is None:
        dtype = given.dtype if is_of_layer and given.dtype in FLOAT_DTYPES else torch.bfloat16
    if isinstance(activations, EllipsisType):
        activations, block = given._activations if is_of_layer else (None, None)
        if activations is not None and activation_block is None and activation_scale is None:
            activation_block, activation_scale = block, given._activation_scale
    sizes = largest_of_each_bucket(batch_sizes)
    check_float_dtype(_OP, "dtype", dtype)
    check_can_wait(w.device)
    generator = torch.Generator(w.device).manual_seed(0)
    inputs = (
        torch.randn(size, w.shape[1], generator=generator, dtype=dtype, device=w.device)
        for size in sizes
    )
    try:
        return tune_inputs(
            inputs,
            w,
            activations=activations,
            activation_block=activation_block,
            activation_scale=activation_scale,
            out_dtype=out_dtype,
            round_weights=round_weights,
        )
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("tightbit.linear:", f"tightbit.{_OP}:"),)
        raise


def check_can_wait(device: torch.device) -> None:
    if torch.compiler.is_compiling():
        raise RuntimeError(f"tightbit.{_OP}: cannot run in a compiled graph. Tune first")
    with _current(device):
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"tightbit.{_OP}: tuning waits for the GPU, so it cannot be captured in a graph. "
                "Tune first"
            )


def tune_inputs(inputs: Iterable[Activations], w: Weight, **options: Any) -> list[Tuning]:
    """`tune`, on given 2-D inputs of random values. The options are `op_arguments`'s."""
    check_can_wait(w.device)
    if w.shape.numel() == 0:
        return []
    results = []
    # A capture in inference mode would leave torch's generator unfit for any later one outside it.
    with torch.inference_mode(False), torch.no_grad(), batch_invariant(False), _current(w.device):
        norms = _row_norms(w.unpack() if isinstance(w, PackedWeight) else w)
        copies = timing.rotation(w, w.device)
        for x in inputs:
            calls = [op_arguments(x, copy, **options) for copy in copies]
            results.append(_tune_call(calls, x.shape[0], _row_norms(x) / x.shape[1] ** 0.5, norms))
    return results


def _tune_call(
    calls: list[tuple[Any, ...]], tokens: int, x_spreads: torch.Tensor, w_norms: torch.Tensor
) -> Tuning:
    """`calls` are one product's arguments, each on its own copy of the weight."""
    before = plan(calls[0])
    choices = before.choices
    indexes = [i for i, one in enumerate(choices) if not one.generic or choices[_DEFAULT].generic]
    trial = _Trial(calls, choices, x_spreads.max() * w_norms)
    winner, untuned_seconds, seconds = trial.final(trial.heats(trial.screen(indexes)))

    best = Winner(choices[winner].kernel, choices[winner].configuration)
    cache.remember({Slot(**before.slot): UNTUNED if winner == _DEFAULT else best})
    chosen = plan(calls[0]).explanation()
    return Tuning(tokens, choices[_DEFAULT], untuned_seconds, chosen, seconds, len(indexes))


class _Trial:
    """Narrows a product's choices down in three stages, each longer and with fewer in it."""

    def __init__(
        self, calls: list[tuple[Any, ...]], choices: list[Explanation], spreads: torch.Tensor
    ) -> None:
        self._choices = choices
        self._device = spreads.device
        self._expected = run_choice(calls[0], _DEFAULT)
        self._spreads = spreads
        self._calls = calls
        self._position = 0

    def screen(self, indexes: Sequence[int]) -> list[int]:
        """The challengers that are right, and not hopeless, after two calls each."""
        seconds = {}
        for index in indexes:
            contender = self._contender(index)
            try:
                quickest = min(timing.wall_seconds(contender.run, self._device) for _ in range(2))
            except torch.OutOfMemoryError:
                if index == _DEFAULT:
                    raise
                continue
            if self._is_right(index, contender.result):
                seconds[index] = quickest
        limit = _HOPELESS * min(seconds.values(), default=0.0)
        return [index for index in seconds if index != _DEFAULT and seconds[index] <= limit]

    def heats(self, challengers: Sequence[int]) -> int:
        """The one that gains the most on the default, which runs in every heat."""
        gains = {_DEFAULT: 1.0}
        for start in range(0, len(challengers), _HEAT_SIZE):
            times = self._race(
                challengers[start : start + _HEAT_SIZE], _HEAT_REPEATS, _HEAT_REPEATS
            )
            default = statistics.median(times[_DEFAULT])
            gains |= {index: default / statistics.median(times[index]) for index in times}
        return max(gains, key=gains.__getitem__)

    def final(self, challenger: int) -> tuple[int, float, float]:
        """The winner, the default's seconds and the winner's.

        These samples are new, because the best of many noisy ones looks better than it is.
        """
        times = self._race([challenger], _FEWEST_FINAL_REPEATS, timing.REPEATS)
        wins = challenger in times and beats(times[challenger], times[_DEFAULT])
        winner = challenger if wins else _DEFAULT
        return winner, statistics.median(times[_DEFAULT]), statistics.median(times[winner])

    def _race(self, challengers: Sequence[int], fewest: int, most: int) -> dict[int, list[float]]:
        """The samples of the default, and of each challenger whose last result was right."""
        contenders = {index: self._contender(index) for index in (_DEFAULT, *challengers)}
        samplers = {}
        for index, contender in contenders.items():
            self._position = 0  # So that every graph starts on the copy that was read longest ago.
            samplers[index] = timing.prepare(contender, self._device)
        repeats = min(max(samplers[_DEFAULT].repeats, fewest), most)
        for sampler in samplers.values():
            sampler.repeats = repeats
        timing.race(samplers)
        return {
            index: sampler.seconds()
            for index, sampler in samplers.items()
            if index == _DEFAULT or self._is_right(index, contenders[index].result)
        }

    def _contender(self, index: int) -> timing.Contender:
        """All share one place among the copies, so none finds a copy that another left cached."""

        def call(_: object) -> torch.Tensor:
            self._position = (self._position + 1) % len(self._calls)
            return run_choice(self._calls[self._position], index)

        return timing.Contender(call, self._calls)

    def _is_right(self, index: int, out: torch.Tensor) -> bool:
        expected = self._expected
        bound = expected.float().abs().add_(self._spreads).mul_(_TOLERANCE)
        close = (out.float() - expected).abs_() <= bound
        if (close | (out == expected) | ~(out.isfinite() | expected.isfinite())).all():
            return True
        warnings.warn(
            f"tightbit.{_OP}: left out a choice whose result differs from the default's: "
            f"{self._choices[index]}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False


def beats(challenger: Sequence[float], default: Sequence[float]) -> bool:
    """Whether it was faster by more than noise, given the seconds of both in each repeat."""
    gains = [theirs / ours for ours, theirs in zip(challenger, default, strict=True)]
    wins = sum(gain > 1 for gain in gains)
    return statistics.median(gains) >= _LEAST_GAIN and wins >= _LEAST_SHARE_OF_WINS * len(gains)


def _row_norms(values: Activations) -> torch.Tensor:
    floats = values if isinstance(values, torch.Tensor) else values.dequantize(torch.bfloat16)
    norms: torch.Tensor = torch.linalg.vector_norm(floats, dim=1, dtype=torch.float32)
    return norms


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def largest_of_each_bucket(batch_sizes: object) -> list[int]:
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else None
    if sizes is None or any(type(size) is not int for size in sizes):
        raise TypeError(
            f"tightbit.{_OP}: batch_sizes must be a list of integers, got {batch_sizes!r}"
        )
    if not sizes or min(sizes) < 1:
        raise ValueError(
            f"tightbit.{_OP}: batch_sizes must be one or more positive integers, got {sizes}"
        )
    return list({(size - 1).bit_length(): size for size in sorted(sizes)}.values())
