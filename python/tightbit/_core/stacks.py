"""Between the matrices of experts and their stack `[E, N, K]`, without changing a value."""

from collections.abc import Iterable, Sequence

import torch

from tightbit._core.rows import concatenate_rows, with_block
from tightbit._core.tensor import INTEGER_FORMATS, QuantizedTensor, assemble
from tightbit._native.formats import WHOLE, extents_of

INT4_ZERO = 8
"""The zero point of INT4 codes that have none of their own."""


def stack(matrices: Iterable[QuantizedTensor], count: int) -> QuantizedTensor:
    """Takes them one at a time, so that they need not exist together.

    They must agree in all but their values. A scale for a whole matrix becomes one for each row.
    """
    first, parts = None, {}
    for index, given in zip(range(count), matrices, strict=True):
        w = with_block(given, "row" if given.block == "tensor" else given.block)
        if first is None:
            first = w
            parts = {name: t.new_empty(count, *t.shape) for name, t in w._tensors().items()}
        shapes = {name: part.shape[1:] for name, part in parts.items()}
        if not w._is_like(first) or shapes != {n: t.shape for n, t in w._tensors().items()}:
            raise ValueError(f"experts 0 and {index} are quantized in different ways: {first}, {w}")
        for name, tensor in w._tensors().items():
            parts[name][index] = tensor
    if first is None:
        raise ValueError("a stack must hold at least one expert")
    return assemble(first.format, first.block, parts)


def in_one_scheme(matrices: Sequence[QuantizedTensor]) -> list[QuantizedTensor]:
    """Gives integer matrices the tensors that only some of them have, and one dtype of scales."""
    if any(w.format not in INTEGER_FORMATS for w in matrices):
        return list(matrices)
    signatures = [w._signature() for w in matrices]
    names = {name for each in signatures for name in each}
    is_mixed = len({each["scale"] for each in signatures}) > 1

    def completed(w: QuantizedTensor) -> QuantizedTensor:
        assert w.scale is not None
        parts = {"scale": w.scale.float() if is_mixed else w.scale}
        if "zero_point" in names and w.zero_point is None:
            zero, dtype = (INT4_ZERO, torch.uint8) if w.format == "int4" else (0, torch.int32)
            parts["zero_point"] = torch.full_like(w.scale, zero, dtype=dtype)
        if "column_order" in names and w.column_order is None:
            parts["column_order"] = torch.arange(w.shape[1], dtype=torch.int32, device=w.device)
        return w._with(parts)

    return list(map(completed, matrices))


def matrix_of(w: QuantizedTensor, index: int) -> QuantizedTensor:
    """One expert, as views of the stack's tensors."""
    parts = {}
    for name, tensor in w._tensors().items():
        is_stacked = tensor.dim() == (2 if name == "column_order" else 3)
        parts[name] = tensor[index if len(tensor) > 1 else 0] if is_stacked else tensor
    return assemble(w.format, w.block, parts)


def matrices_of(w: QuantizedTensor) -> list[QuantizedTensor]:
    """A stack's experts, or a lone matrix."""
    return [w] if len(w.shape) == 2 else [matrix_of(w, index) for index in range(w.shape[0])]


def select_experts(w: QuantizedTensor, experts: Sequence[int]) -> QuantizedTensor:
    return stack((matrix_of(w, index) for index in experts), len(experts))


def join_gate_and_up(gate: QuantizedTensor, up: QuantizedTensor) -> QuantizedTensor:
    """Gate's rows, then up's. Each keeps its own scales."""
    joined = concatenate_rows([gate, up])
    rows = extents_of(gate.block)[0]
    is_cut = rows == WHOLE or gate.shape[0] % rows != 0 or gate.block != up.block
    return joined if is_cut else with_block(joined, gate.block)


def split_gate_and_up(w: QuantizedTensor) -> list[QuantizedTensor]:
    """The two halves of a matrix's rows. No block may lie across them."""
    return [w.shard(0, half, 2) for half in range(2)]
