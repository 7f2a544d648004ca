"""A linear layer on a packed weight, and an embedding on a quantized table."""

from tightbit.nn._embedding import Embedding
from tightbit.nn._linear import Linear

__all__ = ["Embedding", "Linear"]

# Pickles name them by this module.
Embedding.__module__ = Linear.__module__ = __name__
