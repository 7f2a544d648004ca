"""Other projects' function names and arguments, on tightbit's kernels and numeric rules."""

from tightbit.compat import aiter, sglang, trtllm, vllm

__all__ = ["aiter", "sglang", "trtllm", "vllm"]
