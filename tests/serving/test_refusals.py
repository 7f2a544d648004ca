"""What the plugin leaves alone, and what it refuses."""

import sys

import pytest
import torch

from engines import answers, assert_same_answers, engine, refusal
from support import checkpoint_samples as samples
from support.child_process import run_program
from tightbit_vllm._config import Config
from tiny_checkpoints import dense, separate_experts, written

SCALE = "model.layers.1.self_attn.k_proj.weight_scale"


def test_without_the_flag_tightbit_is_not_even_imported(tmp_path):
    code = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
config = EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
print(config.quant_config.get_name(), "tightbit" in QUANTIZATION_METHODS, "tightbit" in sys.modules)
"""
    lines = run_program(sys.executable, "-c", code, written(tmp_path, "w8a8")).stdout.splitlines()
    assert lines[-1] == "compressed-tensors True False"


def test_a_later_engine_without_the_flag_loads_as_ever(tmp_path):
    with engine(written(tmp_path / "first", "awq")):
        pass
    model = dense()
    model.save_pretrained(tmp_path)
    with engine(tmp_path, quantization=None) as llm:
        assert_same_answers(answers(llm), model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({SCALE: None}, f"'{SCALE}' is missing"),
        ({SCALE: lambda t: t[:, :2]}, f"'{SCALE}' must have shape [64, 4], got [64, 2]"),
        ({"model.norm.weight": None}, "'model.norm.weight' is missing"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, words):
    samples.edit_tensors(written(tmp_path, "w4a16"), change)
    assert words in refusal(tmp_path)


def test_calibration_is_refused(tmp_path):
    dense().save_pretrained(tmp_path)
    options = {"format": "int4", "calibration": "auto"}
    assert "cannot calibrate as it loads" in refusal(tmp_path, tightbit=options)


def test_a_bad_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight_scale"
    samples.edit_tensors(separate_experts(tmp_path, "w8a8"), {name: lambda t: t * torch.inf})
    assert f"'{name}' must be finite" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tightbit": {"format": "int8"}}, "is quantized already"),
        ({"tightbit": "int8"}, "must be an object, got 'int8'"),
        ({"load_format": "dummy"}, "--load-format must be one of"),
        ({"cpu_offload_gb": 1}, "cannot be offloaded"),
    ],
)
def test_options_that_would_be_ignored(tmp_path, options, words):
    assert words in refusal(written(tmp_path, "w8a8"), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (None, "holds floats, so name a format: --additional-config"),
        ({"format": "int9"}, "got 'int9'"),
        ({"format": "int8", "include_head": True}, "'lm_head' is tied"),
        ({"format": "int8", "include_embeddings": True}, "got include_embeddings"),
    ],
)
def test_floats_need_a_format_that_vllm_can_hold(tmp_path, options, words):
    dense().save_pretrained(tmp_path)
    assert words in refusal(tmp_path, tightbit=options)


def test_weights_cannot_be_loaded_again(tmp_path):
    with engine(written(tmp_path, "w8a8")) as llm, pytest.raises(ValueError, match="restart"):
        llm.collective_rpc("reload_weights")


def test_a_vllm_with_other_hooks_is_told_from_the_tested_one(monkeypatch):
    from vllm.model_executor.layers import linear

    monkeypatch.setattr(linear.LinearMethodBase, "apply", lambda self, layer, x: x)
    with pytest.raises(RuntimeError, match=r"no parameter 'bias' in .*\.apply\. Install vllm==0"):
        Config()
    monkeypatch.undo()
    monkeypatch.delattr(linear, "RowParallelLinear")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.36\.0 has no .*linear\.RowParallelLinear"):
        Config()


def test_a_vllm_without_the_registry_still_starts(monkeypatch, caplog):
    import tightbit_vllm

    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    tightbit_vllm.register()
    assert "cannot take --quantization tightbit" in caplog.text
