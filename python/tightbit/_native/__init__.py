"""The native library: its ops, their fakes and derivatives, its formats and its targets."""

from tightbit._native import fakes  # noqa: F401
