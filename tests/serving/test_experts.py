"""Mixtures of experts, on one rank."""

import pytest

import tightbit as tb
from engines import EXACT, answers, assert_same_answers, assert_serves, engine, model_of
from tiny_checkpoints import gpt_oss, mixture, saved, separate_experts


def formats(model):
    methods = {getattr(module, "quant_method", None) for module in model.modules()}
    return [m.experts.down_proj.weight.format for m in methods if hasattr(m, "experts")]


@pytest.mark.parametrize(
    ("convention", "kind", "format"),
    [
        ("nvfp4", "qwen3_moe", "nvfp4"),
        ("deepseek", "mixtral", "fp8_e4m3"),
        ("awq", "olmoe", "int4"),
        ("gptq-ordered", "qwen2_moe", "int4"),
    ],
)
def test_experts_that_are_stored_one_by_one(tmp_path, convention, kind, format):
    assert formats(assert_serves(separate_experts(tmp_path, convention, kind))) == [format] * 2


def test_the_mxfp4_of_gpt_oss(tmp_path):
    assert formats(assert_serves(gpt_oss(tmp_path))) == ["mxfp4"] * 2


@pytest.mark.parametrize("kind", ["granitemoe", "llama4_text"])
def test_what_save_writes(tmp_path, kind):
    assert formats(assert_serves(saved(tmp_path, mixture(kind), "int8"))) == ["int8"] * 2


def test_floats_are_quantized_as_they_load(tmp_path):
    model = mixture("mixtral")
    model.save_pretrained(tmp_path)
    with engine(tmp_path, tightbit={"format": "mxfp4"} | EXACT) as llm:
        assert formats(model_of(llm)) == ["mxfp4"] * 2
        assert_same_answers(answers(llm), tb.quantize_model(model, "mxfp4", **EXACT))
