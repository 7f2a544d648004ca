"""`linear` as it is called, on its default kernels."""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits
from support.every_choice import forms

PAIRS = [
    ("int8", "int8"),
    ("int8+zp", "int8+zp"),
    ("fp8_e4m3", "fp8_e4m3"),
    (torch.bfloat16, "fp8_e4m3"),
    (torch.float16, "int8"),
    (torch.float32, "int8"),
]
every_pair = pytest.mark.parametrize(("x_kind", "w_kind"), PAIRS, ids=str)


@pytest.mark.parametrize("format", oracle.EIGHT_BIT)
def test_activations_are_quantized_by_the_usual_rule(backend, format):
    # The weight's block, the block asked for, and the block that this means.
    cases = [
        ("row", None, "row"),
        ("tensor", None, "row"),
        ((128, 128), None, (1, 128)),
        ("row", (1, 128), (1, 128)),
        ("row", "tensor", "tensor"),
        ((1, 64), (2, 32), (2, 32)),
    ]
    dtypes = itertools.cycle([*oracle.FLOATS, torch.bfloat16])
    for (w_block, asked, meant), m in itertools.product(cases, (1, 19, 70)):
        x = samples.varied((m, 328), next(dtypes)).to(backend.device) / 64
        w = samples.operand(format, (40, 328), w_block, device=backend.device)
        bias = torch.randn(40).to(backend.device)
        rounded = samples.rounded(x, format, meant)
        for weight in forms(w, format):
            out = tb.linear(x, weight, bias, activations=format, activation_block=asked)
            assert out.dtype == x.dtype
            assert_product(out, rounded, w, bias, backend.target, f"{weight} {asked} {m}")


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_static_activation_scales(backend, format):
    x = torch.randn(5, 256).to(backend.device)
    w = samples.operand(format, (24, 256), device=backend.device)
    for block in ("tensor", "row", (1, 128)):
        scale = (torch.rand(oracle.scale_shape(x.shape, block)) + 1) / oracle.top(format)
        data = oracle.encode(x, format, block, scale)
        q = tb.QuantizedTensor(format, x.shape, data, scale, block=block).to(backend.device)
        out = tb.linear(x, w, activations=format, activation_block=block, activation_scale=q.scale)
        assert_product(out, q, w, None, backend.target, block)
    out = tb.linear(x, w, activations=format, activation_scale=0.02)
    assert_product(out, tb.quantize(x, format, scale=0.02), w, None, backend.target)


def test_float_activations_are_never_rounded(backend):
    for format, dtype, m in itertools.product(["int8", "fp8_e4m3"], oracle.FLOATS, (1, 70)):
        w = tb.quantize(torch.eye(128, device=backend.device), format, scale=1.0)
        x = samples.varied((m, 128), dtype).to(backend.device)
        for weight in forms(w):
            out = tb.linear(x, weight, round_weights=True, out_dtype=torch.float32)
            assert torch.equal(out, x.float()), f"{format} {dtype} {m}"


@every_pair
def test_views_give_the_bits_of_their_dense_copy(backend, x_kind, w_kind):
    for (m, k), block in itertools.product([(3, 256), (70, 200)], ["row", (1, 128)]):
        x = samples.operand(x_kind, (m, k), block, device=backend.device)
        w = samples.operand(w_kind, (40, k), block, global_scale=True, device=backend.device)
        bias = torch.randn(40).to(backend.device)
        dense, packed = (tb.linear(x, weight, bias) for weight in forms(w))
        for kind in samples.VIEWS:
            x_view, w_view, bias_view = samples.operand_view((x, w, bias), kind)
            context = f"{m} {k} {block} {kind}"
            assert_same_bits(tb.linear(x_view, w_view, bias_view), dense, context)
            assert_same_bits(tb.linear(x_view, tb.pack(w_view), bias_view), packed, context)
            if isinstance(x, torch.Tensor):
                outputs = (tb.linear(each, w, activations=w.format) for each in (x_view, x))
                assert_same_bits(*outputs, context)


def test_leading_axes(backend):
    w = samples.operand("int8", (9, 48), device=backend.device)
    for shape in [(48,), (2, 3, 48), (2, 1, 5, 48)]:
        x = torch.randn(shape).to(backend.device)
        for view in (x, samples.as_view(x, "transposed"), x[..., :1].expand(shape)):
            assert_product(tb.linear(view, w), view, w, None, backend.target, shape)
        for block in ("row", "tensor", (2, 16)):
            q = samples.rounded(x, "int8", block)
            rounding = tb.linear(x, w, activations="int8", activation_block=block)
            for out in (tb.linear(q, w), rounding):
                assert_product(out, q, w, None, backend.target, f"{shape} {block}")


@every_pair
def test_empty(backend, x_kind, w_kind):
    shapes = [(0, 16, 16), (16, 0, 16), (16, 16, 0), (0, 0, 0)]
    for (m, n, k), block in itertools.product(shapes, ["row", (1, 128)]):
        x = samples.operand(x_kind, (m, k), block, device=backend.device)
        w = samples.operand(w_kind, (n, k), block, device=backend.device)
        bias = torch.randn(n).to(backend.device)
        for weight in forms(w):
            assert torch.equal(
                tb.linear(x, weight, bias, out_dtype=torch.float32), bias.expand(m, n)
            )
            if isinstance(x, torch.Tensor):
                assert torch.equal(tb.linear(x, weight, activations=w.format), x.new_zeros(m, n))


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_nan_reaches_only_its_row_or_column(backend, format):
    cases = itertools.product((3, 70), ("row", (1, 128)), (None, format), oracle.FLOATS)
    for m, block, activations, dtype in cases:
        x, weight = torch.randn(m, 200).to(dtype), torch.randn(40, 200)
        x[1, 199] = weight[17, 0] = torch.nan
        expected = torch.zeros(m, 40, dtype=torch.bool)
        expected[1] = expected[:, 17] = True
        w = tb.quantize(weight.to(backend.device), format, block=block)
        for form in forms(w, activations):
            out = tb.linear(x.to(backend.device), form, activations=activations)
            assert torch.equal(out.isnan().cpu(), expected), f"{m} {form} {activations} {dtype}"


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_no_row_affects_another(backend, format):
    w = tb.pack(samples.operand(format, (40, 200), device=backend.device), activations=format)
    for m, activations in itertools.product((3, 70), (None, format)):
        x = torch.randn(m, 200).bfloat16().to(backend.device)
        changed = torch.cat([x[:1], x[1:] * 1e30])
        first, second = (tb.linear(each, w, activations=activations)[0] for each in (x, changed))
        assert_same_bits(first, second)


@every_pair
def test_extreme_scales_do_not_overflow_on_the_way(backend, x_kind, w_kind):
    def resized(q, size):
        if isinstance(q, torch.Tensor):
            return q
        return samples.with_fields(q, scale=(torch.rand_like(q.scale) * 0.2 + 0.9) * size)

    large, small = 2.0**39, 2.0**-39
    sizes = [(large, small), (small, large), (small, small), (large, large)]
    for m, block, (x_size, w_size) in itertools.product((2, 70), ("row", (1, 128)), sizes):
        x = resized(samples.operand(x_kind, (m, 256), block, device=backend.device), x_size)
        w = resized(samples.operand(w_kind, (24, 256), block, device=backend.device), w_size)
        for weight in forms(w, getattr(x, "format", None)):
            out = tb.linear(x, weight, out_dtype=torch.float32)
            assert_product(out, x, w, None, backend.target, f"{m} {weight} {x_size} {w_size}")


def test_outputs_overflow_to_infinity(backend):
    signs = torch.tensor([[1.0], [-1.0]], device=backend.device)
    for format, m in itertools.product(("int8", "fp8_e4m3"), (1, 70)):
        w = tb.quantize(signs.expand(2, 128) * 100, format)
        x = torch.full((m, 128), 100.0, dtype=torch.float16, device=backend.device)
        for activations in (None, format):
            out = tb.linear(x, w, activations=activations)
            assert out.tolist() == [[torch.inf, -torch.inf]] * m


def test_fused_layers_keep_their_own_global_scales(backend):
    ones = torch.ones(32, 16, device=backend.device)
    halves = torch.tensor([1.0, 0.5], device=backend.device).repeat_interleave(16)[:, None]
    w = samples.with_fields(tb.quantize(ones, "fp8_e4m3", scale=1.0), global_scale=halves)
    for weight in forms(w):
        assert tb.linear(ones[:1], weight).tolist() == [[16.0] * 16 + [8.0] * 16]


def test_output_dtype_defaults():
    w = samples.operand("int8", (4, 8))
    for dtype in oracle.FLOATS:
        assert tb.linear(torch.ones(1, 8, dtype=dtype), w).dtype == dtype
    assert tb.linear(w, w).dtype == torch.bfloat16


def test_gradients_reach_the_input_and_the_bias(device):
    w = samples.operand("int8", (9, 48), device=device)
    x, bias = (torch.randn(shape).to(device).requires_grad_() for shape in [(2, 3, 48), (9,)])
    upstream = torch.randn(2, 3, 9).to(device)
    grads = torch.autograd.grad(tb.linear(x, tb.pack(w), bias), (x, bias), upstream)
    torch.testing.assert_close(grads[0], (upstream.double() @ oracle.exact_values(w)).float())
    torch.testing.assert_close(grads[1], upstream.sum((0, 1)))


def test_the_gradient_passes_blocks_that_stop_at_each_batch(device):
    w = samples.operand("int8", (9, 256), device=device)
    x = torch.randn(2, 3, 256).to(device).requires_grad_()
    tb.linear(x, w, activations="int8", activation_block=(128, 128)).sum().backward()
    torch.testing.assert_close(x.grad, oracle.exact_values(w).sum(0).float().expand_as(x))


def test_explain_names_the_kernel_and_the_target(backend):
    x = torch.ones(4, 256, device=backend.device)
    w = tb.pack(samples.operand("int8", (64, 256), device=backend.device), activations="int8")
    explanation = tb.explain(x, w, activations="int8")
    assert explanation.target == backend.target
    assert explanation.kernel in str(explanation) and "256" in explanation.reason
