"""`tightbit inspect` names values that load, but that no sound checkpoint holds."""

import json
import math

import pytest
import torch

from support import checkpoint_samples as samples
from support.checkpoint_samples import FIRST
from support.cli_runner import run_json


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e8m0fnu,
    ],
)
def test_a_float_tensor_of_any_dtype_that_is_not_finite(tmp_path, dtype):
    tensors = {"sound": torch.ones(100), "empty": torch.ones(0), "nan": torch.ones(100)}
    tensors["nan"][70] = math.nan
    if dtype.itemsize > 1 or dtype == torch.float8_e5m2:
        tensors |= {"high": torch.tensor([1, math.inf]), "low": torch.tensor(-math.inf)}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unknown"}))
    samples.save_file({n: t.to(dtype) for n, t in tensors.items()}, tmp_path / "model.safetensors")
    named = {row["name"] for row in run_json("inspect", tmp_path)["tensors"] if row["warnings"]}
    assert named == tensors.keys() - {"sound", "empty"}


@pytest.mark.parametrize(
    ("convention", "part", "expected"),
    [
        ("fp8", "weight_scale", "1 of its 1 scales are negative"),
        ("modelopt-fp8-rows", "weight_scale", "128 of its 128 scales are negative"),
        ("deepseek", "weight_scale_inv", "4 of its 4 scales are negative"),
        ("gptq-symmetric", "scales", None),
        ("w8a8", "weight_scale", None),
    ],
)
def test_only_integers_may_have_negative_scales(tmp_path, convention, part, expected):
    samples.write(tmp_path, convention, samples.tiny_model(num_hidden_layers=1))
    samples.edit_tensors(tmp_path, {f"{FIRST}.{part}": torch.neg})
    warnings = run_json("inspect", tmp_path)["warnings"]
    assert warnings == ([f"{FIRST}.weight: {expected}"] if expected else [])
