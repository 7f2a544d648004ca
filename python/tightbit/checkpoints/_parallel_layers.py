"""Layers that hold one rank's share of a weight, and do the communicating."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tightbit._functional.linear import linear
from tightbit.nn import Linear
from tightbit.nn._autocast import autocast


class Shard(torch.nn.Module):
    def __init__(self, local: Any, group: Any) -> None:
        super().__init__()
        self.local, self._group = local, group

    @property
    def weight(self) -> Any:
        return self.local.weight


class ColumnShard(Shard):
    def __init__(self, local: torch.nn.Module, group: Any, gathers: bool) -> None:
        super().__init__(local, group)
        self._gathers = gathers

    def forward(self, input: Tensor) -> Tensor:
        out: Tensor = self.local(_Share.apply(input, self._group) if input.requires_grad else input)
        return _Gather.apply(out, self._group) if self._gathers else out


class RowShard(Shard):
    """Partial sums travel in float32, and the bias is added once, after them."""

    _columns: Tensor | None

    def __init__(self, local: Any, group: Any, columns: Tensor | None) -> None:
        super().__init__(local, group)
        self.bias, local.bias = local.bias, None
        self.register_buffer("_columns", columns, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        x, local = input, self.local
        if self._columns is not None:
            whole = _Share.apply(_Gather.apply(x, self._group), self._group)
            x = whole.index_select(-1, self._columns)
        if isinstance(local, Linear):
            quantizes = local.activations is not None
            partial = linear(
                x,
                local.weight,
                activations=local.activations,
                activation_block=local.activation_block,
                activation_scale=local.activation_scale if quantizes else None,
                out_dtype=torch.float32,
            )
        else:
            partial = local(x).float()
        total: Tensor = _Sum.apply(partial, self._group)
        return (total if self.bias is None else total + self.bias).to(input.dtype)


class TableShard(Shard):
    def forward(self, input: Tensor) -> Tensor:
        rows = self.local.num_embeddings
        own = input - self._group.rank() * rows
        # An index beyond the whole table stays out of range on the first or the last rank.
        is_foreign = (own < 0) & (input >= 0) | (own >= rows) & (input < rows * self._group.size())
        found = self.local(own.masked_fill(is_foreign, 0)).masked_fill(is_foreign[..., None], 0)
        total: Tensor = _Sum.apply(found, self._group)
        return total


class ExpertsShard(Shard):
    """Every rank routes alike, and runs its own experts. Partial sums travel in float32."""

    takes_routing = True

    def forward(self, hidden_states: Tensor, *routing: Tensor) -> Tensor:
        inputs = (hidden_states, *routing)
        shared = (_Share.apply(x, self._group) if x.requires_grad else x for x in inputs)
        total: Tensor = _Sum.apply(self.local(*shared, out_dtype=torch.float32), self._group)
        return total.to(autocast(hidden_states).dtype)


def _summed(values: Tensor, group: Any) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    """Adds the ranks' parts. All go on with the same total, so each has its whole gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        return _summed(values, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Share(torch.autograd.Function):
    """Marks where the ranks start different work on the same values, so their gradients add."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


class _Gather(torch.autograd.Function):
    """Joins the ranks' parts along the last axis."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.rank, ctx.size = group.rank(), group.size()
        values = values.contiguous()
        parts = [torch.empty_like(values) for _ in range(ctx.size)]
        dist.all_gather(parts, values, group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.chunk(ctx.size, -1)[ctx.rank], None


def is_sharded(model: torch.nn.Module) -> bool:
    return any(isinstance(module, Shard) for module in model.modules())
