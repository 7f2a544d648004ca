"""GGUF's blocks: conversions, packing, and the tensors that hold them."""

import copy
import itertools
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import tightbit as tb
from support import gguf_oracle, oracle, samples
from support.comparisons import assert_same_bits, assert_same_quantized
from tightbit._native import targets

RULES = ("absmax", "mse")

every_format = pytest.mark.parametrize("format", oracle.GGUF)


def depths(format):
    return (32, 96, 576, 2080) if gguf_oracle.LAYOUTS[format].values == 32 else (256, 768, 2304)


def arbitrary(format, shape, device):
    return tb.QuantizedTensor(format, shape, gguf_oracle.arbitrary_bytes(format, shape).to(device))


def plainest_quantize(x, format, rule):
    with targets.capped("cpu", "portable"):
        return tb.quantize(x.cpu(), format, scale_rule=rule)


def finite_edges(dtype):
    """A row for each kind of block that is not ordinary."""
    info, normal = torch.finfo(dtype), torch.randn(512)
    spike = torch.zeros(512).index_fill(0, torch.tensor([5, 300]), -3)
    rows = [
        *(
            normal * 2.0**exponent
            for exponent in (-140, -126, -100, -40, -24, -14, 12, 20, 60, 120)
        ),
        *(torch.full((512,), value) for value in (0.0, -0.0, 1.0, -2.5, info.max, info.tiny)),
        *(normal.abs(), -normal.abs(), normal + 100, normal.sign() * info.max, normal.sign()),
        *(spike, spike * 1000 + normal, normal * (torch.arange(512) // 16 % 3 == 0)),
        samples.small_integers((512,), 16) / 2,
        normal * torch.exp2(torch.arange(512) // 32 * -2.0),
    ]
    return torch.stack(rows).clamp(-info.max, info.max).to(dtype)


@every_format
def test_dequantize(backend, format):
    for rows, k in zip(itertools.cycle([(1,), (2, 3), (67,)]), depths(format)):
        shape = (*rows, k)
        data = gguf_oracle.finite_blocks(format, shape).to(backend.device)
        for factor in (None, torch.tensor(0.7), torch.randn(*rows, 1)):
            factor = None if factor is None else factor.to(backend.device)
            q = tb.QuantizedTensor(format, shape, data, global_scale=factor)
            for dtype in oracle.FLOATS:
                assert_same_bits(q.dequantize(dtype), oracle.dequantize(q, dtype), f"{q} {dtype}")


@every_format
def test_dequantize_takes_arbitrary_bytes(backend, format):
    q = arbitrary(format, (300, 512), backend.device)
    assert_same_bits(q.dequantize(), gguf_oracle.values(q.data, format))
    for dtype in oracle.FLOATS[1:]:
        assert_same_bits(q.dequantize(dtype), q.to("cpu").dequantize(dtype), dtype)


@every_format
def test_bytes_at_any_offset(backend, format):
    q = samples.operand(format, (5, 768), device=backend.device)
    expected = q.dequantize(torch.float16)
    views = [samples.as_view(q.data, kind) for kind in samples.VIEWS]
    for offset in range(17):
        space = samples.poisoned((q.nbytes + 16,), torch.uint8, backend.device)
        views.append(space[offset : offset + q.nbytes].view(q.data.shape).copy_(q.data))
    for data in views:
        moved, context = samples.with_fields(q, data=data), (data.storage_offset(), data.stride())
        assert_same_bits(moved.dequantize(torch.float16), expected, context)
        assert_same_quantized(tb.pack(moved).unpack(), q, context)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_q4_k_at_the_size_of_a_diffusion_layer(device, compiled):
    def decode(data):
        return tb.QuantizedTensor("q4_k", (18432, 3072), data).dequantize(torch.float16)

    part = samples.operand("q4_k", (9, 3072), device=device)
    data = part.data.repeat(2048, 1)
    assert data.shape == (18432, 1728)
    values = (torch.compile(decode, fullgraph=True) if compiled else decode)(data)
    assert values.shape == (18432, 3072)
    expected = oracle.dequantize(part, torch.float16)
    assert torch.equal(values.view(2048, 9, 3072), expected.expand(2048, 9, 3072))


@every_format
def test_quantize_gives_the_same_bytes_everywhere(backend, format):
    for rule, dtype in itertools.product(RULES, oracle.FLOATS):
        shapes = zip(itertools.cycle([(2, 3), (19,), ()]), depths(format))
        for x in (finite_edges(dtype), *(samples.varied((*rows, k), dtype) for rows, k in shapes)):
            q = tb.quantize(x.to(backend.device), format, scale_rule=rule)
            assert_same_quantized(q, plainest_quantize(x, format, rule), f"{rule} {dtype} {q}")


@every_format
def test_quantize_many_blocks(gpu_backend, format):
    x = samples.varied((1031, 1280), torch.bfloat16)
    for rule in RULES:
        q = tb.quantize(x.to(gpu_backend.device), format, scale_rule=rule)
        assert_same_quantized(q, tb.quantize(x, format, scale_rule=rule), rule)


@every_format
def test_quantize_takes_any_view(backend, format):
    for dtype in oracle.FLOATS:
        x = samples.varied((2, 5, 512), dtype).to(backend.device)
        dense = tb.quantize(x, format)
        for kind in samples.VIEWS:
            assert_same_quantized(tb.quantize(samples.as_view(x, kind), format), dense, kind)


@every_format
def test_finite_values_stay_finite_and_zeros_stay_zeros(device, format):
    for rule, dtype in itertools.product(RULES, oracle.FLOATS):
        x = finite_edges(dtype).to(device)
        values = tb.quantize(x, format, scale_rule=rule).dequantize(dtype)
        assert values.isfinite().all()
        assert not values[~x.any(1)].any()


@every_format
def test_nan_and_infinity_spoil_only_their_block(backend, format):
    width = gguf_oracle.LAYOUTS[format].values
    x = torch.randn(3, 768).to(backend.device)
    for rule, bad in itertools.product(RULES, (torch.nan, torch.inf, -torch.inf)):
        expected = tb.quantize(x, format, scale_rule=rule).dequantize()
        expected[1, 256 : 256 + width] = torch.nan
        spoiled = x.clone()
        spoiled[1, 275] = bad
        q = tb.quantize(spoiled, format, scale_rule=rule)
        assert_same_bits(q.dequantize(), expected, f"{rule} {bad}")
        assert_same_quantized(q, plainest_quantize(spoiled, format, rule), f"{rule} {bad}")


@every_format
def test_mse_is_no_worse(device, format):
    x = torch.randn(64, 1024).to(device)
    plain, searched = (tb.quantize(x, format, scale_rule=rule).dequantize() - x for rule in RULES)
    assert searched.norm() <= plain.norm()


@every_format
def test_empty(backend, format):
    for shape in [(0, 256), (3, 0), (0, 0), (2, 0, 512)]:
        q = tb.quantize(torch.empty(shape, device=backend.device), format)
        assert q.shape == q.dequantize().shape == shape and q.nbytes == 0
        if len(shape) == 2:
            assert_same_quantized(tb.pack(q).unpack(), q)


@every_format
def test_pack_is_lossless_on_arbitrary_bytes(backend, format):
    for n, k in zip((1, 65, 15, 136), itertools.cycle(depths(format))):
        q = arbitrary(format, (n, k), backend.device)
        scaled = samples.with_fields(q, global_scale=torch.randn(n, 1).to(backend.device))
        for weight, activations in itertools.product((q, scaled), (None, "int8")):
            assert_same_quantized(tb.pack(weight, activations=activations).unpack(), weight)


@every_format
def test_pack_adds_at_most_a_tenth(backend, format):
    shapes = [(576, 1536), (256, 4096)]
    if gguf_oracle.LAYOUTS[format].values == 32:
        shapes.append((192, 576))
    for shape, activations in itertools.product(shapes, (None, "int8")):
        q = samples.operand(format, shape, device=backend.device)
        assert tb.pack(q, activations=activations).nbytes <= 1.1 * q.nbytes, shape


@every_format
def test_fields_copies_and_pytrees(device, format):
    layout = gguf_oracle.LAYOUTS[format]
    q = samples.operand(format, (4, 512), device=device)
    assert (q.scale, q.zero_point, q.block) == (None, None, (1, layout.values))
    assert (q.data.dtype, q.nbytes) == (torch.uint8, 4 * 512 // layout.values * layout.bytes)
    for value in (q, tb.pack(q)):
        leaves, spec = pytree.tree_flatten(value)
        assert len(leaves) == 1
        rebuilt = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec)))
        for each in (rebuilt, copy.deepcopy(value), pickle.loads(pickle.dumps(value))):
            each = each.to("cpu")
            assert_same_quantized(each if value is q else each.unpack(), q)


@every_format
def test_shards_are_cut_between_blocks(device, format):
    q = samples.operand(format, (2, 4, 512), global_scale=True, device=device)
    for dim in range(3):
        parts = [q.shard(dim, rank, 2).dequantize() for rank in range(2)]
        assert_same_bits(torch.cat(parts, dim), q.dequantize())
    with pytest.raises(ValueError, match="whole blocks"):
        q.shard(-1, 0, 32)


@every_format
def test_state_dict(device, format):
    saved, loaded = (
        tb.nn.Linear(samples.operand(format, (9, 256), device=device)) for _ in range(2)
    )
    state = saved.state_dict()
    assert set(state) == {"weight", "weight_descriptor"}
    loaded.load_state_dict(state)
    assert_same_quantized(loaded.weight.unpack(), saved.weight.unpack())
    with pytest.raises(RuntimeError, match="weight_scale"):
        loaded.load_state_dict(state | {"weight_scale": torch.ones(9, 1)})


@pytest.mark.parametrize(("name", "values", "size"), [("MXFP4", 32, 17), ("NVFP4", 64, 36)])
def test_fp4_blocks_of_any_shape_and_view(device, name, values, size):
    for *rows, count in [(1,), (2, 3, 5), (0, 2), (3, 0)]:
        data = torch.randint(256, (*rows, count * size), dtype=torch.uint8)
        expected = tb.QuantizedTensor.from_gguf(data, name)
        assert expected.dequantize().shape == (*rows, count * values)
        for kind in samples.VIEWS if data.numel() else ():
            q = tb.QuantizedTensor.from_gguf(samples.as_view(data.to(device), kind), name)
            assert_same_quantized(q, expected, kind)
            assert q.data.is_contiguous() and q.scale.is_contiguous()


from_gguf = tb.QuantizedTensor.from_gguf
BLOCKS = torch.zeros(2, 144, dtype=torch.uint8)
X = torch.zeros(2, 256)
W = tb.QuantizedTensor("q4_k", (2, 256), BLOCKS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: tb.QuantizedTensor("q4_k", (2, 256), BLOCKS[:, 1:]),
            r"whole number of blocks of 144 bytes, got data of shape \[2, 143\]",
        ),
        (lambda: tb.QuantizedTensor("q4_k", (2, 512), BLOCKS), r"\[2, 288\].*got \[2, 144\]"),
        (lambda: tb.QuantizedTensor("q4_k", (2, 256), BLOCKS.char()), "torch.uint8, got"),
        (lambda: tb.QuantizedTensor("q4_k", (2, 256), BLOCKS, X), "within its blocks, got a scale"),
        (lambda: tb.QuantizedTensor("q4_k", (2, 256), BLOCKS, zero_point=X), "got a zero_point"),
        (lambda: tb.QuantizedTensor("q4_k", (2, 256), BLOCKS, block="row"), r"\(1, 256\)"),
        (lambda: from_gguf(BLOCKS, "Q6_K"), r"blocks of 210 bytes, got data of shape \[2, 144\]"),
        (lambda: from_gguf(BLOCKS, "MXFP4"), r"blocks of 17 bytes, got data of shape \[2, 144\]"),
        (lambda: from_gguf(BLOCKS[0, 0], "Q4_0"), r"got data of shape \[\]"),
        (lambda: from_gguf(BLOCKS, "IQ2_XS"), "Q4_0, .*NVFP4, got 'IQ2_XS'"),
        (lambda: from_gguf(BLOCKS, "int8"), "got 'int8'"),
        (lambda: from_gguf(BLOCKS, 12), "got 12"),
        (lambda: from_gguf(X, "Q4_K"), "torch.uint8, got torch.float32"),
        (lambda: from_gguf(BLOCKS, "NVFP4", global_scale=X), r"broadcast against \[2, 1\]"),
        (lambda: tb.quantize(X[:, :96], "q4_k"), r"multiple of 256 values, got shape \[2, 96\]"),
        (lambda: tb.quantize(X, "q8_0", scale=1.0), "within its blocks, got a scale"),
        (lambda: tb.quantize(X, "q8_0", scale_rule="ceil"), "absmax or mse for q8_0, got 'ceil'"),
        (lambda: tb.quantize(X, "q4_1", symmetric=False), "no zero points"),
        (lambda: tb.quantize(X, "q8_0", block=(1, 64)), r"\(1, 32\) for q8_0"),
        (lambda: tb.linear(X, W, activations="q8_0"), "cannot be quantized to q8_0"),
        (lambda: tb.nn.Linear(W, activations="q8_0"), "cannot be quantized to q8_0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=rf"^tightbit\..*{message}"):
        call()
