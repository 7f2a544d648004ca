"""Packing, joining and cutting stacks of experts."""

import pickle

import pytest
import torch

import tightbit as tb
from support import samples
from support.comparisons import assert_same_bits, assert_same_quantized
from support.experts import stack_of
from tightbit._core.stacks import join_gate_and_up, matrix_of, select_experts, stack


@pytest.mark.parametrize("experts", [1, 3])
@pytest.mark.parametrize("format", tb.formats())
def test_a_packed_stack_unpacks_to_the_same_bytes(backend, format, experts):
    w = tb.quantize(samples.varied((experts, 70, 256)).to(backend.device), format)
    packed = tb.pack(w)
    assert packed.shape == w.shape
    assert_same_quantized(packed.unpack(), w)


@pytest.mark.parametrize("shape", [(), (1, 1, 1), (3, 1, 1), (40, 1), (1, 40, 1), (3, 40, 1)])
def test_global_scales_keep_their_shape(device, shape):
    w = tb.quantize(torch.randn(3, 40, 64), "nvfp4")
    w = samples.with_fields(w, global_scale=torch.rand(shape) + 1).to(device)
    assert_same_quantized(tb.pack(w).unpack(), w)


@pytest.mark.parametrize("block", ["tensor", (128, 128), (1, 32), (200, 256)])
def test_blocks_and_zero_points_survive_packing_and_pickling(device, block):
    w = tb.quantize(samples.varied((3, 200, 256)), "int8", block=block, symmetric=False).to(device)
    assert_same_quantized(pickle.loads(pickle.dumps(tb.pack(w))).unpack(), w)


def test_each_expert_may_have_a_column_order(device):
    matrices = [samples.with_column_order(tb.quantize(m, "int4")) for m in torch.randn(4, 8, 256)]
    w = stack(matrices, 4).to(device)
    assert_same_bits(w.dequantize(), torch.stack([m.dequantize() for m in matrices]))
    assert_same_quantized(tb.pack(w).unpack(), w)
    assert_same_bits(w.shard(0, 1, 2).dequantize(), w.dequantize()[2:])
    w.column_order[3, 0] = w.column_order[3, 1]
    with pytest.raises(ValueError, match="must be a permutation"):
        tb.pack(w)


@pytest.mark.parametrize(
    ("format", "block", "rows", "joined"),
    [
        ("nvfp4", None, 24, (1, 16)),
        ("fp8_e4m3", "tensor", 24, "row"),
        ("fp8_e4m3", (128, 128), 256, (128, 128)),
        ("fp8_e4m3", (128, 128), 192, (1, 128)),
        ("q4_k", None, 24, (1, 256)),
    ],
)
def test_gate_and_up_keep_their_own_scales(format, block, rows, joined):
    gate, up = (tb.quantize(torch.randn(rows, 256) * s, format, block=block) for s in (1, 10))
    w = stack([join_gate_and_up(gate, up)] * 2, 2)
    assert w.block == joined
    assert_same_bits(w.dequantize()[1], torch.cat([gate.dequantize(), up.dequantize()]))


def test_experts_are_selected_with_their_scales():
    w = stack_of("nvfp4", (5, 8, 32), global_scale=True)
    assert_same_bits(select_experts(w, [4, 1]).dequantize(), w.dequantize()[[4, 1]])
    assert_same_bits(matrix_of(w, 2).dequantize(), w.dequantize()[2])


def test_unlike_experts_are_refused():
    first, second = (tb.quantize(torch.randn(8, 32), name) for name in ("int8", "fp8_e4m3"))
    with pytest.raises(ValueError, match="experts 0 and 1 are quantized in different ways"):
        stack([first, second], 2)


@pytest.mark.parametrize("experts", [1, 2])
def test_a_stack_is_no_matrix(experts):
    packed = tb.pack(tb.quantize(torch.randn(experts, 8, 32), "int8"))
    with pytest.raises(ValueError, match="w must be 2-D"):
        tb.linear(torch.randn(1, 32), packed)
    with pytest.raises(ValueError, match="weight must be 2-D"):
        tb.nn.Linear(packed)
