"""`tightbit check`."""

import itertools
import json

import pytest
import torch

import tightbit as tb
from support.cli_runner import refusal, run, run_json
from tightbit._functional import explain
from tightbit.cli._check import speed

pytestmark = pytest.mark.usefixtures("short_timings")


@pytest.fixture
def few_formats(monkeypatch):
    monkeypatch.setattr(tb, "formats", lambda: ("int8", "q4_0"))
    monkeypatch.setattr(speed, "FORMATS", ("int8",))


@pytest.fixture(autouse=True)
def small_timed_layers(monkeypatch):
    monkeypatch.setattr(speed, "WIDTHS", {"cpu": 256, "cuda": 256})


def test_this_machine_passes(backend):
    facts = run_json("check", "--device", backend.device)
    (report,) = facts["devices"]
    assert facts["passed"] and report["target"] == backend.target
    assert {each["format"] for each in report["timings"]} == {*speed.FORMATS}
    weight = torch.randn(1024, 1024, device=backend.device)
    for format, dtype, m in itertools.product(
        tb.formats(), (torch.float32, torch.bfloat16), (1, 512)
    ):
        w, x = tb.pack(tb.quantize(weight, format)), weight[:m].to(dtype)
        for activations in (None, "auto"):
            assert tb.explain(x, w, activations=activations).kernel in report["kernels"]


def lose_a_column(monkeypatch, kernel):
    run_choice = explain.run_choice

    def run(arguments, index):
        x, *others = arguments
        if explain.choices(arguments)[index].kernel == kernel and x.dtype == torch.float32:
            x = torch.cat([x[:, :-1], 0 * x[:, -1:]], 1)
        return run_choice((x, *others), index)

    monkeypatch.setattr(explain, "run_choice", run)


@pytest.mark.usefixtures("few_formats")
def test_a_kernel_that_loses_a_column_is_named(monkeypatch):
    lose_a_column(monkeypatch, "cpu_fp32_prefill")
    status, out, _ = run("check", "--device", "cpu", "--json")
    (report,) = json.loads(out)["devices"]
    assert status == 1 and report["timings"] == []
    assert [name for name, row in report["kernels"].items() if row["wrong"]] == ["cpu_fp32_prefill"]


@pytest.mark.usefixtures("few_formats")
def test_nan_and_errors_are_failures_and_the_rest_still_runs(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("an illegal instruction\nand its advice")

    moe = tb.moe
    monkeypatch.setattr(tb, "moe", lambda *a, **k: moe(*a, **k) * torch.nan)
    monkeypatch.setattr(tb, "fused_linear", fail)
    status, out, _ = run("check", "--device", "cpu")
    lines = out.splitlines()
    assert status == 1 and lines[0] == "# tightbit check: FAILED"
    assert "- int8: experts: moe (M=1) has an error of inf, over 0.062" in lines
    assert "- q4_0: fused_linear: an illegal instruction" in lines
    assert any(line.startswith("| rotary_embedding | 1 | 0 |") for line in lines)


def test_an_unknown_device():
    assert "--device must be cpu" in refusal("check", "--device", "tpu")
