"""NVIDIA's ModelOpt. Its NVFP4 global scales multiply, unlike those of compressed-tensors."""

from tightbit._core.settings import Settings
from tightbit.checkpoints._layer import InputActivations, Layer
from tightbit.checkpoints.conventions.parts import (
    SKIP_LISTS,
    Parts,
    Reader,
    fp8_weight,
    nvfp4_weight,
    unlisted,
)

SETTINGS_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_HARMLESS = (
    *("quant_method", "quant_library", "producer", "packed_modules_mapping"),
    # They say again, in the terms of compressed-tensors, what the algorithm does.
    *("config_groups", "group_size"),
    # The cache stays in floats.
    *("kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quantized_layers"),
    *("kv_cache_schema_version", "kv_cache_deployment_supported"),
)


def _fp8(parts: Parts) -> Layer:
    weight = fp8_weight(parts, "weight_scale", "tensor")
    return Layer(
        weight, InputActivations(weight.format, "tensor", parts.input_scale("input_scale"))
    )


def _fp8_rows(parts: Parts) -> Layer:
    # A stack's first axis counts as its channels, which leaves each expert one scale.
    has_one = parts.is_expert and parts.header("weight_scale").shape == ()
    weight = fp8_weight(parts, "weight_scale", "tensor" if has_one else "row")
    return Layer(weight, InputActivations(weight.format, "row"))


def _nvfp4_weights(parts: Parts) -> Layer:
    return Layer(nvfp4_weight(parts, "weight", parts.number("weight_scale_2")))


def _nvfp4(parts: Parts) -> Layer:
    activations = InputActivations("nvfp4", scale=parts.input_scale("input_scale"))
    return Layer(_nvfp4_weights(parts).weight, activations)


_ALGORITHMS: dict[str, Reader] = {
    "FP8": _fp8,
    "FP8_PER_CHANNEL_PER_TOKEN": _fp8_rows,
    "NVFP4": _nvfp4,
    "W4A16_NVFP4": _nvfp4_weights,
}


def reader(settings: Settings) -> Reader:
    is_mixed = settings.choice("quant_algo", [*_ALGORITHMS, _MIXED]) == _MIXED
    default = None if is_mixed else _algorithm(settings)
    layers: dict[str, Reader] = {}
    if is_mixed or settings.has("quantized_layers"):
        listed = settings.section("quantized_layers")
        for name in filter(listed.has, listed.values):
            layer = listed.section(name)
            layers[name] = _algorithm(layer)
            layer.finish("group_size")
    settings.finish(*SKIP_LISTS, *_HARMLESS)

    def read(parts: Parts) -> Layer:
        algorithm = next((layers[name] for name in parts.names if name in layers), default)
        if algorithm is None:
            raise unlisted(parts, settings.file)
        return algorithm(parts)

    return read


def _algorithm(settings: Settings) -> Reader:
    name = settings.choice("quant_algo", _ALGORITHMS)
    if name.endswith("NVFP4"):
        settings.choice("group_size", [16], 16)
    return _ALGORITHMS[name]
