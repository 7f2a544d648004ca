"""rms_norm, fused_linear and rotary_embedding: against float64, and against their own parts."""

import pytest
import torch

import tightbit as tb
from support import samples
from support.comparisons import assert_everywhere, assert_product, assert_same_bits
from tightbit._native import targets

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FLOAT32_ERROR = 2.0**-20
WIDTH = 256


def assert_rounded(actual, expected, magnitude=None):
    """Within one rounding of a float32 result."""
    info = torch.finfo(actual.dtype)
    magnitude = expected.abs() if magnitude is None else magnitude
    bound = FLOAT32_ERROR * magnitude + expected.abs().clamp(min=info.tiny) * info.eps / 2
    assert actual.shape == expected.shape
    assert_everywhere((actual.cpu().double() - expected).abs() <= bound, actual, expected)


def exact_norm(x, weight, eps=1e-6, offset=0):
    x = x.cpu().double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.cpu().double() + offset)


def on_portable_code(function, *tensors):
    with targets.capped("cpu", "portable"):
        return function(*(each.cpu() for each in tensors))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(backend, dtype):
    def norm(x, weight):
        return tb.rms_norm(x, weight, eps=1e-3, weight_offset=1)

    for shape in [(5, 8), (3, 77), (2, 3, 4096), (2, 32768 + 264), (384,), (70, 1000)]:
        x = samples.varied(shape, dtype).clamp(-200, 200).to(backend.device)
        weight = torch.randn(shape[-1]).to(x)
        out = norm(x, weight)
        assert_rounded(out, exact_norm(x, weight, 1e-3, 1))
        assert_same_bits(out, on_portable_code(norm, x, weight))
    assert_same_bits(norm(x[:, 1::2], weight[1::2]), norm(x[:, 1::2].clone(), weight[1::2].clone()))
    assert norm(x[:0], weight).shape == (0, 1000)


def test_a_row_that_is_not_finite_spoils_no_other(device):
    x = torch.full((3, 64), 1e30, device=device)
    x[1, 5] = torch.inf
    out = tb.rms_norm(x, torch.ones(64, device=device))
    assert out[1].isnan().all()
    assert_rounded(out[::2], torch.ones(2, 64).double())


def weights_of(device, *formats_and_rows):
    return [
        tb.quantize(torch.randn(rows, WIDTH, device=device) / 16, format)
        for format, rows in formats_and_rows
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_products_of_unlike_formats_lie_side_by_side(backend, dtype, tokens):
    weights = weights_of(backend.device, ("q4_k", 72), ("q6_k", 33), ("nvfp4", 64), ("int8", 7))
    x = torch.randn(tokens, WIDTH).to(backend.device, dtype)
    norm, biases = torch.randn(WIDTH).to(x), [None, torch.randn(33).to(x), None, None]
    out = tb.fused_linear(x, list(map(tb.pack, weights)), biases, norm_weight=norm)
    for part, w, bias in zip(out.split([72, 33, 64, 7], -1), weights, biases, strict=True):
        assert_product(part, tb.rms_norm(x, norm), w, bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [64, 37])
def test_the_steps_after_the_products(backend, dtype, rows):
    weights = [tb.pack(w) for w in weights_of(backend.device, ("nvfp4", rows), ("q4_0", rows))]
    x = torch.randn(2, 3, WIDTH).to(backend.device, dtype)
    # A CPU activates the products before it rounds them.
    wide = {"out_dtype": torch.float32} if x.is_cpu else {}
    y = torch.cat([tb.linear(x, w, **wide) for w in weights], -1).cpu().double()
    for activation in (tb.Activation(), tb.Activation("gelu_tanh", gate="even_rows")):
        activated = tb.fused_linear(x, weights, activation=activation)
        assert_rounded(activated, activation(y), 4 * y.square().amax(-1, keepdim=True))

    residual, norm = torch.randn(2, 3, rows).to(x), torch.randn(rows).to(x)
    options = {"activation": activation, "residual": residual, "residual_scale": 0.25}
    for weight, added in [(None, activated.cpu().double()), (norm, exact_norm(activated, norm))]:
        out = tb.fused_linear(x, weights, output_norm_weight=weight, **options)
        assert_rounded(out, residual.cpu() + added / 4, residual.cpu().abs() + added.abs())


def test_activations_are_quantized_as_in_linear(device):
    (w,) = map(tb.pack, weights_of(device, ("int8", 64)))
    x = torch.randn(5, WIDTH, device=device).bfloat16()
    for activations in ("int8", "auto"):
        out = tb.fused_linear(x, [w], activations=activations)
        assert_same_bits(out, tb.linear(x, w, activations=activations))


def test_gradients_and_weights_that_are_not_packed(device):
    weights = weights_of(device, ("nvfp4", 32), ("int8", 32))
    x, norm = (torch.randn(shape, device=device) for shape in ((3, WIDTH), WIDTH))
    residual = torch.randn(3, 32, device=device)
    options = {"norm_weight": norm, "activation": "silu", "residual": residual}
    fused = tb.fused_linear(x, list(map(tb.pack, weights)), **options)
    leaves = [each.requires_grad_() for each in (x, norm, residual)]
    gate, up = (torch.rms_norm(x, [WIDTH], norm, 1e-6) @ w.dequantize().T for w in weights)
    expected = residual + torch.nn.functional.silu(gate) * up
    wanted = torch.autograd.grad(expected.sum(), leaves)
    for given in (weights, list(map(tb.pack, weights))):
        out = tb.fused_linear(x, given, **options)
        found = (fused, out, *torch.autograd.grad(out.sum(), leaves))
        torch.testing.assert_close(found, (expected, expected, *wanted), rtol=1e-4, atol=1e-4)


def exact_rotation(x, cos, sin, size):
    """Of `[B, heads, T, D]`."""
    cos, sin = (each.cpu().double().tile(size // each.shape[-1])[:, None] for each in (cos, sin))
    first, second = x[..., :size].chunk(2, -1)
    rotated = x[..., :size] * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([rotated, x[..., size:]], -1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("size", "rotary", "table", "has_norms"),
    [(64, 64, 64, False), (128, 128, 64, True), (256, 192, 192, True), (22, 10, 5, True)],
)
def test_rotary_embedding(backend, dtype, size, rotary, table, has_norms):
    def run(qkv, cos, sin, cache, norms):
        names = ("query_norm_weight", "key_norm_weight") if has_norms else ()
        options = dict(zip(names, norms, strict=False))
        filled = cache[..., :9, :]
        return tb.rotary_embedding(qkv, cos, sin, *filled, rotary_size=rotary, **options), cache

    qkv = torch.randn(3, 5, 10 * size).to(backend.device, dtype)
    angles = torch.randn(3 if has_norms else 1, 5, table) * 3
    cos, sin, norms = angles.cos().to(qkv), angles.sin().to(qkv), torch.randn(2, size).to(qkv)
    before = torch.randn(2, 3, 2, 12, size).to(qkv)
    queries, cache = run(qkv, cos, sin, before.clone(), norms)

    q, k, v = qkv.cpu().double().unflatten(-1, (10, size)).transpose(1, 2).split([6, 2, 2], 1)
    if has_norms:
        q, k = exact_norm(q, norms[0]), exact_norm(k, norms[1])
    for found, given in [(queries, q), (cache[0, :, :, 4:9], k)]:
        largest = given.abs().amax(-1, keepdim=True)
        assert_rounded(found, exact_rotation(given, cos, sin, rotary), 2 * largest)
    assert_same_bits(cache[1, :, :, 4:9], v.to(dtype))
    others = [0, 1, 2, 3, 9, 10, 11]
    assert_same_bits(cache[..., others, :], before[..., others, :])
    portable = on_portable_code(run, qkv, cos, sin, before.clone(), norms)
    assert_same_bits(queries, portable[0])
    assert_same_bits(cache, portable[1])


def test_autograd_learns_that_the_cache_was_written():
    keys, values, a = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 1, 8), torch.ones(8)
    y = (a.requires_grad_() * keys).sum()
    tb.rotary_embedding(torch.ones(1, 1, 24), *torch.ones(2, 1, 1, 8), keys, values)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_they_compile(device):
    qkv, down = ([tb.pack(w)] for w in weights_of(device, ("nvfp4", 128), ("int8", 2 * WIDTH)))
    norm = torch.randn(WIDTH, device=device)

    def step(x, cos, keys, values):
        projected = tb.fused_linear(x, qkv, norm_weight=norm)
        queries = tb.rotary_embedding(projected, cos, -cos, keys, values)
        return queries, tb.rms_norm(tb.fused_linear(x, down, activation="silu", residual=x), norm)

    x, cos = torch.randn(2, 3, WIDTH, device=device), torch.randn(1, 3, 32, device=device)
    results = []
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        cache = [torch.zeros(2, 1, 5, 32, device=device) for _ in range(2)]
        results.append([*function(x, cos, *cache), *cache])
    for eager, compiled in zip(*results, strict=True):
        assert eager.any()
        assert_same_bits(compiled, eager)


def test_bad_arguments():
    x, (w,) = torch.randn(2, WIDTH), map(tb.pack, weights_of("cpu", ("int8", 7)))
    qkv, table, cache = torch.randn(1, 2, 96), torch.randn(1, 2, 32), torch.zeros(1, 1, 4, 32)

    def rotary(qkv=qkv, cos=table, keys=cache, **options):
        return tb.rotary_embedding(qkv, cos, table, keys, cache.clone(), **options)

    cases = {
        "weight must have shape": lambda: tb.rms_norm(x, x[0, :5]),
        "weight must be float32, got float16": lambda: tb.rms_norm(x, x[0].half()),
        "eps must be finite and not negative": lambda: tb.rms_norm(x, x[0], eps=-1),
        "with the columns of x": lambda: tb.fused_linear(x[:, :64], [w]),
        "equally wide": lambda: tb.fused_linear(x, [w], activation="silu"),
        "residual must have the shape": lambda: tb.fused_linear(x, [w], residual=x),
        "needs a residual": lambda: tb.fused_linear(x, [w], residual_scale=2),
        "a list of one or more": lambda: tb.fused_linear(x, w),
        "an entry for each weight": lambda: tb.fused_linear(x, [w], [None, None]),
        "whole heads of 32": lambda: rotary(qkv=qkv[..., :80]),
        "a row for each of the 2 tokens": lambda: rotary(keys=cache[:, :, :1]),
        "keys must have shape": lambda: rotary(keys=cache.expand(2, -1, -1, -1)),
        "must not overlap": lambda: rotary(keys=cache[:, :, :1].expand(-1, -1, 4, -1)),
        "cos must have a row": lambda: rotary(cos=table[:, :1]),
        "rotary_size must be even": lambda: rotary(rotary_size=64),
        "no derivatives": lambda: rotary(qkv=qkv.clone().requires_grad_()),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not cache.any()
