"""The `rope_parameters` with which transformers rotates q and k as llama.cpp does."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tightbit._core.file_errors import FileError, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints.conventions.gguf.file import GgufTensor, warn_of

ROPE_FACTORS = "rope_freqs.weight"
LONGROPE_FACTORS = {
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}

_YARN_DEFAULTS = {
    "rope.scaling.yarn_attn_factor": None,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.yarn_truncate": True,
}
"""llama.cpp's converter writes these, but its loader reads them only for other architectures."""

ROPE_KEYS = (
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.attn_factor",
    "rope.scaling.original_context_length",
    *_YARN_DEFAULTS,
)

_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_tensors(family: str) -> tuple[str, ...]:
    """Those that divide the frequencies of such a model."""
    return {"llama": (ROPE_FACTORS,), "phi3": (*LONGROPE_FACTORS.values(),)}.get(family, ())


def rope_parameters(
    keys: Settings, family: str, head_dim: int, factors: GgufTensor | None
) -> dict[str, Any]:
    theta = _positive(keys, f"{family}.rope.freq_base", 10000.0)
    context = keys.count(f"{family}.context_length")
    kind = keys.choice(f"{family}.rope.scaling.type", ["none", "linear", "yarn"], "linear")
    factor = 1.0 if kind == "none" else _scaling_factor(keys, family)
    gain = _positive(keys, f"{family}.rope.scaling.attn_factor", 1.0)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}

    if kind == "yarn" and factor != 1:
        if factors is not None:
            raise FileError(f"{quote(factors.name)} is not supported together with YaRN")
        for name, default in _YARN_DEFAULTS.items():
            if keys.values.get(key := f"{family}.{name}", default) != default:
                warn_of(keys, key, "has no effect, as in llama.cpp")
        key = f"{family}.rope.scaling.original_context_length"
        original = keys.count(key) if keys.values.get(key) else context
        rope |= {"rope_type": "yarn", "factor": factor}
        rope["original_max_position_embeddings"] = original
        if gain != 1:
            rope["attention_factor"] = gain * (1 + 0.1 * math.log(max(factor, 1)))
        return rope

    if gain == 1 and factors is None:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    divisors = factor * _divisors(factors, head_dim)
    if gain == 1 and _is_llama3(divisors, theta):
        return rope | _LLAMA3 | {"factor": float(divisors.max())}
    # Only YaRN and LongRoPE take a gain. LongRoPE also takes a divisor for each frequency.
    rope |= {"factor": 1.0, "attention_factor": gain, "original_max_position_embeddings": context}
    if (divisors == 1).all():
        return rope | {"rope_type": "yarn"}
    table = divisors.tolist()
    return rope | {"rope_type": "longrope", "short_factor": table, "long_factor": table}


def longrope_parameters(
    keys: Settings, rotated: int, tensors: Mapping[str, GgufTensor]
) -> dict[str, Any]:
    """Phi-3's, which has one table for the original context and one for a longer."""
    keys.choice("phi3.rope.scaling.type", ["none", "linear", "longrope"], "linear")
    theta = _positive(keys, "phi3.rope.freq_base", 10000.0)
    gain = _positive(keys, "phi3.rope.scaling.attn_factor", 1.0)
    is_scaled = keys.values.get("phi3.rope.scaling.type") != "none"
    factor = _scaling_factor(keys, "phi3") if is_scaled else 1.0
    context, key = keys.count("phi3.context_length"), "phi3.rope.scaling.original_context_length"
    original = keys.count(key) if keys.values.get(key) else context
    tables = {
        option: (factor * _divisors(tensors.get(name), rotated)).tolist()
        for option, name in LONGROPE_FACTORS.items()
    }
    rope = {"rope_type": "default", "rope_theta": theta}
    if gain == 1 and all(set(table) == {1} for table in tables.values()):
        return rope
    rope |= {"rope_type": "longrope", "factor": max(context / original, 1.0)}
    return rope | tables | {"attention_factor": gain, "original_max_position_embeddings": original}


def _positive(keys: Settings, key: str, default: float) -> float:
    value = keys.get(key, float, default)
    if not 0 < value < math.inf:
        raise keys.refusal(key, "finite and positive")
    return value


def _scaling_factor(keys: Settings, family: str) -> float:
    """Older files have another name for it, and 0 stands for none."""
    key = f"{family}.rope.scaling.factor"
    key = key if keys.has(key) else f"{family}.rope.scale_linear"
    return _positive(keys, key, 1.0) if keys.values.get(key) else 1.0


def _divisors(tensor: GgufTensor | None, head_dim: int) -> torch.Tensor:
    if tensor is None:
        return torch.ones(head_dim // 2)
    if tensor.type == "f32" and tensor.shape == (head_dim // 2,):
        stored = tensor.read_bytes().view(torch.float32)
        if (stored.isfinite() & (stored > 0)).all():
            return stored
    raise FileError(f"{quote(tensor.name)} must be {head_dim // 2} finite, positive float32")


def _is_llama3(divisors: torch.Tensor, theta: float) -> bool:
    """GGUF keeps Llama 3's scaling only as what each frequency is divided by."""
    wavelengths = 2 * math.pi * theta ** (torch.arange(len(divisors)) / len(divisors))
    # From one turn within the original context to four, the division fades out.
    kept = ((8192 / wavelengths - 1) / 3).clamp(0, 1)
    return torch.allclose(divisors, 1 / ((1 - kept) / divisors.max() + kept), rtol=1e-4)
