"""From a router's logits to the ids and weights that `moe` takes."""

import torch
from torch import Tensor

from tightbit._core.checks import check_flags, check_tensor
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.library import ops, typed

_OP = "topk_softmax"


def topk_softmax(logits: Tensor, k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The softmax of each token's `k` largest logits, and their indexes, in one launch.

    The largest comes first, and of equal ones the first.

    Args:
        logits: `[..., E]` floats.
        k: From 1 to 32.
        renormalize: Whether the softmax is over the chosen logits alone, or over all.

    Returns:
        The weights as float32, and the ids as int64, both `[..., k]`.
    """
    check_tensor(_OP, "logits", logits)
    check_flags(_OP, renormalize=renormalize)
    if type(k) is not int:
        raise TypeError(f"tightbit.{_OP}: k must be an integer, got {k!r}")
    try:
        weights, ids = ops.topk_softmax.default(logits, k, renormalize, True)
    except RuntimeError as error:
        raise typed(error) from None
    if not may_be_differentiated(logits):
        return weights, ids
    if renormalize:
        return logits.gather(-1, ids).softmax(-1, dtype=torch.float32), ids
    return logits.softmax(-1, dtype=torch.float32).gather(-1, ids), ids
