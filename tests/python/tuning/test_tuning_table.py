"""Which calls an entry of the tuning table reaches, and what they then run."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import tightbit as tb
from support.comparisons import assert_same_bits
from support.tuning_support import force, plan, slot, winner
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._native import targets
from tightbit._tuning import cache
from tightbit._tuning.cache import UNTUNED, Winner

pytestmark = pytest.mark.usefixtures("tuning_file")

N, K = 136, 1152


def weight(device="cpu", format="int8", shape=(N, K), **options):
    return tb.pack(tb.quantize(torch.randn(shape).to(device), format, **options))


def tokens(m, device="cpu", dtype=torch.bfloat16):
    return torch.randn(m, K).to(device, dtype)


def run(x, w, index, **options):
    return explain.run_choice(op_arguments(x, w, **options), index)


@pytest.mark.parametrize("m", [3, 24, 100])
def test_every_choice_can_win_and_then_runs(backend, m):
    x, w = tokens(m, backend.device), weight(backend.device)
    wide = {"out_dtype": torch.float32}
    choices = plan(x, w, **wide).choices
    assert not tb.explain(x, w, **wide).measured
    for index, choice in enumerate(choices):
        force(x, w, index, **wide)
        assert tb.explain(x, w, **wide) == replace(choice, measured=True)
        assert_same_bits(tb.linear(x, w, **wide), run(x, w, index, **wide))
        assert plan(x, w, **wide).choices == choices
    assert "chosen by tuning" in str(tb.explain(x, w, **wide))


def test_an_entry_runs_as_a_valid_choice_at_every_m_of_its_bucket(backend):
    w = weight(backend.device)
    for timed, others in [(8, (5, 7)), (17, (32,)), (64, (33, 50)), (256, (129, 200))]:
        x = tokens(timed, backend.device)
        for index, choice in enumerate(plan(x, w).choices):
            if choice.generic:
                continue
            force(x, w, index)
            for other in (tokens(m, backend.device) for m in others):
                found = plan(other, w)
                assert found.explanation().kernel == choice.kernel or found.measured is None
                assert_same_bits(tb.linear(other, w), run(other, w, found.measured or 0))


def test_tokens_follow_m():
    w = weight()
    choice = force(tokens(200), w, 0)
    assert tb.explain(tokens(150), w).measured
    assert tb.explain(tokens(150), w).kernel == choice.kernel


def test_an_entry_reaches_only_its_own_slot(device):
    x, w = tokens(200, device), weight(device)
    force(x, w)
    reached = [m for m in (1, 128, 129, 256, 257) if tb.explain(tokens(m, device), w).measured]
    assert reached == [129, 256]
    assert tb.explain(x.view(2, 100, K), weight(device), torch.ones(N, device=device)).measured
    others = [
        tb.explain(x.half(), w, out_dtype=torch.bfloat16),
        tb.explain(x, w, out_dtype=torch.float32),
        tb.explain(x, w, activations="int8"),
        tb.explain(x, w.unpack()),
        tb.explain(x, weight(device, "fp8_e4m3")),
        tb.explain(x, weight(device, block=(1, 128))),
        tb.explain(x, weight(device, symmetric=False)),
        tb.explain(x, weight(device, shape=(N + 1, K))),
        tb.explain(x[:, 128:], weight(device, shape=(N, K - 128))),
    ]
    assert [index for index, other in enumerate(others) if other.measured] == []


def test_calls_with_different_untuned_kernels_share_no_slot(backend):
    w, kernels = weight(backend.device), {}
    for x in (tokens(m, backend.device) for m in range(1, 70)):
        kernel = tb.explain(x, w).kernel
        assert kernels.setdefault(slot(x, w), kernel) == kernel


def test_rounding_on_the_fly_and_beforehand_share_a_slot(device):
    """Hopper's decode kernel repeats up to 16 tokens itself, and is then tuned apart."""
    x, w = tokens(17, device), weight(device)
    assert slot(x, w, activations="int8") == slot(tb.quantize(x, "int8"), w)
    assert slot(x, w, activations="int8") != slot(tb.quantize(x, "int8", block=(1, 128)), w)


def test_the_instruction_set_and_the_threads_are_part_of_the_slot():
    x, w, threads = tokens(4), weight(), torch.get_num_threads()
    force(x, w)
    for target in targets.usable_targets("cpu")[:-1]:
        with targets.capped("cpu", target):
            assert not tb.explain(x, w).measured
    try:
        torch.set_num_threads(threads + 1)
        assert not tb.explain(x, w).measured
    finally:
        torch.set_num_threads(threads)
    assert tb.explain(x, w).measured


def test_an_entry_that_cannot_run_is_ignored(device):
    x, w = tokens(4, device), weight(device)
    default, expected = tb.explain(x, w), tb.linear(x, w)
    for_integers = tb.explain(x, w, activations="int8")
    assert for_integers.kernel != default.kernel
    for entry in [
        winner(for_integers),
        Winner("no_such_kernel", default.configuration),
        Winner(default.kernel, "tokens=4 channels=7"),
        Winner(default.kernel, default.configuration + " warps=3"),
        Winner(default.kernel, "tokens=99999999999999999999"),
        Winner(default.kernel, ""),
    ]:
        force(x, w)
        cache.remember({slot(x, w): entry})
        assert tb.explain(x, w) == default
        assert_same_bits(tb.linear(x, w), expected)


def test_empty_products_share_no_entry(device):
    w = weight(device)
    force(tokens(1, device), w, 0)
    assert tb.linear(tokens(0, device), w).shape == (0, N)
    assert not tb.explain(tokens(0, device), w).measured


def test_compiled_and_exported_graphs_follow_later_tuning(device):
    layer = tb.nn.Linear(weight(device), activations=None)
    x = tokens(200, device, torch.float16)
    batch = {"input": {0: torch.export.Dim("batch")}}
    graphs = [
        torch.export.export(layer, (x[:3],), dynamic_shapes=batch).module(),
        torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True),
    ]
    before = [graph(x) for graph in graphs]
    force(x, layer.weight)
    expected = run(x, layer.weight, plan(x, layer.weight).measured)
    for graph, untuned in zip(graphs, before, strict=True):
        assert_same_bits(graph(x), expected)
        assert not torch.equal(untuned, expected)


def test_another_thread_may_tune_between_any_two_steps_of_a_call(device):
    """The choices need workspaces of different sizes."""
    x, w = tokens(3, device), weight(device, shape=(24, K))
    place, choices = slot(x, w), plan(x, w).choices
    assert len({choice.workspace_bytes for choice in choices}) > 1
    allowed = [run(x, w, index) for index in range(len(choices))]
    done = threading.Event()

    def retune():
        while not done.is_set():
            for entry in (*map(winner, choices), UNTUNED):
                torch.ops.tightbit._set_tuning(*place, *entry)

    with ThreadPoolExecutor(1) as pool:
        tuner = pool.submit(retune)
        try:
            outputs = [tb.linear(x, w) for _ in range(300)]
        finally:
            done.set()
        tuner.result()
    assert all(any(torch.equal(out, each) for each in allowed) for out in outputs)


def test_calls_of_one_shape_each_get_their_own_choice(backend):
    """A thread remembers its choices, but never one that is asked for by its index."""
    floats = torch.randn(40, 256).to(backend.device)
    weights = [tb.quantize(floats, "int8", block=block) for block in ("row", (1, 128), (1, 8))]
    weights += [tb.quantize(floats, "int8", symmetric=False), tb.quantize(floats, "nvfp4")]
    weights += [tb.pack(w) for w in weights]
    roundings = [{}, {"activations": "int8"}, {"activations": "fp8_e4m3"}]
    roundings += [{"activations": "int8", "activation_block": (1, 8)}]
    inputs = [floats[:m].to(dtype) for m in (1, 40) for dtype in (torch.bfloat16, torch.float32)]
    for w, x, options in itertools.product(weights, inputs, roundings):
        assert_same_bits(tb.linear(x, w, **options), run(x, w, 0, **options))
