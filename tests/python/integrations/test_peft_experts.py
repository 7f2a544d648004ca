"""PEFT adapts all that it would in floats, except the quantized experts, of which it warns."""

import pytest
import torch

import tightbit as tb
from support.checkpoint_samples import assert_same_logits
from support.mixture_samples import mixture
from support.round_trip import expanded

peft = pytest.importorskip("peft")
USUAL = ["o_proj", "gate_proj", "up_proj", "down_proj"]
NO_ADAPTER = "quantized experts, such as .* get no adapter"


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)).eval()


def quantized(kind):
    return tb.quantize_model(mixture(kind), "int8", activations=None)


def adapted_layers(model):
    names = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    return {name.partition(".lora_")[0] for name in names}


@pytest.mark.filterwarnings("ignore:.*(target_parameters|_pattern keys)")
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "deepseek_v3", "qwen3_moe"])
@pytest.mark.parametrize("exclude", [None, ["layers.0.self_attn.o_proj"], r".*\.0\..*o_proj"])
def test_the_usual_targets(tmp_path, kind, exclude):
    options = {"target_modules": USUAL, "exclude_modules": exclude}
    with pytest.warns(UserWarning, match=NO_ADAPTER):
        model = adapted(quantized(kind), **options)
    in_floats = adapted(mixture(kind), **options)
    assert adapted_layers(model) == {n for n in adapted_layers(in_floats) if ".experts" not in n}
    assert (
        model.peft_config["default"].exclude_modules == in_floats.active_peft_config.exclude_modules
    )
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=NO_ADAPTER):
        again = peft.PeftModel.from_pretrained(quantized(kind), tmp_path)
    assert_same_logits(again, model, 1e-6)


def test_an_adapter_of_other_layers_draws_no_warning(tmp_path, recwarn):
    model = quantized("qwen3_moe")
    floats = adapted(expanded(mixture("qwen3_moe"), model), target_modules=["q_proj"])
    floats.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path), floats)
    assert not [each for each in recwarn if "tightbit" in str(each.message)]


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_an_adapter_of_the_experts_is_not_dropped(tmp_path):
    adapted(mixture("qwen3_moe"), target_modules="all-linear").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"quantized experts take no adapter, got .*lora_A"):
        peft.PeftModel.from_pretrained(quantized("qwen3_moe"), tmp_path)


def test_experts_among_the_modules_to_save_draw_the_warning():
    with pytest.warns(UserWarning, match=NO_ADAPTER):
        adapted(quantized("qwen3_moe"), target_modules=["q_proj"], modules_to_save=["mlp"])


@pytest.mark.filterwarnings("ignore:tightbit.quantize_model")
def test_experts_are_not_quantized_under_an_adapter():
    model, expected = (adapted(mixture("qwen3_moe"), target_modules=USUAL) for _ in range(2))
    with pytest.raises(ValueError, match=r"merge that first.*name 'experts' in skip"):
        tb.quantize_model(model, "int8")
    assert_same_logits(model, expected, 1e-6)
    assert adapted_layers(tb.quantize_model(model, "int8", skip="experts")) == adapted_layers(
        expected
    )
