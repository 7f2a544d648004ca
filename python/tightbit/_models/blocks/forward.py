"""A block's `forward`, which runs fused ops wherever it has proved them equal."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from tightbit._models.blocks.decoder_layer import (
    HIDDEN_AXES,
    DecoderLayer,
    attention_layers,
    called_mlp,
    looks_like_decoder_layer,
)
from tightbit._models.blocks.kv_cache import StandInCache, cache_among
from tightbit._models.blocks.mlp import Mlp, looks_like_mlp, mlp_layers
from tightbit._models.blocks.norm import Norm, looks_like_norm
from tightbit._models.blocks.override import Override
from tightbit._models.blocks.probe import Refusal, require
from tightbit._models.blocks.router import ROUTER_AXES, Router, looks_like_router
from tightbit._models.blocks.snapshot import Snapshot
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.formats import FLOAT_DTYPES
from tightbit.nn._autocast import may_autocast

Block = Callable[..., Any]
Proofs = tuple[Snapshot, str | None, dict[Any, Block | str]]
"""With the kind of block and, for each kind of input, its fused form or why it has none."""

DECODER_LAYER, MLP, NORM, ROUTER = "decoder layer", "MLP", "norm", "router"
_KINDS = {
    DECODER_LAYER: looks_like_decoder_layer,
    MLP: looks_like_mlp,
    NORM: looks_like_norm,
    ROUTER: looks_like_router,
}


def kind_of(module: Module) -> str | None:
    return next((kind for kind, fits in _KINDS.items() if fits(module)), None)


class FusedForward(Override):
    METHOD = "forward"

    __slots__ = ("_proofs",)

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._proofs: Proofs | None = None

    @classmethod
    def slot_of(cls, module: Module) -> str:
        """accelerate keeps the `forward` that it found under another name."""
        return "_old_forward" if "_old_forward" in vars(module) else "forward"

    @property
    def __signature__(self) -> inspect.Signature:
        module = self.module()
        return inspect.signature(type(module).forward.__get__(module))

    @property
    def __func__(self) -> Any:
        return type(self.module()).forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if is_compiling():
            return type(module).forward(module, *args, **kwargs)
        if kwargs and isinstance(cache := cache_among(kwargs), StandInCache):
            return cache.run_layer(self, *args, **kwargs)
        if len(args) == 1 and is_plain_inference(x := args[0]):
            try:
                if "position_embeddings" in kwargs:
                    return self.layer_for(x, kwargs)(x, **kwargs)
                if not kwargs:
                    return self.block(x.dtype, x.dim(), None)(x)
            except Refusal:
                pass
        # A snapshot keeps a block's layers alive.
        if (proofs := self._proofs) is not None and not proofs[0].has_same_children():
            self._proofs = None
        return type(module).forward(module, *args, **kwargs)

    def layer_for(self, x: Tensor, arguments: dict[str, Any]) -> DecoderLayer:
        tables: Any = arguments.get("position_embeddings")
        require(type(tables) is tuple and len(tables) == 2, "it has other tables")
        return cast(DecoderLayer, self.block(x.dtype, x.dim(), tables[0].shape[-1]))

    def block(self, dtype: torch.dtype, axes: int, table_width: int | None) -> Block:
        """The fused form for such inputs. Only a decoder layer is given rotary tables."""
        module, proofs = self.module(), self._proofs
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

    def check_layers(self) -> None:
        """No snapshot is taken of floats, which it would keep after they are quantized."""
        module = self.module()
        if (kind := kind_of(module)) == DECODER_LAYER:
            attention_layers(module)
        elif kind == MLP:
            mlp_layers(module)

    def _start_again(self, module: Module) -> Proofs:
        self.check_layers()
        kind = kind_of(module)
        called = called_mlp(module) if kind == DECODER_LAYER else None
        proofs: Proofs = Snapshot(module, called), kind, {}
        for inner in module.modules():
            if isinstance(forward := vars(inner).get("forward"), FusedForward):
                forward._proofs = None
        self._proofs = proofs
        return proofs


def is_plain_inference(x: Any) -> bool:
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
    if kind == ROUTER and table_width is None and axes == ROUTER_AXES:
        return Router(module, dtype)
    require(kind in (MLP, NORM) and table_width is None and axes > 1, "it takes other arguments")
    if kind == MLP:
        return Mlp(module, dtype, axes)
    return Norm.prove(module, dtype, axes)
