"""CUDA graphs of calls that draw no random numbers.

While torch's own `CUDAGraph` captures, it can make any other thread's random numbers an error.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import torch

from tightbit._native.library import ops

Result = TypeVar("Result")


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """It lasts as long as the process. torch's come from a pool, which hands each out again."""
    return torch.cuda.ExternalStream(ops._create_stream(torch.empty(0, device=device)), device)


class Graph(Generic[Result]):
    """It is captured from the current stream, and launched on it."""

    def __init__(
        self, run: Callable[[], Result], pool: torch.cuda.MemPool, device: torch.device
    ) -> None:
        """Graphs that share a pool must take turns: each may overwrite another's result."""
        self._any = torch.empty(0, device=device)
        with torch.cuda.use_mem_pool(pool, device):
            ops._begin_capture(self._any)
            try:
                self.result = run()
            except BaseException:
                with suppress(RuntimeError):
                    ops._destroy_graph(ops._end_capture(self._any))
                raise
            self._handle = ops._end_capture(self._any)
        weakref.finalize(self, ops._destroy_graph, self._handle).atexit = False

    def launch(self) -> None:
        ops._launch_graph(self._any, self._handle)
