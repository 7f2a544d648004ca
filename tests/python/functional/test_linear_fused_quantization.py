"""What a GPU's kernels round for themselves: a few activations, and NVFP4 weights on request."""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_everywhere, assert_product, assert_same_bits
from support.tuning_support import plan
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._native import targets
from tightbit.cli._bench.rounded_weights import rounded_values

FP8 = "fp8_e4m3"


@pytest.fixture
def hopper():
    if "sm_90a" not in targets.usable_targets("cuda"):
        pytest.skip("needs a Hopper GPU")
    return "cuda"


def every_tuned_output(x, w, **options):
    arguments = op_arguments(x, w, out_dtype=torch.float32, **options)
    for index, choice in enumerate(explain.choices(arguments)):
        if not choice.generic:
            yield choice, explain.run_choice(arguments, index)


def name_of(choice):
    return choice.kernel, choice.configuration


def assert_as_apart(outputs, apart, context=""):
    """Each call is offered its own likeliest configurations. Others add in another order."""
    outputs, first = list(outputs), next(iter(apart.values()))
    assert len(apart.keys() & {name_of(c) for c, _ in outputs}) >= len(outputs) / 4, context
    allowed = 2.0**-16 * first.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    for choice, out in outputs:
        if name_of(choice) in apart:
            assert_same_bits(out, apart[name_of(choice)], f"{context} {choice}")
        else:
            is_near = ((out - first).abs() <= allowed) | ~(out.isfinite() | first.isfinite())
            assert is_near.all(), f"{context} {choice}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "w_kind"),
    [("int8", "int8"), (FP8, FP8), ("fp8_e5m2", "fp8_e5m2"), (FP8, "mxfp4"), (FP8, "nvfp4")],
)
def test_few_activations_get_the_codes_of_quantize(hopper, format, w_kind):
    static = torch.tensor(0.05, device=hopper)
    rules = [("row", None), ("tensor", None), ((1, 128), None), ("tensor", static)]
    dtypes = itertools.cycle([torch.bfloat16, torch.float16, torch.bfloat16])
    # The tiles of 1000 channels can be shared out evenly among clusters.
    sizes = [
        (1, 136, 4128),
        (1, 136, 16_512),
        (2, 136, 96),
        (3, 136, 1312),
        (5, 136, 4640),
        (7, 1000, 9248),
        (8, 136, 576),
        (13, 136, 2336),
        (16, 136, 4128),
        (16, 1000, 5152),
    ]
    for (block, scale), (m, n, k) in itertools.product(rules, sizes):
        w_block = (128, 128) if block == (1, 128) and m % 2 else "row"
        w = tb.pack(samples.operand(w_kind, (n, k), w_block, device=hopper), activations=format)
        x = samples.varied((m, k), next(dtypes)).to(hopper)
        x[m // 2, : k // 2] = 0
        if m == 13:
            x[3, 5], x[7, -1], x[9] = torch.nan, torch.inf, 0
        options = {"activations": format, "activation_block": block, "activation_scale": scale}
        assert tb.explain(x, w, **options).workspace_bytes == 0, (block, m, k)
        codes = tb.quantize(x, format, block=block, scale=scale)
        apart = {name_of(choice): out for choice, out in every_tuned_output(codes, w)}
        if format == "int8" and scale is not None:
            # Such codes cannot hold what is not finite.
            for out in apart.values():
                out[~x.isfinite().all(1)] = torch.nan
        assert_as_apart(every_tuned_output(x, w, **options), apart, f"{block} {scale} {m} {k}")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", FP8])
def test_each_stretch_of_a_row_is_searched_for_its_scale(hopper, format):
    """Every depth block has a token's largest value in turn."""
    m, blocks = 16, 48
    w = tb.pack(samples.operand(format, (1024, blocks * 128), device=hopper), activations=format)
    for first in range(0, blocks, m):
        x = torch.randn(m, blocks, 128, device=hopper).bfloat16()
        x[range(m), range(first, first + m), 77] = 50
        x = x.flatten(1)
        apart = {
            name_of(choice): out for choice, out in every_tuned_output(tb.quantize(x, format), w)
        }
        assert_as_apart(every_tuned_output(x, w, activations=format), apart)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "block"), [("int8", "row"), (FP8, "row"), (FP8, (128, 128))])
def test_a_decode_of_8_bit_weights_is_one_launch(hopper, format, block):
    """Codes that another kernel wrote would need a workspace."""
    for n, k in [(4096, 4096), (28_672, 4096), (4096, 14_336), (8192, 8192)]:
        w = tb.quantize(torch.randn(n, k, device=hopper).bfloat16(), format, block=block)
        packed = tb.pack(w, activations=format)
        for m in (1, 5, 16):
            x = samples.varied((m, k), torch.bfloat16).to(hopper)
            assert tb.explain(x, packed, activations=format).workspace_bytes == 0, (m, n, k)
            codes = tb.quantize(x, format, block="row" if block == "row" else (1, 128))
            assert_product(tb.linear(x, packed, activations=format), codes, w)


@pytest.mark.gpu
def test_a_kernel_that_rounds_is_tuned_apart_from_one_given_codes(hopper):
    w = tb.pack(tb.quantize(torch.randn(256, 1024, device=hopper), FP8), activations=FP8)
    for m, is_shared in [(1, False), (16, False), (17, True)]:
        x = torch.randn(m, 1024, device=hopper).bfloat16()
        slots = plan(x, w, activations=FP8).slot, plan(tb.quantize(x, FP8), w).slot
        assert (slots[0] == slots[1]) == is_shared, slots


@pytest.mark.parametrize("format", ["int8", FP8])
@pytest.mark.parametrize("m", [1, 3, 32])
def test_a_static_scale_of_zero_leaves_the_bias(backend, format, m):
    w = tb.pack(tb.quantize(torch.randn(64, 256).to(backend.device), format), activations=format)
    x, bias = torch.randn(m, 256).bfloat16().to(w.device), torch.randn(64).bfloat16().to(w.device)
    x[:, ::2] = 0
    scale = torch.zeros(1, device=w.device)
    out = tb.linear(x, w, bias, activations=format, activation_scale=scale)
    assert_same_bits(out, bias.repeat(m, 1))


def nvfp4_under(scale_bytes, device):
    """Each block has all sixteen codes."""
    rows, blocks = scale_bytes.shape
    codes = (torch.arange(blocks * 16) + torch.arange(rows)[:, None]) % 16
    data = oracle.to_data(codes.to(torch.uint8), "nvfp4")
    scale = scale_bytes.to(torch.uint8)
    return tb.QuantizedTensor("nvfp4", codes.shape, data, scale).to(device)


def every_scale_within_reach(device):
    """A row for each largest scale."""
    largest = torch.arange(8, 127)[:, None]
    least = (largest // 8 * 8 - 80).clamp(min=8)
    return nvfp4_under(torch.maximum(largest - torch.arange(88), least), device)


def to_four_bits(values):
    """Rounded as E4M3 would be, with each row's largest scale from 32 to 60."""
    unit = torch.exp2((values.abs().amax(1, keepdim=True) / 6).log2().floor()) / 32
    return (values / unit).float().to(torch.float8_e4m3fn).double() * unit


@pytest.mark.gpu
@pytest.mark.parametrize("round_weights", [False, True])
def test_every_nvfp4_value_on_the_fp8_units(hopper, round_weights):
    """Each output is one weight."""
    w = every_scale_within_reach(hopper)
    values = oracle.exact_values(w)
    expected = (to_four_bits(values) if round_weights else values).T
    assert not torch.equal(to_four_bits(values), values)
    packed = tb.pack(w, activations=FP8)
    ones = torch.eye(w.shape[1], device=hopper)
    for tokens in (slice(None), slice(3, 10), slice(-40, None)):
        x = tb.quantize(ones[tokens], FP8, scale=1.0)
        for choice, out in every_tuned_output(x, packed, round_weights=round_weights):
            assert "w4a8" in choice.kernel
            assert_everywhere(out == expected[tokens], out, expected[tokens], choice)


@pytest.mark.gpu
@pytest.mark.parametrize("odd_scale", [0x20, 0x03, 0x00, 0xF8], ids=hex)
def test_nvfp4_that_fp8_cannot_hold_is_never_rounded(hopper, odd_scale):
    """A scale that is too far down, subnormal, zero or negative keeps it on the 16-bit units."""
    scale_bytes = torch.full((70, 8), 0x79 if odd_scale >= 0x20 else 0x11)
    scale_bytes[69, 5] = odd_scale
    w = nvfp4_under(scale_bytes, hopper)
    x = tb.quantize(torch.eye(128, device=hopper), FP8, scale=1.0)
    packed = tb.pack(w, activations=FP8)
    out = tb.linear(x, packed, round_weights=True, out_dtype=torch.float32)
    assert not tb.explain(x, packed, round_weights=True).generic
    assert torch.equal(out.double(), oracle.exact_values(w).T)


@pytest.mark.gpu
def test_blocks_of_zeros_may_have_any_nvfp4_scale(hopper):
    values = torch.randn(64, 256, device=hopper)
    values[:, 32:64] = values[9] = 0
    q = tb.quantize(values, "nvfp4")
    q.scale[9], q.scale[:, 2] = 0, 0
    x = tb.quantize(torch.eye(256, device=hopper), FP8, scale=1.0)
    for choice, out in every_tuned_output(x, tb.pack(q, activations=FP8)):
        assert "w4a8" in choice.kernel
        assert_same_bits(out + 0, q.dequantize().T + 0, choice)


def test_the_benchmarks_round_weights_as_the_kernel_does(device):
    half = torch.tensor(0.5, device=device)
    w = samples.with_fields(every_scale_within_reach(device), global_scale=half)
    expected = to_four_bits(oracle.exact_values(w) * 2) / 2
    assert torch.equal(rounded_values(w).double(), expected)
    w.scale[-1, -1] -= 1
    assert rounded_values(w) is None
