"""`nn.Embedding`."""

import copy
import io
import itertools
import pickle

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits, assert_same_quantized

ROWS, WIDTH = 37, 256
MIXED = [("q4_k", None), ("fp8_e4m3", (16, 100)), ("int4+zp", (1, 64)), ("nvfp4", None)]


def table(kind, block="row", device="cpu", **options):
    return samples.operand(kind, (ROWS, WIDTH), block, device=device, **options)


def indexes(*shape, device="cpu"):
    return torch.randint(ROWS, shape).to(device)


class Tables(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        weights = [table(*each, device, global_scale=True) for each in MIXED]
        weights.append(samples.with_column_order(table("int4", (1, 128), device)))
        self.tables = torch.nn.ModuleList(map(tb.nn.Embedding, weights))

    def forward(self, ids):
        return torch.stack([each(ids) for each in self.tables])


@pytest.mark.parametrize("kind", [*tb.formats(), "int8+zp", "int4+zp"])
def test_rows_equal_those_of_the_whole_table(device, kind):
    blocks = ["row", "tensor", (1, 64), (16, 100)]
    for block, dtype in zip(blocks, itertools.cycle(oracle.FLOATS)):
        w = table(kind, block, device, global_scale=dtype == torch.float16)
        if kind == "int4":
            w = samples.with_column_order(w)
        layer, values = tb.nn.Embedding(w, out_dtype=dtype), oracle.dequantize(w, dtype)
        for shape in [(), (1,), (0,), (2, 0), (3, 50), (2, 1, 3)]:
            ids = indexes(*shape, device=device)
            assert_same_bits(layer(ids), values[ids], f"{w} {shape}")
        strided = indexes(5, 9, device=device).int()[1:, 1::2].T
        assert_same_bits(layer(strided), values[strided], w)


def test_only_the_wanted_rows_are_decoded():
    row = samples.operand("q8_0", (1, 4096))
    endless = tb.QuantizedTensor("q8_0", (2**40, 4096), row.data.expand(2**40, -1))
    assert_same_bits(tb.nn.Embedding(endless)(torch.tensor([2**40 - 1])), row.dequantize())


def test_from_float(device):
    module = torch.nn.Embedding(ROWS, WIDTH, padding_idx=3).to(device, torch.float16).eval()
    layer = tb.nn.Embedding.from_float(module, "q4_0")
    assert_same_quantized(
        layer.weight.unpack(), tb.quantize(module.weight, "q4_0", scale_rule="mse")
    )
    assert (layer.num_embeddings, layer.embedding_dim) == (ROWS, WIDTH)
    assert layer.out_dtype == torch.float16 and not layer.training
    assert not layer(torch.tensor(3, device=device)).any()
    assert "37, 256, padding_idx=3, format='q4_0'" in repr(layer)


def test_a_new_dtype_changes_only_the_output(device):
    w, ids = table("int8", global_scale=True), indexes(4, device=device)
    layer = tb.nn.Embedding(w).to(device, torch.bfloat16)
    assert_same_quantized(layer.weight.unpack(), w)
    assert_same_bits(layer(ids), w.dequantize(torch.bfloat16)[ids.cpu()])
    assert layer.cpu().half()(ids.cpu()).dtype == torch.float16


@pytest.mark.parametrize(("kind", "block"), MIXED)
def test_state_dicts_copies_and_pickles(device, kind, block):
    safetensors = pytest.importorskip("safetensors.torch")
    w, other = (table(kind, block, device) for _ in range(2))
    layer, loaded, untouched = tb.nn.Embedding(w), tb.nn.Embedding(other), copy.deepcopy(other)
    expected = tb.nn.Linear(w).state_dict()
    state = safetensors.load(safetensors.save(layer.state_dict()))
    assert state.keys() == expected.keys()
    loaded.load_state_dict(state)
    for key, tensor in state.items():
        assert_same_bits(tensor, expected[key], key)
        tensor.zero_()
    for each in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_quantized(each.weight.unpack(), w)
        assert each.weight.device == w.device
    assert_same_quantized(other, untouched)


def test_a_wrong_state_dict_is_refused_whole():
    layer = tb.nn.Embedding(w := table("q4_0"))
    with pytest.raises(RuntimeError, match=r"tightbit.nn.Embedding.*iq4_nl"):
        layer.load_state_dict(tb.nn.Embedding(table("iq4_nl")).state_dict())
    assert_same_quantized(layer.weight.unpack(), w)


def test_compiled(device):
    torch._dynamo.reset()
    model = Tables(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for shape in [(2, 5), (3, 70)]:
        ids = indexes(*shape, device=device)
        assert_same_bits(compiled(ids), model(ids))


@pytest.mark.parametrize("strict", [True, False])
def test_export_with_a_dynamic_batch(device, strict):
    model, batch = Tables(device), {0: torch.export.Dim("batch")}
    example = (indexes(4, 3, device=device),)
    stream = io.BytesIO()
    program = torch.export.export(model, example, dynamic_shapes=(batch,), strict=strict)
    torch.export.save(program, stream)
    stream.seek(0)
    ids = indexes(9, 3, device=device)
    assert_same_bits(torch.export.load(stream).module()(ids), model(ids))


@pytest.mark.gpu
def test_in_a_cuda_graph():
    model, ids = Tables("cuda"), indexes(2, 5, device="cuda")
    model(ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(ids)
    ids.copy_(indexes(2, 5))
    graph.replay()
    assert_same_bits(out, model(ids))


def test_an_index_out_of_range_is_an_error():
    layer = tb.nn.Embedding(table("int8", (16, 128)))
    for index in (ROWS, -1):
        with pytest.raises(IndexError):
            layer(torch.tensor([index]))


W = table("q8_0")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.nn.Embedding(torch.ones(2, 32)), "got Tensor"),
        (lambda: tb.nn.Embedding(samples.operand("int8", (2, 3, 4))), r"2-D.*\[2, 3, 4\]"),
        (lambda: tb.nn.Embedding(W, out_dtype=torch.int8), "got torch.int8"),
        (lambda: tb.nn.Embedding(W)(torch.ones(2)), "int32 or int64, got torch.float32"),
        (lambda: tb.nn.Embedding(W)([1]), "got list"),
        (lambda: tb.nn.Embedding(W)(indexes(2, device="meta")), "on cpu, got meta"),
        (lambda: tb.nn.Embedding.from_float(torch.nn.Linear(4, 4), "int8"), "got Linear"),
        (
            lambda: tb.nn.Embedding.from_float(torch.nn.Embedding(4, 4, max_norm=2), "int8"),
            "max_norm=2",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=f"tightbit.nn.Embedding.*{message}"):
        call()
