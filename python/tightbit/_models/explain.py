"""The public `explain`, of one product or of a model."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch.nn import Module

from tightbit._core.packed import Weight
from tightbit._functional.explain import Explanation, plan
from tightbit._functional.operands import Activations, op_arguments
from tightbit._models.blocks.decoder_layer import HIDDEN_AXES, DecoderLayer, head_size_of
from tightbit._models.blocks.forward import DECODER_LAYER, ROUTER, FusedForward, kind_of
from tightbit._models.blocks.probe import Refusal, require
from tightbit._models.blocks.router import ROUTER_AXES
from tightbit._models.decoding.hook import DecodingHook, can_generate
from tightbit._models.messages import first_names
from tightbit._native.formats import FLOAT_DTYPES, Block

_NAMED_BLOCKS = 2
_DECODE_STEP = "decode step"


@dataclass(frozen=True)
class BlockExplanation:
    name: str
    kind: str
    """One of "decoder layer", "MLP", "norm", "router" and "decode step"."""
    fused: bool
    reason: str
    """Why not, or what a fused block leaves out."""


@dataclass(frozen=True)
class ModelExplanation:
    """How a model would run without gradients. Blocks that a fused one includes are not listed."""

    blocks: tuple[BlockExplanation, ...]

    def __str__(self) -> str:
        groups = defaultdict(list)
        for block in self.blocks:
            groups[block.fused, block.kind, block.reason].append(block.name or "the model")
        lines = []
        for (fused, kind, reason), names in groups.items():
            shown = first_names(names, _NAMED_BLOCKS)
            count = f"{len(names)} {kind}{'s' * (len(names) > 1)}"
            state = "Fused" if fused else "Not fused"
            lines.append(f"{state}: {count} ({shown}){': ' * bool(reason)}{reason}")
        return "\n".join(lines) or "The model has no block that optimize knows"


@overload
def explain(x: Module) -> ModelExplanation: ...


@overload
def explain(
    x: Activations,
    w: Weight | torch.Tensor,
    bias: torch.Tensor | None = ...,
    *,
    activations: str | None = ...,
    activation_block: Block | None = ...,
    activation_scale: torch.Tensor | float | None = ...,
    round_weights: bool = ...,
    out_dtype: torch.dtype | None = ...,
) -> Explanation: ...


def explain(
    x: Any,
    w: Any = None,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    round_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Which kernel and configuration the same call of `linear` would use, and why.

    Given only a model, it says which blocks `optimize` has fused, and why not the others.
    """
    if isinstance(x, Module) and w is None:
        return ModelExplanation(tuple(_explain_blocks(x, "")))
    options = (activations, activation_block, activation_scale, out_dtype, round_weights)
    return plan(op_arguments(x, w, bias, *options)).explanation()


def _explain_blocks(module: Module, name: str) -> list[BlockExplanation]:
    found, children = [], dict(module.named_children())
    if (kind := kind_of(module)) is not None:
        try:
            block = _block_of(module, kind)
            called = block.called_mlp if isinstance(block, DecoderLayer) else None
            found = [BlockExplanation(name, kind, True, "but for the MLP" if called else "")]
            children = {key: child for key, child in children.items() if child is called}
        except Refusal as refusal:
            found = [BlockExplanation(name, kind, False, str(refusal))]
    for key, child in children.items():
        found += _explain_blocks(child, f"{name}.{key}" if name else key)
    if can_generate(module):
        try:
            DecodingHook.of(module).check()
            found.append(BlockExplanation(name, _DECODE_STEP, True, ""))
        except Refusal as refusal:
            found.append(BlockExplanation(name, _DECODE_STEP, False, str(refusal)))
    return found


def _block_of(module: Module, kind: str) -> Any:
    forward = FusedForward.of(module)
    weight = next(module.parameters())
    require(weight.dtype in FLOAT_DTYPES and not weight.is_meta, "its weights cannot be run")
    x = torch.empty(0, dtype=weight.dtype)
    if kind != DECODER_LAYER:
        block: Any = forward.block(x.dtype, ROUTER_AXES if kind == ROUTER else HIDDEN_AXES, None)
    else:
        try:
            block = forward.block(x.dtype, HIDDEN_AXES, head_size_of(module))
        except Refusal as refusal:
            try:
                block = forward.block(x.dtype, HIDDEN_AXES, head_size_of(module) // 2)
            except Refusal:
                raise refusal from None
    block.operands(x)
    return block
