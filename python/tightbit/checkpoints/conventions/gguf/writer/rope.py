"""The keys and tensors with which llama.cpp rotates q and k as transformers does."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit.checkpoints.conventions.gguf.gemma3 import FULL, SLIDING
from tightbit.checkpoints.conventions.gguf.rope import LONGROPE_FACTORS, ROPE_FACTORS

_UNSCALED = ("default", "dynamic")
"""The second scales only past the context that the file states."""
_ORIGINAL = "original_max_position_embeddings"


def rope_keys(config: Any, family: str, head_dim: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys lack the architecture's prefix."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, keys, options = config.rope_parameters, {}, {}
    if family == "gemma3":
        if rope[SLIDING]["rope_type"] not in _UNSCALED:
            raise _refusal(family, rope[SLIDING])
        keys["rope.freq_base_swa"] = float(rope[SLIDING]["rope_theta"])
        rope, options = rope[FULL], {"layer_type": FULL}
    kind, rotated = rope["rope_type"], int(head_dim * rope.get("partial_rotary_factor", 1))
    if rotated != head_dim and family != "phi3":
        raise _refusal(family, rope)
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if kind in _UNSCALED:
        return keys, {}

    with torch.device("cpu"):
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, **options)
        divisors = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated) / frequencies
    scaling: dict[str, Any] = {}
    tensors = {}
    if family == "phi3":
        scaling = {"original_context_length": rope[_ORIGINAL]}
        for option, name in LONGROPE_FACTORS.items():
            tensors[name] = torch.tensor(rope[option], dtype=torch.float32, device="cpu")
    elif rope.get("short_factor") != rope.get("long_factor"):
        raise _refusal(family, rope)
    elif torch.allclose(divisors, divisors[0], rtol=1e-6):
        scaling = {"type": "linear", "factor": float(divisors[0])}
    elif kind == "yarn" and _has_usual_ramp(rope):
        factor = float(rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL])
        scaling = {"type": "yarn", "factor": factor, "original_context_length": rope[_ORIGINAL]}
        gain /= 1 + 0.1 * math.log(max(factor, 1))
    elif family == "llama":
        tensors[ROPE_FACTORS] = divisors
    else:
        raise _refusal(family, rope)
    if not math.isclose(gain, 1):
        if family == "gemma3":  # It would also reach the layers with a window.
            raise _refusal(family, rope)
        scaling["attn_factor"] = float(gain)
    if scaling.get("type") == "yarn" and not rope.get("truncate", True):
        warnings.warn(
            "tightbit: llama.cpp rounds the ends of YaRN's ramp, which this model does not, so the "
            "GGUF file's positions differ slightly from the model's",
            stacklevel=1,
        )
    return keys | {f"rope.scaling.{name}": value for name, value in scaling.items()}, tensors


def _has_usual_ramp(rope: dict[str, Any]) -> bool:
    return (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) == (32, 1)


def _refusal(family: str, rope: dict[str, Any]) -> FileError:
    return FileError(f"llama.cpp's {family} cannot rotate by the rope_parameters {quote(rope)}")
