"""Each code under each scale, and scales that spread further than a 16- or 8-bit type can reach.

The rows of x are one-hot, so that every output is a single weight: a large neighbour hides nothing.
"""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import BFLOAT16_ROUNDING, FLOAT16_ROUNDING
from support.every_choice import check_choices

K = 256
FLOAT32 = torch.finfo(torch.float32)
FP8_REACH, FLOAT16_REACH, BFLOAT16_REACH = 11, 21, 100
"""How many binades below its row's largest a scale may lie, for a GPU's kernels on each type."""


def one_hot(columns, kind, device):
    x = torch.eye(K, device=device)[columns]
    return x.to(kind) if isinstance(kind, torch.dtype) else tb.quantize(x, kind, scale=1.0)


def check_every_weight(w, backend, context):
    """NVFP4 and MX are exact. INT4 may round once. Subnormal values may be flushed."""
    w = w.to(backend.device)
    values = oracle.exact_values(w)
    values[values.isnan().any(1)] = torch.nan
    for kind in (*oracle.FLOATS, "fp8_e4m3", "int8"):
        decode, prefill = torch.arange(5, K, 17), torch.arange(K)
        if w.device.type == "cpu" and (w.format, kind) != ("mxfp8", torch.bfloat16):
            # These columns still meet all 16 nibbles, and every block.
            decode, prefill = decode[::5], prefill[::7]
        rounding = {torch.float32: 2.0**-23, torch.float16: FLOAT16_ROUNDING}
        share = rounding.get(kind, BFLOAT16_ROUNDING) if w.format == "int4" else 0.0
        packed = tb.pack(w, activations=kind if isinstance(kind, str) else None)
        for weight, columns in itertools.product((w, packed), (decode, prefill)):
            expected = values.T[columns]
            allowed = expected.abs() * torch.where(expected.abs() < FLOAT32.tiny, 1.0, share)

            def is_right(out, expected=expected, allowed=allowed):
                return ((out - expected).abs() <= allowed) | (out.isnan() & expected.isnan())

            x = one_hot(columns, kind, backend.device)
            where = f"{context} {kind} {weight} M={len(columns)}"
            check_choices(x, weight, None, torch.float32, expected, is_right, where)


def every_code(format, scale, **tables):
    """Codes that run through all values in each row. Those that are not finite become zero."""
    block = (1, K // scale.shape[1])
    codes = torch.arange(K) + torch.arange(len(scale))[:, None]
    codes = (codes % len(oracle.code_values(format))).to(torch.uint8)
    if format != "int4":
        scales = oracle.spread(oracle.scale_values(scale, format), codes.shape, block)
        codes[
            ~(oracle.code_values(format).float()[codes.long()] * scales.nan_to_num()).isfinite()
        ] = 0
    data = oracle.to_data(codes, format)
    return tb.QuantizedTensor(format, codes.shape, data, scale, block=block, **tables)


@pytest.mark.parametrize("format", oracle.FIXED_BLOCKS)
def test_every_code_under_every_scale_byte(backend, format):
    """One odd row sends a whole weight to another kernel, so the odd bytes go apart."""
    blocks = K // oracle.FIXED_BLOCKS[format][1]
    edges = [0, 127, 128, 255, 256] if format == "nvfp4" else [0, 13, 27, 247, 255, 256]
    for first, end in itertools.pairwise(edges):
        scale = torch.arange(first, end).to(torch.uint8)[:, None].repeat(1, blocks)
        check_every_weight(every_code(format, scale), backend, f"bytes {first} to {end - 1}")


def test_nvfp4_scale_bytes_mixed_in_a_row(backend):
    scale = ((torch.arange(127)[:, None] + 37 * torch.arange(K // 16)) % 127).to(torch.uint8)
    check_every_weight(every_code("nvfp4", scale), backend, "mixed")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_int4_code_under_every_zero_point(backend, dtype):
    for first, end in itertools.pairwise([0, 16, 129, 130, 256]):
        zeros = torch.arange(first, end).to(torch.uint8)[:, None].repeat(1, 2)
        scale = (torch.rand(zeros.shape) + 0.5).to(dtype)
        w = every_code("int4", scale, zero_point=zeros)
        check_every_weight(w, backend, f"zero points {first} to {end - 1}")


def spread_weight(kind, reach, dtype=torch.bfloat16, zero_blocks=False):
    """70 rows of very different size. In each, one block's scale is `reach` binades below the top.

    With `zero_blocks`, each row also has a block of zeros under the least scale there is.
    """
    format, rows, blocks = kind.removesuffix("+zp"), 70, K // 32
    least, greatest = (-24, 15) if dtype == torch.float16 else (-115, 40)
    tops = torch.randint(max(least + reach, -40), greatest + 1, (rows, 1))
    drops = torch.randint(reach + 1, (rows, blocks))
    drops[:, :2] = torch.tensor([0, reach])
    drops = drops.gather(1, torch.rand(rows, blocks).argsort())
    scale = torch.exp2((tops - drops).float())
    if format == "int4":
        scale = scale * (1 + torch.rand(scale.shape) * 0.99)
    w = samples.operand(kind, (rows, K), (1, 32))
    w = samples.with_fields(w, scale=oracle.stored_scales(scale, format, dtype))
    if zero_blocks:
        chosen = torch.arange(rows), drops.argsort()[:, 1]
        w.scale[chosen] = 2.0**-24 if dtype == torch.float16 else 2.0**-126 * (format == "int4")
        zero = {"int4": 0x88, "mxfp4": 0x80, "mxfp8": 0x00}[format]
        w.data.view(torch.uint8).view(rows, blocks, -1)[chosen] = zero
        if w.zero_point is not None:
            w.zero_point[chosen] = 8
    return w


@pytest.mark.parametrize("kind", ["int4", "int4+zp", "mxfp4", "mxfp8"])
def test_both_sides_of_each_reach(backend, kind):
    reaches = [FLOAT16_REACH, BFLOAT16_REACH, *([FP8_REACH] if kind == "mxfp4" else [])]
    for reach, beyond in itertools.product(reaches, (0, 1)):
        w = spread_weight(kind, reach + beyond, zero_blocks=kind != "int4")
        check_every_weight(w, backend, f"reach {reach + beyond}")


@pytest.mark.parametrize("kind", ["int4", "int4+zp"])
def test_float16_scales_down_to_the_subnormal(backend, kind):
    for reach in (FLOAT16_REACH, FLOAT16_REACH + 1, 39):
        w = spread_weight(kind, reach, torch.float16, zero_blocks=kind != "int4")
        check_every_weight(w, backend, f"reach {reach}")


@pytest.mark.parametrize("m", [1, K])
def test_weights_within_reach_stay_on_the_fast_kernels(gpu_backend, m):
    def explain(kind, x_kind, reach):
        w = spread_weight(kind, reach, zero_blocks=True).to("cuda")
        packed = tb.pack(w, activations=x_kind if isinstance(x_kind, str) else None)
        return tb.explain(one_hot(torch.arange(m), x_kind, "cuda"), packed)

    for kind in ("int4", "int4+zp", "mxfp4"):
        assert not explain(kind, torch.float16, FLOAT16_REACH).generic, kind
        assert not explain(kind, torch.bfloat16, BFLOAT16_REACH).generic, kind
    flat, within, beyond = (explain("mxfp4", "fp8_e4m3", r) for r in (0, FP8_REACH, FP8_REACH + 1))
    assert not within.generic and not beyond.generic and within.kernel == flat.kernel
    if gpu_backend.target == "sm_90a" and m == K:
        assert within.kernel != beyond.kernel
