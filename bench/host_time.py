"""The host's time for one eager call of `tightbit.nn.Linear`, against `torch.nn.Linear` in bf16.

    python bench/host_time.py [--device cpu] [--size N K] [--bias] [FORMAT...]

Each call takes one token, with the format's default activations. On a GPU the clock stops before
the kernels do, and each burst of calls starts on an empty queue that it is too short to fill. On a
CPU the product is part of the time, so the layer is tiny. The layers take turns; medians are kept.
"""

import argparse
import random
import statistics
import time

import torch

import tightbit as tb

FORMATS = ("fp8_e4m3", "int8", "nvfp4", "q4_k")
SIZES = {"cuda": (4096, 4096), "cpu": (16, 256)}
MODES = (torch.inference_mode, torch.no_grad)
BURST = 64
REPEATS = 200
TORCH = "torch"


def burst_microseconds(layer: torch.nn.Module, x: torch.Tensor) -> float:
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    start = time.perf_counter()
    for _ in range(BURST):
        layer(x)
    return 1e6 * (time.perf_counter() - start) / BURST


def race(layers: dict[str, torch.nn.Module], x: torch.Tensor) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in layers}
    shuffler = random.Random(0)
    for _ in range(REPEATS):
        for name in shuffler.sample(list(layers), len(layers)):
            samples[name].append(burst_microseconds(layers[name], x))
    return {name: statistics.median(times) for name, times in samples.items()}


def checked_layer(floats: torch.nn.Linear, format: str, x: torch.Tensor) -> tb.nn.Linear:
    layer = tb.nn.Linear.from_float(floats, format, scale_rule="absmax")
    with torch.no_grad():
        expected = x.float() @ layer.weight.unpack().dequantize().T
        if floats.bias is not None:
            expected += floats.bias
        error = float((layer(x) - expected).norm() / expected.norm())
    # Quantizing the activations to FP8 accounts for about 3%.
    if not error < 0.1:
        raise RuntimeError(f"{format} is off by {error:.1%}")
    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", nargs=2, type=int, metavar=("N", "K"))
    parser.add_argument("--bias", action="store_true")
    options = parser.parse_args()
    device = torch.device(options.device)
    n, k = options.size or SIZES[device.type]

    torch.manual_seed(0)
    floats = torch.nn.Linear(k, n, bias=options.bias, device=device, dtype=torch.bfloat16)
    x = torch.randn(1, k, device=device, dtype=torch.bfloat16)
    ours = {format: checked_layer(floats, format, x) for format in options.formats}
    print(f"{device}, torch {torch.__version__}, N={n} K={k}, bias={options.bias}")
    for mode in MODES:
        with mode():
            times = race({TORCH: floats, **ours}, x)
        print(f"{mode.__name__}: torch.nn.Linear takes {times[TORCH]:.2f} us")
        for format, layer in ours.items():
            print(
                f"  {format:10} activations={layer.activations!s:10} {times[format]:6.2f} us "
                f"{times[format] / times[TORCH]:5.2f}x"
            )


if __name__ == "__main__":
    main()
