"""`tightbit bench` on tiny shapes. Nothing here depends on how fast anything runs."""

import json
import math

import pytest
import torch

import tightbit as tb
from support import oracle
from support.cli_runner import refusal, run, run_json
from tightbit._tuning import timing
from tightbit.cli._bench import conversions, experts, ggml, plan, products, rivals
from tightbit.cli._bench.measure import Measurement
from tightbit.cli._bench.summary import summarize

CPU = torch.device("cpu")
TINY = ("bench", "--device", "cpu", "--shapes", "128x256")
INT8 = (*TINY, "--formats", "int8", "--activations", "int8", "--m", "4")


pytestmark = pytest.mark.usefixtures("short_timings")


def test_every_group_runs_and_is_right(device):
    result = run_json("bench", "--device", device, "--shapes", "256x512")
    cases = result["cases"]
    assert {case["group"] for case in cases} >= {"quantize", "dequantize", "decode", "prefill"}
    for case in cases:
        assert case["correct"] and case["microseconds"] > 0
        assert "its result was wrong" not in case["absent"].values()
        has_floor = case["m"] is None and not case["operands"].endswith("on one thread")
        assert ("copy floor" in case["baselines"]) == has_floor
        assert ("read floor" in case["baselines"]) == (case["group"] in ("decode", "mid"))
        assert ("bf16 linear" in case["baselines"]) == (case["kernel"] is not None)
    rows = {(row["group"], row["operands"], row["baseline"]) for row in result["summary"]}
    assert "_int_mm" in {baseline for *_, baseline in rows}
    assert ("quantize", "nvfp4 1x16 given global", "copy floor") in rows
    assert ("prefill", "fp4_gemm", "bf16 linear") in rows
    rounded = "int8" if device == "cpu" else "fp8 row"
    assert ("prefill", f"{rounded} x mxfp4 1x32", "bf16 linear") in rows
    assert ("decode", "bf16 x q6_k 1x256", "read floor") in rows
    assert (("decode", "int8 1x32 x q4_k 1x256", "read floor") in rows) == (device == "cpu")
    assert ("dequantize", "q4_k 1x256 to fp16", "copy floor") in rows
    assert all(("quantize", f"q8_0 1x32 from {view}", "aligned") in rows for view in plan.VIEWS)


@pytest.mark.parametrize(("view", "row_stride"), [("x[:, 1:-15]", 80), ("x[1:-15]", 64)])
def test_misaligned_inputs_are_what_their_names_say(view, row_stride):
    x = torch.randn(3, 64)
    moved = conversions._misaligned(x, view)
    assert torch.equal(moved, x) and (moved.storage_offset(), moved.stride(0)) == (1, row_stride)


def test_the_floor_counts_both_reads_for_a_chosen_global_scale(monkeypatch):
    moved, floor = [], conversions._copy_floor

    def spy(count, device):
        moved.append(count)
        return floor(count, device)

    monkeypatch.setattr(conversions, "_copy_floor", spy)
    run_json(*TINY, "--formats", "nvfp4", "--groups", "quantize,dequantize")
    floats, codes = 128 * 256 * 2, 128 * (128 + 16) + 4
    assert moved == [floats + codes, 2 * floats + codes, *[floats + codes] * 4]


def test_the_floor_counts_what_a_producer_moves(monkeypatch):
    moved, floor = [], conversions._copy_floor
    monkeypatch.setattr(conversions, "_copy_floor", lambda n, on: moved.append(n) or floor(n, on))
    cases = run_json(*TINY, "--formats", "int8", "--groups", "quantize", "--blocks", "row")["cases"]
    floats, codes = 128 * 256 * 2, 128 * (256 + 4)
    assert dict(zip((case["operands"] for case in cases), moved, strict=True)) == {
        "int8 row": floats + codes,
        "rms_norm to int8 row": floats + codes,
        "add, rms_norm to int8 row": 3 * floats + codes,
        "silu_mul to int8 row": 2 * floats + codes,
    }


def test_the_compiled_peers_are_right(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    cases = run_json(*TINY, "--compiled")["cases"]
    assert len(cases) == 10
    assert all(case["correct"] and "torch.compile" in case["baselines"] for case in cases)
    assert "quantization to FP8" in refusal(*TINY, "--compiled", "--formats", "int8")


def test_default_formats_that_cannot_hold_a_shape_are_left_out():
    cases = run_json(*TINY[:3], "--shapes", "8x48", "--groups", "dequantize")["cases"]
    assert {case["format"] for case in cases} == {"fp8_e4m3", "int8", "int4", "nf4", "nvfp4"}


def test_odd_shapes_and_other_formats():
    cases = run_json(*TINY[:3], "--shapes", "300x77,1x1", "--formats", "fp8_e5m2")["cases"]
    assert {tuple(case["shape"]) for case in cases} == {(300, 77), (1, 1)}
    assert all(case["correct"] and case["format"] == "fp8_e5m2" for case in cases)


def test_filters_select_only_what_they_name():
    (case,) = run_json(*TINY, "--m", "3", "--blocks", "128x128", "--activations", "fp8_e4m3")[
        "cases"
    ]
    assert (case["m"], case["block"], case["activation_block"]) == (3, "128x128", "1x128")
    assert "_scaled_mm" in case["absent"]


def test_table_and_plot(tmp_path):
    status, out, err = run(*INT8, "--plot", tmp_path / "speed.png")
    assert (status, err) == (0, "")
    assert all(text in out for text in ("128x256 M=4", "read floor", "_int_mm", "Summary"))
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_product_fails_the_run(monkeypatch):
    def wrong(x, w, **options):
        out = tb.linear(x, w, **options)
        out[-1, -1] += 2
        return out

    monkeypatch.setattr(products, "linear", wrong)
    status, out, err = run(*INT8)
    assert status == 1 and "WRONG" in out and "wrong results" in err


def test_a_wrong_conversion_fails_the_run(monkeypatch):
    right = plan.Operand.quantize

    def wrong(operand, values):
        codes = right(operand, values)
        if len(values) == 1024:  # Not the reference, which sees fewer rows.
            codes.data[-1, 0] ^= 1
        return codes

    monkeypatch.setattr(plan.Operand, "quantize", wrong)
    options = ("--shapes", "1024x32", "--formats", "int8", "--groups", "quantize,dequantize")
    status, out, _ = run(*TINY[:3], *options, "--json")
    cases = json.loads(out)["cases"]
    # The fused producers do not go through it.
    assert status == 1 and all(case["correct"] == (" to " in case["operands"]) for case in cases)


def broken(*arguments, **options):
    raise RuntimeError("not on this device\nand more")


@pytest.mark.parametrize(
    ("baseline", "reason"),
    [(broken, "not on this device"), (lambda a, b: a.int() @ b.int() * 2, "its result was wrong")],
)
def test_a_failing_peer_is_reported(monkeypatch, baseline, reason):
    monkeypatch.setattr(torch, "_int_mm", baseline)
    case = run_json(*INT8)["cases"][0]
    assert case["absent"] == {"_int_mm": reason} and "_int_mm" not in case["baselines"]


def expanding(factor):
    return lambda _, w, pair: (
        lambda x: timing.Contender(lambda values: x.float() @ values.T, [w.dequantize() * factor])
    )


@pytest.mark.parametrize(
    ("module", "load", "reason"),
    [
        ("math", expanding(1), None),
        ("math", expanding(2), "its result was wrong"),
        ("math", broken, "it could not take the weight: not on this device"),
        ("math", lambda *_: broken, "it failed: not on this device"),
        ("no_rival", broken, "it is not installed: pip install rival"),
        ("half_a_rival", broken, "it could not be imported: No module named 'its_other_half'"),
    ],
)
def test_a_rival_is_timed_or_its_absence_explained(monkeypatch, tmp_path, module, load, reason):
    (tmp_path / "half_a_rival.py").write_text("import its_other_half")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(rivals, "DEVICE_TYPE", "cpu")
    rival = rivals.Rival("Rival", module, "rival", lambda pair: pair.x is None, load)
    monkeypatch.setattr(rivals, "RIVALS", [rival])
    plain, rounded = run_json(*TINY, "--formats", "nvfp4", "--m", "4")["cases"][:2]
    assert plain["correct"] and plain["absent"].get("Rival") == reason
    assert ("Rival" in plain["baselines"]) == (reason is None)
    assert "Rival" not in rounded["baselines"] | rounded["absent"]


def beside_ggml(*formats):
    options = ("--formats", ",".join(formats), "--groups", "quantize,decode")
    cases = run_json(*TINY, *options)["cases"]
    assert all(case["correct"] for case in cases)
    return [case for case in cases if "ggml" in (*case["baselines"], *case["absent"])]


def test_a_missing_ggml_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("TIGHTBIT_GGML", str(tmp_path))
    cases = beside_ggml("q4_k")
    assert [case["m"] for case in cases] == [None, 1, 16]
    assert all(str(tmp_path) in case["absent"]["ggml"] for case in cases)
    assert [case["activations"] for case in cases] == [None, "int8", "int8"]


def test_ggml_agrees_on_every_format():
    if isinstance(reason := ggml.library(), str):
        pytest.skip(f"no ggml: {reason}")
    cases = beside_ggml(*oracle.GGUF)
    assert len(cases) == 3 * len(oracle.GGUF)
    assert [(case["operands"], case["absent"]) for case in cases if case["absent"]] == []


EXPERTS = ("bench", "--groups", "experts", "--shapes", "9x2x256x256", "--m", "1,20")


def test_blocks_of_experts_run_and_are_right(device):
    cases = run_json(*EXPERTS, "--device", device)["cases"]
    assert {(case["group"], case["m"]) for case in cases} == {("experts", 1), ("experts", 20)}
    for case in cases:
        assert case["correct"] and case["shape"] == [9, 2, 256, 256]
        assert "its result was wrong" not in case["absent"].values()
        assert {"read floor", "bf16 torch"} <= case["baselines"].keys()
        assert (experts.SKEWED in case["baselines"]) == (case["m"] > 1)


def test_a_wrong_expert_fails_the_run(monkeypatch):
    def shifted(x, gate_up, down, ids, weights, **options):
        return tb.moe(x, gate_up, down, (ids + 1) % 9, weights, **options)

    monkeypatch.setattr(experts, "moe", shifted)
    status, out, err = run(*EXPERTS, "--device", "cpu", "--formats", "fp8_e4m3", "--blocks", "row")
    assert status == 1 and "WRONG" in out and "TFLOPS" in out and "in 4 of 4 cases" in err


def test_a_failure_of_ours_keeps_the_earlier_results(monkeypatch):
    monkeypatch.setattr(products, "linear", broken)
    status, out, err = run(*TINY, "--formats", "int8", "--blocks", "row", "--json")
    assert {case["group"] for case in json.loads(out)["cases"]} == {"quantize", "dequantize"}
    assert status == 1
    assert err == "tightbit: decode bf16 x int8 row 128x256 M=1 failed: not on this device\n"


def test_calls_cycle_through_enough_distinct_copies():
    copies = timing.rotation(tb.pack(tb.quantize(torch.randn(64, 256), "int8")), CPU)
    assert sum(copy.nbytes for copy in copies) >= timing.ROTATED_BYTES["cpu"]
    seen = []
    contender = timing.Contender(lambda w: seen.append(w._buffer.data_ptr()), copies)
    for _ in range(len(copies)):
        contender.run(2)
    assert len(set(seen)) == len(copies) and seen[: len(copies)] == seen[len(copies) :]


def test_summary_is_the_geometric_mean_and_the_worst_case():
    pair = plan.pairs("int8", "cpu")[0]
    items = [
        Measurement(
            plan.Case("decode", pair, (8, 8), m), None, 1.0, True, {"baseline": seconds}, {}
        )
        for m, seconds in ((1, 8.0), (16, 0.5))
    ]
    (row,) = summarize(items, split_by_tokens=False)
    assert math.isclose(row.mean, 2) and (row.worst, row.worst_case) == (0.5, "8x8 M=16")
    assert [row.m for row in summarize(items, split_by_tokens=True)] == [[1], [16]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--formats int7", "got 'int7'"),
        ("--formats ,", "takes a list"),
        ("--groups decod", "'decod' selects nothing"),
        ("--groups prefill --m 1", "'prefill' selects nothing"),
        ("--blocks 64x64", "'64x64' selects nothing"),
        ("--formats int8 --activations fp8_e4m3", "the choice is bf16, int8"),
        ("--formats mxfp4 --shapes 8x48", "multiple of 32, got 48"),
        ("--groups experts,decode", "'decode' selects nothing"),
        ("--groups experts --shapes 64x64", "E x k x H x I"),
        ("--groups experts --shapes 2x3x64x64", "k at most E"),
        ("--groups experts --shapes 4x2x256x64 --formats q4_k", "multiples of 256"),
        ("--m 0", "got '0'"),
        ("--m 1.5", "got '1.5'"),
        ("--shapes 4096", "got '4096'"),
        ("--shapes 999999999x999999999", "allocate"),
        ("--threads 0", "--threads"),
        ("--device cuda:99", "got 'cuda:99'"),
        ("--plot speed.txt", "must end in .png"),
        ("--plot no/such/folder/speed.png", "cannot write the plot"),
    ],
)
def test_bad_input(options, expected):
    assert expected in refusal("bench", "--device", "cpu", *options.split())
