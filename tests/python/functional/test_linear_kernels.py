"""Every kernel and configuration that accepts a product must get it right."""

import itertools
import random

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_everywhere
from support.every_choice import check_case, pair_name, run_choices

TOKENS = (1, 7, 16, 17, 33, 64, 65, 129, 300)
CHANNELS = (1, 15, 64, 136, 257, 520)
DEPTHS = (1, 48, 128, 200, 576, 1300, 2304)

ROWS = ("row", "row")
BLOCKWISE = ((1, 128), (128, 128))
GROUPS = ((1, 128), (1, 128))
GROUPED_X = ((1, 128), "row")
LAYOUTS = (
    ROWS,
    BLOCKWISE,
    GROUPS,
    GROUPED_X,
    ("tensor", "tensor"),
    ("row", "tensor"),
    ("tensor", (128, 128)),
    ((1, 256), (1, 256)),
    ((128, 128), (64, 256)),
    ((1, 32), (1, 64)),
    ((2, 24), (5, 100)),
)
"""The blocks of x and of w."""

MAIN_PAIRS = [
    ("int8", "int8"),
    ("fp8_e4m3", "fp8_e4m3"),
    (torch.bfloat16, "int8"),
    (torch.bfloat16, "fp8_e4m3"),
    (torch.float16, "int8"),
    (torch.float16, "fp8_e4m3"),
]
X_KINDS = (*oracle.EIGHT_BIT, "int8+zp", *oracle.FLOATS)
W_KINDS = (*oracle.EIGHT_BIT, "int8+zp")


def draw_shape(draw):
    return draw.choice(TOKENS), draw.choice(CHANNELS), draw.choice(DEPTHS)


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=pair_name)
def test_main_pairs_around_tile_edges(backend, pair):
    draw = random.Random(f"{backend} {pair}")
    layouts = [ROWS, BLOCKWISE, GROUPS, GROUPED_X]
    for index, m in enumerate(TOKENS):
        for layout in layouts if backend.device == "cuda" else [layouts[index % 4]]:
            for exact in (True, False):
                shape = (m, draw.choice(CHANNELS), draw.choice(DEPTHS[2:]))
                check_case(backend, draw, pair, layout, shape, exact, ["standard", "packed"])


@pytest.mark.parametrize("x_kind", X_KINDS, ids=str)
def test_every_pair_and_scale_layout(backend, x_kind):
    draw = random.Random(f"{backend} {x_kind}")
    for w_kind in W_KINDS:
        layouts = LAYOUTS[1:] if backend.device == "cuda" else draw.sample(LAYOUTS[1:], 3)
        cases = [(ROWS, True), (ROWS, False), *((each, draw.random() < 0.6) for each in layouts)]
        for layout, exact in cases:
            check_case(backend, draw, (x_kind, w_kind), layout, draw_shape(draw), exact)


def test_zero_points_on_either_side(backend):
    draw = random.Random(str(backend))
    pairs = [("int8+zp", "int8"), ("int8", "int8+zp"), ("int8+zp", "int8+zp")]
    for pair, m in itertools.product(pairs, (1, 17, 129)):
        layout = (draw.choice(["row", "tensor"]), draw.choice(["row", "tensor"]))
        shape = (m, draw.choice(CHANNELS), draw.choice(DEPTHS))
        check_case(backend, draw, pair, layout, shape, False, ["standard", "packed"])


@pytest.mark.parametrize("pair", MAIN_PAIRS[:4], ids=pair_name)
def test_several_waves_and_long_sums(gpu_backend, pair):
    draw = random.Random(f"{gpu_backend} {pair}")
    for layout in (ROWS, BLOCKWISE):
        for shape in [(2100, 4360, 1152), (3, 20_000, 384), (40, 264, 14_336)]:
            check_case(gpu_backend, draw, pair, layout, shape, True, ["standard", "packed"])


@pytest.mark.parametrize("m", [256, 300, 384])
def test_tiles_of_tokens_that_share_block_scales(gpu_backend, m):
    """A last tile that overlaps the one before it straddles two blocks."""
    draw = random.Random(m)
    for layout in [((128, 128), (128, 128)), ((256, 256), (384, 128))]:
        check_case(gpu_backend, draw, MAIN_PAIRS[1], layout, (m, 520, 1536), True, ["packed"])


def laid_out(table, order, padding, offset):
    """The same entries, `order` being the axes from the outermost in."""
    outer, inner = table.permute(order).shape
    memory = table.new_full((offset + outer * (inner + padding),), torch.nan)
    view = memory[offset:].view(outer, -1)[:, :inner].permute(order)
    return view.copy_(table)


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
@pytest.mark.parametrize("m", [68, 128, 300, 387])
def test_scales_of_x_in_any_order_and_alignment(gpu_backend, format, m):
    """From part of one round of the prefill kernel's scales to several, over more than one wave."""
    for blocks, n in [(3, 17_500), (8, 264), (12, 17_500), (17, 264), (28, 264)]:
        shape = (m, blocks * 128)
        x = samples.operand(format, shape, (1, 128), exact=True, device="cuda")
        w = samples.operand(format, (n, shape[1]), (128, 128), exact=True, device="cuda")
        expected = oracle.product(x, w)
        for order, (padding, offset) in itertools.product(
            [(0, 1), (1, 0)], [(0, 0), (1, 0), (3, 0), (4, 1)]
        ):
            moved = samples.with_fields(x, scale=laid_out(x.scale, order, padding, offset))
            choices, outputs = run_choices(moved, w, None, torch.float32)
            for choice, out in zip(choices, outputs[0], strict=True):
                context = f"{blocks} {order} {padding} {offset} {choice}"
                assert_everywhere(out == expected, out, expected, context)


def test_scales_of_x_that_are_broadcast(gpu_backend):
    x = samples.operand("fp8_e4m3", (260, 1536), (1, 128), exact=True, device="cuda")
    w = samples.operand("fp8_e4m3", (264, 1536), (128, 128), exact=True, device="cuda")
    for part in (x.scale[:1], x.scale[:, :1], x.scale[:1, :1]):
        shared = samples.with_fields(x, scale=part.expand_as(x.scale))
        expected = oracle.product(shared, w)
        _, outputs = run_choices(shared, w, None, torch.float32)
        assert_everywhere(outputs == expected, outputs, expected, part.shape)


@pytest.mark.parametrize("m", [1, 33, 130])
def test_fp8_sums_keep_their_precision_at_length(backend, m):
    """Hopper's short accumulator would lose over a tenth of these sums without promotion."""
    x, w = (
        tb.quantize(torch.randn(rows, 16384).abs().to(backend.device), "fp8_e4m3")
        for rows in (m, 72 if backend.device == "cuda" else 17)
    )
    expected = oracle.product(x, w)
    for weight in (w, tb.pack(w, activations="fp8_e4m3")):
        choices, outputs = run_choices(x, weight, None, torch.float32)
        for choice, out in zip(choices, outputs[0], strict=True):
            assert_everywhere((out - expected).abs() <= 1e-3 * expected, out, expected, choice)


def test_int8_sums_never_saturate(backend):
    """Pairs of products overflow 16 bits, and the longest sums overflow 32."""
    one = torch.ones(1, device=backend.device)
    shapes = [(32, 32, 32), (1, 32, 4096), (2, 3, 2**17 - 1), (2, 3, 2**17 + 128)]
    for (m, n, k), codes in itertools.product(shapes, [(127, 127), (-128, -128), (127, -128)]):
        x, w = (
            tb.QuantizedTensor("int8", (rows, k), one.new_full((rows, k), code).char(), one)
            for rows, code in zip((m, n), codes, strict=True)
        )
        expected = torch.tensor(float(codes[0] * codes[1] * k), device=backend.device)
        for weight in (w, tb.pack(w, activations="int8")):
            _, outputs = run_choices(x, weight, None, torch.float32)
            assert_everywhere(outputs == expected, outputs, expected, f"{m} {n} {k} {codes}")


@pytest.mark.parametrize("format", oracle.EIGHT_BIT)
def test_every_code_is_decoded(backend, format):
    """Each output is one code, times one. Subnormal codes must survive, and NaN must show."""
    data = torch.zeros(256, 128, dtype=torch.uint8)
    data[torch.arange(256), torch.arange(256) % 128] = torch.arange(256, dtype=torch.uint8)
    one = torch.ones(1)
    codes = tb.QuantizedTensor(format, data.shape, data, one).to(backend.device)
    values = oracle.code_values(format).float().to(backend.device)

    def check(x, w, expected):
        for weight in (w, tb.pack(w, activations=getattr(x, "format", None))):
            choices, outputs = run_choices(x, weight, None, torch.float32)
            right = (outputs == expected) | (outputs.isnan() & expected.isnan())
            names = [choice.kernel for choice in choices]
            assert_everywhere(right, outputs, expected, f"{x!r:.40} {weight} {names}")

    for m in (1, 70):
        ones = torch.ones(m, 128, device=backend.device)
        quantized_ones = tb.quantize(ones, format, scale=1.0)
        for x in (ones, ones.half(), ones.bfloat16(), quantized_ones):
            check(x, codes, values)
        check(codes, quantized_ones, values[:, None])
