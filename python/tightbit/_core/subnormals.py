"""Arithmetic on a scale that `torch.set_flush_denormal` does not change."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def with_subnormals(
    function: Callable[..., torch.Tensor], *arguments: Any, **named: Any
) -> torch.Tensor:
    """Call it with flushing off. That holds for this thread only, so the tensors must be small."""
    if torch.compiler.is_compiling() or sys.float_info.min / 2 > 0:
        return function(*arguments, **named)
    torch.set_flush_denormal(False)
    try:
        return function(*arguments, **named)
    finally:
        torch.set_flush_denormal(True)
