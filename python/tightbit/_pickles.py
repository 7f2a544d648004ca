"""Stored pickles name functions and classes as they were called then."""

import sys

import torch

from tightbit._core import packed, tensor
from tightbit._functional import explain
from tightbit._tuning import search
from tightbit.checkpoints import _layer
from tightbit.nn import _embedding

sys.modules |= {
    "tightbit._tensor": tensor,
    "tightbit._packed": packed,
    "tightbit._embedding": _embedding,
    "tightbit._choices": explain,
    "tightbit._tune": search,
}
vars(_layer)["Rounding"] = _layer.InputActivations
torch.serialization.add_safe_globals(
    [(tensor._restore, "tightbit._tensor._restore"), (packed._repack, "tightbit._packed._repack")]
)
