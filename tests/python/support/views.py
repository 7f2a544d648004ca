"""Kinds of view, and calls of every op that take each of their tensors as one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import tightbit as tb
from support import samples
from support.comparisons import bits
from tightbit.compat import aiter, sglang, trtllm, vllm

E4M3, HALF = torch.float8_e4m3fn, torch.bfloat16
N, K = 48, 256


class Kind(NamedTuple):
    space: Callable
    """The shape of a parent, from that of its view."""
    cut: Callable
    """The view, from its parent."""
    in_bytes: bool = False
    repeats: bool = False


def _reversed_axes(tensor):
    return tensor.permute(*reversed(range(tensor.dim())))


def _flat(parent):
    shape = parent.shape[1:]
    return parent.flatten()[1 : 1 + shape.numel()].view(shape)


KINDS = {
    "x[1:-15]": Kind(lambda s: (s[0] + 16, *s[1:]), lambda p: p[1:-15]),
    "x[:, 1:-15]": Kind(lambda s: (*s[:-1], s[-1] + 16), lambda p: p[..., 1:-15]),
    "flat at an odd offset": Kind(lambda s: (2, *s), _flat),
    "transposed": Kind(lambda s: s[::-1], _reversed_axes),
    "stepped": Kind(lambda s: (*s, 3), lambda p: p[..., 1]),
    "broadcast rows": Kind(lambda s: s, lambda p: p[-1:].expand(p.shape), repeats=True),
    "broadcast columns": Kind(lambda s: s, lambda p: p[..., -1:].expand(p.shape), repeats=True),
    "dtype of a slice": Kind(
        lambda s: (*s[:-1], s[-1] + 16), lambda p: p[..., 4:-12], in_bytes=True
    ),
}


def parent_of(tensor, kind):
    """Poison, around the values. Under a broadcast, the view repeats some of them."""
    if kind.in_bytes:
        data = tensor.view(torch.uint8)
        parent = samples.poisoned(kind.space(data.shape), torch.uint8, tensor.device)
        kind.cut(parent).copy_(data)
        return parent
    parent = samples.poisoned(kind.space(tensor.shape), tensor.dtype, tensor.device)
    bits(parent if kind.repeats else kind.cut(parent)).copy_(bits(tensor))
    return parent


def view_of(parent, kind, dtype):
    return kind.cut(parent).view(dtype) if kind.in_bytes else kind.cut(parent)


def dense_copy(tensor):
    return bits(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def tensors(m, device):
    """What the calls read, by name. `m` is the number of tokens."""
    x, w = samples.varied((m, K), HALF), samples.varied((N, K))
    found = {
        "x": x,
        "x3": samples.varied((2, m, K)),
        "vector": samples.varied((2 * m,), torch.float16),
        "bias": torch.randn(N),
        "gains": torch.randn(K).to(HALF),
        "other": samples.varied((m, K), HALF),
        "one": torch.tensor([0.5]),
        "factors": torch.rand(N, 1) + 0.5,
        "order": torch.randperm(K).int(),
        "ids": torch.randint(N, (m, 3)).int(),
        "sums": torch.randint(-99, 99, (N,)).int(),
        "zero": torch.tensor([3]).int(),
        "gguf_mxfp4": torch.randint(110, 140, (m, 3 * 17)).byte(),
        "gguf_nvfp4": torch.randint(120, (m, 36)).byte(),
    }
    operands = {
        "a8": tb.quantize(x, "int8", symmetric=False),
        "af": tb.quantize(x, "fp8_e4m3", block=(1, 128)),
        "w8": tb.quantize(w, "int8"),
        "wf": tb.quantize(w, "fp8_e4m3", block=(128, 128)),
        "int4": tb.quantize(w, "int4", symmetric=False),
        **{format: tb.quantize(w, format) for format in ("nvfp4", "mxfp8", "q4_k", "q5_0")},
    }
    for name, q in operands.items():
        found |= {f"{name}.{field}": tensor for field, tensor in q._tensors().items()}
    for name, values in (("a4", x), ("w4", w)):
        found[f"{name}.data"], found[f"{name}.scale"] = vllm.scaled_fp4_quant(values, found["one"])
    return {name: tensor.to(device) for name, tensor in found.items()}


def _operand(t, name, format, block=None, **more):
    data = t(f"{name}.data")
    zero_point = t(f"{name}.zero_point") if name in ("a8", "int4") else None
    shape, scale = (data.shape[0], K), t(f"{name}.scale")
    return tb.QuantizedTensor(
        format, shape, data, scale, zero_point=zero_point, block=block, **more
    )


def _gguf(t, format):
    return tb.QuantizedTensor.from_gguf(t(f"{format}.data"), format)


def conversions(t, packed):
    """`t(name)` gives one of `tensors`."""
    return [
        tb.cast(t("x"), torch.float8_e5m2),
        tb.quantize(t("x"), "fp8_e4m3"),
        tb.quantize(t("x3"), "fp8_e4m3", block=(4, 128), scale_rule="ceil"),
        tb.quantize(t("x"), "int8", block="tensor", symmetric=False),
        tb.quantize(t("x"), "int8", scale=t("a8.scale"), zero_point=t("a8.zero_point")).data,
        tb.quantize(t("x"), "int4", scale_rule="mse"),
        tb.quantize(t("x3"), "nvfp4"),
        tb.quantize(t("x"), "nvfp4", scale=t("a8.scale")).data,
        tb.quantize(t("x"), "mxfp4"),
        tb.quantize(t("x"), "q8_0"),
        tb.quantize(t("x3"), "q4_k"),
        _operand(t, "a8", "int8").dequantize(HALF),
        _operand(t, "wf", "fp8_e4m3", (128, 128)).dequantize(),
        _operand(t, "int4", "int4").dequantize(torch.float16),
        _operand(t, "nvfp4", "nvfp4", global_scale=t("factors")).dequantize(),
        _operand(t, "mxfp8", "mxfp8").dequantize(HALF),
        _gguf(t, "q4_k").dequantize(torch.float16),
        _gguf(t, "q5_0").shard(1, 1, 2).dequantize(),
        tb.QuantizedTensor.from_gguf(t("gguf_mxfp4"), "MXFP4"),
        tb.QuantizedTensor.from_gguf(t("gguf_nvfp4"), "NVFP4"),
    ]


def producers(t, packed):
    return [
        tb.rms_norm_quantize(t("x"), t("gains"), "fp8_e4m3"),
        tb.rms_norm_quantize(t("x"), t("gains"), "int8", residual=t("other"), block=(1, 128)),
        tb.silu_mul_quantize(t("x"), t("other"), "int8", symmetric=False),
        tb.silu_mul_quantize(t("x"), t("other"), "fp8_e4m3", scale=t("a8.scale")).data,
    ]


def products(t, packed):
    return [
        tb.linear(t("x"), packed["q4_k"], t("bias")),
        tb.linear(t("x3"), packed["int8"], activations="int8"),
        tb.linear(t("x"), packed["int8"], activations="int8", activation_scale=t("a8.scale")),
        tb.linear(t("x"), _gguf(t, "q4_k"), activations="int8"),
        tb.linear(_gguf(t, "q5_0"), packed["q4_k"]),
        tb.linear(t("x"), _operand(t, "int4", "int4", column_order=t("order"))),
        tb.linear(t("x"), _operand(t, "nvfp4", "nvfp4", global_scale=t("factors"))),
        tb.linear(_operand(t, "a8", "int8"), _operand(t, "w8", "int8"), t("bias")),
        tb.linear(
            _operand(t, "af", "fp8_e4m3", (1, 128)), _operand(t, "wf", "fp8_e4m3", (128, 128))
        ),
        packed["layer"](t("x")),
        packed["table"](t("ids")),
    ]


def outputs_fed_on(t, packed):
    """Slices of our outputs, at odd offsets, go to our ops and to torch's."""
    q, blocks = tb.quantize(t("x"), "int8", block=(1, 1)), tb.quantize(t("x"), "q5_0").data
    data, scale = q.data[1:, 1:-15], q.scale[1:, 1:-15]
    values = tb.QuantizedTensor("int8", data.shape, data, scale, block=(1, 1)).dequantize(HALF)
    decoded = tb.QuantizedTensor.from_gguf(blocks[1:, 22:-22], "Q5_0").dequantize(torch.float16)
    product = tb.linear(t("x"), packed["q4_k"])
    return [
        tb.quantize(values[:, 3:-13], "nvfp4"),
        tb.cast(decoded.flatten()[1:-15], E4M3),
        tb.linear(product[1:, 1:-15], tb.quantize(decoded[:, 5:37], "q8_0")),
        product[:, 1:-15] * 2,
        decoded.flatten()[1:-15].abs(),
        blocks[:, 2:4].view(torch.int16) + 1,
    ]


def drop_in_conversions(t, packed):
    return [
        vllm.scaled_fp8_quant(t("x")),
        vllm.scaled_fp8_quant(t("x"), t("af.scale"), group_shape=(1, 128))[0],
        vllm.scaled_fp8_quant(t("x"), None, 40, t("one"), True),
        vllm.per_token_group_quant_fp8(t("x3"), 128, 1e-10, None, True, True),
        vllm.scaled_int8_quant(t("x3"), symmetric=False),
        vllm.scaled_int8_quant(t("x"), t("one"), t("zero"), False)[0],
        vllm.scaled_fp4_quant(t("x3"), t("one")),
        sglang.cvt_fp8_e4m3(t("vector")),
        aiter.per_tensor_quant(t("x"), torch.int8, t("one"))[0],
        aiter.rocm_aiter_per_token_quant(t("x3"), E4M3),
        aiter.rocm_aiter_group_fp8_quant(t("x"), 128),
        trtllm.fp4_quantize(t("x3"), t("one"), 16),
        trtllm.fp4_quantize(t("x"), t("one"), 16, True, False),
        trtllm.fp4_quantize(t("af.data"), t("one"), 32, True),
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(t("a4.data"), t("a4.scale"), t("one"), 16, 1),
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(
            t("nvfp4.data"), t("nvfp4.scale"), None, 16, 0, False
        ),
    ]


def drop_in_products(t, packed):
    def int8():
        return t("a8.data"), t("w8.data").T, t("a8.scale"), t("w8.scale"), HALF

    def fp8():
        return t("af.data"), t("wf.data").T, t("af.scale"), t("wf.scale").T, HALF

    def fp4():
        return t("a4.data"), t("w4.data"), t("a4.scale"), t("w4.scale"), t("one")

    return [
        vllm.cutlass_scaled_mm(*fp8(), t("bias")),
        vllm.cutlass_scaled_mm_azp(*int8(), t("sums"), t("a8.zero_point"), t("bias")),
        vllm.cutlass_scaled_fp4_mm(*fp4(), HALF),
        sglang.int8_scaled_mm(*int8(), t("bias")),
        sglang.fp8_scaled_mm(*fp8()[:2], t("one"), t("factors"), HALF),
        sglang.fp8_blockwise_scaled_mm(*fp8()),
        trtllm.fp4_gemm(*fp4(), False, torch.float32),
    ]


CALLS = (conversions, producers, products, outputs_fed_on, drop_in_conversions, drop_in_products)


def weights(device):
    """What the calls take as it is."""
    q4_k, int8 = (samples.operand(format, (N, K), device=device) for format in ("q4_k", "int8"))
    return {
        "q4_k": tb.pack(q4_k),
        "int8": tb.pack(int8, activations="int8"),
        "layer": tb.nn.Linear(q4_k),
        "table": tb.nn.Embedding(int8),
    }


def write_into(view):
    """The ops that fill given tensors. `view(name)` gives one of `targets`, or "x" or "x3"."""
    vllm.scaled_fp8_quant(view("x"), output=view("codes"))
    vllm.per_token_group_quant_fp8(view("x3"), 128, out_q=view("codes3"))
    aiter.rocm_aiter_per_tensor_quant(view("int8"), view("x"), view("scale"), True)
    aiter.rocm_aiter_per_tensor_quant(view("int83"), view("x3"), view("given"), False)
    aiter.rocm_aiter_per_token_quant(view("x3"), E4M3, view("scales"))
    vllm.rms_norm_dynamic_per_token_quant(
        view("normed"), view("x"), view("gains"), view("row_scales"), 1e-6, None, view("residual")
    )


def targets(m, device):
    shapes = {"": (m, K), "3": (2, m, K)}
    found = {"scale": torch.zeros(1), "given": torch.tensor([0.5]), "scales": torch.zeros(2, m, 1)}
    found["gains"], found["residual"] = torch.randn(K).to(HALF), samples.varied((m, K), HALF)
    found["normed"], found["row_scales"] = torch.zeros(m, K, dtype=E4M3), torch.zeros(m, 1)
    for suffix, shape in shapes.items():
        found[f"x{suffix}"] = samples.varied(shape, HALF)
        found[f"codes{suffix}"] = torch.zeros(shape, dtype=E4M3)
        found[f"int8{suffix}"] = torch.zeros(shape, dtype=torch.int8)
    return pytree.tree_map(lambda tensor: tensor.to(device), found)
