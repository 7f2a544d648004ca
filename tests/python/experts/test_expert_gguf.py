"""Mixtures in GGUF files, against the gguf package's values and llama.cpp's logits."""

from itertools import cycle

import numpy as np
import pytest
import torch

import tightbit as tb
from support import llama_programs
from support.checkpoint_samples import assert_same_logits, logits_of, refused
from support.cli_runner import run, run_json
from support.gguf_samples import TYPES, encoded, finish, gguf, letters, wide_model

PROMPT = "TheLighthouseHasOneJobWhichIsToBeSeen" * 2
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": ("mixtral", {}),
    "qwen3moe": ("qwen3_moe", {"moe_intermediate_size": 512, "norm_topk_prob": True}),
    "granitemoe": (
        "granitemoe",
        {
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.05,
            "logits_scaling": 6.0,
        },
    ),
    "gpt-oss": ("gpt_oss", {"sliding_window": 16, "rope_parameters": YARN | {"rope_theta": 1e4}}),
}


def views_of(model, family):
    """Each tensor of the file, as a view of the model's."""
    architecture = next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, values in model.named_parameters():
        block = ".".join(["blk", *name.split(".")[2:3]])
        end = "bias" if name.endswith("bias") else "weight"
        if ".experts." in name:
            values = values.mT if family == "gpt-oss" and end == "weight" else values
            halves = (
                (values[:, ::2], values[:, 1::2]) if family == "gpt-oss" else values.chunk(2, 1)
            )
            parts = {"down": values} if "down" in name else {"gate": halves[0], "up": halves[1]}
            yield from ((f"{block}.ffn_{role}_exps.{end}", part) for role, part in parts.items())
        elif ".router." in name or ".gate." in name:
            yield f"{block}.ffn_gate_inp.{end}", values
        elif family == "gpt-oss" and ("post_attention" in name or "sinks" in name):
            yield (
                f"{block}.{'attn_sinks' if 'sinks' in name else 'post_attention_norm'}.weight",
                values,
            )
        elif family in ("llama", "granitemoe") and ("q_proj" in name or "k_proj" in name):
            yield names.get_name(name, (".weight",)), values.view(-1, 2, 32, 256).transpose(1, 2)
        else:
            yield names.get_name(name, (".weight", ".bias")), values


def write(path, family, formats, keys=(), regroup=dict):
    """`formats` are of the experts. Returns the float model that the file stands for."""
    kind, changes = FAMILIES[family]
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 256}
    model = wide_model(kind, tie_word_embeddings=False, **sizes | changes)
    config, writer, formats = model.config, gguf.GGUFWriter(path, family), cycle(formats)
    tensors = {}
    for name, view in views_of(model, family):
        if "_exps" in name:
            view += 0.2 * torch.randn_like(view) * ("down" not in name or "bias" in name)
        format = next(formats) if name.endswith("_exps.weight") else "f32"
        values = view.flatten(0, 2) if view.dim() == 4 else view.contiguous()
        data, kind = encoded(values, format), TYPES[format.upper()]
        view.copy_(
            torch.from_numpy(gguf.dequantize(data, kind).astype(np.float32)).view(view.shape)
        )
        tensors[name] = (data, kind)
    for name, (data, kind) in regroup(tensors).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.add_block_count(2)
    writer.add_context_length(256)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_key_length(64)
    writer.add_value_length(64)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_expert_count(4)
    writer.add_expert_used_count(2)
    if family == "qwen3moe":
        writer.add_expert_feed_forward_length(512)
    if family == "granitemoe":
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if family == "gpt-oss":
        writer.add_expert_feed_forward_length(256)
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(YARN["factor"])
        writer.add_rope_scaling_orig_ctx_len(YARN["original_max_position_embeddings"])
    finish(writer, letters("<end>") | {f"{family}.{k}": value for k, value in dict(keys).items()})
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_floats_give_the_logits_of_llama_cpp(tmp_path, family):
    write(path := tmp_path / "model.gguf", family, ["f32"])
    tokens, theirs = llama_programs.last_logits(path, PROMPT)
    ours = logits_of(tb.load(path), tokens[None])[0, -1]
    assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


@pytest.mark.parametrize(
    ("family", "recipe"),
    list(zip(FAMILIES, ["Q3_K_S", "Q4_K_M", "Q5_0", "MXFP4_MOE"], strict=True)),
)
def test_files_that_llama_cpp_has_quantized(tmp_path, family, recipe):
    """It runs their expansion, since it would round the inputs of quantized weights."""
    write(path := tmp_path / "model.gguf", family, ["f32"])
    path = llama_programs.quantize(path, recipe)
    tokens, theirs = llama_programs.last_logits(llama_programs.quantize(path, "F32"), PROMPT)
    model = tb.load(path, activations=None)
    assert sum(isinstance(module, tb.nn.Experts) for module in model.modules()) == 2
    ours = logits_of(model, tokens[None])[0, -1]
    assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


@pytest.mark.parametrize(
    ("family", "formats", "stacks"),
    [
        ("llama", ["q4_k", "q4_k", "q6_k"], 2),
        ("qwen3moe", ["q4_k", "q5_k", "q8_0"], 3),
        ("granitemoe", ["q4_0", "q4_0", "q5_0", "q8_0", "q8_0", "iq4_xs"], 2),
        ("gpt-oss", ["mxfp4"], 2),
        ("gpt-oss", ["q4_k", "q4_k", "q8_0"], 2),
        ("gpt-oss", ["q4_k", "mxfp4", "q8_0"], 3),
    ],
)
def test_quantized_experts(tmp_path, family, formats, stacks):
    floats = write(path := tmp_path / "model.gguf", family, formats)
    model = tb.load(path, activations=None)
    experts = [module for module in model.modules() if isinstance(module, tb.nn.Experts)]
    assert [len(list(each.children())) for each in experts] == [stacks] * 2
    assert_same_logits(model, floats)
    tb.save(model, tmp_path / "saved")
    assert_same_logits(tb.load(tmp_path / "saved", activations=None), model, 0)
    assert run_json("inspect", path)["total"]["weights"] == floats.num_parameters()
    assert run("generate", path, "ab", "--tokens", 2, "--device", "cpu")[0] == 0


def merged(tensors):
    for name in [name for name in tensors if "gate_exps" in name]:
        (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = (np.concatenate([gate, up], 1), kind)
    return tensors


def one_by_one(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        data, kind = tensors.pop(name)
        tensors |= {name.replace("_exps", f".{e}"): (each, kind) for e, each in enumerate(data)}
    return tensors


@pytest.mark.parametrize("format", ["f32", "q4_k"])
@pytest.mark.parametrize(("family", "regroup"), [("qwen3moe", merged), ("llama", one_by_one)])
def test_other_groupings(tmp_path, family, regroup, format):
    floats = write(path := tmp_path / "model.gguf", family, [format], regroup=regroup)
    assert_same_logits(tb.load(path, activations=None), floats)


@pytest.mark.parametrize(
    ("family", "formats", "keys", "expected"),
    [
        ("llama", ["q8_0"], {"expert_used_count": 5}, "must be at most 4"),
        ("llama", ["q8_0"], {"expert_count": 3}, "must hold values of shape [3, "),
        ("llama", ["q8_0", "q8_0", "f16"], {}, "down_exps.weight' holds floats, but"),
        ("qwen3moe", ["q8_0"], {"expert_weights_scale": 2.5}, "is not supported"),
        ("granitemoe", ["q8_0"], {"rope.scaling.finetuned": False}, "must be True"),
        ("gpt-oss", ["q8_0"], {"rope.freq_base_swa": 500.0}, "must be 10000"),
    ],
)
def test_refusals(tmp_path, family, formats, keys, expected):
    write(path := tmp_path / "model.gguf", family, formats, keys)
    assert expected in refused(path)
