"""Any view of any tensor gives the bits of its dense copy, in every op, eager or compiled."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tightbit as tb
from support import samples, views
from support.comparisons import assert_same_bits, assert_same_leaves, assert_same_quantized
from support.views import KINDS, dense_copy, parent_of, view_of

WRITABLE = [name for name, kind in KINDS.items() if not kind.repeats]
COMPILED_TOKENS = (7, 10)
"""No size that follows from the first equals a fixed one, or the compiler would tie the two."""
every_kind = pytest.mark.parametrize("kind", KINDS)


class FakesAgree(TorchDispatchMode):
    """Runs each of our ops twice, and compares its outputs with those of its fake kernel."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        real = op(*arguments, **options or {})
        if op.namespace.startswith("tightbit") and not op.__name__.startswith("_"):
            with FakeTensorMode() as mode:
                fakes = pytree.tree_map_only(torch.Tensor, mode.from_tensor, (arguments, options))
                fake = op(*fakes[0], **fakes[1] or {})
            assert layouts(fake) == layouts(real), f"the fake kernel of {op} is wrong"
            self.seen.add(op.overloadpacket.__name__)
        return real


def layouts(outputs):
    tensors = [leaf for leaf in pytree.tree_leaves(outputs) if leaf is not None]
    return [(t.dtype, t.device, t.shape, t.stride(), t.storage_offset()) for t in tensors]


def assert_same_outputs(actual, expected, context):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_same_leaves(ours, theirs, f"{context}, call {index}")
        assert layouts(ours) == layouts(theirs), f"{context}, call {index}"


def as_views(tensors, kind):
    return {
        name: view_of(parent_of(tensor, KINDS[kind]), KINDS[kind], tensor.dtype)
        for name, tensor in tensors.items()
    }


@every_kind
def test_eager(backend, kind):
    packed = views.weights(backend.device)
    for m, calls in itertools.product((3, 70), views.CALLS):
        given = as_views(views.tensors(m, backend.device), kind)
        dense = pytree.tree_map(dense_copy, given)
        assert_same_outputs(calls(given.get, packed), calls(dense.get, packed), (calls, m))


@pytest.mark.parametrize("kind", WRITABLE)
def test_outputs_may_be_views_and_nothing_around_them_changes(backend, kind):
    dense = views.targets(5, backend.device)
    parents = {name: parent_of(tensor, KINDS[kind]) for name, tensor in dense.items()}
    views.write_into(lambda name: view_of(parents[name], KINDS[kind], dense[name].dtype))
    views.write_into(dense.get)
    for name, tensor in dense.items():
        assert_same_bits(parents[name], parent_of(tensor, KINDS[kind]), name)


def test_leading_axes_that_no_one_stride_walks(device):
    x = samples.varied((3, 2, 5, 256)).to(device).transpose(0, 1)
    w = tb.pack(samples.operand("q4_k", (8, 256), device=device))
    assert_same_bits(tb.linear(x, w), tb.linear(dense_copy(x), w))
    for format in ("int8", "nvfp4", "q4_k"):
        q = tb.quantize(dense_copy(x), format)
        assert_same_quantized(tb.quantize(x, format), q)
        moved = pytree.tree_map(lambda t: dense_copy(t.transpose(0, 1)).transpose(0, 1), q)
        assert_same_bits(moved.dequantize(), q.dequantize())
    out, expected = (torch.empty_like(each, dtype=views.E4M3) for each in (x, dense_copy(x)))
    for each in (out, expected):
        tb.compat.vllm.per_token_group_quant_fp8(x, 128, out_q=each)
    assert_same_bits(out, expected)
    for each in (out, expected):
        tb.compat.aiter.rocm_aiter_per_tensor_quant(each, x, x.new_ones(1), False)
    assert_same_bits(out, expected)
    with pytest.raises(ValueError, match="must not overlap"):
        tb.compat.vllm.per_token_group_quant_fp8(x, 128, out_q=out[:1].expand(x.shape))


def test_a_view_that_negates(device):
    x = torch.randn(4, 256, dtype=torch.complex64).to(device).conj().imag
    assert x.is_neg()
    assert_same_quantized(tb.quantize(x, "q8_0"), tb.quantize(x.resolve_neg(), "q8_0"))


@every_kind
def test_pack(device, kind):
    for format in ("fp8_e4m3", "int8+zp", "int4+zp", "nvfp4", "mxfp4", "q6_k"):
        q = samples.operand(format, (70, 256), (1, 128), global_scale=True, device=device)
        moved = samples.with_fields(q, **as_views(q._tensors(), kind))
        packed, expected = tb.pack(moved), tb.pack(pytree.tree_map(dense_copy, moved))
        assert packed._layout == expected._layout
        assert_same_bits(packed._buffer, expected._buffer, format)


def test_every_fake_kernel_reports_the_real_layout(device):
    packed = views.weights(device)
    with FakesAgree() as check:
        for kind, m in zip(KINDS, itertools.cycle((2, 5))):
            given = as_views(views.tensors(m, device), kind)
            for calls in views.CALLS:
                calls(given.get, packed)
        for shape, format in itertools.product([(0, 256), (3, 0), (1, 1, 256)], ("int4", "q4_k")):
            x = torch.zeros(shape, device=device)
            tb.quantize(x, format).dequantize()
            tb.linear(x, tb.quantize(x.flatten(end_dim=-2), format))
        views.write_into(as_views(views.targets(5, device), "transposed").get)
        packed["q4_k"].unpack().dequantize(out=torch.zeros(packed["q4_k"].shape, device=device))
        torch.ops.tightbit.read_floor(packed["q4_k"]._buffer)
        stack = tb.quantize(torch.ones(2, 32, 32, device=device), "int8")
        x, ids = torch.ones(32, 2, device=device).T, torch.tensor([[0], [1]], device=device)
        tb.grouped_linear(x, stack, ids[:, 0])
        tb.topk_softmax(x, 2)
        torch.ops.tightbit.merge_attention(x[None], x[None, :, 0], None)
        tb.moe(x, stack, stack, ids, ids * 0.5, activation=tb.Activation(gate=None))
        w = tb.pack(tb.quantize(torch.ones(96, 32, device=device), "int8"))
        qkv = tb.fused_linear(tb.rms_norm(x, x[0])[None], [w, w], activation="silu")
        tb.rotary_embedding(qkv, x[None], x[None], *x.new_zeros(2, 1, 1, 3, 32))
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert check.seen == {
        name.split(".")[0] for space, _, name in names if space == "tightbit" and name[0] != "_"
    }


@pytest.fixture
def inductor():
    """`torch.compile` with dynamic shapes, and with every output of an op checked as it runs."""
    torch._dynamo.reset()
    with torch._inductor.config.patch(size_asserts=True, alignment_asserts=True):
        yield lambda function: torch.compile(function, fullgraph=True, dynamic=True)


def check_compiled(inductor, calls, kinds, device):
    """The graph is given parents, and cuts each view as it is needed. The kinds take turns."""
    packed = views.weights(device)
    dtypes = {name: tensor.dtype for name, tensor in views.tensors(1, "cpu").items()}

    def run(parents, finish=lambda view: view):
        used = []

        def view(name):
            kind = kinds[len(used) % len(kinds)]
            used.append(name)
            return finish(view_of(parents[name][kind], KINDS[kind], dtypes[name]))

        return calls(view, packed)

    compiled = inductor(run)
    for m in COMPILED_TOKENS:
        parents = {
            name: {kind: parent_of(tensor, KINDS[kind]) for kind in kinds}
            for name, tensor in views.tensors(m, device).items()
        }
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = compiled(parents)
        assert_same_outputs(actual, run(parents, dense_copy), m)


@pytest.mark.parametrize("calls", views.CALLS)
def test_compiled(device, inductor, calls):
    check_compiled(inductor, calls, list(KINDS), device)


@pytest.mark.exhaustive
@every_kind
@pytest.mark.parametrize("calls", views.CALLS)
def test_compiled_with_each_kind_everywhere(device, inductor, calls, kind):
    check_compiled(inductor, calls, [kind], device)


def check_compiled_outputs(inductor, kind_of, device):
    def run(parents):
        views.write_into(lambda name: view_of(parents[name], kind_of[name], dtypes[name]))

    dtypes = {name: tensor.dtype for name, tensor in views.targets(1, "cpu").items()}
    compiled = inductor(run)
    for m in COMPILED_TOKENS:
        parents = {
            name: parent_of(t, kind_of[name]) for name, t in views.targets(m, device).items()
        }
        expected = pytree.tree_map(torch.clone, parents)
        compiled(parents)
        run(expected)
        for name, parent in parents.items():
            assert_same_bits(parent, expected[name], name)


def test_compiled_outputs_may_be_views(device, inductor):
    kinds = itertools.cycle(KINDS[name] for name in WRITABLE)
    check_compiled_outputs(
        inductor, {name: next(kinds) for name in views.targets(1, "cpu")}, device
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", WRITABLE)
def test_compiled_outputs_of_each_kind(device, inductor, kind):
    check_compiled_outputs(inductor, dict.fromkeys(views.targets(1, "cpu"), KINDS[kind]), device)


def test_compiled_blocks_at_every_byte_offset(device, inductor):
    q = samples.operand("q4_k", (2, 256), device=device)

    def decode(space, offset):
        data = space[offset : offset + 2 * 144].view(2, 144)
        return tb.QuantizedTensor.from_gguf(data, "Q4_K").dequantize(torch.float16)

    compiled = inductor(decode)
    for offset in range(18):
        space = samples.poisoned((400,), torch.uint8, device)
        space[offset : offset + q.nbytes] = q.data.flatten()
        assert_same_bits(compiled(space, offset), q.dequantize(torch.float16), offset)


WRONG_LAYOUTS = {
    "strides": (lambda values: values.T.contiguous().T, "stride"),
    "offset": (lambda values: samples.as_view(values, "misaligned"), "aligned"),
}


@pytest.mark.parametrize("fault", WRONG_LAYOUTS)
def test_a_wrong_fake_kernel_fails_both_checks(device, inductor, fault):
    """The op's fake kernel is that of `dequantize`, but its real output is laid out otherwise."""
    move, complaint = WRONG_LAYOUTS[fault]
    data = samples.operand("q4_k", (4, 256), device=device).data

    def decode(data):
        return tb.QuantizedTensor.from_gguf(data, "Q4_K").dequantize()

    with torch.library._scoped_library("tightbit_test", "FRAGMENT") as library:
        library.define(f"{fault}(Tensor data) -> Tensor")
        library.impl(fault, lambda data: move(decode(data)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"tightbit_test::{fault}", decode, lib=library)
        op = getattr(torch.ops.tightbit_test, fault).default
        assert_same_bits(op(data), decode(data))
        with pytest.raises(AssertionError, match="fake kernel of tightbit_test"), FakesAgree():
            op(data)
        # Inductor expects an aligned output only from inputs that it knows to be aligned.
        with pytest.raises(AssertionError, match=complaint):
            inductor(lambda data: op(data.flip(0)))(data)
