"""Offsets are 64-bit in every op, and no grid outgrows the hardware."""

import itertools
import mmap
from contextlib import suppress

import pytest
import torch
from torch.utils import _pytree as pytree

import tightbit as tb
from support import oracle, samples, views
from support.comparisons import assert_product, assert_same_bits, assert_same_leaves, bits
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit.compat import vllm

E4M3, HALF = torch.float8_e4m3fn, torch.bfloat16
LONG, ROWS = 34_816, 61_696
"""From row 61,681 on, rows start beyond element 2^31."""
LAST = 128


class FarApart:
    """Gives tensors a first stride that takes their last row beyond element 2^32.

    They share one space, each in a lane of its own. On a CPU only the pages in use exist.
    """

    PITCH = 2**22
    BYTES = 4 * 2**32 + 2**31

    def __init__(self, device):
        if device == "cpu":
            no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
            pages = mmap.mmap(-1, self.BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
            with suppress(OSError):  # A kernel that has no huge pages refuses.
                pages.madvise(mmap.MADV_NOHUGEPAGE)
            self._space = torch.frombuffer(pages, dtype=torch.uint8)
        else:
            self._space = torch.empty(self.BYTES, dtype=torch.uint8, device=device)
        self._lane = 0

    def place(self, operands):
        self._lane = 0
        return pytree.tree_map_only(torch.Tensor, self._place, operands)

    def _place(self, tensor):
        if tensor.dim() == 0 or len(tensor) == 1:
            return tensor
        size, start = tensor.element_size(), self._lane
        self._lane += tensor[0].nbytes + -tensor[0].nbytes % 256
        stride = -(-(2**32) * size // ((len(tensor) - 1) * self.PITCH)) * self.PITCH
        assert self._lane <= self.PITCH
        strides = (stride // size, *tensor[0].contiguous().stride())
        view = self._space.view(bits(tensor).dtype).as_strided(tensor.shape, strides, start // size)
        return view.copy_(bits(tensor)).view(tensor.dtype)


@pytest.fixture
def far_apart(backend, request):
    if backend.device == "cuda" and not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    return FarApart(backend.device).place


def test_every_op_reads_rows_that_are_far_apart(backend, far_apart):
    packed = views.weights(backend.device)
    for m in (3, 70):
        dense = views.tensors(m, backend.device)
        apart = far_apart(dense)
        for calls in views.CALLS:
            assert_same_leaves(calls(apart.get, packed), calls(dense.get, packed), (calls, m))


def test_every_op_writes_rows_that_are_far_apart(backend, far_apart):
    dense = views.targets(5, backend.device)
    apart = far_apart(dense)
    for tensors in (dense, apart):
        views.write_into(tensors.get)
    for name, tensor in dense.items():
        assert_same_bits(apart[name], tensor, name)


def test_every_kernel_reads_rows_that_are_far_apart(backend, far_apart):
    pairs = [(HALF, name) for name in ("fp8_e4m3", "int4+zp", "nvfp4", "mxfp8", "q4_k", "q5_0")]
    pairs += [("int8", name) for name in ("int8", "int4", "q6_k")] + [("fp8_e4m3", "fp8_e4m3")]
    for pair, m in itertools.product(pairs, (3, 70)):
        dense = [
            samples.operand(kind, (rows, 256), (1, 128), device=backend.device)
            for kind, rows in zip(pair, (m, 70), strict=True)
        ]
        apart = far_apart(dense)
        assert_same_bits(tb.pack(apart[1]).unpack().data, dense[1].data, pair)
        ours, theirs = (op_arguments(*operands) for operands in (apart, dense))
        kernels = {choice.kernel: index for index, choice in enumerate(explain.choices(theirs))}
        for kernel, index in kernels.items():
            outputs = (explain.run_choice(arguments, index) for arguments in (ours, theirs))
            assert_same_bits(*outputs, (pair, m, kernel))


def last_rows(q):
    height = LAST // q.block[0] if isinstance(q.block, tuple) else LAST
    tables = {name: getattr(q, name) for name in ("scale", "zero_point")}
    tables = {name: t[-height:] for name, t in tables.items() if t is not None and t.numel() > 1}
    return samples.with_fields(q, data=q.data[-LAST:], **tables)


@pytest.mark.exhaustive
def test_conversions_past_32_bits(gpu_backend):
    """The last rows of a tensor with over 2^31 elements equal those rows on their own."""
    large = torch.randn(ROWS, LONG, dtype=HALF, device="cuda")
    # With its extremes in the last rows, a scale for the tensor is theirs too.
    large[-1, 0], large[-1, -1] = -40, 40
    last, gains, one = large[-LAST:].clone(), large[0].clone(), torch.ones(1, device="cuda")
    blocks = ["row", "tensor", (1, 128), (128, 128), (1, 20)]
    calls = [
        *(lambda x, block=block: tb.quantize(x, "int8", block=block) for block in blocks),
        *(lambda x, name=name: tb.quantize(x, name) for name in tb.formats()),
        lambda x: tb.quantize(x, "int8", scale=0.05),
        lambda x: tb.quantize(x, "int8", block="tensor", symmetric=False),
        lambda x: tb.quantize(x, "int4", symmetric=False, scale_rule="mse"),
        lambda x: tb.rms_norm_quantize(x, gains, "fp8_e4m3", residual=x)[0],
        lambda x: tb.silu_mul_quantize(x, x, "int8", block=(1, 128)),
    ]
    for index, call in enumerate(calls):
        whole, alone = call(large), call(last)
        assert_same_leaves(last_rows(whole), alone, (index, whole))
        assert_same_bits(whole.dequantize(HALF)[-LAST:], alone.dequantize(HALF), (index, whole))
    assert_same_bits(tb.cast(large, E4M3)[-LAST:], tb.cast(last, E4M3))
    outputs = (vllm.scaled_fp4_quant(x, one) for x in (large, last))
    for whole, alone in zip(*outputs, strict=True):
        assert_same_bits(whole[-LAST:], alone)
    narrow = large.view(-1, LONG // 8)
    whole, alone = (
        tb.rms_norm_quantize(x, narrow[0], "int8", residual=x) for x in (narrow, narrow[-LAST:])
    )
    assert_same_leaves((last_rows(whole[0]), whole[1][-LAST:]), alone, "a norm in one pass")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("x_kind", "w_kind"),
    [
        ("int8", "int8"),
        ("fp8_e4m3", "fp8_e4m3"),
        ("fp8_e4m3", "mxfp4"),
        *itertools.product([HALF], ["int8", "int4+zp", "nvfp4", "q4_k", "q8_0"]),
    ],
    ids=str,
)
def test_products_past_32_bits(gpu_backend, x_kind, w_kind):
    """An operand of over 2^32 values repeats 128 rows, and ends in others."""

    def tall(kind):
        def stack(rows):
            head, tail = bits(rows).split(LAST)
            return torch.cat([head.repeat(2 * ROWS // LAST, 1), tail]).view(rows.dtype)

        both = few(kind, 2 * LAST)
        return (
            pytree.tree_map(lambda t, cut=cut: cut(t) if t.dim() else t, both)
            for cut in (stack, lambda rows: rows[LAST:])
        )

    def few(kind, rows):
        return samples.operand(kind, (rows, LONG), (1, 128), exact=True, device="cuda")

    activations = x_kind if isinstance(x_kind, str) else None
    w, tail = tall(w_kind)
    packed = tb.pack(w, activations=activations)
    assert_same_bits(packed.unpack().data[-LAST:], tail.data)
    for m, weight in itertools.product((8, 136), (w, packed)):
        x = few(x_kind, m)
        out = tb.linear(x, weight, out_dtype=torch.float32)[:, -LAST:]
        assert_product(out, x, tail, None, gpu_backend.target, (weight, m))
    del w, packed, weight
    (x, tail), w = tall(x_kind), few(w_kind, 136)
    out = tb.linear(x, tb.pack(w, activations=activations), out_dtype=torch.float32)[-LAST:]
    assert_product(out, tail, w, None, gpu_backend.target)


@pytest.mark.exhaustive
def test_outputs_past_32_bits(gpu_backend):
    x, w = (samples.operand("int8", (rows, 128), device="cuda") for rows in (66_000, 33_000))
    last = samples.with_fields(x, data=x.data[-8:], scale=x.scale[-8:])
    assert_same_bits(tb.linear(x, w)[-8:], oracle.integer_product(last, w, None, HALF))
    floats, w = x.dequantize(HALF), samples.operand("nvfp4", (33_000, 128), device="cuda")
    assert_product(tb.linear(floats, tb.pack(w))[-8:], floats[-8:], w, None, gpu_backend.target)


def test_more_rows_than_the_second_axis_of_a_grid_holds(device):
    """That is 65,535. These rows are also more than that many of any tile."""
    rows = 2**23 + 5 if device == "cuda" else 2**16 + 5
    x = torch.randn(rows, 32, dtype=HALF, device=device)
    last, w = x[-LAST:], samples.operand("int8", (8, 32), exact=True, device=device)
    for index, call in enumerate(
        [
            *(lambda x, f=name: tb.quantize(x, f) for name in ("int8", "int4", "mxfp4", "q4_0")),
            lambda x: tb.rms_norm_quantize(x, last[0], "int8"),
            lambda x: tb.silu_mul_quantize(x, x, "int8", symmetric=False),
        ]
    ):
        whole, alone = call(x), call(last)
        assert_same_leaves(last_rows(whole), alone, index)
        assert_same_bits(whole.dequantize()[-LAST:], alone.dequantize(), index)
        assert_product(tb.linear(whole, w)[-LAST:], alone, w, context=index)
        assert_product(tb.linear(w, tb.pack(whole))[:, -LAST:], w, alone, context=index)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_more_rows_or_blocks_than_any_grid_holds():
    """Each of these takes a thread block for every value, and there are over 2^31 of them."""
    x = torch.randn(2**31 + 2 * LAST, 1, dtype=HALF, device="cuda")
    for call, values in [
        (lambda x: tb.rms_norm_quantize(x, x[-1], "int8"), x),
        (lambda x: tb.quantize(x, "int4", block=(1, 1)), x.view(-1, 2)),
    ]:
        assert_same_leaves(last_rows(call(values)), call(values[-LAST:]), values.shape)
