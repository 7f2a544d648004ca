"""Tiny mixtures as other projects' tools quantize them. foreign_mixtures.py makes the files."""

import shutil

import pytest
import torch

import tightbit as tb
from support.checkpoint_samples import (
    edit_config,
    edit_tensors,
    load_as,
    logits_of,
    refused,
    stored_tensors,
)
from support.cli_runner import run_json
from support.foreign_mixtures import FOLDER, LOGITS, NAMES, TOKENS
from support.mixture_samples import EXPERTS, mixture
from support.round_trip import assert_near

FLOATS = EXPERTS.replace("0", "1")
"""Those that llm-compressor has left alone."""


def copy_of(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


@pytest.mark.filterwarnings("ignore:tightbit.save")
@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_the_tools_own_weights(tmp_path, device, name):
    folder, options = FOLDER / name, {"activations": None, "dtype": torch.float32}
    expected = torch.load(folder / LOGITS)
    model = tb.load(folder, device=device, **options)
    assert any(isinstance(module, tb.nn.Experts) for module in model.modules())
    assert_near(logits_of(model, TOKENS), expected, 1e-4, "load")
    tb.save(model, tmp_path)
    assert_near(logits_of(tb.load(tmp_path, **options), TOKENS), expected, 1e-4, "saved")
    by_default = tb.optimize(tb.load(folder, dtype=torch.float32))
    theirs = tb.optimize(load_as(folder, dtype=torch.float32))
    assert logits_of(theirs, TOKENS).equal(logits_of(by_default, TOKENS))
    assert run_json("inspect", folder)["total"]["weights"] >= model.num_parameters()


@pytest.mark.parametrize("version", ["0.17.1", "0.18.0"])
def test_gate_and_up_that_may_be_halves_are_refused(tmp_path, version):
    folder = copy_of("llmcompressor-gpt_oss", tmp_path)
    edit_config(folder, lambda config: config["quantization_config"].update(version=version))
    assert "may each hold rows of both" in refused(folder)


def test_halves_that_cannot_be_joined_are_refused(tmp_path):
    folder = copy_of("gptqmodel-gptq-gpt_oss", tmp_path)
    edit_tensors(folder, {f"{EXPERTS}.1.up_proj.g_idx": lambda groups: groups.roll(1)})
    assert "halves of gate and up must be quantized alike" in refused(folder)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({f"{FLOATS}.2.up_proj.weight": None}, "the up_proj of expert 2 is missing"),
        ({f"{FLOATS}.1.down_proj.bias": None}, "the down_proj bias of expert 1 is missing"),
        ({f"{FLOATS}.3.up_proj.weight": torch.ones(64, 64)}, "3.up_proj.weight' is unused"),
        ({f"{FLOATS}.1.up_proj.weight": torch.ones(32, 64)}, "must hold values of shape [64, 64]"),
        ({f"{FLOATS}.1.up_proj.weight": torch.ones(64, 64).int()}, "must be floats, got int32"),
    ],
)
def test_wrong_separate_floats(tmp_path, changes, expected):
    edit_tensors(folder := copy_of("llmcompressor-gpt_oss", tmp_path), changes)
    assert expected in refused(folder)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda scales: scales[:, :3], "must have whole blocks for each of w1 and w3"),
        (lambda scales: scales[0], "must have whole blocks"),
        (lambda scales: scales[:, :2], "scale_inv' must have shape [2, 2], got [1, 2]"),
        (lambda scales: scales[:2], "2.w1.weight_scale_inv' is missing"),
        (lambda scales: scales.repeat(2, 1, 1), "the w1 of expert 3 is missing"),
    ],
)
def test_wrong_stacks_of_scales(tmp_path, change, expected):
    folder = copy_of("transformers-fp8-mixtral", tmp_path)
    (name,) = (name for name in stored_tensors(folder) if name.endswith("gate_up_proj_scale_inv"))
    edit_tensors(folder, {name: change})
    assert expected in refused(folder)


def test_scales_beside_a_stack_of_floats_are_refused(tmp_path):
    """llm-compressor's `repack_moe` stores FP8 codes so, as bfloat16."""
    mixture("gpt_oss").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{EXPERTS}.down_proj_scale": torch.ones(4, 64, 1)})
    assert "down_proj_scale' is unused: its stack holds floats" in refused(tmp_path)
