"""`tune`. Where the outcome matters, a made-up clock gives each choice its time."""

import itertools
import json

import pytest
import torch

import tightbit as tb
from support.comparisons import assert_same_bits
from support.tuning_support import force, plan, winner
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._tuning import search, timing

pytestmark = pytest.mark.usefixtures("tuning_file", "short_timings")

N, K = 136, 512


@pytest.fixture
def w():
    return tb.pack(tb.quantize(torch.randn(N, K), "int8"))


@pytest.fixture
def x(w):
    x = torch.randn(2, K, dtype=torch.bfloat16)
    assert not plan(x, w).choices[1].generic, "these tests need a second tuned choice"
    return x


class Clock:
    """A call takes `cost(index)` milliseconds, and its output passes through `damage`."""

    def __init__(self):
        self.now = 0.0
        self.calls = []
        self.cost = lambda index: 10
        self.damage = lambda index, out: out

    def run_choice(self, arguments, index):
        self.calls.append(index)
        self.now += self.cost(index) / 1e3
        return self.damage(index, explain.run_choice(arguments, index))

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch, short_timings):
    clock = Clock()
    monkeypatch.setattr(timing, "REPEATS", 11)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(search, "run_choice", clock.run_choice)
    return clock


@pytest.mark.parametrize("format", tb.formats())
def test_every_format_tunes_and_linear_follows(device, format):
    q = tb.quantize(torch.randn(N, K).to(device), format)
    for w, activations in [(tb.pack(q), None), (q, "int8")]:
        results = tb.tune(w, [40, 2, 33], activations=activations)
        assert [result.batch_size for result in results] == [2, 40]
        for result in results:
            x = torch.randn(result.batch_size, K).to(device, torch.bfloat16)
            found = plan(x, w, activations=activations)
            assert (result.untuned, result.chosen) == (found.choices[0], found.explanation())
            assert 0 < result.seconds <= result.untuned_seconds
            arguments = op_arguments(x, w, activations=activations)
            expected = explain.run_choice(arguments, found.measured or 0)
            assert_same_bits(tb.linear(x, w, activations=activations), expected)


@pytest.mark.filterwarnings("error:tightbit")
@pytest.mark.parametrize("activations", [None, "fp8_e4m3"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_no_sound_choice_is_taken_for_wrong(backend, activations, dtype):
    values = torch.randn(N, 2048) * torch.logspace(-3, 1, N)[:, None]
    values[3], values[5, 7] = 0, torch.nan
    w = tb.pack(tb.quantize(values.to(backend.device), "fp8_e4m3"), activations=activations)
    results = tb.tune(w, [1, 70], dtype=dtype, activations=activations)
    assert results[0].candidates > 1


def test_a_clear_winner_is_used_and_saved(clock, x, w, tuning_file):
    clock.cost = lambda index: 8 if index == 1 else 10
    (result,) = tb.tune(w, [2])
    assert (result.untuned_seconds, result.seconds) == pytest.approx((0.010, 0.008))
    assert result.chosen.measured and plan(x, w).measured == 1
    (entry,) = json.loads(tuning_file.read_text())["entries"]
    assert (entry["kernel"], entry["configuration"]) == winner(result.chosen)


def test_a_small_gain_leaves_the_default_and_drops_an_earlier_winner(clock, x, w, tuning_file):
    force(x, w)
    clock.cost = lambda index: 10 if index else 10.2
    (result,) = tb.tune(w, [2])
    assert result.chosen == result.untuned == tb.explain(x, w) and not result.chosen.measured
    assert result.seconds == result.untuned_seconds
    assert json.loads(tuning_file.read_text())["entries"] == []


def test_a_gain_within_the_noise_leaves_the_default(clock, x, w):
    noisy = itertools.cycle([10, 10, 14])
    clock.cost = lambda index: next(noisy) if index == 1 else 12
    assert not tb.tune(w, [2])[0].chosen.measured


def test_hopeless_and_generic_choices_get_no_time(clock, x, w):
    clock.cost = lambda index: 50 if index == 1 else 10
    tb.tune(w, [2])
    choices = plan(x, w).choices
    assert clock.calls.count(1) == 2 < clock.calls.count(0)
    assert choices[-1].generic and len(choices) - 1 not in clock.calls


@pytest.mark.parametrize("sound_calls", [0, 3])
@pytest.mark.parametrize("error", [2.0, torch.nan])
def test_a_fast_but_wrong_choice_never_wins(clock, x, w, sound_calls, error):
    def damage(index, out):
        if index == 1 and clock.calls.count(1) > sound_calls:
            out[-1, -1] += error
        return out

    clock.cost, clock.damage = lambda index: 6 if index == 1 else 10, damage
    with pytest.warns(RuntimeWarning, match="differs from the default's"):
        assert not tb.tune(w, [2])[0].chosen.measured


def test_a_choice_without_memory_is_passed_over(clock, x, w):
    def damage(index, out):
        if index == 1:
            raise torch.OutOfMemoryError
        return out

    clock.damage = damage
    assert not tb.tune(w, [2])[0].chosen.measured


def test_inputs_may_come_quantized(clock):
    w, x = (tb.quantize(torch.randn(rows, K), "int8") for rows in (N, 2))
    clock.cost = lambda index: 8 if index == 1 else 10
    search.tune_inputs([x], w, out_dtype=torch.float16)
    assert plan(x, w, out_dtype=torch.float16).measured == 1


def test_it_leaves_the_random_state_alone_and_runs_in_inference_mode(device):
    with torch.inference_mode():
        w = tb.pack(tb.quantize(torch.randn(N, K).to(device), "int8"))
        torch.manual_seed(1)
        expected = torch.rand(4, device=device)
        torch.manual_seed(1)
        assert len(tb.tune(w, range(1, 3))) == 2
        assert torch.equal(torch.rand(4, device=device), expected)


def test_nothing_else_tunes(w, x, tuning_file):
    tb.linear(x, w)
    assert not tb.explain(x, w).measured and not tuning_file.parent.exists()


def test_an_empty_weight_has_nothing_to_tune():
    assert tb.tune(tb.quantize(torch.ones(0, K), "int8"), [1]) == []


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"w": torch.ones(4, 4)}, TypeError, "w must be a QuantizedTensor, .* got Tensor"),
        ({"w": tb.quantize(torch.ones(2, 4, 4), "int8")}, ValueError, r"2-D.*\[2, 4, 4\]"),
        ({"batch_sizes": 8}, TypeError, "batch_sizes .* got 8"),
        ({"batch_sizes": [1.5]}, TypeError, r"batch_sizes .* got \[1.5\]"),
        ({"batch_sizes": []}, ValueError, r"batch_sizes .* got \[\]"),
        ({"batch_sizes": [4, 0]}, ValueError, r"positive .* got \[4, 0\]"),
        ({"dtype": torch.int8}, ValueError, "dtype must be .* got torch.int8"),
        ({"activations": "int9"}, ValueError, "activations must be .* got 'int9'"),
        ({"activation_block": "row"}, ValueError, "activations=None"),
    ],
)
def test_bad_arguments(w, arguments, error, words):
    with pytest.raises(error, match=f"^tightbit.tune: .*{words}"):
        tb.tune(**{"w": w, "batch_sizes": [1], **arguments})


@pytest.mark.gpu
def test_it_raises_during_capture_and_a_tuned_call_is_captured(w, x):
    x, w = x.cuda(), w.to("cuda")
    force(x, w, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match=r"tightbit\.tune: .* captured"):
            tb.tune(w, [2])
        out = tb.linear(x, w)
    graph.replay()
    assert_same_bits(out, explain.run_choice(op_arguments(x, w), 1))
