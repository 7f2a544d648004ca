"""A few default layers, timed beside torch's."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import linear

import tightbit as tb
from tightbit._tuning.timing import Contender, Effort, prepare, race, rotation

FORMATS = ("nvfp4", "q4_k", "int8", "fp8_e4m3")
WIDTHS = {"cpu": 2048, "cuda": 4096}
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
"""On many CPUs, torch is far slower in 16 bits."""
_TOKENS = {"cpu": (1, 128), "cuda": (1, 64, 2048)}
_EFFORT = Effort(budget_seconds=0.3)


class Timing(NamedTuple):
    format: str
    tokens: int
    kernel: str
    seconds: float
    torch_seconds: float


def timings(device: torch.device) -> Iterator[Timing]:
    width, dtype = WIDTHS[device.type], DTYPES[device.type]
    weight = torch.randn(width, width, dtype=dtype, device=device)
    floats = rotation(weight, device)
    for format in FORMATS:
        packed = rotation(tb.pack(tb.quantize(weight, format)), device)
        for m in _TOKENS[device.type]:
            x = torch.randn(m, width, dtype=dtype, device=device)
            contenders = (
                Contender(lambda w, x=x: tb.linear(x, w, activations="auto"), packed),  # type: ignore[misc]
                Contender(lambda w, x=x: linear(x, w), floats),  # type: ignore[misc]
            )
            seconds = race({i: prepare(each, device, _EFFORT) for i, each in enumerate(contenders)})
            kernel = tb.explain(x, packed[0], activations="auto").kernel
            yield Timing(format, m, kernel, seconds[0], seconds[1])
