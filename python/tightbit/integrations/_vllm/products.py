"""What a layer of vLLM's runs. It needs no vLLM, and holds only plain tensors for its compiler."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tightbit._core.packed import PackedWeight
from tightbit._functional.linear import linear
from tightbit._native.linear import run_linear
from tightbit.nn import Linear


class Product(torch.nn.Module):
    """The product of `layer`, with a bias that comes with each call.

    Args:
        columns: Those of the input that it takes, if not all.
    """

    def __init__(self, layer: Linear, columns: Tensor | None = None) -> None:
        super().__init__()
        storage = layer._weight._storage
        assert isinstance(storage.weight, PackedWeight)
        self.out_features = layer.out_features
        self.layout = storage.weight._layout
        self.activations, self.block = storage.activations, storage.block
        self.round_weights = layer.round_weights
        call = storage.calls.get(layer.round_weights)
        self.descriptor = None if call is None else call[1]
        scale = None if storage.activations is None else storage.scale
        self.register_buffer("packed", storage.weight._buffer, persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # As attributes these are slow to find.
        packed, scale, columns = (self._buffers[name] for name in ("packed", "scale", "columns"))
        assert packed is not None
        if columns is not None:
            x = x.index_select(-1, columns)
        if self.descriptor is not None:
            return run_linear(x, packed, self.descriptor, bias, scale)
        return linear(
            x,
            PackedWeight(packed, self.layout),
            bias,
            activations=self.activations,
            activation_block=self.block,
            activation_scale=scale,
            round_weights=self.round_weights,
        )

    def extra_repr(self) -> str:
        """All that a compiled graph holds as constants."""
        return f"{self.layout}, {self.activations}, {self.block}, {self.round_weights}"


class FloatProduct(torch.nn.Module):
    """For the rows of a fused layer that are not quantized."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features = len(weight)
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, bias)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}"


class SideBySide(torch.nn.Module):
    """A fused layer whose parts differ in their schemes."""

    def __init__(self, parts: Sequence[Product | FloatProduct]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)
        self.widths = [part.out_features for part in parts]

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        biases = [None] * len(self.widths) if bias is None else bias.split(self.widths)
        return torch.cat([part(x, own) for part, own in zip(self.parts, biases, strict=True)], -1)


class Gathering(torch.nn.Module):
    """A column order spreads a rank's blocks over the inputs of all ranks."""

    def __init__(self, product: Product, gather: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.product, self.gather = product, gather

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = self.product(self.gather(x), bias)
        return out
