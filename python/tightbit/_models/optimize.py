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
    DecoderLayer,
    attention_layers,
    called_mlp,
    looks_like_decoder_layer,
)
from tightbit._models.blocks.mlp import Mlp, looks_like_mlp, mlp_layers
from tightbit._models.blocks.norm import Norm, looks_like_norm
from tightbit._models.blocks.probe import Refusal, require
from tightbit._models.blocks.snapshot import REPLICATE, Snapshot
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
        state = vars(module)
        # accelerate keeps the `forward` that it found under this name.
        slot = "_old_forward" if "_old_forward" in state else "forward"
        if isinstance(state.get(slot), FusedForward):
            del state[slot], state[REPLICATE]
            if slot != "forward":
                state[slot] = type(module).forward.__get__(module)
        if enabled and "forward" not in state and kind_of(module) is not None:
            forward = FusedForward(module)
            state |= {"forward": forward, REPLICATE: forward.replicate}
    return model


def kind_of(module: Module) -> str | None:
    return next((kind for kind, fits in _KINDS.items() if fits(module)), None)


class FusedForward:
    """Pickles name this class and its `replicate`, and give it the module."""

    def __init__(self, module: Module) -> None:
        # A cycle would keep the weights in memory after the model is deleted.
        self._module: Any = weakref.ref(module)
        self._proofs: Proofs | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._module(),)

    @property
    def __signature__(self) -> inspect.Signature:
        module = self._module()
        return inspect.signature(type(module).forward.__get__(module))

    def replicate(self) -> Module:
        """For `DataParallel`, whose replicas would otherwise run the original module."""
        module = self._module()
        replica: Module = getattr(type(module), REPLICATE)(module)
        for name in ("forward", REPLICATE):
            del vars(replica)[name]
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if not is_compiling() and len(args) == 1 and _is_plain_inference(x := args[0]):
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
        """A snapshot keeps a block's layers alive, so none is taken of floats, or left stale."""
        kind = kind_of(module)
        try:
            if kind == DECODER_LAYER:
                attention_layers(module)
            elif kind == MLP:
                mlp_layers(module)
        except Refusal:
            self._proofs = None
            raise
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
    if kind == DECODER_LAYER and table_width is not None and axes == 3:
        return DecoderLayer(module, dtype, table_width)
    require(kind in (MLP, NORM) and table_width is None and axes > 1, "it takes other arguments")
    if kind == MLP:
        return Mlp.prove(module, dtype, axes)
    return Norm.prove(module, dtype, axes)
