"""A tiny Llama as AutoRound and GPTQModel quantize it. foreign_llamas.py makes the files."""

import shutil

import pytest
import torch

import tightbit as tb
from support.checkpoint_samples import (
    FIRST,
    edit_config,
    layers_of,
    load_as,
    logits_of,
    quantized_weights,
    refused,
    stored_tensors,
)
from support.cli_runner import run_json
from support.foreign_llamas import FOLDER, LOGITS, TOKENS, WRITERS
from support.round_trip import assert_near

EXACT = {"activations": None, "dtype": torch.float32}


def changed(name, tmp_path, settings):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    edit_config(folder, lambda config: config["quantization_config"].update(settings))
    return folder


@pytest.mark.parametrize("name", WRITERS)
def test_the_logits_are_those_of_the_tools_own_weights(tmp_path, device, name):
    folder = FOLDER / name
    expected, model = torch.load(folder / LOGITS), tb.load(folder, device=device, **EXACT)
    assert len(layers_of(model)) == 7
    assert_near(logits_of(model, TOKENS), expected, 1e-4, "load")
    tb.save(model, tmp_path)
    assert_near(logits_of(tb.load(tmp_path, **EXACT), TOKENS), expected, 1e-4, "saved")
    by_default = tb.optimize(tb.load(folder, dtype=torch.float32))
    theirs = tb.optimize(load_as(folder, dtype=torch.float32))
    assert logits_of(theirs, TOKENS).equal(logits_of(by_default, TOKENS))
    assert run_json("inspect", folder)["total"]["weights"] == model.num_parameters()


@pytest.mark.parametrize("by_pattern", [False, True])
def test_each_layer_has_its_own_scheme(tmp_path, by_pattern):
    folder = changed("autoround-mixed", tmp_path, {})
    if by_pattern:
        name = "model.layers.0.mlp.up_proj"
        edit_config(folder, lambda config: config["quantization_config"]["extra_config"].pop(name))
    weights = quantized_weights(tb.load(folder))
    found = {name.split(".")[-1]: (w.format, w.block) for name, w in weights.items()}
    assert found == dict.fromkeys(
        ["q_proj", "k_proj", "gate_proj", "down_proj"], ("int4", (1, 32))
    ) | {
        "v_proj": ("int8", "row"),
        "up_proj": ("int4", (1, 64)),
        "lm_head": ("int8", (1, 32)),
    }


@pytest.mark.parametrize(
    ("name", "format", "part"),
    [("nvfp4", "nvfp4", "input_global_scale"), ("fp8-static", "fp8_e4m3", "input_scale")],
)
def test_static_scales_of_inputs(name, format, part):
    folder = FOLDER / f"autoround-{name}"
    stored = stored_tensors(folder)[f"{FIRST}.{part}"].float()
    layer = tb.load(folder, activations=format).get_submodule(FIRST)
    assert layer.activation_scale == (1 / stored if format == "nvfp4" else stored).item()


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("w4", {"bits": 2}, "bits' in 'config.json' must be one of 4, 8, got 2"),
        ("w4", {"extra_config": {FIRST: {"bits": 3}}}, "q_proj.bits' in"),
        ("w4", {"extra_config": {FIRST: {"bits": 8}}}, "q_proj.scales' must have shape"),
        ("w4", {"extra_config": {"(": {}}}, "no regular expression"),
        ("w4", {"packing_format": "auto_round:mlx"}, "packing_format"),
        ("w4", {"packing_format": None}, "packing_format"),
        ("w4", {"act_bits": 8}, "act_bits"),
        ("w4", {"super_bits": 6}, "super_bits"),
        ("w4-zero-points", {"bits": 8}, "must be 4, got 8"),
        ("mxfp4-mxfp8", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("nvfp4", {"data_type": "nvfp4_v2"}, "data_type"),
    ],
)
def test_settings_of_autoround_that_are_refused(tmp_path, name, settings, expected):
    assert expected in refused(changed(f"autoround-{name}", tmp_path, settings))
