"""The switch for batch invariance. The library keeps it, and its ops read it as they run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling

from tightbit._native.library import ops

_VARIABLE = "TIGHTBIT_BATCH_INVARIANT"
_VALUES = {"": False, "0": False, "false": False, "1": True, "true": True}


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Within it, a row's bits depend on neither the size nor the contents of its batch.

    That covers `linear`, `grouped_linear`, `moe`, the fused ops and the layers, and tuning is
    ignored. Like `torch.no_grad`, it holds for the calling thread. `TIGHTBIT_BATCH_INVARIANT=1`
    sets it for a whole process.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"tightbit.batch_invariant: enabled must be a bool, got {enabled!r}")
    previous = _exchange(enabled)
    try:
        yield
    finally:
        _exchange(previous)


@_disable_dynamo
def _exchange(enabled: bool | None) -> bool | None:
    """A compiler would drop this op, or move others across it."""
    previous: bool | None = ops._exchange_thread_invariance(enabled)
    return previous


def is_batch_invariant() -> bool:
    return bool(ops._is_batch_invariant())


def elementwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """For torch's functions, which on a CPU round otherwise at the end of each thread's share."""
    first = tensors[0]
    if not first.is_cpu or is_compiling() or first.dim() < 2 or not is_batch_invariant():
        return function(*tensors)
    rows = zip(*(each.flatten(end_dim=-2).split(1) for each in tensors), strict=True)
    out = torch.cat([function(*each) for each in rows])
    return out.view(*first.shape[:-1], out.shape[-1])


def enable_for_process() -> None:
    ops._set_process_invariance(True)


def _read_environment() -> None:
    text = os.environ.get(_VARIABLE, "")
    enabled = _VALUES.get(text.strip().lower())
    if enabled is None:
        raise ValueError(f"tightbit: {_VARIABLE} must be 0 or 1, got {text!r}")
    if enabled:
        enable_for_process()


_read_environment()
