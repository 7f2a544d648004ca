"""Between the names of a GGUF file's tensors and the keys of a model of transformers."""

import re
from typing import Any

from tightbit.checkpoints.conventions.gguf.mixtures import MIXTURE_MODULES, mixture_name

TABLE, HEAD = "token_embd.weight", "output.weight"

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_OWN_MODULES = {
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_PERMUTED = ("llama", "mixtral", "granite", "granitemoe")
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


def model_key(name: str, model_type: str) -> str:
    """An unknown name stays as it is."""
    if key := mixture_name(name, model_type):
        return key
    module, _, part = name.rpartition(".")
    modules = _LAYER_MODULES | _OWN_MODULES.get(model_type, {})
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)", module)
    if match and match[2] in modules:
        return f"model.layers.{match[1]}.{modules[match[2]]}.{part}"
    return f"{_MODULES[module]}.{part}" if module in _MODULES else name


def file_names(model_type: str, layers: int) -> dict[str, str]:
    """By key, for all that such a model may have. Where two names lead to a key, the later wins."""
    inner = (*_LAYER_MODULES, *_OWN_MODULES.get(model_type, ()), *MIXTURE_MODULES)
    names = [f"{module}.weight" for module in _MODULES] + [
        f"blk.{layer}.{module}.{part}"
        for layer in range(layers)
        for module in inner
        for part in ("weight", "bias")
    ]
    return {key: name for name in names if (key := model_key(name, model_type)) != name}


def permuted_heads(name: str, config: dict[str, Any]) -> int | None:
    """llama.cpp rotates a Llama head's neighbouring rows, and transformers its two halves."""
    key = _HEADS.get(name.rpartition(".")[0].rpartition(".")[2])
    return int(config[key]) if key and config["model_type"] in _PERMUTED else None


def norm_offset(name: str, model_type: str) -> int:
    """Gemma's norms multiply by one more than their weight, and a file holds that sum."""
    return int(model_type == "gemma3_text" and name.endswith("norm.weight"))
