"""The options of `quantize_model`, checked once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._core.checks import check_activation_options, check_flags, find_activations
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.quantize import check_options, quantize
from tightbit._native.formats import BY_NAME, Block, check_block, check_format_block, find_format
from tightbit.nn._defaults import choose_scale_rule
from tightbit.nn._linear import LAYER_OPTIONS


class Recipe(NamedTuple):
    format: str
    block: Block | None = None
    symmetric: bool = True
    scale_rule: str | None = None
    activations: str | None = "auto"
    activation_block: Block | None = None
    round_weights: bool = False
    skip: tuple[str, ...] = ()
    include_head: bool = False
    include_embeddings: bool = False

    def checked(self, op: str) -> Recipe:
        info = find_format(op, self.format)
        check_options(op, info, self.symmetric, choose_scale_rule(info, self.scale_rule))
        check_flags(op, include_head=self.include_head, include_embeddings=self.include_embeddings)
        skip = self.skip
        patterns = (
            tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        )
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"tightbit.{op}: skip must hold module names, got {pattern!r}")
        return self._replace(
            block=None if self.block is None else check_format_block(op, info, self.block),
            activation_block=checked_layer_options(op, **self.layer_options())["activation_block"],
            skip=patterns,
        )

    def layer_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name in LAYER_OPTIONS}

    def quantize(self, values: Tensor, format: str, global_scale: float | None) -> QuantizedTensor:
        """`format` is the recipe's, or the one that this layer falls back to."""
        return quantize(
            values,
            format,
            block=self.block if format == self.format else None,
            scale=None if global_scale is None else _as_chosen(global_scale, values),
            symmetric=self.symmetric,
            scale_rule=choose_scale_rule(BY_NAME[format], self.scale_rule),
        )


def _as_chosen(global_scale: float, values: Tensor) -> Tensor:
    """In the shape of one that `quantize` chooses, or that a checkpoint gives."""
    return values.new_full((1, 1), global_scale, dtype=torch.float32)


def checked_layer_options(
    op: str,
    activations: str | None = "auto",
    activation_block: Block | None = None,
    round_weights: bool = False,
) -> dict[str, Any]:
    check_flags(op, round_weights=round_weights)
    check_activation_options(op, activations, activation_block, None)
    if activations not in (None, "auto"):
        find_activations(op, activations, "activations, unless 'auto' or None,")
    if activation_block is not None:
        activation_block = check_block(op, activation_block, "activation_block")
    return {
        "activations": activations,
        "activation_block": activation_block,
        "round_weights": round_weights,
    }
