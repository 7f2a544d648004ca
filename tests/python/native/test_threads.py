"""Calls from many threads at once, on a GPU each in its own stream, give a lone call's bits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

import tightbit as tb
from support import samples, views
from support.comparisons import assert_same_leaves

THREADS = 8


def at_once(device, function, inputs):
    """`function` of each input, in threads that start together and have made no call before."""
    start = threading.Barrier(len(inputs))

    def run(given):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            start.wait(timeout=60)
            return function(given)

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(run, inputs))
    if device == "cuda":
        torch.cuda.synchronize()
    return results


def test_every_op_on_shared_weights(backend):
    packed = views.weights(backend.device)
    inputs = [views.tensors(m, backend.device) for m in (3, 70) * (THREADS // 2)]

    def run(tensors):
        return [calls(tensors.get, packed) for calls in views.CALLS]

    assert_same_leaves(at_once(backend.device, run, inputs), list(map(run, inputs)))


def test_long_runs_of_products_on_one_weight(device):
    """These are long enough for a CPU to divide among its workers, and for a GPU to split K."""
    n, k = (136, 576) if device == "cpu" else (1024, 8192)
    w = tb.pack(samples.operand("int8", (n, k), device=device), activations="int8")
    inputs = [torch.randn(m, k).to(device, torch.bfloat16) for m in (1, 70, 3, 33) * (THREADS // 4)]

    def run(x):
        return [tb.linear(x, w, activations=name) for name in ("int8", None) * 10]

    assert_same_leaves(at_once(device, run, inputs), list(map(run, inputs)))


def test_packing_while_others_multiply(device):
    x = torch.randn(5, 512).to(device, torch.bfloat16)
    formats = ("int8", "fp8_e4m3", "int4+zp", "nvfp4", "mxfp4", "mxfp8", "q4_k", "q5_0")
    weights = [samples.operand(name, (136, 512), (1, 128), device=device) for name in formats]

    def run(w):
        return [(tb.linear(x, packed), packed.unpack()) for packed in map(tb.pack, [w] * 5)]

    assert_same_leaves(at_once(device, run, weights), list(map(run, weights)))
