"""NVIDIA's ModelOpt. Its NVFP4 global scales multiply, unlike those of compressed-tensors."""

from tightbit.checkpoints._errors import CheckpointError, quote
from tightbit.checkpoints._layer import Layer, Rounding
from tightbit.checkpoints._readers.parts import Parts, Reader, fp8_weight, nvfp4_weight
from tightbit.checkpoints._settings import Settings

SETTINGS_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"


def _fp8(parts: Parts) -> Layer:
    weight = fp8_weight(parts, "weight_scale", "tensor")
    return Layer(weight, Rounding(weight.format, "tensor", parts.number("input_scale").item()))


def _fp8_rows(parts: Parts) -> Layer:
    weight = fp8_weight(parts, "weight_scale", "row")
    return Layer(weight, Rounding(weight.format, "row"))


def _nvfp4_weights(parts: Parts) -> Layer:
    return Layer(nvfp4_weight(parts, "weight", parts.number("weight_scale_2")))


def _nvfp4(parts: Parts) -> Layer:
    rounding = Rounding("nvfp4", scale=parts.number("input_scale").item())
    return Layer(_nvfp4_weights(parts).weight, rounding)


_ALGORITHMS: dict[str, Reader] = {
    "FP8": _fp8,
    "FP8_PER_CHANNEL_PER_TOKEN": _fp8_rows,
    "NVFP4": _nvfp4,
    "W4A16_NVFP4": _nvfp4_weights,
}


def reader(settings: Settings) -> Reader:
    algorithm = settings.choice("quant_algo", [*_ALGORITHMS, _MIXED])
    if algorithm != _MIXED:
        return _ALGORITHMS[algorithm]
    layers = settings.section("quantized_layers")

    def read(parts: Parts) -> Layer:
        if not layers.has(parts.module):
            raise CheckpointError(
                f"{quote(parts.module)} is quantized, but {quote(settings.file)} does not say how"
            )
        return _ALGORITHMS[layers.section(parts.module).choice("quant_algo", _ALGORITHMS)](parts)

    return read
