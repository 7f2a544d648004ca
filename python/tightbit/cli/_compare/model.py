"""Loads a causal language model from safetensors, and runs no code that comes with it."""

import copy
import inspect
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from tightbit._core.settings import Settings
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._shards import INDEX, SUFFIX
from tightbit.checkpoints._skeleton import Model
from tightbit.cli._models import causal_config, context_length, loading, running_dtype
from tightbit.cli._terminal import CommandError
from tightbit.nn._weight import QuantizedWeight

_WINDOW = 512


def read_config(name: str) -> Any:
    """Refuses what can be refused without the weights."""
    advice = "give the original model, and this one as --checkpoint"
    if Location(name).gguf:
        raise CommandError(f"'{name}' is a GGUF file: {advice}")
    config = causal_config(name)
    with loading(name):
        files = _weight_files(name, config)
    if getattr(config, "quantization_config", None):
        raise CommandError(f"'{name}' is quantized already: {advice}")
    for file in files:
        if not file.endswith(SUFFIX):
            raise CommandError(f"'{name}' keeps weights in '{file}': only safetensors are read")
    return config


def tokenize(name: str, config: Any, text: str, limit: int) -> list[torch.Tensor]:
    """At most `limit` tokens, in windows. Each starts as this model's texts do."""
    import transformers

    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        ids = tokenizer.encode(text, add_special_tokens=False)[:limit]
        start = [first for first in tokenizer.encode(".")[:1] if first == tokenizer.bos_token_id]
    if set(ids) <= set(tokenizer.all_special_ids):
        raise CommandError(f"the tokenizer of '{name}' finds no words: are its files missing?")
    if len(ids) < 2:
        raise CommandError("the text must have at least 2 tokens, got 1")
    if max(ids) >= config.get_text_config().vocab_size:
        raise CommandError(f"the tokenizer of '{name}' gives token {max(ids)}, which it lacks")
    step = min(_WINDOW, context_length(config)) - len(start)
    windows = [torch.tensor(start + ids[at : at + step]) for at in range(0, len(ids), step)]
    return [window for window in windows if len(window) > 1]


def load_model(name: str, config: Any, dtype: str, device: torch.device) -> Model:
    import transformers

    with loading(name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    if unset := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise CommandError(
            f"the weights of '{name}' do not fit a {type(model).__name__}: "
            f"{len(unset)} are missing or of the wrong shape, first {unset[0]}"
        )
    if running_dtype(model.dtype, dtype, device) != model.dtype:
        model = model.float()
    model = model.to(device).eval().requires_grad_(False)
    probe = model(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=True)
    if probe.get(cache_argument(model)) is None:
        raise CommandError(f"'{name}' is not a causal language model with a key-value cache")
    return model


def cache_argument(model: Model) -> str:
    """Also the name of the output. It depends on the release of transformers."""
    return "cache" if takes(model, "cache") else "past_key_values"


def takes(model: Model, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def sharing_copy(model: Model) -> Model:
    """New modules on the same tensors, so that swapping its layers costs only the new weights."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in _tensors(model)})


def size_in_bytes(model: Model, dtype: torch.dtype | None = None) -> int:
    """As if its floats were in any `dtype`."""
    return sum(
        tensor.numel() * (dtype or tensor.dtype).itemsize
        if tensor.is_floating_point() and not isinstance(tensor, QuantizedWeight)
        else tensor.nbytes
        for tensor in _tensors(model)
    )


def _tensors(model: Model) -> Iterator[torch.Tensor]:
    return chain(model.parameters(), model.buffers())


def _weight_files(name: str, config: Any) -> list[str]:
    """Those that the model names for itself, which could be pickles."""
    chosen = getattr(config, "transformers_weights", None) or INDEX
    if not chosen.endswith(".index.json"):
        return [chosen]
    location = Location(name)
    # Offline or on a mirror, a file that is absent looks like no model until another is found.
    location.file(CONFIG)
    index = location.find(chosen)
    return [] if index is None else list(Settings.from_json(index).get("weight_map", dict).values())
