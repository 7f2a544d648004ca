"""Gives a model's blocks a `forward` that runs fused ops wherever it has proved them equal."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from tightbit._core.checks import check_flags
from tightbit._models.blocks.decoder_layer import (
    HIDDEN_AXES,
    DecoderLayer,
    attention_layers,
    called_mlp,
    looks_like_decoder_layer,
)
from tightbit._models.blocks.mlp import Mlp, looks_like_mlp, mlp_layers
from tightbit._models.blocks.norm import Norm, looks_like_norm
from tightbit._models.blocks.probe import Refusal, require
from tightbit._models.blocks.snapshot import REDUCE, REPLICATE, Snapshot, has_own_forward
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.formats import FLOAT_DTYPES
from tightbit.nn._autocast import may_autocast

Model = TypeVar("Model", bound=Module)
Block = Callable[..., Tensor]
Proofs = tuple[Snapshot, str | None, dict[Any, Block | str]]
"""With the kind of block and, for each kind of input, its fused form or why it has none."""

DECODER_LAYER, MLP, NORM = "decoder layer", "MLP", "norm"
_KINDS = {DECODER_LAYER: looks_like_decoder_layer, MLP: looks_like_mlp, NORM: looks_like_norm}


def optimize(model: Model, enabled: bool = True) -> Model:
    """Run the model's decoder layers, gated MLPs and RMS norms on fused ops. It works in place.

    The modules, their names and their weights stay as they are. Each block is proved equal at its
    first call, and again once it has changed. It runs its own code wherever the result could
    differ: with gradients, hooks or adapters, for example. `explain(model)` says what is fused.

    Args:
        enabled: False undoes it.
    """
    if not isinstance(model, Module):
        raise TypeError(f"tightbit.optimize: model must be a module, got {type(model).__name__}")
    check_flags("optimize", enabled=enabled)
    for module in model.modules():
        _uninstall(module)
        if enabled and kind_of(module) is not None:
            _install(module)
    return model


def _slot(module: Module) -> str:
    """accelerate keeps the `forward` that it found under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _install(module: Module) -> None:
    state, slot = vars(module), _slot(module)
    if has_own_forward(module, state.get(slot)):
        forward = FusedForward(module)
        state |= {slot: forward, REPLICATE: forward.replicate, REDUCE: forward.reduce}


def _uninstall(module: Module) -> None:
    state, slot = vars(module), _slot(module)
    if isinstance(state.get(slot), FusedForward):
        del state[slot]
        if slot != "forward":
            state[slot] = type(module).forward.__get__(module)
    for name in (REPLICATE, REDUCE):
        if isinstance(getattr(state.get(name), "__self__", None), FusedForward):
            del state[name]


def restore_block(kind: type[Module]) -> Module:
    """An optimized module that has no state yet. Pickles name this function."""
    module = kind.__new__(kind)
    _install(module)
    return module


def fused_forward_of(module: Module) -> "FusedForward":
    forward = vars(module).get(_slot(module))
    if not isinstance(forward, FusedForward):
        is_own = has_own_forward(module, forward)
        raise Refusal("optimize has not seen it" if is_own else "its forward is replaced")
    return forward


def kind_of(module: Module) -> str | None:
    return next((kind for kind, fits in _KINDS.items() if fits(module)), None)


class FusedForward:
    """It serves one module, so each way to copy that gives the copy another. Pickles name it."""

    # accelerate would copy a `__dict__` into its own wrapper.
    __slots__ = ("_proofs", "_reference")

    def __init__(self, module: Module) -> None:
        # A cycle would keep the weights in memory after the model is deleted.
        self._reference = weakref.ref(module)
        self._proofs: Proofs | None = None

    def _module(self) -> Any:
        if (module := self._reference()) is None:
            raise ReferenceError("tightbit.optimize: this forward's module has been deleted")
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._module(),)

    @property
    def __signature__(self) -> inspect.Signature:
        module = self._module()
        return inspect.signature(type(module).forward.__get__(module))

    @property
    def __func__(self) -> Any:
        return type(self._module()).forward

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, for `copy` and `pickle`."""
        module = self._module()
        kind: Any = type(module)
        if (
            kind.__reduce_ex__ is not object.__reduce_ex__
            or kind.__reduce__ is not object.__reduce__
        ):
            return tuple(kind.__reduce_ex__(module, protocol))
        state = module.__getstate__()
        ours = {REPLICATE, REDUCE} | ({"forward"} if state.get("forward") is self else set())
        return restore_block, (kind,), {k: v for k, v in state.items() if k not in ours}

    def replicate(self) -> Module:
        """The module's `_replicate_for_data_parallel`."""
        module = self._module()
        replica: Module = getattr(type(module), REPLICATE)(module)
        _uninstall(replica)
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if is_compiling():
            return type(module).forward(module, *args, **kwargs)
        if len(args) == 1 and _is_plain_inference(x := args[0]):
            try:
                if "position_embeddings" in kwargs:
                    tables = kwargs["position_embeddings"]
                    require(type(tables) is tuple and len(tables) == 2, "it has other tables")
                    block = self.block(x.dtype, x.dim(), tables[0].shape[-1])
                    return block(x, **kwargs)
                if not kwargs:
                    return self.block(x.dtype, x.dim(), None)(x)
            except Refusal:
                pass
        # A snapshot keeps a block's layers alive.
        if (proofs := self._proofs) is not None and not proofs[0].has_same_children():
            self._proofs = None
        return type(module).forward(module, *args, **kwargs)

    def block(self, dtype: torch.dtype, axes: int, table_width: int | None) -> Block:
        """The fused form for such inputs. Only a decoder layer is given rotary tables."""
        module, proofs = self._module(), self._proofs
        require(not module.training, "it is in training mode")
        if proofs is None or not proofs[0].holds(module):
            proofs = self._start_again(module)
        snapshot, kind, blocks = proofs
        require(not snapshot.is_recording(), "transformers is recording its outputs")
        key = (dtype, axes, table_width)
        if key not in blocks:
            try:
                blocks[key] = _prove(module, kind, *key)
            except Refusal as refusal:
                blocks[key] = str(refusal)
        block = blocks[key]
        if isinstance(block, str):
            raise Refusal(block)
        return block

    def _start_again(self, module: Module) -> Proofs:
        """No snapshot is taken of floats, which it would keep after they are quantized."""
        kind = kind_of(module)
        if kind == DECODER_LAYER:
            attention_layers(module)
        elif kind == MLP:
            mlp_layers(module)
        called = called_mlp(module) if kind == DECODER_LAYER else None
        proofs: Proofs = Snapshot(module, called, FusedForward), kind, {}
        for inner in module.modules():
            if isinstance(forward := vars(inner).get("forward"), FusedForward):
                forward._proofs = None
        self._proofs = proofs
        return proofs


def _is_plain_inference(x: Any) -> bool:
    return (
        type(x) is Tensor
        and not torch.is_grad_enabled()
        and x.dtype in FLOAT_DTYPES
        and (x.is_cpu or x.is_cuda)
        and not x.is_nested
        and not may_be_differentiated()
        and not (may_autocast() and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"))
    )


def _prove(
    module: Module, kind: str | None, dtype: torch.dtype, axes: int, table_width: int | None
) -> Block:
    if kind == DECODER_LAYER and table_width is not None and axes == HIDDEN_AXES:
        return DecoderLayer(module, dtype, table_width)
    require(kind in (MLP, NORM) and table_width is None and axes > 1, "it takes other arguments")
    if kind == MLP:
        return Mlp.prove(module, dtype, axes)
    return Norm.prove(module, dtype, axes)
