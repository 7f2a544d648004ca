"""`tightbit bench --shapes models` and `bench/every_pair.py`, on tiny shapes."""

import importlib.util
import json
import math
import statistics
import sys

import pytest
import torch

import tightbit as tb
from support import ROOT
from support.cli_runner import refusal, run, run_json
from tightbit._tuning import timing
from tightbit.cli._bench import layers, measure, model_shapes, rivals
from tightbit.cli._bench.model_shapes import SHAPES, LayerShape

MODELS = ("bench", "--device", "cpu", "--threads", "1", "--shapes", "models")
TWO = (*MODELS, "--formats", "nvfp4,int8", "--m", "3,200")
TINY = (LayerShape("Tiny", "down", 64, 256, False), LayerShape("Tiny", "up", 80, 96, True))

pytestmark = pytest.mark.usefixtures("short_timings")


@pytest.fixture(autouse=True)
def tiny_table(monkeypatch):
    monkeypatch.setattr(model_shapes, "SHAPES", TINY)


def test_the_shapes_are_distinct_and_every_third_is_held_out():
    assert len({(shape.n, shape.k) for shape in SHAPES}) == len(SHAPES) == 48
    assert [shape.held_out for shape in SHAPES] == [False, False, True] * 16


def test_each_band_gets_one_draw_and_few_are_powers_of_two():
    draws = [layers.draw_tokens(shape, 0) for shape in SHAPES]
    for band, counts in zip(layers.BANDS, zip(*draws, strict=True), strict=True):
        assert band.first <= min(counts) and max(counts) <= band.last
    assert sum(m & (m - 1) == 0 for counts in draws for m in counts) < len(SHAPES)
    assert draws == [layers.draw_tokens(shape, 0) for shape in SHAPES]
    assert draws != [layers.draw_tokens(shape, 1) for shape in SHAPES]
    assert {layers.draw_tokens(SHAPES[0], seed)[0] for seed in range(500)} == set(range(1, 17))


def test_every_default_format_is_timed_and_right(device):
    result = run_json("bench", "--device", device, "--shapes", "models", "--seed", 3)
    cases = result["cases"]
    assert len(cases) == 4 * (7 + 6) and result["seed"] == 3
    assert [case["m"] for case in cases[:28:7]] == layers.draw_tokens(TINY[0], 3)
    assert all(case["correct"] and case["kernel"]["configuration"] for case in cases)
    torch_times = {(c["k"], c["m"], c["baselines"]["bf16 linear"]["microseconds"]) for c in cases}
    assert len(torch_times) == 8
    rows = {(r["shapes"], r["format"]): r for r in result["summary"] if "bf16" in r["baseline"]}
    assert ("held out", "q4_k") not in rows
    counts = [rows[key]["bands"]["17-64"]["cases"] for key in [("all", "q4_k"), ("all", "int8")]]
    assert counts == [1, 2] and rows["held out", "int8"]["bands"]["17-64"]["cases"] == 1
    int8 = [(c["baselines"]["bf16 linear"]["speed"], c) for c in cases if c["format"] == "int8"]
    mean = statistics.geometric_mean(speed for speed, case in int8 if case["m"] <= 16)
    assert math.isclose(rows["all", "int8"]["bands"]["1-16"]["mean"], mean)
    speed, worst = min(int8, key=lambda item: item[0])
    assert rows["all", "int8"]["worst"] == speed
    assert rows["all", "int8"]["worst_case"] == "{n}x{k} M={m}".format(**worst)


def test_the_table():
    status, out, err = run(*TWO)
    assert (status, err) == (0, "") and "17-64" not in out
    assert all(text in out for text in ("1-16", "193-4096", "x (2)", "held out", "M="))


def test_given_shapes_and_counts():
    cases = run_json(*MODELS[:-1], "models:64x256,8x32", "--formats", "int8", "--m", 5000)["cases"]
    assert [(case["layer"], case["held_out"], case["band"]) for case in cases] == [
        ("down", False, "4097+"),
        ("", True, "4097+"),
    ]


def test_each_copy_of_a_layer_has_its_own_bytes():
    copies = layers._Layers(torch.randn(64, 256), "int8", torch.arange(2)).copies
    assert len({copy.weight._storage.weight._buffer.data_ptr() for copy in copies}) == len(copies)
    assert len(copies) * 64 * (256 + 4) >= timing.ROTATED_BYTES["cpu"]


def test_the_top_band_of_a_batch_comes_last(monkeypatch):
    order = []
    monkeypatch.setattr(layers, "_shapes_in_a_batch", lambda *_: 2)
    monkeypatch.setattr(layers._Weights, "time", lambda _, cases: order.append(cases[0].size))
    run(*TWO)
    assert order == ["80x96 M=3", "64x256 M=3", "80x96 M=200", "64x256 M=200"]


def spoil(monkeypatch, action):
    """In the top band of INT8, at the shape that is timed last."""
    forward = tb.nn.Linear.forward

    def spoiled(layer, x):
        out = forward(layer, x)
        return action(out) if (layer.weight.format, x.shape) == ("int8", (200, 256)) else out

    monkeypatch.setattr(tb.nn.Linear, "forward", spoiled)


def broken(*arguments, **options):
    raise RuntimeError("no kernel\nand more")


@pytest.mark.parametrize(
    ("action", "failure", "shown"),
    [(broken, "no kernel", "M=200: no kernel"), (torch.neg, "its result was wrong", "WRONG")],
)
def test_one_bad_case_loses_no_other(monkeypatch, action, failure, shown):
    spoil(monkeypatch, action)
    status, out, err = run(*TWO, "--json")
    failures = [case["failure"] for case in json.loads(out)["cases"]]
    assert status == 1 and failures == [None, None, None, failure, *[None] * 4]
    assert f"1 of 8 cases, first int8 64x256 M=200: {failure}" in err
    assert shown in run(*TWO)[1]


def test_a_format_that_cannot_be_set_up_loses_no_other(monkeypatch):
    def layer(weight, **options):
        return (broken if weight.format == "nvfp4" else tb.nn.Linear)(weight, **options)

    monkeypatch.setattr(layers, "Linear", layer)
    cases = json.loads(run(*TWO, "--json")[1])["cases"]
    assert [case["failure"] for case in cases] == ["no kernel", None] * 4


def test_a_lost_device_keeps_the_earlier_figures(monkeypatch):
    def fault(_):
        monkeypatch.setattr(measure, "wall_seconds", broken)
        broken()

    spoil(monkeypatch, fault)
    status, out, err = run(*TWO, "--m", "3,200,300")
    assert status == 1 and "left the GPU unusable" in err
    assert "x (2)" in out and "ended before 2 of its 12 cases" in out


def test_ctrl_c_keeps_the_earlier_figures(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    spoil(monkeypatch, interrupt)
    status, out, _ = run(*TWO, "--json")
    assert status == 130 and sum(case["correct"] for case in json.loads(out)["cases"]) == 6


def test_a_failure_of_explain_keeps_the_time(monkeypatch):
    monkeypatch.setattr(layers, "explain_layer", broken)
    case = run_json(*TWO)["cases"][0]
    assert case["microseconds"] > 0 and case["absent"] == {"explain": "no kernel"}


def test_rivals_take_part(monkeypatch):
    def load(_, w, pair):
        return lambda x: timing.Contender(lambda values: x.float() @ values.T, [w.dequantize()])

    monkeypatch.setattr(rivals, "DEVICE_TYPE", "cpu")
    present = rivals.Rival("Rival", "math", "rival", lambda pair: pair.w.format == "nvfp4", load)
    monkeypatch.setattr(rivals, "RIVALS", [present, present._replace(name="No", module="no_rival")])
    result = run_json(*TWO)
    nvfp4, int8 = result["cases"][:2]
    assert (list(nvfp4["baselines"]), list(nvfp4["absent"])) == (["bf16 linear", "Rival"], ["No"])
    assert (list(int8["baselines"]), int8["absent"]) == (["bf16 linear"], {})
    assert {row["format"] for row in result["summary"] if row["baseline"] == "Rival"} == {"nvfp4"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--shapes models --plot speed.png", "--plot does not apply"),
        ("--shapes models --groups decode", "--groups does not apply"),
        ("--shapes models --compiled", "--compiled does not apply"),
        ("--shapes models:", "takes a list"),
        ("--shapes models:12", "got '12'"),
        ("--shapes models:8x48 --formats q4_k", "q4_k can hold"),
        ("--seed 1", "--seed needs"),
    ],
)
def test_bad_input(options, expected):
    assert expected in refusal("bench", "--device", "cpu", *options.split())


def test_a_graph_holds_whole_cycles_unless_one_is_too_long():
    assert [timing.THOROUGH.calls(once, 7) for once in (1e-5, 1.0)] == [203, 21]
    light = timing.Effort(sample_seconds=1e-3, fewest_calls=1, longest_cycle_seconds=4e-3)
    assert [light.calls(once, 23) for once in (1e-4, 3e-4, 1.0)] == [23, 4, 1]


@pytest.fixture
def every_pair(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location("every_pair", ROOT / "bench/every_pair.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    monkeypatch.setattr(script.gc, "freeze", lambda: None)

    def main(options):
        file = tmp_path / "pairs.json"
        fixed = ["every_pair", "--size", "768", "--m", "2", "--json", str(file)]
        monkeypatch.setattr(sys, "argv", [*fixed, *options.split()])
        return script.main(), json.loads(file.read_text())

    return main


def test_every_pair_is_timed_and_right(every_pair, device, capsys):
    options = "--formats int4 --blocks 1x128 1x48 --activations fp32 int8"
    status, cases = every_pair(f"--device {device} {options}")
    assert status == 0 and len(cases) == 2 * (8 + 1)
    assert all(case["status"] == "right" and case["speed"] > 0 for case in cases)
    assert "of 18 timed cases" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("action", "expected"),
    [(broken, "failed"), (torch.neg, "wrong"), (lambda out: out * math.nan, "wrong")],
)
def test_one_bad_pair_loses_no_other(every_pair, monkeypatch, action, expected):
    linear = tb.linear

    def spoiled(x, w, **options):
        out = linear(x, w, **options)
        return action(out) if x.dtype == torch.bfloat16 else out

    monkeypatch.setattr(tb, "linear", spoiled)
    options = "--device cpu --formats q4_0 --layouts packed --activations bf16 fp32"
    status, cases = every_pair(options)
    assert status == 1 and [case["status"] for case in cases] == [expected, "right"]
