"""Recognises the float layers that those of `tightbit.nn` can stand in for."""

import inspect
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from tightbit._native.formats import FLOAT_DTYPES

BOUND_ATTRIBUTES = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")
"""Copied to another module, these would go on calling the first."""

_SYNONYMS = {"__matmul__": "matmul", "t": "T", "mT": "T", "__add__": "add", "add_": "add"}
_REPLACEABLE = ("forward", "extra_repr", "reset_parameters", "_init_weight")
_PRODUCTS = (("linear", "x", "weight"), ("matmul", "x", ("T", "weight")))

TABLE_SCALE, TABLE_SCALE_VALUE = "embed_scale", "scalar_embed_scale"
"""The buffer by which a table of transformers, such as Gemma's, multiplies, and its number."""


def float_weight(module: object) -> Tensor | None:
    """The `[out_features, in_features]` weight of a torch Linear or a transformers Conv1D."""
    if isinstance(module, torch.nn.Linear):
        return module.weight.detach()
    weight = getattr(module, "weight", None)
    if is_conv1d(module) and isinstance(weight, Tensor) and weight.dim() == 2:
        return weight.detach().T
    return None


def is_layer(module: Module) -> bool:
    """Of a class that may be plain."""
    return isinstance(module, (torch.nn.Linear, torch.nn.Embedding)) or is_conv1d(module)


def is_plain_layer(module: Module) -> bool:
    """Whether the module computes `x @ weight.T + bias` from a stored weight, and nothing else."""
    return (
        _has_plain_weight(module)
        and float_weight(module) is not None
        and (is_conv1d(module) or (_adds_nothing(module) and _only_multiplies(module)))
    )


def is_plain_embedding(module: Module) -> bool:
    """Whether the module only looks up rows of a stored table, and applies any `TABLE_SCALE`."""
    return (
        isinstance(module, torch.nn.Embedding)
        and _has_plain_weight(module)
        and _adds_nothing(module)
        and module.max_norm is None
        and (
            _only_scales(module)
            if TABLE_SCALE in module._buffers
            else type(module).forward is torch.nn.Embedding.forward
        )
    )


def shape_of(module: Module) -> tuple[int, int]:
    """The N and K of a plain layer, or the rows and the width of an embedding."""
    rows, columns = module.get_parameter("weight").shape
    return (columns, rows) if is_conv1d(module) else (rows, columns)


def is_conv1d(module: object) -> bool:
    """By name, so that transformers need not be imported."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def has_own_forward(module: Module) -> bool:
    """Other than its class's. accelerate wraps `forward`, but only to move tensors."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    is_replaced = forward and getattr(forward, "__func__", None) is not type(module).forward
    return bool(is_replaced or getattr(own.get("_diffusers_hook"), "hooks", None))


def _has_plain_weight(module: Module) -> bool:
    is_stored = type(module._parameters.get("weight")) is torch.nn.Parameter
    return is_stored and not has_own_forward(module)


def _adds_nothing(module: Module) -> bool:
    """A parent could use whatever else a subclass defines."""
    own = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))
    return all(
        name in _REPLACEABLE or (name.startswith("__") and name not in ("__call__", "__getattr__"))
        for kind in own
        for name in vars(kind)
    )


class _Trace(TorchFunctionMode):
    """Keeps the expression that gave each tensor."""

    def __init__(self, **inputs: Tensor | None) -> None:
        self._known: list[tuple[Tensor, object]] = [
            (tensor, name) for name, tensor in inputs.items() if tensor is not None
        ]

    def term(self, value: object) -> object:
        return next((term for tensor, term in reversed(self._known) if tensor is value), "other")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        is_unchanged = any(result is each for each in args) and not name.endswith("_")
        if isinstance(result, Tensor) and not is_unchanged:
            given = (each for each in (*args, *(kwargs or {}).values()) if each is not None)
            self._known.append((result, (_SYNONYMS.get(name, name), *map(self.term, given))))
        return result


def _only_multiplies(module: Any) -> bool:
    """Runs a subclass's own `forward` on empty tensors, and reads what it did."""
    forward = type(module).forward
    return forward is torch.nn.Linear.forward or (
        len(inspect.signature(forward).parameters) == 2
        and all(_is_product(module, *each) for each in product(FLOAT_DTYPES, (False, True)))
    )


def _only_scales(module: Any) -> bool:
    """Likewise, for a table."""
    weight, scale = (torch.empty(shape, device="meta") for shape in (module.weight.shape, ()))
    ids, twin = weight.new_empty(2, 3, dtype=torch.int64), object.__new__(type(module))
    vars(twin).update(vars(module), _parameters={"weight": weight}, _buffers={TABLE_SCALE: scale})
    try:
        with _Trace(ids=ids, weight=weight, scale=scale) as trace:
            term = trace.term(type(module).forward(twin, ids))
    except Exception:  # It needs more than these.
        return False
    match term:
        case ("mul" | "__mul__", ("embedding", "ids", "weight", *_), "scale"):
            return TABLE_SCALE_VALUE in vars(module)
    return False


def _is_product(module: Any, dtype: torch.dtype, training: bool) -> bool:
    tensors = {n: p.detach().to("meta", dtype) for n, p in module.named_parameters(recurse=False)}
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=module._parameters | tensors, training=training)
    weight, bias = tensors["weight"], tensors.get("bias")
    x = weight.new_empty(2, 3, weight.shape[1])
    try:
        with _Trace(x=x, weight=weight, bias=bias) as trace:
            term = trace.term(type(module).forward(twin, x))
    except Exception:  # Such as a branch on the values, which is more than a product.
        return False
    if bias is None:
        return term in _PRODUCTS
    return term in ((*_PRODUCTS[0], "bias"), *(("add", each, "bias") for each in _PRODUCTS))
