"""A checkpoint's configuration and class in transformers, and that model with no weights."""

import copy
import inspect
from typing import Any

import torch

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._native.formats import FLOAT_DTYPES
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._layer import Checkpoint
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._open import SECTIONS
from tightbit.checkpoints._shards import NAMED_WEIGHTS

Model = Any
"""A model of transformers, which is an optional dependency."""

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_LEAST_ABSURD_DEPTH = 1000


def read_config(location: Location, checkpoint: Checkpoint) -> Any:
    """With nothing on quantization, and only of a class that transformers itself has."""
    import transformers

    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise FileError(
            f"{quote(location.name)} has the model_type {quote(kind)}, which transformers lacks. A "
            "checkpoint's own code is never run"
        )
    _check_depth(location.name, checkpoint.config, len(checkpoint.entries))
    with blaming(f"the configuration of {quote(location.name)} is unusable"):
        if location.gguf is None:
            folder = location.file(CONFIG).parent
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = transformers.AutoConfig.for_model(**checkpoint.config)
    # A configuration could name a kernel to fetch and run.
    config._attn_implementation = config._experts_implementation = None
    return without_storage(config)


def without_storage(config: Any) -> Any:
    """A copy that says nothing on how the weights are stored."""
    config = copy.deepcopy(config)
    for part in config_parts(config):
        for key in (*SECTIONS, NAMED_WEIGHTS):
            vars(part).pop(key, None)
    return config


def config_parts(config: Any) -> list[Any]:
    """All that may say how the weights are stored, from the least binding to the most."""
    parts = [getattr(config, key, None) for key in config.sub_configs]
    parts += [config.get_text_config(decoder=True), config]
    return [part for part in parts if hasattr(part, "sub_configs")]


def _check_depth(name: str, config: dict[str, Any], tensors: int) -> None:
    """Even an empty layer takes memory, so an absurd number of them is refused first."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(name, value, tensors)
        elif (
            key in _DEPTHS and isinstance(value, int) and value > max(tensors, _LEAST_ABSURD_DEPTH)
        ):
            raise FileError(f"{quote(name)} claims {value} layers, but has {tensors} tensors")


def model_class(name: str, config: Any) -> Any:
    """The one that the checkpoint names. Failing that, a language model or else a bare one."""
    import transformers

    with blaming(f"transformers cannot build {quote(name)}"):
        for architecture in config.architectures or ():
            found = getattr(transformers, str(architecture), None)
            is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
            if is_model and _takes(found, config):
                return found
        for task in ("SEQ_TO_SEQ_CAUSAL_LM_", "IMAGE_TEXT_TO_TEXT_", "CAUSAL_LM_", None):
            mapping = getattr(transformers, f"MODEL_FOR_{task}MAPPING" if task else "MODEL_MAPPING")
            if type(config) in mapping and (task is None or _has_head(config)):
                found = mapping[type(config)]
                return found[0] if isinstance(found, tuple) else found
    raise FileError(f"{quote(name)} names no class of transformers in 'architectures'")


def _takes(kind: Any, config: Any) -> bool:
    """Some types of model borrow the classes of another."""
    from transformers.models.auto import modeling_auto

    tables = (table for name, table in vars(modeling_auto).items() if name.endswith("_NAMES"))
    return type(config) is kind.config_class or any(
        table.get(config.model_type) == kind.__name__ for table in tables
    )


def _has_head(config: Any) -> bool:
    """Encoders such as BERT have a causal form too, which is only meant if they say so."""
    return bool(getattr(config, "is_decoder", True) or config.is_encoder_decoder)


def stored_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    """Where the checkpoint has none, as in GGUF, the one that suits the device."""
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    named = (dtype for dtype in FLOAT_DTYPES if short(dtype) == name)
    found = (entry.dtype for entry in checkpoint.entries.values() if entry.dtype in FLOAT_DTYPES)
    default = torch.float32 if device.type == "cpu" else torch.bfloat16
    return next(named, None) or next(found, None) or default


def build_skeleton(name: str, kind: Any, config: Any, dtype: torch.dtype) -> Model:
    """On the meta device."""
    from transformers import initialization

    with (
        blaming(f"the configuration of {quote(name)} is unusable"),
        torch.device("meta"),
        initialization.meta_device_safe_creation_ops(),
    ):
        return kind._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")


def drop_absent_poolers(model: Model, checkpoint: Checkpoint) -> None:
    """An encoder that was saved without its optional pooler gets none, and not a random one."""
    if not any("pooler." in name for name in checkpoint.entries):
        owner: Model
        for owner in (model, getattr(model, "encoder", model)):
            if "add_pooling_layer" in inspect.signature(type(owner)).parameters:
                owner.pooler = None


def skeleton_of(location: Location, checkpoint: Checkpoint) -> Model:
    config = read_config(location, checkpoint)
    dtype = stored_dtype(checkpoint, torch.device("cpu"))
    model = build_skeleton(location.name, model_class(location.name, config), config, dtype)
    drop_absent_poolers(model, checkpoint)
    return model
