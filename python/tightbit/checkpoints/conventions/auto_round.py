"""AutoRound's own method. Its layers have the tensors of GPTQ, AWQ or compressed-tensors.

`extra_config` overrides the scheme of single layers, by name or by a regular expression.
"""

import re
from functools import partial

from tightbit._core.file_errors import blaming, quote
from tightbit._core.settings import Settings
from tightbit._native.formats import Block
from tightbit.checkpoints._layer import InputActivations, Layer
from tightbit.checkpoints.conventions import awq, gptq
from tightbit.checkpoints.conventions.parts import (
    Parts,
    Reader,
    fp8_weight,
    mx_weight,
    nvfp4_weight,
)
from tightbit.checkpoints.conventions.shared_settings import ACTIVATION_DETAILS, HARMLESS

_EXTRA = "extra_config"
_ZEROS: dict[str, gptq.Zeros] = {
    "auto_round": "plain",
    "auto_round:gptqmodel": "plain",
    "auto_round:auto_gptq": "borrowing",
}
"""By each `packing_format` that has GPTQ's layout."""
_AWQ = "auto_round:auto_awq"
_MX = ("mx_fp", "mx_fp_rceil", "mx_fp4", "mx_fp4e2m1", "mx_fp8", "mx_fp8e4m3")
_NVFP4 = ("nv_fp", "nv_fp4", "nv_fp4_with_static_gs")
_FP8 = ("fp", "fp8", "fp8_e4m3", "fp8_e5m2")
_LEAST_FLOAT_BITS = 16


def reader(settings: Settings) -> Reader:
    extra = settings.section(_EXTRA) if settings.has(_EXTRA) else Settings({}, settings.file)
    default, by_name, by_pattern = _reader(settings), {}, []
    for key in extra.values:
        own = extra.section(key).over(settings)
        # Entries for layers in floats have no say, as with any skip list.
        by_name[key] = _reader(own) if own.count("bits") < _LEAST_FLOAT_BITS else default
        if not re.fullmatch(r"[\w.]+", key):
            with blaming(f"{quote(key)} in {quote(extra.file)} is no regular expression"):
                by_pattern.append((re.compile(key), by_name[key]))

    def read(parts: Parts) -> Layer:
        named = [by_name[name] for name in parts.names if name in by_name]
        matching = (each for pattern, each in by_pattern if any(map(pattern.search, parts.names)))
        return (named[0] if named else next(matching, default))(parts)

    return read


def _reader(settings: Settings) -> Reader:
    kind = settings.choice("data_type", (*gptq.INTEGERS, *_MX, *_NVFP4, *_FP8), "int")
    read = _integers(settings) if kind in gptq.INTEGERS else _floats(settings, kind)
    # The stored zero points apply, whatever `sym` says.
    settings.finish("sym", _EXTRA, *HARMLESS, *ACTIVATION_DETAILS)
    return read


def _integers(settings: Settings) -> Reader:
    packing = settings.choice("packing_format", (*_ZEROS, _AWQ))
    bits = settings.choice("bits", [4] if packing == _AWQ else gptq.BITS)
    block = gptq.group_block(settings, "auto-round")
    if packing == _AWQ:
        return partial(awq.read_layer, block=block)
    return partial(gptq.read_layer, bits=bits, block=block, zeros=_ZEROS[packing])


def _floats(settings: Settings, kind: str) -> Reader:
    if kind in _FP8:
        return _fp8(settings)
    settings.choice("packing_format", ["auto_round:llm_compressor"])
    bits = settings.choice("bits", [4] if kind in _NVFP4 else [4, 8])
    settings.choice("group_size", [16 if kind in _NVFP4 else 32])
    input_bits = settings.choice("act_bits", [*([4] if kind in _NVFP4 else [4, 8]), 16, 32], 16)
    has_inputs = input_bits < _LEAST_FLOAT_BITS
    if has_inputs:
        settings.choice("act_data_type", _NVFP4 if kind in _NVFP4 else _MX, kind)

    def read_mx(parts: Parts) -> Layer:
        weight = mx_weight(parts, f"mxfp{bits}", "weight_packed" if bits == 4 else "weight")
        return Layer(weight, InputActivations(f"mxfp{input_bits}") if has_inputs else None)

    def read_nvfp4(parts: Parts) -> Layer:
        weight = nvfp4_weight(
            parts, "weight_packed", parts.number("weight_global_scale", divides=True)
        )
        if not has_inputs:
            return Layer(weight)
        scale = parts.input_scale("input_global_scale", divides=True)
        return Layer(weight, InputActivations("nvfp4", scale=scale))

    return read_nvfp4 if kind in _NVFP4 else read_mx


def _fp8(settings: Settings) -> Reader:
    settings.choice("bits", [8])
    settings.choice("packing_format", ["auto_round:fp8_static", "auto_round:fp8"], "auto_round:fp8")
    # The codes' dtype and `act_dynamic` say these already.
    settings.choice("fmt", ["e4m3", "e5m2"], "e4m3")
    settings.choice("activation_scheme", ["static", "dynamic"], "static")
    block: Block = "row" if settings.choice("group_size", [-1, 0]) else "tensor"
    has_inputs = settings.choice("act_bits", [8, 16, 32], 16) < _LEAST_FLOAT_BITS
    if has_inputs:
        settings.choice("act_dynamic", [False])
        settings.choice("act_group_size", [0])

    def read(parts: Parts) -> Layer:
        weight = fp8_weight(parts, "weight_scale", block)
        if not has_inputs:
            return Layer(weight)
        return Layer(
            weight, InputActivations(weight.format, "tensor", parts.input_scale("input_scale"))
        )

    return read
