"""One projection of every expert, on a packed stack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import check_floats, check_tensor
from tightbit._core.packed import PackedWeight, Weight, quantized_of
from tightbit._core.stacks import stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.auto import AUTO
from tightbit._functional.grouped import Projection
from tightbit._functional.quantize import quantize
from tightbit._native.formats import BY_NAME, Block, block_of, extents_of, find_format
from tightbit._native.grouped import group_of_each_row
from tightbit.nn import _defaults
from tightbit.nn._arguments import checked_activations, checked_operands
from tightbit.nn._autocast import autocast
from tightbit.nn._module import QuantizedModule
from tightbit.nn._storage import Request, Storage
from tightbit.nn._weight import QuantizedWeight

_OP = "nn.GroupedLinear"


class GroupedLinear(QuantizedModule):
    """`tightbit.grouped_linear` as a layer. It moves, saves and loads as `Linear` does.

    Args:
        weight: `[num_experts, out_features, in_features]`.
        bias: `[num_experts, out_features]` floats, on the weight's device.
        activations, activation_block, dtype: As for `Linear`, but no two rows may share a scale.
    """

    _op = _OP
    weight: QuantizedWeight
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = AUTO,
        activation_block: Block | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        advice = ". For floats, use from_float()"
        standard, bias, dtype = checked_operands(_OP, weight, bias, dtype, advice, axes=3)
        self._adopt(standard, dtype, True, activations, activation_block)
        self.register_parameter("bias", bias)

    @classmethod
    def _holding(
        cls, weight: QuantizedTensor, dtype: torch.dtype, packs: bool, **options: Any
    ) -> GroupedLinear:
        """As `Linear._holding`, with the nearest to its options that experts can take."""
        layer, taken = cls.__new__(cls), options_for_experts(options)
        layer._adopt(weight, dtype, packs, taken["activations"], taken["activation_block"])
        layer.register_parameter("bias", None)
        return layer

    def _adopt(
        self,
        weight: QuantizedTensor,
        dtype: torch.dtype,
        packs: bool,
        activations: str | None,
        block: object,
    ) -> None:
        checked, _ = checked_activations(_OP, activations, block, None, weight)
        has_global_scale = activations in BY_NAME and BY_NAME[activations].has_global_scale
        if has_global_scale or (checked is not None and extents_of(checked)[0] != 1):
            raise ValueError(
                f"tightbit.{_OP}: each row of activations must have scales of its own, got "
                f"activations={activations!r} and activation_block={block!r}"
            )
        self._start(Storage.of(weight, Request(activations, checked), None, packs), dtype)
        self.num_experts, self.out_features, self.in_features = weight.shape

    def _options(self) -> dict[str, Any]:
        """Those that it was made with, unless they are the defaults."""
        activations, block = self._weight._storage.request or Request()
        given = {} if activations == AUTO else {"activations": activations}
        return given | ({} if block is None else {"activation_block": block})

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        format: str,
        *,
        bias: Tensor | None = None,
        block: Block | None = None,
        symmetric: bool = True,
        scale_rule: str | None = None,
        activations: str | None = AUTO,
        activation_block: Block | None = None,
    ) -> GroupedLinear:
        """Quantize `[E, N, K]` floats, each expert on its own. The options are `Linear`'s."""
        op = f"{_OP}.from_float"
        check_floats(op, "weight", weight)
        if weight.dim() != 3 or len(weight) == 0:
            raise ValueError(
                f"tightbit.{op}: weight must be 3-D, with at least one expert, got shape "
                f"{list(weight.shape)}"
            )
        rule = _defaults.choose_scale_rule(find_format(op, format), scale_rule)
        matrices = (
            quantize(matrix, format, block=block, symmetric=symmetric, scale_rule=rule)
            for matrix in weight.detach()
        )
        return cls(
            stack(matrices, len(weight)),
            bias,
            activations=activations,
            activation_block=activation_block,
            dtype=weight.dtype,
        )

    @property
    def activations(self) -> str | None:
        return self._weight._activations[0]

    @property
    def activation_block(self) -> Block | None:
        return self._weight._activations[1]

    def forward(
        self, input: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        x = autocast(check_tensor(_OP, "input", input))
        check_tensor(_OP, "offsets", offsets)
        if (projection := self._projection()) is not None:
            return projection(x, offsets, out_dtype)
        # A parametrization or `functional_call` has put other values in its place, or it is meta.
        weight, bias = self.weight, self.bias
        if weight.element_size() == 1 and type(weight) is not QuantizedWeight:
            raise ValueError(f"tightbit.{_OP}: weight holds bare codes: use load_state_dict")
        out = x.new_zeros(len(x), self.out_features, dtype=out_dtype)
        groups = group_of_each_row(offsets, len(x))
        for expert in range(0 if x.is_meta and weight.is_meta else self.num_experts):
            rows = groups == expert
            operands = (x[rows], weight[expert], None if bias is None else bias[expert])
            out[rows] = torch.nn.functional.linear(*operands).to(out.dtype)
        return out

    def _projection(self) -> Projection | None:
        """None unless it holds a packed weight."""
        weight = self._parameters.get("weight")
        if type(weight) is not QuantizedWeight:
            return None
        packed = quantized_of(weight)
        if not isinstance(packed, PackedWeight):
            return None
        return Projection(packed, self.bias, *weight._activations)

    def extra_repr(self) -> str:
        sizes = (
            f"num_experts={self.num_experts}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )
        if not isinstance(weight := self._parameters.get("weight"), QuantizedWeight):
            return sizes
        return (
            f"{sizes}, format={weight.format!r}, block={weight.block!r}, "
            f"activations={self.activations!r}"
        )


def options_for_experts(options: Mapping[str, Any]) -> dict[str, Any]:
    """From those of `Linear`. No scale may span rows, so the result is never less exact."""
    activations, block = options.get("activations", AUTO), options.get("activation_block")
    if activations in BY_NAME and BY_NAME[activations].has_global_scale:
        activations = block = None
    elif block is not None:
        block = block_of(1, extents_of(block)[1])
    return {"activations": activations, "activation_block": block}
