"""Finds a causal language model by its folder or id, and runs no code that comes with it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._load import build_model
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._open import open_checkpoint
from tightbit.checkpoints._skeleton import stored_dtype
from tightbit.cli._terminal import CommandError, first_line

DTYPES = ("auto", "bfloat16", "float16", "float32")


def causal_config(name: str) -> Any:
    require_extra("transformers")
    import transformers

    quiet_transformers()
    Location(name).file(CONFIG)
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise CommandError(f"'{name}' is a {config.model_type} model, not a causal language model")
    return config


class StoredModel:
    """Whatever `tightbit.load` reads. Opening it reads only settings and headers."""

    def __init__(self, name: str) -> None:
        require_extra()
        quiet_transformers()
        self.location = Location(name)
        self.checkpoint = open_checkpoint(self.location)

    def dtype(self, device: torch.device) -> torch.dtype:
        return stored_dtype(self.checkpoint, device)

    def load(self, device: torch.device, dtype: str, activations: str | None) -> Any:
        running = running_dtype(self.dtype(device), dtype, device)
        return build_model(self.location, self.checkpoint, device, running, activations)


def is_causal(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def context_length(config: Any) -> int:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else sys.maxsize


def running_dtype(stored: torch.dtype, dtype: str, device: torch.device) -> torch.dtype:
    """With "auto": the stored dtype, or float32 on a CPU that multiplies that type slowly."""
    if dtype != "auto":
        wanted: torch.dtype = getattr(torch, dtype)
        return wanted
    return stored if device.type != "cpu" or _cpu_is_fast_in(stored) else torch.float32


def _cpu_is_fast_in(dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        return True
    short = "bf16" if dtype == torch.bfloat16 else "fp16"
    query = getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported", None)
    return query is not None and bool(query())


def quiet_transformers() -> None:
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
def loading(name: str) -> Iterator[None]:
    """The readers of a model's files raise errors of every class."""
    try:
        yield
    except Exception as error:
        reason = first_line(error)
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which tightbit never runs"
        raise CommandError(f"cannot load the model '{name}': {reason}") from None
