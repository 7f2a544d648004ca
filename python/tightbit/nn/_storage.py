"""The bytes behind a layer's weight. All views of the weight share them."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tightbit._core.packed import PackedWeight, Weight, pack
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.auto import AUTO, resolve_auto
from tightbit._functional.explain import plan
from tightbit._functional.linear import linear
from tightbit._functional.operands import describe_linear, op_arguments, takes_any_x
from tightbit._native.formats import FLOAT_DTYPES, Block


class Request(NamedTuple):
    """The activations that a linear layer was asked for, which each device resolves anew."""

    activations: str | None = AUTO
    block: Block | None = None


class Storage:
    """A weight, and all else that moves between devices with it.

    Attributes:
        weight: Packed for a linear layer. A table, and any weight on the meta device, has the
            standard layout.
        request: None for a table.
        scale: The static scale of the activations.
        activations, block: The outcome of the request.
        calls: By `round_weights`, what `op_arguments` gives beside `x` and the bias: the buffer,
            the descriptor and the scale. It is empty if that depends on `x`.
    """

    __slots__ = ("activations", "block", "calls", "request", "scale", "weight")

    def __init__(
        self,
        weight: Weight,
        request: Request | None,
        scale: Tensor | None,
        activations: str | None,
        block: Block | None,
    ) -> None:
        self.request, self.scale = request, scale
        self.activations, self.block = activations, block
        self._hold(weight)

    @staticmethod
    def of(
        weight: QuantizedTensor, request: Request | None, scale: Tensor | None, packs: bool = True
    ) -> Storage:
        """Resolves the request for the weight's device. It may keep the given tensors."""
        check_device(weight.device)
        if request is None:
            return Storage(pytree.tree_map(Tensor.detach, weight), None, None, None, None)
        activations, block = request
        if activations == AUTO:
            activations, block = resolve_auto(weight, block, scale is not None)
        is_packed = packs and not weight.data.is_meta
        meets = None if activations == AUTO else activations
        held = pack(weight, activations=meets) if is_packed else weight
        return Storage(held, request, scale, activations, None if activations is None else block)

    def standard(self) -> QuantizedTensor:
        """In the standard layout. A table's tensors are not copied."""
        weight = self.weight
        if isinstance(weight, QuantizedTensor):
            return weight
        return weight.unpack()

    def values(self, dtype: torch.dtype) -> Tensor:
        weight = self.standard()
        return weight.dequantize(dtype) if dtype in FLOAT_DTYPES else weight.dequantize().to(dtype)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(
            x,
            self.weight,
            bias,
            activations=self.activations,
            activation_block=self.block,
            activation_scale=None if self.activations is None else self.scale,
        )

    def to(self, device: torch.device) -> Storage:
        check_device(device)
        weight = self.weight
        if device.type == "meta" and isinstance(weight, PackedWeight):
            weight = weight._on_meta()
        else:
            weight = self.standard().to(device)
        return Storage.of(weight, self.request, _each(self.scale, lambda t: t.to(device)))

    def zeros(self, device: torch.device) -> Storage:
        """A weight of this kind on that device, whose values are all zero."""

        def filled(name: str, tensor: Tensor) -> Tensor:
            if name == "column_order":
                order = torch.arange(tensor.shape[-1], dtype=tensor.dtype, device=device)
                return order.expand_as(tensor)
            return torch.zeros_like(tensor, device=device)

        weight = self.standard()
        zeros = weight._with({name: filled(name, t) for name, t in weight._tensors().items()})
        scale = _each(self.scale, lambda t: torch.ones_like(t, device=device))
        return Storage.of(zeros, self.request, scale)

    def map(self, function: Callable[[Tensor], Tensor]) -> Storage:
        """For a function that keeps each tensor's bytes and device."""
        weight = pytree.tree_map(function, self.weight)
        scale = _each(self.scale, function)
        return Storage(weight, self.request, scale, self.activations, self.block)

    def tensors(self) -> list[Tensor]:
        return [*pytree.tree_leaves(self.weight), *([] if self.scale is None else [self.scale])]

    def write(self, weight: QuantizedTensor, scale: Tensor | None = None) -> None:
        """Copies into the present tensors, so that a CUDA graph replays with the new values."""
        device = self.weight.device
        scale = self.scale if scale is None else scale.to(device)
        new = Storage.of(weight.to(device), self.request, scale)
        olds, news = self.tensors(), new.tensors()
        fits = [(t.dtype, t.numel()) for t in olds] == [(t.dtype, t.numel()) for t in news]
        fits = fits and not any(t.numel() > 1 and 0 in t.stride() for t in olds)
        if device.type == "cuda" and not (fits and self._has_kernels_of(new)) and _graphs_exist():
            raise ValueError(
                "the new values need another kernel than a CUDA graph may have captured: delete "
                "the graphs first, and capture them again afterwards"
            )
        if not fits:
            new = new.map(Tensor.clone)
            self.scale = new.scale
            self._hold(new.weight)
            return
        for old, values in zip(olds, news, strict=True):
            # The tensors may have been made in inference mode.
            with torch.inference_mode(old.is_inference()), torch.no_grad():
                old.copy_(values.reshape(old.shape))
            # Below an op's dispatch, `copy_` leaves it as it is.
            torch.autograd.graph.increment_version(old)
        if isinstance(new.weight, PackedWeight):
            self._hold(PackedWeight(olds[0], new.weight._layout))

    def _hold(self, weight: Weight) -> None:
        self.weight = weight
        self.calls: dict[bool, tuple[Tensor, str, Tensor | None]] = {}
        if isinstance(weight, PackedWeight) and takes_any_x(weight, self.block):
            scale = None if self.activations is None else self.scale
            options = (weight._layout.descriptor, None, self.activations, self.block, None)
            for flag in (False, True):
                self.calls[flag] = (weight._buffer, describe_linear(*options, flag), scale)

    def _has_kernels_of(self, other: Storage) -> bool:
        """`pack` finds the range of a weight's scales, on which the choice of kernel depends."""
        ours, theirs = self.weight, other.weight
        if not (isinstance(ours, PackedWeight) and isinstance(theirs, PackedWeight)):
            return True
        if ours._layout == theirs._layout:
            return True
        if len(ours.shape) != 2 or ours.unpack()._signature() != theirs.unpack()._signature():
            return False
        for dtype in FLOAT_DTYPES:
            x = torch.empty(1, ours.shape[1], dtype=dtype, device=ours.device)
            calls = (
                op_arguments(x, w, None, self.activations, round_weights=True)
                for w in (ours, theirs)
            )
            if len({plan(call).explanation().kernel for call in calls}) > 1:
                return False
        return True


def check_device(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"tightbit.nn: a weight must be on the CPU or CUDA, got {device}")


def _each(tensor: Tensor | None, function: Callable[[Tensor], Tensor]) -> Tensor | None:
    return None if tensor is None else function(tensor)


def _graphs_exist() -> bool:
    return any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())
