"""Peak memory and speed of loading, quantizing and saving models. Linux only.

    python bench/checkpoints.py [--layers 4 16] [CHECKPOINT...]

Quantizes random Llamas of those depths, by the command and as they load, and loads the results and
each given checkpoint. Every such step has a process of its own. Its peak is the most resident
memory that it had, less what it had after loading a tiny model, which brings in all the code.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import re
import tempfile
import time
import warnings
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
SAVED_DEPTHS = (40, 400)


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return 1024 * int(match[1])


def measured(step: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        thin_llama(1).save_pretrained(folder)
        quantize_on_load(Path(folder), "int8")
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


def quantize_on_load(path: Path, format: str) -> tuple[float, float]:
    """The model's size, and that of its largest tensor in floats."""
    config = tb.TightbitConfig(format)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    largest = max(p.numel() * p.dtype.itemsize for p in model.parameters())
    return model.get_memory_footprint(), largest


def thin_llama(layers: int) -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    )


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
    print(f"load {path.name} ({sum(sizes) / MB:.0f} MB): peak {peak / MB:.0f} MB; {seconds:.1f} s")


def report_quantize_on_load(source: Path, format: str) -> None:
    peak, (size, largest) = in_new_process(quantize_on_load, source, format)
    print(
        f"from_pretrained to {format} ({size / MB:.0f} MB): peak {peak / MB:.0f} MB, "
        f"{peak / (size + largest):.2f} of that size plus the largest float tensor"
    )


def report_save() -> None:
    """Thin layers, so that the time is tightbit's and not the disk's."""
    seconds = {}
    for layers in SAVED_DEPTHS:
        model, times = tb.quantize_model(thin_llama(layers), "nvfp4"), []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                tb.save(model, folder)
                times.append(time.perf_counter() - start)
        seconds[layers] = sorted(times)[1]
    few, many = seconds.values()
    print(
        f"save {SAVED_DEPTHS} layers: {few:.2f} s and {many:.2f} s, {many / few:.1f} times as long"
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
    report_save()
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            write_random_llama(source, layers)
            for format in options.formats:
                output = Path(scratch, f"{layers}-layers-{format}")
                report_quantize(source, format, output)
                report_load(output)
                report_quantize_on_load(source, format)
    for path in options.checkpoints:
        report_load(path)


if __name__ == "__main__":
    main()
