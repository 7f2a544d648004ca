"""What a GGUF file of a mixture of experts has beyond a dense model's keys and tensors."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints._layer import Entry, check_shape
from tightbit.checkpoints.conventions.gguf.granite import GRANITE_KEYS

MODEL_TYPES = {
    "llama": "mixtral",
    "qwen3moe": "qwen3_moe",
    "granitemoe": "granitemoe",
    "gpt-oss": "gpt_oss",
}
"""Of transformers, by the architecture."""

_BLOCKS = {
    "mixtral": ("mlp", "gate"),
    "qwen3_moe": ("mlp", "gate"),
    "granitemoe": ("block_sparse_moe", "router"),
    "gpt_oss": ("mlp", "router"),
}
"""The names of a layer's mixture, and of the router in that."""
_OWN_KEYS = {
    "llama": (),
    "qwen3moe": ("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    "granitemoe": GRANITE_KEYS,
    "gpt-oss": ("expert_feed_forward_length",),
}
_OF_ONE_EXPERT = {"gate": "w1", "up": "w3", "down": "w2"}
_OF_GPT_OSS = {
    "post_attention_norm": "post_attention_layernorm.weight",
    "attn_sinks": "self_attn.sinks",
}
MIXTURE_MODULES = (
    *("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
    *_OF_GPT_OSS,
)
"""Those that llama.cpp's converter writes."""
_STACK = re.compile(r"blk\.(\d+)\.ffn_(gate_up|gate|up|down)_exps\.(weight|bias)")


def is_mixture(keys: Settings, family: str) -> bool:
    """Mixtral has Llama's architecture."""
    if family == "llama":
        return keys.get("llama.expert_count", int, 0) != 0
    return family in MODEL_TYPES


def mixture_keys(family: str) -> tuple[str, ...]:
    return ("expert_count", "expert_used_count", *_OWN_KEYS[family])


def mixture_config(keys: Settings, family: str, dense: Mapping[str, Any]) -> dict[str, Any]:
    """What goes over the configuration of a dense model."""
    count, used = (keys.count(f"{family}.expert_{name}") for name in ("count", "used_count"))
    if used > count:
        raise keys.refusal(f"{family}.expert_used_count", f"at most {count}")
    config = {"model_type": MODEL_TYPES[family], "num_local_experts": count}
    config |= {"num_experts_per_tok": used}
    if family == "qwen3moe":
        key, share = f"{family}.expert_feed_forward_length", dense["intermediate_size"] // used
        return config | {"moe_intermediate_size": keys.count(key, share), "norm_topk_prob": True}
    return config | (_gpt_oss(keys, dense) if family == "gpt-oss" else {})


def _gpt_oss(keys: Settings, dense: Mapping[str, Any]) -> dict[str, Any]:
    """Every other layer has a sliding window, and rotates as the others do."""
    theta, head_dim = dense["rope_parameters"]["rope_theta"], dense["head_dim"]
    fixed = {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": theta}
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    for name, value in (fixed | dict.fromkeys(sizes, head_dim)).items():
        keys.choice(f"gpt-oss.{name}", [value], value)
    return {
        "intermediate_size": keys.count("gpt-oss.expert_feed_forward_length"),
        "sliding_window": keys.count("gpt-oss.attention.sliding_window"),
    }


def mixture_name(name: str, model_type: str) -> str | None:
    """transformers' name for a tensor that dense models lack. Gate and up may still be apart."""
    if model_type not in _BLOCKS:
        return None
    block, router = _BLOCKS[model_type]
    if match := _STACK.fullmatch(name):
        end = "_bias" * (match[3] == "bias")
        return f"model.layers.{match[1]}.{block}.experts.{match[2]}_proj{end}"
    if match := re.fullmatch(r"blk\.(\d+)\.ffn_gate_inp\.(weight|bias)", name):
        return f"model.layers.{match[1]}.{block}.{router}.{match[2]}"
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)\.weight", name)
    if match and model_type == "gpt_oss" and match[2] in _OF_GPT_OSS:
        return f"model.layers.{match[1]}.{_OF_GPT_OSS[match[2]]}"
    # Early files of Mixtral have a tensor for each expert.
    match = re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)\.(\d+)\.weight", name)
    if match and model_type == "mixtral":
        return f"model.layers.{match[1]}.mlp.experts.{match[3]}.{_OF_ONE_EXPERT[match[2]]}.weight"
    return None


def arrange_floats(entries: dict[str, Entry], model_type: str) -> None:
    """Experts' floats become the tensors that transformers holds. gpt-oss has its own order."""
    is_gpt_oss = model_type == "gpt_oss"
    for name in [name for name in entries if ".experts.gate_proj" in name]:
        other = name.replace(".gate_proj", ".up_proj")
        gate, up = entries[name], entries.get(other)
        if gate.shape is None or up is None or up.shape is None:
            continue
        if len(gate.shape) < 2 or (both := name.replace(".gate_", ".gate_up_")) in entries:
            raise FileError(f"{quote(gate.name)} is unused: the model has no such tensor")
        check_shape(up, up.shape, gate.shape)
        del entries[name], entries[other]
        entries[both] = gate._replace(
            nbytes=gate.nbytes + up.nbytes,
            shape=(gate.shape[0], 2 * gate.shape[1], *gate.shape[2:]),
            read=partial(_joined, gate, up, 2 if is_gpt_oss else 1),
        )
    for name, entry in entries.items() if is_gpt_oss else ():
        if ".experts." in name and entry.shape is not None and len(entry.shape) == 3:
            count, rows, columns = entry.shape
            read = partial(_transposed, entry)
            entries[name] = entry._replace(shape=(count, columns, rows), read=read)


def _joined(gate: Entry, up: Entry, axis: int) -> Tensor:
    return torch.stack([gate.read(), up.read()], axis).flatten(1, 2)  # type: ignore[list-item]


def _transposed(entry: Entry) -> Tensor:
    return entry.read().mT.contiguous()  # type: ignore[union-attr]
