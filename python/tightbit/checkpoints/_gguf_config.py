"""A transformers configuration from the keys and tensors of a GGUF file."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tightbit.checkpoints._errors import CheckpointError, quote
from tightbit.checkpoints._gguf_file import GgufTensor
from tightbit.checkpoints._settings import Settings

ROPE_FACTORS = "rope_freqs.weight"

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_TABLE = "token_embd.weight"
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN: dict[str, tuple[str, type]] = {
    "attention_factor": ("yarn_attn_factor", float),
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "truncate": ("yarn_truncate", bool),
}


def model_config(keys: Settings, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    family = keys.choice("general.architecture", _ARCHITECTURES)
    if _TABLE not in tensors:
        raise CheckpointError(f"{quote(_TABLE)} is missing from {quote(keys.file)}")
    config: dict[str, Any] = {name: keys.count(f"{family}.{key}") for name, key in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_dim = keys.count(f"{family}.attention.key_length", config["hidden_size"] // heads)
    keys.choice(f"{family}.rope.dimension_count", [head_dim], head_dim)
    tokens = {
        name: keys.get(key, int)
        for name in ("bos", "eos", "eot", "eom")
        if keys.has(key := f"tokenizer.ggml.{name}_token_id")
    }
    config |= {
        "model_type": family,
        "vocab_size": tensors[_TABLE].shape[0],
        "head_dim": head_dim,
        "num_key_value_heads": keys.count(f"{family}.attention.head_count_kv", heads),
        "rms_norm_eps": keys.get(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys, family, head_dim, tensors.get(ROPE_FACTORS)),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "bos_token_id": tokens.pop("bos", None),
        "eos_token_id": list(dict.fromkeys(tokens.values())) or None,
    }
    # In any other dtype, matrices of 16-bit floats would grow or be rounded.
    kinds = {tensor.type for tensor in tensors.values() if len(tensor.shape) == 2}
    if kinds & {"f16", "bf16"}:
        config["dtype"] = "bfloat16" if "bf16" in kinds else "float16"
    return config


def _rope(keys: Settings, family: str, head_dim: int, factors: GgufTensor | None) -> dict[str, Any]:
    theta = keys.get(f"{family}.rope.freq_base", float, 10000.0)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if factors is not None:
        return rope | _LLAMA3_ROPE | {"factor": _llama3_factor(factors, theta, head_dim)}
    scaling = f"{family}.rope.scaling"
    kind = keys.choice(f"{scaling}.type", ["none", "linear", "yarn"], "linear")
    if kind != "none" and keys.has(f"{scaling}.factor"):
        rope |= {"rope_type": kind, "factor": keys.get(f"{scaling}.factor", float)}
        if kind == "yarn":
            length = keys.count(f"{scaling}.original_context_length")
            rope["original_max_position_embeddings"] = length
            for name, (key, kind_of_value) in _YARN.items():
                if keys.has(f"{scaling}.{key}"):
                    rope[name] = keys.get(f"{scaling}.{key}", kind_of_value)
    return rope


def _llama3_factor(tensor: GgufTensor, theta: float, head_dim: int) -> float:
    """GGUF keeps Llama 3's scaling only as what each frequency is divided by."""
    if tensor.type == "f32" and tensor.shape == (head_dim // 2,):
        stored = tensor.read_bytes().view(torch.float32)
        factor = float(stored.max())
        wavelengths = 2 * math.pi * theta ** (torch.arange(len(stored)) * 2 / head_dim)
        # From one turn within the original context to four, the division fades out.
        kept = ((8192 / wavelengths - 1) / 3).clamp(0, 1)
        if torch.allclose(stored, 1 / ((1 - kept) / factor + kept), rtol=1e-3):
            return factor
    raise CheckpointError(f"{quote(tensor.name)} must hold the rotary scaling of Llama 3")
