"""How a model is cut for tensor parallelism. Each rank holds plain local tensors.

A column layer has some of the weight's rows, and gives those outputs. A row layer has the matching
columns, and the ranks' products are added. The table and the head are cut along the vocabulary.
Quantized experts are dealt out whole.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.tensor import QuantizedTensor
from tightbit.checkpoints._parallel_layers import ColumnShard, ExpertsShard, RowShard, TableShard
from tightbit.checkpoints._skeleton import Model
from tightbit.nn._float_experts import FloatExperts
from tightbit.nn._float_layers import is_plain_embedding

Role = Literal["column", "row", "table", "head"]

_ROLES: dict[str, Role | None] = {
    "colwise": "column",
    "rowwise": "row",
    "replicated_with_grad_allreduce": None,
    "embedding_rowwise": None,
}


class Plan:
    """How a model is cut over a mesh, from the plan in its configuration.

    Args:
        experts: The quantized ones. They are most of a model, so with them any plan will do.
    """

    def __init__(self, model: Model, mesh: Any, experts: Mapping[str, FloatExperts]) -> None:
        self._group = mesh.get_group()
        self._rank, self._size = mesh.get_local_rank(), mesh.size()
        self._roles: dict[str, Role] = {}
        self._counts = {name: floats.num_experts for name, floats in experts.items()}
        for name, count in self._counts.items():
            if count < self._size:
                raise FileError(f"{quote(name)} has {count} experts, for {self._size} ranks")
        styles = getattr(model.config, "base_model_tp_plan", None) or {}
        if (obstacle := self._obstacle(model, styles)) is not None:
            if not experts:
                raise FileError(obstacle)
            return
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        cuts_words = is_plain_embedding(table) and table.num_embeddings % self._size == 0
        for name, module in model.named_modules():
            inner = name.removeprefix(f"{model.base_model_prefix}.")
            style = next((s for pattern, s in styles.items() if fnmatchcase(inner, pattern)), "")
            role = _ROLES.get(style)
            if cuts_words and module in (table, head):
                role = "table" if module is table else "head"
            if role is not None:
                self._roles[name] = role

    def _obstacle(self, model: Model, styles: Mapping[str, str]) -> str | None:
        if not styles or not set(styles.values()) <= set(_ROLES):
            return f"device_mesh needs a model with Llama's layers, got a {type(model).__name__}"
        for key in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(model.config, key, None) or self._size) % self._size != 0:
                return f"{key} must divide among {self._size} ranks, got {heads}"
        return None

    def own_experts(self, module: str) -> range:
        count = self._counts[module]
        return range(count * self._rank // self._size, count * (self._rank + 1) // self._size)

    def cuts(self, key: str) -> bool:
        return key.rpartition(".")[0] in self._roles

    def cut_floats(self, key: str, values: Tensor) -> Tensor:
        module, _, part = key.rpartition(".")
        role = self._roles[module]
        if role == "row" and part == "bias":
            return values
        dim = 1 if role == "row" else 0
        if values.shape[dim] % self._size != 0:
            raise FileError(
                f"{quote(key)} must divide among {self._size} ranks along axis {dim}, got shape "
                f"{list(values.shape)}"
            )
        part_of_rank: Tensor = values.chunk(self._size, dim)[self._rank]
        return part_of_rank.clone(memory_format=torch.contiguous_format)

    def cut_weight(self, module: str, w: QuantizedTensor) -> tuple[QuantizedTensor, Tensor | None]:
        """This rank's shard and, if they are scattered, the input columns that it reads."""
        role, columns = self._roles.get(module), None
        if role is None:
            return w, None
        if role == "row" and w.column_order is not None:
            columns = w.column_order.chunk(self._size)[self._rank].clone()
            w = w._with({"column_order": None})
        try:
            return w.shard(1 if role == "row" else 0, self._rank, self._size), columns
        except ValueError as error:
            reason = str(error).removeprefix("tightbit.shard: ")
            raise FileError(f"cannot shard {quote(module)}: {reason}") from None

    def connect(self, model: Model, columns: dict[str, Tensor]) -> None:
        """Make the layers, which hold their shards by now, communicate."""
        for name in self._counts:
            model.set_submodule(name, ExpertsShard(model.get_submodule(name), self._group))
        for name, role in self._roles.items():
            module = model.get_submodule(name)
            if role == "table":
                module.num_embeddings = module.weight.shape[0]
                if getattr(module, "padding_idx", None) is not None:
                    module.padding_idx = None
                model.set_submodule(name, TableShard(module, self._group))
                continue
            module.out_features, module.in_features = module.weight.shape
            if role == "row":
                model.set_submodule(name, RowShard(module, self._group, columns.get(name)))
            else:
                model.set_submodule(name, ColumnShard(module, self._group, role == "head"))
