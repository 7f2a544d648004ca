"""Products with INT4, NVFP4 and MX operands, on every kernel and configuration."""

import itertools
import random
import re

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits
from support.every_choice import check_case, check_choices, draw_shape, forms, judge, pair_name

KINDS = ("int4", "int4+zp", "nvfp4", "mxfp4", "mxfp8")
FORMATS = ("int4", "nvfp4", "mxfp4", "mxfp8")
X_KINDS = (*oracle.FLOATS, *oracle.EIGHT_BIT, "int8+zp", *KINDS)
MAIN_PAIRS = [
    *itertools.product([torch.bfloat16, torch.float16, "int8"], KINDS),
    ("fp8_e4m3", "mxfp4"),
    ("fp8_e4m3", "nvfp4"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
]

# GPU tiles have 64 channels, 64 packed columns and 128 of depth, in a ring of up to 16 stages.
TOKENS = (1, 7, 16, 17, 33, 64, 65, 129, 300)
CHANNELS = (1, 15, 64, 136, 257, 520)
DEPTHS = (32, 96, 128, 576, 1312, 2304)
INT4_BLOCKS = ((1, 128), (1, 32), (1, 64), (1, 256), "row", "tensor", (64, 128), (1, 16), (5, 100))
X_BLOCKS = ("row", (1, 128), "tensor", (1, 32), (2, 24))
CPU_PRODUCT = 3 * 10**6

every_format = pytest.mark.parametrize("format", FORMATS)


def shape_for(draw, backend, m=None, depths=DEPTHS):
    return draw_shape(draw, backend, m or draw.choice(TOKENS), CHANNELS, depths, CPU_PRODUCT)


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=pair_name)
def test_main_pairs_around_tile_edges(backend, pair):
    draw = random.Random(f"{backend} {pair}")
    for m, exact in itertools.product(TOKENS, (True, False)):
        w_block = draw.choice([(1, 128), *INT4_BLOCKS[:5]])
        x_block = draw.choice(["row", (1, 128), w_block if "int4" in pair[1] else (1, 128)])
        shape = shape_for(draw, backend, m)
        check_case(backend, draw, pair, (x_block, w_block), shape, exact, ["standard", "packed"])


@pytest.mark.parametrize("x_kind", X_KINDS, ids=str)
def test_every_pair_and_scale_layout(backend, x_kind):
    draw = random.Random(f"{backend} {x_kind}")
    w_kinds = (*KINDS, *oracle.EIGHT_BIT, "int8+zp") if x_kind in KINDS else KINDS
    for w_kind, exact in itertools.product(w_kinds, (True, False)):
        for _ in range(2 if backend.device == "cuda" else 1):
            layout = draw.choice(X_BLOCKS), draw.choice(INT4_BLOCKS)
            check_case(backend, draw, (x_kind, w_kind), layout, shape_for(draw, backend), exact)


def with_float32_scales(q):
    scale = q.scale.float()
    return samples.with_fields(q, scale=scale * (1 + torch.rand_like(scale) / 2))


@pytest.mark.parametrize("w_kind", KINDS[:2])
def test_int4_with_float32_scales(backend, w_kind):
    draw = random.Random(f"{backend} {w_kind}")
    for x_kind, m in itertools.product([*oracle.FLOATS, "int8", "fp8_e4m3", "int4"], (2, 129)):
        (_, n, k), block = shape_for(draw, backend, m), draw.choice(INT4_BLOCKS[:5])
        x = samples.operand(x_kind, (m, k), (1, 128), device=backend.device)
        x = with_float32_scales(x) if x_kind == "int4" else x
        w = with_float32_scales(samples.operand(w_kind, (n, k), block, device=backend.device))
        assert torch.equal(w.dequantize(), oracle.exact_values(w).float())
        expected, is_right = judge(x, w, None, torch.float32, backend.target, exact=False)
        standard, packed = forms(w, getattr(x, "format", None))
        for weight in (standard, packed):
            context = f"{x_kind} M={m} {weight}"
            check_choices(x, weight, None, torch.float32, expected, is_right, context)
        assert_same_bits(packed.unpack().scale, w.scale)
        assert x_kind == torch.float32 or not tb.explain(x, packed).generic, context


def test_int4_quantizes_under_float32_scales(backend):
    w = with_float32_scales(samples.operand("int4", (40, 384), (1, 128), device=backend.device))
    again = tb.quantize(w.dequantize(), "int4", block=w.block, scale=w.scale)
    assert torch.equal(again.data, w.data) and torch.equal(again.scale, w.scale)


@pytest.mark.parametrize("w_kind", ["int4", "int4+zp", "nvfp4"])
def test_rows_that_end_inside_a_word(backend, w_kind):
    draw = random.Random(f"{backend} {w_kind}")
    depths = (16, 48, 208) if w_kind == "nvfp4" else (2, 6, 50, 130, 202)
    for x_kind, k in itertools.product([*oracle.FLOATS, "int8", w_kind], depths):
        layout = "row", draw.choice(INT4_BLOCKS[:5])
        shape = shape_for(draw, backend, depths=[k])
        check_case(backend, draw, (x_kind, w_kind), layout, shape, True, ["standard", "packed"])


@pytest.mark.parametrize(
    "pair",
    [
        *itertools.product([torch.bfloat16], KINDS[1:]),
        *itertools.product(["fp8_e4m3"], ["mxfp4", "nvfp4"]),
        ("nvfp4", "nvfp4"),
    ],
    ids=pair_name,
)
def test_several_waves_and_long_sums(gpu_backend, pair):
    draw = random.Random(f"{gpu_backend} {pair}")
    for shape in [(2100, 4360, 1152), (3, 20_000, 384), (40, 264, 14_336)]:
        layout = "row", (1, 128)
        check_case(gpu_backend, draw, pair, layout, shape, True, ["standard", "packed"])


@every_format
def test_activations_are_quantized_by_the_usual_rule(backend, format):
    # The activations' format, the block asked for, and the block that this means.
    cases = [
        ("int8", None, (1, 128)),
        ("int8", "row", "row"),
        ("fp8_e4m3", None, (1, 128) if format == "int4" else "row"),
        ("int4", None, (1, 128)),
        *((name, None, block) for name, block in oracle.FIXED_BLOCKS.items()),
    ]
    dtypes = itertools.cycle([*oracle.FLOATS, torch.bfloat16])
    w = samples.operand(format, (40, 352), (1, 128), device=backend.device)
    bias = torch.randn(40).to(backend.device)
    for (activations, asked, meant), m in itertools.product(cases, (1, 19, 70)):
        x = samples.varied((m, 352), next(dtypes)).to(backend.device) / 64
        rounded = samples.rounded(x, activations, meant)
        for weight in forms(w, activations):
            out = tb.linear(x, weight, bias, activations=activations, activation_block=asked)
            assert out.dtype == x.dtype
            assert_product(out, rounded, w, bias, backend.target, f"{weight} {activations} {m}")


@every_format
def test_static_activation_scales(backend, format):
    x = torch.randn(2, 3, 256).to(backend.device)
    w = samples.operand(format, (24, 256), (1, 128), device=backend.device)
    if format == "nvfp4":
        scale = torch.tensor(0.002, device=backend.device)
    else:
        scale = tb.quantize(x * 2, format).scale
    q = tb.quantize(x, format, scale=scale)
    for weight, block in itertools.product(forms(w, format), [None, q.block]):
        options = {"activation_block": block, "activation_scale": scale}
        out = tb.linear(x, weight, activations=format, **options)
        assert_product(out, q, w, None, backend.target, f"{weight} {block}")


@every_format
def test_float_activations_are_never_rounded(backend, format):
    scale = {"int4": torch.ones(256, 2).bfloat16(), "nvfp4": 1.0}.get(format)
    # Tensor cores truncate, so INT4's limbs of float32 add up exactly only if the product fits.
    value = 4 if format == "int4" else 6
    w = tb.quantize(torch.eye(256) * value, format, scale=scale).to(backend.device)
    for dtype, m in itertools.product(oracle.FLOATS, (1, 70)):
        x = samples.varied((m, 256), dtype).to(backend.device)
        for weight in (*forms(w), tb.pack(w, activations="int8")):
            out = tb.linear(x, weight, out_dtype=torch.float32)
            assert torch.equal(out, x.float() * value), f"{weight} {dtype} {m}"


@pytest.mark.parametrize("w_kind", KINDS[1:])
def test_views_give_the_bits_of_their_dense_copy(backend, w_kind):
    for x_kind, (m, k) in itertools.product([torch.bfloat16, "int8", w_kind], [(3, 256), (70, 96)]):
        x = samples.operand(x_kind, (m, k), (1, 128), device=backend.device)
        w = samples.operand(w_kind, (40, k), (1, 128), global_scale=True, device=backend.device)
        dense, packed = (tb.linear(x, weight) for weight in forms(w))
        for kind in samples.VIEWS:
            x_view, w_view = samples.operand_view((x, w), kind)
            context = f"{x_kind} {m} {k} {kind}"
            assert_same_bits(tb.linear(x_view, w_view), dense, context)
            assert_same_bits(tb.linear(x_view, tb.pack(w_view)), packed, context)


@every_format
def test_empty(backend, format):
    for m, n, k in [(0, 16, 32), (16, 0, 32), (16, 16, 0), (0, 0, 0)]:
        w = samples.operand(format, (n, k), (1, 128), device=backend.device)
        x, bias = torch.randn(m, k).to(backend.device), torch.randn(n).to(backend.device)
        for activations in (None, "int8", format):
            for weight in forms(w, activations):
                out = tb.linear(x, weight, bias, activations=activations)
                assert torch.equal(out, bias.expand(m, n)), f"{weight} {m} {activations}"


@every_format
def test_nan_reaches_only_its_row_or_column(backend, format):
    cases = itertools.product((3, 70), (None, "int8", "fp8_e4m3", format), oracle.FLOATS)
    for m, activations, dtype in cases:
        x, weight = torch.randn(m, 224).to(dtype), torch.randn(40, 224)
        x[1, 223] = weight[17, 0] = torch.nan
        expected = torch.zeros(m, 40, dtype=torch.bool)
        expected[1] = expected[:, 17] = True
        for form in forms(tb.quantize(weight.to(backend.device), format), activations):
            out = tb.linear(x.to(backend.device), form, activations=activations)
            assert torch.equal(out.isnan().cpu(), expected), f"{m} {form} {activations} {dtype}"


def test_fused_layers_keep_their_own_global_scales(backend):
    ones = torch.ones(32, 16, device=backend.device)
    halves = torch.tensor([1.0, 0.5], device=backend.device).repeat_interleave(16)[:, None]
    data = samples.nibbles_of(ones.cpu(), "nvfp4").to(backend.device)
    scale = ones[:, :1].to(torch.float8_e4m3fn).view(torch.uint8)
    w = tb.QuantizedTensor("nvfp4", ones.shape, data, scale, global_scale=halves)
    for weight, dtype in itertools.product(forms(w), oracle.FLOATS):
        assert tb.linear(ones[:1].to(dtype), weight).tolist() == [[16.0] * 16 + [8.0] * 16]


@pytest.mark.parametrize("kind", ["int4+zp", "int8", "int8+zp"])
def test_column_order(backend, kind):
    w = samples.operand(kind, (40, 384), (1, 128), device=backend.device)
    w = samples.with_column_order(w)
    x = samples.varied((2, 3, 384), torch.bfloat16).to(backend.device)
    stored_x = samples.rounded(x[..., w.column_order], "int8", (1, 128))
    stored_w = samples.with_fields(w, column_order=None)
    ordered_x = samples.with_column_order(tb.quantize(x, "int4"))
    for weight in forms(w):
        for each in (x, x.float(), tb.quantize(x, "int8", block=(1, 64)), ordered_x):
            assert_product(tb.linear(each, weight), each, w, None, backend.target, weight)
        out = tb.linear(x, weight, activations="int8")
        assert_product(out, stored_x, stored_w, None, backend.target, weight)
    assert_product(tb.linear(ordered_x, stored_w), ordered_x, stored_w, None, backend.target)


def test_gradients_follow_the_column_order(device):
    w = samples.with_column_order(samples.operand("int4", (9, 64), (1, 32), device=device))
    x, upstream = torch.randn(3, 64).to(device).requires_grad_(), torch.randn(3, 9).to(device)
    for weight in forms(w):
        (grad,) = torch.autograd.grad(tb.linear(x, weight), x, upstream)
        torch.testing.assert_close(grad, (upstream.double() @ oracle.exact_values(w)).float())


def default_choices(format, device, n, k, token_counts):
    """M, whether the weight is packed, the choice, and a description."""
    w = samples.operand(format, (n, k), (1, 128), device=device)
    for activations in (None, "int8", "fp8_e4m3", *{format}.difference(oracle.WEIGHT_ONLY)):
        for weight, m in itertools.product(forms(w, activations), token_counts):
            x = torch.empty(m, k, dtype=torch.bfloat16, device=device)
            choice = tb.explain(x, weight, activations=activations)
            yield m, weight is not w, choice, f"{weight} {activations} M={m} {choice}"


def most_scratch(format, device, packed, m, n, k):
    has_panel = format == "nf4" and device == "cuda" and not packed
    return 2 * (m + n) * k + has_panel * 2 * n * k


@pytest.mark.parametrize("format", oracle.FOUR_BIT)
def test_scratch_memory(backend, format):
    """At most a 16-bit copy of the operands. At decode sizes, partial sums and a copy of x.

    A CPU decodes up to 4 tokens, from a packed weight. Otherwise each thread holds a panel of it.
    """
    on_gpu = backend.device == "cuda"
    n, k = (4096, 4096) if on_gpu else (2048, 1024)
    for m, packed, choice, context in default_choices(
        format, backend.device, n, k, (1, 4, 16, 512)
    ):
        assert choice.workspace_bytes <= most_scratch(format, backend.device, packed, m, n, k), (
            context
        )
        if m <= 16 if on_gpu else m <= 4 and packed:
            split_k = re.search(r"split_k=(\d+)", choice.configuration)
            sums = 4 * 16 * n * (int(split_k[1]) if split_k else 1)
            assert choice.workspace_bytes <= sums + 4 * 16 * k, context


@pytest.mark.parametrize(
    ("kind", "block", "weight"),
    [
        (torch.float16, "row", "nvfp4"),
        ("int8+zp", "row", "int8+zp"),
        ("int8", (1, 32), "q4_0"),
        ("int8", (3, 32), "int4"),
        ("fp8_e4m3", (128, 32), "mxfp4"),
        ("int4+zp", (1, 32), "int4"),
        ("nvfp4", (1, 16), "nvfp4"),
    ],
)
def test_a_cpu_takes_many_tokens_in_passes(kind, block, weight):
    x = samples.operand(kind, (2100, 64), block, global_scale=True)
    w = samples.operand(weight, (130, 64), "row" if weight == "int8+zp" else (1, 32))
    assert_product(tb.linear(x, tb.pack(w), out_dtype=torch.float32), x, w)


def test_scratch_memory_with_many_tokens(device):
    n, k = (4096, 4096) if device == "cuda" else (1024, 1024)
    for format in oracle.FOUR_BIT:
        for m, packed, choice, context in default_choices(format, device, n, k, [4096]):
            assert choice.workspace_bytes <= most_scratch(format, device, packed, m, n, k), context
