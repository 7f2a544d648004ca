"""compressed-tensors. Its NVFP4 global scales divide, and its packed integers are unsigned."""

import re
from typing import NamedTuple

import torch

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.settings import Settings
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME, Block, extents_of, scale_shape
from tightbit.checkpoints._layer import InputActivations, Layer
from tightbit.checkpoints.conventions.parts import (
    SKIP_LISTS,
    Parts,
    Reader,
    fp8_weight,
    int4_weight,
    mx_weight,
    nibbles,
    nvfp4_weight,
    unlisted,
)

_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")
_LAYOUTS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
_ORDERS = (False, "weight", "static", True, "group", "dynamic")
"""Of `actorder`. The first three leave the columns in place."""
_HARMLESS = (
    *("quant_method", "version", "provider", "quantization_status", "global_compression_ratio"),
    # Attention and its cache stay in floats.
    *("kv_cache_scheme", "attention_input_activations"),
    # How transformers is to run it.
    *("run_compressed", "dequantize", "use_optimized_inference"),
)
_HARMLESS_OF_ARGS = ("observer", "observer_kwargs", "zp_dtype", "group_size", "block_structure")
"""The last two count only under the strategies that take them."""
_HARMLESS_OF_SPARSITY = (
    *("targets", "ignore", "global_sparsity", "sparsity_structure", "registry_requires_subclass"),
)
_HARMLESS_OF_TRANSFORM = ("type", "randomize", "requires_grad", "head_dim", "precision")


class _Args(NamedTuple):
    """How one operand is quantized."""

    format: str
    block: Block
    is_symmetric: bool
    is_static: bool
    is_ordered: bool


class _Group(NamedTuple):
    targets: list[str]
    weights: _Args
    inputs: _Args | None


def reader(settings: Settings) -> Reader:
    settings.choice("format", _LAYOUTS, "dense")
    if settings.has("sparsity_config"):
        sparsity = settings.section("sparsity_config")
        sparsity.choice("format", ["dense"])
        sparsity.finish(*_HARMLESS_OF_SPARSITY)
    if settings.has("transform_config"):
        _check_transforms(settings.section("transform_config"))
    listed = Settings({}, settings.file)
    if settings.has("config_groups"):
        listed = settings.section("config_groups")
    schemes = map(listed.section, listed.values)
    groups = [group for group in map(_group, schemes) if group is not None]
    settings.finish(*SKIP_LISTS, *_HARMLESS)

    def read(parts: Parts) -> Layer:
        group = _group_of(parts, groups, settings.file)
        return Layer(_weight(parts, group.weights), _input_activations(parts, group.inputs))

    return read


def _check_transforms(transforms: Settings) -> None:
    """A rotation that is not folded into the weights would have to run with the model."""
    schemes = transforms.section("config_groups")
    transforms.finish()
    for scheme in map(schemes.section, schemes.values):
        for step in scheme.sections("apply", []):
            if step.values.get("location") not in ("weight_input", "weight_output"):
                raise scheme.refusal("apply", "transforms of weights alone")
            step.finish("targets", "location", "inverse", "ignore")
        scheme.finish(*_HARMLESS_OF_TRANSFORM)


def _group(scheme: Settings) -> _Group | None:
    """None if it leaves the weights in floats, as attention's does. Their inputs stay so too."""
    if not scheme.has("weights"):
        scheme.finish("targets", "format", "input_activations")
        return None
    scheme.choice("format", _LAYOUTS, "dense")
    inputs = scheme.section("input_activations") if scheme.has("input_activations") else None
    group = _Group(
        [str(target) for target in scheme.get("targets", list)],
        _args(scheme.section("weights")),
        None if inputs is None or inputs.count("num_bits", 8) > 8 else _args(inputs),
    )
    scheme.finish()
    return group


def _args(args: Settings) -> _Args:
    bits = args.choice("num_bits", [4, 8], 8)
    strategy = args.choice("strategy", _STRATEGIES)
    block: Block = "tensor" if strategy == "tensor" else "row"
    if strategy == "block":
        block = args.pair("block_structure")
    elif strategy.endswith("group"):
        block = (1, args.count("group_size"))
    has_byte_scales = args.get("scale_dtype", str, "").endswith("uint8")
    if args.choice("type", ["int", "float"], "int") == "int":
        format = f"int{bits}"
    elif bits == 4:
        format = "nvfp4" if args.choice("group_size", [16, 32]) == 16 else "mxfp4"
    else:
        format = "mxfp8" if block == (1, 32) and has_byte_scales else "fp8_e4m3"
    if has_byte_scales and not BY_NAME[format].has_e8m0_scales:
        raise args.refusal("scale_dtype", "a float dtype, except in MXFP4 and MXFP8")
    found = _Args(
        format,
        block,
        is_symmetric=args.get("symmetric", bool, True),
        is_static=args.choice("dynamic", [False, True, "local"], False) is not True,
        is_ordered=args.choice("actorder", _ORDERS, False) in _ORDERS[3:],
    )
    args.finish(*_HARMLESS_OF_ARGS)
    return found


def _group_of(parts: Parts, groups: list[_Group], file: str) -> _Group:
    """By name, else by pattern, else by class, as compressed-tensors has it.

    The skip list has no say: a layer's tensors show whether it is quantized.
    """
    if len(groups) == 1:
        return groups[0]
    targets = {target: group for group in groups for target in group.targets}
    patterns = sorted(target for target in targets if target.startswith("re:"))
    with blaming(f"{quote(file)} has a target that is no regular expression"):
        matching = [p for p in patterns if any(re.match(p[3:], name) for name in parts.names)]
    guess = "Embedding" if any("embed_tokens" in name for name in parts.names) else "Linear"
    for target in (*parts.names, *matching, *sorted(parts.classes or [guess])):
        if target in targets:
            return targets[target]
    raise unlisted(parts, file)


def _weight(parts: Parts, args: _Args) -> QuantizedTensor:
    if args.is_symmetric:
        _take_zeros(parts, "weight_zero_point")
    if args.format == "nvfp4":
        global_scale = parts.number("weight_global_scale", divides=True)
        return nvfp4_weight(parts, "weight_packed", global_scale)
    if args.format == "mxfp4":
        return mx_weight(parts, "mxfp4", "weight_packed")
    if args.format == "mxfp8":
        return mx_weight(parts, "mxfp8", "weight")
    if args.format == "fp8_e4m3":
        return fp8_weight(parts, "weight_scale", args.block)
    return _int4(parts, args) if args.format == "int4" else _int8(parts, args)


def _int4(parts: Parts, args: _Args) -> QuantizedTensor:
    data = _packed_bytes(parts, 4)
    shape = (data.shape[0], 2 * data.shape[1])
    scales = parts.scales("weight_scale", shape, args.block)
    zero_points = None if args.is_symmetric else _zero_points(parts, shape, args.block, 4) + 8
    if zero_points is not None:
        fits = (zero_points >= 0) & (zero_points < 16)
        parts.require("weight_zero_point", fits, zero_points - 8, "from -8 to 7")
        zero_points = zero_points.to(torch.uint8)
    groups = "weight_g_idx" if args.is_ordered or "weight_g_idx" in parts else None
    return int4_weight(parts, data, scales, zero_points, args.block, groups)


def _int8(parts: Parts, args: _Args) -> QuantizedTensor:
    if "weight_packed" in parts:
        codes = _packed_bytes(parts, 8).bitwise_xor_(0x80).view(torch.int8)
    else:
        codes = parts.matrix("weight", [torch.int8])
    scales = parts.scales("weight_scale", codes.shape, args.block).float()
    zero_points = None if args.is_symmetric else _zero_points(parts, codes.shape, args.block, 8)
    return QuantizedTensor(
        "int8", codes.shape, codes, scales, zero_point=zero_points, block=args.block
    )


def _packed_bytes(parts: Parts, bits: int) -> torch.Tensor:
    """The rows of int32 words, less their padding."""
    words = parts.matrix("weight_packed", [torch.int32])
    shape = parts.take("weight_shape", (2,), (torch.int64, torch.int32)).tolist()
    row_bits = shape[1] * bits
    if list(words.shape) != [shape[0], (row_bits + 31) // 32] or row_bits % 8 != 0:
        raise FileError(
            f"{parts.name('weight_packed')} must hold {shape} values of {bits} bits, as "
            f"weight_shape says, in whole bytes, got int32 of shape {list(words.shape)}"
        )
    return words.view(torch.uint8)[:, : row_bits // 8].contiguous()


def _zero_points(parts: Parts, shape: tuple[int, ...], block: Block, bits: int) -> torch.Tensor:
    """Signed, as int32. They are stored plain, or packed down the columns."""
    rows, columns = scale_shape(shape, extents_of(block))
    if parts.header("weight_zero_point").dtype != torch.int32:
        return parts.take("weight_zero_point", (rows, columns), [torch.int8]).int()
    words = parts.take("weight_zero_point", ((rows * bits + 31) // 32, columns), [torch.int32])
    words = words.T.flatten()
    fields = (nibbles(words) if bits == 4 else words.view(torch.uint8)).view(columns, -1)
    return fields[:, :rows].T.contiguous().int() - (1 << bits - 1)


def _input_activations(parts: Parts, args: _Args | None) -> InputActivations | None:
    if args is None:
        return None
    if args.format == "nvfp4":
        if not args.is_static:
            return InputActivations("nvfp4")
        return InputActivations(
            "nvfp4", scale=parts.input_scale("input_global_scale", divides=True)
        )
    if not args.is_static:
        return InputActivations(args.format, args.block)
    scale = parts.input_scale("input_scale")
    if args.is_symmetric:
        _take_zeros(parts, "input_zero_point")
        return InputActivations(args.format, "tensor", scale)
    # `linear` has no static zero points. Scales chosen for each token cover any range.
    parts.take("input_zero_point", (1,), (torch.int8, torch.int32))
    return InputActivations(args.format, "row")


def _take_zeros(parts: Parts, part: str) -> None:
    """Early releases stored the zero points of symmetric schemes."""
    if part in parts:
        stored = parts.header(part)
        values = parts.take(part, stored.shape or (1,), [stored.dtype]).float()
        parts.require(part, values == 0, values, "zero in a symmetric scheme")
