"""A table that multiplies its rows by a constant, as Gemma's does, is quantized as any other."""

import copy

import pytest
import torch

import tightbit as tb
from support.checkpoint_samples import assert_same_logits, tiny_model


def quantized():
    """With the float model that it stands for."""
    floats = tiny_model("gemma3_text")
    model = tb.quantize_model(
        copy.deepcopy(floats), "q8_0", include_embeddings=True, activations=None
    )
    for name, parameter in floats.named_parameters():
        parameter.copy_(model.get_parameter(name).clone())
    assert isinstance(model.get_input_embeddings(), tb.nn.Embedding)
    return model, floats


def test_the_scale_survives_quantizing_saving_and_loading(tmp_path):
    model, floats = quantized()
    assert_same_logits(model, floats)
    tb.save(model, tmp_path)
    assert_same_logits(tb.load(tmp_path), floats)


def test_the_copy_that_peft_trains_keeps_the_scale():
    peft = pytest.importorskip("peft")
    model, floats = quantized()
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    assert_same_logits(peft.get_peft_model(model, settings).eval(), floats)


@pytest.mark.parametrize("does_more", [False, True])
def test_a_table_that_uses_its_scale_otherwise_stays_in_floats(does_more):
    class Shifted(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * self.embed_scale + 1

    table = (Shifted if does_more else torch.nn.Embedding)(8, 8)
    table.register_buffer("embed_scale", torch.tensor(3.0), persistent=False)
    table.scalar_embed_scale = 3.0
    model = torch.nn.Sequential(table, torch.nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="layers that do more than multiply"):
        tb.quantize_model(model, "int8", include_embeddings=True)
    assert model[0] is table
