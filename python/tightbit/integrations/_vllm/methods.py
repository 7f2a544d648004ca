"""vLLM's quantization methods for a linear layer and for a layer's experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from tightbit._core.file_errors import FileError, quote
from tightbit._core.packed import quantized_of
from tightbit.integrations._vllm.packing import pack_slot
from tightbit.integrations._vllm.stand_ins import FLOATS, UNWRITTEN, Slot, StandIn
from tightbit.integrations._vllm.stored_model import StoredModel
from tightbit.nn import GroupedLinear

_READ_BY_IDENTITY = "kv_b_proj"
"""Latent attention multiplies by an identity matrix for its values, which a static scale clips."""


class TightbitLinearMethod(LinearMethodBase):
    """Whether a layer is quantized shows only as it is loaded, between `open` and `close`."""

    layouts = ""
    """All that a compiled graph knows of the packed weight."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        # A model that sees floats here may decide to multiply by them itself.
        weight = Parameter(torch.zeros(1, dtype=torch.uint8).expand(shape), requires_grad=False)
        vars(weight).update(attributes, input_dim=1, output_dim=0)
        layer.register_parameter("weight", weight)
        self._slot = Slot(shape, params_dtype, weight.device)

    def open(self, layer: Any) -> None:
        weight = Parameter(StandIn(self._slot, self._slot.dtype), requires_grad=False)
        vars(weight).update(vars(layer.weight))
        if isinstance(layer, LinearBase) and (padding := getattr(layer, "padding_size", 0)):
            weight[-padding:].zero_()
        layer.weight = weight

    def close(self, layer: Any, name: str, options: Mapping[str, Any]) -> None:
        slot = self._slot
        del self._slot
        if (slot.owners == UNWRITTEN).any():
            raise FileError(f"vLLM's model took too few rows for {quote(name)} from the checkpoint")
        if slot.floats is not None and (slot.owners == FLOATS).all():
            is_linear = isinstance(layer, LinearBase)
            layer.quant_method = (
                UnquantizedLinearMethod() if is_linear else UnquantizedEmbeddingMethod()
            )
            layer.weight = Parameter(slot.floats, requires_grad=False)
            return
        if name.endswith(_READ_BY_IDENTITY):
            options = {**options, "activations": None, "activation_block": None}
        gather = tensor_model_parallel_all_gather if isinstance(layer, RowParallelLinear) else None
        layer.product = pack_slot(slot, options, gather)
        self.layouts = repr(layer.product)
        # vLLM asks it for the layer's device.
        empty = torch.empty(0, dtype=torch.uint8, device=slot.device)
        layer.weight = Parameter(empty, requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = layer._modules["product"].forward(x, bias)
        return out


class TightbitExpertsMethod(FusedMoEMethodBase):
    """vLLM routes, and adds up the ranks' results. Its own loader never sees these experts."""

    def __init__(self, moe: Any, path: str) -> None:
        super().__init__(moe)
        self.path = path

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any, **options: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        """`load` makes them."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That is for vLLM's own kernels."""

    def load(self, layer: Any, stored: StoredModel) -> None:
        count = stored.experts[self.path].num_experts
        places = [*range(self.moe.num_experts)]
        if layer.expert_map is not None:
            places = layer.expert_map.tolist()
        if len(places) != count:
            raise FileError(f"{quote(self.path)} has {count} experts, but vLLM wants {len(places)}")
        self.experts = stored.read_experts(self.path, places, self.moe.tp_rank, self.moe.tp_size)
        self.experts.weights_input = layer.apply_router_weight_on_input
        stacks = (each for each in self.experts.children() if isinstance(each, GroupedLinear))
        self.layouts = repr([(each, quantized_of(each.weight)._layout) for each in stacks])  # type: ignore[union-attr]

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any
    ) -> Tensor:
        out: Tensor = self.experts(x, topk_ids, topk_weights)
        return out
