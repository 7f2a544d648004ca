"""Quantized weights as the tensors and settings of compressed-tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tightbit._core.file_errors import FileError, quote
from tightbit._core.rows import with_block
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import WHOLE, Block, block_of, extents_of
from tightbit.checkpoints._layer import InputActivations
from tightbit.checkpoints.conventions.parts import paired

_ELEMENTS = {
    "fp8_e4m3": ("float", 8),
    "int8": ("int", 8),
    "int4": ("int", 4),
    "nvfp4": ("float", 4),
    "mxfp4": ("float", 4),
    "mxfp8": ("float", 8),
}
FORMATS = tuple(_ELEMENTS)
"""Those that the container can hold."""

_FIXED_LAYOUTS = {
    "int4": "pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8", "mxfp8": "torch.uint8"}
_LONE_SCALES = ("weight_global_scale", "input_global_scale", "input_scale")


class Scheme(NamedTuple):
    """All that the settings say of a layer."""

    format: str
    block: Block
    is_symmetric: bool
    input_block: Block | None
    """None if only the weight is quantized. Otherwise the input is, to the same format."""
    has_input_scale: bool

    @property
    def layout(self) -> str:
        """Engines look among the packed integers for all INT8 but the plainest W8A8."""
        if self.format == "int8":
            is_plain = self.is_symmetric and isinstance(self.block, str)
            is_plain = is_plain and isinstance(self.input_block, str)
            return "int-quantized" if is_plain or self.input_block == "tensor" else "pack-quantized"
        fp8 = "naive-quantized" if self.input_block is None else "float-quantized"
        return _FIXED_LAYOUTS.get(self.format, fp8)

    @property
    def foreign_to_vllm(self) -> str | None:
        """What vLLM's own methods have no scheme for, in words. No equal form has one."""
        rows, columns = extents_of(self.block)
        if self.format == "fp8_e4m3" and not isinstance(self.block, str):
            if rows != columns:
                return f"FP8 in blocks of {rows}x{columns}"
            return "FP8 in blocks, under a static input scale" if self.has_input_scale else None
        if self.format == "int8" and self.input_block == "tensor":
            if not self.has_input_scale:
                return "INT8 under one dynamic scale for the whole input"
            if not (self.is_symmetric and isinstance(self.block, str)):
                return "INT8 with zero points or groups, under a static input scale"
        return None

    @property
    def foreign_to_vllms_experts(self) -> str | None:
        """Likewise. It has fewer schemes for them."""
        if self.format == "fp8_e4m3" and self.input_block is None:
            return "FP8 experts unless their activations are 'fp8_e4m3' too"
        if self.format == "fp8_e4m3" and self.block == "row" and self.input_block != "row":
            return "FP8 experts by row, unless their inputs are scaled by row too"
        is_plain = self.is_symmetric and self.block == self.input_block == "row"
        if self.format == "int8" and self.input_block is not None and not is_plain:
            return "INT8 experts with zero points or groups, under INT8 activations"
        return None


def can_hold(w: QuantizedTensor) -> bool:
    """Whether the container has a place for each of its tensors."""
    if w.format not in _ELEMENTS or w.column_order is not None:
        return False
    if w.zero_point is not None:
        lowest, highest = (0, 15) if w.format == "int4" else (-128, 127)
        if ((w.zero_point < lowest) | (w.zero_point > highest)).any():
            return False
    if w.global_scale is None:
        return True
    if w.format in ("mxfp4", "mxfp8"):
        return bool((w.global_scale == 1).all())
    has_row_blocks = w.format != "nvfp4" and extents_of(w.block)[0] == 1
    return has_row_blocks or len(w.global_scale.unique()) == 1


def scheme_of(
    format: str,
    block: Block,
    columns: int,
    is_symmetric: bool,
    activations: InputActivations | None,
) -> Scheme:
    scheme = _nearest_scheme(
        format, _whole_groups(block, columns), columns, is_symmetric, activations
    )
    if scheme.layout != "pack-quantized":
        return scheme
    # Engines take packed integers only with scales for each row, which repeats its block's.
    return scheme._replace(block=_whole_groups(block_of(1, extents_of(block)[1]), columns))


def _nearest_scheme(
    format: str,
    block: Block,
    columns: int,
    is_symmetric: bool,
    activations: InputActivations | None,
) -> Scheme:
    if activations is None or activations.format != format or format == "int4":
        return Scheme(format, block, is_symmetric, None, False)
    is_static = activations.scale is not None
    if format in _SCALE_DTYPES:
        # Engines cannot quantize to NVFP4 without a calibrated global scale.
        return Scheme(
            format, block, True, None if format == "nvfp4" and not is_static else block, is_static
        )
    rows, width = extents_of(activations.block or (1, extents_of(block)[1]))
    input_block: Block = (1, width) if width != WHOLE and columns % width == 0 else "row"
    if is_static or rows == WHOLE:
        input_block = "tensor"
    return Scheme(format, block, is_symmetric, input_block, is_static)


def _whole_groups(block: Block, columns: int) -> Block:
    """The container has no partial groups. Smaller ones, with repeated scales, lose nothing."""
    rows, width = extents_of(block)
    if rows != 1 or width == WHOLE:
        return block
    return "row" if width > columns else (1, math.gcd(width, columns))


def tensors_of(
    name: str, w: QuantizedTensor, scheme: Scheme, activations: InputActivations | None = None
) -> dict[str, Tensor]:
    """The tensors of the layer of this name, but for its bias."""
    parts = _float_parts(w) if w.format in _SCALE_DTYPES else _scaled_parts(w, scheme)
    if activations is not None and scheme.has_input_scale:
        scale = torch.tensor([activations.scale], dtype=torch.float32)
        parts |= (
            {"input_global_scale": 1 / scale} if w.format == "nvfp4" else {"input_scale": scale}
        )
    for part in _LONE_SCALES:
        if part in parts and not 0 < parts[part].item() < math.inf:
            raise FileError(
                f"{quote(f'{name}.{part}')} must be finite and positive, got {parts[part].item()}"
            )
    return {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}


def _float_parts(w: QuantizedTensor) -> dict[str, Tensor]:
    """NVFP4 and MX, whose scales are bytes."""
    assert w.scale is not None
    factors = torch.ones(1) if w.global_scale is None else w.global_scale.flatten()[:1]
    if w.format != "nvfp4":
        return {
            "weight" if w.format == "mxfp8" else "weight_packed": w.data,
            "weight_scale": w.scale,
        }
    return {
        "weight_packed": w.data,
        "weight_scale": w.scale.view(torch.float8_e4m3fn),
        "weight_global_scale": 1 / factors.float(),
    }


def _scaled_parts(w: QuantizedTensor, scheme: Scheme) -> dict[str, Tensor]:
    """FP8 and integers."""
    w = with_block(w, scheme.block)
    assert w.scale is not None
    scale = w.scale
    if w.global_scale is not None:
        has_row_blocks = extents_of(scheme.block)[0] == 1
        scale = scale.float() * (w.global_scale if has_row_blocks else w.global_scale[:1])
    parts = {"weight_scale": scale.reshape(1) if scheme.block == "tensor" else scale}
    is_packed, bits = scheme.layout == "pack-quantized", _ELEMENTS[w.format][1]
    if is_packed:
        unsigned = w.data if bits == 4 else w.data.view(torch.uint8) ^ 0x80
        parts |= {"weight_packed": _words(unsigned), "weight_shape": torch.tensor(w.shape)}
    else:
        parts["weight"] = w.data
    if w.zero_point is not None:
        half = 2 ** (bits - 1)
        signed = w.zero_point.int() - (half if bits == 4 else 0)
        parts["weight_zero_point"] = signed.to(torch.int8).view_as(parts["weight_scale"])
        if is_packed:
            fields = pad((signed + half).to(torch.uint8).T, (0, -len(signed) % (32 // bits)))
            parts["weight_zero_point"] = _words(paired(fields) if bits == 4 else fields).T
    return parts


def _words(rows: Tensor) -> Tensor:
    """Rows of bytes as rows of int32, padded with zeros."""
    padded = rows if rows.shape[1] % 4 == 0 else pad(rows, (0, -rows.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(rows), -1)


def settings_of(
    schemes: Mapping[str, Scheme], float_layers: list[str], experts: Scheme | None = None
) -> dict[str, Any]:
    """The `quantization_config`. A layer may be listed under several spellings of its name.

    transformers drops the global scales of the NVFP4 `experts` that it stacks, and gives noise.
    Their group therefore names no layout: compressed-tensors infers it, and transformers stops.
    """
    unnamed = experts if experts is not None and experts.format == "nvfp4" else None
    layers: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        layers[scheme].append(name)
    groups = [
        {
            "targets": ["Linear"] if len(layers) == 1 else names,
            "weights": _args(s.format, s.block, "channel", s.is_symmetric, dynamic=False),
            "input_activations": _input_args(s),
            "output_activations": None,
            "format": None if s == unnamed else s.layout,
        }
        for s, names in layers.items()
    ]
    layouts = {scheme.layout for scheme in layers}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision"
        if len(layouts) > 1 or unnamed
        else next(iter(layouts), "dense"),
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": float_layers,
        "kv_cache_scheme": None,
    }


def _input_args(scheme: Scheme) -> dict[str, Any] | None:
    if scheme.input_block is None:
        return None
    dynamic = "local" if scheme.format == "nvfp4" else not scheme.has_input_scale
    return _args(scheme.format, scheme.input_block, "token", True, dynamic=dynamic)


def _args(
    format: str, block: Block, row: str, is_symmetric: bool, dynamic: bool | str
) -> dict[str, Any]:
    kind, bits = _ELEMENTS[format]
    args: dict[str, Any] = {"type": kind, "num_bits": bits, "symmetric": is_symmetric}
    args["dynamic"] = dynamic
    if isinstance(block, str):
        args["strategy"] = row if block == "row" else block
    elif block[0] > 1:
        args |= {"strategy": "block", "block_structure": list(block)}
    else:
        args |= {
            "strategy": "tensor_group" if format == "nvfp4" else "group",
            "group_size": block[1],
        }
    if format in _SCALE_DTYPES:
        args["scale_dtype"] = _SCALE_DTYPES[format]
    return args
