"""Peak memory of `tightbit.load` and `tightbit quantize`, and the speed of conversion. Linux only.

    python bench/checkpoints.py [--layers 4 16] [CHECKPOINT...]

Quantizes random Llamas of those depths and loads the results, then loads each given checkpoint.
Every step has a process of its own. Its peak is the most resident memory that it had, less what it
had after its imports.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tightbit as tb
from tightbit import cli

MB = 1e6
FORMATS = ("nvfp4", "fp8_e4m3", "int4")
SHARD = "100MB"


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return 1024 * int(match[1])


def measured(step: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
    # transformers imports a model's modules only when they are named.
    _ = transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM
    before = resident("VmRSS")
    result = step(*arguments)
    return resident("VmHWM") - before, result


def in_new_process(step: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measured, (step, *arguments))


def command(*arguments: object) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if cli.main([*map(str, arguments), "--json"]) != 0:
            raise RuntimeError(f"tightbit {arguments[0]} failed")
    return dict(json.loads(out.getvalue()))


def load(path: Path) -> float:
    start = time.perf_counter()
    tb.load(path)
    return time.perf_counter() - start


def write_random_llama(folder: Path, layers: int) -> None:
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=layers, num_attention_heads=16
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=SHARD)


def report_quantize(source: Path, format: str, output: Path) -> None:
    options = ("--format", format, "--output", output, "--device", "cpu")
    peak, report = in_new_process(command, "quantize", source, *options)
    limit = 2 * max(file.stat().st_size for file in source.glob("*.safetensors"))
    print(
        f"quantize {output.name} ({report['source_bytes'] / MB:.0f} MB, {report['scale_rule']}): "
        f"peak {peak / MB:.0f} MB, twice the largest shard {limit / MB:.0f} MB; "
        f"{report['weights'] / report['seconds'] / 1e6:.0f} M weights/s, files and errors included"
    )


def report_load(path: Path) -> None:
    peak, seconds = in_new_process(load, path)
    sizes = [tensor["bytes"] for tensor in command("inspect", path)["tensors"]]
    limit = 1.3 * sum(sizes) + max(sizes)
    print(
        f"load {path.name} ({sum(sizes) / MB:.0f} MB): peak {peak / MB:.0f} MB, "
        f"1.3x plus the largest tensor {limit / MB:.0f} MB; {seconds:.1f} s"
    )


def report_kernel() -> None:
    weight = torch.randn(4096, 4096, dtype=torch.bfloat16)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        tb.quantize(weight, "nvfp4", scale_rule="mse")
        times.append(time.perf_counter() - start)
    speed = weight.numel() / sorted(times)[2] / 1e6
    print(f"nvfp4 mse alone: {speed:.0f} M weights/s on {torch.get_num_threads()} threads")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", nargs="*", type=Path)
    parser.add_argument("--layers", nargs="*", type=int, default=[4, 16])
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    report_kernel()
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            write_random_llama(source, layers)
            for format in options.formats:
                output = Path(scratch, f"{layers}-layers-{format}")
                report_quantize(source, format, output)
                report_load(output)
    for path in options.checkpoints:
        report_load(path)


if __name__ == "__main__":
    main()
