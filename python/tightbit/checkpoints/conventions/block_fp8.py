"""The method "fp8": one scale for a block, a row or a tensor.

Despite its name, `weight_scale_inv` multiplies. Only GPTQModel's divides.
"""

from tightbit._core.settings import Settings
from tightbit._native.formats import Block
from tightbit.checkpoints._layer import InputActivations, Layer
from tightbit.checkpoints.conventions.parts import Parts, Reader, fp8_weight
from tightbit.checkpoints.conventions.shared_settings import (
    ACTIVATION_DETAILS,
    HARMLESS,
    with_rules,
)

_RESTATED = (
    *("fmt", "format", "checkpoint_format", "data_type", "bits", "pack_dtype", "group_size", "sym"),
    *("act_bits", *ACTIVATION_DETAILS),
)
"""What the codes' dtype, the block and `activation_scheme` say already."""


def reader(settings: Settings) -> Reader:
    if settings.has("extra_config"):
        # AutoRound's exceptions. Those that are not in floats fail the checks of their tensors.
        layers = settings.section("extra_config")
        for name in layers.values:
            layers.section(name).finish(*_RESTATED)
    return with_rules(settings, _reader)


def _reader(settings: Settings) -> Reader:
    settings.choice("method", ["fp8"], "fp8")
    settings.choice("bits", [8], 8)
    settings.choice("weight_scale_semantics", ["inverse"], "inverse")
    divides = settings.has("weight_scale_semantics") or settings.has("weight_scale_method")
    has_exponents = settings.choice("scale_fmt", ["float", "float32", "ue8m0"], "float") == "ue8m0"
    take = Parts.divisors if divides else Parts.exponents if has_exponents else Parts.scales
    block = _block(settings, "row" if divides else "tensor")
    is_static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    is_weight_only = divides and not settings.has("activation_scheme")
    x_block: Block = "row" if isinstance(block, str) else (1, block[1])
    if settings.get("act_per_tensor", bool, False):
        x_block = "tensor"
    settings.finish("weight_block_size", "extra_config", "expert_dtype", *_RESTATED, *HARMLESS)

    def read(parts: Parts) -> Layer:
        is_inv = "weight_scale_inv" in parts or (block != "tensor" and "weight_scale" not in parts)
        part = "weight_scale_inv" if is_inv or divides else "weight_scale"
        weight = fp8_weight(parts, part, block, take)
        if not is_static:
            return Layer(
                weight, None if is_weight_only else InputActivations(weight.format, x_block)
            )
        scale = parts.input_scale(
            "activation_scale" if "activation_scale" in parts else "input_scale"
        )
        return Layer(weight, InputActivations(weight.format, "tensor", scale))

    return read


def _block(settings: Settings, default: str) -> Block:
    if settings.get("weight_per_tensor", bool, False):
        default = "tensor"
    elif settings.has("weight_block_size"):
        default = "block"
    method = settings.choice("weight_scale_method", ["tensor", "row", "block"], default)
    if method == "block":
        return settings.pair("weight_block_size")
    return "row" if method == "row" else "tensor"
