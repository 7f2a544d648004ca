"""What each op returns, for the compiler: always new, dense, row-major tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tightbit._formats import REGISTRY, data_shape, scale_dtype_for, scale_shape, value_shape
from tightbit._ops import library

_PACKED_SPEC_LENGTH = 9
_PACKED_ROWS = 4
_READ_FLOOR_PARTS = 1024


def _cast(x: Tensor, format: int) -> Tensor:
    return x.new_empty(x.shape, dtype=REGISTRY[format].data_dtype)


def _quantize_static(
    x: Tensor, scale: Tensor | None, zero_point: Tensor | None, spec: Sequence[int]
) -> Tensor:
    format = REGISTRY[spec[0]]
    return x.new_empty(data_shape(format, x.shape), dtype=format.data_dtype)


def _quantize(
    x: Tensor, spec: Sequence[int], symmetric: bool, rule: int, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    format = REGISTRY[spec[0]]
    blocks = [0] if format.has_inline_scales else scale_shape(x.shape, spec[1:])
    chooses_global = format.has_global_scale and global_scale is None
    return (
        _quantize_static(x, None, None, spec),
        x.new_empty(blocks, dtype=scale_dtype_for(format, x.dtype)),
        x.new_empty([0] if symmetric else blocks, dtype=format.zero_point_dtype or torch.int32),
        x.new_empty([1] * x.dim() if chooses_global else [0], dtype=torch.float32),
    )


def _fused_quantize(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    spec: Sequence[int],
    symmetric: bool,
    rule: int,
    given_scale: Tensor | None,
    given_zero_point: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    blocks = scale_shape(x.shape, spec[1:]) if given_scale is None else [0]
    return (
        _cast(x, spec[0]),
        x.new_empty(blocks, dtype=torch.float32),
        x.new_empty([0] if symmetric else blocks, dtype=torch.int32),
        x.new_empty([0] if weight is None or other is None else x.shape),
    )


def _dequantize(
    data: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    spec: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    return data.new_empty(value_shape(REGISTRY[spec[0]], data.shape), dtype=dtype)


def _linear(
    x: Tensor,
    x_spec: Sequence[int],
    w: Tensor,
    w_spec: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype,
    *tables: Any,
    **named_tables: Any,
) -> Tensor:
    channels = w_spec[_PACKED_ROWS] if len(w_spec) == _PACKED_SPEC_LENGTH else w.shape[0]
    return x.new_empty([*x.shape[:-1], channels], dtype=dtype)


def _direct_linear(x: Tensor, w: Tensor, specs: str, *others: Any, **named: Any) -> Tensor:
    dtype = torch.bfloat16 if x.element_size() == 1 else x.dtype
    return x.new_empty([*x.shape[:-1], int(specs.split()[_PACKED_ROWS])], dtype=dtype)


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
    "_direct_linear": _direct_linear,
    "read_floor": _read_floor,
    "quantize_into": _nothing,
    "quantize_static_into": _nothing,
    "fused_quantize_into": _nothing,
    "dequantize_into": _nothing,
    "unpack_into": _nothing,
}
for _name, _fake in _FAKES.items():
    _checked = _on_one_device(_name.removeprefix("_direct_"), _fake)
    torch.library.register_fake(f"tightbit::{_name}", _checked, lib=library)
