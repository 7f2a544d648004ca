"""Every name that a stored pickle may hold still leads to its function or class."""

import pickle

import pytest

import tightbit as tb
from tightbit._core import packed, tensor
from tightbit.checkpoints._layer import InputActivations

NAMES = {
    "_tensor._restore": tensor._restore,
    "_packed._repack": packed._repack,
    "_embedding.Embedding": tb.nn.Embedding,
    "nn.Linear": tb.nn.Linear,
    "_choices.Explanation": tb.Explanation,
    "_tune.Tuning": tb.Tuning,
    "checkpoints._layer.Rounding": InputActivations,
}


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_name(name):
    module, _, member = f"tightbit.{name}".rpartition(".")
    assert pickle.loads(f"c{module}\n{member}\n.".encode()) is NAMES[name]
