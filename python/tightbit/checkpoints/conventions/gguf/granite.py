"""What Granite has beyond Llama, with experts or without: four multipliers."""

from typing import Any

from tightbit._core.settings import Settings

GRANITE_FAMILIES = ("granite", "granitemoe")
MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
"""transformers' name for each key."""
GRANITE_KEYS = (*MULTIPLIERS, "expert_shared_feed_forward_length")


def granite_config(keys: Settings, family: str, head_dim: int) -> dict[str, Any]:
    keys.choice(f"{family}.expert_shared_feed_forward_length", [0], 0)
    # Here it says whether positions are rotated at all.
    keys.choice(f"{family}.rope.scaling.finetuned", [True], True)
    # A scale of 0 stands for none.
    usual = {"attention.scale": head_dim**-0.5}
    return {
        name: float(keys.get(f"{family}.{key}", float, 0.0) or usual.get(key, 1.0))
        for key, name in MULTIPLIERS.items()
    }
