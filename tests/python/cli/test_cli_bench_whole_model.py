"""`tightbit bench --groups model`, on tiny models."""

import pytest

from support.cli_runner import refusal, run, run_json, shrink_whole_models
from tightbit._models.blocks import decoder_layer

pytest.importorskip("transformers")

MODEL = ("bench", "--device", "cpu", "--groups", "model")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    shrink_whole_models(monkeypatch)


def test_each_model_and_format_gets_each_task():
    models, formats = ["llama-3-8b", "qwen3-30b-a3b"], ["q4_0", "int8"]
    cases = run_json(*MODEL, "--shapes", ",".join(models), "--formats", ",".join(formats))["cases"]
    assert [(case["model"], case["format"], case["task"], case["correct"]) for case in cases] == [
        (model, format, task, True)
        for model in models
        for format in formats
        for task in ("decode", "prefill")
    ]


def test_a_wrong_fused_layer_fails_the_command(monkeypatch):
    monkeypatch.setattr(decoder_layer.DecoderLayer, "__call__", lambda self, x, **_: -x)
    status, out, err = run(*MODEL)
    assert status != 0 and "wrong results" in err and "smollm2-135m" in out


def test_options_that_do_not_apply():
    assert "--m does not apply" in refusal(*MODEL, "--m", "1")
    assert "llama-3-8b" in refusal(*MODEL, "--shapes", "64x64")
