"""A saved model is read right by classes that take a part of it, or add a head."""

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.architectures import tiny_config
from support.checkpoint_samples import layers_of, transformers
from support.cli_runner import run_json
from support.round_trip import assert_near

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in floats")


def base_model(kind):
    return transformers.AutoModel.from_config(tiny_config(kind)).eval()


@torch.no_grad()
def last_states(model):
    is_vision = model.main_input_name == "pixel_values"
    size = model.config.image_size if is_vision else 0
    pixels = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    return model(pixels if is_vision else samples.TOKENS, output_hidden_states=True).hidden_states[
        -1
    ]


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8"])
@pytest.mark.parametrize(
    ("kind", "skip", "reader"),
    [
        ("clip", "text_model.encoder.layers.0", "CLIPTextModel"),
        ("clip", "text_model.encoder.layers.0", "CLIPVisionModel"),
        ("clip", "text_model", "CLIPTextModelWithProjection"),
        ("llama", "down_proj", "LlamaForCausalLM"),
    ],
)
def test_with_and_without_tightbits_layers(tmp_path, kind, skip, reader, format):
    """Given no configuration, transformers reads it by compressed-tensors."""
    whole, load = base_model(kind), getattr(transformers, reader).from_pretrained
    whole.save_pretrained(tmp_path / "floats")
    tb.save(tb.quantize_model(whole, format, skip=skip, activations=None), tmp_path / "out")
    ours = last_states(load(tmp_path / "out", quantization_config=tb.TightbitConfig()))
    assert_near(ours, last_states(load(tmp_path / "floats")), 0.1, "with")
    assert_near(last_states(load(tmp_path / "out")), ours, 1e-2, "without")


def test_a_tower_of_a_checkpoint_whose_parts_have_no_settings(tmp_path):
    whole = tb.quantize_model(base_model("clip"), "int8")
    tb.save(whole, tmp_path)
    samples.edit_config(tmp_path, lambda config: config["text_config"].pop("quantization_config"))
    tower = transformers.CLIPTextModel.from_pretrained(
        tmp_path, quantization_config=tb.TightbitConfig()
    )
    assert len(layers_of(tower)) == len(layers_of(whole.text_model))


def test_an_encoder_without_its_pooler_gets_no_random_one(tmp_path):
    floats = transformers.BertModel(tiny_config("bert"), add_pooling_layer=False).eval()
    floats.save_pretrained(tmp_path / "floats")
    run_json("quantize", tmp_path / "floats", "--format", "int8", "-o", tmp_path / "out")
    for name in ("floats", "out"):
        model = tb.load(tmp_path / name)
        assert model.pooler is None
        assert_near(last_states(model), last_states(floats), 0.03, name)
