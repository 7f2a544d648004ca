"""The tensors of one quantized layer. Each is checked as it is taken, and all must be taken."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_FP8_DTYPE, Block, extents_of, scale_shape
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints._scales import E4M3_NAN, E8M0_NAN
from tightbit.checkpoints._shards import Stored

SKIP_LISTS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
"""Harmless settings in any convention, since a layer's tensors show whether it is quantized."""


class Parts:
    def __init__(
        self,
        module: str,
        tensors: dict[str, Stored],
        *,
        aliases: Sequence[str] = (),
        classes: Sequence[str] = (),
        is_expert: bool = False,
    ) -> None:
        self.module = module
        self.names = (module, *aliases)
        """Settings may spell the module's name as the file does, or as the model does."""
        self.classes = tuple(classes)
        """The names of the module's class and of its bases. Empty if they are not known."""
        self.is_expert = is_expert
        self._left = dict(tensors)
        self._stored_names = {p: t.name for p, t in tensors.items() if t.name.startswith(module)}
        """Those of a stack do not end in a dot and their part."""

    def __contains__(self, part: str) -> bool:
        return part in self._left

    def name(self, part: str) -> str:
        return quote(self._stored_names.get(part, f"{self.module}.{part}"))

    def header(self, part: str) -> Stored:
        if part not in self._left:
            raise FileError(f"{self.name(part)} is missing")
        return self._left[part]

    def matrix(self, part: str, dtypes: Collection[torch.dtype]) -> Tensor:
        """The codes, whose shape gives all the others."""
        shape = self.header(part).shape
        if len(shape) != 2 or 0 in shape:
            raise FileError(f"{self.name(part)} must be a matrix, got shape {list(shape)}")
        return self.take(part, shape, dtypes)

    def take(
        self, part: str, shape: Sequence[int], dtypes: Collection[torch.dtype] | None = None
    ) -> Tensor:
        """Of any float dtype by default. Writers differ in which axes of length one they keep."""
        stored = self.header(part)
        if not (stored.dtype.is_floating_point if dtypes is None else stored.dtype in dtypes):
            wanted = "floats" if dtypes is None else " or ".join(map(short, dtypes))
            raise FileError(f"{self.name(part)} must be {wanted}, got {short(stored.dtype)}")
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise FileError(
                f"{self.name(part)} must have shape {list(shape)}, got {list(stored.shape)}"
            )
        return self._left.pop(part).read().reshape(*shape)

    def scales(self, part: str, shape: Sequence[int], block: Block) -> Tensor:
        """Finite floats, one for each block of a weight of this shape."""
        table = self.take(part, scale_shape(shape, extents_of(block)))
        if table.dtype not in (torch.float16, torch.bfloat16):
            table = table.float()
        self.require(part, table.isfinite(), table, "finite")
        return table

    def number(self, part: str, *, divides: bool = False) -> Tensor:
        """A lone scale, as a float32 that multiplies."""
        stored = self.take(part, (1, 1)).float()
        factor = 1 / stored if divides else stored
        self.require(part, factor.isfinite() & (factor > 0), stored, "finite and positive")
        return factor

    def input_scale(self, part: str, *, divides: bool = False) -> float | None:
        """None for an expert, whose inputs get dynamic scales. One that no token chose has none."""
        if not self.is_expert:
            return self.number(part, divides=divides).item()
        self._left.pop(part, None)
        return None

    def divisors(self, part: str, shape: Sequence[int], block: Block) -> Tensor:
        """Scales that divide, as float32 that multiplies."""
        stored = self.scales(part, shape, block)
        factors = 1 / stored.float()
        self.require(part, factors.isfinite(), stored, "finite when inverted")
        return factors

    def exponents(self, part: str, shape: Sequence[int], block: Block) -> Tensor:
        """Scales that are powers of two, which may be stored as the bytes of E8M0."""
        if self.header(part).dtype != torch.uint8:
            return self.scales(part, shape, block)
        table = self.take(part, scale_shape(shape, extents_of(block)), [torch.uint8])
        self.require(part, table != E8M0_NAN, table, "finite, so a byte below 255")
        return table.view(torch.float8_e8m0fnu).float()

    def require(self, part: str, holds: Tensor, values: Tensor, rule: str) -> None:
        if not holds.all():
            at = (~holds).nonzero()[0].tolist()
            place = f" at {at}" if holds.numel() > 1 else ""
            got = values[tuple(at)].float().item()
            raise FileError(f"{self.name(part)} must be {rule}, got {got:g}{place}")

    def finish(self) -> None:
        for part in self._left:
            raise FileError(f"{self.name(part)} is unused: this layer's scheme has no such tensor")


Reader = Callable[[Parts], Layer]


def unlisted(parts: Parts, file: str) -> FileError:
    return FileError(f"{quote(parts.module)} is quantized, but {quote(file)} does not say how")


def fp8_weight(
    parts: Parts,
    scale: str,
    block: Block,
    take: Callable[[Parts, str, Sequence[int], Block], Tensor] = Parts.scales,
) -> QuantizedTensor:
    codes = parts.matrix("weight", BY_FP8_DTYPE)
    scales = take(parts, scale, codes.shape, block).float()
    return QuantizedTensor(BY_FP8_DTYPE[codes.dtype].name, codes.shape, codes, scales, block=block)


def nvfp4_weight(parts: Parts, codes: str, global_scale: Tensor) -> QuantizedTensor:
    data = parts.matrix(codes, [torch.uint8])
    shape = _whole_groups(parts, codes, data.shape[0], 2 * data.shape[1], 16)
    table = parts.take("weight_scale", (shape[0], shape[1] // 16))
    scales = table.to(torch.float8_e4m3fn).view(torch.uint8)
    if table.dtype != torch.float8_e4m3fn:
        exact = scales.view(torch.float8_e4m3fn).to(table.dtype) == table
        parts.require("weight_scale", exact, table, "an E4M3 value")
    parts.require("weight_scale", scales < E4M3_NAN, table, "finite and not negative")
    return QuantizedTensor("nvfp4", shape, data, scales, global_scale=global_scale)


def mx_weight(parts: Parts, format: str, codes: str) -> QuantizedTensor:
    is_packed = format == "mxfp4"
    data = parts.matrix(codes, [torch.uint8 if is_packed else torch.float8_e4m3fn])
    shape = _whole_groups(parts, codes, data.shape[0], data.shape[1] * (1 + is_packed), 32)
    dtypes = (torch.uint8, torch.float8_e8m0fnu)
    scales = parts.take("weight_scale", (shape[0], shape[1] // 32), dtypes).view(torch.uint8)
    parts.require("weight_scale", scales != E8M0_NAN, scales, "finite, so a byte below 255")
    return QuantizedTensor(format, shape, data, scales)


def _whole_groups(parts: Parts, codes: str, rows: int, columns: int, group: int) -> tuple[int, int]:
    if columns % group != 0:
        raise FileError(
            f"{parts.name(codes)} must have rows of a multiple of {group} values, got {columns}"
        )
    return rows, columns


def nibbles(words: Tensor) -> Tensor:
    """The eight 4-bit fields of each int32, lowest first, as uint8 along the last axis."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    """4-bit codes, two to a byte, the even one low."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def int4_weight(
    parts: Parts,
    data: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    block: Block,
    groups: str | None = None,
) -> QuantizedTensor:
    """`groups` names the tensor that gives each column's group, if there is one."""
    shape = (data.shape[0], 2 * data.shape[1])
    order = None if groups is None else _column_order(parts, groups, shape[1], block)
    if order is not None:
        data = paired(nibbles(data).index_select(1, order))
    return QuantizedTensor(
        "int4",
        shape,
        data,
        _narrowed(scales.contiguous()),
        zero_point=None if zero_points is None else zero_points.contiguous(),
        block=block,
        column_order=order,
    )


def int8_weight(
    parts: Parts,
    data: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    block: Block,
    groups: str | None = None,
) -> QuantizedTensor:
    """As `int4_weight`, from unsigned codes and zero points."""
    order = None if groups is None else _column_order(parts, groups, data.shape[1], block)
    return QuantizedTensor(
        "int8",
        data.shape,
        (data if order is None else data.index_select(1, order)) ^ 0x80,
        scales.contiguous().float(),
        zero_point=None if zero_points is None else zero_points.contiguous().int() - 128,
        block=block,
        column_order=order,
    )


def _column_order(parts: Parts, part: str, columns: int, block: Block) -> Tensor | None:
    """The order that brings each group's columns together, or None if they are already."""
    groups = parts.take(part, (columns,), (torch.int32, torch.int64)).long()
    size = extents_of(block)[1] or columns
    plain = torch.arange(columns, device=groups.device) // size
    if torch.equal(groups, plain):
        return None
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, plain):
        raise FileError(f"{parts.name(part)} must put {size} columns in each group")
    return order.int()


def _narrowed(scales: Tensor) -> Tensor:
    """In 16 bits if that loses nothing, since a GPU has a faster kernel for those."""
    for dtype in (scales.dtype, torch.bfloat16, torch.float16):
        if dtype.itemsize == 2 and torch.equal(scales.to(dtype).to(scales.dtype), scales):
            return scales.to(dtype)
    return scales
