"""The vLLM plugin's layers beside `tb.nn.Linear`, run as vLLM runs them. It needs no vLLM.

    python bench/vllm_layers.py [--formats nvfp4 fp8_e4m3 int8]

They are compiled once with a dynamic batch, and captured at each size into one memory pool. Their
bits must be the layers'. Each line has their time over the layers', for each size.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch

import tightbit as tb
from tightbit.integrations._vllm.products import Product

SIZES = (512, 256, 64, 16, 8, 2, 1)
WIDTH, LAYERS, REPLAYS, TURNS = 4096, 16, 30, 9

Run = Callable[[torch.Tensor], list[torch.Tensor]]


class Captured:
    def __init__(self, run: Run, x: torch.Tensor, pool: Any) -> None:
        run(x)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool=pool):
            self.outputs = run(x)

    def milliseconds(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPLAYS):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))


def ratios(format: str) -> dict[int, float]:
    like: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
    weight = tb.quantize(torch.randn(WIDTH, WIDTH, **like), format)
    layers = [tb.nn.Linear(weight, dtype=torch.bfloat16) for _ in range(LAYERS)]
    products = list(map(Product, layers))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: [each.forward(x) for each in products], fullgraph=True)
    inputs = [torch.randn(size, WIDTH, **like) for size in SIZES]
    torch._dynamo.mark_dynamic(inputs[0], 0)
    pool = torch.cuda.graph_pool_handle()
    found = {}
    for x, plugin in [(x, Captured(compiled, x, pool)) for x in inputs]:
        plain = Captured(lambda x: [each(x) for each in layers], x, None)
        x.normal_()
        turns = [plugin.milliseconds() / plain.milliseconds() for _ in range(TURNS)]
        if not all(map(torch.equal, plugin.outputs, plain.outputs)):
            raise RuntimeError(f"{format} differs at M = {len(x)}")
        found[len(x)] = statistics.median(turns)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "fp8_e4m3", "int8"])
    for format in parser.parse_args().formats:
        print(f"{format:9}", *(f"{m}: {ratio:.3f}" for m, ratio in ratios(format).items()))


if __name__ == "__main__":
    main()
