"""Plain `model.generate` on random weights of a published model's size, fused and not."""

import copy
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

from tightbit import optimize, quantize_model
from tightbit._tuning.timing import wall_seconds
from tightbit.cli._bench.report import WRONG
from tightbit.cli._machine import Machine
from tightbit.cli._models import running_dtype
from tightbit.cli._terminal import new_table, progress, show, show_json

GROUP = "model"


def _sizes(layers: int, hidden: int, width: int, heads: int, groups: int, words: int) -> Any:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": words,
    }


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "smollm2-135m": ("llama", _sizes(30, 576, 1536, 9, 3, 49152)),
    "llama-3.2-1b": ("llama", _sizes(16, 2048, 8192, 32, 8, 128256)),
    "llama-3-8b": ("llama", _sizes(32, 4096, 14336, 32, 8, 128256)),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        _sizes(48, 2048, 6144, 32, 4, 151936) | _EXPERTS | {"head_dim": 128},
    ),
}
DEFAULT_MODELS = {"cuda": ["llama-3-8b"], "cpu": ["smollm2-135m"]}
DEFAULT_FORMATS = {"cuda": ["nvfp4", "fp8_e4m3"], "cpu": ["q4_0"]}


class Task(NamedTuple):
    name: str
    prompt: int
    steps: int
    """After the first token. With none, the speed is that of the prompt."""
    sequences: int = 1
    samples: bool = False


_DECODE = Task("decode", 64, 128)
TASKS = {
    "cuda": (
        _DECODE,
        _DECODE._replace(name="with sampling", samples=True),
        _DECODE._replace(name="16 sequences", sequences=16),
        _DECODE._replace(name="after 4096", prompt=4096),
        Task("prefill", 2048, 0),
    ),
    "cpu": (_DECODE, Task("prefill", 256, 0)),
}
_UNFUSED_STEPS = 32
_REPEATS = 3
_MOST_ERROR = 0.05


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    task: str
    fused: float
    """Steps a second, or for a prompt its tokens."""
    unfused: float
    correct: bool


def run(models: Sequence[str], formats: Sequence[str], device: torch.device) -> Iterator[Case]:
    tasks = TASKS[device.type]
    with progress(len(models) * len(formats) * len(tasks)) as advance:
        for name in models:
            for format in formats:
                model = _with_one_layer(name, format, device)
                correct = _fuses_right(model)
                _repeat_layer(model, MODELS[name][1]["num_hidden_layers"])
                for task in tasks:
                    advance(f"{name} {format}: {task.name}")
                    fused = _speed(optimize(model), task)
                    shorter = task._replace(steps=min(task.steps, _UNFUSED_STEPS))
                    unfused = _speed(optimize(model, enabled=False), shorter)
                    yield Case(name, format, task.name, fused, unfused, correct)
                del model


def _with_one_layer(name: str, format: str, device: torch.device) -> Any:
    """On a CPU the head is quantized too, as in a GGUF file."""
    import transformers

    kind, sizes = MODELS[name]
    settings = sizes | {"num_hidden_layers": 1, "eos_token_id": None, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=8192, **settings)
    torch.manual_seed(0)
    with device, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=running_dtype(torch.bfloat16, "auto", device)
        )
        return quantize_model(model.eval(), format, include_head=device.type == "cpu")


@torch.no_grad()
def _fuses_right(model: Any) -> bool:
    ids = torch.randint(model.config.vocab_size, (1, 8), device=model.device)
    own, fused = (optimize(model, enabled)(ids).logits.float() for enabled in (False, True))
    return bool((fused - own).norm() <= _MOST_ERROR * own.norm())


def _repeat_layer(model: Any, count: int) -> None:
    """Each copy has bytes of its own."""
    layers, config = model.model.layers, model.config
    for index in range(1, count):
        layers.append(copy.deepcopy(layers[0], {id(config): config}))
        layers[index].self_attn.layer_idx = index
    config.num_hidden_layers = count


def _speed(model: Any, task: Task) -> float:
    ids = torch.randint(model.config.vocab_size, (task.sequences, task.prompt), device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": task.samples, "pad_token_id": 0}

    def seconds(steps: int) -> float:
        def generate() -> None:
            model.generate(ids, max_new_tokens=1 + steps, **options)

        generate()
        return statistics.median(wall_seconds(generate, model.device) for _ in range(_REPEATS))

    first_token = seconds(0)
    if task.steps == 0:
        return task.prompt / first_token
    return task.steps / (seconds(task.steps) - first_token)


def print_json(machine: Machine, cases: Sequence[Case]) -> None:
    show_json({"machine": asdict(machine), "cases": list(map(asdict, cases))})


def print_table(machine: Machine, cases: Sequence[Case]) -> None:
    table = new_table(["model", "format", "task"], ["fused", "unfused", "speed"])
    for case in cases:
        speed = f"{case.fused / case.unfused:.2f}x" if case.correct else WRONG
        table.add_row(
            case.model, case.format, case.task, f"{case.fused:.1f}", f"{case.unfused:.1f}", speed
        )
    show(
        str(machine),
        "Steps a second of model.generate, and for prefill tokens a second.",
        "",
        table,
    )
