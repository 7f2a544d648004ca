"""Launches each family of GPU kernels a few times, on small operands, for a sanitizer to watch.

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    for tool in memcheck racecheck; do
        compute-sanitizer --tool $tool --kernel-name kns=tightbit \\
            PYTHONPATH=tests/python python -m support.every_kernel
    done

Arguments name the parts to run, so that several processes can share the work. Under racecheck a
part can take minutes.
"""

import itertools
import re
import sys

import torch

import tightbit as tb
from support import samples
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._native import targets
from tightbit.compat import trtllm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = "fp8_e4m3"
CHANNELS = 136
DEPTH = 1024
"""More than the prefill kernels' pipelines hold."""
MANY_CHANNELS = 17_500
"""More tiles than a GPU has multiprocessors."""
DEEP_SHAPE = (250, 3328)
"""The decode kernel quantizes a dozen tokens of it in several chunks, and can put several of its
tiles in one cluster."""

PRODUCTS = {
    "int8": [("int8+zp", "row", "int8", "row")],
    "int8_blocks": [("int8", (1, 128), "int8", "row"), ("int8", (1, 128), "int8", (128, 128))],
    "fp8": [(FP8, "row", FP8, "row")],
    "blockwise": [(FP8, (1, 128), FP8, (128, 128)), (torch.bfloat16, None, FP8, (128, 128))],
    "w8a16": [(torch.bfloat16, None, "int8", "row"), (torch.float16, None, "mxfp8", None)],
    "w4a16": [(torch.bfloat16, None, "nvfp4", None), (torch.float16, None, "int4+zp", (1, 128))],
    "nf4": [(torch.bfloat16, None, "nf4", (1, 64)), (torch.float32, None, "nf4", (1, 64))],
    "w4a8": [(FP8, "row", "mxfp4", None), (FP8, "row", "nvfp4", None)],
    "float32": [(torch.float32, None, "nvfp4", None), (torch.float32, None, "int4", (1, 128))],
    "expanded": [(torch.float16, None, "int8", (1, 32)), (torch.bfloat16, None, FP8, (1, 32))],
    "gguf": [(torch.bfloat16, None, "q4_k", None), (torch.bfloat16, None, "q5_0", None)],
}


def run_each_kernel(x, w, **options):
    """One configuration of each kernel for each way in which its thread blocks cooperate."""
    bias = torch.randn(w.shape[0], device=DEVICE)
    arguments = op_arguments(x, w, bias, **options)
    split_k = "split_k=[12] " if "activations" in options else "split_k=1 "
    sharing = f"{split_k}|cluster=1|stream_k=1"
    seen = set()
    for index, choice in enumerate(explain.choices(arguments)):
        kind = choice.kernel, *re.findall(sharing, choice.configuration + " ")
        if kind not in seen:
            seen.add(kind)
            explain.run_choice(arguments, index)
    return {kernel for kernel, *_ in seen}


def run_each_way_of_scales(x_kind, w_kind, w_block):
    """Three stages of the prefill kernel's scales, in both orders, by TMA or not."""
    for m, blocks in [(132, 20), (130, 19)]:
        w = samples.operand(w_kind, (CHANNELS, blocks * 128), w_block, device=DEVICE)
        x = samples.operand(x_kind, (m, blocks * 128), (1, 128), device=DEVICE)
        for scale in (x.scale, x.scale.T.contiguous().T):
            run_each_kernel(samples.with_fields(x, scale=scale), w)


def products(cases):
    kernels = set()
    for x_kind, x_block, w_kind, w_block in cases:
        w = samples.operand(w_kind, (CHANNELS, DEPTH), w_block, device=DEVICE)
        activations = x_kind.removesuffix("+zp") if isinstance(x_kind, str) else None
        packed = tb.pack(w, activations=activations)
        packed.unpack()
        for m in (3, 130):
            x = samples.operand(x_kind, (m, DEPTH), x_block, device=DEVICE)
            kernels |= run_each_kernel(x, packed)
            tb.linear(x, w, out_dtype=torch.float32)
        if activations is not None:
            floats = torch.randn(3, DEPTH, device=DEVICE).bfloat16()
            run_each_kernel(floats, packed, activations=activations, round_weights=True)
            deep = samples.operand(w_kind, DEEP_SHAPE, w_block, device=DEVICE)
            floats = torch.randn(12, DEEP_SHAPE[1], device=DEVICE).bfloat16()
            deep = tb.pack(deep, activations=activations)
            run_each_kernel(floats, deep, activations=activations, round_weights=True)
        if x_block == (1, 128):
            run_each_way_of_scales(x_kind, w_kind, w_block)
    wide = samples.operand(w_kind, (MANY_CHANNELS, 256), w_block, device=DEVICE)
    x = samples.operand(x_kind, (260, 256), x_block, device=DEVICE)
    tb.linear(x, tb.pack(wide, activations=activations), round_weights=True)
    return kernels


def conversions():
    wide = torch.randn(130, 1031, device=DEVICE).bfloat16()
    views = wide[:, :1024].contiguous(), wide[:, 1:-6]
    for x, format in itertools.product(views, tb.formats()):
        tb.quantize(x, format).dequantize()
    for x, block in itertools.product(views, ["tensor", (1, 128), (128, 128), (3, 7)]):
        tb.quantize(x, "int8", block=block, symmetric=False).dequantize(torch.bfloat16)
        tb.quantize(x, FP8, block=block)
    for x in views:
        tb.cast(x, torch.float8_e5m2)
        tb.quantize(x, FP8, scale=0.1)
        for format in ("int4", "nvfp4", "q4_0"):
            tb.quantize(x, format, scale_rule="mse")
    tb.quantize(torch.randn(2, 40_000, device=DEVICE), "int8")


def partial_waves():
    """Stream-K needs room for its workspace, and so a large weight."""
    x = torch.randn(300, 4096, device=DEVICE).bfloat16()
    x[::7, ::100] *= 300
    for format in ("int8", FP8, "nvfp4"):
        w = tb.pack(tb.quantize(torch.randn(3000, 4096, device=DEVICE), format))
        run_each_kernel(x, w, activations="auto")


def blackwell():
    """FP8 and block-scaled `mma.sync`, and INT8's outliers there, under PDL."""
    with targets.capped("cuda", "sm_120"):
        for kind in (FP8, "nvfp4", "mxfp8"):
            w = tb.pack(samples.operand(kind, (CHANNELS, 3104), device=DEVICE))
            for m in (3, 70):
                run_each_kernel(samples.operand(kind, (m, 3104), device=DEVICE), w)
        x = torch.randn(70, 3104, device=DEVICE).bfloat16()
        x[::7, ::100] *= 300
        w = tb.quantize(torch.randn(CHANNELS, 3104, device=DEVICE), "int8")
        run_each_kernel(x, w, activations="auto")


def invariant():
    """Serial split-K, and two limbs of few tokens."""
    x = torch.randn(2400, 2048, device=DEVICE).bfloat16()
    with tb.batch_invariant():
        for format, activations in (("nvfp4", None), (FP8, FP8)):
            w = tb.pack(tb.quantize(torch.randn(300, 2048, device=DEVICE), format))
            for rows in (x[:3], x):
                tb.linear(rows, w, activations=activations)
        w = tb.pack(tb.quantize(torch.randn(11800, 2048, device=DEVICE), "int8"))
        tb.linear(x[:19], w, activations="auto")


def calibration():
    for format in ("nvfp4", "int4", "q4_k"):
        model = torch.nn.Sequential(torch.nn.Linear(256, 72, device=DEVICE))
        tb.quantize_model(model, format, calibration=[torch.randn(300, 256, device=DEVICE)])


def fp4_gemm():
    one = torch.ones(1, device=DEVICE)
    w, w_scales = trtllm.fp4_quantize(torch.randn(CHANNELS, DEPTH, device=DEVICE).half(), one, 16)
    for m in (3, 130, 2000):
        x, x_scales = trtllm.fp4_quantize(torch.randn(m, DEPTH, device=DEVICE).half(), one, 16)
        trtllm.fp4_gemm(x, w, x_scales, w_scales, one)


def fused_ops():
    x = torch.randn(5, 1032, device=DEVICE).bfloat16()
    for options in ({}, {"block": (1, 128)}, {"scale": 0.1}, {"block": "tensor"}):
        tb.rms_norm_quantize(x, x[0], FP8, **options)
        tb.rms_norm_quantize(x, x[0], "int8", residual=x, **options)
        tb.silu_mul_quantize(x, x, FP8, **options)
    weights = [tb.pack(tb.quantize(torch.randn(n, 1032, device=DEVICE), FP8)) for n in (1032, 1032)]
    norms = {"norm_weight": x[0], "output_norm_weight": x[1]}
    tb.fused_linear(x, weights, activation="silu", residual=x, **norms)
    keys, values = x.new_empty(2, 1, 2, 9, 86)
    tables = x[None, :, :40], x[None, :, 1:41]
    tb.rotary_embedding(x[None], *tables, keys, values, key_norm_weight=x[0, :86])
    tb.rotary_embedding(x[None], *tables, keys, values, first_row=torch.tensor([7], device=DEVICE))
    tb.topk_softmax(x[:, :1000], 5)
    heads = x[None, :, :1024]
    tb.rotary_embedding(heads, heads[..., :64], heads[..., :64], *x.new_empty(2, 1, 2, 5, 64))
    torch.ops.tightbit.merge_attention(x.view(5, 8, -1), x[:, :8].float(), x[0, :4])
    for format, tokens in itertools.product(["nvfp4", FP8, "q4_k"], [1, 5, 11]):
        weights = [
            tb.pack(tb.quantize(torch.randn(n, 1280, device=DEVICE), format)) for n in (72, 72, 8)
        ]
        x = torch.randn(tokens, 1280, device=DEVICE).bfloat16()
        tb.fused_linear(x, weights, norm_weight=x[0], residual=x[:, :152])
        tb.fused_linear(x, weights[:2], norm_weight=x[0], activation="silu")


def experts():
    """Each route of `moe`, with ids and offsets that lead nowhere."""
    cases = [("nvfp4", None), ("mxfp4", FP8), (FP8, FP8), ("int8", None), ("q4_k", None)]
    for format, activations in [*cases, ("mxfp8", None)]:
        block = (128, 128) if format == FP8 else None
        floats = [torch.randn(5, n, 256, device=DEVICE) for n in (512, 200)]
        stacks = [
            tb.pack(tb.quantize(w, format, block=block), activations=activations) for w in floats
        ]
        for tokens, dtype in [
            *itertools.product([1, 3, 150], [torch.bfloat16]),
            (3, torch.float32),
        ]:
            x = torch.randn(tokens, 256, device=DEVICE).to(dtype)
            ids = torch.randint(-1, 7, (tokens, 3), device=DEVICE)
            tb.moe(x, *stacks, ids, ids * 0.5, activations=activations)
            ends = torch.tensor([-4, 2, 1, 2**40, 0] if x.is_cuda else [0, 0, 1, 1, 1])
            tb.grouped_linear(x, stacks[1], ends.to(DEVICE), activations=activations)
        x = torch.randn(1000, 256, device=DEVICE).bfloat16()
        ends = torch.tensor([1, 1, 300, 813, 999], device=DEVICE)
        tb.grouped_linear(x, stacks[1], ends, activations=activations)
        many = tb.quantize(torch.randn(128, 256, 256, device=DEVICE), format, block=block)
        ends = torch.arange(128, device=DEVICE) * 3 // 2 + 9
        tb.grouped_linear(
            x[:200], tb.pack(many, activations=activations), ends, activations=activations
        )


def main(parts):
    functions = (conversions, fused_ops, partial_waves, invariant, calibration, fp4_gemm, experts)
    functions += (blackwell,) if "sm_120" in targets.usable_targets(DEVICE) else ()
    others = {part.__name__: part for part in functions}
    for part in parts or [*PRODUCTS, *others]:
        kernels = set()
        if part in PRODUCTS:
            kernels = products(PRODUCTS[part])
        else:
            usable = targets.usable_targets(DEVICE)
            for target in dict.fromkeys([usable[0], usable[-1]]):
                with targets.capped(DEVICE, target):
                    others[part]()
        torch.empty(1, device=DEVICE).cpu()
        print(part, "ran", *sorted(kernels), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
