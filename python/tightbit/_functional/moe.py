"""The routed block of a mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from tightbit._core.checks import check_flags, check_float_dtype, check_rows, check_tensor
from tightbit._core.packed import Weight
from tightbit._functional.activation import Activation, ActivationLike, as_activation
from tightbit._functional.grouped import Projection, as_projection
from tightbit._functional.operands import has_column_order
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.formats import Block
from tightbit._native.invariance import elementwise
from tightbit._native.library import ops, typed

Stack = Weight | Tensor
GroupedProduct = Projection | Callable[[Tensor, Tensor, torch.dtype], Tensor]
"""Takes sorted rows, the groups' ends, and the dtype of its result."""

_OP = "moe"
_INDEX_DTYPES = (torch.int32, torch.int64)


def moe(
    x: Tensor,
    gate_up: Stack | tuple[Stack, Stack],
    down: Stack,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: ActivationLike = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weights_input: bool = False,
    activations: str | None = None,
    activation_block: Block | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For each token, the sum of `weight * down[id](activation(gate_up[id](x)))` over its slots.

    Slots are added in their order, in float32. An id that names no expert adds nothing, and a
    repeated one counts twice.

    Args:
        x: `[..., H]` floats.
        gate_up: `[E, 2 * I, H]`, or `[E, I, H]` without a gate, or a pair of gate and up. As with
            `down`, a QuantizedTensor is packed anew by each call, so give a PackedWeight.
        down: `[E, N, I]`.
        ids: `[..., k]` int32 or int64.
        weights: `[..., k]` floats, which need not sum to 1.
        activation: An `Activation`, the name of its function, or any function from the first
            product's rows to the second's.
        gate_up_bias, down_bias: `[E, 2 * I]` and `[E, N]` floats.
        expert_map: int32 or int64: for each id, its place in the stacks, or -1.
        weights_input: Whether the weights multiply each expert's input in place of its output.
        activations, activation_block: As for `grouped_linear`, in both products.
        out_dtype: float32, float16 or bfloat16. By default that of `x`.
    """
    check_flags(_OP, weights_input=weights_input)
    stacks: Sequence[Stack] = gate_up if isinstance(gate_up, (tuple, list)) else (gate_up,)
    if len(stacks) not in (1, 2):
        raise ValueError(f"tightbit.{_OP}: gate_up must be one stack or two, got {len(stacks)}")
    biases: Sequence[Tensor | None] = [gate_up_bias] * len(stacks)
    if gate_up_bias is not None and len(stacks) == 2:
        biases = check_tensor(_OP, "gate_up_bias", gate_up_bias).tensor_split(2, -1)
    first = [
        as_projection(_OP, "gate_up", stack, bias, activations, activation_block)
        for stack, bias in zip(stacks, biases, strict=True)
    ]
    second = as_projection(_OP, "down", down, down_bias, activations, activation_block)
    activate = as_activation(_OP, activation)
    routing = (ids, weights, expert_map, weights_input)
    return run_moe(x, first, activate, second, second.w.shape[0], *routing, out_dtype)


def run_moe(
    x: Tensor,
    first: Sequence[GroupedProduct],
    activate: Callable[[Tensor], Tensor],
    second: GroupedProduct,
    experts: int,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    weights_input: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """In one op where that gives the same, and otherwise step by step."""
    for name, tensor in (("x", x), ("ids", ids), ("weights", weights)):
        check_tensor(_OP, name, tensor)
    if expert_map is not None:
        check_tensor(_OP, "expert_map", expert_map)
    if weights.dtype == torch.float64:
        weights = weights.float()
    tokens = x.shape[:-1]
    if x.dim() != 2:
        _check_routing(x, ids, weights, expert_map)
        x, ids, weights = (t.unsqueeze(0).flatten(end_dim=-2) for t in (x, ids, weights))
    gate_up = first[0]
    out: Tensor
    if (
        len(first) == 1
        and isinstance(gate_up, Projection)
        and isinstance(second, Projection)
        and type(activate) is Activation
        and not (has_column_order(gate_up.w) or has_column_order(second.w))
        and not may_be_differentiated(x, weights, gate_up.bias, second.bias)
    ):
        stacks = (
            *(gate_up.w._buffer, gate_up.descriptor()),
            *(second.w._buffer, second.descriptor(out_dtype)),
        )
        block = activate._descriptor + (" weights_input=1" if weights_input else "")
        biases = (gate_up.bias, second.bias)
        try:
            out = ops.moe.default(x, *stacks, ids, weights, block, *biases, expert_map)
        except RuntimeError as error:
            raise typed(error) from None
    else:
        _check_routing(x, ids, weights, expert_map)
        check_float_dtype(_OP, "out_dtype", out_dtype or x.dtype)
        places = _places(ids, expert_map, experts)
        sums = _unfused(x, first, activate, second, experts, places, weights, weights_input)
        out = sums.to(out_dtype or x.dtype)
    return out if len(tokens) == 1 else out.view(*tokens, out.shape[-1])


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> None:
    """For calls that the op does not see as they were given."""
    check_rows(_OP, "x", x)
    check_rows(_OP, "weights", weights)
    if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"tightbit.{_OP}: ids and weights must have one shape, with a row for each token of x "
            f"{list(x.shape)}, got {list(ids.shape)} and {list(weights.shape)}"
        )
    if expert_map is not None and expert_map.dim() != 1:
        raise ValueError(f"tightbit.{_OP}: expert_map must have 1 axis, got {expert_map.dim()}")
    for name, tensor in (("ids", ids), ("expert_map", expert_map), ("weights", weights)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"tightbit.{_OP}: {name} must be on {x.device}, got {tensor.device}")
        if tensor is not None and name != "weights" and tensor.dtype not in _INDEX_DTYPES:
            raise ValueError(f"tightbit.{_OP}: {name} must be int32 or int64, got {tensor.dtype}")


def _places(ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """Each slot's place in the stacks, or `experts` if it has none."""

    def within(indexes: Tensor, count: int) -> Tensor:
        return indexes.where((indexes >= 0) & (indexes < count), count)

    if expert_map is not None:
        ids = pad(expert_map, (0, 1), value=-1)[within(ids, expert_map.shape[0])]
    return within(ids, experts).long()


def _unfused(
    x: Tensor,
    first: Sequence[GroupedProduct],
    activate: Callable[[Tensor], Tensor],
    second: GroupedProduct,
    experts: int,
    places: Tensor,
    weights: Tensor,
    weights_input: bool,
) -> Tensor:
    """The float32 sums. `embedding` gathers rows, since its derivative sums in a fixed order."""
    tokens, slots = places.shape
    sorted_places, pair_of_row = places.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_places, torch.arange(experts, device=x.device), right=True)
    factors = weights.float().where(places < experts, 0)
    rows = embedding(pair_of_row // max(slots, 1), x)
    if weights_input:
        rows = (rows * embedding(pair_of_row, factors.reshape(-1, 1))).to(x.dtype)
    # A model's own function expects the model's dtype.
    dtype = torch.float32 if type(activate) is Activation else x.dtype
    projected = [product(rows, ends, dtype) for product in first]
    hidden = elementwise(
        activate, projected[0] if len(first) == 1 else _joined(projected, activate)
    )
    results = second(hidden.to(x.dtype), ends, torch.float32)
    results = embedding(pair_of_row.argsort().view(tokens, slots), results)
    if not weights_input:
        results = results * factors.unsqueeze(-1)
    return sum(results.unbind(1), results.new_zeros(tokens, results.shape[-1]))


def _joined(projected: list[Tensor], activate: Callable[[Tensor], Tensor]) -> Tensor:
    gate, up = projected
    if gate.shape != up.shape or (
        isinstance(activate, Activation) and activate.gate != "first_half"
    ):
        raise ValueError(
            f"tightbit.{_OP}: a separate gate and up must be equally wide, under an activation "
            f"with gate='first_half', got {gate.shape[1]} and {up.shape[1]} rows under {activate}"
        )
    return torch.cat(projected, -1)
