"""TensorRT-LLM's profiling runner, as a face on the tuner.

The tuner's choices differ from shape to shape, where upstream numbers one list. So the runner keeps
a list of the kernels and configurations that it has met, and an id is a place in that list.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tightbit._core.checks import check_float_dtype
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._functional.quantize import quantize
from tightbit._native.targets import devices
from tightbit._tuning import search
from tightbit._tuning.cache import UNTUNED, Winner
from tightbit.compat._fp4 import NVFP4
from tightbit.compat._fp4_gemm import W4A4_NVFP4, checked_type, gemm, nvfp4_arguments

_NAME = "compat.trtllm.FP4GemmRunner"
_TYPICAL_SHAPES = tuple((m, 4096, 4096) for m in (1, 16, 64, 1024))
"""M, N and K of the products whose choices start the list."""
_TUNED_ID = -1
_REMEMBERED_CALLS = 4096

Shape = tuple[int, int, int]


def gemm_arguments(
    op: str, operands: tuple[Tensor, ...], use_ue8m0: bool, dtype: torch.dtype
) -> tuple[Any, ...]:
    """Those of the native op, for a benchmark."""
    checked_type(op, use_ue8m0, None)
    return nvfp4_arguments(op, operands, dtype)


class FP4GemmRunner:
    """Times `fp4_gemm`'s configurations, and runs the one asked for.

    Args:
        dtype: That of the output.
        device: Where to profile. By default the current GPU, or the CPU if there is none. An
            integer in its place is `fp4GemmType`.
        fp4GemmType: As for `fp4_gemm`. Only NVFP4 has more than one configuration.
    """

    _instances: ClassVar[dict[tuple[torch.dtype, torch.device], FP4GemmRunner]] = {}
    _instances_lock = threading.Lock()

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device | str | int | None = None,
        *,
        fp4GemmType: int | None = None,
    ) -> None:
        check_float_dtype(_NAME, "dtype", dtype)
        self._type = checked_type(_NAME, device if isinstance(device, int) else False, fp4GemmType)
        device = None if isinstance(device, int) else device
        self._dtype = dtype
        self._device = _resolve(_NAME, device)
        self._lock = threading.Lock()
        self._buckets: list[int] = []
        self._best: dict[Shape, int] = {}
        self._configs = [UNTUNED]
        self._offered = functools.lru_cache(_REMEMBERED_CALLS)(self._choices)
        for shape in _TYPICAL_SHAPES if self._type == W4A4_NVFP4 else ():
            self._meet(shape)

    @classmethod
    def get_instance(
        cls, dtype: torch.dtype, device: torch.device | str | None = None
    ) -> FP4GemmRunner:
        """The process's one runner for that output dtype and device."""
        op = f"{_NAME}.get_instance"
        check_float_dtype(op, "dtype", dtype)
        key = dtype, _resolve(op, device)
        with cls._instances_lock:
            if key not in cls._instances:
                cls._instances[key] = cls(*key)
            return cls._instances[key]

    def run_profile(self, n: int, k: int, buckets: Iterable[int]) -> None:
        """Tune for an `[n, k]` weight at each M in `buckets`, which replace the earlier buckets."""
        op = f"{_NAME}.run_profile"
        if self._type != W4A4_NVFP4:
            raise ValueError(f"tightbit.{op}: only NVFP4 is profiled, got fp4GemmType={self._type}")
        sizes = list(buckets) if isinstance(buckets, Iterable) else []
        if not sizes or not _are_positive(sizes):
            raise ValueError(
                f"tightbit.{op}: buckets must be one or more positive integers, got {buckets!r}"
            )
        if not _are_positive([n, k]) or k % NVFP4.block_size != 0:
            raise ValueError(
                f"tightbit.{op}: n must be positive and k a positive multiple of "
                f"{NVFP4.block_size}, got n={n!r}, k={k!r}"
            )
        sizes = sorted(set(sizes))
        with self._lock:
            new = [m for m in sizes if (m, n, k) not in self._best]
            for result in self._tune(new, n, k) if new else ():
                shape, chosen = (result.batch_size, n, k), result.chosen
                self._meet(shape)
                winner = Winner(chosen.kernel, chosen.configuration) if chosen.measured else UNTUNED
                self._best[shape] = self._configs.index(winner)
            self._buckets = sizes

    def get_best_config_id(self, m: int, n: int, k: int) -> int:
        """The winner in the largest bucket that is at most `m`, or else in the smallest."""
        op = f"{_NAME}.get_best_config_id"
        if not all(type(size) is int for size in (m, n, k)):
            raise TypeError(f"tightbit.{op}: m, n and k must be integers, got {(m, n, k)!r}")
        with self._lock:
            smallest = min(self._buckets, default=m)
            bucket = max((size for size in self._buckets if size <= m), default=smallest)
            if (bucket, n, k) not in self._best:
                raise ValueError(
                    f"tightbit.{op}: run_profile must have been called for this shape, got m={m}, "
                    f"n={n}, k={k} with buckets {self._buckets}"
                )
            return self._best[bucket, n, k]

    def get_num_configs(self) -> int:
        """Profiling a new shape may add more. An id never changes its meaning."""
        return len(self._configs)

    def run_gemm(
        self,
        mat1: Tensor,
        mat2: Tensor,
        mat1Scale: Tensor,
        mat2Scale: Tensor,
        globalScale: Tensor,
        sfUseUE8M0: bool | int,
        configIdx: int,
        group: list[int] | None = None,
    ) -> Tensor:
        """`fp4_gemm` in one configuration.

        0 is the untuned choice, and also runs where the one asked for does not suit the shape.
        -1 is `fp4_gemm`'s own choice. Upstream now has the kind of the output's buffer in the place
        of `sfUseUE8M0`, and the ranks that share it in `group`. Only 0, a plain tensor, is taken.
        """
        op = f"{_NAME}.run_gemm"
        if type(configIdx) is not int or not _TUNED_ID <= configIdx < len(self._configs):
            raise ValueError(
                f"tightbit.{op}: configIdx must be from -1 to {len(self._configs) - 1}, got "
                f"{configIdx!r}"
            )
        if sfUseUE8M0:
            raise ValueError(
                f"tightbit.{op}: sfUseUE8M0, or the kind of the output's buffer, must be False or "
                f"0, got {sfUseUE8M0!r}"
            )

        def choose(shape: Shape) -> int:
            offered = self._offered(shape, mat1.device, torch.get_num_threads())
            return offered.get(self._configs[configIdx], 0)

        operands = (mat1, mat2, mat1Scale, mat2Scale, globalScale)
        return gemm(
            op, operands, self._type, self._dtype, None if configIdx == _TUNED_ID else choose
        )

    def _choices(self, shape: Shape, device: torch.device, threads: int) -> dict[Winner, int]:
        """The index of each choice that is worth running. On a CPU they depend on the threads."""
        m, n, k = shape
        x, w = (_unfilled(rows, k, device) for rows in (m, n))
        choices = explain.choices(op_arguments(x, w, out_dtype=self._dtype))
        return {
            Winner(choice.kernel, choice.configuration): index
            for index, choice in enumerate(choices)
            if not choice.generic or choices[0].generic
        }

    def _meet(self, shape: Shape) -> None:
        offered = self._offered(shape, self._device, torch.get_num_threads())
        self._configs += [config for config in offered if config not in self._configs]

    def _tune(self, sizes: list[int], n: int, k: int) -> list[search.Tuning]:
        search.check_can_wait(self._device)
        generator = torch.Generator(self._device).manual_seed(0)

        def random(rows: int) -> QuantizedTensor:
            values = torch.randn(rows, k, generator=generator, device=self._device)
            return quantize(values, NVFP4.name)

        return search.tune_inputs(map(random, sizes), random(n), out_dtype=self._dtype)


def _unfilled(rows: int, k: int, device: torch.device) -> QuantizedTensor:
    data, scale = (
        torch.empty(rows, k // values, dtype=torch.uint8, device=device)
        for values in (2, NVFP4.block_size)
    )
    return QuantizedTensor(NVFP4.name, (rows, k), data, scale)


def _are_positive(sizes: Iterable[object]) -> bool:
    return all(type(size) is int and size > 0 for size in sizes)


def _resolve(op: str, device: torch.device | str | None) -> torch.device:
    usable = [
        info.device for info in devices() if info.device == "cpu" or torch.cuda.is_available()
    ]
    name = ("cuda" if len(usable) > 1 else "cpu") if device is None else str(device)
    if name == "cuda" and len(usable) > 1:
        name = f"cuda:{torch.cuda.current_device()}"
    if name not in usable:
        raise ValueError(f"tightbit.{op}: device must be {' or '.join(usable)}, got {device!r}")
    return torch.device(name)
