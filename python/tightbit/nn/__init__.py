"""Layers whose weights stay quantized."""

from tightbit.nn._embedding import Embedding
from tightbit.nn._experts import Experts
from tightbit.nn._grouped import GroupedLinear
from tightbit.nn._linear import Linear

__all__ = ["Embedding", "Experts", "GroupedLinear", "Linear"]

# Pickles name them by this module.
Embedding.__module__ = Experts.__module__ = GroupedLinear.__module__ = Linear.__module__ = __name__
