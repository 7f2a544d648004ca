"""Under `batch_invariant`, a row has the same bits in every batch, and at every place in it."""

import threading

import pytest
import torch

import tightbit as tb
from support import experts, tuning_support
from support.child_process import run_python
from support.comparisons import assert_product, assert_same_bits
from tightbit._native.invariance import is_batch_invariant

FP8 = "fp8_e4m3"
SIZES = {
    "cpu": (1, 2, 3, 5, 7, 25, 33, 70),
    "cuda": (1, 2, 5, 8, 9, 16, 17, 33, 64, 65, 90, 100, 128, 160, 193, 257, 700, 1500, 4096),
}
SHAPES = {"cpu": [(72, 1280)], "cuda": [(264, 5376), (2056, 2048), (17000, 512)]}
"""On a GPU, K is split many ways, a few, and not at all."""


@pytest.fixture(autouse=True)
def _invariant():
    with tb.batch_invariant():
        yield


def tokens(device, columns, dtype=torch.bfloat16, count=None):
    count = count or SIZES[device][-1]
    sizes = torch.rand(count, 1, device=device) * 4 + 0.1
    return (torch.randn(count, columns, device=device) * sizes).to(dtype)


def assert_invariant(function, *inputs, context=""):
    whole, count = function(*inputs), len(inputs[0])
    assert whole.float().isfinite().all()
    for size in SIZES[inputs[0].device.type]:
        rows = torch.randperm(count, device=whole.device)[:size]
        assert_same_bits(function(*(each[rows] for each in inputs)), whole[rows], (context, size))
    return whole


def weight(device, shape, format, **options):
    return tb.quantize(torch.randn(shape, device=device) / shape[-1] ** 0.5, format, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", tb.formats())
def test_every_format(backend, format, dtype):
    for shape in SHAPES[backend.device]:
        q, x = weight(backend.device, shape, format), tokens(backend.device, shape[1], dtype)
        bias = torch.randn(shape[0], device=backend.device)
        for w in (tb.pack(q), q)[: 2 if shape[0] < 1000 else 1]:

            def product(x, w=w, bias=bias):
                return tb.linear(x, w, bias, out_dtype=torch.float32)

            out = assert_invariant(product, x, context=(shape, type(w)))
            if shape[0] < 1000:
                assert_product(out[:9], x[:9], q, bias, backend.target)


ACTIVATIONS = [
    (FP8, {}, {"activations": "auto"}),
    (FP8, {"block": (128, 128)}, {"activations": "auto"}),
    (FP8, {"block": (128, 128)}, {}),
    (FP8, {"block": (1, 32)}, {}),
    (FP8, {}, {"activations": FP8, "activation_scale": 0.05}),
    (FP8, {}, {"activations": FP8, "activation_block": "tensor"}),
    (FP8, {"block": (128, 128)}, {"activations": FP8, "activation_block": (128, 128)}),
    ("fp8_e5m2", {}, {"activations": "fp8_e5m2"}),
    ("int8", {}, {"activations": "auto"}),
    ("int8", {"symmetric": False}, {"activations": "int8"}),
    ("int8", {"block": (128, 128)}, {"activations": "int8"}),
    ("int4", {"symmetric": False}, {"activations": "auto"}),
    ("q4_k", {}, {"activations": "int8", "activation_block": (1, 32)}),
    ("mxfp4", {}, {"activations": FP8}),
    ("nvfp4", {}, {"activations": FP8}),
    ("nvfp4", {}, {"activations": FP8, "round_weights": True}),
    ("nvfp4", {}, {"activations": "nvfp4", "activation_scale": 0.01}),
    ("mxfp8", {}, {"activations": "mxfp8"}),
]


@pytest.mark.parametrize(("format", "of_weight", "options"), ACTIVATIONS, ids=str)
def test_quantized_activations(backend, format, of_weight, options):
    for shape in SHAPES[backend.device]:
        q = weight(backend.device, shape, format, **of_weight)
        w = tb.pack(q, activations=FP8 if options.get("activations") == FP8 else None)

        def product(x, w=w):
            return tb.linear(x, w, out_dtype=torch.float32, **options)

        assert_invariant(product, tokens(backend.device, shape[1]), context=shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["int8", FP8])
def test_auto_rounds_the_input_of_a_large_weight_at_every_size(hopper, format, dtype):
    for shape in [(6152, 4096), (1000, 24576)]:
        q, bias = weight("cuda", shape, format), torch.randn(shape[0], device="cuda")
        w, x = tb.pack(q), tokens("cuda", shape[1], dtype)
        x[::3, ::50] *= 200
        assert all("w8a8" in tb.explain(x[:m], w, activations="auto").kernel for m in SIZES["cuda"])

        def product(x, w=w, bias=bias):
            return tb.linear(x, w, bias, activations="auto", out_dtype=torch.float32)

        out = assert_invariant(product, x, context=shape)[:50]
        expected = x[:50].float() @ q.dequantize().T + bias
        assert ((out - expected).norm(dim=1) <= 0.04 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("format", tb.formats())
def test_a_layer_up_to_4096_tokens(device, format):
    layer = tb.nn.Linear.from_float(torch.nn.Linear(512, 48, device=device), format)
    with torch.no_grad():
        assert_invariant(layer, tokens(device, 512, torch.float32, 4096))


def test_a_scale_for_the_tensor_becomes_one_for_each_row(device):
    w, x = weight(device, (64, 256), "int8"), tokens(device, 256)
    out = tb.linear(x, w, activations="int8", activation_block="tensor")
    with tb.batch_invariant(False):
        assert_same_bits(out, tb.linear(x, w, activations="int8", activation_block="row"))


def test_scales_that_must_depend_on_the_batch_are_refused(device):
    x = tokens(device, 256)
    with pytest.raises(ValueError, match="nvfp4 activations need an activation_scale"):
        tb.linear(x, weight(device, (64, 256), "nvfp4"), activations="nvfp4")
    with pytest.raises(ValueError, match="a dynamic scale must not cover several rows"):
        tb.silu_mul_quantize(x, x, FP8, block="tensor")


@pytest.mark.parametrize(
    ("format", "activations"),
    [(each, None) for each in tb.formats()] + [(FP8, "auto"), ("mxfp4", FP8), ("int8", "int8")],
)
def test_experts(backend, format, activations):
    device, count = backend.device, min(SIZES[backend.device][-1], 1500)
    packed_for = FP8 if activations == FP8 else None
    shapes = (12, 512, 768), (12, 768, 256)
    stacks = [tb.pack(weight(device, s, format), activations=packed_for) for s in shapes]
    routing = experts.routing(count, 12, 3, device)

    def block(x, *routing):
        return tb.moe(x, *stacks, *routing, activations=activations, out_dtype=torch.float32)

    for dtype in (torch.bfloat16, torch.float32):
        assert_invariant(block, tokens(device, 768, dtype, count), *routing, context=dtype)


@pytest.mark.parametrize("activation", ["gelu", torch.nn.functional.silu])
def test_experts_whose_steps_are_torchs(device, activation):
    gate, up = (tb.pack(weight(device, (4, 1000, 64), format)) for format in ("int8", FP8))
    down = tb.pack(weight(device, (4, 64, 1000), "int8"))
    first = (gate, up) if isinstance(activation, str) else gate

    def block(x, *routing):
        return tb.moe(x, first, down, *routing, activation=activation)

    x = tokens(device, 64, torch.float32, 101)
    assert_invariant(block, x, *experts.routing(101, 4, 3, device))


@pytest.mark.parametrize("format", ["nvfp4", "q4_k", FP8, "int8"])
def test_fused_linear(backend, format):
    x = tokens(backend.device, 2048)[:700]
    weights = [tb.pack(weight(backend.device, (2048, 2048), format)) for _ in range(2)]
    options = {"norm_weight": x[0], "activations": "auto"}
    assert_invariant(lambda x: tb.fused_linear(x, weights, activation="silu", **options), x)
    assert_invariant(lambda x: tb.fused_linear(x, weights[:1], residual=x, **options), x)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_fused_linear_whose_steps_are_torchs(device, activation):
    weights = [weight(device, (1001, 256), "int8") for _ in range(2)]
    x, residual = (tokens(device, n, torch.float32, 101)[:, None] for n in (256, 1001))

    def steps(x, residual):
        options = {"residual": residual, "residual_scale": 0.22}
        return tb.fused_linear(x, weights, activation=activation, **options)

    assert_invariant(steps, x, residual)


@pytest.mark.parametrize("width", [96, 1000, 8192])
def test_the_other_fused_ops(backend, width):
    x = tokens(backend.device, width)
    assert_invariant(lambda rows: tb.rms_norm(rows, x[0]), x)
    for block in ("row", (1, 128)):
        for op in (
            lambda rows, block=block: tb.rms_norm_quantize(rows, x[0], FP8, block=block),
            lambda rows, block=block: tb.silu_mul_quantize(rows, rows, "int8", block=block),
        ):
            assert_invariant(lambda rows, op=op: op(rows).dequantize(torch.float32), x)
    assert_invariant(lambda rows: tb.topk_softmax(rows[:, :96].float(), 4)[0], x)


def test_tuning_is_ignored(device, tuning_file):
    w, x = tb.pack(weight(device, (256, 1024), "nvfp4")), tokens(device, 1024)[:20]
    before = tb.explain(x, w), tb.linear(x, w, out_dtype=torch.float32)
    with tb.batch_invariant(False):
        forced = tuning_support.force(x, w, out_dtype=torch.float32)
        assert tb.explain(x, w, out_dtype=torch.float32).kernel == forced.kernel != before[0].kernel
        tb.linear(x, w, out_dtype=torch.float32)
    assert tb.explain(x, w, out_dtype=torch.float32).kernel == before[0].kernel
    assert_same_bits(tb.linear(x, w, out_dtype=torch.float32), before[1])


def test_it_nests_and_holds_for_one_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_batch_invariant()))
    thread.start()
    thread.join()
    with pytest.raises(KeyError), tb.batch_invariant(False):
        seen.append(is_batch_invariant())
        raise KeyError
    assert [*seen, is_batch_invariant()] == [False, False, True]
    with pytest.raises(TypeError, match="enabled must be a bool"), tb.batch_invariant("no"):
        pass


def test_compiled_code_follows_the_switch():
    w, x = tb.pack(weight("cpu", (64, 1024), "int4")), tokens("cpu", 1024, torch.float32)
    compiled = torch.compile(lambda x: tb.linear(x, w), backend="aot_eager", fullgraph=True)
    with tb.batch_invariant(False):
        compiled(x[:1])
    assert_same_bits(compiled(x[:1]), tb.linear(x, w)[:1])

    @torch.compile(backend="aot_eager")
    def entering(x):
        with tb.batch_invariant():
            return tb.linear(x, w)

    with tb.batch_invariant(False):
        out = entering(x[:1])
        assert not is_batch_invariant()
    assert_same_bits(out, tb.linear(x, w)[:1])


def test_the_variable_sets_it_for_all_threads():
    code = """
    from concurrent.futures import ThreadPoolExecutor
    from tightbit._native.invariance import is_batch_invariant
    with tb.batch_invariant(False):
        print(is_batch_invariant(), ThreadPoolExecutor().submit(is_batch_invariant).result())
    """
    assert run_python(code, TIGHTBIT_BATCH_INVARIANT="1").stdout.split() == ["False", "True"]
    failed = run_python("", status=1, TIGHTBIT_BATCH_INVARIANT="2")
    assert "TIGHTBIT_BATCH_INVARIANT must be 0 or 1, got '2'" in failed.stderr
