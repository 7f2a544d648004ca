"""Wraps the places where transformers has no hook. Each passes other models straight on.

get_hf_quantizer         It refuses a configuration of another class than the checkpoint's.
_load_pretrained_model   A quantizer cannot supply tensors, and mapped files stay resident.
save_pretrained          It asks only a quantizer, which `quantize_model` gives no model.
load_state_dict          `Trainer` resumes by giving it the tensors of the saved files.
"""

import copy
import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tightbit._core.file_errors import FileError, public
from tightbit._models.config import TightbitConfig
from tightbit.checkpoints._commit import check_target
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._open import SECTIONS
from tightbit.checkpoints._parallel_layers import is_sharded
from tightbit.checkpoints._resume import as_state_dict
from tightbit.checkpoints._save import write_model
from tightbit.checkpoints._skeleton import config_parts
from tightbit.integrations._imports import wrap
from tightbit.nn._weight import has_quantized_weights

_UNSUPPORTED = {
    "variant": "its variants would share one config.json: save it to a folder of its own",
    "push_to_hub": "call its push_to_hub()",
    "distributed_checkpoint": "it cannot be sharded",
}


class _WrittenSettings(dict[str, Any]):
    """Those of a saved folder. They are untrue of another model that is given its configuration."""


def install(modeling: ModuleType) -> None:
    base = modeling.PreTrainedModel
    wrap(base, "save_pretrained", _save_pretrained)
    wrap(base, "load_state_dict", _load_state_dict)
    try:
        require_extra("transformers")
    except FileError:  # Whatever uses tightbit with it will say so.
        return
    wrap(modeling, "get_hf_quantizer", _get_hf_quantizer)
    wrap(base, "_load_pretrained_model", _load_pretrained_model)


def _get_hf_quantizer(
    original: Any, config: Any, quantization_config: Any, *args: Any, **kwargs: Any
) -> Any:
    if quantization_config is None and _has_written_settings(config):
        quantization_config = TightbitConfig()
    if not isinstance(quantization_config, TightbitConfig):
        return original(config, quantization_config, *args, **kwargs)
    ours = copy.copy(quantization_config)
    ours._loading = quantization_config._loading
    for part in config_parts(config):
        for key in reversed(SECTIONS):
            if stored := vars(part).pop(key, None):
                ours._stored = dict(stored) if isinstance(stored, dict) else stored.to_dict()
    return original(config, ours, *args, **kwargs)


def _has_written_settings(config: Any) -> bool:
    return isinstance(getattr(config, "quantization_config", None), _WrittenSettings)


def _load_pretrained_model(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    quantizer = given["load_config"].hf_quantizer
    # An adapter's weights come this way too, after the model's.
    if not getattr(quantizer, "has_weights_to_load", False):
        return original(*args, **kwargs)
    return quantizer.load_weights(original, given["state_dict"], given["load_config"])


def _load_state_dict(original: Any, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(state_dict, Mapping) and has_quantized_weights(self):
        state_dict = as_state_dict(self, state_dict)
    return original(self, state_dict, *args, **kwargs)


def _save_pretrained(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = has_quantized_weights(self) or is_sharded(self)
    if not is_ours and _has_written_settings(self.config):
        del self.config.quantization_config
    # With adapters, transformers saves only those.
    if getattr(self, "_hf_peft_config_loaded", False) or not is_ours:
        return original(self, *args, **kwargs)
    with public("save_pretrained"):
        return _save(self, inspect.signature(original).bind(self, *args, **kwargs).arguments)


def _save(model: Any, given: dict[str, Any]) -> None:
    require_extra()
    from transformers.utils.hub import convert_file_size_to_int

    for name, advice in _UNSUPPORTED.items():
        if given.get(name):
            raise FileError(f"a quantized model takes no {name}: {advice}")
    # Every rank is to refuse a sharded model.
    if not (
        model.should_save_on_this_rank(given.get("is_main_process", True)) or is_sharded(model)
    ):
        return
    size = given.get("max_shard_size")
    config = write_model(
        model,
        check_target(given["save_directory"], True, ""),
        True,
        state_dict=given.get("state_dict"),
        shard_bytes=size and convert_file_size_to_int(size),
        is_one_part=True,
    )
    # Trainers may write the configuration again.
    model.config.quantization_config = _WrittenSettings(config["quantization_config"])
    model.config.architectures = config["architectures"]
    if "tie_word_embeddings" in config:
        model.config.tie_word_embeddings = config["tie_word_embeddings"]
