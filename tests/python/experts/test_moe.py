"""`moe`: each family's arithmetic, routing of every kind, and the faults that others have had."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import gelu, silu

import tightbit as tb
from support import experts, poison, samples
from support.comparisons import assert_same_bits
from support.experts import assert_block, routing, values_of
from support.guards import Guards, Placement
from tightbit._core.stacks import join_gate_and_up, select_experts, stack

E, K, H, WIDTH = 6, 3, 256, 256


def stacks(device, format="int8", gated=True, size=1.0, **options):
    shapes = (E, WIDTH * (1 + gated), H), (E, H, WIDTH)
    floats = [torch.randn(shape) * size / shape[2] ** 0.5 for shape in shapes]
    return [tb.quantize(w, format, **options).to(device) for w in floats]


def unfused(activation):
    """The same, as a function that `moe` does not know."""
    return lambda projected: activation(projected)


@pytest.fixture(params=["fused", "unfused"])
def run(request):
    """`moe` on each of its paths."""

    def call(x, *arguments, **options):
        if request.param == "fused":
            return tb.moe(x, *arguments, **options)
        return tb.moe(x.detach().requires_grad_(), *arguments, **options).detach()

    return call


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", tb.formats())
def test_every_format_matches_its_values(backend, format, dtype):
    device = backend.device
    weights = stacks(device, format)
    packed, values = list(map(tb.pack, weights)), list(map(values_of, weights))
    for tokens in (1, 5, 90):
        x, chosen = torch.randn(tokens, H).to(device, dtype), routing(tokens, E, K, device)
        with poison.new_memory(device):
            out = tb.moe(x, *packed, *chosen)
        assert_block(out, experts.block(x, *values, *chosen), tokens)


@pytest.mark.parametrize("format", ["mxfp4", "fp8_e4m3"])
def test_skewed_routing_over_many_experts(backend, format):
    device, count, tokens = backend.device, 70, 500
    shapes = (count, 2 * WIDTH, H), (count, H, WIDTH)
    weights = [tb.quantize(torch.randn(shape, device=device) / 16, format) for shape in shapes]
    chances = 1 / (torch.randperm(count) + 1)
    ids = torch.multinomial(chances.expand(tokens, -1), 4).to(device)
    x, factors = torch.randn(tokens, H).to(device, torch.bfloat16), torch.rand(tokens, 4).to(device)
    with poison.new_memory(device):
        out = tb.moe(x, *map(tb.pack, weights), ids, factors)
    assert_block(out, experts.block(x, *map(values_of, weights), ids, factors))


def halves(function):
    return lambda projected: function(*projected.chunk(2, -1))


def gpt_oss(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


FAMILIES = {
    "swiglu": ("silu", experts.swiglu),
    "gpt_oss": (
        tb.Activation(gate="even_rows", alpha=1.702, limit=7, up_offset=1),
        lambda projected: gpt_oss(projected[:, ::2], projected[:, 1::2]),
    ),
    "minimax_m3": (tb.Activation(alpha=1.702, limit=7, up_offset=1), halves(gpt_oss)),
    "deepseek_v4": (
        tb.Activation(limit=10),
        halves(lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10)),
    ),
    "step": (
        tb.Activation(limit=2, limits_result=True),
        halves(lambda g, u: silu(g).clamp(max=2) * u.clamp(-2, 2)),
    ),
    "gelu": ("gelu", halves(lambda g, u: gelu(g) * u)),
    "gemma": ("gelu_tanh", halves(lambda g, u: gelu(g, approximate="tanh") * u)),
    "relu": ("relu", halves(lambda g, u: g.relu() * u)),
    "nemotron": (tb.Activation("relu2", gate=None), lambda projected: projected.relu() ** 2),
    "unknown": (halves(lambda g, u: g.tanh() - u), halves(lambda g, u: g.tanh() - u)),
}


@pytest.mark.parametrize("weights_input", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_arithmetic_holds_beyond_its_limit(backend, run, family, weights_input):
    device, (activation, reference) = backend.device, FAMILIES[family]
    weights = stacks(device, gated=family != "nemotron", size=8)
    options = {
        "gate_up_bias": torch.randn(weights[0].shape[:2], device=device),
        "down_bias": torch.randn(weights[1].shape[:2], device=device).bfloat16(),
        "weights_input": weights_input,
    }
    for tokens, dtype in itertools.product([1, 2, 70], [torch.float32, torch.bfloat16]):
        x, chosen = torch.randn(tokens, H).to(device, dtype), routing(tokens, E, K, device)
        out = run(x, *weights, *chosen, activation=activation, **options)
        expected = experts.block(x, *map(values_of, weights), *chosen, reference, **options)
        assert_block(out, expected, (tokens, dtype))


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
def test_the_functions_are_right_over_their_range(backend, function):
    """Through identity matrices."""
    x = torch.cat([torch.linspace(-12, 12, 4064), torch.tensor([-1e4, 1e4, 0, 1e-20] * 8)])
    x, device = x.view(-1, 32).to(backend.device), backend.device
    eye = tb.quantize(torch.eye(32, device=device)[None], "int8", scale=1.0)
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=device)
    activation = tb.Activation(function, gate=None)
    out = tb.moe(x, eye, eye, ids, ids + 1.0, activation=activation)
    torch.testing.assert_close(out.double(), activation(x.double()), rtol=2**-21, atol=2**-22)


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh"])
def test_the_functions_round_right_to_16_bits_in_a_large_group(backend, function):
    x = torch.cat([torch.linspace(-60, 60, 8160), torch.tensor([-1e4, 1e4, 0, 1e-20] * 8)])
    x, device = x.view(-1, 64).to(backend.device, torch.bfloat16), backend.device
    eye = tb.quantize(torch.eye(64, device=device)[None], "int8", scale=1.0)
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=device)
    activation = tb.Activation(function, gate=None)
    out = tb.moe(x, eye, eye, ids, ids + 1.0, activation=activation)
    torch.testing.assert_close(out.double(), activation(x.double()), rtol=2**-8, atol=2**-22)


def test_gate_and_up_keep_their_own_global_scales(backend, run):
    device = backend.device
    gates, ups = (
        [tb.quantize(torch.randn(WIDTH, H) * size * (e + 1) / 64, "nvfp4") for e in range(E)]
        for size in (1, 10)
    )
    gate_up = stack(map(join_gate_and_up, gates, ups), E).to(device)
    down = stacks(device, "q4_k")[1]
    x, chosen = torch.randn(9, H).to(device, torch.bfloat16), routing(9, E, K, device)
    values = torch.cat([values_of(stack(part, E)) for part in (gates, ups)], 1).to(device)
    assert_block(run(x, gate_up, down, *chosen), experts.block(x, values, values_of(down), *chosen))


def test_gate_and_up_may_have_formats_of_their_own(device):
    gate, up = (stacks(device, format, gated=False)[0] for format in ("q4_k", "q6_k"))
    down, bias = stacks(device)[1], torch.randn(E, 2 * WIDTH, device=device)
    x, chosen = torch.randn(9, H, device=device), routing(9, E, K, device)
    values = torch.cat([values_of(gate), values_of(up)], 1), values_of(down)
    out = tb.moe(x, (gate, up), down, *chosen, gate_up_bias=bias)
    assert_block(out, experts.block(x, *values, *chosen, gate_up_bias=bias))


def test_column_orders_are_followed(device):
    weights = [
        samples.with_fields(w, column_order=torch.rand(E, 256).argsort().to(device, torch.int32))
        for w in stacks(device, "int4")
    ]
    x, chosen = torch.randn(9, H, device=device), routing(9, E, K, device)
    assert_block(tb.moe(x, *weights, *chosen), experts.block(x, *map(values_of, weights), *chosen))


@pytest.mark.parametrize(
    ("format", "activations"),
    [("int8", "int8"), ("fp8_e4m3", "fp8_e4m3"), ("mxfp4", "fp8_e4m3"), ("q4_k", "auto")],
)
def test_both_products_round_their_activations(backend, format, activations):
    """With ReLU every step between the products is exact, so torch's give the same bits."""
    device = backend.device
    named = None if activations == "auto" else activations
    weights = [tb.pack(w, activations=named) for w in stacks(device, format)]
    x, ids = torch.randn(40, H).to(device, torch.bfloat16), routing(40, E, 1, device)[0]
    out = tb.moe(x, *weights, ids, ids * 0 + 1.0, activation="relu", activations=activations)
    order, ends = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=E).cumsum(0)
    first = tb.grouped_linear(
        x[order], weights[0], ends, activations=activations, out_dtype=torch.float32
    )
    hidden = tb.Activation("relu")(first).bfloat16()
    assert torch.equal(
        out[order], tb.grouped_linear(hidden, weights[1], ends, activations=activations)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 3, 40, 1500])
@pytest.mark.parametrize(
    ("format", "block", "activations", "x_block"),
    [
        ("fp8_e4m3", "row", "fp8_e4m3", "row"),
        ("fp8_e4m3", (128, 128), "fp8_e4m3", (1, 128)),
        ("fp8_e4m3", (1, 128), "fp8_e4m3", (1, 256)),
        ("int8", "row", "int8", "row"),
        ("int8", "row", "int8", (1, 128)),
        ("mxfp4", None, "fp8_e4m3", "row"),
        ("nvfp4", None, "fp8_e4m3", (1, 128)),
    ],
)
def test_each_row_meets_the_scales_of_its_token(
    gpu_backend, format, block, activations, x_block, tokens, dtype
):
    """Tokens and blocks of columns differ so much in size that another's scale would show."""
    count, hidden, width = 40, 4352, 384
    shapes = (count, 2 * width, hidden), (count, hidden, width)
    floats = [torch.randn(shape, device="cuda") / shape[2] ** 0.5 for shape in shapes]
    weights = [tb.quantize(w, format, block=block) for w in floats]
    sizes = 2.0 ** torch.randint(-3, 4, (tokens, 1)) * 2.0 ** torch.randint(2, (tokens, 17))
    x = (torch.randn(tokens, hidden) * sizes.repeat_interleave(256, 1)).to("cuda", dtype)
    chosen = routing(tokens, count, K, "cuda")
    packed = [tb.pack(w, activations=activations) for w in weights]
    with poison.new_memory("cuda"):
        out = tb.moe(x, *packed, *chosen, activations=activations, activation_block=x_block)
    expected, _ = experts.block(x, *(w.dequantize().double() for w in weights), *chosen)
    errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.05 if activations == "int8" else 0.09)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [2, 300])
def test_ids_that_name_no_expert_add_nothing_and_repeats_count_twice(backend, run, tokens, dtype):
    device = backend.device
    weights, info = stacks(device, "mxfp4"), torch.iinfo(dtype)
    choices = torch.tensor([0, 0, 2, E - 1, -1, E, info.max, info.min, info.min + 2], dtype=dtype)
    ids = choices[torch.randint(len(choices), (tokens, 4))].to(device)
    ids[0] = E
    factors = torch.randn(tokens, 4, device=device).where((ids >= 0) & (ids < E), math.nan)
    x, bias = torch.randn(tokens, H).to(device, torch.bfloat16), torch.ones(E, H, device=device)
    with poison.new_memory(device):
        out = run(x, *weights, ids, factors, down_bias=bias)
    assert not out[0].any()
    assert_block(out, experts.block(x, *map(values_of, weights), ids, factors, down_bias=bias))


def test_complementary_maps_add_up_to_the_whole(backend, run):
    device = backend.device
    weights = stacks(device, "nvfp4")
    x, chosen = torch.randn(33, H, device=device), routing(33, E, K, device)
    total = 0
    for own in ([4, 0], [1, 2, 3, 5]):
        places = torch.tensor([own.index(e) if e in own else -1 for e in range(E)], device=device)
        total += run(x, *(select_experts(w, own) for w in weights), *chosen, expert_map=places)
    assert_block(total, experts.block(x, *map(values_of, weights), *chosen))


def test_a_map_cannot_lead_outside_the_stacks(backend, run):
    device = backend.device
    weights, x = stacks(device), torch.randn(4, H, device=device)
    ids = torch.tensor([[0, 1, 2, 3, 4, -1, 2**40]] * 4, device=device)
    places = torch.tensor([E, -7, 2**33, 1], device=device)
    out = run(x, *weights, ids, torch.ones(4, 7, device=device), expert_map=places)
    assert_same_bits(
        out, run(x, *weights, torch.where(ids == 3, 1, -1), torch.ones(4, 7, device=device))
    )


@pytest.mark.parametrize(("tokens", "slots"), [(0, 2), (3, 0), (700, 1), (700, 2)])
def test_all_tokens_may_choose_alike_or_none(backend, run, tokens, slots):
    device = backend.device
    weights, x = stacks(device, "q4_0"), torch.randn(tokens, H).to(device, torch.bfloat16)
    ids, factors = (
        torch.full((tokens, slots), 4, device=device),
        torch.rand(tokens, slots).to(device),
    )
    expected = experts.block(x, *map(values_of, weights), ids, factors)
    assert_block(run(x, *weights, ids, factors), expected)


@pytest.mark.parametrize("gate", ["first_half", "even_rows", None])
@pytest.mark.parametrize(("hidden", "width"), [(4096, 64), (2880, 320), (96, 2880), (34, 96)])
def test_widths_need_not_fill_a_tile(backend, hidden, width, gate):
    device, activation = backend.device, tb.Activation(gate=gate)
    shapes = (4, width * (1 if gate is None else 2), hidden), (4, hidden, width)
    format = "mxfp4" if hidden % 32 == 0 else "int8"
    weights = [tb.quantize(torch.randn(s).to(device) / s[2] ** 0.5, format) for s in shapes]
    packed, values = list(map(tb.pack, weights)), [w.dequantize().double() for w in weights]
    for tokens in (1, 7, 200 if device == "cuda" else 20):
        x = torch.randn(tokens, hidden).to(device, torch.bfloat16)
        chosen = routing(tokens, 4, 2, device)
        with poison.new_memory(device):
            out = tb.moe(x, *packed, *chosen, activation=activation)
        assert_block(out, experts.block(x, *values, *chosen, activation), tokens)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_few_tokens_give_the_rows_that_they_have_among_many(backend, activations):
    """A GPU does not sort so few. INT8's sums are exact, and floats may round the other way."""
    device = backend.device
    weights = [
        tb.pack(tb.quantize(torch.randn(40, n, 128).to(device) / 11, "int8")) for n in (256, 128)
    ]
    x, (ids, factors) = torch.randn(50, 128).to(device, torch.bfloat16), routing(50, 44, 3, device)
    options = {"activations": activations, "expert_map": torch.randperm(42).to(device) - 1}
    expected = tb.moe(x, *weights, ids, factors, **options)
    for tokens in (1, 3):
        with poison.new_memory(device):
            out = tb.moe(x[:tokens], *weights, ids[:tokens], factors[:tokens], **options)
        error = (out.float() - expected[:tokens]).abs().max()
        assert error <= (0 if activations else 2**-7) * expected[:tokens].abs().max()


def test_hundreds_of_experts(backend):
    device = backend.device
    weights = [tb.quantize(torch.randn(520, n, 32) / 6, "mxfp4").to(device) for n in (64, 32)]
    for tokens in (1, 400):
        x, chosen = (
            torch.randn(tokens, 32).to(device, torch.bfloat16),
            routing(tokens, 520, 10, device),
        )
        expected = experts.block(x, *(w.dequantize().double() for w in weights), *chosen)
        assert_block(tb.moe(x, *weights, *chosen), expected)


@pytest.mark.parametrize("tokens", [3, 2500])
def test_bits_repeat(device, run, tokens):
    weights = list(map(tb.pack, stacks(device, "nvfp4")))
    x, chosen = torch.randn(tokens, H).to(device, torch.bfloat16), routing(tokens, E, K, device)
    first = run(x, *weights, *chosen, out_dtype=torch.float32)
    for _ in range(3):
        assert_same_bits(run(x, *weights, *chosen, out_dtype=torch.float32), first)


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "mxfp4", "q4_k"])
@pytest.mark.parametrize("tokens", [4, 150])
def test_no_value_in_one_token_changes_another(backend, format, tokens):
    device = backend.device
    weights = list(map(tb.pack, stacks(device, format)))
    x, (ids, factors) = (
        torch.randn(tokens, H).to(device, torch.bfloat16),
        routing(tokens, E, K, device),
    )
    expected = tb.moe(x, *weights, ids, factors, activations="auto")
    x[0, 3], x[1], x[2, 7], factors[2] = math.nan, math.inf, 1e30, math.nan
    out = tb.moe(x, *weights, ids, factors, activations="auto")
    assert_same_bits(out[3:], expected[3:])
    assert out[0].isnan().all()


@pytest.mark.parametrize("placement", [Placement(1, rotation=1), Placement(at_end=True, step=2)])
def test_operands_may_have_any_strides(backend, placement):
    device = backend.device
    weights = list(map(tb.pack, stacks(device, "mxfp4")))
    given = {
        "x": torch.randn(7, H).to(device, torch.bfloat16),
        "ids": routing(7, E, K, device)[0],
        "weights": torch.rand(7, K).to(device, torch.float16),
        "expert_map": torch.randperm(E).to(device),
        "gate_up_bias": torch.randn(E, 2 * WIDTH, device=device),
    }
    guards = Guards(device, [placement])
    out = tb.moe(gate_up=weights[0], down=weights[1], **guards.place(given))
    assert_same_bits(out, tb.moe(gate_up=weights[0], down=weights[1], **given))
    guards.assert_untouched()


@pytest.mark.parametrize("leading", [(), (2, 3), (0, 3)])
def test_tokens_may_have_any_leading_axes(run, leading):
    weights, count = stacks("cpu"), math.prod(leading)
    x, (ids, factors) = torch.randn(count, H), routing(count, E, K)
    shaped = [t.view(*leading, t.shape[1]) for t in (x, ids, factors.double())]
    assert_same_bits(
        run(shaped[0], *weights, *shaped[1:]), run(x, *weights, ids, factors).view(*leading, H)
    )


@pytest.mark.parametrize("weights_input", [False, True])
def test_gradients_reach_x_the_weights_and_the_biases(device, weights_input):
    weights = stacks(device, "nvfp4")
    ids, factors = routing(11, E, K, device)
    ids[0, 1] = E
    shapes = (11, H), (E, 2 * WIDTH), (E, H)
    x, first, second = (torch.randn(shape, device=device) for shape in shapes)
    leaves = [t.requires_grad_() for t in (x, factors, first, second)]
    options = {"gate_up_bias": first, "down_bias": second, "weights_input": weights_input}
    grad = torch.randn(11, H, device=device)
    ours = torch.autograd.grad(tb.moe(x, *weights, ids, factors, **options), leaves, grad)
    twin, _ = experts.block(x, *map(values_of, weights), ids, factors, **options)
    for actual, expected in zip(
        ours, torch.autograd.grad(twin, leaves, grad.double()), strict=True
    ):
        assert (actual - expected).abs().max() <= 2**-16 * expected.abs().max()


@pytest.mark.parametrize("differentiates", [False, True])
def test_it_compiles_to_one_graph(device, differentiates):
    weights = list(map(tb.pack, stacks(device, "mxfp4")))
    activation = FAMILIES["gpt_oss"][0]

    def call(x, ids, factors):
        return tb.moe(x, *weights, ids, factors, activation=activation, activations="auto")

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (4, 19):
        x = torch.randn(tokens, H, device=device, requires_grad=differentiates)
        chosen = routing(tokens, E, K, device)
        outs = [function(x, *chosen) for function in (compiled, call)]
        assert_same_bits(*outs)
        if differentiates:
            torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("activation", ["silu", unfused(experts.swiglu)])
def test_a_graph_replays_with_new_ids(gpu_backend, activation, tokens):
    weights = list(map(tb.pack, stacks("cuda", "mxfp4")))
    x, (ids, factors) = torch.randn(tokens, H).cuda().bfloat16(), routing(tokens, E, K, "cuda")

    def call():
        return tb.moe(x, *weights, ids, factors, activation=activation)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    for new in (routing(tokens, E, K)[0], torch.zeros_like(ids), torch.full_like(ids, E)):
        ids.copy_(new)
        graph.replay()
        assert_same_bits(out, call())


@pytest.mark.exhaustive
def test_a_stack_may_exceed_two_gibibytes(device):
    codes = torch.zeros(9, 2**14, 2**14, dtype=torch.int8, device=device)
    codes[8].fill_diagonal_(2)
    w = tb.pack(tb.QuantizedTensor("int8", codes.shape, codes, torch.ones(1, device=device)))
    x, ids = (
        torch.rand(2, 2**14).to(device, torch.bfloat16),
        torch.tensor([[8], [7]], device=device),
    )
    out = tb.moe(x, w, w, ids, ids * 0 + 1.0, activation=tb.Activation("relu", gate=None))
    assert torch.equal(out[0], 4 * x[0])
    assert not out[1].any()


@pytest.mark.exhaustive
def test_the_rows_of_all_slots_may_exceed_two_gibi_elements(device):
    tokens, slots, size = 2**16 + 8, 8, 4096
    first = torch.zeros(2, 32, size, device=device)
    first[1, :, :32] = torch.eye(32)
    weights = [tb.quantize(w, "int8", scale=1.0) for w in (first, torch.eye(32).expand(2, -1, -1))]
    x = torch.rand(tokens, size, device=device, dtype=torch.bfloat16)
    ids = torch.ones(tokens, slots, dtype=torch.int32, device=device)
    activation = tb.Activation("relu", gate=None)
    out = tb.moe(x, *(w.to(device) for w in weights), ids, ids * 1.0, activation=activation)
    assert torch.equal(out, x[:, :32] * slots)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.randn(2, 64)}, "columns"),
        ({"x": torch.ones(2, H, dtype=torch.float64)}, "float"),
        ({"ids": torch.zeros(3, K, dtype=torch.int64)}, "ids"),
        ({"ids": torch.zeros(2, K)}, "ids must be int32 or int64"),
        ({"weights": torch.ones(2, K + 1)}, "weights must have"),
        ({"weights": torch.ones(2, K, dtype=torch.int32)}, "weights must be float32"),
        ({"expert_map": torch.zeros(E)}, "expert_map must be int32 or int64"),
        ({"expert_map": torch.zeros(E, 1, dtype=torch.int32)}, "expert_map must have 1 axis"),
        ({"down": tb.quantize(torch.randn(E + 1, H, WIDTH), "int8")}, "experts"),
        ({"activation": tb.Activation(gate=None)}, "column"),
        ({"activation": "swish"}, "activation must be one of"),
        ({"down_bias": torch.randn(H)}, "bias must have 2 axes"),
        ({"out_dtype": torch.int32}, "float32, float16 or bfloat16"),
    ],
)
def test_bad_arguments_are_named(run, change, message):
    (gate_up, down), (ids, factors) = stacks("cpu"), routing(2, E, K)
    given = {
        "x": torch.randn(2, H),
        "gate_up": gate_up,
        "down": down,
        "ids": ids,
        "weights": factors,
    }
    with pytest.raises(ValueError, match=message):
        run(**given | change)


@pytest.mark.parametrize(
    "options",
    [
        {"function": "swish"},
        {"gate": "second_half"},
        {"limit": 0},
        {"alpha": math.nan},
        {"function": "gelu", "alpha": 2},
        {"gate": None, "up_offset": 1},
    ],
)
def test_a_bad_activation_is_refused(options):
    with pytest.raises(ValueError, match=f"{list(options)[-1]} must be"):
        tb.Activation(**options)
