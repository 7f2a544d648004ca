"""Every way to differentiate gives the derivative of the float computation, or an error."""

import io

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits, assert_same_quantized
from tightbit._functional.operands import op_arguments
from tightbit.compat import vllm

N, K = 6, 32


def identity_layer(device, **options):
    weight = tb.quantize(torch.eye(K, device=device), "int8", scale=1.0)
    return tb.nn.Linear(weight, **options)


@pytest.fixture(params=["standard", "packed", "layer"])
def pair(request, device):
    """A product, and the same in floats."""
    w = samples.operand("int8", (N, K), exact=True, device=device)
    values, bias = oracle.exact_values(w).float().to(device), torch.randn(N).to(device)
    weight = w if request.param == "standard" else tb.pack(w)
    layer = tb.nn.Linear(w, bias, activations=None).requires_grad_(False)
    ours = layer if request.param == "layer" else lambda x: tb.linear(x, weight, bias)
    return ours, lambda x: x @ values.T + bias


def test_the_tangent_of_a_sum_of_four_ones(device):
    ones = torch.ones(1, 4, device=device)
    layer = tb.nn.Linear(tb.quantize(ones, "int8", scale=1.0))
    assert func.jvp(layer, (ones,), (ones,))[1].item() == 4


def dual_tensors(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


def backward(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)


def double_backward(f, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "jvp under no_grad": lambda f, x: torch.no_grad()(func.jvp)(f, (x,), (x.cos(),)),
    "dual tensors": dual_tensors,
    "dual tensors under no_grad": torch.no_grad()(dual_tensors),
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(x.T),
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda x: f(x).sum()))(x),
    "grad of vmap": lambda f, x: func.grad(lambda x: func.vmap(f)(x).sum())(x),
    "backward of vmap": lambda f, x: backward(func.vmap(f), x),
    "double backward": double_backward,
    "jacfwd of jacrev": lambda f, x: func.jacfwd(func.jacrev(f))(x[0]),
    "jacrev of jacfwd": lambda f, x: func.jacrev(func.jacfwd(f))(x[0]),
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x[0]),
    "jacrev of jacrev": lambda f, x: func.jacrev(func.jacrev(f))(x[0]),
    "backward of make_fx": lambda f, x: backward(make_fx(f)(x), x),
}
if hasattr(torch.jit, "trace"):
    TRANSFORMS["backward of jit.trace"] = lambda f, x: backward(torch.jit.trace(f, x), x)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, pair, name):
    """The product lies between curves and beside a shortcut, so a lost term shows at any order."""
    x = torch.randn(3, K).to(device)

    def transformed(f):
        return TRANSFORMS[name](lambda x: (f(x.sin()) / 16).sin() + x[..., :N].square(), x)

    assert_close(*map(transformed, pair))


@pytest.mark.parametrize("kind", [*tb.formats(), "int8+zp", "int4+zp"])
def test_both_modes_read_every_packed_format(device, kind):
    w = samples.operand(kind, (N, 256), (2, 64), exact=True, global_scale=True, device=device)
    w = samples.with_column_order(w) if kind == "int4+zp" else w
    packed, x = tb.pack(w), torch.randn(256).to(device)
    for jacobian in (func.jacfwd, func.jacrev):
        actual = jacobian(lambda x: tb.linear(x, packed))(x)
        assert_close(actual.cpu(), oracle.exact_values(w).float().cpu(), rtol=0, atol=0)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
def test_tangents_have_the_shape_and_dtype_of_the_output(device, out_dtype):
    w = identity_layer(device).weight
    x, bias = (samples.small_integers(shape).to(device) for shape in [(2, 3, K), (K,)])
    x = x.bfloat16()

    def product(x, bias):
        return tb.linear(x, w, bias, activations="int8", out_dtype=out_dtype)

    assert_close(func.jvp(product, (x, bias), (x, bias))[1], (x + bias).to(out_dtype))
    tangent = func.jvp(lambda bias: product(x, bias), (bias,), (bias,))[1]
    assert_close(tangent, bias.expand_as(x).to(out_dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"activations": "int8"},
        {"activations": "int8", "activation_block": "tensor"},
        {"activations": "int8", "activation_block": (2, 16)},
        {"activations": "int8", "activation_scale": 0.5},
        {"activations": "nvfp4"},
    ],
    ids=str,
)
def test_samples_of_a_vmap_share_no_scale(device, options):
    layer, x = identity_layer(device, **options), samples.varied((4, 3, K)).to(device)
    assert_close(func.vmap(layer)(x), torch.stack([layer(sample) for sample in x]))


def test_vmap_over_the_bias(device):
    w, x, biases = identity_layer(device).weight, *torch.randn(2, 3, K).to(device)
    assert_close(func.vmap(lambda bias: tb.linear(x, w, bias))(biases), x + biases[:, None])


def test_opcheck(device):
    w = samples.operand("int8+zp", (N, K), device=device)
    x, bias = (torch.randn(shape).to(device).requires_grad_() for shape in [(2, 3, K), (N,)])
    for call in [(x, tb.pack(w), bias), (x, w, None, "int8"), (tb.quantize(x, "int8"), w, bias)]:
        arguments = op_arguments(*call)
        results = torch.library.opcheck(
            torch.ops.tightbit._differentiable_linear.default, arguments
        )
        assert set(results.values()) == {"SUCCESS"}


class Shortcut(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + x


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("block", [None, (2, 16)])
def test_an_exported_layer_has_derivatives(device, strict, block):
    options = {"activations": "int8", "activation_block": block}
    model = Shortcut(identity_layer(device, bias=torch.zeros(K, device=device), **options))
    x = torch.randn(2, 3, K).to(device)
    with torch.no_grad():
        program = torch.export.export(model, (x,), strict=strict)
    lowered = program.run_decompositions()
    for each in (program, lowered, reloaded(program)):
        module, leaf = each.module(), x.clone().requires_grad_()
        module.layer.bias.requires_grad_()
        out = module(leaf)
        assert_same_bits(out, model(x))
        grads = torch.autograd.grad(out.sum(), (leaf, module.layer.bias))
        assert (grads[0] == 2).all() and (grads[1] == 6).all()
        with forward_ad.dual_level():
            assert_close(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent, 2 * x)
    # torch.func refuses a graph that still reaches into a tensor subclass.
    assert_close(func.jvp(lowered.module(), (x,), (x,))[1], 2 * x)


@pytest.mark.parametrize("name", ["jvp", "grad", "vmap", "vmap of grad"])
def test_compiled_transforms(device, name):
    model, x = Shortcut(identity_layer(device)), torch.randn(3, K).to(device)
    torch.compiler.reset()
    compiled = torch.compile(TRANSFORMS[name], backend="aot_eager", fullgraph=True)
    assert_close(compiled(model, x), TRANSFORMS[name](model, x))


def test_a_compiled_layer_has_gradients(device):
    model, x = Shortcut(identity_layer(device)), torch.randn(3, K).to(device)
    torch.compiler.reset()
    assert (backward(torch.compile(model, fullgraph=True), x)[0] == 2).all()


def test_compiled_inference_pays_for_no_derivatives(device):
    called = []

    def record(graph, inputs):
        called.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(identity_layer(device), backend=record)(torch.randn(3, K).to(device))
    assert torch.ops.tightbit.linear.default in called


def test_the_derivative_of_a_scale_is_refused(device):
    w, x = identity_layer(device).weight, torch.randn(3, K).to(device)
    a, b = tb.quantize(x, "int8"), w.unpack()
    products = [
        (a.scale, lambda scale: tb.linear(samples.with_fields(a, scale=scale), w)),
        (b.scale, lambda scale: tb.linear(x, samples.with_fields(b, scale=scale))),
        (a.scale, lambda scale: vllm.cutlass_scaled_mm(a.data, b.data, scale, b.scale, x.dtype)),
    ]
    for scale, product in products:
        assert_same_bits(product(scale.clone().requires_grad_()), product(scale))
        for derivative in (backward, dual_tensors):
            with pytest.raises(ValueError, match=r"needed for [xw]_scale"):
                derivative(product, scale)


def test_products_of_codes_pass_derivatives_to_the_bias(device):
    w, a = identity_layer(device).weight, tb.quantize(torch.randn(3, K).to(device), "int8")
    b, bias = w.unpack(), torch.zeros(K, device=device)
    for product in (
        lambda bias: tb.linear(a, w, bias),
        lambda bias: vllm.cutlass_scaled_mm(a.data, b.data, a.scale, b.scale, torch.float16, bias),
    ):
        assert (backward(product, bias)[0] == 3).all()
        assert (dual_tensors(product, bias)[1] == 1).all()


def fused_norm(x, residual):
    return tb.rms_norm_quantize(x, x.new_ones(K), "int8", residual=residual)


def fused_norm_in_place(x, residual):
    codes, scale = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(3, 1, dtype=torch.float32)
    residual = residual.clone()
    vllm.rms_norm_dynamic_per_token_quant(codes, x, x.new_ones(K), scale, 1e-6, None, residual)
    return tb.QuantizedTensor("int8", x.shape, codes, scale), residual


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", [fused_norm, fused_norm_in_place])
def test_the_residual_of_a_fused_norm_has_derivatives(device, norm, dtype):
    x, residual = samples.varied((2, 3, K), dtype).to(device)
    expected = norm(x, residual)
    codes, total = norm(x.requires_grad_(), residual.requires_grad_())
    assert_same_quantized(codes, expected[0])
    assert_same_bits(total, expected[1])
    assert all((grad == 1).all() for grad in torch.autograd.grad(total.sum(), (x, residual)))

    class Block(torch.nn.Module):
        def forward(self, x):
            return norm(x, 2 * x)[1]

    x = x.detach()
    assert_close(dual_tensors(Block(), x)[1], 3 * x.cos())
    assert (backward(torch.export.export(Block(), (x,)).module(), x)[0] == 3).all()


def test_autograd_notices_what_a_drop_in_overwrites(device):
    x, residual = torch.randn(2, 3, K).to(device)
    codes, scale = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(3, 1)

    def run(scale):
        vllm.rms_norm_dynamic_per_token_quant(codes, x, x.new_ones(K), scale, 1e-6, None, residual)

    for saved in (residual, scale):
        loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
        run(scale)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    for derivative in (backward, dual_tensors):
        with pytest.raises(ValueError, match="have no derivatives"):
            derivative(run, scale)
