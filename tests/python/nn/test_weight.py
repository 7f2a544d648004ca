"""`layer.weight` is a tensor: it multiplies on the kernels, gives its values, loses no write."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune

import tightbit as tb
from support import DATA, samples
from support.comparisons import assert_same_bits, assert_same_quantized
from tightbit.nn._storage import Storage

N, K = 24, 256
FORMATS = ["int8", "fp8_e4m3", "int4", "nvfp4", "mxfp4", "q4_k"]
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def make(format="nvfp4", device="cpu", dtype=torch.float32, kind=tb.nn.Linear, **options):
    floats = torch.nn.Linear(K, N) if kind is tb.nn.Linear else torch.nn.Embedding(N, K)
    return kind.from_float(floats.to(device, dtype), format, **options)


def values_of(layer):
    return layer.weight.unpack().dequantize(layer.weight.dtype)


@pytest.fixture(params=[tb.nn.Linear, tb.nn.Embedding])
def kind(request):
    return request.param


def test_it_is_a_frozen_parameter_of_torchs_layer(device, kind):
    layer = make(device=device, dtype=torch.bfloat16, kind=kind).requires_grad_(True)
    w = layer.weight
    assert isinstance(layer, getattr(torch.nn, kind.__name__)) and isinstance(w, torch.nn.Parameter)
    assert (w.shape, w.dtype, w.device.type) == ((N, K), torch.bfloat16, device)
    assert (w.format, w.block, w.requires_grad) == ("nvfp4", (1, 16), False)
    assert dict(layer.named_parameters())["weight"] is w and not list(layer.buffers())
    assert w.numel() * w.element_size() == pytest.approx(w.nbytes) and w.element_size() < 2
    assert "nvfp4" in repr(w)


def test_it_goes_wherever_a_packed_weight_does(device, tuning_file, short_timings):
    layer, x = make(device=device, activations=None), torch.randn(3, K, device=device)
    packed = tb.pack(layer.weight.unpack())
    assert_same_bits(tb.linear(x, layer.weight), tb.linear(x, packed))
    assert tb.explain(x, layer.weight) == tb.explain(x, packed)
    assert len(tb.tune(layer.weight, [1], dtype=torch.float32)) == 1
    for other in (tb.nn.Linear(layer.weight), tb.nn.Embedding(layer.weight)):
        assert_same_quantized(other.weight.unpack(), packed.unpack())
    with pytest.raises(ValueError, match="whole"):
        tb.linear(x[:, :N], layer.weight.T)


PRODUCTS = {
    "linear": lambda x, w, b: functional.linear(x, w, b),
    "matmul": lambda x, w, b: x @ w.T + b,
    "vector": lambda x, w, b: (w @ x[0, 0] + b).expand(2, 3, N),
    "from the left": lambda x, w, b: (w @ x.mT).mT + b,
    "einsum": lambda x, w, b: torch.einsum("btk,nk->btn", x, w) + b,
    "detached": lambda x, w, b: x @ w.data.detach().t().to(x.dtype) + b,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_parent_that_multiplies_gets_the_kernel(device, monkeypatch, name, mode):
    layer, x = make(device=device, activations=None), torch.randn(2, 3, K, device=device)
    expected = PRODUCTS[name](x, values_of(layer), layer.bias)
    monkeypatch.delattr(Storage, "values")
    with mode():
        torch.testing.assert_close(PRODUCTS[name](x, layer.weight, layer.bias), expected)


def test_such_a_product_rounds_as_the_layer_does(device):
    layer, x = make("int8", device, activation_scale=0.05), torch.randn(3, K, device=device)
    assert_same_bits(functional.linear(x, layer.weight, layer.bias), layer(x))


@pytest.mark.parametrize("name", PRODUCTS)
def test_such_a_product_has_gradients(device, name):
    layer, x = make(device=device, activations=None), torch.randn(2, 3, K, device=device)
    x.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(PRODUCTS[name](x, w, layer.bias).square().sum(), (x, layer.bias))
        for w in (layer.weight, values_of(layer))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


READS = {
    "sum": lambda w: w.sum(0),
    "float": lambda w: w.float(),
    "clone": lambda w: w.clone(),
    "rows": lambda w: w[2:5, 1::3],
    "gather": lambda w: w[[3, 1]],
    "reshape": lambda w: w.T.reshape(-1),
    "chunks": lambda w: torch.stack(w.chunk(2)),
    "bytes": lambda w: w.view(torch.uint8),
    "untransposed": lambda w: w.new_ones(2, N) @ w,
    "by itself": lambda w: w @ w.T,
    "lookup": lambda w: functional.embedding(torch.tensor([[4, 0]], device=w.device), w),
    "like": lambda w: torch.ones_like(w),
    "lists": lambda w: torch.tensor(w[1].tolist()),
    "numpy": lambda w: torch.tensor(w.cpu().numpy()),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "pickled": lambda w: pickle.loads(pickle.dumps(w[1])),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", READS)
def test_other_reads_get_its_values(device, kind, name, mode):
    layer = make(device=device, dtype=torch.float16, kind=kind)
    with mode():
        assert READS[name](layer.weight).equal(READS[name](values_of(layer)))


def set_data(layer, new):
    layer.weight.data = new


def add_to_data(layer, new):
    layer.weight.data += new - layer.weight


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data": set_data,
    "data +=": add_to_data,
    "attribute": lambda layer, new: setattr(layer, "weight", torch.nn.Parameter(new)),
    "transposed": lambda layer, new: layer.weight.T.copy_(new.T),
    "item": lambda layer, new: layer.weight.data.__setitem__(slice(None), new),
    "out": lambda layer, new: torch.mul(new, 1, out=layer.weight),
    "foreach": lambda layer, new: torch._foreach_copy_([layer.weight], [new]),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_quantized(device, kind, name, format):
    layer, new = make(format, device, kind=kind), 8 * torch.randn(N, K, device=device)
    new = new.bfloat16().float()
    rounded = values_of(layer) + (new - values_of(layer))
    WRITES[name](layer, new)
    new = rounded if name == "data +=" else new
    rule = "absmax" if "8" in format else "mse"
    bias = [layer.bias] if kind is tb.nn.Linear else []
    expected = kind(tb.quantize(new, format, scale_rule=rule), *bias)
    assert_same_quantized(layer.weight.unpack(), expected.weight.unpack())
    x = torch.randn(3, K, device=device) if kind is tb.nn.Linear else torch.arange(3, device=device)
    assert_same_bits(layer(x), expected(x))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_write_to_one_row_leaves_the_others(device, kind, format, mode):
    layer = make(format, device, torch.bfloat16, kind)
    expected, transposed = values_of(layer), layer.weight.T
    expected[3] = 0
    with mode():
        layer.weight.data[3].zero_()
    assert values_of(layer).equal(expected) and transposed.equal(expected.T)


def test_a_write_keeps_zero_points_and_the_column_order():
    w = samples.with_column_order(tb.quantize(torch.randn(N, K), "int4", symmetric=False))
    layer, new = tb.nn.Linear(w), torch.rand(N, K) + 1
    layer.weight.copy_(new)
    assert layer.weight.unpack().column_order.equal(w.column_order)
    torch.testing.assert_close(values_of(layer), new, atol=0.15, rtol=0)


def test_the_same_values_keep_their_codes(kind):
    layer = make(dtype=torch.bfloat16, kind=kind)
    before = layer.weight.unpack()
    layer.weight.copy_(layer.weight.clone())
    layer.weight.data = layer.weight.data.float()
    assert_same_quantized(layer.weight.unpack(), before)
    assert layer.weight.dtype == torch.float32
    other = make(kind=kind)
    other.weight.copy_(layer.weight)
    assert_same_quantized(other.weight.unpack(), before)


def test_a_copy_is_free_to_change(kind):
    w = tb.quantize(torch.randn(N, K), "int8")
    layer, expected = kind(w), w.dequantize()
    for each in (layer.weight.clone(), layer.weight.double(), layer.weight.unpack().scale):
        each.zero_()
    copy.deepcopy(layer).weight.zero_()
    assert values_of(layer).equal(expected)
    layer.weight.zero_()
    assert w.dequantize().equal(expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: set_data(layer, torch.ones(N + 1, K)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(K, N))),
        lambda layer: setattr(layer, "weight", None),
        lambda layer: layer.weight.resize_(3),
        lambda layer: layer.weight.t_(),
        lambda layer: layer.weight.numpy().fill(0),
    ],
)
def test_a_write_that_cannot_be_carried_out_is_refused(kind, write):
    layer = make(kind=kind)
    before = layer.weight.unpack()
    with pytest.raises(ValueError, match=r"quantized|read-only"):
        write(layer)
    assert_same_quantized(layer.weight.unpack(), before)


def test_other_values_may_stand_in_for_it():
    layer, x, other = make(), torch.randn(3, K), torch.randn(N, K)
    swapped = torch.func.functional_call(layer, {"weight": other}, x)
    assert_same_bits(swapped, functional.linear(x, other, layer.bias))
    expected = functional.linear(x, values_of(layer).tanh(), layer.bias)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    assert_same_bits(layer(x), expected)


class Parent(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + x @ self.layer.weight.T + self.layer.weight[:, 0]


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
@torch.no_grad()
def test_such_a_parent_compiles_and_exports(device, format):
    torch.compiler.reset()
    model, x = Parent(make(format, device)), torch.randn(3, K, device=device)
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    model.layer.load_state_dict(make(format, device).state_dict())
    torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(
        compiled.bfloat16()(x.bfloat16()), model(x.bfloat16()), atol=0.05, rtol=0.02
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_is_built_on_the_meta_device_and_filled(device, format, assign):
    def build(where):
        with torch.device(where):
            model = torch.nn.Sequential(torch.nn.Embedding(9, K), torch.nn.Linear(K, N))
        return tb.quantize_model(model, format, include_embeddings=True)

    saved, ids = build(device), torch.tensor([[1, 7]], device=device)
    for model in (build("meta"), build(device).to("meta")):
        assert model(ids.to("meta")).shape == (1, 2, N)
        with pytest.raises(NotImplementedError, match="meta"):
            model.to(device)
        if not assign:
            model.to_empty(device=device)
        model.load_state_dict(saved.state_dict(), assign=assign)
        assert_same_bits(model(ids), saved(ids))


@pytest.mark.parametrize("format", FORMATS)
def test_load_state_dict_writes_in_place(device, kind, format):
    layer, other = (make(format, device, kind=kind) for _ in range(2))
    weight, address = layer.weight, layer.weight.data_ptr()
    layer.load_state_dict(other.state_dict())
    assert layer.weight is weight and weight.data_ptr() == address
    assert_same_quantized(weight.unpack(), other.weight.unpack())


def captured(model, x):
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(x)
    return graph, out


@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_a_cuda_graph_replays_with_the_loaded_values(gpu_backend, format):
    def build(scale):
        static = {"activation_scale": scale} if format == "int8" else {}
        table, layer = (
            make(format, "cuda", torch.bfloat16, tb.nn.Embedding),
            make(format, "cuda", torch.bfloat16, **static),
        )
        return torch.nn.Sequential(table, layer)

    model, other, ids = build(0.1), build(0.03), torch.arange(5, device="cuda")
    graph, out = captured(model, ids)
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(out, other(ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_values_that_need_another_kernel_wait_for_the_graph_to_go(gpu_backend, dtype):
    """These scales lie too far apart for the float16 kernel."""
    layer, wide = make("mxfp4", "cuda", dtype), torch.randn(N, K, device="cuda")
    wide[:, :32] *= 2.0**-30
    other = tb.nn.Linear(tb.quantize(wide, "mxfp4"), layer.bias)
    x = torch.randn(3, K, device="cuda", dtype=dtype)
    graph, out = captured(layer, x)
    before = layer(x)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(out, before)
    del graph
    layer.load_state_dict(other.state_dict())
    assert_same_bits(layer(x), other(x))


@pytest.mark.gpu
def test_it_moves_as_other_libraries_move_parameters(kind):
    layer = make(kind=kind)
    w, before = layer.weight, layer.weight.unpack()
    pinned = w.data.cpu().pin_memory()
    w.data = pinned.to("cuda", non_blocking=True)
    w.data.record_stream(torch.cuda.current_stream())
    assert pinned.is_pinned() and layer.weight.is_cuda
    assert_same_quantized(layer.weight.unpack(), before)
    w.data = pinned
    assert layer.cuda().cpu().weight is w
    assert_same_quantized(w.unpack(), before)


@pytest.mark.parametrize("format", FORMATS)
def test_torch_load_takes_every_kind_of_weight_by_default(format):
    layer, stream = make(format), io.BytesIO()
    w = layer.weight.unpack()
    torch.save([w, tb.pack(w), layer.weight], stream)
    stream.seek(0)
    standard, packed, weight = torch.load(stream, weights_only=True)
    for each in (standard, packed.unpack(), weight.unpack()):
        assert_same_quantized(each, w)


def test_layers_that_were_pickled_before_the_weight_was_a_tensor():
    layers = torch.load(DATA / "modules-0.1.pt", weights_only=False)
    expected = torch.load(DATA / "state_dict-0.1.pt", weights_only=True)
    state = pickle.loads(pickle.dumps(layers)).state_dict()
    assert state.keys() == expected.keys()
    for key, tensor in state.items():
        assert_same_bits(tensor, expected[key], key)
    assert layers["fp8_static"].activations == "fp8_e4m3"
    assert layers["table_q6_k"](torch.tensor(1)).equal(values_of(layers["table_q6_k"])[1])


def test_new_data_leaves_views_of_the_old_as_they_were(kind):
    layer = make("int8", kind=kind)
    old, before = layer.weight.data, values_of(layer)
    layer.weight.data = torch.zeros(N, K)
    assert not values_of(layer).any()
    layer.weight.data = old
    assert_same_bits(values_of(layer), before)


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_a_write_between_forward_and_backward_is_an_error(device, format):
    layer = make(format, device)
    y = layer(torch.randn(2, K, device=device, requires_grad=True)).sum()
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="written to before its backward"):
        y.backward()


def test_a_collective_writes_to_it(tmp_path):
    """With one rank, a gather copies."""
    layer, group = make("int8"), torch.distributed
    group.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        group.all_gather([layer.weight.data], torch.zeros(N, K))
    finally:
        group.destroy_process_group()
    assert not values_of(layer).any()


def test_linear_takes_it_under_fullgraph(device):
    def product(x):
        return tb.linear(x, layer.weight)

    layer, x = make("int8", device), torch.randn(3, K, device=device)
    assert_same_bits(torch.compile(product, fullgraph=True, backend="aot_eager")(x), product(x))


def test_fx_traces_a_model():
    model, x = torch.nn.Sequential(make("int8"), torch.nn.ReLU()), torch.randn(3, K)
    assert_same_bits(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_pruned_layer_loads_its_own_state_dict():
    layer, x = prune.l1_unstructured(make("int8"), "weight", 0.5), torch.randn(3, K)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    layer.weight_mask.zero_()
    layer.load_state_dict(state)
    assert_same_bits(layer(x), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["int8", "nvfp4", "q4_k"])
def test_a_distributed_checkpoint_loads_in_place(tmp_path, device, kind, format):
    from torch.distributed import checkpoint

    saved, layer = (make(format, device, kind=kind) for _ in range(2))
    checkpoint.save({"model": saved.state_dict()}, checkpoint_id=tmp_path)
    checkpoint.load({"model": layer.state_dict()}, checkpoint_id=tmp_path)
    assert_same_quantized(layer.weight.unpack(), saved.weight.unpack())
