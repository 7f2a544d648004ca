"""A bad checkpoint is refused in one line that names the file or the tensor."""

import json
import math
import struct

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import FIRST, edit_tensors, refused, set_config, write
from support.cli_runner import refusal


def parts_of(convention):
    return samples.CONVENTIONS[convention][0](128, 128)[0]


def poisoned(tensor, value=math.nan):
    values = tensor.float().clone()
    values.view(-1)[-1] = 255 if tensor.dtype == torch.uint8 else value
    return values.to(tensor.dtype)


@pytest.mark.parametrize("convention", samples.CONVENTIONS)
def test_every_scale_must_be_there_be_finite_and_fit(tmp_path, convention):
    write(tmp_path, convention, samples.tiny_model(num_hidden_layers=1))
    good = samples.stored_tensors(tmp_path)
    for part in parts_of(convention):
        name = f"{FIRST}.{part}"
        faults = [torch.cat([good[name].flatten()] * 2)]
        if part != "g_idx" or convention.endswith("ordered"):
            faults.append(None)
        if "scale" in part:
            faults += [poisoned(good[name])]
            faults += [poisoned(good[name], math.inf)] * (good[name].itemsize > 1)
        for fault in faults:
            edit_tensors(tmp_path, {name: fault})
            is_codes = part in ("weight", "qweight", "weight_packed")
            assert (FIRST if is_codes else name) in refused(tmp_path)
        edit_tensors(tmp_path, {name: good[name]})
    edit_tensors(tmp_path, {f"{FIRST}.pre_quant_scale": torch.ones(128)})
    assert f"'{FIRST}.pre_quant_scale' is unused" in refused(tmp_path)


@pytest.mark.parametrize(
    ("convention", "part", "change", "expected"),
    [
        ("nvfp4", "weight_global_scale", torch.zeros(1), "finite and positive, got 0"),
        ("nvfp4", "input_global_scale", torch.tensor([-2.0]), "finite and positive, got -2"),
        ("nvfp4", "weight_scale", lambda s: s.float() + 0.01, "must be an E4M3 value"),
        ("nvfp4", "weight_scale", lambda s: s.T, "must have shape [128, 8], got [8, 128]"),
        ("nvfp4a16", "input_global_scale", torch.ones(1), "is unused"),
        ("fp8", "weight", lambda w: w.bfloat16(), "is unused: its layer's weight holds floats"),
        ("fp8", "weight", lambda w: w[:64], "values of shape [128, 128] to fit"),
        ("fp8", "weight", lambda w: w.view(torch.int8), "must be float8_e4m3fn"),
        ("w4a16", "weight_shape", torch.tensor([2**40, 2**40]), "as weight_shape says"),
        ("w4a16", "weight_zero_point", torch.ones(16, 4), "must be zero in a symmetric scheme"),
        ("gptq", "g_idx", lambda g: g.clamp(max=2), "must put 32 columns in each group"),
        ("gptq", "bias", torch.ones(128), "is unused: this LlamaForCausalLM has no such tensor"),
    ],
)
def test_wrong_tensors(tmp_path, convention, part, change, expected):
    write(tmp_path, convention)
    edit_tensors(tmp_path, {f"{FIRST}.{part}": change})
    for message in (refused(tmp_path), refusal("inspect", tmp_path)):
        assert FIRST in message and expected in message


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("model.norm.weight", None, "is missing"),
        ("model.norm.weight", torch.ones(3), "must hold values of shape [128]"),
        ("model.norm.weight", torch.ones(128, dtype=torch.int32), "must be floats"),
        ("model.layers.2.mlp.up_proj.weight", torch.ones(192, 128), "is unused"),
        (f"{FIRST}.[red]\x1b]0;title\x07\n", torch.ones(1), "is unused"),
    ],
)
def test_wrong_float_tensors(tmp_path, name, change, expected):
    write(tmp_path, "w8a8")
    edit_tensors(tmp_path, {name: change})
    for message in (refused(tmp_path), refusal("generate", tmp_path, "w1")):
        assert repr(name) in message and expected in message


def group_with(**changes):
    return samples.compressed("pack-quantized", samples.INT4 | changes)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (None, "config.json has no quantization_config"),
        ("awq", "'quantization_config' in 'config.json' must be an object"),
        ({"bits": 4}, "quant_method' in 'config.json' must be one of"),
        ({"quant_method": "hqq"}, "got 'hqq'"),
        ({"quant_method": "mxfp4"}, "_proj.blocks' is missing"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "got 'W4A8_AWQ'"),
        (samples.GPTQ | {"bits": 3}, "bits' in 'config.json' must be one of 4, 8, got 3"),
        (samples.GPTQ | {"checkpoint_format": "marlin"}, "got 'marlin'"),
        (samples.GPTQ | {"quant_method": "awq", "version": "gemv"}, "must be gemm"),
        (group_with(num_bits=3), "group_0.weights.num_bits' in 'config.json' must be one of 4, 8"),
        (group_with(group_size=0), "group_size' in 'config.json' must be a whole number"),
        (group_with(group_size=64), "must have shape"),
        (group_with() | {"config_groups": {}}, "does not say how"),
        (group_with() | {"format": "marlin-24"}, "got 'marlin-24'"),
        (group_with() | {"sparsity_config": {"format": "sparse-bitmask"}}, "must be dense"),
        (
            group_with()
            | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "transforms of weights alone",
        ),
    ],
)
def test_wrong_settings(tmp_path, settings, expected):
    write(tmp_path, "w4a16")
    set_config(tmp_path, quantization_config=settings)
    assert expected in refused(tmp_path)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_hidden_layers": 10**9}, "claims 1000000000 layers"),
        ({"vocab_size": 10**12}, "'model.embed_tokens.weight' must hold values of shape"),
        ({"head_dim": 2**34}, "_proj.weight' is too small"),
        ({"hidden_size": "wide"}, "configuration"),
        ({"model_type": "t5"}, "'shared.weight' is missing"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "code is never run"),
    ],
)
def test_wrong_models(tmp_path, changes, expected):
    write(tmp_path, "w8a8")
    set_config(tmp_path, **changes)
    assert expected in refused(tmp_path)


def test_a_checkpoints_own_code_is_passed_over(tmp_path):
    write(tmp_path, "w8a8")
    (tmp_path / "mine.py").write_text("raise SystemExit")
    own = {"auto_map": {"AutoModelForCausalLM": "mine.Model"}, "attn_implementation": "mine"}
    set_config(tmp_path, **own)
    model = tb.load(tmp_path)
    assert type(model).__name__ == "LlamaForCausalLM"
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_truncated_files(tmp_path, name, share):
    write(tmp_path, "w8a8")
    raw = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(raw[: int(len(raw) * share)])
    assert name in refused(tmp_path)


def test_absurd_headers(tmp_path):
    write(tmp_path, "w8a8")
    header = json.dumps({"x": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}})
    for raw in (struct.pack("<Q", 2**60) + b"{}", struct.pack("<Q", len(header)) + header.encode()):
        (tmp_path / "model.safetensors").write_bytes(raw)
        assert "model.safetensors' is truncated or damaged" in refused(tmp_path)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("../model.safetensors", "leads outside"),
        ("..\\model.safetensors", "leads outside"),
        ("{}/model.safetensors", "leads outside"),
        ("absent.safetensors", "has no file 'absent.safetensors'"),
        ("pytorch_model.bin", "must be a .safetensors file"),
        (7, "must be a string"),
    ],
)
def test_shard_names(tmp_path, file, expected):
    folder = tmp_path / "model"
    write(folder, "w8a8")
    (folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert "Pickles are never read" in refused(folder)
    places = {"model.norm.weight": file.format(tmp_path) if isinstance(file, str) else file}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert expected in refused(folder)


def test_wrong_arguments(tmp_path):
    assert "has no file 'config.json'" in refused(tmp_path)
    write(tmp_path, "w8a8")
    assert "there is no folder" in refused(tmp_path / "absent")
    assert "there is no file" in refused("absent.gguf")
    assert "give the model's folder" in refused(tmp_path / "config.json")
    assert "must be a path or a hub id" in refused(None)
    assert "dtype must be float32" in refused(tmp_path, dtype=torch.int8)
    assert "activations, unless" in refused(tmp_path, activations="int7")
    assert "cannot use the device" in refused(tmp_path, device="gpu")
    assert "device_map goes with neither" in refused(tmp_path, device="cpu", device_map="cpu")
    assert "no_such_attention" in refused(tmp_path, attn_implementation="no_such_attention")
    assert "must be a DeviceMesh" in refused(tmp_path, device_mesh=2)
