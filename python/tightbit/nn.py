"""A linear layer on a packed weight, and an embedding on a quantized table."""

from tightbit._embedding import Embedding
from tightbit._linear_layer import Linear

__all__ = ["Embedding", "Linear"]

# Pickles name it by this module.
Linear.__module__ = __name__
