"""Two ranks of vLLM's on loopback give the logits of one process, and each holds half the codes."""

import json
from functools import partial

import pytest
import torch

import ranks
import tightbit as tb
from engines import EXACT, assert_same_answers
from support import checkpoint_samples as samples
from support.ranks import run_ranks
from tiny_checkpoints import dense, gpt_oss, mixture, saved, separate_experts, written

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}


def floats(folder, model):
    model.save_pretrained(folder)


CASES = {
    "nvfp4": (TENSOR, lambda at: written(at, "nvfp4")),
    "awq with biases": (TENSOR, lambda at: written(at, "awq", dense(attention_bias=True))),
    "one key-value head": (TENSOR, lambda at: written(at, "fp8", dense(num_key_value_heads=1))),
    "blocks that are cut": (TENSOR, lambda at: written(at, "fp8-block", dense("qwen3"))),
    "column order": (TENSOR, lambda at: written(at, "gptq-ordered", dense("qwen3"))),
    "head": (
        TENSOR,
        lambda at: saved(at, dense(tie_word_embeddings=False), "int8", include_head=True),
    ),
    "floats": (TENSOR | {"tightbit": {"format": "nvfp4"}}, lambda at: floats(at, dense())),
    "experts cut": (TENSOR, partial(separate_experts, convention="nvfp4")),
    "experts cut in blocks": (TENSOR, partial(separate_experts, convention="deepseek")),
    "experts cut in order": (TENSOR, partial(separate_experts, convention="gptq-ordered")),
    "gpt-oss cut unevenly": (TENSOR, partial(gpt_oss, intermediate_size=160)),
    "experts shared out": (EXPERT, partial(separate_experts, convention="awq", kind="mixtral")),
    "gpt-oss shared out": (EXPERT, gpt_oss),
    "float experts shared out": (
        EXPERT | {"tightbit": {"format": "int4"}},
        lambda at: floats(at, mixture("qwen3_moe")),
    ),
}
UNCUTTABLE = (TENSOR, lambda at: written(at, "mxfp4", dense(intermediate_size=96)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, (options, write) in (CASES | {"uncuttable": UNCUTTABLE}).items():
        torch.manual_seed(0)
        write(root / name)
        (root / name / ranks.PARALLELISM).write_text(json.dumps(options))
    run_ranks(ranks, root)
    return root, [torch.load(root / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(results, name):
    root, found = results
    model = tb.load(root / name, **EXACT)
    if options := CASES[name][0].get("tightbit"):
        tb.quantize_model(model, **options, **EXACT)
    assert not isinstance(found[0][name], str), found[0][name]
    assert_same_answers(found[0][name][0], model)
    whole = sum(w.nbytes for w in samples.quantized_weights(model).values())
    for rank in found:
        assert 0.35 * whole < sum(rank[name][1]) < 0.7 * whole


def test_a_cut_through_a_fixed_block_names_the_layer(results):
    for rank in results[1]:
        assert "down_proj.weight_packed': mxfp4 can only be cut every 32" in rank["uncuttable"]
