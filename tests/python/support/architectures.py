"""Tiny models of transformers' architectures, built from their configuration classes."""

import inspect
import re

import pytest
import torch

transformers = pytest.importorskip("transformers")
from transformers.models.auto import modeling_auto  # noqa: E402

WIDTH, HEADS, WORDS, LENGTH, PIXELS = 64, 2, 128, 6, 32

SIZES = {
    r"(\w+_)?vocab_size(_\w+)?|num_mel_tokens": WORDS,
    r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|d_embed|(input_|output_)?embedding_(size|dim)|"
    r"(encoder|decoder|output|pooler|text|vision|out|cross_attention|classifier_proj)_(hidden_)?size|"
    r"projection_(dim|size)|word_embed_proj_dim|attention_hidden_size|lru_width|true_hidden_size|"
    r"(\w+_)?(text|image)_(embed|hidden)_(dim|size)|encoder_width|mm_hidden_size": WIDTH,
    r"intra_bottleneck_size": WIDTH,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(hidden_)?(dim|size)|d_ff|dff|n_inner|d_inner|hidden_dim|"
    r"mlp_dim|dim_ff|feed_forward_size|dim_feedforward": 2 * WIDTH,
    r"(num_)?(\w+_)?attention_heads|n_heads?|num_heads|num_(key_value|kv)_heads": HEADS,
    r"(attention_)?head_dim|d_kv|d_head|dim_head|kv_channels|v_head_dim|global_head_dim": WIDTH
    // HEADS,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth": 2,
    r"rotary_dim|qk_(rope|nope)_head_dim": 16,
    r"(q|kv)_lora_rank": 32,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"image_size": PIXELS,
    r"patch_size": 8,
}
"""By the pattern of a setting's name."""

PER_LAYER = r"\w*layers?_(block_)?types?|no_rope_layers|\w+_per_layer|\w+_pattern"
LEFT_OUT = (
    *("transformers_version", "_name_or_path", "suppress_tokens", "begin_suppress_tokens"),
    *("out_features", "out_indices", "stage_names", "per_layer_config", "qk_head_dim"),
)
LATENT = {"head_dim": 16, "num_experts_per_tok": 2}
CHANGES = {
    "blip-2": {"image_token_index": 7, "num_query_tokens": 2},
    "codegen": {"n_head": 4, "n_embd": 2 * WIDTH},
    "convnext": {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "detr": {"backbone_config": {"model_type": "resnet", "hidden_sizes": [32], "depths": [1]}},
    "esm": {"vocab_size": WORDS, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {
        "mamba_d_ssm": WIDTH,
        "mamba_n_heads": 2,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
    },
    "gemma3": {"mm_tokens_per_image": 4},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
    },
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8, "state_size": 16},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "swin": {"depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
}
"""What some architectures need besides."""
TASKS = (
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "AUDIO_CLASSIFICATION",
)


def shrunk(values):
    """The settings of a configuration, and of those within it."""
    small = {}
    for name, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if (
            name != "per_layer_config"
            and isinstance(value, dict)
            and name.endswith(("config", "encoder", "decoder", "rope_parameters"))
        ):
            small[name] = shrunk(value)
        elif name == "mrope_section":
            small[name] = [4, 6, 6]
        elif size is not None and type(value) is int:
            small[name] = size if "layer" not in name else min(size, value)
        elif (
            re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", name)
            and value is not None
        ):
            small[name] = value if type(value) is int and value < 8 else WORDS - 1 - len(name) % 16
        elif re.fullmatch(PER_LAYER, name) and isinstance(value, list) and len(value) > 2:
            small[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name not in LEFT_OUT:
            small[name] = value
    return small


def merged(values, changes):
    return values | {
        name: merged(values[name], value)
        if isinstance(value, dict) and isinstance(values.get(name), dict)
        else value
        for name, value in changes.items()
    }


def class_of(kind, task=None):
    tables = [
        getattr(modeling_auto, f"MODEL_FOR_{each}_MAPPING_NAMES")
        for each in ([task] if task else TASKS)
    ]
    name = next(
        table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table
    )
    return getattr(transformers, name if isinstance(name, str) else name[0])


def tiny_config(kind, **changes):
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class.from_dict(
        merged(shrunk(config_class().to_dict()), CHANGES.get(kind, {}) | changes)
    )


def tiny(kind, task=None, **changes):
    torch.manual_seed(0)
    model = class_of(kind, task)(tiny_config(kind, **changes)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or not parameter.any():
                parameter += 0.02 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def with_image(model, ids, token, pixels, names):
    """Models that cut an image into a varying number of pieces get only text."""
    if "image_grid_thw" in names:
        vision = model.config.vision_config
        width = 3 * vision.temporal_patch_size * vision.patch_size**2
        images = {
            "pixel_values": torch.randn(16, width),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
        }
    elif {*names} & {"image_sizes", "pixel_attention_mask", "aspect_ratio_ids"}:
        return {}
    else:
        images = {"pixel_values": pixels}
    features = model.get_image_features(**images).pooler_output[0]
    ids = torch.cat([torch.full((1, features.numel() // features.shape[-1]), token), ids], 1)
    kinds = {"mm_token_type_ids": (ids == token).int()} if "mm_token_type_ids" in names else {}
    return images | kinds | {"input_ids": ids}


def inputs_of(model):
    """Whatever the model's `forward` needs. A multimodal one gets an image among its tokens."""
    torch.manual_seed(1)
    config, names = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(8, WORDS - 16, (1, LENGTH))
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None)
    side = side if type(side) is int else PIXELS
    pixels = torch.randn(1, getattr(vision, "num_channels", 3), side, side)
    kinds = ("input_ids", "pixel_values", "input_values", "input_features")
    main = next(name for name in (model.main_input_name, *kinds) if name in kinds and name in names)
    if main == "pixel_values":
        inputs = {main: pixels}
    elif main == "input_values":
        inputs = {main: torch.randn(1, 2000)}
    elif main == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 8)
        inputs = {main: torch.randn(1, config.num_mel_bins, frames)}
    else:
        inputs = {"input_ids": ids}
    if "input_ids" in names and "pixel_values" in names:
        inputs["input_ids"] = ids
        token = (
            None
            if "qformer_config" in config.sub_configs
            else getattr(config, "image_token_id", None)
        )
        if token is None:
            inputs["pixel_values"] = pixels
        else:
            inputs |= with_image(model, ids, token, pixels, names)
    if config.is_encoder_decoder and "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = ids[:, :3]
    return inputs


@torch.no_grad()
def output_of(model, inputs):
    """Its first tensor of floats."""
    torch.manual_seed(2)
    values = model(**inputs).values()
    return next(each for each in values if torch.is_tensor(each) and each.is_floating_point())


@torch.no_grad()
def generated(model, inputs):
    """None for a model that does not generate."""
    if not model.can_generate():
        return None
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    start = {"decoder_start_token_id": 0} if model.config.is_encoder_decoder else {}
    return model.generate(**inputs, **start, max_new_tokens=3, do_sample=False)
