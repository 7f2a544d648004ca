"""Whether any pair of operands falls off a cliff: `linear` on each, beside torch's on floats.

    python bench/every_pair.py [--formats int8 int4] [--activations fp32 int8] [--json FILE]

Speed is over torch's `linear` in the dtype of the input. An input that `activations=` quantizes is
bf16, and meets each format at its default block. The error is the relative RMS error of a sample
against float64. The exit status is 1 if a case was wrong or failed. Ctrl-C still gives a report.
"""

import argparse
import functools
import gc
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import torch

import tightbit as tb
from tightbit._native.formats import REGISTRY, Block, Format
from tightbit._tuning.timing import Contender, Effort, prepare, race, rotation
from tightbit.cli._bench.measure import DeviceLost, check_device, random_floats
from tightbit.cli._bench.products import Reference, sample_channels
from tightbit.cli._terminal import MICROSECONDS, block_name, first_line

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ACTIVATIONS = (*DTYPES, *(format.name for format in REGISTRY if not format.is_weight_only))
ODD_BLOCK = (1, 48)
MORE_BLOCKS: tuple[Block, ...] = ((1, 32), ODD_BLOCK, (128, 128), "tensor")
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
"""Quantized activations are allowed twice their own error on top."""
LIGHT = Effort(
    budget_seconds=6e-3,
    most_repeats=3,
    sample_seconds=0.5e-3,
    fewest_calls=1,
    longest_cycle_seconds=4e-3,
)
CLIFF = 0.5
NOT_RUN, RIGHT, WRONG, REFUSED, FAILED = "not run", "right", "wrong", "refused", "failed"


class Scheme(NamedTuple):
    format: str
    block: Block
    zero_points: bool
    float32_scales: bool

    def quantize(self, values: torch.Tensor) -> tb.QuantizedTensor:
        q = tb.quantize(values, self.format, block=self.block, symmetric=not self.zero_points)
        if not self.float32_scales:
            return q
        assert q.scale is not None
        # With bits that no 16-bit type holds, as a checkpoint's have.
        scale = q.scale.float() * (1 + 2**-14)
        return tb.QuantizedTensor(
            q.format, q.shape, q.data, scale, zero_point=q.zero_point, block=q.block
        )

    def __str__(self) -> str:
        variants = " zp" * self.zero_points + " f32 scales" * self.float32_scales
        return f"{self.format} {block_name(self.block)}{variants}"


@dataclass
class Case:
    scheme: Scheme
    packed: bool
    activations: str
    m: int
    status: str = NOT_RUN
    kernel: str | None = None
    configuration: str | None = None
    microseconds: float | None = None
    torch_microseconds: float | None = None
    speed: float | None = None
    error: float | None = None
    reason: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES.get(self.activations, torch.bfloat16)

    @property
    def rounded_to(self) -> str | None:
        return None if self.activations in DTYPES else self.activations

    def __str__(self) -> str:
        layout = "packed" if self.packed else "unpacked"
        pair = f"{self.activations:>12} x {self.scheme!s:<27} {layout:<8} M={self.m:<4}"
        if self.speed is None:
            return f"{pair} {self.status}: {self.reason}"
        error = "not finite" if self.error is None else f"{self.error:.1e}"
        times = f"{self.microseconds:8.1f} us {self.speed:6.3f}x"
        return f"{pair} {times}  error {error}  {self.kernel}"

    def as_json(self) -> dict[str, object]:
        fields = asdict(self)
        del fields["scheme"]
        return self.scheme._asdict() | {"block": block_name(self.scheme.block)} | fields


def schemes(format: Format) -> Iterator[Scheme]:
    """The default one is first."""
    blocks = (format.default_block, *(() if format.has_fixed_block else MORE_BLOCKS))
    zero_points = (False,) if format.zero_point_dtype is None else (False, True)
    float32_scales = (False,) if format.other_scale_dtype is None else (False, True)
    for variant in product(blocks, zero_points, float32_scales):
        yield Scheme(format.name, *variant)


def all_cases(options: argparse.Namespace) -> Iterator[Case]:
    """Cases that share a weight's bytes are neighbours."""
    names = [name for name in ACTIVATIONS if name in options.activations]
    for format in (format for format in REGISTRY if format.name in options.formats):
        for index, scheme in enumerate(schemes(format)):
            if options.blocks and block_name(scheme.block) not in options.blocks:
                continue
            for layout, name, m in product(options.layouts, names, options.m):
                if index == 0 or name in DTYPES:
                    yield Case(scheme, layout == "packed", name, m)


class Bench:
    """What the cases share: the floats, and torch's times on them."""

    def __init__(self, n: int, k: int, device: torch.device) -> None:
        self.device = device
        self.values = random_floats(n, k, device)
        self.channels = sample_channels(n, device)
        self.input = functools.cache(self._input)
        self.torch_seconds = functools.cache(self._torch_seconds)
        self.tolerance = functools.cache(self._tolerance)

    def _input(self, m: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(m, self.values.shape[1], dtype=dtype, device=self.device)

    def _torch_seconds(self, m: int, dtype: torch.dtype) -> float:
        call = functools.partial(torch.nn.functional.linear, self.input(m, dtype))
        contender = Contender(call, rotation(self.values.to(dtype), self.device))
        return race({0: prepare(contender, self.device)})[0]

    def _tolerance(self, dtype: torch.dtype, rounded_to: str | None) -> float:
        if rounded_to is None:
            return TOLERANCES[dtype]
        x = self.input(64, torch.float32)
        rounding = (tb.quantize(x, rounded_to).dequantize() - x).norm() / x.norm()
        return TOLERANCES[dtype] + 2 * float(rounding)


class Weight:
    """One scheme's weight, with the copies that the latest case cycled through."""

    def __init__(self, scheme: Scheme, bench: Bench) -> None:
        self._bench = bench
        self._quantized = scheme.quantize(bench.values)
        self._sampled_values = self._quantized.dequantize()[bench.channels]
        self._references: dict[tuple[int, torch.dtype], Reference] = {}
        self._layout: tuple[bool, str | None] | None = None
        self._copies: list[tb.QuantizedTensor | tb.PackedWeight] = []

    def _rotate(self, case: Case) -> None:
        layout = (case.packed, case.rounded_to if case.packed else None)
        if layout != self._layout:
            self._layout, self._copies = None, []
            q = self._quantized
            w = tb.pack(q, activations=case.rounded_to) if case.packed else q
            self._layout, self._copies = layout, rotation(w, q.device)

    def _reference(self, x: torch.Tensor) -> Reference:
        key = (len(x), x.dtype)
        if key not in self._references:
            self._references[key] = Reference(x, self._sampled_values, self._bench.channels)
        return self._references[key]

    def time(self, case: Case) -> None:
        bench = self._bench
        x = bench.input(case.m, case.dtype)
        try:
            self._rotate(case)
            kernel = tb.explain(x, self._copies[0], activations=case.rounded_to)
        except ValueError as error:
            case.status, case.reason = REFUSED, first_line(error)
            return
        case.kernel, case.configuration = kernel.kernel, kernel.configuration
        theirs = bench.torch_seconds(case.m, case.dtype)
        call = functools.partial(tb.linear, x, activations=case.rounded_to)
        contender = Contender(call, self._copies)
        sampler = prepare(contender, bench.device, LIGHT)
        ours = race({0: sampler})[0]
        distance = self._reference(x).relative_error(contender.result)
        case.status = RIGHT if distance <= bench.tolerance(x.dtype, case.rounded_to) else WRONG
        case.microseconds, case.torch_microseconds = ours * MICROSECONDS, theirs * MICROSECONDS
        case.speed, case.error = theirs / ours, distance if math.isfinite(distance) else None


def run(cases: list[Case], size: int, device: torch.device, deadline: float) -> None:
    """Fills the cases in. Only a fault that leaves the GPU unusable stops the later ones."""
    torch.manual_seed(0)
    square = Bench(size, size, device)
    narrower = Bench(size, size - size % (16 * ODD_BLOCK[1]), device)
    for scheme, neighbours in groupby(cases, lambda case: case.scheme):
        weight = None
        for case in neighbours:
            if time.monotonic() > deadline:
                return
            try:
                weight = weight or Weight(scheme, narrower if scheme.block == ODD_BLOCK else square)
                weight.time(case)
            except Exception as error:
                case.status, case.reason = FAILED, first_line(error)
                check_device(device, " ".join(str(case).split()))


def report(cases: list[Case], slowest: int) -> None:
    timed = sorted((c for c in cases if c.speed is not None), key=lambda c: c.speed or 0)
    sections = {
        "Slowest": timed[:slowest],
        "Wrong": [case for case in cases if case.status == WRONG],
        "Failed": [case for case in cases if case.status == FAILED],
        "Refused, one for each reason": {
            c.reason: c for c in cases if c.status == REFUSED
        }.values(),
    }
    for title, items in sections.items():
        if items:
            print(title, *items, "", sep="\n")
    below = [case for case in timed if (case.speed or 0) < CLIFF]
    for kernel, count in Counter(case.kernel for case in below).most_common():
        print(f"{count:5} below {CLIFF}x on {kernel}")
    others = (WRONG, FAILED, REFUSED, NOT_RUN)
    counts = (f"{sum(case.status == status for case in cases)} {status}" for status in others)
    print(f"{len(below)} of {len(timed)} timed cases are below {CLIFF}x;", ", ".join(counts))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    lists = {
        "--formats": tb.formats(),
        "--activations": ACTIVATIONS,
        "--layouts": ("packed", "unpacked"),
    }
    for option, names in lists.items():
        parser.add_argument(
            option, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
        )
    parser.add_argument("--blocks", nargs="+", metavar="NAME", help="as in row, tensor or 1x48")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 16, 1024])
    parser.add_argument("--size", type=int, default=4096, help="N and K")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--slowest", type=int, default=40, help="how many cases to print")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every case")
    options = parser.parse_args()
    if options.size < 768 or options.size % 256 != 0:
        parser.error(f"--size must be a multiple of 256 from 768 on, got {options.size}")
    if min(options.m) < 1:
        parser.error(f"--m takes positive numbers, got {min(options.m)}")
    if not any(all_cases(options)):
        parser.error("these options select nothing")
    if options.json is not None and not options.json.parent.is_dir():
        parser.error(f"--json needs a folder that exists, got {options.json}")
    return options


def main() -> int:
    options = parse_options()
    cases, device, start = list(all_cases(options)), torch.device(options.device), time.monotonic()
    if device.index is not None:
        torch.cuda.set_device(device)
    # A long collection within a warm-up would make a quick case look too slow for a full graph.
    gc.freeze()
    try:
        run(cases, options.size, device, start + options.seconds)
    except DeviceLost as error:
        print(error, file=sys.stderr)
    finally:
        if options.json is not None:
            options.json.write_text(json.dumps([case.as_json() for case in cases], indent=1))
        report(cases, options.slowest)
        print(f"It took {time.monotonic() - start:.0f} s")
    return int(any(case.status in (WRONG, FAILED) for case in cases))


if __name__ == "__main__":
    sys.exit(main())
