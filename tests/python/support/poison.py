"""Fills the memory that torch's allocators hand out, so that outputs and workspace start dirty.

Freeing a dirty tensor before a call would not do: nothing makes an allocator give those bytes back.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_C10 = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
_CPU_FILLS = ctypes.c_bool.in_dll(_C10, "FLAGS_caffe2_cpu_allocator_do_junk_fill")


@contextmanager
def new_memory(device: str) -> Iterator[None]:
    """On a CPU every word is the NaN 0x7FEDBEEF. On a GPU floats are NaN, and integers greatest.

    It holds for all threads. On a GPU it is torch's deterministic mode, which cuBLAS may refuse,
    so keep the oracles outside.
    """
    switch = _fill_on_gpu if device == "cuda" else _fill_on_cpu
    switch(True)
    try:
        yield
    finally:
        switch(False)


def _fill_on_cpu(fills: bool) -> None:
    _CPU_FILLS.value = fills


def _fill_on_gpu(fills: bool) -> None:
    # The public function also imports the compiler.
    torch._C._set_deterministic_algorithms(fills, warn_only=True)
