"""Files of Gemma 3 and Phi-3, against the gguf package's values and llama.cpp's logits."""

import pytest
import torch

import tightbit as tb
from support import llama_programs
from support.checkpoint_samples import assert_same_logits, layers_of, refused
from support.cli_runner import run
from support.gguf_samples import past_the_gelu_table, wide_model, write

PROMPT = "TheLighthouseHasOneJobWhichIsToBeSeen" * 2
WINDOW = {"attention.sliding_window": 16}
SHORT, LONG = torch.linspace(1, 2, 24), torch.linspace(1, 9, 24)
LONGROPE = [("rope_factors_short.weight", SHORT), ("rope_factors_long.weight", LONG)]
PARTIAL = {"rope.dimension_count": 48}


def write_family(path, family, keys=(), formats=("f32",), extra=(), **changes):
    kind = {"gemma3": "gemma3_text"}.get(family, family)
    model = wide_model(kind, max_position_embeddings=256, pad_token_id=None, **changes)
    model = past_the_gelu_table(model) if family == "gemma3" else model
    keys = {f"{family}.{name}": value for name, value in dict(keys).items()}
    return write(path, model, formats, keys=keys, extra=extra)


def error_against_llama_cpp(path, oracle=None):
    return llama_programs.error_of(tb.load(path, activations=None), oracle or path, PROMPT)


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({}, {}),
        (WINDOW | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}, {}),
        (WINDOW | {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 300.0}, {}),
        (WINDOW | {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}, {}),
        ({"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5}, {}),
        ({"attention.scale": 1.0}, {"num_hidden_layers": 2}),
        (WINDOW, {"num_hidden_layers": 62, "hidden_size": 32, "intermediate_size": 32}),
    ],
)
def test_gemma_3(path, keys, changes):
    write_family(path, "gemma3", keys, **{"num_hidden_layers": 6} | changes)
    assert error_against_llama_cpp(path) < 1e-4


def test_gemma_3_within_the_table_of_gelu(path):
    write(path, wide_model("gemma3_text", max_position_embeddings=256), ["f32"])
    assert error_against_llama_cpp(path) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize(
    ("keys", "extra"),
    [
        (WINDOW, []),
        (PARTIAL | {"rope.scaling.factor": 2.0}, []),
        (PARTIAL | {"rope.scaling.attn_factor": 1.2}, LONGROPE),
        (PARTIAL | {"rope.scaling.original_context_length": 64}, LONGROPE),
    ],
)
def test_phi_3(path, keys, extra):
    write_family(path, "phi3", keys, extra=extra)
    assert error_against_llama_cpp(path) < 1e-4


@pytest.mark.parametrize("family", ["gemma3", "phi3"])
def test_files_that_llama_cpp_has_quantized(path, family):
    """It runs their expansion, since it would round the inputs of quantized weights."""
    write_family(path, family, WINDOW | {"attention.sliding_window_pattern": 2})
    path = llama_programs.quantize(path, "Q4_K_M")
    assert error_against_llama_cpp(path, llama_programs.quantize(path, "F32")) < 1e-4
    assert run("generate", path, "ab", "--tokens", 2, "--device", "cpu")[0] == 0


@pytest.mark.parametrize("family", ["gemma3", "phi3"])
def test_every_matrix_stays_quantized(path, family):
    changes = {"query_pre_attn_scalar": 64, "sliding_window": 16} if family == "gemma3" else {}
    floats = write_family(path, family, WINDOW, ["q4_k", "q6_k", "q8_0"], **changes)
    model = tb.load(path, activations=None)
    assert len(layers_of(model)) == 1 + sum(p.dim() == 2 for p in floats.parameters())
    assert_same_logits(model, floats)


@pytest.mark.parametrize(
    ("family", "keys", "extra", "expected"),
    [
        ("gemma3", {"rope.scaling.attn_factor": 2.0}, [], "must be 1.0"),
        ("gemma3", {"rope.freq_base_swa": -1.0}, [], "finite and positive"),
        ("gemma3", {}, LONGROPE, "short.weight' is unused"),
        ("phi3", {"rope.dimension_count": 66}, [], "at most 64"),
        ("phi3", {"rope.scaling.type": "yarn"}, [], "must be one of none, linear, longrope"),
        ("phi3", {}, LONGROPE, "must be 32 finite, positive float32"),
    ],
)
def test_refusals(path, family, keys, extra, expected):
    write_family(path, family, keys, extra=extra)
    assert expected in refused(path)
