"""PEFT adapts, saves and merges over quantized layers, with no private call."""

import copy

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.architectures import inputs_of, output_of, tiny
from support.checkpoint_samples import (
    FIRST,
    assert_same_logits,
    layers_of,
    logits_of,
)
from support.comparisons import assert_same_quantized
from support.round_trip import assert_near, expanded

peft = pytest.importorskip("peft")
VARIANTS = {
    "lora": {},
    "dora": {"use_dora": True},
    "dora with dropout": {"use_dora": True, "lora_dropout": 0.1},
}


def quantized(format="int8", **options):
    torch.manual_seed(0)
    return tb.quantize_model(samples.tiny_model(), format, activations=None, **options)


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def test_all_linear_adapts_every_layer():
    layer = adapted(quantized(skip=["down_proj"])).base_model.model.model.layers[0]
    assert sum(isinstance(m, peft.tuners.lora.Linear) for m in layer.modules()) == 7


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_and_gradients_are_those_over_the_same_floats(device, variant):
    model = quantized("nvfp4")
    floats = expanded(samples.tiny_model(), model)
    floats.load_state_dict(
        {k: v for k, v in model.state_dict().items() if "_proj" not in k}, strict=False
    )
    found = []
    for base in (model, floats):
        each, tokens = (
            adapted(base, **VARIANTS[variant]).to(device).train(),
            samples.TOKENS.to(device),
        )
        torch.manual_seed(2)
        loss = each(tokens, labels=tokens).loss
        found.append(
            (loss, torch.autograd.grad(loss, [p for p in each.parameters() if p.requires_grad]))
        )
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("variant", ["lora", "dora"])
def test_an_adapter_is_saved_and_loaded(tmp_path, variant):
    tb.save(quantized(), tmp_path / "base")
    model = adapted(tb.load(tmp_path / "base"), **VARIANTS[variant])
    model.save_pretrained(tmp_path / "adapter")
    others = [peft.PeftModel.from_pretrained(tb.load(tmp_path / "base"), tmp_path / "adapter")]
    if variant == "lora":  # transformers' own loading loses DoRA's magnitudes, over floats too.
        by_transformers = tb.load(tmp_path / "base")
        by_transformers.load_adapter(tmp_path / "adapter")
        by_transformers.save_pretrained(tmp_path / "again")
        others += [by_transformers, samples.load_as(tmp_path / "again")]
    for other in others:
        assert len(layers_of(other)) == 14
        assert_same_logits(other, model, share=1e-6)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("variant", ["lora", "dora"])
def test_merging_quantizes_the_sum(tmp_path, device, variant, safe):
    model = adapted(quantized(), **VARIANTS[variant]).to(device)
    before, base = logits_of(model), copy.deepcopy(model.base_model.model.get_submodule(FIRST))
    merged = model.merge_and_unload(safe_merge=safe)
    assert len(layers_of(merged)) == 14
    assert_near(logits_of(merged), before, 0.05, "merged")
    assert (logits_of(quantized()) - before).abs().max() > 0.3 * before.abs().max()
    if variant == "lora":
        total = base.weight + base.get_delta_weight("default")
        assert_same_quantized(
            merged.get_submodule(FIRST).weight.unpack(), tb.quantize(total, "int8")
        )
    merged.save_pretrained(tmp_path)
    assert_same_logits(tb.load(tmp_path, device=device), merged, share=0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_for_conv1d_layers_fits_the_quantized_ones(tmp_path):
    original = tiny("gpt2")
    model = tb.quantize_model(copy.deepcopy(original), "int8", activations=None)
    floats = adapted(expanded(original, model), use_dora=True)
    floats.save_pretrained(tmp_path)
    inputs, loaded = inputs_of(original), peft.PeftModel.from_pretrained(model, tmp_path)
    assert_near(output_of(loaded, inputs), output_of(floats, inputs), 1e-4, "adapted")
    assert_near(
        output_of(loaded.merge_and_unload(), inputs), output_of(floats, inputs), 0.05, "merged"
    )


def test_preparing_for_training_keeps_the_codes():
    model = quantized("nvfp4").bfloat16()
    before = model.get_submodule(FIRST).weight.unpack()
    model = peft.prepare_model_for_kbit_training(model)
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert_same_quantized(model.get_submodule(FIRST).weight.unpack(), before)


@pytest.mark.parametrize("name", ["lm_head", "embed_tokens"])
def test_modules_to_save_are_trained_in_floats(name):
    model = quantized(include_head=True, include_embeddings=True)
    expected = logits_of(model)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[name])
    model = peft.get_peft_model(model, config)
    assert_near(logits_of(model), expected, 1e-5, name)
    model(samples.TOKENS, labels=samples.TOKENS).loss.backward()
    (trained,) = (p for key, p in model.named_parameters() if f"{name}.modules_to_save" in key)
    assert type(trained) is torch.nn.Parameter and trained.grad.any()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_adapters_that_came_first_stay_in_floats_and_merge(kind):
    model = adapted(tiny(kind), r=32, lora_alpha=4)
    inputs = inputs_of(model.base_model.model)
    expected = output_of(model, inputs)
    tb.quantize_model(model, "int8", activations=None)
    assert all(name.endswith("base_layer") for name in layers_of(model))
    assert_near(output_of(model.merge_and_unload(), inputs), expected, 0.03, kind)
