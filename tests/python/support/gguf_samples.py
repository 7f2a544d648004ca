"""Tiny GGUF models, which the gguf package writes and expands."""

from itertools import cycle

import numpy as np
import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples

gguf = pytest.importorskip("gguf")
TYPES = gguf.GGMLQuantizationType
MIXED = ("q4_k", "q6_k", "q5_0", "q8_0", "q2_k", "q3_k", "q5_k", "iq4_xs", "q4_1", "mxfp4", "f32")
Q = "blk.0.attn_q.weight"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def tokenizer_keys(**values):
    return {f"tokenizer.ggml.{name}": value for name, value in values.items()}


def letters(*last, kind=CONTROL, **more):
    """The keys of 64 tokens: letters from "A" on, then "ab", then these."""
    plain = [*(chr(ord("A") + index) for index in range(63 - len(last))), "ab"]
    types = [NORMAL] * len(plain) + [kind] * len(last)
    values = {"model": "gpt2", "tokens": [*plain, *last], "token_type": types, "merges": ["a b"]}
    return tokenizer_keys(**values | {"eos_token_id": 63} | more)


def wide_model(family="llama", **changes):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    return samples.tiny_model(family, initializer_range=0.05, **sizes | changes)


def past_the_gelu_table(model):
    """Between -10 and 10, ggml looks GELU up in float16. This Gemma's gates lie far outside."""
    for name, parameter in model.named_parameters():
        if "gate_proj" in name:
            parameter *= 1024
        elif ".post_" in name:  # Many layers would otherwise amplify each rounding.
            parameter.add_(1).div_(model.config.get_text_config().num_hidden_layers ** 0.5).sub_(1)
    return model


def encoded(values, format):
    """The gguf package has no encoder for most types."""
    if format in ("mxfp4", "f32", "f16"):
        return gguf.quantize(values.numpy(), TYPES[format.upper()])
    return tb.quantize(values, format).data.numpy()


def finish(writer, keys):
    """`keys` go over the writer's own, and None removes one."""
    for key, value in keys.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            kind = gguf.GGUFValueType
            writer.add_key_value(
                key, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_vocabulary(path, keys):
    """A header alone, which is all that a tokenizer needs."""
    finish(gguf.GGUFWriter(path, "llama"), keys)
    return path


def write(path, model, formats=MIXED, *, keys=None, extra=(), without=(), change=None, **options):
    """As llama.cpp would. The model is left with the values that the file stands for."""
    config, family = model.config, model.config.model_type.removesuffix("_text")
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer = gguf.GGUFWriter(path, family, **options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    formats = cycle(formats)
    for name, values in model.named_parameters():
        format = next(formats) if values.dim() == 2 else "f32"
        order = torch.arange(len(values))
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            order = order.view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()
        offset = int(family == "gemma3" and name.endswith("norm.weight"))
        data, kind = encoded(values[order] + offset, format), TYPES[format.upper()]
        values[order] = torch.from_numpy(gguf.dequantize(data, kind).astype(np.float32)) - offset
        name = names.get_name(name, (".weight", ".bias"))
        if change is not None and name == Q:
            data, kind = change(data.copy(), kind)
        if data is not None and name not in without:
            writer.add_tensor(name, data, raw_dtype=kind)
    for name, values in extra:
        writer.add_tensor(name, values.numpy())
    finish(writer, letters("<end>") | (keys or {}))
    return model
