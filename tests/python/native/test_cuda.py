"""Streams, graphs and devices."""

import itertools

import pytest
import torch

import tightbit as tb
from support import samples
from support.comparisons import (
    assert_product,
    assert_same_bits,
    assert_same_leaves,
    assert_same_quantized,
)

DELAY_CYCLES = 20_000_000


def every_op(device):
    """A function of a [M, 384] input that runs each op, and returns all that they give."""
    int8 = samples.operand("int8+zp", (136, 384), device=device)
    fp8 = samples.operand("fp8_e4m3", (136, 384), (128, 128), device=device)
    packed_int8, packed_fp8 = tb.pack(int8, activations="int8"), tb.pack(fp8)
    square = tb.pack(samples.operand("int8", (384, 384), device=device), activations="int8")
    bias = torch.randn(136).to(device)
    nvfp4, mxfp4, int4 = (
        samples.operand(kind, (384, 384), (1, 128), device=device)
        for kind in ("nvfp4", "mxfp4", "int4+zp")
    )
    four_bit = [tb.pack(nvfp4), tb.pack(mxfp4), tb.pack(samples.with_column_order(int4))]
    packed_mxfp4 = tb.pack(mxfp4, activations="fp8_e4m3")
    q5_0 = samples.operand("q5_0", (136, 384), device=device)
    layer, table = tb.nn.Linear(q5_0, bias), tb.nn.Embedding(q5_0)

    def run(x):
        quantized = [
            tb.quantize(x, "fp8_e4m3", block=block)
            for block in ("tensor", "row", (1, 128), (128, 128), (3, 7))
        ]
        quantized += [tb.quantize(x, "int8", symmetric=False), tb.quantize(x, "int8", scale=0.1)]
        for format in ("int4", "nvfp4", "mxfp4", "mxfp8"):
            quantized[:0] = [tb.quantize(x, format, scale_rule=rule) for rule in ("absmax", "mse")]
        quantized[:0] = [
            tb.rms_norm_quantize(x, x[0], "int8", residual=x)[0],
            tb.rms_norm_quantize(x, x[0], "fp8_e4m3", block="tensor"),
            tb.silu_mul_quantize(x, x, "fp8_e4m3", block=(1, 128)),
        ]
        quantized[:0] = [tb.quantize(x, "q8_0"), tb.quantize(x[:, :256], "q4_k")]
        chained = x
        for weight in four_bit:
            chained = tb.linear(chained, weight) / 16
        for _ in range(3):
            chained = tb.linear(tb.linear(chained, square, activations="int8") / 16, square) / 16
        return [
            tb.cast(x, torch.float8_e5m2),
            *(q.data for q in quantized),
            *(q.dequantize() for q in quantized),
            tb.linear(x, packed_int8, bias, activations="int8"),
            tb.linear(x, fp8, activations="fp8_e4m3"),
            tb.linear(x, packed_fp8, bias),
            tb.linear(quantized[-2], int8),
            tb.linear(x.float(), packed_int8),
            tb.linear(x, packed_mxfp4, activations="fp8_e4m3"),
            tb.linear(x, nvfp4, activations="nvfp4"),
            tb.linear(x, q5_0),
            layer(x),
            table((x[:, 0] > 0).long()),
            layer.weight.unpack().data,
            packed_int8.unpack().data,
            four_bit[0].unpack().scale,
            chained,
        ]

    return run


def fresh_input(m):
    return torch.randn(m, 384, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize("m", [2, 200])
def test_graphs_replay_with_fresh_input(gpu_backend, m):
    run, x = every_op("cuda"), fresh_input(m)
    graph = torch.cuda.CUDAGraph()
    # No warm-up: the first launch of a kernel must be capturable too.
    with torch.cuda.graph(graph):
        outputs = run(x)
    for _ in range(3):
        x.copy_(fresh_input(m))
        graph.replay()
        assert_same_leaves(outputs, run(x))


@pytest.mark.parametrize("m", [2, 200])
def test_work_runs_on_the_callers_stream(gpu_backend, m):
    run, values = every_op("cuda"), fresh_input(m)
    expected = run(values)
    x = torch.zeros_like(values)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        # Fills this stream's memory pool, because a new allocation could wait for the device.
        run(x)
        torch.cuda._sleep(DELAY_CYCLES)
        x.copy_(values)
        outputs = run(x)
    side.synchronize()
    assert_same_leaves(outputs, expected)


def test_streams_share_no_state(gpu_backend):
    run = every_op("cuda")
    inputs = [fresh_input(m) for m in (2, 2, 200, 200)]
    expected = [run(x) for x in inputs]
    torch.cuda.synchronize()
    outputs = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY_CYCLES)
            outputs.append(run(x))
    torch.cuda.synchronize()
    for pair in zip(outputs, expected, strict=True):
        assert_same_leaves(*pair)


@pytest.mark.gpu
def test_pack_raises_during_capture():
    w = samples.operand("int8", (16, 32), device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        w.dequantize()
        with pytest.raises((RuntimeError, ValueError), match=r"tightbit\.pack.*graph"):
            tb.pack(w)
    assert_same_bits(tb.pack(w).unpack().data, w.data)


@pytest.mark.gpu
@pytest.mark.parametrize("format", tb.formats())
def test_a_packed_weight_moves_between_devices(format):
    w = samples.operand(format, (77, 768), (1, 128))
    on_gpu = tb.pack(w).to("cuda")
    on_cpu = on_gpu.to("cpu")
    assert_same_quantized(on_cpu.unpack(), w)
    for m, kind in itertools.product((1, 3, 40), (torch.float32, torch.bfloat16, "int8")):
        x = samples.operand(kind, (m, 768), (1, 128))
        for packed in (on_gpu, on_cpu):
            here = x.to(packed.device)
            out = tb.linear(here, packed, out_dtype=torch.float32)
            assert_product(out, here, w.to(packed.device), context=(packed, m, kind))


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    w = samples.operand("int8", (16, 32))
    x = torch.ones(2, 32)
    calls = [
        lambda: tb.linear(x.cuda(), w),
        lambda: tb.linear(x.cuda(), tb.pack(w)),
        lambda: tb.linear(x, tb.pack(w.to("cuda"))),
        lambda: tb.linear(x.cuda(), w.to("cuda"), torch.ones(16)),
        lambda: tb.quantize(x.cuda(), "int8", scale=torch.ones(1)),
        lambda: samples.with_fields(w, scale=w.scale.cuda()),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"(?i)tightbit\.(?=.*cpu)(?=.*cuda)"):
            call()


@pytest.mark.gpu
def test_work_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, results = fresh_input(5), []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(0)
        results.append(every_op(device)(x.to(device)))
        assert torch.cuda.current_device() == 0
    assert_same_leaves(*results)


@pytest.mark.parametrize(
    ("format", "activations"),
    [("int4", None), ("q4_k", None), ("int8", None), ("mxfp4", "fp8_e4m3"), ("int8", "int8")],
)
def test_large_products_overlap_in_a_graph(gpu_backend, format, activations):
    """Each starts while the last one runs, on a weight that no cache holds."""
    w = tb.quantize(torch.randn(4096, 4096, device="cuda"), format)
    weights = [tb.pack(w, activations=activations) for _ in range(12)]
    for m in (16, 1024):
        x = torch.randn(m, 4096, device="cuda").bfloat16()
        x = x if activations is None else tb.quantize(x, activations)
        expected = tb.linear(x, weights[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [tb.linear(x, weight) for weight in weights]
        for _ in range(20):
            graph.replay()
        assert all(torch.equal(out, expected) for out in outputs)
