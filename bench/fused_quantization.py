"""What `activations=` costs a GPU's decode, against a launch of its own and against codes given.

    python bench/fused_quantization.py [--m 1 4 16] [--shapes 4096x4096 ...]

Each line has the microseconds of three calls on one packed weight: `linear` with `activations=`,
`quantize` and then `linear`, and `linear` on activations that are quantized already.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

import tightbit as tb
from tightbit._native.formats import Block
from tightbit._tuning.timing import Contender, prepare, race, rotation

DEVICE = torch.device("cuda")
SHAPES = ("4096x4096", "28672x4096", "4096x14336", "8192x8192")
TOLERANCE = 0.01
"""Of the relative RMS error against the float32 product of the same codes."""


class Pairing(NamedTuple):
    activations: str
    activation_block: Block
    weight: str
    weight_block: Block | None


PAIRINGS = {
    "fp8 row x fp8_e4m3 row": Pairing("fp8_e4m3", "row", "fp8_e4m3", "row"),
    "fp8 1x128 x fp8_e4m3 128x128": Pairing("fp8_e4m3", (1, 128), "fp8_e4m3", (128, 128)),
    "int8 row x int8 row": Pairing("int8", "row", "int8", "row"),
    "int8 1x128 x int8 row": Pairing("int8", (1, 128), "int8", "row"),
    "fp8 row x mxfp4 1x32": Pairing("fp8_e4m3", "row", "mxfp4", None),
}


def seconds(pairing: Pairing, m: int, n: int, k: int) -> dict[str, float]:
    format, block = pairing.activations, pairing.activation_block
    x, floats = (torch.randn(rows, k, device=DEVICE, dtype=torch.bfloat16) for rows in (m, n))
    weight = tb.quantize(floats, pairing.weight, block=pairing.weight_block)
    codes = tb.quantize(x, format, block=block)
    calls: dict[str, Callable[[tb.PackedWeight], torch.Tensor]] = {
        "activations=": lambda w: tb.linear(x, w, activations=format, activation_block=block),
        "apart": lambda w: tb.linear(tb.quantize(x, format, block=block), w),
        "given": lambda w: tb.linear(codes, w),
    }
    weights = rotation(tb.pack(weight, activations=format), DEVICE)
    contenders = {name: Contender(call, weights) for name, call in calls.items()}
    times = race({name: prepare(contender, DEVICE) for name, contender in contenders.items()})
    expected = codes.dequantize() @ weight.dequantize().T
    for name, contender in contenders.items():
        error = float((contender.result - expected).norm() / expected.norm())
        if not error < TOLERANCE:
            raise RuntimeError(f"{pairing}, {name}, is off by {error:.1%}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    options = parser.parse_args()
    torch.manual_seed(0)
    for label, pairing in PAIRINGS.items():
        for m in options.m:
            print(f"{label}, M = {m}")
            speeds: dict[str, list[float]] = {"apart": [], "given": []}
            for shape in options.shapes:
                n, k = map(int, shape.split("x"))
                times = seconds(pairing, m, n, k)
                print(f"  {shape:>12}", *(f"{name} {1e6 * t:5.1f} " for name, t in times.items()))
                for name, ratios in speeds.items():
                    ratios.append(times[name] / times["activations="])
            for name, ratios in speeds.items():
                mean = statistics.geometric_mean(ratios)
                print(f"  against {name}: {mean:.2f}x, at worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
