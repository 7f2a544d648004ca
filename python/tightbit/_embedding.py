"""Stored pickles name `Embedding` by this module."""

from tightbit.nn import Embedding

__all__ = ["Embedding"]
