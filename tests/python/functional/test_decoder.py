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


JOINED = {
    "4-bit": [("nvfp4", {}), ("int4", {}), ("mxfp4", {})],
    "8-bit": [("fp8_e4m3", {}), ("int8", {"symmetric": False}), ("int8", {})],
    "blocks": [("fp8_e4m3", {"block": (128, 128)})] * 3,
    "gguf": [("q4_k", {}), ("q6_k", {}), ("q8_0", {})],
}


def joined_weights(kind, rows, columns, device):
    return [
        tb.quantize(torch.randn(n, columns, device=device) / columns**0.5, format, **options)
        for n, (format, options) in zip(rows, JOINED[kind], strict=False)
    ]


def launches_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [
        event.name
        for event in profile.events()
        if "tightbit" in event.name and "cuda" in event.name
    ]


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kind", JOINED)
def test_a_few_tokens_meet_weights_of_one_scheme(device, kind, dtype):
    for rows, columns in [
        ((200, 72, 33), 256),
        ((200, 72, 8), 512),
        ((1024, 256, 256), 4096),
        ((64, 1), 8192),
    ]:
        columns -= 96 if kind == "8-bit" else 0
        weights = joined_weights(kind, rows, columns, device)
        packed = list(map(tb.pack, weights))
        norm = torch.randn(columns).to(device, dtype)
        biases = [torch.randn(n).to(norm) if i != 1 else None for i, n in enumerate(rows)]
        for tokens in (1, 2, 7, 16):
            x = (torch.randn(tokens, columns) * torch.logspace(-2, 2, tokens)[:, None]).to(norm)
            out = tb.fused_linear(x, packed, biases, norm_weight=norm)
            for part, w, bias in zip(out.split(rows, -1), weights, biases, strict=True):
                assert_product(part, tb.rms_norm(x, norm), w, bias)
            assert_same_bits(tb.fused_linear(x, packed, biases, norm_weight=norm), out)
            residual = torch.randn_like(out)
            added = tb.fused_linear(
                x, packed, biases, norm_weight=norm, residual=residual, residual_scale=2
            )
            expected = residual.double() + 2 * out.double()
            assert_near(added, expected, residual.abs() + 2 * out.abs() + 0.01)


def assert_near(actual, expected, magnitude):
    """Within the roundings of steps that are launched one by one."""
    bound = 2 * torch.finfo(actual.dtype).eps * magnitude
    assert_everywhere((actual.double() - expected).abs() <= bound, actual, expected)


@pytest.mark.parametrize("kind", JOINED)
@pytest.mark.parametrize(
    ("rows", "activation"),
    [
        ((1000, 1000), tb.Activation()),
        ((384,), tb.Activation("gelu_tanh")),
        ((200,), tb.Activation("silu", gate="even_rows", limit=1.0)),
        ((200,), tb.Activation("relu2", gate=None)),
    ],
    ids=["two", "halves", "interleaved", "ungated"],
)
def test_a_few_tokens_are_activated(device, kind, rows, activation):
    weights = list(map(tb.pack, joined_weights(kind, rows, 2048, device)))
    norm = torch.randn(2048).to(device, torch.bfloat16)
    biases = [torch.randn(n).to(norm) for n in rows]
    for tokens in (1, 3, 13):
        x = torch.randn(tokens, 2048).to(norm)
        products = [
            tb.linear(tb.rms_norm(x, norm), w, bias, out_dtype=torch.float32)
            for w, bias in zip(weights, biases, strict=True)
        ]
        expected = activation(torch.cat(products, -1).double())
        out = tb.fused_linear(x, weights, biases, norm_weight=norm, activation=activation)
        assert_near(out, expected, expected.abs() + 0.1)


def test_a_huge_token_is_normalized_and_a_nan_spoils_no_other(device):
    (w,) = joined_weights("4-bit", [64], 1536, device)
    x, norm = torch.randn(3, 1536).to(device, torch.bfloat16), torch.ones(1536)
    x[0] *= 1e30
    x[1, 7] = torch.nan
    out = tb.fused_linear(x, [tb.pack(w)], norm_weight=norm.to(x))
    assert out[1].isnan().all()
    assert_product(out[::2], tb.rms_norm(x[::2], norm.to(x)), w)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["4-bit", "8-bit", "gguf"])
def test_one_token_takes_one_launch_on_hopper(kind):
    if "wgmma" not in targets.features_of(torch.device("cuda", 0)):
        pytest.skip("it needs Hopper")
    weights = list(map(tb.pack, joined_weights(kind, (256, 256, 64), 256, "cuda")))
    x = torch.randn(1, 256, device="cuda").bfloat16()
    steps = {"norm_weight": x[0], "activation": "silu"}
    assert len(launches_of(lambda: tb.fused_linear(x, weights[:1], residual=x))) == 1
    assert len(launches_of(lambda: tb.fused_linear(x, weights, norm_weight=x[0]))) == 1
    assert len(launches_of(lambda: tb.fused_linear(x, weights[:2], **steps))) == 1


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("block", ["row", (1, 128)])
def test_many_tokens_are_quantized_for_all_weights(device, block, offset):
    weights = weights_of(device, ("int8", 72), ("int8", 40))
    x, norm = torch.randn(50, WIDTH, device=device), torch.randn(WIDTH, device=device)
    options = {"activations": "int8", "activation_block": block}
    out = tb.fused_linear(
        x, list(map(tb.pack, weights)), norm_weight=norm, weight_offset=offset, **options
    )
    codes = tb.quantize(tb.rms_norm(x, norm, weight_offset=offset), "int8", block=block)
    for part, w in zip(out.split([72, 40], -1), weights, strict=True):
        assert_product(part, codes, w)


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


@pytest.mark.parametrize("row", [-3, -1, 0, 4, 6, 7, 2**40])
def test_the_cache_is_written_from_a_row_that_the_device_holds(backend, row):
    qkv, cos, sin = (torch.randn(2, 3, n, device=backend.device) for n in (96, 32, 32))
    new, padded = torch.zeros(2, 2, 1, 3, 32).to(qkv), torch.zeros(2, 2, 1, 17, 32).to(qkv)
    expected = tb.rotary_embedding(qkv, cos, sin, *new)
    first_row = torch.tensor([row], device=backend.device)
    queries = tb.rotary_embedding(qkv, cos, sin, *padded[..., 5:12, :], first_row=first_row)
    assert_same_bits(queries, expected)
    for token in range(3):
        if 0 <= row + token < 7:
            assert_same_bits(padded[..., 5 + row + token, :], new[..., token, :])
            padded[..., 5 + row + token, :] = 0
    assert not padded.any()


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
        "first_row must be int32 or int64": lambda: rotary(first_row=torch.zeros(1)),
        "first_row must have one element": lambda: rotary(first_row=torch.zeros(2).long()),
        "no derivatives": lambda: rotary(qkv=qkv.clone().requires_grad_()),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not cache.any()
