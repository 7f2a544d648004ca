"""A GGUF file's model keys, from a configuration of transformers."""

import warnings
from typing import Any, NamedTuple

from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit.checkpoints.conventions.gguf.gemma3 import FULL, SLIDING, layer_types, query_scalar
from tightbit.checkpoints.conventions.gguf.granite import GRANITE_FAMILIES, MULTIPLIERS
from tightbit.checkpoints.conventions.gguf.mixtures import MODEL_TYPES
from tightbit.checkpoints.conventions.gguf.writer.rope import rope_keys

_FAMILIES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "phi3", "granite")},
    "mistral": "llama",
    "gemma3_text": "gemma3",
    **{model_type: family for family, model_type in MODEL_TYPES.items()},
}
"""llama.cpp's architecture, by the model_type."""
WITH_VISION = "gemma3"
"""The model_type whose language model alone is written."""

_FIXED: dict[str, dict[str, Any]] = {
    "qwen3": {"attention_bias": False},
    "qwen3moe": {
        "attention_bias": False,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "gpt-oss": {"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "gemma3": {
        "attention_bias": False,
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
}
"""Settings for which llama.cpp has no key, with the values that it assumes."""


class Architecture(NamedTuple):
    family: str
    model_type: str
    """That of the model which the file is read as."""
    sizes: dict[str, Any]
    """The language model's configuration."""
    keys: dict[str, Any]
    rope_tensors: dict[str, Tensor]
    is_tied: bool


def family_of(model_type: object) -> str:
    model_type = "gemma3_text" if model_type == WITH_VISION else model_type
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise FileError(
            f"a GGUF file is written for the model types {', '.join((*_FAMILIES, WITH_VISION))}, "
            f"got {quote(model_type)}"
        )
    return _FAMILIES[model_type]


def architecture_of(config: Any, is_tied: bool) -> Architecture:
    family, config = family_of(config.model_type), config.get_text_config()
    model_type = "llama" if config.model_type == "mistral" else config.model_type
    share = config.hidden_size // config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or share
    sizes = config.to_dict() | {"head_dim": head_dim, "model_type": model_type}
    fixed = {"hidden_act": "silu", "is_causal": True} | _FIXED.get(family, {})
    if family == "gemma3":
        del fixed["hidden_act"]
        fixed["query_pre_attn_scalar"] = query_scalar(sizes)
    if family in ("qwen2", "phi3"):
        fixed["head_dim"] = share
    for name, value in fixed.items():
        _require(sizes, name, value)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    rope, tensors = rope_keys(config, family, head_dim)
    keys |= rope | _window_keys(sizes, family)
    if model_type in MODEL_TYPES.values():
        keys |= _mixture_keys(config, family)
    if family in GRANITE_FAMILIES:
        keys |= {key: float(getattr(config, name)) for key, name in MULTIPLIERS.items()}
    if family == "gemma3" and config.final_logit_softcapping:
        keys["final_logit_softcapping"] = float(config.final_logit_softcapping)
    prefixed = {f"{family}.{name}": value for name, value in keys.items()}
    return Architecture(family, model_type, sizes, prefixed, tensors, is_tied)


def _require(sizes: dict[str, Any], name: str, wanted: Any) -> None:
    """A setting that the configuration lacks is not used."""
    if sizes.get(name) not in (None, wanted):
        raise FileError(
            f"llama.cpp runs this architecture only with {name}={quote(wanted)}, got "
            f"{quote(sizes[name])}"
        )


def _window_keys(sizes: dict[str, Any], family: str) -> dict[str, Any]:
    layers, window = sizes["num_hidden_layers"], sizes.get("sliding_window")
    kinds = sizes.get("layer_types") or [SLIDING] * layers
    if family == "gpt-oss":
        _require(sizes, "layer_types", layer_types(layers, 2))
        return {"attention.sliding_window": window}
    if not window or SLIDING not in kinds:
        return {}
    if family == "gemma3":
        # llama.cpp fails on a model in which no layer attends to all.
        period = kinds.index(FULL) + 1 if FULL in kinds else layers
        _require(sizes, "layer_types", layer_types(layers, period))
        return {"attention.sliding_window": window, "attention.sliding_window_pattern": period}
    if window < sizes["max_position_embeddings"]:
        warnings.warn(
            f"tightbit: llama.cpp has no sliding window for {family}, so past {window} tokens the "
            "GGUF file's logits are not the model's",
            stacklevel=1,
        )
    return {}


def _mixture_keys(config: Any, family: str) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
    }
    if family in ("gpt-oss", "qwen3moe"):
        width = config.intermediate_size if family == "gpt-oss" else config.moe_intermediate_size
        keys["expert_feed_forward_length"] = width
    return keys
