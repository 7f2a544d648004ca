"""The numeric rules of docs/formats.md, written again with ml_dtypes, NumPy and float64.

Nothing here calls tightbit: it only reads the fields of a QuantizedTensor.
"""

import functools

import ml_dtypes
import numpy as np
import torch

from support import gguf_oracle

FP8 = {
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fnuz": "float8_e4m3fnuz",
    "fp8_e5m2": "float8_e5m2",
    "fp8_e5m2fnuz": "float8_e5m2fnuz",
}
EIGHT_BIT = (*FP8, "int8")
FOUR_BIT = ("int4", "nvfp4", "mxfp4", "nf4")
FIXED_BLOCKS = {"nvfp4": (1, 16), "mxfp4": (1, 32), "mxfp8": (1, 32)}
FORMATS = (*EIGHT_BIT, "int4", *FIXED_BLOCKS, "nf4")
GGUF = tuple(gguf_oracle.LAYOUTS)
WEIGHT_ONLY = ("nf4", *GGUF)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SMALLEST_SCALE = np.float32(2.0**-126)

_ELEMENTS = {**FP8, "nvfp4": "float4_e2m1fn", "mxfp4": "float4_e2m1fn", "mxfp8": "float8_e4m3fn"}
_INTEGERS = {"int8": (-128, 127), "int4": (0, 15)}
"""The least and the greatest code."""
_INT4_ZERO = 8
_NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
"""Appendix E of the QLoRA paper."""
_E4M3, _E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
_SCALE_BYTES = {"nvfp4": _E4M3, "mxfp4": _E8M0, "mxfp8": _E8M0}

# Overflow, NaN and division by zero are ordinary cases here.
_quietly = np.errstate(all="ignore")


def code_dtype(format):
    return torch.uint8 if format in FOUR_BIT else getattr(torch, _ELEMENTS.get(format, "int8"))


def top(format):
    if format == "nf4":
        return 1.0
    if format in _INTEGERS:
        return 127.0 if format == "int8" else 7.5
    return float(ml_dtypes.finfo(_element(format)).max)


def epsilon(format):
    """The step above one. torch 2.10's `finfo` gives half of it for `float8_e5m2fnuz`."""
    return float(ml_dtypes.finfo(_element(format)).eps)


@functools.cache
@_quietly
def code_values(format):
    """The value of each byte or nibble, in float64. INT4's still count their zero point."""
    if format == "nf4":
        return torch.from_numpy(_NF4).double()
    kind = np.int8 if format in _INTEGERS else _element(format)
    codes = np.arange(16 if format in FOUR_BIT else 256, dtype=np.uint8)
    return torch.from_numpy(codes.view(kind).astype(np.float64))


def to_data(codes, format):
    """`data`, from a uint8 for each code."""
    if format in FOUR_BIT:
        return codes[..., 0::2] | codes[..., 1::2] << 4
    return codes.view(code_dtype(format))


def to_codes(data, format):
    if format in FOUR_BIT:
        return torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return data.view(torch.uint8)


@_quietly
def scale_values(scale, format):
    """Stored scales, in float32."""
    if format not in _SCALE_BYTES:
        return scale.float()
    values = np.arange(256, dtype=np.uint8).view(_SCALE_BYTES[format]).astype(np.float32)
    return torch.from_numpy(values).to(scale.device)[scale.long()]


@_quietly
def stored_scales(values, format, dtype=torch.bfloat16):
    """The nearest stored scales. INT4's are float16 if that is the `dtype` of its values."""
    if format in _SCALE_BYTES:
        return torch.from_numpy(values.numpy().astype(_SCALE_BYTES[format]).view(np.uint8))
    if format == "int4":
        return values.half() if dtype == torch.float16 else values.bfloat16()
    return values


def scale_shape(shape, block):
    if block == "tensor":
        return (1,) * len(shape)
    blocks = list(shape)
    if block == "row":
        blocks[-1] = 1
    else:
        for axis in range(1, min(len(shape), 2) + 1):
            blocks[-axis] = -(-shape[-axis] // block[-axis])
    return tuple(blocks)


def spread(table, shape, block):
    """A table with one entry for each block, made to broadcast against the values."""
    if block == "tensor":
        return table.reshape(())
    if block != "row":
        for axis in range(1, min(len(shape), 2) + 1):
            owners = torch.arange(shape[-axis], device=table.device) // block[-axis]
            table = table.index_select(-axis, owners)
    return table


def swizzle(scale):
    """A matrix of scale bytes in TensorRT-LLM's order, with zeros as padding."""
    rows, columns = scale.shape
    padded_columns = -(-columns // 4) * 4
    m, c = torch.arange(rows)[:, None], torch.arange(columns)
    offsets = m // 128 * 128 * padded_columns + c // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4
    swizzled = torch.zeros(-(-rows // 128) * 128 * padded_columns, dtype=torch.uint8)
    swizzled[offsets + c % 4] = scale.cpu()
    return swizzled.to(scale.device)


def cast(x, format):
    return to_data(_round(_floats(x), format), format)


@_quietly
def encode(x, format, block, scale, zero_point=None, global_scale=None):
    """The `data` of `x` under these stored scales."""
    divisor = _spread(scale_values(scale.cpu(), format), x, block) * _global(global_scale)
    divisor = np.where(divisor == 0, np.copysign(np.float32(2.0**-149), divisor), divisor)
    zeros = _default_zero(format) if zero_point is None else _spread(zero_point.cpu(), x, block)
    return to_data(_round(_floats(x) / divisor, format, zeros), format)


def choose_global_scale(x):
    values = np.abs(_floats(x))
    amax = np.max(values, initial=0, where=np.isfinite(values), keepdims=True)
    return torch.from_numpy(np.maximum(amax / np.float32(448 * 6), SMALLEST_SCALE))


@_quietly
def quantize(
    x, format, block, symmetric=True, rule="absmax", floor=0.0, ceiling=np.inf, global_scale=None
):
    """Data, scales and zero points, with each block's scale chosen from its values."""
    values = _floats(x)
    low = np.minimum(_reduce(np.minimum, values, block), 0)
    high = np.maximum(_reduce(np.maximum, values, block), 0)
    amax = np.clip(np.maximum(high, -low), np.float32(floor), np.float32(ceiling))

    def standard(share=1.0):
        """The scales and zero points for that share of each block's range."""
        share = np.float32(share)
        if symmetric:
            scale = _symmetric_scale(amax * share, format, rule, x.dtype, _global(global_scale))
            return scale, np.full(scale.shape, _default_zero(format), np.float32)
        return _asymmetric_scaling(low * share, high * share, format, rule, x.dtype)

    scale, zeros = standard()
    if rule == "mse":
        candidates = _candidates(format, standard)
        scale, zeros = _search(x, format, block, amax, candidates, _global(global_scale))
    finite = np.isfinite(low) & np.isfinite(high)
    scale = torch.from_numpy(np.where(finite, scale, np.float32(np.nan)))
    scale, zero_point = stored_scales(scale, format, x.dtype), None
    if not symmetric:
        zero_point = torch.from_numpy(np.where(finite, zeros, _default_zero(format)))
        zero_point = zero_point.to(torch.uint8 if format == "int4" else torch.int32)
    return encode(x, format, block, scale, zero_point, global_scale), scale, zero_point


def dequantize(q, dtype):
    """In float32 steps. Finite factors saturate at the largest value of `dtype`."""
    values, finite = None, True
    for factor in _factors(q, torch.float32):
        values = factor if values is None else values * factor
        finite = factor.isfinite() & finite
    limit = torch.finfo(dtype).max
    return _in_order(torch.where(finite, values.clamp(-limit, limit), values).to(dtype), q)


def exact_values(operand):
    """Floats, or the values of a QuantizedTensor, in float64."""
    if isinstance(operand, torch.Tensor):
        return operand.detach().double()
    values, *scales = _factors(operand, torch.float64)
    for scale in scales:
        values = values * scale
    return _in_order(values, operand)


def product(x, w, bias=None):
    """`x @ w.T + bias` in float64."""
    out = exact_values(x) @ exact_values(w).T
    return out if bias is None else out + bias.detach().double()


def integer_product(x, w, bias, dtype):
    """INT8 by INT8 with tensor or row scales: an exact sum, then float32 steps in a fixed order."""
    x_codes, w_codes = (_factors(q, torch.float64)[0] for q in (x, w))
    out = (x_codes @ w_codes.T).float() * x.scale.reshape(-1, 1) * w.scale.reshape(1, -1)
    return (out if bias is None else out + bias.float()).to(dtype)


def _element(format):
    return getattr(ml_dtypes, _ELEMENTS[format])


def _default_zero(format):
    return _INT4_ZERO if format == "int4" else 0


def _floats(x):
    return x.detach().cpu().float().numpy()


def _global(global_scale):
    return np.float32(1) if global_scale is None else _floats(global_scale)


def _spread(table, x, block):
    return spread(torch.as_tensor(table), x.shape, block).numpy()


@_quietly
def _round(quotient, format, zeros=0):
    """A uint8 for each code. Where the format has no NaN, it becomes zero."""
    if format in _INTEGERS or format in FOUR_BIT:
        quotient = np.where(np.isnan(quotient), np.float32(0), quotient)
    if format == "nf4":
        codes = np.searchsorted((_NF4[:-1] + _NF4[1:]) / 2, quotient)
        return torch.from_numpy(codes.astype(np.uint8))
    if format in _INTEGERS:
        codes = np.clip(np.rint(quotient).astype(np.float64) + zeros, *_INTEGERS[format])
        return torch.from_numpy(codes.astype(np.int8).view(np.uint8))
    codes = np.clip(quotient, -top(format), top(format)).astype(_element(format))
    return torch.from_numpy(codes.view(np.uint8))


def _storable(step, format, rule, dtype):
    """The scale that stands for a step from one code to the next."""
    scale = np.maximum(step, SMALLEST_SCALE)
    if rule == "ceil":
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    if format == "nvfp4":
        scale = np.clip(scale, 2.0**-9, 448)
    elif format == "int4" and dtype == torch.float16:
        scale = np.clip(scale, 2.0**-24, 65504)
    return scale_values(stored_scales(torch.from_numpy(scale), format, dtype), format).numpy()


def _symmetric_scale(amax, format, rule, dtype, global_scale):
    if _SCALE_BYTES.get(format) is _E8M0 and rule != "ceil":
        exponent = np.floor(np.log2(amax.astype(np.float64))) - np.floor(np.log2(top(format)))
        return np.exp2(np.maximum(exponent, -127)).astype(np.float32)
    step = amax / np.float32(top(format))
    if format == "nvfp4":
        step = np.nan_to_num(step / global_scale, nan=0)
    return _storable(step, format, rule, dtype)


def _asymmetric_scaling(low, high, format, rule, dtype):
    least, greatest = _INTEGERS[format]
    steps, width = np.float32(greatest - least), high - low
    step = np.where(np.isinf(width), (high / 2 - low / 2) / (steps / 2), width / steps)
    scale = _storable(step, format, rule, dtype)
    return scale, least - np.rint(np.maximum(low / scale, -steps))


def _candidates(format, standard):
    """The scales and zero points that "mse" tries, in order."""
    if format not in _SCALE_BYTES:
        return [standard(1 - index / 32) for index in range(16)]
    scale, zeros = standard()
    first = stored_scales(torch.from_numpy(scale), format).int()
    if format == "nvfp4":
        tried = [(first + step).clamp(1, 126) for step in (*range(8), -1, -2, -3)]
    else:
        tried = [(first + step).clamp(0, 255) for step in (0, 1, -1)]
    return [(scale_values(byte, format).numpy(), zeros) for byte in tried]


def _search(x, format, block, amax, candidates, global_scale):
    """The first candidate with the least sum of squared errors, in whole 4096ths of `amax`."""
    values, units = _floats(x), _spread(np.float32(4096) / amax, x, block)
    totals = []
    for scale, zeros in candidates:
        divisor, zeros = _spread(scale, x, block) * global_scale, _spread(zeros, x, block)
        codes = code_values(format).float()[_round(values / divisor, format, zeros).long()].numpy()
        errors = np.abs(((codes - zeros) * divisor - values) * units)
        whole = np.rint(np.where(errors < 4096, errors, 4096)).astype(np.int64)
        totals.append(_reduce(np.add, whole * whole, block))
    measurable = (amax >= 2.0**-100) & (amax <= 2.0**100)
    best = np.where(measurable, np.argmin(totals, axis=0), 0)
    return (np.choose(best, table) for table in zip(*candidates, strict=True))


def _reduce(function, values, block):
    if block == "tensor":
        return function.reduce(values, axis=None, keepdims=True, initial=0)
    if block == "row":
        return function.reduce(values, axis=-1, keepdims=True, initial=0)
    for axis in range(1, min(values.ndim, 2) + 1):
        starts = np.arange(0, values.shape[-axis], block[-axis])
        values = function.reduceat(values, starts, axis=-axis)
    return values


def _factors(q, dtype):
    """`code - zero_point`, the scale and any global scale. GGUF's values count as one factor."""
    if q.format in GGUF:
        factors = gguf_oracle.values(q.data, q.format), q.global_scale
        return [factor.to(dtype) for factor in factors if factor is not None]
    codes = code_values(q.format).to(q.data.device, dtype)[to_codes(q.data, q.format).long()]
    if q.zero_point is not None:
        codes = codes - spread(q.zero_point, codes.shape, q.block).to(dtype)
    elif q.format == "int4":
        codes = codes - _INT4_ZERO
    scales = [spread(scale_values(q.scale, q.format), codes.shape, q.block), q.global_scale]
    return [codes, *(scale.to(dtype) for scale in scales if scale is not None)]


def _in_order(stored, q):
    if q.column_order is None:
        return stored
    values = torch.empty_like(stored)
    values[..., q.column_order.long()] = stored
    return values
