"""A transformers configuration from the keys and tensors of a GGUF file."""

import math
from collections.abc import Mapping
from typing import Any

from tightbit._core.file_errors import FileError, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints.conventions.gguf.file import GgufArray, GgufTensor, read_array
from tightbit.checkpoints.conventions.gguf.gemma3 import GEMMA3_KEYS, gemma3_config
from tightbit.checkpoints.conventions.gguf.granite import (
    GRANITE_FAMILIES,
    GRANITE_KEYS,
    granite_config,
)
from tightbit.checkpoints.conventions.gguf.mixtures import (
    MODEL_TYPES,
    is_mixture,
    mixture_config,
    mixture_keys,
)
from tightbit.checkpoints.conventions.gguf.names import HEAD, TABLE
from tightbit.checkpoints.conventions.gguf.rope import (
    ROPE_FACTORS,
    ROPE_KEYS,
    longrope_parameters,
    rope_parameters,
)
from tightbit.checkpoints.conventions.gguf.vocabulary import Vocabulary

_ARCHITECTURES = tuple(
    dict.fromkeys(("llama", "qwen2", "qwen3", "gemma3", "phi3", "granite", *MODEL_TYPES))
)
_WIDEST_HEAD = 2**16
_QKV = ("attn_q", "attn_k", "attn_v")
_BIASES = {
    "attention_bias": (*_QKV, "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}
"""llama.cpp takes each bias alone. A flag of transformers stands for several, in every layer."""

_APPLIED = {
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
}
_OWN_KEYS = {"gemma3": GEMMA3_KEYS, "phi3": ("rope.dimension_count",), "granite": GRANITE_KEYS}
_EXPERT_COUNTS = ("expert_count", "expert_used_count", "expert_group_count")
_HARMLESS = {
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "expert_group_used_count",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
    "rope.freq_base_swa",
    "rope.scaling.alpha",
    "rope.scaling.finetuned",
}
"""None of these changes llama.cpp's logits. Only gpt-oss and Gemma 3 have a window there."""


def model_config(keys: Settings, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    keys.choice("general.type", ["model"], "model")
    family = keys.choice("general.architecture", _ARCHITECTURES)
    if TABLE not in tensors:
        raise FileError(f"{quote(TABLE)} is missing from {quote(keys.file)}")
    if family != "llama" and ROPE_FACTORS in tensors:
        raise FileError(f"{quote(ROPE_FACTORS)} is unused: {family} has no such tensor")
    width, layers = keys.count(f"{family}.embedding_length"), keys.count(f"{family}.block_count")
    heads = _same_in_all_layers(keys, f"{family}.attention.head_count")
    head_dim = keys.count(f"{family}.attention.key_length", max(width // heads, 1))
    if head_dim > _WIDEST_HEAD:
        raise FileError(f"{quote(keys.file)} claims heads of {head_dim} values")
    _check_other_keys(keys, family, width, head_dim)
    vocabulary = Vocabulary(keys)
    config: dict[str, Any] = {
        "model_type": family,
        "vocab_size": tensors[TABLE].shape[0],
        "hidden_size": width,
        "intermediate_size": _same_in_all_layers(keys, f"{family}.feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _same_in_all_layers(
            keys, f"{family}.attention.head_count_kv", heads
        ),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count(f"{family}.context_length"),
        "rms_norm_eps": keys.get(f"{family}.attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": HEAD not in tensors,
        "bos_token_id": vocabulary.named.get("bos"),
        "eos_token_id": vocabulary.stops or None,
    }
    if family == "phi3":
        config |= _phi3_config(keys, config, tensors)
    else:
        factors = tensors.get(ROPE_FACTORS)
        config["rope_parameters"] = rope_parameters(keys, family, head_dim, factors)
    if family == "gemma3":
        config |= gemma3_config(keys, config)
    if family in GRANITE_FAMILIES:
        config |= granite_config(keys, family, head_dim)
    biased = {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
    config |= {flag: not biased.isdisjoint(modules) for flag, modules in _BIASES.items()}
    # In any other dtype, matrices of 16-bit floats would grow or be rounded.
    kinds = {tensor.type for tensor in tensors.values() if len(tensor.shape) >= 2}
    if kinds & {"f16", "bf16"}:
        config["dtype"] = "bfloat16" if "bf16" in kinds else "float16"
    return config | (mixture_config(keys, family, config) if is_mixture(keys, family) else {})


def optional_biases(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The modules to which transformers gives a bias, and a file need not."""
    if config["model_type"] == "qwen2":
        return _QKV
    if config["model_type"] in ("mixtral", "phi3"):
        return ()
    flags = _BIASES if config["model_type"] in ("llama", "granite") else ["attention_bias"]
    return tuple(module for flag in flags if config[flag] for module in _BIASES[flag])


def _phi3_config(
    keys: Settings, dense: Mapping[str, Any], tensors: Mapping[str, GgufTensor]
) -> dict[str, Any]:
    """It may rotate only the first part of each head."""
    head_dim, key = dense["head_dim"], "phi3.rope.dimension_count"
    if head_dim * dense["num_attention_heads"] != dense["hidden_size"]:
        raise keys.refusal("phi3.attention.key_length", "the width over the number of heads")
    rotated = keys.count(key, head_dim)
    if rotated > head_dim or rotated % 2 != 0:
        raise keys.refusal(key, f"even, and at most {head_dim}")
    # transformers rounds its product with the size of a head down.
    share = rotated / head_dim
    share = share if int(head_dim * share) == rotated else math.nextafter(share, 1)
    rope = longrope_parameters(keys, rotated, tensors) | {"partial_rotary_factor": share}
    original = rope.get("original_max_position_embeddings", dense["max_position_embeddings"])
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "pad_token_id": None,
    }


def _same_in_all_layers(keys: Settings, key: str, default: int | None = None) -> int:
    if not isinstance(keys.values.get(key), GgufArray):
        return keys.count(key, default)
    sizes = set(read_array(keys, key, int, least=1))
    if len(sizes) > 1:
        raise keys.refusal(key, "the same in all layers")
    return Settings({key: sizes.pop()}, keys.file).count(key)


def _check_other_keys(keys: Settings, family: str, width: int, head_dim: int) -> None:
    """A key that is not known here may change the model's values."""
    own = mixture_keys(family) if is_mixture(keys, family) else _OWN_KEYS.get(family, ())
    fixed = dict.fromkeys(_EXPERT_COUNTS, 0) | {
        "embedding_length_out": width,
        "attention.value_length": head_dim,
        "rope.dimension_count": head_dim,
        "attention.causal": True,
    }
    for name, value in fixed.items():
        if name not in own:
            keys.choice(f"{family}.{name}", [value], value)
    known = {*_APPLIED, *ROPE_KEYS, *own, *fixed, *_HARMLESS}
    for key in keys.values:
        prefix, _, name = key.partition(".")
        if prefix == family and name not in known:
            raise FileError(
                f"{quote(key)} in {quote(keys.file)} is not supported, and may change the "
                "model's values"
            )
