"""What a GGUF file of Gemma 3 has beyond Llama's keys."""

from collections.abc import Mapping
from typing import Any

from tightbit._core.settings import Settings

GEMMA3_KEYS = ("final_logit_softcapping", "attn_logit_softcapping", "attention.scale")
"""llama.cpp applies only the first."""
SLIDING, FULL = "sliding_attention", "full_attention"

_LAYERS_OF_27B = 62


def gemma3_config(keys: Settings, dense: Mapping[str, Any]) -> dict[str, Any]:
    """What goes over the configuration of a Llama."""
    for name in ("attention.key_length_swa", "attention.value_length_swa"):
        keys.choice(f"gemma3.{name}", [dense["head_dim"]], dense["head_dim"])
    keys.choice("gemma3.rope.dimension_count_swa", [dense["head_dim"]], dense["head_dim"])
    keys.choice("gemma3.rope.scaling.attn_factor", [1.0], 1.0)
    window = keys.get("gemma3.attention.sliding_window", int, 0)
    period = keys.get("gemma3.attention.sliding_window_pattern", int, 6) if window else 1
    theta = keys.get("gemma3.rope.freq_base_swa", float, 10000.0)
    if not 0 < theta < float("inf"):
        raise keys.refusal("gemma3.rope.freq_base_swa", "finite and positive")
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or dense["max_position_embeddings"],
        "layer_types": layer_types(dense["num_hidden_layers"], period),
        "rope_parameters": {
            FULL: dense["rope_parameters"],
            SLIDING: {"rope_type": "default", "rope_theta": theta},
        },
        "query_pre_attn_scalar": query_scalar(dense),
        "final_logit_softcapping": keys.get("gemma3.final_logit_softcapping", float, 0.0) or None,
    }


def layer_types(layers: int, period: int) -> list[str]:
    """The last layer of each period attends to all. With a period of 0, none does."""
    return [FULL if period and (index + 1) % period == 0 else SLIDING for index in range(layers)]


def query_scalar(config: Mapping[str, Any]) -> int:
    """No key holds it, so llama.cpp goes by the number of layers."""
    if config["num_hidden_layers"] == _LAYERS_OF_27B:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])
