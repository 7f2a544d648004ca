"""Loads a causal language model from safetensors, and runs no code that comes with it."""

import copy
import inspect
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch

from tightbit.cli._terminal import CommandError, first_line

Model = Any
"""A model of transformers, which is an optional dependency."""

_WINDOW = 512
_INDEX = "model.safetensors.index.json"


def read_config(name: str) -> Any:
    """Refuses what can be refused without the weights."""
    if find_spec("transformers") is None:
        raise CommandError("compare needs transformers: pip install 'tightbit[models]'")
    _check_location(name)
    import transformers

    _quiet_transformers()
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        files = _weight_files(name, config)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise CommandError(f"'{name}' is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise CommandError(f"'{name}' is quantized already: give the original model")
    for file in files:
        if not file.endswith(".safetensors"):
            raise CommandError(f"'{name}' keeps weights in '{file}': only safetensors are read")
    return config


def tokenize(name: str, config: Any, text: str, limit: int) -> list[torch.Tensor]:
    """At most `limit` tokens, in windows. Each starts as this model's texts do."""
    import transformers

    with _loading(name):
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


def context_length(config: Any) -> int:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else sys.maxsize


def load_model(name: str, config: Any, dtype: str, device: torch.device) -> Model:
    """With "auto": the stored dtype, or float32 on a CPU that multiplies that type slowly."""
    import transformers

    with _loading(name):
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
    if dtype == "auto" and device.type == "cpu" and not _cpu_is_fast_in(model.dtype):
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


def size_in_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model))


def _tensors(model: Model) -> Iterator[torch.Tensor]:
    return chain(model.parameters(), model.buffers())


def _cpu_is_fast_in(dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        return True
    short = "bf16" if dtype == torch.bfloat16 else "fp16"
    query = getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported", None)
    return query is not None and bool(query())


def _check_location(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise CommandError(f"the folder '{name}' holds no model: it has no config.json")
    elif os.path.exists(name):
        raise CommandError(f"'{name}' is a file: give a model's folder or its Hugging Face id")
    elif name[:1] in ("", ".", "/", "~") or name.endswith("/") or name.count("/") > 1:
        raise CommandError(f"there is no model folder '{name}'")


def _weight_files(name: str, config: Any) -> list[str]:
    """Those that the model names for itself, which could be pickles."""
    from transformers.utils.hub import cached_file

    chosen = getattr(config, "transformers_weights", None) or _INDEX
    if not chosen.endswith(".index.json"):
        return [chosen]
    try:
        index = cached_file(name, chosen)
    except OSError:
        return []
    if index is None:
        return []
    with open(index, "rb") as file:
        return list(json.load(file)["weight_map"].values())


def _quiet_transformers() -> None:
    """Leaves only a download's progress bar, on a terminal."""
    from huggingface_hub import constants
    from huggingface_hub.utils import logging as hub_logging
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils import logging

    # Otherwise a model with only pickles is sent to a converter on the hub.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    hub_logging.set_verbosity_error()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if sys.stderr.isatty() and not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """The readers of a model's files raise errors of every class."""
    try:
        yield
    except Exception as error:
        reason = first_line(error)
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which tightbit never runs"
        elif not os.path.isdir(name):
            reason = f"it is no folder, and Hugging Face gave: {reason}"
        raise CommandError(f"cannot load the model '{name}': {reason}") from None
