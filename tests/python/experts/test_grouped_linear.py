"""`grouped_linear`, against the bounds of the dense product."""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, poison, samples
from support.comparisons import assert_product, assert_same_bits
from support.experts import ends_of, stack_of, values_of
from support.guards import Guards, Placement
from tightbit._core.stacks import matrix_of, stack

SIZES = [3, 0, 1, 37, 0, 150, 16]
FP8 = "fp8_e4m3"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_groups(out, x, w, sizes, bias=None, target=None):
    """`x` may be a function from a group's rows to what they are rounded to."""
    start = 0
    for expert, size in enumerate(sizes):
        rows, start = slice(start, start + size), start + size
        own = None if bias is None else bias[expert]
        if size > 0:
            given = x(rows) if callable(x) else x[rows]
            assert_product(out[rows], given, matrix_of(w, expert), own, target, f"group {expert}")
    assert not out[start:].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [*tb.formats(), "int8+zp", "int4+zp"])
def test_every_format_is_within_the_dense_bounds(backend, kind, dtype):
    device = backend.device
    block = (1, 128) if kind.startswith("int4") else (1, 64) if kind == "nf4" else "row"
    w = stack_of(kind, (len(SIZES), 136, 512), block, device=device)
    x = samples.operand(dtype, (sum(SIZES) + 5, 512), device=device)
    bias = torch.randn(w.shape[:2], device=device)
    packed = tb.pack(w)
    with poison.new_memory(device):
        out = tb.grouped_linear(x, packed, ends_of(SIZES, device), bias, out_dtype=torch.float32)
    assert_groups(out, x, w, SIZES, bias, backend.target)


@pytest.mark.parametrize(
    ("kind", "block", "activations", "x_block"),
    [
        ("int8", "row", "int8", "row"),
        ("int8", "row", "int8", (1, 32)),
        ("int8+zp", "row", "int8", "row"),
        (FP8, "row", FP8, "row"),
        (FP8, (128, 128), FP8, (1, 128)),
        ("mxfp4", None, FP8, "row"),
        ("nvfp4", None, "int8", (1, 32)),
        ("q4_k", None, "int8", (1, 32)),
    ],
)
def test_activations_are_rounded_as_for_linear(backend, kind, block, activations, x_block):
    device = backend.device
    w = stack_of(kind, (len(SIZES), 384, 512), block, device=device)
    x = samples.varied((sum(SIZES), 512), torch.bfloat16).to(device)
    options = {"activations": activations, "activation_block": x_block}
    out = tb.grouped_linear(
        x, tb.pack(w, activations=activations), ends_of(SIZES, device), **options
    )
    rounded = lambda rows: samples.rounded(x[rows], activations, x_block)  # noqa: E731
    assert_groups(out, rounded, w, SIZES, target=backend.target)


@pytest.mark.parametrize(
    ("kind", "block", "activations", "x_block"),
    [
        ("int8", "row", "int8", "row"),
        (FP8, "row", FP8, "row"),
        (FP8, (128, 128), FP8, (1, 128)),
        ("mxfp4", None, FP8, "row"),
        ("nvfp4", None, None, None),
    ],
)
@pytest.mark.parametrize(
    "sizes",
    [[513, 0, 257, 1, 255, 700, 47, 79], [1, 0, 2, 8, 9, 0, 0, 33] * 12],
    ids=["large", "many and small"],
)
def test_groups_that_have_kernels_of_their_own(device, sizes, kind, block, activations, x_block):
    w = stack_of(kind, (len(sizes), 2688 if len(sizes) < 10 else 1024, 640), block, device=device)
    x = samples.varied((sum(sizes), 640), torch.bfloat16).to(device)
    options = {"activations": activations, "activation_block": x_block}
    packed = tb.pack(w, activations=activations)
    out = tb.grouped_linear(x, packed, ends_of(sizes, device), **options)
    rounded = lambda rows: samples.rounded(x[rows], activations, x_block)  # noqa: E731
    assert_groups(out, rounded if activations else x, w, sizes)


@pytest.mark.parametrize(("n", "k"), [(1, 32), (200, 96), (257, 2880), (1024, 64)])
@pytest.mark.parametrize("kind", ["mxfp4", "int8", "q8_0"])
def test_no_tile_crosses_into_another_group(backend, kind, n, k):
    """Small integers, whose products are exact."""
    device = backend.device
    for sizes in ([1] * 70, [0] * 69 + [300], [129, 7, 255, 65, 9, 600], [8, 16, 64, 128]):
        w = stack_of(kind, (len(sizes), n, k), exact=True, global_scale=True, device=device)
        x = samples.small_integers((sum(sizes), k)).to(device, torch.bfloat16)
        groups = torch.tensor(sizes).to(device)
        out = tb.grouped_linear(x, tb.pack(w), groups.cumsum(0), out_dtype=torch.float32)
        rows = zip(x.double().split(sizes), values_of(w), strict=True)
        assert torch.equal(out.double(), torch.cat([part @ matrix.T for part, matrix in rows]))


@pytest.mark.parametrize("rows", [1, 4, 10, 20, 40, 90, 230])
@pytest.mark.parametrize(
    ("kind", "block", "activations"),
    [
        ("nvfp4", None, None),
        ("int4+zp", (1, 128), None),
        ("q4_k", None, None),
        ("mxfp4", None, FP8),
        ("int8", "row", "int8"),
        (FP8, (128, 128), None),
        (FP8, (128, 128), FP8),
    ],
)
def test_each_size_of_tile_takes_uneven_groups(gpu_backend, kind, block, activations, rows):
    """The mean group sets the tile, and so long a K may be split."""
    sizes = [2 * rows - 1, 0, rows + 1]
    w = stack_of(kind, (3, 320, 2304), block, exact=True, device="cuda")
    x = samples.small_integers((3 * rows, 2304), 1).to("cuda", torch.bfloat16)
    packed, ends = tb.pack(w, activations=activations), ends_of(sizes, "cuda")
    out = tb.grouped_linear(x, packed, ends, activations=activations, out_dtype=torch.float32)
    if activations is None:
        assert_groups(out, x, w, sizes, target=gpu_backend.target)
    else:
        x_block = (1, 128) if block == (128, 128) else "row"
        rounded = lambda part: samples.rounded(x[part], activations, x_block)  # noqa: E731
        assert_groups(out, rounded, w, sizes, target=gpu_backend.target)


@pytest.mark.parametrize("kind", ["nvfp4", "int8", "q4_0"])
def test_a_thread_block_takes_many_tiles_of_every_width(gpu_backend, kind):
    """More groups than a warp scans at once, and rows after the last."""
    sizes = [(37 * group) % 301 * (group % 5 > 0) for group in range(70)]
    w = stack_of(kind, (len(sizes), 1100, 160), "row" if kind == "int8" else None, exact=True)
    x = samples.small_integers((sum(sizes) + 150, 160), 1).to("cuda", torch.bfloat16)
    w, ends = w.to("cuda"), ends_of(sizes, "cuda")
    with poison.new_memory("cuda"):
        out = tb.grouped_linear(x, w, ends)
    assert_groups(out, x, w, sizes, target=gpu_backend.target)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    ("kind", "block"), [("q4_k", None), (FP8, (128, 128)), ("int4+zp", (1, 64))]
)
def test_the_bits_do_not_depend_on_the_threads(kind, block, threads):
    w = tb.pack(stack_of(kind, (3, 1100, 256), block, global_scale=True))
    x, bias, ends = torch.randn(40, 256).bfloat16(), torch.randn(3, 1100), ends_of([1, 0, 39])
    expected, before = tb.grouped_linear(x, w, ends, bias), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same_bits(tb.grouped_linear(x, w, ends, bias), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("activations", [None, "auto"])
def test_the_workspace_holds_a_group_of_any_size(backend, activations):
    device = backend.device
    w = tb.pack(stack_of("q4_0", (2, 48, 64), exact=True, device=device))
    x = torch.ones(600, 64, device=device).bfloat16()
    expected = values_of(w.unpack()).sum(2)
    for size in itertools.chain(range(70), range(70, 601, 53)):
        ends = ends_of([size, 600 - size], device)
        out = tb.grouped_linear(x, w, ends, activations=activations, out_dtype=torch.float32)
        wanted = expected.repeat_interleave(torch.tensor([size, 600 - size], device=device), 0)
        torch.testing.assert_close(out.double(), wanted, rtol=2**-20, atol=2**-12)


@pytest.mark.parametrize("placement", [Placement(1), Placement(at_end=True, step=2, padding=3)])
def test_operands_may_have_any_strides(backend, placement):
    device = backend.device
    w = tb.pack(stack_of("nvfp4", (len(SIZES), 40, 128), device=device))
    operands = torch.randn(sum(SIZES), 128).bfloat16(), ends_of(SIZES), torch.randn(len(SIZES), 40)
    x, ends, bias = (t.to(device) for t in operands)
    guards = Guards(device, [placement])
    placed = guards.place((x, ends, bias))
    out = tb.grouped_linear(placed[0], w, *placed[1:])
    assert_same_bits(out, tb.grouped_linear(x, w, ends, bias))
    guards.assert_untouched()


def test_each_expert_meets_x_in_its_own_column_order(device):
    matrices = [samples.with_column_order(tb.quantize(m, "int4")) for m in torch.randn(7, 24, 256)]
    w, x = stack(matrices, 7).to(device), torch.randn(sum(SIZES) + 2, 256, device=device)
    assert_groups(tb.grouped_linear(x, w, ends_of(SIZES, device)), x, w, SIZES)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (5, 0, 32), (5, 8, 0)])
def test_empty_operands(device, m, n, k):
    w = tb.quantize(torch.randn(2, n, k, device=device), "int8")
    bias, x = torch.randn(2, n, device=device), torch.randn(m, k, device=device)
    out = tb.grouped_linear(x, w, ends_of([0, m], device), bias)
    assert_same_bits(out, bias[1].expand(m, n).contiguous())


def test_auto_rounds_only_large_groups(hopper):
    w = tb.pack(tb.quantize(torch.randn(4, 2048, 1024, device="cuda"), FP8))
    for rows, rounded in [(8, None), (500, FP8)]:
        x, ends = torch.randn(4 * rows, 1024).cuda().bfloat16(), ends_of([rows] * 4, "cuda")
        expected = tb.grouped_linear(x, w, ends, activations=rounded)
        assert_same_bits(tb.grouped_linear(x, w, ends, activations="auto"), expected)


BAD_ENDS = [[-1, 4, 9], [5, 2, 9], [2, 4, 10], [2**40, 0, -(2**40)]]


@pytest.mark.parametrize("ends", BAD_ENDS)
def test_a_cpu_refuses_bad_offsets(ends):
    w = tb.quantize(torch.randn(3, 8, 32), "int8")
    with pytest.raises(ValueError, match=r"offsets\[\d\] must be from"):
        tb.grouped_linear(torch.randn(9, 32), w, torch.tensor(ends))


@pytest.mark.parametrize("ends", BAD_ENDS)
@pytest.mark.parametrize("kind", ["int8", "mxfp4"])
def test_a_gpu_moves_bad_offsets_to_their_bounds(gpu_backend, kind, ends):
    w = tb.pack(stack_of(kind, (3, 128, 256), device="cuda"))
    x, ends = torch.randn(9, 256, device="cuda").bfloat16(), torch.tensor(ends, device="cuda")
    expected = tb.grouped_linear(x, w, ends.clamp(0, 9).cummax(0).values)
    assert_same_bits(tb.grouped_linear(x, w, ends), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.randn(4, 16)}, "columns"),
        ({"x": torch.randn(2, 2, 32)}, "x must have 2 axes"),
        ({"offsets": torch.tensor([4])}, "one element for each of the 2 experts"),
        ({"offsets": torch.tensor([1.0, 4.0])}, "offsets must be int32 or int64"),
        ({"bias": torch.randn(8)}, "bias must have 2 axes"),
        ({"bias": torch.randn(3, 8)}, "bias of w must have shape"),
        ({"w": tb.quantize(torch.randn(8, 32), "int8")}, "w must be 3-D"),
        ({"activations": "nvfp4"}, "dynamic scales of its own"),
        ({"activations": "int8", "activation_block": "tensor"}, "dynamic scales of its own"),
        ({"out_dtype": torch.int8}, "float32, float16 or bfloat16"),
    ],
)
def test_bad_arguments_are_named(change, message):
    w = tb.quantize(torch.randn(2, 8, 32), "int8")
    arguments = {"x": torch.randn(4, 32), "w": w, "offsets": torch.tensor([1, 4])}
    with pytest.raises(ValueError, match=message):
        tb.grouped_linear(**arguments | change)


def dense_twin(w, sizes):
    values = torch.stack([oracle.exact_values(matrix_of(w, e)) for e in range(len(sizes))]).float()

    def product(x, bias):
        *groups, rest = x.split([*sizes, len(x) - sum(sizes)])
        parts = [rows @ values[e].T + bias[e] for e, rows in enumerate(groups)]
        return torch.cat([*parts, x.new_zeros(len(rest), w.shape[1])])

    return product


@pytest.mark.parametrize("ordered", [False, True])
def test_derivatives_are_those_of_the_dense_products(device, ordered):
    sizes = [2, 0, 3]
    matrices = [tb.quantize(matrix, "int4", block=(1, 32)) for matrix in torch.randn(3, 8, 64)]
    w = stack(map(samples.with_column_order, matrices) if ordered else matrices, 3).to(device)
    packed, ends = tb.pack(w), ends_of(sizes, device)
    inputs = torch.randn(6, 64, device=device), torch.randn(3, 8, device=device)
    tangents = tuple(map(torch.randn_like, inputs))

    def derivatives(product):
        def loss(x, bias):
            return product(x, bias).square().sum()

        gradient = torch.func.grad(loss, (0, 1))
        leaves = [t.clone().requires_grad_() for t in inputs]
        first = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), leaves)
        return first, second, torch.func.jvp(gradient, inputs, tangents)

    ours = derivatives(lambda x, bias: tb.grouped_linear(x, packed, ends, bias))
    pairs = zip(
        *map(torch.utils._pytree.tree_leaves, (ours, derivatives(dense_twin(w, sizes)))),
        strict=True,
    )
    for actual, expected in pairs:
        assert (actual - expected).abs().max() <= 2**-16 * expected.abs().max()
