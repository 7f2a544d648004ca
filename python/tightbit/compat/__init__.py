"""Other projects' function names and arguments, on tightbit's kernels and numeric rules."""

from tightbit.compat import aiter, sglang, vllm

__all__ = ["aiter", "sglang", "vllm"]
