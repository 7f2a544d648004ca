"""Row lookup in a quantized table."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn.functional import embedding

from tightbit import _auto, _state
from tightbit._checks import check_float_dtype, check_matrix, check_tensor
from tightbit._formats import BY_NAME, Block, block_of, extents_of, find_format
from tightbit._module import QuantizedModule, check_device
from tightbit._quantize import quantize
from tightbit._tensor import QuantizedTensor, assemble

_OP = "nn.Embedding"


class Embedding(QuantizedModule):
    """The rows of a table that stays quantized. Only those that are asked for are decoded.

    `.half()` and `.to(dtype)` change only the dtype of the output. Pickles name this class, so it
    keeps its name and module.

    Args:
        weight: `[num_embeddings, embedding_dim]`, in any format. It is held without a copy.
        out_dtype: float32, float16 or bfloat16.
    """

    _op = _OP

    def __init__(self, weight: QuantizedTensor, *, out_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(
                f"tightbit.{_OP}: weight must be a QuantizedTensor, got {type(weight).__name__}. "
                "For a float layer use from_float(), and for a PackedWeight unpack()"
            )
        check_matrix(_OP, "weight", weight.shape)
        check_float_dtype(_OP, "out_dtype", out_dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.out_dtype = out_dtype
        self._format, self._block = weight.format, weight.block
        self._fields = tuple(weight._tensors())
        self._hold(weight)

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
        check_device(_OP, values.device)
        rule = _auto.choose_scale_rule(find_format(op, format), scale_rule)
        weight = quantize(values, format, block=block, symmetric=symmetric, scale_rule=rule)
        return cls(weight, out_dtype=values.dtype).train(module.training)

    @property
    def weight(self) -> QuantizedTensor:
        parts = self._parts()
        parts["data"] = parts["data"].view(BY_NAME[self._format].data_dtype)
        return assemble(self._format, self._block, parts)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """`[..., embedding_dim]`. An index out of range is an error, as it is in torch."""
        parts = self._parts()
        if check_tensor(_OP, "input", input).dtype not in (torch.int32, torch.int64):
            raise ValueError(f"tightbit.{_OP}: input must be int32 or int64, got {input.dtype}")
        if input.device != parts["data"].device:
            raise ValueError(
                f"tightbit.{_OP}: input must be on {parts['data'].device}, got {input.device}"
            )
        parts["data"] = embedding(input, parts["data"])
        if "global_scale" in parts and parts["global_scale"].numel() != 1:
            parts["global_scale"] = embedding(input, parts["global_scale"])
        block = self._block
        if block != "tensor":
            rows, columns = extents_of(block)
            owners, block = input if rows == 1 else input // rows, block_of(1, columns)
            for name in ("scale", "zero_point"):
                if name in parts:
                    parts[name] = embedding(owners, parts[name])
        return assemble(self._format, block, parts).dequantize(self.out_dtype)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, format={self._format!r}, "
            f"block={self._block!r}, out_dtype={self.out_dtype}"
        )

    def _parts(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, f"_{name}") for name in self._fields}

    def _hold(self, weight: QuantizedTensor) -> None:
        """The codes are kept as bytes, since torch can neither gather nor pickle all FP8 types."""
        check_device(_OP, weight.device)
        parts = weight._tensors() | {"data": weight.data.view(torch.uint8)}
        for name, tensor in parts.items():
            self.register_buffer(f"_{name}", tensor.detach(), persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Embedding:
        """Behind `to`, `cuda`, `half` and the like."""
        weight = self.weight
        probe = fn(weight.data.new_empty(0, dtype=self.out_dtype))
        if probe.device != weight.device:
            check_device(_OP, probe.device)
            self._hold(weight.to(probe.device))
        self.out_dtype = probe.dtype
        self._apply_to_parameters(fn, recurse)
        return self

    def _entries(self) -> dict[str, torch.Tensor]:
        return _state.entries_of(self.weight)

    def _keys(self) -> list[str]:
        return _state.keys_of(self.weight)

    def _load(self, entries: dict[str, torch.Tensor]) -> None:
        held = self.weight
        stored = _state.weight_from(entries, held)._tensors()
        copies = {name: tensor.to(held.device, copy=True) for name, tensor in stored.items()}
        self._hold(assemble(self._format, self._block, copies))
