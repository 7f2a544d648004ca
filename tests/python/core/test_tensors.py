"""QuantizedTensor and PackedWeight."""

import copy
import dataclasses
import itertools
import pickle
import re

import pytest
import torch
from torch.utils import _pytree as pytree

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits, assert_same_quantized, bits


def test_wraps_without_a_copy():
    data, scale = torch.zeros(4, 200, dtype=torch.uint8), torch.full((4, 2), torch.nan)
    q = tb.QuantizedTensor("fp8_e4m3", (4, 200), data, scale, block=(1, 128))
    assert q.data.data_ptr() == data.data_ptr() and q.scale is scale
    assert (q.shape, q.data.dtype, q.nbytes) == ((4, 200), torch.float8_e4m3fn, 832)
    assert "fp8_e4m3" in repr(q) and "200" in repr(q)


def test_both_are_immutable_pytrees():
    q = samples.operand("int8+zp", (6, 40), (2, 16), global_scale=True)
    for value in (q, tb.pack(q)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            value.block = "row"
        leaves, spec = pytree.tree_flatten(value)
        assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
        rebuilt = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec)))
        assert_same_quantized(rebuilt if value is q else rebuilt.unpack(), q)


@pytest.mark.parametrize("block", ["tensor", "row", (1, 32), (4, 16)])
def test_shards_join_to_the_whole(block):
    q = samples.operand("int8+zp", (2, 8, 64), block, global_scale=True)
    for dim in (0, 1, -1):
        parts = [q.shard(dim, rank, 2).dequantize() for rank in range(2)]
        assert_same_bits(torch.cat(parts, dim), q.dequantize(), dim)


@pytest.mark.parametrize("kind", ["int4+zp", "nvfp4", "mxfp4", "mxfp8"])
def test_low_bit_shards_join_to_the_whole(kind):
    for block, dim in itertools.product(["row", (1, 32)], (0, 1, -1)):
        q = samples.operand(kind, (2, 8, 64), block, global_scale=True)
        parts = [q.shard(dim, rank, 2).dequantize() for rank in range(2)]
        assert_same_bits(torch.cat(parts, dim), q.dequantize(), dim)


@pytest.mark.parametrize(
    ("kind", "columns", "block"),
    [("int8", 384, (1, 128)), ("int4", 6, "row"), ("int4", 6, (1, 3)), ("mxfp4", 32, (1, 32))],
)
def test_a_shard_never_splits_a_block_or_a_byte(kind, columns, block):
    with pytest.raises(ValueError, match=f"whole blocks.*{kind}"):
        samples.operand(kind, (4, columns), block).shard(1, 0, 2)


@pytest.mark.parametrize("format", ["fp8_e4m3", "int4", "nvfp4", "q4_k"])
def test_dequantize_fills_out(device, format):
    stored = tb.quantize(torch.randn(2, 3, 512, device=device), format)
    tensors = [stored, samples.with_column_order(stored)] if format == "int4" else [stored]
    for q, dtype in itertools.product(tensors, [torch.float32, torch.bfloat16]):
        frame = torch.full((3, 4, 1030), 7.0, dtype=dtype, device=device)
        for out in (
            frame[1:, 1:, 3:515],
            frame[:2, :3, :1024:2],
            frame[:, :2, :512].swapaxes(0, 1),
        ):
            assert q.dequantize(dtype, out=out) is out
            assert_same_bits(out, q.dequantize(dtype))
            out.fill_(7.0)
            assert frame.eq(7.0).all()


def test_dequantize_refuses_a_bad_out(device):
    memory = torch.ones(6, 64, device=device)
    codes = torch.ones(2, 64, dtype=torch.int8, device=device)
    q = tb.QuantizedTensor("int8", (2, 64), codes, memory[:2, :1])
    for out, message in [
        (memory[2:4].half(), "out must be torch.float32"),
        (memory[2:], r"out must have shape \[2, 64\], got \[4, 64\]"),
        (memory[2:4].to("meta"), "out must be on"),
        (memory[2].expand(2, 64), "must not overlap"),
        (memory[2:4].clone().requires_grad_(), "must not require a gradient"),
        (memory[1:3], "must not share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            q.dequantize(out=out)
    with pytest.raises(TypeError, match="out must be a tensor"):
        q.dequantize(out=[])
    assert memory.eq(1).all()
    assert q.dequantize(out=memory[2:4]).eq(1).all()


def test_autograd_notices_that_dequantize_overwrote_a_saved_tensor():
    q, out = tb.quantize(torch.randn(2, 8), "int8"), torch.zeros(2, 8)
    loss = (torch.ones(2, 8, requires_grad=True) * out).sum()
    q.dequantize(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_column_order(device):
    stored = samples.operand("int4+zp", (2, 6, 64), (1, 32), device=device)
    q = samples.with_column_order(stored)
    assert_same_bits(q.dequantize()[..., q.column_order], stored.dequantize())
    assert_same_bits(q.shard(1, 1, 2).dequantize(), q.dequantize()[:, 3:])
    assert_same_quantized(pickle.loads(pickle.dumps(q)), q)
    with pytest.raises(ValueError, match="column_order"):
        q.shard(2, 0, 2)


@pytest.mark.parametrize("kind", ["int8", "int8+zp", "fp8_e4m3", "fp8_e5m2fnuz"])
def test_packing_is_lossless(backend, kind):
    shapes = [(1, 1), (15, 200), (64, 128), (257, 576), (0, 16), (16, 0)]
    blocks = itertools.cycle(["row", "tensor", (1, 128), (128, 128), (3, 7)])
    views = itertools.cycle(samples.VIEWS[1:])
    for shape, activations in itertools.product(shapes, [None, "int8", "fp8_e4m3"]):
        q = samples.operand(kind, shape, next(blocks), global_scale=activations is None)
        q = samples.with_fields(q, data=torch.randint(256, shape, dtype=torch.uint8))
        on_device = q.to(backend.device)
        for source in (on_device, samples.operand_view(on_device, next(views))):
            packed = tb.pack(source, activations=activations)
            assert (packed.format, packed.shape, packed.block) == (q.format, q.shape, q.block)
            unpacked = packed.unpack()
            assert_same_quantized(unpacked, q, f"{packed} {activations}")
            assert torch.equal(bits(unpacked.data).cpu(), bits(q.data))


@pytest.mark.parametrize("kind", ["int4", "int4+zp", "nvfp4", "mxfp4", "mxfp8"])
def test_low_bit_packing_is_lossless(backend, kind):
    shapes = [(1, 32), (15, 96), (64, 128), (257, 576), (0, 32), (16, 0)]
    shapes += {"int4": [(3, 2), (70, 202)], "nvfp4": [(3, 16), (70, 208)]}.get(kind, [])
    blocks = itertools.cycle([(1, 128), (1, 32), "row", (1, 64), "tensor", (1, 256), (3, 7)])
    views = itertools.cycle(samples.VIEWS[1:])
    for shape, activations in itertools.product(shapes, [None, "int8", "fp8_e4m3"]):
        usual = samples.operand(kind, shape, next(blocks), global_scale=activations is None)
        any_bytes = pytree.tree_map(
            lambda t: torch.randint(256, t.shape).byte() if t.dtype == torch.uint8 else t, usual
        )
        if kind == "int4":
            any_bytes = samples.with_column_order(any_bytes)
        for q in (usual, any_bytes):
            on_device = q.to(backend.device)
            for source in (on_device, samples.operand_view(on_device, next(views))):
                packed = tb.pack(source, activations=activations)
                assert (packed.format, packed.shape, packed.block) == (q.format, q.shape, q.block)
                assert_same_quantized(packed.unpack(), q, f"{packed} {activations}")


def test_packing_adds_at_most_a_tenth(device):
    formats = ["int8", "fp8_e4m3", "int4", "int4+zp", *oracle.FIXED_BLOCKS]
    for kind, shape in itertools.product(formats, [(192, 576), (576, 1536), (64, 2880)]):
        q = samples.operand(kind, shape, (1, 128) if "int4" in kind else "row", device=device)
        for activations in (None, "int8", "fp8_e4m3"):
            assert tb.pack(q, activations=activations).nbytes <= 1.1 * q.nbytes, (
                f"{q} {activations}"
            )


def test_a_packed_weight_owns_its_bytes(device):
    q = samples.operand("int8", (8, 32), device=device)
    packed, x = tb.pack(q), torch.randn(2, 32).to(device)
    before = tb.linear(x, packed)
    for tensor in pytree.tree_leaves((q, packed.unpack())):
        tensor.zero_()
    assert_same_bits(tb.linear(x, packed), before)


@pytest.mark.parametrize("kind", ["int8+zp", "fp8_e4m3", "int4+zp", "nvfp4", "mxfp8"])
def test_packed_weights_move_copy_and_pickle(device, kind):
    q, x = samples.operand(kind, (20, 64)), torch.randn(3, 64).to(device)
    packed = tb.pack(q, activations="int8").to(device)
    for other in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert other.device.type == device
        assert_same_quantized(other.to("cpu").unpack(), q)
        assert_product(tb.linear(x, other), x, q.to(device))


def test_a_foreign_or_short_packed_buffer_is_refused():
    packed = tb.pack(samples.operand("int8", (8, 32)))
    own = int(re.search(r"layout_id=(\d+)", packed._layout.descriptor)[1])
    descriptor = packed._layout.descriptor.replace(f"={own}", f"={own + (1 << 16)}")
    foreign = tb.PackedWeight(packed._buffer, packed._layout._replace(descriptor=descriptor))
    with pytest.raises(ValueError, match=f"layout id {own + (1 << 16)}"):
        tb.linear(torch.ones(1, 32), foreign)
    with pytest.raises(ValueError, match="got 64"):
        tb.linear(torch.ones(1, 32), tb.PackedWeight(packed._buffer[:64], packed._layout))


@pytest.mark.parametrize("format", oracle.EIGHT_BIT)
def test_a_round_trip_is_within_half_a_step(format):
    x = torch.randn(16, 256)
    q = tb.quantize(x, format)
    if format == "int8":
        step = q.scale
    else:
        step = x.abs() * oracle.epsilon(format) + q.scale * oracle.code_values(format)[1]
    assert ((q.dequantize() - x).abs() <= step / 2 + x.abs() * 2.0**-22).all()
