"""vLLM traces a model once and drops the guards, so one graph must serve every batch."""

from functools import partial

import pytest
from vllm.compilation.caching import aot_compile_hash_factors

import tightbit as tb
from engines import EXACT, PROMPTS, answers, assert_same_answers, assert_serves, engine, model_of
from support import checkpoint_samples as samples
from support.architectures import tiny
from tiny_checkpoints import dense, saved, separate_experts, written


@pytest.mark.parametrize(
    "write",
    [
        lambda at: written(at, "nvfp4", keep=[samples.FIRST]),
        lambda at: separate_experts(at, "gptq-ordered"),
    ],
    ids=["dense", "experts"],
)
def test_one_traced_graph_serves_every_batch(tmp_path, monkeypatch, write):
    # With this, vLLM's CPU platform runs Dynamo's graph as it is, in place of Inductor's.
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")
    write(tmp_path)
    model = tb.load(tmp_path, **EXACT)
    with engine(tmp_path, tightbit=EXACT, enforce_eager=False) as llm:
        for prompts in (PROMPTS, [[7]], [[*range(n, 40)] for n in range(5)]):
            assert_same_answers(answers(llm, prompts), model)
        assert llm.llm_engine.vllm_config.compilation_config.mode.name == "DYNAMO_TRACE_ONCE"
        assert any(getattr(module, "compiled", False) for module in model_of(llm).modules())


def test_other_packed_layouts_get_another_key_in_the_compile_cache(tmp_path):
    def key(symmetric):
        """The settings are the same. Only the stored zero points differ."""
        layer = partial(samples.awq, symmetric=symmetric)
        with engine(written(tmp_path, "awq", dense("qwen3"), layer=layer)) as llm:
            return aot_compile_hash_factors(model_of(llm).model.vllm_config)

    assert key(False) == key(False) != key(True)


def test_a_language_model_within_another_has_that_key_too(tmp_path):
    saved(tmp_path, tiny("gemma3"), "int8")
    model = assert_serves(tmp_path, max_model_len=32, language_model_only=True)
    assert "tightbit_layouts" in model.language_model.model.vllm_config.additional_config
