"""The clock. Contenders take turns, each on inputs that no cache holds, and medians are kept."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils import _pytree as pytree

ROTATED_BYTES = {"cuda": 200 * 2**20, "cpu": 256 * 2**20}
_MOST_COPIES = 1024
REPEATS = 11

_Input = TypeVar("_Input")
_Name = TypeVar("_Name")


class Effort(NamedTuple):
    """How much time one contender gets. The last three size a GPU's graph."""

    budget_seconds: float = 1.0
    """A contender that would need longer for all the repeats sits out the later ones."""
    most_repeats: int = REPEATS
    sample_seconds: float = 2e-3
    fewest_calls: int = 16
    longest_cycle_seconds: float = math.inf
    """A contender too slow to pass all its inputs in this time need not: no cache would help it."""

    def calls(self, once: float, period: int) -> int:
        wanted = max(self.fewest_calls, self.sample_seconds / once)
        if once * period > self.longest_cycle_seconds:
            return math.ceil(wanted)
        # Whole cycles, so that one replay's last input is never the next one's first.
        return math.ceil(wanted / period) * period

    def repeats(self, sample_seconds: float) -> int:
        return min(math.ceil(self.budget_seconds / sample_seconds), self.most_repeats)


THOROUGH = Effort()


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    """How long the work takes, until the device has finished it."""
    _finish(device)
    start = time.perf_counter()
    work()
    _finish(device)
    return time.perf_counter() - start


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def copies_to_rotate(nbytes: int, device: torch.device) -> int:
    return min(math.ceil(ROTATED_BYTES[device.type] / nbytes), _MOST_COPIES)


def rotation(value: _Input, device: torch.device) -> list[_Input]:
    """Enough copies of a tensor, quantized tensor or packed weight to flush the caches."""
    count = copies_to_rotate(sum(tensor.nbytes for tensor in pytree.tree_leaves(value)), device)
    return [value, *(pytree.tree_map(torch.clone, value) for _ in range(count - 1))]


class Contender:
    """A call, and the inputs that it cycles through. The result is that of the latest call."""

    def __init__(self, call: Callable[[Any], Any], inputs: Sequence[Any]) -> None:
        self._call = call
        self._inputs = inputs
        self._position = 0
        self.period = len(inputs)
        self.result: Any = None

    def run(self, calls: int = 1) -> None:
        for _ in range(calls):
            self.result = self._call(self._inputs[self._position])
            self._position = (self._position + 1) % self.period


class _CpuSampler:
    _SAMPLE_SECONDS = 10e-3

    def __init__(self, contender: Contender, device: torch.device, effort: Effort) -> None:
        once = _warm_up(contender, device)
        self._calls = math.ceil(self._SAMPLE_SECONDS / once)
        self._run = functools.partial(contender.run, self._calls)
        self._device = device
        self._samples: list[float] = []
        self.repeats = effort.repeats(once * self._calls)

    def sample(self) -> None:
        self._samples.append(wall_seconds(self._run, self._device))

    def seconds(self) -> list[float]:
        return [sample / self._calls for sample in self._samples]


class _GpuSampler:
    """Replays a graph. Nothing waits between samples, so the GPU never idles inside one."""

    def __init__(self, contender: Contender, device: torch.device, effort: Effort) -> None:
        stream = _capture_stream(device)
        with torch.cuda.stream(stream):
            once = _warm_up(contender, device)
        self._calls = effort.calls(once, contender.period)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            contender.run(self._calls)
        self._samples: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self.repeats = effort.repeats(once * self._calls)

    def sample(self) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        self._samples.append((start, end))

    def seconds(self) -> list[float]:
        torch.cuda.synchronize()
        return [float(start.elapsed_time(end)) / 1e3 / self._calls for start, end in self._samples]


Sampler = _CpuSampler | _GpuSampler


def prepare(contender: Contender, device: torch.device, effort: Effort = THOROUGH) -> Sampler:
    """Warm a contender up. One that cannot run raises here, before any graph is captured."""
    return (_GpuSampler if device.type == "cuda" else _CpuSampler)(contender, device, effort)


def race(samplers: dict[_Name, Sampler]) -> dict[_Name, float]:
    """Each one's seconds for a call. The order changes every repeat, so heat favours none."""
    order = list(samplers.values())
    shuffler = random.Random(0)
    for repeat in range(REPEATS):
        shuffler.shuffle(order)
        for sampler in order:
            if repeat < sampler.repeats:
                sampler.sample()
    return {name: statistics.median(sampler.seconds()) for name, sampler in samplers.items()}


def _warm_up(contender: Contender, device: torch.device) -> float:
    """The seconds of a second call: the first one loads code and makes workspaces."""
    wall_seconds(contender.run, device)
    contender.result = None  # The second call takes this memory, and does not wait for more.
    return wall_seconds(contender.run, device)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device)
