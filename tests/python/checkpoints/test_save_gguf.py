"""The GGUF files that `save` and `tightbit quantize` write, in llama.cpp and loaded again."""

import copy
import warnings

import pytest
import torch

import tightbit as tb
from support import llama_programs, tiny_tokenizers
from support.checkpoint_samples import (
    assert_same_layers,
    assert_same_logits,
    layers_of,
    transformers,
)
from support.cli_runner import refusal, run, run_json
from support.gguf_samples import gguf, past_the_gelu_table, wide_model, write
from tightbit.checkpoints.conventions.gguf.writer import tensors

PROMPT = "The lighthouse has one job, which is to be seen. " * 2
ROWS = 320
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": torch.linspace(1, 2, 24).tolist(),
    "long_factor": torch.linspace(1, 9, 24).tolist(),
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
GRANITE = {
    "attention_bias": True,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.05,
    "logits_scaling": 6.0,
}
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA_3},
    "mistral": {"head_dim": 128},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 128},
    "gemma3_text": {
        "query_pre_attn_scalar": 64,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": GEMMA_ROPE,
        "final_logit_softcapping": 3.0,
    },
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 512, "norm_topk_prob": True},
    "granite": GRANITE | {"mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS,
    "gpt_oss": EXPERTS | {"sliding_window": 16, "rope_parameters": YARN},
}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizers.by_pattern(size=ROWS - 8)


def model_of(kind="llama", **changes):
    sizes = {"vocab_size": ROWS, "max_position_embeddings": 256, "pad_token_id": None}
    model = wide_model(kind, **copy.deepcopy(sizes | KINDS[kind] | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            parameter.normal_(0, 0.2)
    return past_the_gelu_table(model) if kind == "gemma3_text" else model


def stored(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def types_in(path):
    return {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors}


def assert_runs_in_llama_cpp(model, path):
    """It would round the inputs of quantized weights, so it runs its own expansion of them."""
    assert llama_programs.error_of(model, llama_programs.quantize(path, "F32"), PROMPT) < 1e-4


def refused(model, path, **options):
    with pytest.raises(ValueError, match=r"^tightbit\.save: ") as caught:
        tb.save(model, path, **options)
    return str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_floats_give_the_models_logits(path, tokenizer, kind):
    tb.save(model := model_of(kind), path, tokenizer=tokenizer)
    assert llama_programs.error_of(model, path, PROMPT) < 1e-4
    assert_same_logits(tb.load(path), model)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *zip(KINDS, ["q4_k", "q2_k", "q3_k", "iq4_xs", "q4_0", "q5_k"], strict=False),
        *[
            ("mixtral", "iq4_nl"),
            ("qwen3_moe", "q6_k"),
            ("granitemoe", "q5_1"),
            ("granite", "q4_1"),
        ],
        *[("gpt_oss", "mxfp4"), ("mistral", "nvfp4"), ("qwen3", "nvfp4")],
        *[("mixtral", "nvfp4"), ("qwen3_moe", "nvfp4")],
    ],
)
def test_the_command_and_save_write_one_file(tmp_path, path, tokenizer, kind, format):
    folder = stored(tmp_path / "floats", model_of(kind, tie_word_embeddings=False), tokenizer)
    whole = format != "nvfp4"
    flags = ["--include-head", "--include-embeddings"] * whole
    report = run_json("quantize", folder, "--format", format, "--output", path, *flags)
    assert (report["container"], report["bytes"]) == ("gguf", path.stat().st_size)
    options = {"include_head": whole, "include_embeddings": whole, "activations": None}
    model = tb.quantize_model(tb.load(folder), format, **options)
    tb.save(model, tmp_path / "saved.gguf")
    assert (tmp_path / "saved.gguf").read_bytes() == path.read_bytes()
    assert_runs_in_llama_cpp(model, path)
    assert_same_logits(tb.load(path, activations=None), model)


def test_a_budget_of_bits_goes_into_the_file(tmp_path, path, tokenizer):
    folder = stored(tmp_path / "floats", model_of(tie_word_embeddings=False), tokenizer)
    flags = ["--bits", "5", "--calibration-tokens", "256", "--device", "cpu"]
    report = run_json("quantize", folder, "--output", path, *flags)
    assert set(types_in(path).values()) - {"f32"} == report["layers"].keys()
    assert len(report["layers"]) > 1
    assert_runs_in_llama_cpp(tb.load(path, activations=None), path)


@pytest.mark.filterwarnings("error::tightbit._models.calibration.run.CalibrationWarning")
@pytest.mark.parametrize("kind", ["llama", "phi3", "qwen3_moe"])
def test_the_importance_matrix_of_llama_cpp_reaches_every_layer(path, tokenizer, kind):
    model = model_of(kind)
    for name, norm in model.named_parameters():
        if name.endswith("layernorm.weight"):
            norm.mul_(torch.randn_like(norm).exp())
    tb.save(model, path, tokenizer=tokenizer)
    matrix = llama_programs.importance_matrix(path, PROMPT * 8)
    tokens = torch.tensor([tokenizer(PROMPT).input_ids])
    layer = next(name for name, _ in model.named_modules() if name.endswith(("q_proj", "qkv_proj")))
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(tokens))
    errors = []
    for calibration in (matrix, None):
        options = {"calibration": calibration, "activations": None}
        copied = tb.quantize_model(copy.deepcopy(model), "iq4_nl", **options)
        errors.append((copied.get_submodule(layer)(x) - model.get_submodule(layer)(x)).norm())
    assert errors[0] < 0.8 * errors[1]


def test_a_mixture_of_formats_keeps_its_bytes(path, tokenizer):
    model = model_of("qwen3").bfloat16()
    formats = ["q4_k", "q6_k", "q8_0", "iq4_nl", "q4_1", "q5_0", "q2_k", "q3_k", "q5_k", "iq4_xs"]
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for name, format in zip(names, formats, strict=False):
        model.set_submodule(name, tb.nn.Linear.from_float(model.get_submodule(name), format))
    tb.save(model, path, tokenizer=tokenizer)
    file = gguf.GGUFReader(path)
    theirs = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    data = {t.name: t.data.tobytes() for t in file.tensors}
    for name, layer in layers_of(model).items():
        assert (
            data[f"{theirs.get_name(name)}.weight"] == layer.weight.unpack().data.numpy().tobytes()
        )
    assert set(types_in(path).values()) == {*formats, "bf16", "f32"}
    assert "output.weight" not in data
    assert_same_layers(loaded := tb.load(path, activations=None), model)
    assert loaded.dtype == torch.bfloat16
    assert_runs_in_llama_cpp(loaded.float(), path)
    llama_programs.last_logits(path, PROMPT)


def test_a_file_of_llama_cpp_is_written_again_as_it_was(tmp_path, path):
    keys = {"general.name": "Tiny", "general.license": "mit", "general.sampling.top_k": 7}
    write(path, wide_model(), ["f32"], keys=keys)
    path = llama_programs.quantize(path, "Q4_K_M")
    tb.save(tb.load(path), tmp_path / "again.gguf")
    old, new = (gguf.GGUFReader(each) for each in (path, tmp_path / "again.gguf"))
    assert {t.name: t.data.tobytes() for t in new.tensors} == {
        t.name: t.data.tobytes() for t in old.tensors
    }
    for key, field in old.fields.items():
        assert key == "GGUF.kv_count" or new.fields[key].contents() == field.contents(), key


def test_experts_whose_gate_and_up_differ(tmp_path, path, tokenizer):
    model = tb.quantize_model(model_of("mixtral"), "q8_0", activations=None)
    block = model.model.layers[0].mlp
    gate, up = block.experts.gate_up_proj.weight.unpack().dequantize().chunk(2, 1)
    pair = [tb.quantize(gate, "q4_k"), tb.quantize(up, "q5_0")]
    pair = [tb.nn.GroupedLinear(weight, activations=None) for weight in pair]
    block.experts = tb.nn.Experts(tuple(pair), block.experts.down_proj)
    tb.save(model, path, tokenizer=tokenizer)
    assert types_in(path)["blk.0.ffn_up_exps.weight"] == "q5_0"
    assert_runs_in_llama_cpp(model, path)


@pytest.mark.parametrize(
    ("flags", "table", "head"),
    [
        ([], "f32", None),
        (["--include-head"], "f32", "q8_0"),
        (["--include-embeddings"], "q8_0", None),
    ],
)
def test_a_tied_head(tmp_path, path, tokenizer, flags, table, head):
    folder = stored(tmp_path / "floats", model_of(), tokenizer)
    status, out, _ = run("quantize", folder, "--format", "q8_0", "-o", path, *flags)
    assert status == 0 and "llama.cpp" in out
    assert (types_in(path)["token_embd.weight"], types_in(path).get("output.weight")) == (
        table,
        head,
    )
    options = {flag[2:].replace("-", "_"): True for flag in flags}
    tb.save(tb.quantize_model(tb.load(folder), "q8_0", **options), tmp_path / "saved.gguf")
    assert (tmp_path / "saved.gguf").read_bytes() == path.read_bytes()


def test_gemma_3_leaves_its_vision_tower_out(tmp_path, path, tokenizer):
    text = model_of("gemma3_text", final_logit_softcapping=None)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    folder = stored(tmp_path / "floats", model, tokenizer)
    with pytest.warns(UserWarning, match="without the vision tower"):
        report = run_json("quantize", folder, "--format", "q8_0", "-o", path)
        tb.save(tb.quantize_model(tb.load(folder), "q8_0"), tmp_path / "saved.gguf")
    assert "vision" not in str(report["floats"] + list(report["errors"]))
    assert (tmp_path / "saved.gguf").read_bytes() == path.read_bytes()
    assert_runs_in_llama_cpp(tb.quantize_model(text, "q8_0", activations=None), path)


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("qwen3", {"rope_type": "linear", "factor": 3.0}),
        ("qwen3", {"rope_type": "dynamic", "factor": 3.0}),
        ("qwen3", YARN | {"attention_factor": 1.5}),
        ("llama", YARN | {"beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0}),
        ("phi3", {"rope_type": "default", "partial_rotary_factor": 0.5}),
    ],
)
def test_positions(path, tokenizer, kind, rope):
    tb.save(model := model_of(kind, rope_parameters=rope), path, tokenizer=tokenizer)
    assert llama_programs.error_of(model, path, PROMPT) < 1e-4


def test_a_static_scale_of_nvfp4_inputs_is_kept(path, tokenizer):
    model, name = model_of("qwen3"), "model.layers.0.mlp.up_proj"
    weight = tb.quantize(model.get_submodule(name).weight, "nvfp4")
    layer = tb.nn.Linear(weight, activations="nvfp4", activation_scale=2**-7)
    model.set_submodule(name, layer)
    tb.save(model, path, tokenizer=tokenizer)
    assert tb.load(path, activations="nvfp4").get_submodule(name).activation_scale == 2**-7


def test_the_settings_for_generation_are_kept(path, tokenizer):
    model, settings = model_of(), {"temperature": 0.5, "top_k": 9, "repetition_penalty": 1.25}
    model.generation_config.update(do_sample=True, eos_token_id=[2, 40, 50], **settings)
    tb.save(model, path, tokenizer=tokenizer)
    loaded = tb.load(path).generation_config
    assert {name: getattr(loaded, name) for name in settings} == settings and loaded.do_sample
    assert {2, 40, 50} <= llama_programs.stops(path) == set(loaded.eos_token_id)


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("mistral", {"sliding_window": 16}, "past 16 tokens"),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}, "ends of YaRN's ramp"),
        ("llama", {"eos_token_id": [40, 41, 42]}, r"will not stop at the tokens \[42\]"),
    ],
)
def test_what_llama_cpp_does_otherwise_gives_a_warning(path, tokenizer, kind, changes, expected):
    with pytest.warns(UserWarning, match=expected):
        tb.save(model_of(kind, **changes), path, tokenizer=tokenizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tightbit")
        tb.save(model_of(kind), path, tokenizer=tokenizer, force=True)


@pytest.mark.parametrize(
    ("kind", "changes", "format", "expected"),
    [
        ("llama", {}, "int4", "_proj.weight', which is in int4"),
        ("qwen3", {"intermediate_size": 96}, "nvfp4", "a multiple of 64"),
        ("qwen2", {}, "nvfp4", "cannot be in NVFP4"),
        ("llama", {}, "nvfp4", "down_proj.weight' cannot be in NVFP4"),
        ("llama", {"hidden_act": "relu"}, None, "hidden_act='silu', got 'relu'"),
        ("llama", {"vocab_size": 64}, None, "but the model only 64"),
        ("qwen2", {"head_dim": 32}, None, "head_dim=64"),
        ("qwen2", {"rope_parameters": LLAMA_3}, None, "cannot rotate"),
        ("qwen3", {"attention_bias": True}, None, "attention_bias=False"),
        ("qwen3_moe", {"norm_topk_prob": False}, None, "norm_topk_prob=True"),
        ("gemma3_text", {"query_pre_attn_scalar": 256}, None, "query_pre_attn_scalar=64"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, None, "layer_types"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(path, tokenizer, kind, changes, format, expected):
    model = model_of(kind, **changes)
    model = model if format is None else tb.quantize_model(model, format)
    assert expected in refused(model, path, tokenizer=tokenizer)
    assert not list(path.parent.iterdir())


def test_other_models_are_refused(tmp_path, path, tokenizer):
    assert "got 'gemma2'" in refused(wide_model("gemma2"), path, tokenizer=tokenizer)
    assert "causal language model" in refused(model_of().model, path, tokenizer=tokenizer)
    assert "needs a tokenizer" in refused(model_of(), path)
    model_of().save_pretrained(folder := tmp_path / "floats")
    assert "has none" in refusal("quantize", folder, "--format", "q8_0", "-o", path)
    flags = ["--format", "mxfp4", "--activations", "mxfp4"]
    assert "cannot hold --activations" in refusal("quantize", folder, *flags, "-o", path)
    assert not path.exists()


def test_nothing_that_exists_is_lost(tmp_path, path, tokenizer, monkeypatch):
    tb.save(model_of(), path, tokenizer=tokenizer)
    before, other = path.read_bytes(), tb.quantize_model(model_of(), "q8_0")
    assert "force=True replaces it" in refused(other, path, tokenizer=tokenizer)
    assert "original floats" in refused(tb.quantize_model(tb.load(path), "q8_0"), path, force=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensors, "check_scales", interrupt)
        tb.save(other, path, tokenizer=tokenizer, force=True)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    tb.save(other, path, tokenizer=tokenizer, force=True)
    assert_same_layers(tb.load(path), other)
    (folder := tmp_path / "folder.gguf").mkdir()
    assert "is a folder" in refused(other, folder, tokenizer=tokenizer, force=True)
