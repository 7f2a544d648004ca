"""What torch's ops do with a `QuantizedWeight`.

A product by the matrix or its transpose runs on the kernels, and a view stays quantized. Any other
op is given the decoded values, and what it writes to them is quantized again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tightbit._core.rows import select_rows
from tightbit._native.formats import FLOAT_DTYPES
from tightbit.nn._requantize import assign, write
from tightbit.nn._weight import QuantizedWeight, wrap

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.mv.default)
_SHAPE_ONLY = {
    getattr(aten, name).default
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"{kind}_like", f"new_{kind}")
}


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (special := _SPECIAL_OPS.get(func)) is not None:
        result = special(func, *args, **kwargs)
        if result is not NotImplemented:
            return result
    # Inference mode leaves these whole.
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return func.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], QuantizedWeight):
        raise ValueError(f"tightbit: layer.weight is quantized, and cannot take {func}")
    if func.is_view and isinstance(args[0], QuantizedWeight):
        return _view(func, *args, **kwargs)
    return _on_values(func, args, kwargs)


def _view(func: Any, w: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
    """An empty twin shows what the op does to sizes and strides."""

    def wrapped(twin: Tensor) -> Tensor:
        geometry = (twin.shape, twin.stride(), int(twin.storage_offset()))
        return wrap(w._storage, w._stored_dtype, geometry, twin.dtype)

    matrix = torch.empty(w._storage.weight.shape, dtype=w._stored_dtype, device="meta")
    twins = func(w._within(matrix), *args, **kwargs)
    with torch.inference_mode(w.is_inference()):
        return pytree.tree_map_only(Tensor, wrapped, twins)


def _alias(func: Any, w: QuantizedWeight) -> Tensor:
    with torch.inference_mode(w.is_inference()):
        return w.data


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op on decoded matrices, and stores those that it writes to."""
    # torch.distributed does not declare what its collectives write to.
    is_collective = func.namespace == "c10d"
    written = [
        leaf
        for index, formal in enumerate(func._schema.arguments)
        if is_collective or (formal.alias_info is not None and formal.alias_info.is_write)
        for leaf in pytree.tree_leaves(
            args[index] if index < len(args) else kwargs.get(formal.name)
        )
        if isinstance(leaf, QuantizedWeight)
    ]
    matrices = {w._storage: w._storage.values(w._stored_dtype) for w in written}
    originals: dict[int, Tensor] = {}

    def decode(w: QuantizedWeight) -> Tensor:
        if not any(w is each for each in written):
            return w._dense()
        dense = w._within(matrices[w._storage])
        originals[id(dense)] = w
        return dense

    args, kwargs = pytree.tree_map_only(QuantizedWeight, decode, (args, kwargs))
    result = func(*args, **kwargs)
    for work in pytree.tree_leaves(result) if is_collective else ():
        if isinstance(work, torch.ScriptObject):
            work.wait()  # type: ignore[attr-defined]
    for storage, values in matrices.items():
        assign(storage, values, values.dtype)
    return pytree.tree_map_only(Tensor, lambda t: originals.get(id(t), t), result)


def _copy(func: Any, to: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Between weights of one kind, the codes are copied."""
    if not all(isinstance(w, QuantizedWeight) and w._is_whole for w in (to, source)):
        return NotImplemented
    assert isinstance(to, QuantizedWeight) and isinstance(source, QuantizedWeight)
    weight = source._storage.standard()
    if (to.shape, to.format, to.block) != (source.shape, source.format, source.block) or (
        to._storage.standard()._tensors().keys() != weight._tensors().keys()
    ):
        return NotImplemented
    write(to._storage, weight)
    return to


def _to_copy(func: Any, w: QuantizedWeight, **options: Any) -> Any:
    """A move keeps it quantized. Any other copy is of plain floats, which are free to change."""
    device = options.get("device") or w.device
    if device == w.device or (options.get("dtype") or w.dtype) != w.dtype or not w._is_whole:
        return NotImplemented
    device = torch.empty(0, device=device).device
    return wrap(w._storage.to(device), w.dtype)


def _product(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`x @ w.T` and `w @ x`, as torch's `linear`, `matmul` and `einsum` spell them."""
    *addend, left, right = args
    if isinstance(left, QuantizedWeight) == isinstance(right, QuantizedWeight) or kwargs:
        return NotImplemented
    is_right = isinstance(right, QuantizedWeight)
    w, x = (right, left) if is_right else (left, right)
    axes = 3 if func is aten.bmm.default else 2
    if not w._is_matrix(is_right, axes) or x.dtype not in FLOAT_DTYPES:
        return NotImplemented
    with torch.no_grad():
        if not is_right and x.dim() > 1:
            out = w._storage.multiply(x.mT, None).mT.contiguous()
        elif addend and addend[0].shape == w.shape[-1:] and addend[0].dtype in FLOAT_DTYPES:
            return w._storage.multiply(x, addend[0].clone())
        else:
            out = w._storage.multiply(x, None)
        return out + addend[0] if addend else out


def _lookup(func: Any, w: Tensor, index: Tensor, *options: Any, **named: Any) -> Any:
    if not (isinstance(w, QuantizedWeight) and w._is_matrix() and w.dtype in FLOAT_DTYPES):
        return NotImplemented
    return select_rows(w._storage.standard(), index).dequantize(w.dtype)


def _like(func: Any, w: QuantizedWeight, *args: Any, **kwargs: Any) -> Tensor:
    stand_in = torch.empty((), dtype=w.dtype, device=w.device).expand(w.shape)
    result: Tensor = func(stand_in, *args, **kwargs)
    return result


def _pin(func: Any, w: QuantizedWeight, *args: Any, **kwargs: Any) -> Tensor:
    return wrap(w._storage.map(Tensor.pin_memory), w._stored_dtype, w._geometry(), w.dtype)


def _is_pinned(func: Any, w: QuantizedWeight, *args: Any, **kwargs: Any) -> bool:
    return all(tensor.is_pinned() for tensor in w._storage.tensors())


def _record_stream(func: Any, w: QuantizedWeight, stream: Any) -> None:
    for tensor in w._storage.tensors():
        func(tensor, stream)


_SPECIAL_OPS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(_SHAPE_ONLY, _like),
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.detach_.default: lambda func, w: w,
    aten.copy_.default: _copy,
    aten._to_copy.default: _to_copy,
    aten.embedding.default: _lookup,
    aten._pin_memory.default: _pin,
    aten.is_pinned.default: _is_pinned,
    aten.record_stream.default: _record_stream,
}
