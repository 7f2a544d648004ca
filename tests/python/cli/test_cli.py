"""The entry point, `tightbit info`, and the page of tuned kernels."""

import json
import sys

import pytest
import torch

import tightbit as tb
from support import ROOT
from support.child_process import run_program
from support.cli_runner import refusal, run, run_json
from tightbit._native import targets
from tightbit.cli import _info, _support

SUPPORT_PAGE = ROOT / "docs" / "support.md"
MODULE = (sys.executable, "-m", "tightbit")


def test_no_arguments_lists_the_commands():
    status, out, _ = run()
    assert status == 0
    assert all(command in out for command in ("compare", "bench", "info"))


def test_version():
    assert tuple(run("--version")) == (0, f"tightbit {tb.__version__}\n", "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["benchmark"], "No such command 'benchmark'"),
        (["info", "--jsn"], "--jsn"),
        (["info", "--json", "--support"], "cannot go with --json"),
        (["bench", "--m"], "requires an argument"),
        (["help"], "See 'tightbit --help'"),
        (["generate", "model", "two", "words"], "(words). See 'tightbit generate --help'"),
        (["compare", "./none", "--formats", "q4_k:ceil"], "takes absmax, mse, got 'ceil'"),
        (["compare", "./none", "--activations", "q8_0"], "--activations takes auto, none"),
        (["tune", "./none", "--format", "nvfp4", "--block", "row"], "must be 1x16 for nvfp4"),
        (["tune", "./none", "--format", "nvfp4", "--zero-points"], "needs int8 or int4"),
    ],
)
def test_bad_usage(arguments, expected):
    assert expected in refusal(*arguments)


def test_an_interrupt_is_quiet(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(_info, "usable_devices", interrupt)
    assert run("info") == (130, "", "")


def test_module_prints_only_json_and_obeys_a_cap():
    done = run_program(*MODULE, "info", "--json", TIGHTBIT_CPU_ISA="portable")
    assert json.loads(done.stdout)["devices"][0]["target"] == "portable"


def test_a_wrong_cap_is_one_line():
    done = run_program(*MODULE, "info", status=1, TIGHTBIT_CPU_ISA="avx9")
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert "TIGHTBIT_CPU_ISA" in line and "avx9" in line


def test_info_names_the_kernel_that_runs():
    facts = run_json("info")
    assert facts["versions"]["tightbit"] == tb.__version__
    assert facts["built_with_cuda"] == bool(targets.built_targets("cuda"))
    w = tb.pack(tb.quantize(torch.randn(_support.SHAPE), "int8"))
    (row,) = (row for row in facts["devices"][0]["kernels"] if row["operands"] == "bf16 x int8 row")
    for phase, tokens in _support.PHASES.items():
        x = torch.randn(tokens, w.shape[1], dtype=torch.bfloat16)
        assert tb.Explanation(**row[phase]) == tb.explain(x, w)
    status, out, _ = run("info")
    assert status == 0 and row["prefill"]["kernel"] in out


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_support_page_is_current(kind):
    if len(targets.built_targets(kind)) < 2:
        pytest.skip(f"the page is for a build with all the {kind} instruction sets")
    section = _support.section(kind)
    if "neon" in targets.built_targets(kind):
        # The page names x86-64's four targets, and says that Arm's four tune the same pairs.
        section = section.partition("`portable` |\n")[2]
    assert section and section in SUPPORT_PAGE.read_text(), (
        "run: tightbit info --support > docs/support.md"
    )


def test_support_prints_the_page():
    status, out, _ = run("info", "--support")
    assert status == 0
    assert out.partition("##")[0] == SUPPORT_PAGE.read_text().partition("##")[0]
    assert all(f"`{name}`" in out for name in (*tb.formats(), *targets.built_targets("cpu")))
