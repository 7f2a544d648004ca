"""What `batch_invariant` costs a default layer, on the shapes and batches of `--shapes models`.

    python bench/batch_invariance.py [--device cuda] [--formats nvfp4 fp8_e4m3 int8] [--every 1]

Each line has a format's time with it over its time without: the geometric mean, and the worst case.
"""

import argparse
import statistics
from collections import defaultdict

import torch

import tightbit as tb
from tightbit._tuning.timing import Contender, Effort, copies_to_rotate, prepare, race
from tightbit.cli._bench.layers import draw_tokens, select_shapes
from tightbit.cli._bench.plan import holds

EFFORT = Effort(budget_seconds=0.1, most_repeats=5, fewest_calls=4)
SMALL_BATCH = 64


def cost(layers: list[tb.nn.Linear], x: torch.Tensor) -> float:
    def contender(enabled: bool) -> Contender:
        def call(layer: tb.nn.Linear) -> torch.Tensor:
            with tb.batch_invariant(enabled):
                out: torch.Tensor = layer(x)
            return out

        return Contender(call, layers)

    contenders = {"with": contender(True), "without": contender(False)}
    times = race({name: prepare(each, x.device, EFFORT) for name, each in contenders.items()})
    return times["with"] / times["without"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "fp8_e4m3", "int8"])
    parser.add_argument("--every", type=int, default=1, help="take only each nth shape")
    options = parser.parse_args()
    like = {"device": options.device, "dtype": torch.bfloat16}
    for format in options.formats:
        costs: dict[str, dict[str, float]] = defaultdict(dict)
        for shape in select_shapes(None)[:: options.every]:
            if not holds(format, (shape.n, shape.k)):
                continue
            weight = tb.quantize(torch.randn(shape.n, shape.k, **like), format)
            copies = range(copies_to_rotate(weight.nbytes, weight.device))
            layers = [tb.nn.Linear(weight, dtype=torch.bfloat16) for _ in copies]
            for m in draw_tokens(shape, seed=0):
                band = f"M to {SMALL_BATCH}" if m <= SMALL_BATCH else "beyond"
                x = torch.randn(m, shape.k, **like)
                costs[band][f"{shape.n}x{shape.k} at M = {m}"] = cost(layers, x)
        for band, cases in costs.items():
            mean, worst = (
                statistics.geometric_mean(cases.values()),
                max(cases, key=cases.__getitem__),
            )
            print(
                f"{format:9} {band:8} {mean:.2f}, at worst {cases[worst]:.2f}: {worst}", flush=True
            )


if __name__ == "__main__":
    main()
