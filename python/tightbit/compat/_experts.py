"""vLLM's `fused_experts`, on `moe`."""

from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import check_companion, check_tensor
from tightbit._core.packed import PackedWeight, Weight
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.activation import Activation
from tightbit._functional.moe import moe
from tightbit._native.formats import Block, block_of, extents_of, scale_shape
from tightbit.compat import _common

_OP = "compat.vllm.fused_experts"
_GATED = {name: Activation(name) for name in ("silu", "gelu", "gelu_tanh")}
_ACTIVATIONS = {
    **_GATED,
    **{f"{name}_no_mul": Activation(name, gate=None) for name in (*_GATED, "relu2")},
    "swigluoai": Activation(gate="even_rows", alpha=1.702, limit=7, up_offset=1),
    "swiglustep": Activation(limit=7, limits_result=True),
}
_SCHEMES = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
_FP8_W8A8, _INT8_W8A8, _INT8_W8A16, _INT4_W4A16 = _SCHEMES
_UNSIGNED_ZERO = 128


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor | PackedWeight,
    w2: Tensor | PackedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """The routed block, for `[M, H]` floats and `[M, k]` weights and ids.

    Args:
        w1, w2: The codes of gate and up, and of down, which each call packs anew. A `PackedWeight`
            in their place brings its own scales, and is used as it is.
        activation: vLLM's `MoEActivation`, or its value.
        global_num_experts: The length of `expert_map`, or -1.
        quant_config: vLLM's `FusedMoEQuantConfig`, or any object with the attributes that apply.
    """
    name = getattr(activation, "value", activation)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise ValueError(
            f"tightbit.{_OP}: activation must be one of {', '.join(_ACTIVATIONS)}, got {name!r}"
        )
    schemes = [each for each in _SCHEMES if getattr(quant_config, each, False)]
    if len(schemes) != 1:
        raise ValueError(
            f"tightbit.{_OP}: quant_config must set one of {', '.join(_SCHEMES)}, got "
            f"{schemes or 'none'}"
        )
    if expert_map is not None and global_num_experts != -1:
        check_tensor(_OP, "expert_map", expert_map)
        _common.check_count(_OP, "expert_map", expert_map, [global_num_experts])
    biases = [getattr(quant_config, f"{w}_bias", None) for w in ("w1", "w2")]
    if apply_router_weight_on_input and biases[0] is not None:
        raise ValueError(f"tightbit.{_OP}: w1_bias cannot go with apply_router_weight_on_input")
    gate_up, down = (
        _stack("w1", w1, schemes[0], quant_config),
        _stack("w2", w2, schemes[0], quant_config),
    )
    rounds = schemes[0] in (_FP8_W8A8, _INT8_W8A8)
    return moe(
        hidden_states,
        gate_up,
        down,
        topk_ids,
        topk_weights,
        activation=_ACTIVATIONS[name],
        gate_up_bias=biases[0],
        down_bias=biases[1],
        expert_map=expert_map,
        weights_input=apply_router_weight_on_input,
        activations=gate_up.format if rounds else None,
        activation_block=block_of(1, extents_of(gate_up.block)[1]) if rounds else None,
    )


def _stack(name: str, given: Tensor | PackedWeight, scheme: str, config: Any) -> Weight:
    if isinstance(given, PackedWeight):
        return given
    codes = check_tensor(_OP, name, given)
    if codes.dim() != 3:
        raise ValueError(f"tightbit.{_OP}: {name} must be 3-D, got shape {list(codes.shape)}")
    count, rows, columns = codes.shape
    shape = (count, rows, columns * (2 if scheme == _INT4_W4A16 else 1))
    block = _block(getattr(config, "block_shape", None))
    scale = check_tensor(_OP, f"{name}_scale", getattr(config, f"{name}_scale", None))
    if block == "row" and scale.numel() == count:
        scale = scale.reshape(count, 1).expand(count, rows)
    table = scale_shape(shape, extents_of(block))
    scale = _shaped(f"{name}_scale", scale, table)
    zeros = getattr(config, f"{name}_zp", None)
    if scheme in (_FP8_W8A8, _INT8_W8A8) or (scheme == _INT8_W8A16 and block == "row"):
        if zeros is not None:
            raise ValueError(f"tightbit.{_OP}: {name}_zp needs groups, and inputs in floats")
        allowed = _common.FP8_CODES if scheme == _FP8_W8A8 else _common.INT8_CODES
        format = _common.format_of(_OP, name, codes.dtype, allowed).name
        return QuantizedTensor(format, shape, codes, scale.float(), block=block)
    check_companion(_OP, name, codes, torch.uint8, codes.device)
    if zeros is not None:
        zeros = check_companion(_OP, f"{name}_zp", zeros, torch.uint8, codes.device)
        if scheme == _INT4_W4A16:
            # Two rows share a byte, the even one low.
            pairs = _shaped(f"{name}_zp", zeros, [count, rows // 2, table[2]])
            zeros = torch.stack([pairs & 15, pairs >> 4], 2)
        zeros = _shaped(f"{name}_zp", zeros, table)
    if scheme == _INT4_W4A16:
        return QuantizedTensor("int4", shape, codes, scale, zero_point=zeros, block=block)
    signed = (codes ^ _UNSIGNED_ZERO).view(torch.int8)
    zeros = None if zeros is None else zeros.int() - _UNSIGNED_ZERO
    return QuantizedTensor("int8", shape, signed, scale.float(), zero_point=zeros, block=block)


def _block(block_shape: Any) -> Block:
    """Groups within a row are `[0, size]`."""
    if block_shape is None:
        return "row"
    is_pair = isinstance(block_shape, (tuple, list)) and len(block_shape) == 2
    if not is_pair or not all(isinstance(n, int) and n >= 0 for n in block_shape):
        raise ValueError(f"tightbit.{_OP}: block_shape must be two sizes, got {block_shape!r}")
    return block_of(max(block_shape[0], 1), block_shape[1])


def _shaped(name: str, table: Tensor, shape: list[int]) -> Tensor:
    """Callers differ in the axes of length one that they keep."""
    if table.numel() != torch.Size(shape).numel() or (table.dim() == 3 and [*table.shape] != shape):
        raise ValueError(f"tightbit.{_OP}: {name} must have shape {shape}, got {list(table.shape)}")
    return table.reshape(shape)
