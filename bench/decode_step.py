"""A whole decode step of a transformers model with Llama-3-8B's layers: bf16 against quantized.

    python bench/decode_step.py [--formats nvfp4 fp8_e4m3] [--batch 1] [--profile]

The weights are random. A step is the model under `torch.compile` on a static cache, and the choice
of the next token, replayed as one CUDA graph. Each model compiles in a process of its own, and then
they take turns on the clock.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier, BrokenBarrierError
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import tightbit as tb
from tightbit._tuning.timing import REPEATS, wall_seconds

FLOATS = "bf16"
HIDDEN, INTERMEDIATE, HEADS, KEY_HEADS = 4096, 14336, 32, 8
VOCABULARY = 1024
PROMPT, STEPS = 64, 64
TOLERANCE = {False: 0.05, True: 0.2}
"""Of the logits' relative RMS error, by whether activations are quantized to 8 bits."""


class Result(NamedTuple):
    seconds: float
    error: float
    activations: str | None
    kernels: str


class Decoder:
    """Greedy decoding whose state stays in place, so that a graph can replay it."""

    def __init__(self, model: transformers.PreTrainedModel, prompt: Tensor) -> None:
        self._model, self._prompt = model, prompt
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=PROMPT + STEPS)
        self.token = torch.zeros_like(prompt[:, :1])
        self.logits = torch.zeros(len(prompt), VOCABULARY, device=prompt.device)
        self.restart()
        compiled = torch.compile(self._advance, fullgraph=True)
        self.step = as_graph(lambda: compiled(self.token), prompt.device)

    def restart(self) -> None:
        self._cache.reset()
        self._advance(self._prompt)

    def run(self) -> None:
        for _ in range(STEPS):
            self.step()

    def _advance(self, tokens: Tensor) -> None:
        logits = self._model(tokens, past_key_values=self._cache, use_cache=True).logits[:, -1]
        self.logits.copy_(logits)
        self.token.copy_(logits.argmax(-1, keepdim=True))


def as_graph(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    if device.type != "cuda":
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        work()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph.replay


def build(format: str, options: argparse.Namespace) -> tuple[Any, Any]:
    """The model, and a copy in bf16 that has the values of its weights."""
    config = transformers.LlamaConfig(
        hidden_size=HIDDEN // options.shrink,
        intermediate_size=INTERMEDIATE // options.shrink,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        num_hidden_layers=options.layers,
        vocab_size=VOCABULARY,
    )
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    expanded = copy.deepcopy(model)
    if format != FLOATS:
        tb.quantize_model(model, format, activations=None if options.weight_only else "auto")
    for name, layer in model.named_modules():
        if isinstance(layer, tb.nn.Linear):
            expanded.get_submodule(name).weight.copy_(layer.weight.unpack().dequantize())
    return model, expanded


def logits_error(decoder: Decoder, prompt: Tensor, expanded: Any) -> float:
    """After two steps, against one eager pass with no cache."""
    decoder.restart()
    for _ in range(2):
        prompt = torch.cat([prompt, decoder.token], 1)
        decoder.step()
    expected = expanded(prompt, use_cache=False).logits[:, -1].float()
    return float((decoder.logits - expected).norm() / expected.norm())


def kernel_table(decoder: Decoder, device: torch.device) -> str:
    decoder.restart()
    kind = torch.profiler.ProfilerActivity.__members__[device.type.upper()]
    with torch.profiler.profile(activities=[kind]) as profile:
        wall_seconds(decoder.run, device)
    field = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    rows = [(getattr(row, field), row.count, row.key) for row in profile.key_averages()]
    return "  us a step, calls a step, kernel\n" + "".join(
        f"  {time / STEPS:9.1f} {count / STEPS:5.0f}  {name[:110]}\n"
        for time, count, name in sorted(rows, reverse=True)
        if time > 0
    )


@torch.no_grad()
def measure(format: str, options: argparse.Namespace, ready: Barrier, turn: Any) -> Result:
    device = torch.device(options.device)
    try:
        torch.manual_seed(0)
        model, expanded = build(format, options)
        prompt = torch.randint(VOCABULARY, (options.batch, PROMPT), device=device)
        decoder = Decoder(model, prompt)
        error = logits_error(decoder, prompt, expanded)
    except BaseException:
        ready.abort()
        raise
    ready.wait()
    times = []
    for _ in range(REPEATS):
        with turn:
            decoder.restart()
            times.append(wall_seconds(decoder.run, device) / STEPS)
    with turn:
        kernels = kernel_table(decoder, device) if options.profile else ""
    activations = getattr(model.model.layers[0].mlp.up_proj, "activations", None)
    return Result(statistics.median(times), error, activations, kernels)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=tb.formats(), default=["nvfp4", "fp8_e4m3"])
    parser.add_argument("--weight-only", action="store_true", help="never quantize activations")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--shrink", type=int, choices=[1, 2, 4, 8, 16], default=1)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--profile", action="store_true", help="print each model's kernels")
    options = parser.parse_args()
    formats = [FLOATS, *options.formats]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(formats), context) as pool:
        ready, turn = manager.Barrier(len(formats)), manager.Lock()
        jobs = [pool.submit(measure, format, options, ready, turn) for format in formats]
        # A model that fails breaks the others' barrier. Its own error is the one to raise.
        for job in sorted(jobs, key=lambda job: isinstance(job.exception(), BrokenBarrierError)):
            job.result()
    results = [job.result() for job in jobs]
    right = [result.error <= TOLERANCE[result.activations is not None] for result in results]
    for format, result, is_right in zip(formats, results, right, strict=True):
        print(
            f"{format}, activations {result.activations or FLOATS}: "
            f"{result.seconds * 1e6:.1f} us a step, {results[0].seconds / result.seconds:.2f}x; "
            f"logits off by {result.error:.3f}{'' if is_right else ': WRONG'}\n{result.kernels}",
            end="",
        )
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
