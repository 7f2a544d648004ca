"""Row lookup in a quantized table."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tightbit._core.checks import check_float_dtype, check_tensor
from tightbit._core.packed import PackedWeight, Weight, as_weight, quantized_of
from tightbit._core.rows import select_rows
from tightbit._core.tensor import QuantizedTensor, assemble
from tightbit._functional.quantize import quantize
from tightbit._native.formats import BY_NAME, Block, find_format
from tightbit.nn import _defaults
from tightbit.nn._float_layers import TABLE_SCALE, TABLE_SCALE_VALUE
from tightbit.nn._module import QuantizedModule
from tightbit.nn._storage import Storage
from tightbit.nn._weight import QuantizedWeight, parameter_of

_OP = "nn.Embedding"
_TORCH_OPTIONS = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}


class Embedding(QuantizedModule, torch.nn.Embedding):
    """The rows of a table that stays quantized. Only those that are asked for are decoded.

    `.half()` and `.to(dtype)` change only the dtype of the output.

    Args:
        weight: `[num_embeddings, embedding_dim]`, in any format. The layer holds a copy.
        out_dtype: float32, float16 or bfloat16.
    """

    _op = _OP
    weight: QuantizedWeight

    def __init__(self, weight: Weight | Tensor, *, out_dtype: torch.dtype = torch.float32) -> None:
        held = as_weight(_OP, "weight", weight, ". For a float layer, use from_float()")
        check_float_dtype(_OP, "out_dtype", out_dtype)
        if isinstance(held, PackedWeight):
            self._adopt(held.unpack(), out_dtype)
        else:
            # A write must not reach the caller's tensors. None reaches a broadcast one.
            copy = pytree.tree_map(lambda t: t if 0 in t.stride() else t.clone(), held)
            self._adopt(copy, out_dtype)

    @classmethod
    def _holding(cls, weight: QuantizedTensor, out_dtype: torch.dtype) -> Embedding:
        """Without a copy, for a weight that no one else has."""
        layer = cls.__new__(cls)
        layer._adopt(weight, out_dtype)
        return layer

    def _adopt(self, weight: QuantizedTensor, out_dtype: torch.dtype) -> None:
        self._start(Storage.of(weight, None, None), out_dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        vars(self).update(_TORCH_OPTIONS)

    @classmethod
    def from_float(
        cls,
        module: torch.nn.Embedding,
        format: str,
        *,
        block: Block | None = None,
        symmetric: bool = True,
        scale_rule: str | None = None,
    ) -> Embedding:
        """Quantize a `torch.nn.Embedding`. The options are those of `Linear.from_float`."""
        op = f"{_OP}.from_float"
        if not isinstance(module, torch.nn.Embedding):
            raise TypeError(
                f"tightbit.{op}: module must be a torch.nn.Embedding, got {type(module).__name__}"
            )
        if module.max_norm is not None:
            raise ValueError(
                f"tightbit.{op}: a quantized table cannot be renormalized, got "
                f"max_norm={module.max_norm}"
            )
        values = module.weight.detach()
        rule = _defaults.choose_scale_rule(find_format(op, format), scale_rule)
        weight = quantize(values, format, block=block, symmetric=symmetric, scale_rule=rule)
        layer = cls._holding(weight, values.dtype)
        layer.padding_idx = module.padding_idx
        return layer.train(module.training)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        """`[..., embedding_dim]`. An index out of range is an error, as it is in torch."""
        rows, scale = self._rows(input), self._buffers.get(TABLE_SCALE)
        return rows if scale is None else rows * scale.to(rows.dtype)

    def _restore_scale(self) -> None:
        """No checkpoint holds it, and transformers computes it only for its own class."""
        if (scale := self._buffers.get(TABLE_SCALE)) is not None:
            scale.fill_(getattr(self, TABLE_SCALE_VALUE))

    def _rows(self, input: Tensor) -> Tensor:
        weight = self.weight
        if type(weight) is not QuantizedWeight:
            return super().forward(input)
        if check_tensor(_OP, "input", input).dtype not in (torch.int32, torch.int64):
            raise ValueError(f"tightbit.{_OP}: input must be int32 or int64, got {input.dtype}")
        if input.device != weight.device:
            raise ValueError(
                f"tightbit.{_OP}: input must be on {weight.device}, got {input.device}"
            )
        table = quantized_of(weight)
        assert isinstance(table, QuantizedTensor)
        return select_rows(table, input).dequantize(weight.dtype)

    def extra_repr(self) -> str:
        sizes = super().extra_repr()
        if not isinstance(weight := self._parameters.get("weight"), QuantizedWeight):
            return sizes
        return (
            f"{sizes}, format={weight.format!r}, block={weight.block!r}, out_dtype={weight.dtype}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrated(state) if "_fields" in state else state)


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A pickle from before the weight was a parameter. Its parts were buffers."""
    state = {name: value for name, value in stored.items() if name != "out_dtype"}
    format, block, fields = (state.pop(name) for name in ("_format", "_block", "_fields"))
    buffers = dict(state["_buffers"])
    parts = {name: buffers.pop(f"_{name}") for name in fields}
    parts["data"] = parts["data"].view(BY_NAME[format].data_dtype)
    storage = Storage.of(assemble(format, block, parts), None, None)
    return (
        state
        | _TORCH_OPTIONS
        | {
            "_parameters": {"weight": parameter_of(storage, stored["out_dtype"])},
            "_buffers": buffers,
            "_non_persistent_buffers_set": state["_non_persistent_buffers_set"] & buffers.keys(),
        }
    )
