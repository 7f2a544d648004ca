"""Two gloo ranks on loopback give the results of one process."""

import pytest
import torch

from support import checkpoint_samples as samples
from support import parallel_ranks
from support.ranks import run_ranks

CONVENTIONS = ("nvfp4", "fp8", "w8a8", "deepseek", "mxfp4", "awq", "gptq-ordered")
CASES = (*CONVENTIONS, "biases", "qwen3", "odd-vocabulary", "table", "floats")


def model_of(family="llama", **changes):
    return samples.tiny_model(
        family, **{"hidden_size": 256, "intermediate_size": 256, "head_dim": 64} | changes
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One start of the ranks serves all the tests."""
    folder = tmp_path_factory.mktemp("parallel")
    torch.manual_seed(0)
    for convention in CONVENTIONS:
        samples.write(folder / convention, convention, model_of())
    biased = model_of(attention_bias=True, mlp_bias=True, tie_word_embeddings=False)
    samples.write(folder / "biases", "nvfp4", biased, keep=["model.layers.0.mlp.down_proj"])
    samples.write(folder / "qwen3", "w4a16", model_of("qwen3"))
    samples.write(folder / "odd-vocabulary", "w4a16", model_of(vocab_size=65))
    samples.write(folder / "table", "w8a8", model_of())
    table = {f"model.embed_tokens.{part}": t for part, t in samples.int8(64, 256)[0].items()}
    samples.edit_tensors(folder / "table", table)
    model_of(pad_token_id=63).save_pretrained(folder / "floats")
    samples.write(folder / "odd-heads", "w4a16", model_of(num_key_value_heads=1))
    samples.write(folder / "odd-groups", "w4a16", model_of(intermediate_size=96))
    samples.write(folder / "fused", "w4a16", model_of("phi3", pad_token_id=0))
    run_ranks(parallel_ranks, folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_ranks_agree_with_one_process(folder, case):
    whole = parallel_ranks.observe(folder / case)
    first, second = (torch.load(folder / f"{rank}.pt")[case] for rank in range(2))
    assert torch.equal(first["logits"], second["logits"])
    # The matmul's bound at K = 256, as a share of the largest value.
    bound = (256 + 8) * 2**-23
    for part in (first, second):
        for name, share in (("logits", bound), ("gradient", bound), ("rounded logits", 0.1)):
            tolerance = share * whole[name].abs().max()
            torch.testing.assert_close(part[name], whole[name], rtol=0, atol=tolerance, msg=name)
        assert torch.equal(part["tokens"], whole["tokens"])
        assert part["bytes"] < (0.6 if case == "odd-vocabulary" else 0.53) * whole["bytes"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("odd-heads", "num_key_value_heads must divide among 2 ranks, got 1"),
        ("odd-groups", "mlp.down_proj': axis 1 of [256, 96] must divide into 2 equal parts"),
        ("fused", "needs a model with Llama's layers"),
        ("saved", "is sharded over a device_mesh"),
    ],
)
def test_what_cannot_be_cut_or_saved_is_refused_on_every_rank(folder, case, expected):
    for rank in range(2):
        assert expected in torch.load(folder / f"{rank}.pt")[case]
