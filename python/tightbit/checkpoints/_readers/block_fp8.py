"""The method "fp8": DeepSeek's and Qwen's blocks, or one scale for a tensor.

Despite its name, `weight_scale_inv` multiplies.
"""

from tightbit._formats import Block
from tightbit.checkpoints._layer import Layer, Rounding
from tightbit.checkpoints._readers.parts import Parts, Reader, fp8_weight
from tightbit.checkpoints._settings import Settings


def reader(settings: Settings) -> Reader:
    is_static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    block: Block = "tensor"
    x_block: Block = "row"
    if settings.has("weight_block_size"):
        block = settings.pair("weight_block_size")
        x_block = (1, block[1])

    def read(parts: Parts) -> Layer:
        is_inv = "weight_scale_inv" in parts or (block != "tensor" and "weight_scale" not in parts)
        weight = fp8_weight(parts, "weight_scale_inv" if is_inv else "weight_scale", block)
        if not is_static:
            return Layer(weight, Rounding(weight.format, x_block))
        scale = parts.number("activation_scale" if "activation_scale" in parts else "input_scale")
        return Layer(weight, Rounding(weight.format, "tensor", scale.item()))

    return read
