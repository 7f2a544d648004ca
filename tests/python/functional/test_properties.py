"""Any format, shape, placement and pattern of values, on every instruction set of a device.

The examples are the same in every run. `--examples=N` draws more of them.
"""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import tightbit as tb
from support import gguf_oracle, oracle, poison, samples, strategies
from support.comparisons import (
    assert_everywhere,
    assert_same_bits,
    assert_same_leaves,
    assert_same_quantized,
    product_limits,
)
from support.guards import Guards
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._native import targets

MOST_CPU_PRODUCT = 2**20
"""Multiplications. The generic kernel takes some pairs, and is slow."""

every_format = pytest.mark.parametrize("format", tb.formats())


@pytest.fixture
def for_examples(request):
    """Runs `check(draw)` on examples that depend only on the test's name."""

    def run(check):
        @settings(
            max_examples=request.config.getoption("--examples"),
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @seed(request.node.name)
        @given(st.data())
        def each(data):
            check(lambda strategy, label=None: data.draw(strategy, label=label))

        each()

    return run


def on_every_target(draw, device, function, *operands):
    """Yields each target, and what `function` gives there for placed operands, in dirty memory.

    That must have the bits of the same call on dense copies, and leave the operands as they were.
    """
    guards = Guards(device, draw(strategies.placements, "placements"))
    placed = guards.place(operands)
    dense = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), operands)
    usable = targets.usable_targets(device)
    # sm_120 has all that those two add to sm_80.
    for target in (t for t in usable if t not in ("sm_89", "sm_100") or t == usable[-1]):
        note(f"on {target}")
        with targets.capped(device, target):
            with poison.new_memory(device):
                result = function(*placed)
            plain = function(*dense)
        assert_same_leaves(result, plain, "against dense copies")
        yield target, pytree.tree_map(torch.Tensor.cpu, result)
    guards.assert_untouched()


def draw_floats(draw, shape, patterns):
    return draw(strategies.values(shape, patterns), "values").make()


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_quantize_gives_the_oracles_bytes(device, for_examples, format):
    @for_examples
    def _(draw):
        x = draw_floats(draw, draw(strategies.shapes(format), "shape"), strategies.PATTERNS)
        block, rule = draw(strategies.blocks(format), "block"), draw(strategies.rules(format))
        symmetric = draw(strategies.kinds(format), "kind") == format
        expected = samples.rounded(x, format, block, symmetric, rule)
        # Scales that were chosen for other values, so that some of these saturate.
        other = samples.rounded(x.flip(-1) / 2, format, block, symmetric)
        if format == "nvfp4":
            tables = {"scale": other.global_scale}
            static = samples.rounded(x, format, global_scale=other.global_scale).data
        else:
            tables = {"scale": other.scale, "zero_point": other.zero_point}
            static = oracle.encode(x, format, block, **tables)

        def quantize(x, tables):
            return (
                tb.quantize(x, format, block=block, symmetric=symmetric, scale_rule=rule),
                tb.quantize(x, format, block=block, **tables).data,
            )

        for _, (q, codes) in on_every_target(draw, device, quantize, x, tables):
            assert_same_quantized(q, expected, "dynamic")
            assert_same_bits(codes, static, "static")


@pytest.mark.parametrize("format", oracle.GGUF)
def test_gguf_blocks_are_the_same_everywhere_and_near_their_values(device, for_examples, format):
    """A search has no oracle for its bytes, so the oracle decodes them."""
    layout = gguf_oracle.LAYOUTS[format]

    @for_examples
    def _(draw):
        shape, rule = draw(strategies.shapes(format), "shape"), draw(strategies.rules(format))
        values = draw(strategies.values(shape, strategies.PATTERNS), "values")
        x = values.make()
        with targets.capped("cpu", "portable"):
            first = tb.quantize(x, format, scale_rule=rule)
        for _, q in on_every_target(
            draw, device, lambda x: tb.quantize(x, format, scale_rule=rule), x
        ):
            assert_same_quantized(q, first)

        blocks = (math.prod(shape) // layout.values, layout.values)
        x, decoded = x.double().view(blocks), oracle.exact_values(first).view(blocks)
        amax = x.abs().amax(1, keepdim=True)
        assert_everywhere(
            torch.where(amax.isfinite(), decoded.isfinite(), decoded.isnan()), decoded, x
        )
        if values.pattern in strategies.ORDINARY:
            two_steps = 2 * 2 * amax / (len(layout.levels) - 1)
            assert_everywhere((decoded - x).abs() <= two_steps, decoded, x)


@every_format
def test_dequantize_gives_the_oracles_values(device, for_examples, format):
    @for_examples
    def _(draw):
        shape, block = draw(strategies.shapes(format)), draw(strategies.blocks(format), "block")
        kind, dtype = draw(strategies.kinds(format), "kind"), draw(strategies.float_dtypes)
        torch.manual_seed(draw(strategies.seeds, "seed"))
        q = samples.operand(kind, shape, block, global_scale=draw(st.booleans(), "global scale"))
        if draw(st.booleans(), "any bytes"):
            q = with_any_bytes(q)
        if format == "int4" and draw(st.booleans(), "column order"):
            q = samples.with_column_order(q)
        expected = oracle.dequantize(q, dtype)
        for _, values in on_every_target(draw, device, lambda q: q.dequantize(dtype), q):
            assert_same_bits(values, expected)


def with_any_bytes(q):
    """In the codes and the scales. GGUF's scales stay finite."""
    if q.format in oracle.GGUF:
        return samples.with_fields(q, data=gguf_oracle.finite_blocks(q.format, q.shape))

    def scrambled(tensor):
        size = (tensor.numel(), tensor.element_size())
        return torch.randint(256, size, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)

    return samples.with_fields(q, data=scrambled(q.data), scale=scrambled(q.scale))


def draw_quantized(draw, format, shape):
    """Codes and scales that span their ranges, or those of some pattern of values."""
    kind, block = draw(strategies.kinds(format), "kind"), draw(strategies.blocks(format), "block")
    x = draw_floats(draw, shape, strategies.ORDINARY)
    if draw(st.booleans(), "random codes"):
        return samples.operand(kind, shape, block, global_scale=draw(st.booleans(), "global scale"))
    return tb.quantize(x, format, block=block, symmetric=kind == format)


def draw_activations(draw, x_format, shape):
    """`x`, the options that go with it, and the values that it is multiplied as."""
    if x_format is None:
        x = draw_floats(draw, shape, strategies.ORDINARY)
        return x, {}, x
    if x_format in oracle.WEIGHT_ONLY or draw(st.booleans(), "quantized beforehand"):
        x = draw_quantized(draw, x_format, shape)
        return x, {}, x
    x, block = draw_floats(draw, shape, strategies.ORDINARY), draw(strategies.blocks(x_format))
    options = {"activations": x_format, "activation_block": block}
    return x, options, samples.rounded(x, x_format, block)


@every_format
def test_linear_is_within_its_bound_of_float64(device, for_examples, format):
    usual = [None, None, "int8", "fp8_e4m3", format]
    x_formats = st.sampled_from([*usual * 4, *oracle.FORMATS])

    @for_examples
    def _(draw):
        x_format = draw(x_formats, "x format")
        unit = math.lcm(strategies.unit_of(format), strategies.unit_of(x_format))
        k, m = draw(strategies.row_lengths(unit), "K"), draw(strategies.extents(130), "M")
        most = 260 if device == "cuda" else min(MOST_CPU_PRODUCT // max(m * k, 1), 260)
        n = draw(strategies.extents(most), "N")
        x, options, multiplied = draw_activations(draw, x_format, (m, k))
        w = draw_quantized(draw, format, (n, k))
        bias_dtype = draw(st.none() | strategies.float_dtypes, "bias")
        bias = bias_dtype and torch.randn(n).to(bias_dtype)
        dtype = draw(strategies.float_dtypes, "out_dtype")
        suited = None if x_format in oracle.WEIGHT_ONLY else x_format
        packing = draw(st.sampled_from([suited, suited, "unpacked", "int8", None]), "packed for")
        choice = draw(st.integers(0, 255), "choice")

        def multiply(x, w, bias):
            """As it is called, and on one of the choices that tuning may make."""
            if packing != "unpacked":
                w = tb.pack(w, activations=packing)
            arguments = op_arguments(x, w, bias, out_dtype=dtype, **options)
            return (
                tb.linear(x, w, bias, out_dtype=dtype, **options),
                explain.run_choice(arguments, choice % len(explain.choices(arguments))),
            )

        limits = None
        for target, outputs in on_every_target(draw, device, multiply, x, w, bias):
            if device == "cuda" or limits is None:
                limits = product_limits(multiplied, w, bias, dtype, target)
            expected, allowed = limits
            # An answer that the dtype cannot hold is an infinity.
            lowest, highest = (expected - allowed).to(dtype), (expected + allowed).to(dtype)
            for out in outputs:
                assert (out.shape, out.dtype) == (expected.shape, dtype)
                overflows = out.isinf() & ((out == lowest) | (out == highest))
                is_near = (out.double() - expected).abs() <= allowed
                assert_everywhere(is_near | overflows, out, expected)
