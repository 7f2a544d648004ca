"""Gives PEFT floats for the modules that it trains whole, such as a classifier's head."""

import copy
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

from tightbit.integrations._imports import wrap
from tightbit.nn import Embedding, Linear
from tightbit.nn._float_layers import TABLE_SCALE
from tightbit.nn._offload import fetch
from tightbit.nn._weight import has_quantized_weights


def install(module: ModuleType) -> None:
    wrap(module.ModulesToSaveWrapper, "update", _update)


def _update(original: Any, self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    is_copied = adapter_name not in self.modules_to_save and not kwargs.get("tied_module")
    if is_copied and has_quantized_weights(self.original_module):
        layers = (m for m in self.original_module.modules() if isinstance(m, (Linear, Embedding)))
        floats = {id(layer): _in_floats(layer) for layer in layers}
        self.modules_to_save[adapter_name] = copy.deepcopy(self.original_module, floats)
    return original(self, adapter_name, *args, **kwargs)


def _scaled(table: Module, inputs: Any, rows: torch.Tensor) -> torch.Tensor:
    return rows * table.get_buffer(TABLE_SCALE).to(rows.dtype)


def _in_floats(layer: Linear | Embedding) -> Module:
    """Of the class that it replaced, so that the adapter also fits the original model."""
    values = fetch(layer, "weight").clone()
    if isinstance(layer, Embedding):
        table = torch.nn.Embedding(len(values), values.shape[1], layer.padding_idx, _weight=values)
        if (scale := layer._buffers.get(TABLE_SCALE)) is not None:
            table.register_buffer(TABLE_SCALE, scale.clone(), persistent=False)
            table.register_forward_hook(_scaled)
        return table
    plain: Any
    with torch.device("meta"):
        if hasattr(layer, "nf"):
            from transformers import Conv1D

            plain, values = Conv1D(layer.out_features, layer.in_features), values.T.contiguous()
        else:
            plain = torch.nn.Linear(layer.in_features, layer.out_features)
    plain.weight = torch.nn.Parameter(values)
    plain.bias = None if layer.bias is None else torch.nn.Parameter(fetch(layer, "bias").clone())
    return plain.train(layer.training)  # type: ignore[no-any-return]
