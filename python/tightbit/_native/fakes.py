"""What each op returns, for the compiler: always new, dense, row-major tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightbit._native.descriptor import fields_of, parse
from tightbit._native.formats import BY_NAME, data_shape, scale_dtype_for, scale_shape, value_shape
from tightbit._native.library import library

_READ_FLOOR_PARTS = 1024


def _cast(x: Tensor, format: str) -> Tensor:
    return x.new_empty(x.shape, dtype=BY_NAME[format].data_dtype)


def _quantize_static(
    x: Tensor, scale: Tensor | None, zero_point: Tensor | None, descriptor: str
) -> Tensor:
    format = parse(descriptor).format
    return x.new_empty(data_shape(format, x.shape), dtype=format.data_dtype)


def _quantize(
    x: Tensor, descriptor: str, symmetric: bool, rule: int, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    format, block, *_ = parse(descriptor)
    blocks = [0] if format.has_inline_scales else scale_shape(x.shape, block)
    chooses_global = format.has_global_scale and global_scale is None
    return (
        _quantize_static(x, None, None, descriptor),
        x.new_empty(blocks, dtype=scale_dtype_for(format, x.dtype)),
        x.new_empty([0] if symmetric else blocks, dtype=format.zero_point_dtype or torch.int32),
        x.new_empty([1] * x.dim() if chooses_global else [0], dtype=torch.float32),
    )


def _fused_quantize(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    descriptor: str,
    symmetric: bool,
    rule: int,
    given_scale: Tensor | None,
    given_zero_point: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    format, block, *_ = parse(descriptor)
    blocks = scale_shape(x.shape, block) if given_scale is None else [0]
    return (
        _cast(x, format.name),
        x.new_empty(blocks, dtype=torch.float32),
        x.new_empty([0] if symmetric else blocks, dtype=torch.int32),
        x.new_empty([0] if weight is None or other is None else x.shape),
    )


def _dequantize(
    data: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    descriptor: str,
    dtype: torch.dtype,
) -> Tensor:
    return data.new_empty(value_shape(parse(descriptor).format, data.shape), dtype=dtype)


def _linear(x: Tensor, w: Tensor, descriptor: str, *tables: Any, **named: Any) -> Tensor:
    fields = parse(descriptor)
    channels = w.shape[0] if fields.shape is None else fields.shape[0]
    dtype = fields.out_dtype or (x.dtype if fields.x_format is None else torch.bfloat16)
    return x.new_empty([*x.shape[:-1], channels], dtype=dtype)


def _topk_softmax(
    logits: Tensor, k: int, renormalize: bool, in_float32: bool
) -> tuple[Tensor, Tensor]:
    shape, dtype = [*logits.shape[:-1], k], torch.float32 if in_float32 else logits.dtype
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


def _moe(
    x: Tensor, gate_up: Tensor, first: str, down: Tensor, second: str, *others: Any, **named: Any
) -> Tensor:
    return _linear(x, down, second)


def _rms_norm(x: Tensor, weight: Tensor, descriptor: str) -> Tensor:
    return x.new_empty(x.shape)


def _fused_linear(
    x: Tensor, operands: list[Tensor], descriptor: str, *others: Any, **named: Any
) -> Tensor:
    steps, *weights = descriptor.split(";")
    channels = sum(shape[0] for weight in weights if (shape := parse(weight).shape))
    fields = fields_of(steps)
    has_gate = fields.get("gate") in ("0", "1") and "activates_input" not in fields
    return x.new_empty([*x.shape[:-1], channels // 2 if has_gate else channels])


def _rotary_embedding(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    descriptor: str,
    *others: Any,
    **named: Any,
) -> Tensor:
    size = keys.shape[3]
    heads = qkv.shape[2] // size - keys.shape[1] - values.shape[1]
    copies = int(fields_of(descriptor).get("query_copies", 1))
    return qkv.new_empty([copies * qkv.shape[0], qkv.shape[1], heads, size])


def _merge_attention(parts: Tensor, log_sums: Tensor, sinks: Tensor | None) -> Tensor:
    return parts.new_empty(parts.shape[1:])


def _read_floor(bytes: Tensor) -> Tensor:
    return bytes.new_empty([_READ_FLOOR_PARTS], dtype=torch.int32)


def _nothing(*arguments: Any, **named: Any) -> None:
    return None


def _on_one_device(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta argument sends a call here, where it must not pass for a computed result."""

    def checked(*arguments: Any, **named: Any) -> Any:
        devices = {a.device for a in (*arguments, *named.values()) if isinstance(a, Tensor)}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"tightbit.{name}: the tensors must be on one device, got {found}")
        return fake(*arguments, **named)

    return checked


_FAKES: dict[str, Any] = {
    "cast": _cast,
    "quantize": _quantize,
    "quantize_static": _quantize_static,
    "fused_quantize": _fused_quantize,
    "dequantize": _dequantize,
    "linear": _linear,
    "grouped_linear": _linear,
    "topk_softmax": _topk_softmax,
    "moe": _moe,
    "rms_norm": _rms_norm,
    "fused_linear": _fused_linear,
    "rotary_embedding": _rotary_embedding,
    "merge_attention": _merge_attention,
    "read_floor": _read_floor,
    "quantize_into": _nothing,
    "quantize_static_into": _nothing,
    "fused_quantize_into": _nothing,
    "dequantize_into": _nothing,
    "unpack_into": _nothing,
}
for _name, _fake in _FAKES.items():
    torch.library.register_fake(f"tightbit::{_name}", _on_one_device(_name, _fake), lib=library)
