"""The numeric rules of docs/formats.md, written again with ml_dtypes, NumPy and float64.

Nothing here calls tightbit: it only reads the fields of a QuantizedTensor.
"""

import ml_dtypes
import numpy as np
import torch

FP8 = {
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fnuz": "float8_e4m3fnuz",
    "fp8_e5m2": "float8_e5m2",
    "fp8_e5m2fnuz": "float8_e5m2fnuz",
}
FORMATS = (*FP8, "int8")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SMALLEST_SCALE = np.float32(2.0**-126)

# Overflow, NaN and division by zero are ordinary cases here.
_quietly = np.errstate(all="ignore")


def code_dtype(format):
    return getattr(torch, FP8.get(format, "int8"))


def top(format):
    return (
        127.0 if format == "int8" else float(ml_dtypes.finfo(getattr(ml_dtypes, FP8[format])).max)
    )


@_quietly
def code_values(format):
    """The value of each of the 256 bytes, in float64."""
    kind = np.int8 if format == "int8" else getattr(ml_dtypes, FP8[format])
    return torch.from_numpy(np.arange(256, dtype=np.uint8).view(kind).astype(np.float64))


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


@_quietly
def cast(x, format):
    clamped = np.clip(_floats(x), -top(format), top(format))
    codes = clamped.astype(getattr(ml_dtypes, FP8[format])).view(np.uint8)
    return torch.from_numpy(codes).view(code_dtype(format))


@_quietly
def encode(x, format, block, scale, zero_point=None):
    """The codes of `x` under these scales."""
    quotient = _floats(x) / spread(scale.cpu(), x.shape, block).numpy()
    if format != "int8":
        return cast(torch.from_numpy(quotient), format)
    codes = np.where(np.isnan(quotient), 0, np.rint(quotient)).astype(np.float64)
    if zero_point is not None:
        codes += spread(zero_point.cpu(), x.shape, block).numpy()
    return torch.from_numpy(np.clip(codes, -128, 127).astype(np.int8))


@_quietly
def quantize(x, format, block, symmetric=True, rule="absmax", floor=0.0, ceiling=np.inf):
    """Codes, scales and zero points, with each block's scale chosen from its values."""
    values = _floats(x)
    low = np.minimum(_reduce(np.minimum, values, block), 0)
    high = np.maximum(_reduce(np.maximum, values, block), 0)
    if symmetric:
        amax = np.clip(np.maximum(high, -low), np.float32(floor), np.float32(ceiling))
        scale = amax / np.float32(top(format))
    else:
        width = high - low
        scale = np.where(np.isinf(width), (high / 2 - low / 2) / 127.5, width / 255)
    scale = np.maximum(scale, SMALLEST_SCALE)
    if rule == "ceil":
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64))))
    finite = np.isfinite(low) & np.isfinite(high)
    scale = np.where(finite, scale, np.nan).astype(np.float32)
    zero_point = None
    if not symmetric:
        chosen = np.where(finite, -128 - np.rint(low / scale), 0)
        zero_point = torch.from_numpy(chosen.astype(np.int32))
    scale = torch.from_numpy(scale)
    return encode(x, format, block, scale, zero_point), scale, zero_point


def dequantize(q, dtype):
    """In float32 steps. Finite factors saturate at the largest value of `dtype`."""
    values, finite = None, True
    for factor in _factors(q, torch.float32):
        values = factor if values is None else values * factor
        finite = factor.isfinite() & finite
    limit = torch.finfo(dtype).max
    return torch.where(finite, values.clamp(-limit, limit), values).to(dtype)


def exact_values(operand):
    """Floats, or the values of a QuantizedTensor, in float64."""
    if isinstance(operand, torch.Tensor):
        return operand.detach().double()
    values, *scales = _factors(operand, torch.float64)
    for scale in scales:
        values = values * scale
    return values


def product(x, w, bias=None):
    """`x @ w.T + bias` in float64."""
    out = exact_values(x) @ exact_values(w).T
    return out if bias is None else out + bias.detach().double()


def integer_product(x, w, bias, dtype):
    """INT8 by INT8 with tensor or row scales: an exact sum, then float32 steps in a fixed order."""
    x_codes, w_codes = (_factors(q, torch.float64)[0] for q in (x, w))
    out = (x_codes @ w_codes.T).float() * x.scale.reshape(-1, 1) * w.scale.reshape(1, -1)
    return (out if bias is None else out + bias.float()).to(dtype)


def _floats(x):
    return x.detach().cpu().float().numpy()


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
    """`code - zero_point`, the scale and any global scale."""
    shape = q.data.shape
    codes = code_values(q.format).to(q.data.device, dtype)[q.data.view(torch.uint8).long()]
    if q.zero_point is not None:
        codes = codes - spread(q.zero_point, shape, q.block).to(dtype)
    scales = [spread(q.scale, shape, q.block), q.global_scale]
    return [codes, *(scale.to(dtype) for scale in scales if scale is not None)]
