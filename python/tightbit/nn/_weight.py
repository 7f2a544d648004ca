"""`layer.weight`: a tensor whose values are those of a quantized matrix.

It is a wrapper subclass over a `Storage`, with the sizes and strides that a dense matrix would
have. A view has other strides over the same storage. `_dispatch` has what torch's ops do with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.utils import _pytree as pytree

from tightbit._core.packed import Layout, PackedWeight, Weight, quantized_of
from tightbit._core.tensor import QuantizedTensor, assemble
from tightbit._native.formats import Block
from tightbit.nn._requantize import assign
from tightbit.nn._storage import Request, Storage

Geometry = tuple[Sequence[int], Sequence[int], int]
"""Sizes, strides and offset."""

_OP = "layer.weight"


def _part(name: str) -> property:
    """Compilers ask for each inner tensor by an attribute. Dynamo would compile a Python getter."""
    return property(attrgetter(f"_storage.weight.{name}"))


class QuantizedWeight(Tensor):
    """A frozen `[N, K]` or `[E, N, K]` tensor of floats, which holds codes and scales."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _storage: Storage
    _stored_dtype: torch.dtype
    """That of the matrix, which a view may reinterpret."""

    _inner_buffer = _part("_buffer")
    _inner_data = _part("data")
    _inner_scale = _part("scale")
    _inner_zero_point = _part("zero_point")
    _inner_global_scale = _part("global_scale")
    _inner_column_order = _part("column_order")
    _activation_scale = property(attrgetter("_storage.scale"))

    @staticmethod
    def __new__(cls: type[QuantizedWeight], data: Tensor, requires_grad: bool = False) -> Any:
        """As `torch.nn.Parameter`, which is how accelerate calls it."""
        if not isinstance(data, QuantizedWeight):
            raise TypeError(
                f"tightbit: a quantized {_OP} cannot be set from one {type(data).__name__}. Use "
                "load_state_dict, and offload each layer by a hook of its own"
            )
        return parameter_of(data._storage, data.dtype)

    @property
    def format(self) -> str:
        return self._storage.weight.format

    @property
    def block(self) -> Block:
        return self._storage.weight.block

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the codes and scales."""
        return self._storage.weight.nbytes

    def element_size(self) -> float:  # type: ignore[override]
        """The mean, so that the usual sums over a model's parameters give its true size."""
        return self.nbytes / max(self._storage.weight.shape.numel(), 1)

    def unpack(self) -> QuantizedTensor:
        """A copy of the codes and scales, in the standard layout."""
        weight = quantized_of(self)
        if isinstance(weight, PackedWeight):
            return weight.unpack()
        copy: QuantizedTensor = pytree.tree_map(Tensor.clone, weight)
        return copy

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, decoded straight to `dtype`."""
        return self._storage.values(dtype).as_strided(*self._geometry())

    @property
    def requires_grad(self) -> bool:
        """Always False. Asking a whole model for gradients leaves its quantized weights frozen."""
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        pass

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeight:
        return self

    @property
    def data(self) -> Tensor:
        return wrap(self._storage, self._stored_dtype, self._geometry(), self.dtype)

    @data.setter
    def data(self, value: Tensor) -> None:
        """Takes another quantized weight's bytes, or quantizes floats. Either may move it."""
        if not self._is_whole:
            raise ValueError(
                f"tightbit: a view of a quantized {_OP} cannot take new data: clone it"
            )
        check_new_values(self, value)
        storage = self._storage
        if isinstance(value, QuantizedWeight) and value._is_whole:
            storage = value._storage
            if storage.request != self._storage.request:
                scale = self._storage.scale
                scale = None if scale is None else scale.to(value.device)
                storage = Storage.of(value.unpack(), self._storage.request, scale)
        else:
            if value.device != self.device:
                storage = storage.zeros(value.device) if self.is_meta else storage.to(value.device)
            else:
                # As in torch, views of the old data keep it.
                storage = storage.map(Tensor.clone)
            assign(storage, value.detach().clone(), self.dtype)
        self._become(storage, value.dtype)

    def data_ptr(self) -> int:
        """Negative, as there are no floats to point to. Libraries find ties by equal addresses."""
        return -self._storage.tensors()[0].data_ptr()

    def tolist(self) -> Any:
        return self._dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, as a write could not reach the codes."""
        array = self._dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)

    def share_memory_(self) -> QuantizedWeight:
        for tensor in self._storage.tensors():
            tensor.share_memory_()
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.format!r}, shape={list(self.shape)}, block={self.block!r}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickles hold the standard layout, and a view's values."""
        if not self._is_whole:
            return self._dense().__reduce_ex__(protocol)
        storage = self._storage
        request = None if storage.request is None else tuple(storage.request)
        standard = storage.standard()
        if (starting := get_spawning_popen()) is not None:
            # A new process takes over their shared memory only after all has been pickled.
            vars(starting).setdefault("_tightbit_tensors", []).append(standard)
        return restore_weight, (standard, self.dtype, request, storage.scale)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self._is_whole:
            return self._dense().clone()
        return parameter_of(self._storage.map(Tensor.clone), self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        storage, weight = self._storage, self._storage.weight
        is_packed = isinstance(weight, PackedWeight)
        fields = ["buffer"] if isinstance(weight, PackedWeight) else list(weight._tensors())
        names = [f"_inner_{field}" for field in fields]
        if storage.scale is not None:
            names.append("_activation_scale")
        kind = self._packed_layout if is_packed else (self.format, self.block)
        request = None if storage.request is None else tuple(storage.request)
        dtypes = (self._stored_dtype, self.dtype)
        place = (self.storage_offset(), str(self.device))
        return names, (kind, request, *self._activations, *dtypes, *place)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: Any, sizes: Sequence[int], strides: Sequence[int]
    ) -> QuantizedWeight:
        kind, request, activations, block, stored_dtype, dtype, offset, device = context
        parts = {name.removeprefix("_inner_"): tensor for name, tensor in tensors.items()}
        weight: Weight
        if "buffer" in parts:
            weight = PackedWeight(parts["buffer"], Layout(*kind))
        else:
            weight = assemble(kind[0], kind[1], parts)
        request = None if request is None else Request(*request)
        storage = Storage(weight, request, parts.get("_activation_scale"), activations, block)
        if type(buffer := parts.get("buffer")) is Tensor:
            home = torch.device(device)
            if {home.type, buffer.device.type} == {"cpu", "cuda"}:
                # diffusers moves the inner tensors, but only their own device reads packed bytes.
                storage = storage.map(lambda tensor: tensor.to(home)).to(buffer.device)
        return wrap(storage, stored_dtype, (sizes, strides, offset), dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from tightbit.nn._dispatch import dispatch

        return dispatch(func, args, kwargs or {})

    # Dynamo can read only inner tensors and plain values from a subclass.
    @property
    def _activations(self) -> tuple[str | None, Block | None]:
        return self._storage.activations, self._storage.block

    @property
    def _packed_layout(self) -> tuple[Any, ...] | None:
        weight = self._storage.weight
        return tuple(weight._layout) if isinstance(weight, PackedWeight) else None

    @property
    def _fields(self) -> tuple[str, ...]:
        weight = self._storage.weight
        return () if isinstance(weight, PackedWeight) else tuple(weight._tensors())

    @property
    def _is_whole(self) -> bool:
        """Whether it is no view of a part, or in another order."""
        shape = self._storage.weight.shape
        is_same = self.shape == shape and self.dtype == self._stored_dtype
        return bool(is_same and self.storage_offset() == 0 and self.is_contiguous())

    def _geometry(self) -> Geometry:
        return self.shape, self.stride(), int(self.storage_offset())

    def _is_matrix(self, transposed: bool = False, axes: int = 2) -> bool:
        """Whether it is the whole matrix, or its transpose, repeated along any other axes."""
        if len(self._storage.weight.shape) != 2:
            return False
        n, k = self._storage.weight.shape
        if self.dim() != axes or self.storage_offset() != 0 or self.dtype != self._stored_dtype:
            return False
        wanted = [(k, 1), (n, k)] if transposed else [(n, k), (k, 1)]
        wanted = [*((size, 0) for size in self.shape[:-2]), *wanted]
        return all(
            size == wanted_size and (size <= 1 or stride == wanted_stride or n * k == 0)
            for size, stride, (wanted_size, wanted_stride) in zip(
                self.shape, self.stride(), wanted, strict=True
            )
        )

    def _within(self, matrix: Tensor) -> Tensor:
        """The same view of a dense matrix."""
        if self.dtype != self._stored_dtype:
            matrix = matrix.view(self.dtype)
        return matrix.as_strided(*self._geometry())

    def _dense(self) -> Tensor:
        return self._within(self._storage.values(self._stored_dtype))

    def _become(self, storage: Storage, dtype: torch.dtype) -> None:
        """In place, so that ties and optimizers keep it. Not to or from the meta device."""
        if (storage.weight.device, dtype) != (self.device, self.dtype):
            with torch.inference_mode(self.is_inference()):
                Tensor.data.__set__(self, wrap(storage, dtype))  # type: ignore[attr-defined]
        self._storage, self._stored_dtype = storage, dtype


def check_new_values(w: QuantizedWeight, values: object) -> None:
    if hasattr(values, "placements"):
        raise ValueError(
            f"tightbit: {_OP} is quantized, and cannot become a DTensor. Under fully_shard, give "
            "the quantized weights as ignored_params"
        )
    if not isinstance(values, Tensor) or values.shape != w.shape:
        got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"tightbit: {_OP} is quantized, and must keep its shape {list(w.shape)}, got {got}"
        )


def has_quantized_weights(model: torch.nn.Module) -> bool:
    return any(isinstance(parameter, QuantizedWeight) for parameter in model.parameters())


def parameter_of(storage: Storage, dtype: torch.dtype) -> QuantizedWeight:
    with torch.inference_mode(False):
        weight = wrap(storage, dtype)
    weight._is_param = True
    return weight


def restore_weight(
    weight: QuantizedTensor, dtype: torch.dtype, request: Any, scale: Tensor | None
) -> QuantizedWeight:
    """Pickles name this function, so it keeps its name, module and arguments."""
    request = None if request is None else Request(*request)
    return parameter_of(Storage.of(weight, request, scale), dtype)


def wrap(
    storage: Storage,
    stored_dtype: torch.dtype,
    geometry: Geometry | None = None,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    shape = tuple(storage.weight.shape)
    sizes, strides, offset = geometry or (shape, make_contiguous_strides_for(shape), 0)
    weight: QuantizedWeight = Tensor._make_wrapper_subclass(
        QuantizedWeight,
        sizes,
        strides,
        offset,
        dtype=dtype or stored_dtype,
        device=storage.weight.device,
    )
    weight._storage, weight._stored_dtype = storage, stored_dtype
    return weight


torch.serialization.add_safe_globals([restore_weight])
