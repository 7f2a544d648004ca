"""Each key of a GGUF header is applied as in llama.cpp, is harmless, or is refused by name."""

import math
import warnings

import pytest
import torch

import tightbit as tb
from support import llama_programs
from support.checkpoint_samples import assert_same_logits, logits_of
from support.cli_runner import refusal, run_json
from support.gguf_samples import NORMAL, letters, wide_model, write
from tightbit.checkpoints._location import Location
from tightbit.checkpoints.conventions.gguf.sampling import gguf_sampling
from tightbit.checkpoints.conventions.gguf.vocabulary import _FILL_TEXTS, _STOP_TEXTS

PROMPT = "TheLighthouseHasOneJobWhichIsToBeSeen" * 4
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
SHORT_YARN = YARN | {"rope.scaling.original_context_length": 64}
GAIN = {"rope.scaling.attn_factor": 1.25}
FACTORS = [("rope_freqs.weight", torch.linspace(1, 9, 32))]


def write_floats(path, family="llama", keys=(), changes=(), **options):
    """`keys` are under the architecture's prefix."""
    model = wide_model(family, max_position_embeddings=256, **dict(changes))
    keys = {f"{family}.{name}": value for name, value in dict(keys).items()}
    return write(path, model, ["f32"], keys=keys, **options)


def error_against_llama_cpp(model, path):
    tokens, theirs = llama_programs.last_logits(path, PROMPT)
    assert len(tokens) == len(PROMPT)
    return (logits_of(model, tokens[None])[0, -1] - theirs).abs().max() / theirs.abs().max()


@pytest.mark.parametrize(
    ("family", "keys", "extra"),
    [
        ("llama", {"rope.freq_base": 500.0}, []),
        ("llama", {"rope.scaling.factor": 4.0}, []),
        ("llama", {"rope.scale_linear": 2.0}, []),
        ("llama", GAIN, []),
        ("llama", {}, FACTORS),
        ("llama", GAIN | {"rope.scaling.factor": 2.0}, FACTORS),
        ("qwen2", GAIN | {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, []),
        ("qwen2", GAIN | {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, []),
        ("qwen2", SHORT_YARN, []),
        ("qwen3", YARN, []),
        ("qwen3", SHORT_YARN | GAIN, []),
    ],
)
def test_positions(path, family, keys, extra):
    plain = write_floats(path, family, keys, extra=extra)
    assert error_against_llama_cpp(tb.load(path), path) < 1e-4
    assert error_against_llama_cpp(plain, path) > 1e-2


@pytest.mark.parametrize("keys", [{}, SHORT_YARN, {"rope.scaling.factor": 2.0}])
def test_attn_factor_multiplies_q_and_k(path, keys):
    write_floats(path, keys=keys)
    expected = tb.load(path).requires_grad_(False)
    for layer in expected.model.layers:
        layer.self_attn.q_proj.weight *= 1.25**2
    torch.manual_seed(0)
    write_floats(path, keys=keys | GAIN)
    assert_same_logits(tb.load(path), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_harmless_keys(path, family):
    keys = {
        "vocab_size": 64,
        "pooling_type": 0,
        "tensor_data_layout": "Meta AI original pth",
        "expert_count": 0,
        "expert_used_count": 0,
        "expert_group_count": 0,
        "expert_group_used_count": 2,
        "embedding_length_out": 256,
        "feed_forward_length": [256, 256],
        "attention.head_count": [4, 4],
        "attention.head_count_kv": [2, 2],
        "attention.value_length": 64,
        "attention.causal": True,
        "attention.layer_norm_epsilon": 0.5,
        "attention.sliding_window": 4,
        "attention.sliding_window_pattern": 2,
        "attention.key_length_swa": 16,
        "attention.value_length_swa": 16,
        "rope.dimension_count": 64,
        "rope.dimension_count_swa": 16,
        "rope.freq_base_swa": 50.0,
        "rope.scaling.factor": 0.0,
        "rope.scaling.alpha": 8.0,
        "rope.scaling.finetuned": True,
    }
    plain = write_floats(path, family, keys)
    assert_same_logits(tb.load(path), plain)
    assert error_against_llama_cpp(plain, path) < 1e-4


def test_the_yarn_keys_that_llama_cpp_passes_over_are_named(path):
    values = {"attn_factor": 1.5, "beta_fast": 4.0, "beta_slow": 2.0, "ext_factor": 0.5}
    values |= {"log_multiplier": 0.3, "truncate": False}
    keys = {f"rope.scaling.yarn_{name}": value for name, value in values.items()}
    write_floats(path, "qwen3", SHORT_YARN | keys)
    with pytest.warns(UserWarning, match="has no effect, as in llama.cpp") as caught:
        model = tb.load(path)
    assert all(any(key in str(warning.message) for warning in caught) for key in keys)
    assert error_against_llama_cpp(model, path) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "without"),
    [
        ("llama", {"attention_bias": True}, ["0.attn_output", "1.attn_output"]),
        ("llama", {"attention_bias": True, "mlp_bias": True}, ["0.attn_q", "0.ffn_up"]),
        ("qwen2", {}, ["0.attn_v", "1.attn_k"]),
        ("qwen3", {"attention_bias": True}, ["0.attn_output", "1.attn_output"]),
    ],
)
def test_each_bias_is_optional(path, family, changes, without):
    write_floats(path, family, changes=changes, without=[f"blk.{name}.bias" for name in without])
    assert error_against_llama_cpp(tb.load(path), path) < 1e-4


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("llama.attention.scale", 0.5, "is not supported"),
        ("llama.logit_scale", 2.0, "is not supported"),
        ("llama.classifier.output_labels", ["yes", "no"], "is not supported"),
        ("llama.from_a_later_release", 1, "is not supported"),
        ("llama.expert_used_count", 2, "must be 0"),
        ("llama.attention.causal", False, "must be True"),
        ("llama.attention.value_length", 32, "must be 64"),
        ("llama.rope.dimension_count", 32, "must be 64"),
        ("llama.embedding_length_out", 128, "must be 256"),
        ("llama.feed_forward_length", [256, 512], "must be the same in all layers"),
        ("llama.attention.head_count", [0, 0], "must be a whole number from 1"),
        ("llama.rope.scaling.type", "longrope", "must be one of none, linear, yarn"),
        ("llama.rope.scaling.factor", -1.0, "must be finite and positive"),
        ("llama.rope.scaling.attn_factor", math.nan, "must be finite and positive"),
        ("llama.rope.freq_base", 0.0, "must be finite and positive"),
        ("general.type", "adapter", "must be model"),
        ("split.tensors.count", 12, "must be 11"),
    ],
)
def test_refused_keys(path, key, value, expected):
    write(path, wide_model(num_hidden_layers=1), ["f32"], keys={key: value})
    assert f"'{key}' in 'model.gguf' {expected}" in refusal("inspect", path)


@pytest.mark.parametrize(("family", "keys"), [("qwen2", {}), ("llama", YARN)])
def test_refused_rotary_factors(path, family, keys):
    write_floats(path, family, keys, extra=FACTORS)
    assert "'rope_freqs.weight' is" in refusal("inspect", path)


def stops_of(path, keys):
    write(path, wide_model(num_hidden_layers=1), ["f32"], keys=keys)
    return tb.load(path).generation_config.eos_token_id


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (letters("<|endoftext|>", "<|im_end|>"), {62, 63}),
        (letters("<|im_end|>", "<|im_start|>", "<end>", kind=NORMAL), {61, 63}),
        (letters("<end>", eot_token_id=1, eom_token_id=2, padding_token_id=3), {1, 2, 63}),
        (letters("<end>", fim_pad_token_id=1, fim_rep_token_id=2, fim_mid_token_id=3), {1, 2, 63}),
        (letters("<|file_sep|>", "<reponame>", "<end>", fim_sep_token_id=1), {1, 62, 63}),
        (letters("<|end|>", "<|return|>", "<|call|>"), {62, 63}),
        (letters("</s>", "<|tool_response>", "<end>"), {62, 63}),
        (letters("<end>", eos_token_id=None), {11}),
        (letters("<end>", eot_token_id=2**32 - 1), {63}),
    ],
)
def test_stop_tokens(path, keys, expected):
    assert set(stops_of(path, keys)) == expected
    assert llama_programs.stops(path) == expected


@pytest.mark.parametrize("part", range(3))
def test_stop_tokens_by_their_text(path, part):
    others = ["<|eot|>", "<|eos|>", "<|start|>", "<|im_start|>", "<|user|>", "<unk>", "<pad>"]
    fills = [texts.split()[part % len(texts.split())] for texts in _FILL_TEXTS.values()]
    texts = [*_STOP_TEXTS.split()[part::3], *fills, *others]
    assert set(stops_of(path, letters(*texts, "<end>"))) == llama_programs.stops(path)


@pytest.mark.parametrize(
    "texts", [("<|endoftext|>", "<|im_end|>"), ("<|im_end|>", "<|endoftext|>")]
)
def test_generate_stops_at_a_token_that_the_header_does_not_name(path, texts):
    model = wide_model("qwen2", num_hidden_layers=1, tie_word_embeddings=False)
    # All tokens look alike, so the head's one row decides.
    model.model.embed_tokens.weight.fill_(100)
    model.lm_head.weight.zero_()[62] = 1
    write(path, model, ["f32"], keys=letters(*texts, pre="qwen2"))
    answer = run_json("generate", path, "ab", "--tokens", 8)
    assert (answer["tokens"], answer["text"]) == (1, "")


def sampling(**values):
    return {f"general.sampling.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("keys", "expected", "named"),
    [
        ({}, {}, []),
        (
            sampling(temp=0.5, top_k=20, top_p=0.75, min_p=0.25, mirostat=0, mirostat_tau=5.0),
            {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25},
            [],
        ),
        (sampling(temp=0.0, top_k=20, penalty_repeat=1.5), {"repetition_penalty": 1.5}, []),
        (sampling(penalty_repeat=1.5, penalty_last_n=0), {}, []),
        (sampling(penalty_repeat=1.5, penalty_last_n=8), {"repetition_penalty": 1.5}, ["last_n"]),
        (sampling(mirostat=2, xtc_probability=0.5), {}, ["mirostat", "xtc_probability"]),
        ({"tokenizer.ggml.suppress_tokens": [3, 5]}, {"suppress_tokens": [3, 5]}, []),
    ],
)
def test_sampling(path, keys, expected, named):
    write(path, wide_model(num_hidden_layers=1), ["f32"], keys=keys)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert gguf_sampling(Location(path), path.name) == expected
    assert all(name in str(each.message) for name, each in zip(named, caught, strict=True))


def test_generate_samples_as_the_file_says(path):
    def answer(*options):
        return run_json("generate", path, "ab", "--tokens", 12, "--seed", 1, *options)["text"]

    model = write(path, wide_model(num_hidden_layers=1), ["f32"])
    likeliest = answer()
    assert answer("--temperature", 50) != likeliest
    write(path, model, ["f32"], keys=sampling(top_k=1, temp=2.0))
    assert answer("--temperature", 50) == answer() == likeliest
