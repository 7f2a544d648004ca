"""Weights and activations of a real model, outliers included."""

import copy

import pytest
import torch

import tightbit as tb
from support import oracle, real_model, samples
from support.comparisons import assert_product, assert_same_quantized


@pytest.fixture(scope="module")
def model_and_tokens(pytestconfig):
    if pytestconfig.getoption("--real-layers"):
        pytest.skip("needs the whole model, and --real-layers gives only some layers")
    pytest.importorskip("transformers")
    try:
        return real_model.load()
    except OSError as error:
        pytest.skip(f"cannot get {real_model.NAME}: {error}")


@pytest.fixture(scope="module")
def layers(request):
    if path := request.config.getoption("--real-layers"):
        return torch.load(path, weights_only=True)
    return real_model.record_layers(*request.getfixturevalue("model_and_tokens"))


def test_the_activations_have_outliers(layers):
    assert max(x.abs().max() / x.abs().median() for _, x in layers.values()) > 1000


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_real_layers(backend, layers, format):
    schemes = [("row", "row"), ("row", (1, 128)), ((128, 128), (1, 128))]
    for name, (weight, inputs) in layers.items():
        if backend.device == "cpu":
            weight, inputs = weight[:192], inputs[:70]
        weight, inputs = weight.to(backend.device), inputs.to(backend.device)
        for block, activation_block in schemes:
            w = tb.quantize(weight, format, block=block)
            assert_same_quantized(w, samples.rounded(weight, format, block), name)
            for x in (inputs[:1], inputs[:20], inputs):
                context = f"{name} {block} {activation_block} M={len(x)}"
                options = {"activations": format, "activation_block": activation_block}
                out = tb.linear(x, tb.pack(w, activations=format), **options)
                rounded = samples.rounded(x, format, activation_block)
                assert_product(out, rounded, w, None, backend.target, context)
                assert_product(tb.linear(x, tb.pack(w)), x, w, None, backend.target, context)


@pytest.mark.parametrize("format", oracle.FOUR_BIT)
def test_real_layers_in_4_bits(backend, layers, format):
    for name, (weight, inputs) in layers.items():
        if backend.device == "cpu":
            weight, inputs = weight[:40], inputs[:20]
        weight, inputs = weight[:192].to(backend.device), inputs.to(backend.device)
        w = tb.quantize(weight, format, scale_rule="mse")
        assert_same_quantized(w, samples.rounded(weight, format, w.block, rule="mse"), name)
        for x in (inputs[:1], inputs):
            context = f"{name} M={len(x)}"
            assert_product(tb.linear(x, tb.pack(w)), x, w, None, backend.target, context)
            for activations in ("int8", "fp8_e4m3"):
                rounded = samples.rounded(
                    x, activations, (1, 128) if activations == "int8" else "row"
                )
                out = tb.linear(rounded, tb.pack(w, activations=activations))
                assert_product(out, rounded, w, None, backend.target, f"{context} {activations}")


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
@pytest.mark.parametrize("block", ["row", (128, 128)], ids=str)
def test_default_layers_stay_near_the_original(device, layers, format, block):
    """With one INT8 scale for each token, the outliers would put a layer past this bound."""
    for name, (weight, inputs) in layers.items():
        weight, inputs = weight[:192].to(device), inputs[:70].to(device)
        out = tb.nn.Linear(tb.quantize(weight, format, block=block))(inputs)
        original = oracle.product(inputs, weight)
        assert (out - original).norm() < 0.1 * original.norm(), name


@torch.no_grad()
def perplexity(model, tokens):
    return model(tokens, labels=tokens).loss.exp().item()


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_perplexity_is_within_five_percent(device, model_and_tokens, format):
    model, tokens = model_and_tokens
    quantized = tb.quantize_model(copy.deepcopy(model).to(device), format)
    ratio = perplexity(quantized, tokens.to(device)) / perplexity(model, tokens)
    assert 0.95 < ratio < 1.05 and ratio != 1
