"""What only Ada and Blackwell run, and the ways in which the `mma.sync` kernel divides its work."""

import itertools
import random

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits
from support.every_choice import check_case, check_choices, forms, judge
from support.experts import ends_of, stack_of
from tightbit._core.stacks import matrix_of
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._native import targets

pytestmark = pytest.mark.gpu

FP8 = "fp8_e4m3"
FORMS = ["standard", "packed"]


def on(*names):
    return pytest.mark.parametrize("gpu_backend", [("cuda", name) for name in names], indirect=True)


def kernels_for(x, w, **options):
    return [choice.kernel for choice in explain.choices(op_arguments(x, w, **options))]


@on("sm_89", "sm_120")
@pytest.mark.parametrize("format", [FP8, "fp8_e5m2"])
@pytest.mark.parametrize("layout", [("row", "row"), ((1, 128), (128, 128))], ids=["rows", "blocks"])
def test_fp8_codes_go_to_the_tensor_cores(gpu_backend, format, layout):
    draw = random.Random(f"{gpu_backend} {format} {layout}")
    x, w = (samples.operand(format, (64, 256), block, device="cuda") for block in layout)
    assert tb.explain(x, w).kernel == "mma_w8a8_fp8"
    for shape in [(1, 15, 80), (13, 257, 1000), (70, 136, 4224), (300, 1100, 640)]:
        for exact in (True, False):
            check_case(gpu_backend, draw, (format, format), layout, shape, exact, FORMS)


@on("sm_80", "sm_89", "sm_100", "sm_120")
def test_auto_rounds_many_tokens_only_where_there_are_fp8_tensor_cores(gpu_backend):
    w = tb.pack(tb.quantize(torch.randn(2048, 2048, device="cuda"), FP8))
    x = torch.randn(600, 2048, device="cuda").bfloat16()
    rounds = gpu_backend.target in ("sm_89", "sm_120")
    assert tb.explain(x, w, activations="auto").kernel == (
        "mma_w8a8_fp8" if rounds else "mma_w8a16"
    )
    assert tb.explain(x[:4], w, activations="auto").kernel == "mma_w8a16"
    expected = oracle.product(x, w.unpack())
    error = (tb.linear(x, w, activations="auto") - expected).norm() / expected.norm()
    assert error < (2**-4 if rounds else 2**-8)


@on("sm_89", "sm_120")
def test_fp8_experts(gpu_backend):
    sizes = [3, 0, 150, 37]
    w = stack_of(FP8, (len(sizes), 384, 512), (128, 128), device="cuda")
    x = samples.varied((sum(sizes), 512), torch.bfloat16).cuda()
    out = tb.grouped_linear(
        x, tb.pack(w), ends_of(sizes, "cuda"), activations=FP8, activation_block=(1, 128)
    )
    for expert, (own, rows) in enumerate(zip(out.split(sizes), x.split(sizes), strict=True)):
        if len(rows):
            rounded = samples.rounded(rows, FP8, (1, 128))
            assert_product(own, rounded, matrix_of(w, expert), None, gpu_backend.target)


@on("sm_120")
@pytest.mark.parametrize("format", oracle.FIXED_BLOCKS)
def test_block_scaled_products(gpu_backend, format):
    draw = random.Random(format)
    shapes = [(1, 15, 32), (17, 136, 736), (130, 257, 2080), (300, 1100, 512)]
    for shape, exact in itertools.product(shapes, (True, False)):
        check_case(gpu_backend, draw, (format, format), ("row", "row"), shape, exact, FORMS)


@on("sm_120")
def test_block_scales_may_be_negative(gpu_backend):
    x, w = (samples.operand("nvfp4", (rows, 416), exact=True, device="cuda") for rows in (40, 72))
    for scale in (x.scale, w.scale):
        scale.view(torch.uint8).bitwise_xor_(128 * torch.randint_like(scale.view(torch.uint8), 2))
    codes = x.data.clone(), w.data.clone()
    expected, is_right = judge(x, w, None, torch.float32, gpu_backend.target, exact=True)
    for weight in forms(w):
        assert "mma_block_scaled" in kernels_for(x, weight)
        check_choices(x, weight, None, torch.float32, expected, is_right, "")
    assert torch.equal(x.data, codes[0])
    assert torch.equal(w.data, codes[1])


@on("sm_120")
def test_only_the_tuner_may_choose_the_block_scaled_kernel(gpu_backend):
    w = tb.pack(tb.quantize(torch.randn(1024, 1024, device="cuda"), "nvfp4"))
    x = torch.randn(2048, 1024, device="cuda").bfloat16()
    untuned, *others = kernels_for(x, w, activations="nvfp4")
    assert untuned == "mma_w4a16"
    assert "mma_block_scaled" in others
    with targets.capped("cuda", "sm_89"):
        assert "mma_block_scaled" not in kernels_for(x, w, activations="nvfp4")


@on("sm_80", "sm_120")
@pytest.mark.parametrize("kind", ["nvfp4", "int4+zp", "q6_k", "q8_0", "int8"])
def test_each_way_of_dividing_k(gpu_backend, kind):
    draw, seen = random.Random(kind), set()
    block = "row" if kind == "int8" else (1, 256)
    for m, n, k in [(3, 72, 9984), (50, 200, 7680), (700, 2824, 2304), (1100, 4360, 2560)]:
        pair = (torch.bfloat16, kind)
        check_case(gpu_backend, draw, pair, ("row", block), (m, n, k), True, ["packed"])
        w = tb.pack(samples.operand(kind, (n, k), block, device="cuda"))
        for choice in explain.choices(op_arguments(torch.empty(m, k).bfloat16().cuda(), w)):
            seen |= {*choice.configuration.split()}
    assert "stream_k=1" in seen
    assert seen & {f"split_k={count}" for count in range(2, 9)}


@on("sm_80", "sm_120")
@pytest.mark.parametrize("outlier_columns", [0, 3, 300, 2000])
def test_int8_outliers_give_one_integer_in_every_configuration(gpu_backend, outlier_columns):
    w = tb.pack(tb.quantize(torch.randn(520, 2056, device="cuda"), "int8"))
    x = torch.randn(300, 2056, device="cuda")
    columns = torch.randperm(2056)[:outlier_columns]
    x[torch.arange(outlier_columns) % 300, columns] = 300.0
    x = x.bfloat16()
    arguments = op_arguments(x, w, activations="auto", out_dtype=torch.float32)
    first, *others = (
        explain.run_choice(arguments, index)
        for index, choice in enumerate(explain.choices(arguments))
        if choice.kernel == "mma_w8a8_outliers"
    )
    assert others
    for out in others:
        assert_same_bits(out, first)
    # A step is 8 / 127 of a token's typical magnitude, which is 0.8, whatever its outliers.
    expected, step = oracle.product(x, w.unpack()), 8 * 0.8 / 127
    assert (first - expected).std(dim=1).max() < 1.25 * step * (2056 / 12) ** 0.5


@on("sm_100", "sm_120")
@pytest.mark.parametrize("format", ["nvfp4", "q4_k", "int8"])
def test_a_chain_under_pdl_gives_the_bits_of_one_that_waits(gpu_backend, format):
    weights = [tb.quantize(torch.randn(2048, 2048, device="cuda") / 45, format) for _ in range(6)]
    weights = list(map(tb.pack, weights))
    for m in (1, 40, 500):
        expected = chained = torch.randn(m, 2048, device="cuda").bfloat16()
        for w in weights:
            expected = tb.linear(expected, w, activations="auto")
            torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        given = chained
        with torch.cuda.graph(graph):
            for w in weights:
                chained = tb.linear(chained, w, activations="auto")
        for _ in range(5):
            chained.zero_()
            graph.replay()
            assert_same_bits(chained, expected, f"from {given.shape}")
