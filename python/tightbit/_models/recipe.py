"""The options of `quantize_model`, checked once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._core.checks import check_activation_options, check_flags, find_activations
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.quantize import check_options, quantize
from tightbit._native.formats import (
    BY_NAME,
    Block,
    check_block,
    check_format_block,
    extents_of,
    find_format,
)
from tightbit._native.targets import devices
from tightbit.nn._defaults import choose_scale_rule
from tightbit.nn._linear import LAYER_OPTIONS

BUDGET_FORMAT = "int4"
"""What `bits` starts from, if it is given no format."""
LEAST_TOKENS = 128
"""Of calibration text."""
_OF_CALIBRATION = ("calibration_tokens", "calibration_device", "seed", "static_activations")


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
    calibration: Any = None
    calibration_tokens: int | None = None
    calibration_device: str | None = None
    seed: int = 0
    static_activations: bool = False
    bits: float | None = None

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
        return (
            self._checked_bits(op)
            ._checked_calibration(op)
            ._replace(
                block=None if self.block is None else check_format_block(op, info, self.block),
                activation_block=checked_layer_options(op, **self.layer_options())[
                    "activation_block"
                ],
                skip=patterns,
            )
        )

    def _checked_bits(self, op: str) -> Recipe:
        if self.bits is None:
            return self
        is_number = isinstance(self.bits, (int, float)) and not isinstance(self.bits, bool)
        if not (is_number and 0 < self.bits < math.inf):
            raise ValueError(f"tightbit.{op}: bits must be a positive number, got {self.bits!r}")
        calibration = "auto" if self.calibration is None else self.calibration
        return self._replace(calibration=calibration, include_head=True, include_embeddings=True)

    def _checked_calibration(self, op: str) -> Recipe:
        given, tokens = self.calibration, self.calibration_tokens
        check_flags(op, static_activations=self.static_activations)
        if given is None:
            for name in _OF_CALIBRATION:
                if (value := getattr(self, name)) != self._field_defaults[name]:
                    raise ValueError(f"tightbit.{op}: {name} needs calibration, got {name}={value}")
            return self
        if isinstance(given, bytes) or not isinstance(given, (os.PathLike, Iterable)):
            raise TypeError(
                f"tightbit.{op}: calibration must be 'auto', a file or an iterable of the model's "
                f"inputs, got {type(given).__name__}"
            )
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise ValueError(f"tightbit.{op}: seed must be an integer from 0, got {self.seed!r}")
        if tokens is not None and (type(tokens) is not int or tokens < LEAST_TOKENS):
            raise ValueError(
                f"tightbit.{op}: calibration_tokens must be an integer from {LEAST_TOKENS}, got "
                f"{tokens!r}"
            )
        inputs = BY_NAME.get(self.activations or "")
        can_be_static = inputs and (inputs.scale_dtype == torch.float32 or inputs.has_global_scale)
        if self.static_activations and not can_be_static:
            raise ValueError(
                f"tightbit.{op}: static_activations needs FP8, int8 or nvfp4 activations, got "
                f"activations={self.activations!r}"
            )
        if self.static_activations and self.activation_block not in (None, "tensor"):
            raise ValueError(
                f"tightbit.{op}: a static scale covers the whole input, got "
                f"activation_block={self.activation_block!r}"
            )
        return self._replace(
            calibration=os.fspath(given) if isinstance(given, os.PathLike) else given,
            calibration_device=_checked_device(op, self.calibration_device),
        )

    def is_calibrated(self) -> bool:
        return self.calibration is not None

    def has_static_activations(self) -> bool:
        """Engines take NVFP4 activations in no other way."""
        return self.static_activations or (self.is_calibrated() and self.activations == "nvfp4")

    def scales_rows_apart(self) -> bool:
        return self.block is None or extents_of(self.block)[0] == 1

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


def _checked_device(op: str, device: Any) -> str | None:
    if device is None:
        return None
    known = [each.device for each in devices()]
    if str(device) not in (*known, *(name.partition(":")[0] for name in known)):
        raise ValueError(
            f"tightbit.{op}: calibration_device must be one of {', '.join(known)}, got {device!r}"
        )
    return str(device)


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
