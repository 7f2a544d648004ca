"""`quantize_model(..., bits=...)` and `tightbit quantize --bits`."""

import copy
import itertools

import pytest
import torch

import tightbit as tb
from support.calibration import divergence, save_uneven_model, uneven_model, windows
from support.checkpoint_samples import assert_same_layers, from_pretrained, layers_of
from support.cli_runner import refusal, run, run_json
from support.mixture_samples import mixture
from tightbit._models.calibration.knapsack import Option, choose


def mixed(model, *format, **options):
    options = {"calibration": windows(8), "activations": None} | options
    return tb.quantize_model(copy.deepcopy(model), *format, **options)


def formats_of(model):
    return {name: layer.weight.format for name, layer in layers_of(model).items()}


def bits_of(model):
    """From the tensors themselves. A tied head counts once."""
    is_tied = model.config.tie_word_embeddings
    layers = (m for name, m in layers_of(model).items() if not (is_tied and name == "lm_head"))
    weights = [layer.weight.unpack() for layer in layers]
    stored = sum(t.nbytes for w in weights for t in (w.data, w.scale) if t is not None)
    return 8 * stored / sum(torch.Size(w.shape).numel() for w in weights)


@pytest.mark.parametrize(("format", "bits"), [("int4", 6), ("nvfp4", 6), ("q4_k", 5.2)])
def test_it_spends_the_budget_and_keeps_fused_layers_alike(format, bits, device):
    model = mixed(uneven_model().to(device), format, bits=bits, calibration_device=device)
    # One down_proj in int8 takes 0.4 bits of so small a model.
    assert bits - 0.4 < bits_of(model) <= bits
    formats = formats_of(model)
    assert len({*formats.values()}) > 1
    assert formats["lm_head"] == formats["model.embed_tokens"]
    for layer, (part, names) in itertools.product(
        range(2), (("self_attn", "qkv"), ("mlp", ("gate", "up")))
    ):
        assert len({formats[f"model.layers.{layer}.{part}.{name}_proj"] for name in names}) == 1


def test_the_bits_go_where_they_matter():
    """One MLP adds next to nothing to the output, though its weights are as hard to round."""
    for weak, strong in ((0, 1), (1, 0)):
        model = uneven_model()
        model.model.layers[weak].mlp.down_proj.weight *= 0.01
        formats = formats_of(mixed(model, bits=7.2))
        assert formats[f"model.layers.{weak}.mlp.up_proj"] == "int4"
        assert formats[f"model.layers.{strong}.mlp.up_proj"] == "int8"


def test_a_mixture_beats_one_format_of_its_size():
    model = uneven_model(hidden_size=256, intermediate_size=256, head_dim=64)
    model.model.layers[0].mlp.down_proj.weight *= 0.1
    uniform = mixed(model, "q4_k", include_embeddings=True)
    assert divergence(mixed(model, "q4_k", bits=4.5), model) < 0.9 * divergence(uniform, model)


def test_experts_take_part():
    model = mixed(mixture("mixtral"), "q4_0", bits=5.5)
    formats = formats_of(model)
    assert 5.2 < bits_of(model) <= 5.5
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        assert formats[f"{experts}.gate_up_proj"] == formats[f"{experts}.down_proj"]


def test_any_module_even_in_inference_mode():
    with torch.inference_mode():
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(2)))
        tb.quantize_model(model, bits=6.5, calibration=[torch.randn(64, 128)])
    assert sorted(formats_of(model).values()) == ["int4", "int8"]


def test_the_command_and_the_config_give_the_same_model(tmp_path):
    folder = save_uneven_model(tmp_path / "floats")
    command = ("quantize", folder, "--calibration-tokens", 128, "--device", "cpu")
    report = run_json(*command, "--bits", 6, "-o", tmp_path / "q")
    options = {"bits": 6, "block": (1, 64), "calibration_tokens": 128, "calibration_device": "cpu"}
    expected = tb.quantize_model(from_pretrained(folder), **options)
    assert_same_layers(tb.load(tmp_path / "q", device="cpu"), expected)
    assert report["layers"]["int8"] == [*formats_of(expected).values()].count("int8")
    config = tb.TightbitConfig("int4", **options)
    assert_same_layers(from_pretrained(folder, quantization_config=config), expected)

    skip = ("--skip", "embed_tokens,lm_head")
    status, out, _ = run(*command, "--bits", 6, *skip, "-o", tmp_path / "standard")
    assert status == 0 and "compressed-tensors" in out and "Layers at 6 bits" in out
    assert "at least 4.25" in refusal(*command, "--bits", 4, "-o", tmp_path / "none")
    assert "--bits must be a positive" in refusal(
        *command, "--bits", "nan", "-o", tmp_path / "none"
    )
    assert "give --format, or --bits" in refusal("quantize", folder, "-o", tmp_path / "none")


def test_the_choice_is_the_best_where_a_greedy_one_can_be():
    """With upgrades of one size, and gains that diminish."""
    items = [
        [Option(str(size), size, weight / 4**size) for size in range(4)]
        for weight in torch.rand(5).mul(8).exp().tolist()
    ]
    for budget in range(16):
        fitting = (c for c in itertools.product(*items) if sum(o.size for o in c) <= budget)
        assert choose(items, budget) == [*min(fitting, key=lambda c: sum(o.cost for o in c))]
