"""`load` reads GGUF files."""

import math
import struct

import numpy as np
import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import assert_same_logits, assert_same_weights
from support.cli_runner import refusal, run_json
from support.gguf_samples import MIXED, TYPES, Q, encoded, gguf, wide_model, write


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("qwen3", {"head_dim": 128, "rms_norm_eps": 1e-3}),
    ],
)
def test_mixed_types(path, device, family, changes):
    expanded = write(path, wide_model(family, **changes))
    model = tb.load(path, device=device, dtype=torch.float32, activations=None)
    assert type(model) is type(expanded) and model.generation_config.eos_token_id == [63]
    assert isinstance(model.model.embed_tokens, tb.nn.Embedding)
    assert isinstance(model.lm_head, tb.nn.Linear)
    assert_same_weights(model, expanded, step=0)
    assert_same_logits(model, expanded)
    assert_same_logits(model.to("cpu"), expanded)
    assert_same_logits(tb.load(path, device=device), expanded, share=0.1)


def test_float16_stays_so(path):
    write(path, wide_model(), ["f16"])
    assert tb.load(path).dtype == torch.float16


def test_split_files(path):
    expanded = write(path, wide_model(), split_max_tensors=8)
    first, second, third = sorted(path.parent.iterdir())
    assert_same_logits(tb.load(first, activations=None), expanded)
    assert "give the one named *-00001-of-00003.gguf" in refusal("inspect", second)
    third.unlink()
    assert third.name in refusal("inspect", first)


def test_the_rotary_scaling_of_llama_3(path):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    plain = wide_model(rope_parameters=rope).model.rotary_emb.inv_freq
    model = wide_model(rope_parameters=rope | scaling, max_position_embeddings=2**17)
    scaled = model.model.rotary_emb.inv_freq
    write(path, model, extra=[("rope_freqs.weight", plain / scaled)])
    loaded = tb.load(path)
    assert loaded.config.rope_parameters == pytest.approx(rope | scaling)
    torch.testing.assert_close(loaded.model.rotary_emb.inv_freq, scaled, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    "scaling",
    [{"rope_type": "linear"}, {"rope_type": "yarn", "original_max_position_embeddings": 1024}],
)
def test_linear_and_yarn_rotary_scaling(path, scaling):
    rope = {"rope_theta": 1e4, "factor": 4.0} | scaling
    expanded = write(path, wide_model("qwen2", rope_parameters=rope, max_position_embeddings=4096))
    model = tb.load(path, activations=None)
    assert torch.equal(model.model.rotary_emb.inv_freq, expanded.model.rotary_emb.inv_freq)
    assert_same_logits(model, expanded)


def test_nvfp4_takes_its_global_scale(path):
    blocks = np.random.default_rng(0).integers(0x7F, size=(256, 4 * 36), dtype=np.uint8)
    scale = [("blk.0.attn_q.scale", torch.tensor([0.25]))]
    write(path, wide_model("qwen2"), change=lambda *_: (blocks, TYPES.NVFP4), extra=scale)
    ours = tb.load(path).get_submodule(samples.FIRST).weight.unpack().dequantize()
    assert torch.equal(ours, 0.25 * torch.from_numpy(gguf.dequantize(blocks, TYPES.NVFP4)))


def test_commands(path):
    write(path, wide_model())
    samples.tiny_tokenizer().save_pretrained(path.parent)  # Another model's.
    report = run_json("inspect", path)
    assert {kind["format"] for kind in report["formats"]} == {*MIXED[:-1], "float32"}
    answer = run_json("generate", path, "abAB", "--tokens", 4, "--device", "cpu")
    assert answer["prompt_tokens"] == 3 and answer["text"]
    assert "leave out --format" in refusal("tune", path, "--format", "q4_k")
    assert "--checkpoint" in refusal("compare", path)


@pytest.mark.parametrize(
    "format", [name for name in tb.formats() if name[0] == "q" or "iq" in name]
)
def test_every_field_that_makes_a_scale_infinite_is_found(path, format):
    model = wide_model(num_hidden_layers=1)
    kind, found = TYPES[format.upper()], 0
    block = encoded(torch.randn(1, 256), format)[:, : gguf.GGML_QUANT_SIZES[kind][1]]
    for field in range(block.shape[1] // 2):
        spoiled = block.copy()
        spoiled.view(np.float16)[0, field] = math.inf
        with np.errstate(invalid="ignore"):
            if np.isfinite(gguf.dequantize(spoiled, kind)).all():
                continue

        def change(data, kind, spoiled=spoiled):
            data[-1, -spoiled.size :] = spoiled
            return data, kind

        write(path, model, ["f32", format, *["f32"] * 6], change=change)
        with pytest.raises(ValueError, match=f"'{Q}' must have finite scales, got inf"):
            tb.load(path)
        found += 1
    assert found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"change": lambda *_: (None, None)}, f"'{samples.FIRST}.weight' is missing"),
        ({"change": lambda data, kind: (data[:128], kind)}, f"'{Q}' must hold values of shape"),
        ({"change": lambda data, _: (data[:, :66].copy(), TYPES.IQ2_XXS)}, "type IQ2_XXS, which"),
        (
            {"extra": [("blk.0.ffn_up_exps.weight", torch.ones(2, 2, 2))]},
            "up_exps.weight' is unused",
        ),
        ({"extra": [("blk.0.attn_q.scale", torch.ones(1))]}, "'blk.0.attn_q.scale' is unused"),
        ({"extra": [("output.bias", torch.ones(64))]}, "'output.bias' is unused"),
        ({"extra": [("blk.0.attn_qkv.weight", torch.ones(4, 4))]}, "attn_qkv.weight' is unused"),
        ({"extra": [("rope_freqs.weight", torch.zeros(32))]}, "must be 32 finite, positive"),
    ],
)
def test_wrong_tensors(path, options, expected):
    write(path, wide_model(num_hidden_layers=1), **options)
    assert expected in refusal("generate", path, "ab")


@pytest.mark.parametrize(
    ("after", "skip", "raw", "expected"),
    [
        (b"", 0, b"PK", "is no GGUF file"),
        (b"GGUF", 0, struct.pack(">I", 3), "must be GGUF 2 or 3"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), f"claims {2**60} tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), f"claims {2**40} keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**50), f"claims {2**50} bytes"),
        (b"general.architecture", 12, b"mamba", "got 'mamba'"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**50), f"claims {2**50} strings"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**50), f"claims {2**50} numbers"),
        (b"llama.block_count", 4, struct.pack("<I", 2**30), f"claims {2**30} layers"),
        (Q.encode(), 0, struct.pack("<I", 2**30), "axes"),
        (Q.encode(), 12, struct.pack("<Q", 2**50), f"'{Q}' ends at byte"),
        (Q.encode(), 20, struct.pack("<I", 999), f"'{Q}' has the unknown GGUF type 999"),
        (Q.encode(), 24, struct.pack("<Q", 32), "overlaps"),
    ],
)
def test_wrong_headers(path, after, skip, raw, expected):
    write(path, wide_model(num_hidden_layers=1), ["q8_0"])
    content = path.read_bytes()
    at = content.index(after) + len(after) + skip
    path.write_bytes(content[:at] + raw + content[at + len(raw) :])
    assert expected in refusal("generate", path, "ab")


def test_truncated_files(path):
    write(path, wide_model(num_hidden_layers=1), ["q8_0"])
    content = path.read_bytes()
    for length in (*range(4, 2000, 37), len(content) - 40):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"model\.gguf' is truncated"):
            tb.load(path)
