"""The ops do what they declare, so compiled code gives eager's bits."""

import pytest
import torch
from torch.utils import _pytree as pytree

import tightbit as tb
from support import samples
from support.comparisons import assert_same_leaves, bits
from tightbit._functional.operands import op_arguments
from tightbit.compat import aiter, sglang, trtllm, vllm

ops = torch.ops.tightbit
E4M3 = torch.float8_e4m3fn


def op_calls(device):
    """Arguments for each op. opcheck cannot take FP8 tensors, so those go in as their bytes."""
    x = torch.randn(2, 3, 160).to(device, torch.bfloat16)
    fp8 = tb.quantize(x, "fp8_e4m3", block=(1, 128))
    int8 = tb.quantize(x, "int8", symmetric=False)
    w = samples.operand("int8+zp", (24, 160), device=device)
    packed = tb.pack(w)
    nvfp4, int4 = tb.quantize(x[0], "nvfp4"), tb.quantize(x.half(), "int4", symmetric=False)
    one = torch.ones(1, device=device)
    fused_outputs = (bits(fp8.data), fp8.scale, x.clone())

    stack = tb.pack(tb.quantize(torch.randn(2, 160, 160, device=device), "mxfp4"))
    experts, ids = (stack._buffer, stack._layout.descriptor), torch.tensor([[0, 1]], device=device)
    weight = f";{packed._layout.descriptor}"
    table, cache = x[:1, :, :32], x.new_zeros(2, 1, 5, 32)

    def product(*arguments, **options):
        built = op_arguments(*arguments, **options)
        return tuple(bits(a) if getattr(a, "dtype", None) == E4M3 else a for a in built)

    return {
        "cast": [(x.transpose(0, 2), "fp8_e4m3")],
        "quantize": [
            (x, fp8._descriptor(), True, 1),
            (x[0].T, int8._descriptor(), False, 0),
            (x.half(), int4._descriptor(), False, 2),
            (x, nvfp4._descriptor(), True, 0),
            (x, nvfp4._descriptor(), True, 0, one),
        ],
        "quantize_into": [(bits(fp8.data), fp8.scale, x, fp8._descriptor())],
        "fused_quantize": [
            (x, x.flip(0), x[0, 0], 1e-6, fp8._descriptor(), True, 0, None, None),
            (x, None, x[0, 0], 1e-6, int8._descriptor(), False, 0, None, None),
            (x, x, None, 0.0, fp8._descriptor(), True, 0, fp8.scale, None),
        ],
        "fused_quantize_into": [
            (*fused_outputs, x, None, x[0, 0], 1e-6, fp8._descriptor(), None, one, False, True)
        ],
        "quantize_static": [(x, int8.scale, int8.zero_point, int8._descriptor())],
        "quantize_static_into": [(bits(fp8.data), x, fp8.scale, None, fp8._descriptor())],
        "dequantize": [
            (bits(fp8.data), fp8.scale, None, one, fp8._descriptor(), torch.float16),
            (*nvfp4._operands(), nvfp4._descriptor(), torch.float32),
        ],
        "dequantize_into": [(nvfp4.dequantize(), *nvfp4._operands(), nvfp4._descriptor())],
        "unpack_into": [(*w._operands(), packed._buffer, packed._layout.descriptor)],
        "linear": [
            product(x, packed, one.repeat(24), activations="int8"),
            product(fp8, w, out_dtype=torch.float32),
            product(int4, tb.pack(nvfp4)),
        ],
        "grouped_linear": [(x[0], *experts, ids[0], None)],
        "moe": [(x[0, :1], *experts, *experts, ids, ids * 0.5, "gate=2", None, None, None)],
        "rms_norm": [(x.transpose(0, 1), x[0, 0], "epsilon=1e-06")],
        "fused_linear": [
            (x, [packed._buffer] * 2, f"function=0 gate=0{weight}{weight}", x[0, 0], None, None),
            (x, [packed._buffer, x[0, 0, :24]], f"{weight} has_bias=1", None, None, x[..., :24]),
        ],
        "rotary_embedding": [
            (x, table, table, cache, cache.clone(), steps, x[0, 0, :32], None, row)
            for steps, row in (("", None), ("query_copies=2", ids[0, :1]))
        ],
        "merge_attention": [(x, x[..., 0].float(), sinks) for sinks in (None, x[0, 0, :1])],
        "topk_softmax": [(x.transpose(0, 1), 3, flag, flag) for flag in (False, True)],
        "read_floor": [(packed._buffer,)],
        "rocm_aiter_per_tensor_quant": [(bits(fp8.data), x, one, mode) for mode in (False, True)],
        "rocm_aiter_per_token_quant": [(x, E4M3), (x, torch.int8, int8.scale)],
        "rocm_aiter_group_fp8_quant": [(x, 32)],
    }


def test_every_op_has_a_case():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    registered = {n.split(".")[0] for space, _, n in names if space == "tightbit" and n[0] != "_"}
    assert registered == set(op_calls("cpu"))


def test_opcheck(device):
    for name, calls in op_calls(device).items():
        for arguments in calls:
            results = torch.library.opcheck(getattr(ops, name).default, arguments)
            assert set(results.values()) == {"SUCCESS"}, name


@pytest.fixture
def compiler():
    """`torch.compile` with no graph breaks, and with undeclared aliases fatal."""
    torch._dynamo.reset()
    config = torch._functorch.config
    # torch 2.10 has no such check. There, only `opcheck` finds an undeclared alias.
    strict = {"check_custom_op_aliasing": True, "error_on_custom_op_aliasing": True}
    with config.patch(strict if hasattr(config, "check_custom_op_aliasing") else {}):
        yield lambda function, **options: torch.compile(
            function, **{"fullgraph": True, "backend": "inductor", **options}
        )


def assert_like_eager(compiled, function, *arguments):
    actual, expected = (pytree.tree_leaves(each(*arguments)) for each in (compiled, function))
    assert_same_leaves(actual, expected)
    for index, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        assert eager is None or ours.stride() == eager.stride(), f"output {index}"


def public_api(x, w, packed, scale):
    q = tb.quantize(x, "fp8_e4m3", block=(1, 128))
    return [
        tb.cast(x.T, torch.float8_e5m2),
        q,
        q.dequantize(torch.bfloat16),
        q.dequantize(out=x.new_empty(x.shape, dtype=torch.float32)),
        tb.quantize(x.T, "int8", symmetric=False),
        tb.quantize(x, "int8", scale=scale).data,
        tb.linear(x, packed, activations="int8"),
        tb.linear(x, packed),
        tb.linear(q, w),
        tb.linear(x, tb.QuantizedTensor(w.format, w.shape, w.data, w.scale, block=w.block)),
    ]


def low_bit_api(x, w, packed, scale):
    nvfp4, int4 = tb.quantize(x, "nvfp4"), tb.quantize(x, "int4", symmetric=False)
    order = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device).flip(0)
    ordered = tb.QuantizedTensor("int4", x.shape, int4.data, int4.scale, column_order=order)
    return [
        (nvfp4, int4, nvfp4.dequantize(), ordered.dequantize()),
        tb.quantize(x, "nvfp4", scale=scale, scale_rule="mse").data,
        tb.quantize(x, "mxfp8"),
        tb.linear(x, packed),
        tb.linear(x, ordered, activations="int8"),
        tb.linear(x, nvfp4, activations="nvfp4", activation_scale=scale),
        tb.linear(tb.quantize(x, "mxfp4"), w),
    ]


def fp4_drop_ins(x, scale):
    codes, sf = trtllm.fp4_quantize(x, scale, 16)
    halves = trtllm.fp4_quantize(x, scale, 16, True, False)
    a, a_sf = vllm.scaled_fp4_quant(x, scale)
    return [
        (codes, sf, halves, a, a_sf),
        trtllm.fp4_quantize(tb.cast(x, E4M3), scale, 32, True),
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(codes, sf, scale, 16, 1),
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(*halves, scale, 16, 0, False),
        trtllm.fp4_gemm(codes, codes, sf, sf, scale, False, torch.float32),
        vllm.cutlass_scaled_fp4_mm(a, a, a_sf, a_sf, scale, torch.bfloat16),
        vllm.scaled_fp4_quant(x, scale, False, "flashinfer-trtllm", x.shape[-1] + 32),
    ]


def fused_producers(x, scale):
    weight, residual = x[0].clone(), x.flip(0)
    codes = [x.new_empty(x.shape, dtype=E4M3) for _ in range(2)]
    halves = x.new_empty((len(x), 128), dtype=torch.int8)
    scales = [x.new_empty((2, len(x)), dtype=torch.float32).T for _ in range(2)]
    vllm.fused_add_rms_norm_static_fp8_quant(codes[0], x, residual, weight, scale, 1e-5)
    vllm.rms_norm_per_block_quant(codes[1], x, weight, scales[0], 1e-5, scale, None, 128, True)
    vllm.silu_and_mul_per_block_quant(halves, x, scales[1], 64, scale, True)
    return [
        (codes, halves, scales, residual),
        tb.rms_norm_quantize(x, weight, "fp8_e4m3", residual=residual, block=(1, 128)),
        tb.rms_norm_quantize(x, weight, "int8", block="tensor"),
        tb.silu_mul_quantize(*x.chunk(2, -1), "int8", scale=scale).data,
    ]


def drop_in_api(x, w, packed, scale):
    half = torch.bfloat16
    fp8, fp8_scale = vllm.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    int8, int8_scale, azp = vllm.scaled_int8_quant(x, symmetric=False)
    groups = vllm.per_token_group_quant_fp8(x, 128, 1e-10, None, True, True)
    in_place = x.new_empty(x.shape, dtype=E4M3), torch.empty_like(scale)
    aiter.rocm_aiter_per_tensor_quant(in_place[0], x, in_place[1], True)
    static, given = torch.empty_like(in_place[0]), torch.empty_like(fp8_scale)
    aiter.rocm_aiter_per_tensor_quant(static, x, scale, False)
    return [
        (fp8, fp8_scale, int8, int8_scale, azp, groups, in_place, static),
        (aiter.rocm_aiter_per_token_quant(x, torch.int8, given), given),
        vllm.scaled_fp8_quant(x),
        vllm.scaled_fp8_quant(x, scale),
        vllm.scaled_fp8_quant(x, num_token_padding=17, use_per_token_if_dynamic=True),
        vllm.scaled_int8_quant(x, scale),
        vllm.cutlass_scaled_mm(groups[0], w.data.T, groups[1], w.scale.T, half),
        vllm.cutlass_scaled_mm_azp(int8, int8.T, int8_scale, scale, half, azp, azp),
        sglang.int8_scaled_mm(int8, int8.T, int8_scale, int8_scale, half),
        sglang.fp8_scaled_mm(fp8, w.data.T, fp8_scale, scale, half),
        sglang.fp8_blockwise_scaled_mm(groups[0], w.data.T, groups[1], w.scale.T, half),
        sglang.cvt_fp8_e4m3(x[0]),
        aiter.per_tensor_quant(x, E4M3),
        aiter.per_tensor_quant(x, torch.float8_e4m3fnuz, scale),
        aiter.rocm_aiter_per_token_quant(x, E4M3),
        aiter.rocm_aiter_group_fp8_quant(x, 128),
        aiter.rocm_aiter_group_fp8_quant(x, 128, True),
        fp4_drop_ins(x, scale * 777),
        fused_producers(x, scale),
    ]


@pytest.mark.parametrize("function", [public_api, low_bit_api, drop_in_api])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled_equals_eager(device, compiler, function, dynamic):
    w = samples.operand("fp8_e4m3", (136, 256), (128, 128), device=device)
    packed = tb.pack(samples.operand("int8", (24, 256), device=device))
    if function is low_bit_api:
        int4 = samples.operand("int4", (24, 256), (1, 128), device=device)
        packed = tb.pack(samples.with_column_order(int4))
    scale = torch.tensor([0.5], device=device)
    compiled = compiler(function, **({"backend": "aot_eager"} if dynamic else {}))
    for m in (6, 9, 11) if dynamic else (6,):
        x = torch.randn(m, 256).to(device, torch.float16)
        assert_like_eager(compiled, function, x, w, packed, scale)
    assert scale.item() == 0.5


@pytest.mark.parametrize("shape", [(128, 4096), (1, 16)], ids=str)
def test_a_static_scale_is_handed_back_without_an_undeclared_alias(device, compiler, shape):
    def quantizers(x, scale):
        return [
            tb.quantize(x, "fp8_e4m3", scale=scale),
            vllm.scaled_fp8_quant(x, scale),
            aiter.per_tensor_quant(x, E4M3, scale),
        ]

    x, scale = torch.randn(shape).to(device, torch.float16), torch.tensor([0.5], device=device)
    assert_like_eager(compiler(quantizers), quantizers, x, scale)


def test_codes_of_a_transposed_input_are_row_major_in_both_modes(device, compiler):
    def codes(x, scale):
        return tb.quantize(x, "fp8_e4m3", scale=scale).data, vllm.scaled_fp8_quant(x, scale)[0]

    x, scale = torch.arange(16.0, device=device).view(4, 4).T, torch.ones(1, device=device)
    for out in (*codes(x, scale), *compiler(codes)(x, scale)):
        assert out.stride() == (4, 1) and torch.equal(out.float(), x)


def test_a_compiled_model_equals_eager(device, compiler):
    model = torch.nn.Sequential(torch.nn.Linear(256, 136), torch.nn.Linear(136, 24, bias=False))
    tb.quantize_model(model.to(device, torch.bfloat16), "int8")
    compiled = compiler(model, mode="reduce-overhead" if device == "cuda" else None)
    with torch.no_grad():
        for _ in range(4):
            assert_like_eager(compiled, model, torch.randn(3, 256).to(device, torch.bfloat16))


@pytest.mark.gpu
def test_drop_in_functions_in_a_cuda_graph():
    w = samples.operand("fp8_e4m3", (136, 256), (128, 128), device="cuda")
    x = torch.zeros(6, 256, dtype=torch.float16, device="cuda")
    arguments = (x, w, None, torch.tensor([0.5], device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = drop_in_api(*arguments)
    x.normal_()
    graph.replay()
    assert_like_eager(lambda *_: outputs, drop_in_api, *arguments)


def test_pack_refuses_to_be_compiled():
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match="Pack the weight first"):
        torch.compile(tb.pack, fullgraph=True, backend="eager")(samples.operand("int8", (4, 8)))
