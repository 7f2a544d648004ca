"""Default layers on float input, at the shapes of published models, with each M drawn."""

import gc
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from tightbit import Explanation, explain
from tightbit._native.formats import BY_NAME
from tightbit._tuning import timing
from tightbit._tuning.timing import Contender, Effort, copies_to_rotate, race, rotation
from tightbit.cli._bench import model_shapes, rivals
from tightbit.cli._bench.measure import (
    TORCH,
    WRONG_RESULT,
    Baselines,
    DeviceLost,
    Entry,
    check_device,
    prepare_each,
    random_floats,
)
from tightbit.cli._bench.model_shapes import LayerShape
from tightbit.cli._bench.plan import Operand, Pair, Shape, holds
from tightbit.cli._bench.products import (
    GGUF_GROUP,
    RIVALS_SLACK,
    Reference,
    sample_channels,
    torch_linear,
)
from tightbit.cli._terminal import Advance, first_line, progress
from tightbit.nn import Linear

DEFAULT_FORMATS = ("nvfp4", "mxfp4", "int4", "q4_0", "q4_k", "fp8_e4m3", "int8")
NOT_RUN = "the run ended before it"

_EFFORT = Effort(budget_seconds=0.25, most_repeats=7, fewest_calls=4)
_ROUNDED_INPUT_SLACK = 16
"""Nine standard deviations of the error from FP8 activations, and a quarter of the result's."""
_ROTATIONS_PER_FORMAT = 4
"""Memory to allow for a shape: the layers' copies, the rivals', and room for the outputs."""


class Band(NamedTuple):
    first: int
    last: int

    def draw(self, generator: random.Random) -> int:
        """Log-uniformly."""
        return min(
            int(self.first * ((self.last + 1) / self.first) ** generator.random()), self.last
        )


BANDS = (Band(1, 16), Band(17, 64), Band(65, 192), Band(193, 4096))


@dataclass
class Case:
    """One format at one shape and M. `run` fills in the rest."""

    shape: LayerShape
    tokens: int
    format: str
    seconds: float | None = None
    failure: str | None = NOT_RUN
    activations: str | None = None
    kernel: Explanation | None = None
    baselines: dict[str, float] = field(default_factory=dict)
    """The seconds of each baseline that ran."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why each of the others did not, or why there is no `kernel`."""

    @property
    def correct(self) -> bool:
        return self.failure is None

    @property
    def band(self) -> str:
        names = (f"{band.first}-{band.last}" for band in BANDS if self.tokens <= band.last)
        return next(names, f"{BANDS[-1].last + 1}+")

    @property
    def size(self) -> str:
        return f"{self.shape.n}x{self.shape.k} M={self.tokens}"

    def speed(self, baseline: str) -> float:
        """Above 1, ours is the faster."""
        assert self.seconds is not None
        return self.baselines[baseline] / self.seconds

    def __str__(self) -> str:
        return f"{self.format} {self.size}"


def select_shapes(sizes: list[Shape] | None) -> list[LayerShape]:
    """The whole table, or these sizes. One that the table lacks counts as held out."""
    table = {(shape.n, shape.k): shape for shape in model_shapes.SHAPES}
    wanted = dict.fromkeys(sizes or table)
    return [table.get(size, LayerShape("", "", *size, held_out=True)) for size in wanted]


def draw_tokens(shape: LayerShape, seed: int) -> list[int]:
    """One M from each band, whichever other shapes are timed."""
    generator = random.Random(f"{seed} {shape.n}x{shape.k}")
    return [band.draw(generator) for band in BANDS]


def all_cases(
    shapes: list[LayerShape], formats: list[str], tokens: list[int] | None, seed: int
) -> list[Case]:
    return [
        Case(shape, m, format)
        for shape in shapes
        for m in sorted(set(tokens or draw_tokens(shape, seed)))
        for format in formats
        if holds(format, (shape.n, shape.k))
    ]


def explain_layer(layer: Linear, x: torch.Tensor) -> Explanation:
    return explain(
        x, layer.weight, activations=layer.activations, activation_block=layer.activation_block
    )


class _Layers:
    """Copies of one default layer, and the rivals with its weight."""

    def __init__(self, values: torch.Tensor, format: str, channels: torch.Tensor) -> None:
        operand = Operand(format, BY_NAME[format].default_block)
        weight = operand.quantize(values)
        count = copies_to_rotate(weight.nbytes, weight.device)
        # Each packs the weight into bytes of its own.
        self.copies = [Linear(weight, dtype=values.dtype) for _ in range(count)]
        self._channels = channels
        self._sampled_values = weight.dequantize()[channels]
        self._rivals = rivals.entrants(weight, Pair(operand))

    def entries(self, x: torch.Tensor) -> tuple[Entry, Baselines]:
        """Ours, and the rivals'."""
        layer = self.copies[0]
        rounds_input = layer.activations is not None
        has_offsets = BY_NAME[layer.weight.format].has_inline_scales
        group = GGUF_GROUP if has_offsets and not rounds_input else 1
        reference = Reference(x, self._sampled_values, self._channels, group)
        others: Baselines = {}
        for rival in self._rivals:
            theirs, is_right = rival.contender(x), partial(reference, slack=RIVALS_SLACK)
            others[rival.name] = theirs if isinstance(theirs, str) else Entry(theirs, is_right)
        is_right = partial(reference, slack=_ROUNDED_INPUT_SLACK if rounds_input else 1)
        return Entry(Contender(lambda copy: copy(x), self.copies), is_right), others


class _Weights:
    """One shape's random weight, for torch and in each format. It serves every M."""

    def __init__(self, shape: LayerShape, cases: list[Case], device: torch.device) -> None:
        self._device = device
        self._channels = sample_channels(shape.n, device)
        self._dense = rotation(random_floats(shape.n, shape.k, device), device)
        self._layers: dict[str, _Layers] = {}
        for format in dict.fromkeys(case.format for case in cases):
            with _failing([case for case in cases if case.format == format], device):
                self._layers[format] = _Layers(self._dense[0], format, self._channels)

    def time(self, cases: list[Case]) -> None:
        """The cases of one M, in one race with torch and the rivals."""
        x = random_floats(cases[0].tokens, cases[0].shape.k, self._device)
        entries = {TORCH: torch_linear(x, self._dense, self._channels)}
        baselines: dict[str, dict[str, str]] = {}
        """For each format, the key in `entries` of each of its baselines."""
        absent: dict[str, str] = {}
        for case in (case for case in cases if case.format in self._layers):
            with _failing([case], self._device):
                entries[case.format], others = self._layers[case.format].entries(x)
                keys = {name: f"{name} on {case.format}" for name in others}
                entries |= {keys[name]: e for name, e in others.items() if isinstance(e, Entry)}
                absent |= {keys[name]: e for name, e in others.items() if isinstance(e, str)}
                baselines[case.format] = {TORCH: TORCH, **keys}

        samplers, failures = prepare_each(entries, self._device, _EFFORT)
        seconds = race(samplers)
        absent |= failures | {key: WRONG_RESULT for key in seconds if not entries[key].passed()}
        for case in (case for case in cases if case.format in baselines):
            case.seconds, case.failure = seconds.get(case.format), absent.get(case.format)
            for name, key in baselines[case.format].items():
                if key in absent:
                    case.absent[name] = absent[key]
                else:
                    case.baselines[name] = seconds[key]
            layer = self._layers[case.format].copies[0]
            case.activations = layer.activations
            try:
                case.kernel = explain_layer(layer, x)
            except Exception as error:
                case.absent["explain"] = first_line(error)


def run(cases: list[Case], device: torch.device) -> None:
    """Fills the cases in. Only a fault that leaves the GPU unusable stops the later ones.

    The top band brings a GPU to its power limit, which slows whatever is timed next. So shapes go
    in batches, the smallest first, and a batch's top band comes after all its other bands.
    """
    torch.manual_seed(0)
    by_shape: dict[LayerShape, list[Case]] = defaultdict(list)
    for case in cases:
        by_shape[case.shape].append(case)
    shapes = sorted(by_shape, key=lambda shape: shape.n * shape.k)
    size = _shapes_in_a_batch(len({case.format for case in cases}), device)
    races = len({(case.shape, case.tokens) for case in cases})
    with progress(races) as advance, suppress(DeviceLost):
        for start in range(0, len(shapes), size):
            _run_batch({s: by_shape[s] for s in shapes[start : start + size]}, device, advance)
            gc.collect()


def _run_batch(
    by_shape: dict[LayerShape, list[Case]], device: torch.device, advance: Advance
) -> None:
    weights: dict[LayerShape, _Weights] = {}
    races: dict[tuple[LayerShape, int], list[Case]] = defaultdict(list)
    for shape, cases in by_shape.items():
        with _failing(cases, device):
            weights[shape] = _Weights(shape, cases, device)
            for case in cases:
                races[shape, case.tokens].append(case)
    for shape, tokens in sorted(races, key=lambda key: key[1] >= BANDS[-1].first):
        cases = races[shape, tokens]
        advance(cases[0].size)
        with _failing(cases, device):
            weights[shape].time(cases)


def _shapes_in_a_batch(formats: int, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    free, _ = torch.cuda.mem_get_info(device)
    each = (formats + 1) * _ROTATIONS_PER_FORMAT * timing.ROTATED_BYTES[device.type]
    return max(1, int(free // each))


@contextmanager
def _failing(cases: list[Case], device: torch.device) -> Iterator[None]:
    """An error becomes the failure of these cases. Only the loss of the device goes further."""
    try:
        yield
    except Exception as error:
        for case in (case for case in cases if case.failure == NOT_RUN):
            case.failure = first_line(error)
        check_device(device, str(cases[0]))
