"""ggml as a baseline on the CPU, through its shared libraries if they can be found."""

import ctypes
import ctypes.util
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from tightbit import QuantizedTensor
from tightbit._native.targets import usable_targets
from tightbit._tuning.timing import Contender, rotation

NAME = "ggml"
VARIABLE = "TIGHTBIT_GGML"

_FLOAT32 = 0
_INT32 = 26
_TYPES = {
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "iq4_xs": 23,
    "q2_k": 10,
    "q3_k": 11,
    "q4_k": 12,
    "q5_k": 13,
    "q6_k": 14,
    "mxfp4": 39,
}
_FEATURES = {
    "avx2": "avx2",
    "avx512_vnni": "avx512_vnni",
    "avx512": "avx512_vnni",
    "neon": "neon",
    "neon_dotprod": "dotprod",
    "neon_i8mm": "matmul_int8",
}
"""What ggml must be built for, to be a fair baseline of each of our instruction sets."""
_GRAPH_NODES = 128


class _ContextSettings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("without_data", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    # The result, then the arguments. Each name has the prefix "ggml_".
    "init": (c_void_p, _ContextSettings),
    "free": (None, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
    "view_2d": (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_size_t, c_size_t),
    "add": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul": (c_void_p, c_void_p, c_void_p, c_void_p),
    "swiglu": (c_void_p, c_void_p, c_void_p),
    "mul_mat_id": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "backend_free": (None, c_void_p),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    **{f"cpu_has_{feature}": (c_int,) for feature in _FEATURES.values()},
}
_IGNORE_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
"""ggml would print a line for each tensor that it repacks."""


def library() -> ctypes.CDLL | str:
    """ggml's CPU library, or why there is none to time."""
    found = _load(os.environ.get(VARIABLE))
    feature = _FEATURES.get(usable_targets("cpu")[-1])
    if isinstance(found, str) or feature is None or getattr(found, f"ggml_cpu_has_{feature}")():
        return found
    return f"it was built without {feature}, so it would not be at its best"


@functools.cache
def _load(folder: str | None) -> ctypes.CDLL | str:
    if folder:
        suffix = "dylib" if sys.platform == "darwin" else "so"
        path = str(Path(folder, f"libggml-cpu.{suffix}").absolute())
    elif (path := ctypes.util.find_library("ggml-cpu") or "") == "":
        return f"libggml-cpu was not found. Set {VARIABLE} to its folder"
    try:
        # This also finds the functions of libggml-base, which it depends on.
        loaded = ctypes.CDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(loaded, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        return f"it could not be loaded: {error}"
    loaded.ggml_log_set(_IGNORE_LOG, None)
    return loaded


def has_format(format: str) -> bool:
    return format in _TYPES


def _blocks(w: QuantizedTensor) -> torch.Tensor:
    """The weight's bytes in ggml's order.

    There a block of MXFP4 is its scale, and then bytes with the first half of its codes in their
    low nibbles and the second half in their high ones.
    """
    if w.scale is None:
        return w.data.contiguous()
    codes = torch.stack([w.data & 0xF, w.data >> 4], -1).view(*w.scale.shape, 2, -1)
    return torch.cat([w.scale[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], -1)


def encoder(ggml: ctypes.CDLL, values: torch.Tensor, like: QuantizedTensor) -> Contender:
    """Encodes on one thread, from float32. The result is the blocks' bytes."""
    out = torch.empty_like(like.data)

    def encode(x: torch.Tensor) -> torch.Tensor:
        ggml.ggml_quantize_chunk(
            _TYPES[like.format], x.data_ptr(), out.data_ptr(), 0, *x.shape, None
        )
        return out

    return Contender(encode, rotation(values.float(), values.device))


class _Backend:
    """ggml's CPU back end, and all the memory that was taken for it."""

    def __init__(self, ggml: ctypes.CDLL) -> None:
        self._ggml = ggml
        self._backend = self._own(ggml.ggml_backend_cpu_init(), ggml.ggml_backend_free)

    def _load(self, w: QuantizedTensor, copies: int) -> list[int]:
        """Repacked, if ggml has a faster order for the format."""
        kind = next(kind for kind in self._buffer_types() if self._multiplies_from(kind, w))
        tensors, data = self._allocate(kind, w, copies), _blocks(w)
        for tensor in tensors:
            self._ggml.ggml_backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)
        return tensors

    def _compute(self, graph: int) -> None:
        if status := self._ggml.ggml_backend_graph_compute(self._backend, graph):
            raise RuntimeError(f"it failed with status {status}")

    def _buffer_types(self) -> Iterator[int]:
        """Those that repack, then the plain one."""
        ggml = self._ggml
        address = ggml.ggml_backend_reg_get_proc_address(
            ggml.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        if address:
            extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
            yield from itertools.takewhile(
                bool, extras(ggml.ggml_backend_get_device(self._backend))
            )
        yield ggml.ggml_backend_cpu_buffer_type()

    def _multiplies_from(self, buffer_type: int, w: QuantizedTensor) -> bool:
        ggml, context = self._ggml, self._context(3)
        (weight,) = self._allocate(buffer_type, w, 1)
        x = ggml.ggml_new_tensor_2d(context, _FLOAT32, w.shape[-1], 1)
        if len(w.shape) == 2:
            product = ggml.ggml_mul_mat(context, weight, x)
        else:
            ids = ggml.ggml_new_tensor_2d(context, _INT32, 1, 1)
            product = ggml.ggml_mul_mat_id(context, weight, x, ids)
        return bool(ggml.ggml_backend_supports_op(self._backend, product))

    def _allocate(self, buffer_type: int, w: QuantizedTensor, copies: int) -> list[int]:
        context = self._context(copies)
        tensors = [self._tensor(context, _TYPES[w.format], w.shape) for _ in range(copies)]
        self._allocate_rest(context, buffer_type)
        return tensors

    def _allocate_rest(self, context: int, buffer_type: int) -> None:
        buffer = self._ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self._own(buffer, self._ggml.ggml_backend_buffer_free)

    def _tensor(self, context: int, type: int, shape: Sequence[int]) -> int:
        """ggml lists the axes from the innermost."""
        tensor: int = self._ggml.ggml_new_tensor_3d(context, type, *(*shape[::-1], 1)[:3])
        return tensor

    def _input(self, context: int, memory: torch.Tensor) -> int:
        type = _FLOAT32 if memory.is_floating_point() else _INT32
        tensor = self._tensor(context, type, memory.shape)
        self._place(tensor, memory)
        return tensor

    def _place(self, tensor: int, memory: torch.Tensor) -> None:
        ggml = self._ggml
        buffer = ggml.ggml_backend_cpu_buffer_from_ptr(memory.data_ptr(), memory.nbytes)
        self._own(buffer, ggml.ggml_backend_buffer_free)
        ggml.ggml_backend_tensor_alloc(buffer, tensor, memory.data_ptr())

    def _context(self, count: int) -> int:
        """With room for so many tensors and graphs."""
        ggml = self._ggml
        each = ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead_custom(_GRAPH_NODES, False)
        return self._own(ggml.ggml_init(_ContextSettings(count * each, None, True)), ggml.ggml_free)

    def _own(self, handle: int | None, free: Any) -> int:
        if handle is None:
            raise RuntimeError("ggml ran out of memory")
        weakref.finalize(self, free, handle)
        return handle


class Weights(_Backend):
    """Copies of a weight in ggml's memory."""

    def __init__(self, ggml: ctypes.CDLL, w: QuantizedTensor, copies: int) -> None:
        super().__init__(ggml)
        self._rows = w.shape[0]
        self._tensors = self._load(w, copies)

    def multiplier(self, values: torch.Tensor) -> Contender:
        """Multiplies on torch's number of threads, from float32 to float32."""
        ggml = self._ggml
        ggml.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        x = values.to(torch.float32, copy=True)
        out = torch.empty(len(x), self._rows)
        context = self._context(len(self._tensors) + 1)
        source = self._input(context, x)
        graphs = [ggml.ggml_new_graph_custom(context, _GRAPH_NODES, False) for _ in self._tensors]
        for graph, w in zip(graphs, self._tensors, strict=True):
            product = ggml.ggml_mul_mat(context, w, source)
            self._place(product, out)
            ggml.ggml_build_forward_expand(graph, product)

        def multiply(graph: int, _kept: torch.Tensor = x) -> torch.Tensor:
            self._compute(graph)
            return out

        return Contender(multiply, graphs)


class Experts(_Backend):
    """Two stacks in ggml's memory."""

    def __init__(self, ggml: ctypes.CDLL, gate_up: QuantizedTensor, down: QuantizedTensor) -> None:
        super().__init__(ggml)
        (self._gate_up,), (self._down,) = (self._load(w, 1) for w in (gate_up, down))

    def block(
        self, values: torch.Tensor, slots: int
    ) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """From ids and weights to the output, in float32, by the ops that llama.cpp uses."""
        ggml, context = self._ggml, self._context(2 * slots + 8)
        ggml.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        tokens, hidden = values.shape
        x, out = values[:, None].to(torch.float32, copy=True), torch.empty(tokens, hidden)
        ids, weights = torch.empty(tokens, slots, dtype=torch.int32), torch.empty(tokens, slots, 1)
        chosen = self._input(context, ids)
        rows = ggml.ggml_mul_mat_id(context, self._gate_up, self._input(context, x), chosen)
        rows = ggml.ggml_mul_mat_id(context, self._down, ggml.ggml_swiglu(context, rows), chosen)
        rows = total = ggml.ggml_mul(context, rows, self._input(context, weights))
        size = out[0].nbytes
        for slot in range(slots if slots > 1 else 0):
            part = ggml.ggml_view_2d(context, rows, hidden, tokens, slots * size, slot * size)
            total = ggml.ggml_add(context, total, part) if slot > 0 else part
        self._place(total, out)
        self._allocate_rest(context, ggml.ggml_backend_cpu_buffer_type())
        graph = ggml.ggml_new_graph_custom(context, max(_GRAPH_NODES, 4 * slots), False)
        ggml.ggml_build_forward_expand(graph, total)

        def run(new_ids: torch.Tensor, new: torch.Tensor, _kept: object = x) -> torch.Tensor:
            ids.copy_(new_ids)
            weights.copy_(new[..., None])
            self._compute(graph)
            return out

        return run
