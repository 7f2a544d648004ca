"""Writes docs/support.md, by asking the library what it would run on each target that it holds."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from tightbit import QuantizedTensor, quantize
from tightbit._functional.explain import choices
from tightbit._functional.operands import Activations, op_arguments
from tightbit._native.formats import FLOAT_DTYPES, REGISTRY, Block, Format
from tightbit._native.targets import built_targets
from tightbit.cli._bench.plan import Operand, blocked

SHAPE = (1024, 1024)
PHASES = {"decode": 1, "prefill": 1024}
"""The weight and the token counts that stand for a typical layer."""

_TITLES = {"cpu": "CPUs", "cuda": "NVIDIA GPUs"}
_ACTIVATION_BLOCKS: tuple[Block, ...] = ("row", "tensor", (1, 128))
_INT4_BLOCKS: tuple[Block, ...] = ((1, 64), (1, 32), "row")
_EIGHT_BIT_ACTIVATIONS = (Operand("int8", (1, 32)), Operand("fp8_e4m3", "row"))
"""Those that go with weights of other formats."""
_LABELS = ("Weight", "Its scales", "Activations")
_INTRODUCTION = f"""\
# Tuned kernels

Every pair of operands that `linear` accepts gives the right answer on every device. The pairs
marked "yes" run on a tuned kernel, and the others on a generic one, which is much slower.

The tables are for a packed {SHAPE[0]} x {SHAPE[1]} weight. A cell that says "decode" \
(M = {PHASES["decode"]}) or "prefill"
(M = {PHASES["prefill"]}) is tuned only there. "Own" activations are in the weight's format, with \
the scales
named. For any other call, ask `tb.explain`.

`tightbit info --support > docs/support.md` writes this page, from an x86-64 build with CUDA.
An aarch64 build tunes the same pairs on `neon`, `neon_dotprod` and `neon_i8mm`.

## Where each target has run

| Target | Has run | Speed |
| --- | --- | --- |
| `avx512`, `avx512_vnni`, `avx2`, `portable` | On x86-64 hardware | \
See [performance.md](performance.md) |
| `neon` | By a stand-in: QEMU, as a Cortex-A53 | None is claimed |
| `neon_dotprod` | By a stand-in: QEMU, as a Neoverse N1 | None is claimed |
| `neon_i8mm` | By a stand-in: QEMU, as its `max` processor | None is claimed |
| `sm_90a` | On an H100 and an H200 | See [performance.md](performance.md) |
| `sm_80` | By a stand-in: the same source, on those GPUs | None is claimed on its own hardware |
| `sm_89` | By the same stand-in, which emulates the FP8 MMA | None is claimed |
| `sm_100` | By a stand-in: its PTX on those GPUs, but for `mma_w8a16`, which ran from `sm_80`'s | \
None is claimed |
| `sm_120` | Likewise. Its block-scaled MMA is only compiled: a twin ran in its place | \
None is claimed |

[`tightbit check`](cli.md#check) tests the kernels on your own machine.
"""

_Row = tuple[str, ...]


def support_page() -> str:
    return "\n".join([_INTRODUCTION, *(section(kind) for kind in _TITLES if built_targets(kind))])


def section(device_type: str) -> str:
    targets = list(reversed(built_targets(device_type)))
    rows = list(_rows(targets))
    for column in reversed(range(len(_LABELS))):
        rows = _merge(rows, column)
    header = (*_LABELS, *(f"`{target}`" for target in targets))
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))
    return f"## {_TITLES[device_type]}\n\n{''.join(lines)}"


def _rows(targets: list[str]) -> Iterator[_Row]:
    zeros = torch.zeros(SHAPE, dtype=torch.bfloat16)
    for format in REGISTRY:
        more = [Operand("int4", block) for block in _INT4_BLOCKS if format.name == "int4"]
        weights = {w.block_name: w.quantize(zeros) for w in [*blocked(format.name), *more]}
        if format.zero_point_dtype is not None:
            default = next(iter(weights))
            weights[f"{default} with zero points"] = quantize(zeros, format.name, symmetric=False)
        activations = {
            phase: _activations(format, zeros[:tokens]) for phase, tokens in PHASES.items()
        }
        for scales, w in weights.items():
            for name in activations["decode"]:
                calls = {phase: op_arguments(x[name], w) for phase, x in activations.items()}
                cells = (_cell(calls, target) for target in targets)
                yield (f"`{format.name}`", scales, name, *cells)


def _activations(format: Format, x: torch.Tensor) -> dict[str, Activations]:
    floats = {str(dtype).removeprefix("torch."): x.to(dtype) for dtype in FLOAT_DTYPES}
    takes_any_block = format.code_bits == 8 and format.scale_dtype == torch.float32
    blocks = _ACTIVATION_BLOCKS if takes_any_block else (format.default_block,)
    operands = (Operand(format.name, block) for block in blocks)
    codes: dict[str, QuantizedTensor] = {f"own {o.block_name}": o.quantize(x) for o in operands}
    if format.is_weight_only:
        codes = {}
    if not takes_any_block:
        codes |= {str(operand): operand.quantize(x) for operand in _EIGHT_BIT_ACTIVATIONS}
    return {**floats, **codes}


def _cell(calls: dict[str, tuple[Any, ...]], target: str) -> str:
    tuned = [
        phase for phase, arguments in calls.items() if not choices(arguments, target)[0].generic
    ]
    return "yes" if len(tuned) == len(calls) else ", ".join(tuned) or "no"


def _merge(rows: list[_Row], column: int) -> list[_Row]:
    """Join the rows that differ in that column alone."""
    merged: dict[_Row, list[str]] = defaultdict(list)
    for row in rows:
        merged[row[:column] + row[column + 1 :]].append(row[column])
    return [(*rest[:column], ", ".join(names), *rest[column:]) for rest, names in merged.items()]
