"""The parts of the vLLM plugin that need no vLLM. `make test-vllm` runs them inside it."""

import pytest
import torch

import tightbit as tb
from support.comparisons import FLOAT32_STEP, assert_same_bits
from tightbit.checkpoints._layer import Layer
from tightbit.integrations._vllm.packing import pack_slot
from tightbit.integrations._vllm.products import Product
from tightbit.integrations._vllm.stand_ins import FLOATS, Matrix, Slot, StandIn
from tightbit.nn._linear import LAYER_OPTIONS

EXACT = LAYER_OPTIONS | {"activations": None}


def loaded(load, shape, *weights):
    """Runs a loader on stand-ins and on floats. Returns the slot, and the floats that it holds."""
    device = weights[0].device
    slot, floats = Slot(shape, torch.float32, device), torch.zeros(shape, device=device)
    matrices = (Matrix("w", tuple(w.shape), lambda w=w: Layer(w)) for w in weights)
    load(StandIn(slot, torch.float32), *(StandIn(each, torch.float32) for each in matrices))
    load(floats, *(w.dequantize() for w in weights))
    return slot, floats


def values_of(slot):
    identity = torch.eye(slot.shape[1], device=slot.device)
    return pack_slot(slot, EXACT, None)(identity).T


def fuse(out, a, b):
    out.data.narrow(0, 0, 128).copy_(a.narrow(0, 128, 128))
    out.data[128:].copy_(b.chunk(2)[0])


def permute(out, a, b):
    out.copy_(a.view(4, 32, 2, 256).transpose(1, 2).reshape(256, 256).contiguous())


def cut(out, a, b):
    out.copy_(a.T.contiguous()[160:].T)


@pytest.mark.parametrize("format", ["fp8_e4m3", "int4", "nvfp4", "q4_0"])
@pytest.mark.parametrize(("load", "columns"), [(fuse, 256), (permute, 256), (cut, 96)])
def test_moved_rows_and_cut_columns_stay_quantized(format, load, columns):
    block = {"fp8_e4m3": (128, 128), "int4": (1, 64)}.get(format)
    values = (gain * torch.randn(256, 256) for gain in (1, 5))
    slot, floats = loaded(
        load, (256, columns), *(tb.quantize(v, format, block=block) for v in values)
    )
    assert isinstance(pack_slot(slot, EXACT, None), Product) and slot.floats is None
    torch.testing.assert_close(values_of(slot), floats, rtol=4 * FLOAT32_STEP, atol=0)


@pytest.mark.parametrize(
    "load",
    [
        lambda out, a: out.copy_(a * 2),
        lambda out, a: out.copy_(a.T),
        lambda out, a: out.copy_(a.flip(1)),
        lambda out, a: out.copy_(a).mul_(3),
        lambda out, a: (out[:, :32].copy_(a[:, 32:]), out[:, 32:].copy_(a[:, :32])),
    ],
    ids=["scaled", "transposed", "mirrored", "edited afterwards", "filled by columns"],
)
def test_any_other_loader_gets_the_right_floats(load):
    slot, floats = loaded(load, (64, 64), tb.quantize(torch.randn(64, 64), "int8"))
    assert (slot.owners == FLOATS).all()
    assert_same_bits(slot.floats, floats)


def test_an_edit_of_the_stored_matrix_is_refused():
    with pytest.raises(ValueError, match="'w' is quantized, but vLLM's model edits it in place"):
        loaded(lambda out, a: a.mul_(2), (8, 64), tb.quantize(torch.randn(8, 64), "int8"))


def test_aligned_blocks_stay_whole_in_a_fused_layer():
    weights = (tb.quantize(torch.randn(256, 256), "fp8_e4m3", block=(128, 128)) for _ in range(2))
    assert pack_slot(loaded(fuse, (256, 256), *weights)[0], EXACT, None).layout.block == (128, 128)


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8", "int4", "nvfp4"])
def test_one_compiled_graph_gives_the_layers_bits_at_every_batch(device, format):
    floats = torch.nn.Linear(256, 128, device=device, dtype=torch.bfloat16).requires_grad_(False)
    layer = tb.nn.Linear.from_float(floats, format)
    torch.compiler.reset()
    compiled = torch.compile(Product(layer), fullgraph=True, backend="aot_eager")
    x = torch.randn(300, 256, device=device, dtype=torch.bfloat16)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x, layer.bias)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 17, 300):
            assert_same_bits(compiled(x[:rows].clone(), layer.bias), layer(x[:rows]))
