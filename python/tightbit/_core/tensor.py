"""QuantizedTensor: codes and scales in the layout that checkpoints use."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tightbit._core.checks import (
    check_companion,
    check_float_dtype,
    check_global_scale,
    check_integers,
    check_output,
    check_row_length,
    check_scales,
    check_tensor,
    check_whole_blocks,
)
from tightbit._core.gguf_fp4 import FP4_BLOCKS, split_blocks
from tightbit._native.descriptor import describe
from tightbit._native.formats import (
    BY_NAME,
    WHOLE,
    Block,
    block_of,
    data_shape,
    extents_of,
    find_format,
    value_shape,
)
from tightbit._native.library import ops

_OP = "QuantizedTensor"
TENSOR_FIELDS = ("data", "scale", "zero_point", "global_scale", "column_order")
INTEGER_FORMATS = ("int4", "int8")
"""They may have a column order."""
GGUF_TYPES = (*(name for name, f in BY_NAME.items() if f.has_inline_scales), *FP4_BLOCKS)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantizedTensor:
    """Quantized values: `(code - zero_point) * scale * global_scale`.

    Wraps the given tensors without a copy, and checks their shapes and dtypes, never their values.

    Args:
        format: A name from `formats()`.
        shape: The shape of the values.
        data: The codes, row-major in the format's dtype (or their bytes, as `uint8`). 4-bit codes
            are `uint8`, two to a byte, the even column low. GGUF's blocks are as in a file.
        scale: One for each block: `[..., row blocks, column blocks]`. None for GGUF, whose
            blocks hold their own.
        zero_point: Shaped like `scale`, for formats that have them.
        global_scale: float32 that broadcasts against `[..., rows, 1]`.
        block: What shares a scale: "tensor", "row" or `(rows, columns)`. By default the format's
            own, or "tensor" if there is a single scale.
        column_order: For INT4 and INT8, an int32 permutation: column j of `data`, and so of its
            blocks, holds column `column_order[j]` of the values. A stack `[E, N, K]` may have one
            for each matrix: `[E, K]`.
    """

    format: str
    data: torch.Tensor
    scale: torch.Tensor | None
    zero_point: torch.Tensor | None
    global_scale: torch.Tensor | None
    block: Block
    column_order: torch.Tensor | None

    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        data: torch.Tensor,
        scale: torch.Tensor | None = None,
        *,
        zero_point: torch.Tensor | None = None,
        global_scale: torch.Tensor | None = None,
        block: Block | None = None,
        column_order: torch.Tensor | None = None,
    ) -> None:
        info = find_format(_OP, format)
        if not isinstance(shape, (tuple, list)) or len(shape) == 0:
            raise ValueError(f"tightbit.{_OP}: shape must have at least one axis, got {shape!r}")
        check_integers(_OP, "shape", shape)
        check_row_length(_OP, info, shape)
        if check_tensor(_OP, "data", data).dtype == torch.uint8:
            data = data.view(info.data_dtype)
        check_companion(_OP, "data", data, info.data_dtype, data.device)
        if info.has_inline_scales:
            check_whole_blocks(_OP, format, info.type_size, data)
        if list(data.shape) != data_shape(info, shape):
            raise ValueError(
                f"tightbit.{_OP}: data must have shape {data_shape(info, shape)} for {format} "
                f"values of shape {list(shape)}, got {list(data.shape)}"
            )
        block = check_scales(_OP, info, shape, data.device, block, scale, zero_point)
        if global_scale is not None:
            check_global_scale(_OP, "global_scale", global_scale, shape, data.device)
        if column_order is not None:
            _check_column_order(column_order, format, shape, data.device)
        tensors = (data, scale, zero_point, global_scale, column_order)
        self._fill(format, block, dict(zip(TENSOR_FIELDS, tensors, strict=True)))

    @staticmethod
    def from_gguf(
        data: torch.Tensor, type_name: str, *, global_scale: torch.Tensor | None = None
    ) -> QuantizedTensor:
        """The tensor that these bytes of a GGUF file stand for, on their device.

        Args:
            data: `uint8`, with the bytes of one row along the last axis.
            type_name: GGUF's name for the type, such as "Q4_K", in either case. MXFP4 and NVFP4
                are rearranged into new tensors. All others are wrapped without a copy.
            global_scale: As for the constructor. A file keeps NVFP4's in a tensor of its own.
        """
        op = f"{_OP}.from_gguf"
        format = type_name.lower() if isinstance(type_name, str) else None
        if format not in GGUF_TYPES:
            known = ", ".join(GGUF_TYPES).upper()
            raise ValueError(f"tightbit.{op}: type_name must be one of {known}, got {type_name!r}")
        info = BY_NAME[format]
        check_companion(op, "data", data, torch.uint8, check_tensor(op, "data", data).device)
        scale = None
        if info.has_inline_scales:
            check_whole_blocks(op, format, info.type_size, data)
        else:
            data, scale = split_blocks(op, info, data)
        shape = value_shape(info, data.shape)
        if global_scale is not None:
            check_global_scale(op, "global_scale", global_scale, shape, data.device)
        parts = {"data": data, "scale": scale, "global_scale": global_scale}
        return assemble(format, info.default_block, parts)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size(value_shape(BY_NAME[self.format], self.data.shape))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self._tensors().values())

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The values, as float32, float16 or bfloat16. One that `dtype` cannot hold saturates.

        They are written to `out` if it is given, which on a CPU saves the time to map new memory.
        """
        check_float_dtype("dequantize", "dtype", dtype)
        if out is not None:
            check_output("dequantize", out, dtype, self.shape, self._tensors().values())
        if self.column_order is not None:
            values, places = self._stored_values(dtype), self.column_order.argsort()
            if places.dim() == 1:
                values = values.index_select(-1, places)
            else:
                values = values.gather(-1, places.unsqueeze(1).expand_as(values))
            return values if out is None else out.copy_(values)
        if out is None:
            return self._stored_values(dtype)
        ops.dequantize_into.default(out, *self._operands(), self._descriptor())
        if not torch.compiler.is_compiling():
            # Autograd must notice if it has saved the old values.
            torch.autograd.graph.increment_version(out)
        return out

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        """The same bytes on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(
                f"tightbit.{_OP}.to: takes a device, got {device!r}. For floats, use dequantize()"
            )
        moved = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return assemble(self.format, self.block, moved)

    def shard(self, dim: int, rank: int, world_size: int) -> QuantizedTensor:
        """A copy of part `rank` of `world_size` equal parts along `dim`, cut between blocks."""
        check_integers("shard", "dim, rank and world_size", (dim, rank, world_size))
        shape = self.shape
        if not (-len(shape) <= dim < len(shape) and 0 <= rank < world_size):
            raise ValueError(
                f"tightbit.shard: dim must be an axis of {list(shape)} and rank below world_size, "
                f"got dim={dim}, rank={rank}, world_size={world_size}"
            )
        axis = dim % len(shape) - len(shape)
        extent = extents_of(self.block)[axis] if axis >= -2 else 1
        divided = world_size > 1 and extent != WHOLE and extent < shape[axis]
        multiple = BY_NAME[self.format].block_size if axis == -1 else 1
        if axis == -1 and world_size > 1 and self.column_order is not None:
            raise ValueError(
                "tightbit.shard: a column_order spreads each block over the whole row, so the last "
                f"axis cannot be cut, got dim={dim}"
            )
        if shape[axis] % (world_size * math.lcm(extent if divided else 1, multiple)) != 0:
            raise ValueError(
                f"tightbit.shard: axis {dim} of {list(shape)} must divide into {world_size} equal "
                f"parts of whole blocks and bytes, got {self.format} in block {self.block!r}"
            )

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dim() >= -axis and tensor.shape[axis] > 1:
                length = tensor.shape[axis] // world_size
                tensor = tensor.narrow(axis, rank * length, length)
            return tensor.clone(memory_format=torch.contiguous_format)

        parts = {name: cut(tensor) for name, tensor in self._tensors().items()}
        if self.column_order is not None and self.column_order.dim() == 2:
            parts["column_order"] = cut(self.column_order.unsqueeze(1)).squeeze(1)
        return assemble(self.format, self.block, parts)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot load an FP8 tensor, so the codes go as bytes.
        return _restore, (
            self.format,
            self.block,
            self._tensors() | {"data": self.data.view(torch.uint8)},
        )

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, block={self.block!r}, "
            f"device='{self.device}')"
        )

    def _fill(self, format: str, block: Block, tensors: dict[str, Any]) -> None:
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "block", block)
        for name in TENSOR_FIELDS:
            object.__setattr__(self, name, tensors.get(name))

    def _tensors(self) -> dict[str, torch.Tensor]:
        """The tensor fields that are set."""
        fields = {name: getattr(self, name) for name in TENSOR_FIELDS}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def _with(self, tensors: dict[str, Any]) -> QuantizedTensor:
        """With these in place of its own tensors. They are not checked."""
        return assemble(self.format, self.block, self._tensors() | tensors)

    def _signature(self) -> dict[str, torch.dtype]:
        """Which tensors it has, and their dtypes."""
        return {name: tensor.dtype for name, tensor in self._tensors().items()}

    def _is_like(self, other: QuantizedTensor) -> bool:
        """Whether the two differ at most in their shapes and values."""
        has_scheme = (self.format, self.block) == (other.format, other.block)
        return has_scheme and self._signature() == other._signature()

    def _descriptor(self) -> str:
        return describe(BY_NAME[self.format], extents_of(self.block))

    def _stored_values(self, dtype: torch.dtype) -> torch.Tensor:
        """The values, with their columns in the order of `data`."""
        values: torch.Tensor = ops.dequantize.default(*self._operands(), self._descriptor(), dtype)
        return values

    def _operands(
        self,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
        """Data, scale, zero point and global scale, as the ops take them."""
        return self.data, self.scale, self.zero_point, for_each_row(self.global_scale, self.data)


def assemble(format: str, block: Block, tensors: dict[str, Any]) -> QuantizedTensor:
    """A QuantizedTensor from parts that need no checking."""
    result = object.__new__(QuantizedTensor)
    result._fill(format, block, tensors)
    return result


def _restore(format: str, block: Block, tensors: dict[str, Any]) -> QuantizedTensor:
    """Pickles name this function, so it keeps its name and arguments."""
    data = tensors["data"].view(BY_NAME[format].data_dtype)
    return assemble(format, block, tensors | {"data": data})


def for_each_row(global_scale: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor | None:
    """A global scale as the ops take it: one element, or one for each row."""
    if global_scale is None or global_scale.numel() == 1:
        return global_scale
    return global_scale.expand(*rows.shape[:-1], 1)


def _check_column_order(
    value: object, format: str, shape: Sequence[int], device: torch.device
) -> None:
    if format not in INTEGER_FORMATS:
        raise ValueError(f"tightbit.{_OP}: {format} has no column order, got column_order")
    order = check_companion(_OP, "column_order", value, torch.int32, device)
    allowed = [[shape[-1]], *([[shape[0], shape[-1]]] if len(shape) == 3 else [])]
    if list(order.shape) not in allowed:
        raise ValueError(
            f"tightbit.{_OP}: column_order must have shape {' or '.join(map(str, allowed))}, got "
            f"{list(order.shape)}"
        )


_Context = tuple[str, int, int, tuple[str, ...]]


def _flatten(q: QuantizedTensor) -> tuple[list[Any], _Context]:
    tensors = q._tensors()
    return list(tensors.values()), (q.format, *extents_of(q.block), tuple(tensors))


def _flatten_with_keys(q: QuantizedTensor) -> tuple[list[tuple[Any, Any]], _Context]:
    keyed = [(pytree.GetAttrKey(name), tensor) for name, tensor in q._tensors().items()]
    return keyed, _flatten(q)[1]


def _unflatten(tensors: Iterable[Any], context: _Context) -> QuantizedTensor:
    format, rows, columns, names = context
    return assemble(format, block_of(rows, columns), dict(zip(names, tensors, strict=True)))


def load_context(text: str) -> tuple[Any, ...]:
    """A pytree context that was dumped as JSON, with its lists turned back into tuples."""
    return tuple(tuple(item) if isinstance(item, list) else item for item in json.loads(text))


torch.serialization.add_safe_globals([_restore])
pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="tightbit.QuantizedTensor",
    to_dumpable_context=json.dumps,
    from_dumpable_context=load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
