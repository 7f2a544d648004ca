"""Starts vLLM in this process, and compares its logits with those of a model of transformers."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

import tightbit as tb
from support.checkpoint_samples import TOKENS, logits_of
from support.comparisons import assert_everywhere

OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 2**24,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
EXACT = {"activations": None}
"""Rounded activations would turn a difference in a sum's last bit into one of a whole code."""
PROMPTS = [TOKENS[0].tolist(), TOKENS[0, 2:7].flip(0).tolist()]
COMPARED = 64
"""The largest logits of each position. The tiny models have no more."""


@contextlib.contextmanager
def engine(folder, quantization="tightbit", tightbit=None, **options):
    """`tightbit` holds the plugin's options."""
    defaults = OPTIONS | {"logprobs_mode": "raw_logits", "max_logprobs": COMPARED}
    extra = {"additional_config": {"tightbit": tightbit}} if tightbit is not None else {}
    # vLLM sets variables such as LD_PRELOAD, and spends most of its start on collecting garbage.
    with mock.patch.dict(os.environ), mock.patch("gc.collect"), contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = vllm.LLM(
            str(folder),
            quantization=quantization,
            skip_tokenizer_init=True,
            **defaults | extra | options,
        )
        stack.pop_all()
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def refusal(folder, **options):
    """The one line with which vLLM fails to start."""
    with pytest.raises(ValueError, match=r"^tightbit\.") as caught, engine(folder, **options):
        pass
    return str(caught.value)


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.get_model()


def answers(llm, prompts=PROMPTS):
    """For each prompt: its tokens with three more, and the ids and values of their next logits."""
    parameters = vllm.SamplingParams(
        temperature=0, max_tokens=4, ignore_eos=True, logprobs=COMPARED, prompt_logprobs=COMPARED
    )
    found = []
    for output in llm.generate(
        [{"prompt_token_ids": p} for p in prompts], parameters, use_tqdm=False
    ):
        (own,) = output.outputs
        rows = [[*row.items()][:COMPARED] for row in [*output.prompt_logprobs[1:], *own.logprobs]]
        ids = torch.tensor([[token for token, _ in row] for row in rows])
        values = torch.tensor([[each.logprob for _, each in row] for row in rows])
        found.append((torch.tensor([[*output.prompt_token_ids, *own.token_ids[:-1]]]), ids, values))
    return found


def assert_serves(folder, **options):
    """Without rounded activations, vLLM gives the logits that `load` does. Returns its model."""
    with engine(folder, tightbit=EXACT, **options) as llm:
        assert_same_answers(answers(llm), tb.load(folder, dtype=torch.float32, **EXACT))
        return model_of(llm)


def assert_same_answers(found, model, share=1e-4):
    """`share` is of the largest logit, as in `assert_same_logits`."""
    assert found
    for tokens, ids, ours in found:
        theirs = logits_of(model, tokens)[0].gather(1, ids)
        print(f"off by {(ours - theirs).abs().max() / theirs.abs().max():.1e} of the largest logit")
        assert_everywhere(
            (ours - theirs).abs() <= share * theirs.abs().max(), ours, theirs, "logits"
        )
