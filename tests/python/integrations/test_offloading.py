"""Quantized layers follow a `device_map`, and accelerate's offloading."""

import copy

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.architectures import inputs_of, output_of, tiny
from support.checkpoint_samples import (
    FIRST,
    assert_same_files,
    from_pretrained,
    layers_of,
    load_as,
)
from support.comparisons import assert_same_bits

accelerate = pytest.importorskip("accelerate")
FORMATS = ["int8", "nvfp4", "q4_0"]


def spread(device, other):
    """The first layer lies elsewhere."""
    main = 0 if device == "cuda" else device
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.norm", "lm_head")
    return dict.fromkeys(parts, main) | {"model.layers.0": other}


def floats():
    torch.manual_seed(0)
    return samples.tiny_model(attention_bias=True).bfloat16()


@torch.no_grad()
def assert_same_run(model, expected, device):
    """Offloaded blocks are not fused, so for the same bits neither model's may be."""
    tokens = samples.TOKENS.to(device)
    ours, theirs = model(tokens).logits.cpu(), expected.to(device)(tokens).logits.cpu()
    assert (ours - theirs).abs().max() <= 0.05 * theirs.abs().max()
    model, expected = (tb.optimize(each, enabled=False) for each in (model, expected))
    for _ in range(2):
        assert_same_bits(model(tokens).logits.cpu(), expected.to(device)(tokens).logits.cpu())


@pytest.fixture(params=["disk", "cpu"])
def places(request, device):
    if request.param == device:
        pytest.skip("the CPU is not offloaded to itself")
    return spread(device, request.param)


@pytest.mark.parametrize("format", FORMATS)
def test_a_device_map(tmp_path, device, places, format):
    floats().save_pretrained(tmp_path / "floats")
    expected = tb.quantize_model(tb.load(tmp_path / "floats"), format)
    tb.save(expected, tmp_path / "saved")
    where = {"device_map": places, "offload_folder": tmp_path / "offload"}
    for index, load in enumerate(
        [
            lambda: load_as(tmp_path / "floats", format, **where),
            lambda: tb.load(tmp_path / "saved", **where),
            lambda: tb.quantize_model(from_pretrained(tmp_path / "floats", **where), format),
        ]
    ):
        model = load()
        assert layers_of(model).keys() == layers_of(expected).keys()
        assert_same_run(model, expected, device)
        assert model.get_submodule(FIRST).weight.is_meta
        assert model.model.layers[1].mlp.up_proj.weight._packed_layout is not None
        model.save_pretrained(tmp_path / str(index))
        assert_same_files(tmp_path / str(index), tmp_path / "saved")


def test_an_automatic_map_goes_by_the_quantized_size(tmp_path):
    samples.tiny_model(num_hidden_layers=8).save_pretrained(tmp_path)
    room = {
        "device_map": "auto",
        "max_memory": {"cpu": 10**6},
        "offload_folder": tmp_path / "offload",
    }
    for format, is_offloaded in [("nvfp4", False), ("int8", True)]:
        model = load_as(tmp_path, format, **room)
        assert any(p.is_meta for p in model.parameters()) == is_offloaded
        assert_same_run(model, tb.quantize_model(tb.load(tmp_path), format), "cpu")


OFFLOADS = {
    "cpu_offload": lambda m, device, _: accelerate.cpu_offload(m, device),
    "with buffers": lambda m, device, _: accelerate.cpu_offload(m, device, offload_buffers=True),
    "disk_offload": lambda m, device, folder: accelerate.disk_offload(m, folder, device),
    "with_hook": lambda m, device, _: accelerate.cpu_offload_with_hook(m, device)[0],
    "dispatch_model": lambda m, device, folder: accelerate.dispatch_model(
        m, spread(device, "disk"), offload_dir=folder
    ),
}


@pytest.mark.parametrize("format", [*FORMATS, "fp8_e4m3"])
@pytest.mark.parametrize("name", OFFLOADS)
def test_accelerates_offloading(tmp_path, device, name, format):
    expected = tb.quantize_model(floats(), format, include_embeddings=True)
    layer = expected.get_submodule(FIRST)
    static = tb.nn.Linear(layer.weight, layer.bias, activations="int8", activation_scale=0.05)
    expected.set_submodule(FIRST, static)
    model = OFFLOADS[name](copy.deepcopy(expected), device, tmp_path)
    assert_same_run(model, expected, device)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_run(model.to(device), expected, device)


def test_a_model_under_accelerates_hooks_is_quantized(device):
    model = tb.quantize_model(accelerate.cpu_offload(floats(), device), "int8")
    expected = tb.quantize_model(floats(), "int8")
    assert len(layers_of(model)) == 14
    assert_same_run(model, expected, device)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_run(model.to(device), expected, device)


def test_tied_tables_keep_their_own_values_when_they_are_spread(tmp_path):
    """accelerate tells ties apart by their addresses."""
    expected = tb.quantize_model(tiny("t5"), "int8", include_embeddings=True)
    places = {"shared": "cpu", "encoder": "cpu", "decoder": "disk", "lm_head": "cpu"}
    model = accelerate.dispatch_model(copy.deepcopy(expected), places, offload_dir=tmp_path)
    assert_same_bits(*(output_of(m, inputs_of(expected)) for m in (model, expected)))
