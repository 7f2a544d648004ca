"""A GGUF file's tensors, from a model's weights. Whole rows move, and no code or scale changes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.gguf_fp4 import join_blocks
from tightbit._core.tensor import GGUF_TYPES, QuantizedTensor
from tightbit.checkpoints._scales import check_scales
from tightbit.checkpoints.conventions.gguf.file import FLOAT_TYPES
from tightbit.checkpoints.conventions.gguf.names import (
    HEAD,
    TABLE,
    file_names,
    norm_offset,
    permuted_heads,
)
from tightbit.checkpoints.conventions.gguf.writer.config import Architecture

_F32 = "f32"
_TYPE_OF_DTYPE = {dtype: name for name, dtype in FLOAT_TYPES.items()}
_NVFP4_BLOCK = 64
_GATE_UP = ".experts.gate_up_proj"
_WITH_GLOBAL_SCALES = ("llama", "qwen3", "qwen3moe")
"""In other architectures, llama.cpp loads those of NVFP4, and leaves some out of its products."""


class Weight(NamedTuple):
    """A tensor of the model. Only `read` touches its values."""

    shape: tuple[int, ...]
    """As the model holds it, but `[E, N, K]` for a quantized stack."""
    kind: str | torch.dtype
    """Its format, or the dtype of its floats."""
    read: Callable[[], Tensor | QuantizedTensor]
    input_scale: float | None = None
    """The global scale of NVFP4 inputs."""


class Record(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]


class Source(NamedTuple):
    """The tensors of the file that one weight fills."""

    key: str
    records: list[Record]
    encode: Callable[[], Iterator[Tensor]]
    """Gives each record's data in turn."""


class _Part(NamedTuple):
    name: str
    rows: Tensor | None


def check_format(what: str, format: str) -> None:
    if format not in GGUF_TYPES:
        raise FileError(
            f"a GGUF file cannot hold {what}{format}: use one of {', '.join(GGUF_TYPES)}"
        )


def plan_tensors(architecture: Architecture, weights: Mapping[str, Weight]) -> list[Source]:
    """`weights` are by the keys of a causal language model. A tied head is not among them."""
    names = file_names(architecture.model_type, architecture.sizes["num_hidden_layers"])
    sources = [
        _source(architecture, key, weights[key], _parts(architecture, names, key, weights[key]))
        for key in sorted(weights, key=_in_running_order)
    ]
    for name, values in architecture.rope_tensors.items():
        table = Weight(tuple(values.shape), values.dtype, values.clone)
        sources.append(_source(architecture, name, table, [_Part(name, None)]))
    return sources


def _in_running_order(key: str) -> tuple[float, str]:
    if layer := re.search(r"\.(\d+)\.", key):
        return int(layer[1]), key
    return -1 if "embed" in key else math.inf, key


def _parts(
    architecture: Architecture, names: Mapping[str, str], key: str, weight: Weight
) -> list[_Part]:
    is_gpt_oss = architecture.family == "gpt-oss"
    if _GATE_UP in key:
        is_transposed = is_gpt_oss and not isinstance(weight.kind, str)
        rows = torch.arange(weight.shape[-1 if is_transposed else 1], device="cpu")
        halves = (rows[::2], rows[1::2]) if is_gpt_oss else rows.chunk(2)
        return [
            _Part(names[key.replace("gate_up_proj", role)], half)
            for role, half in zip(("gate_proj", "up_proj"), halves, strict=True)
        ]
    if key not in names:
        raise FileError(
            f"llama.cpp's {architecture.family} has no place for {quote(key)}: a GGUF file holds a "
            "causal language model"
        )
    if (heads := permuted_heads(names[key], architecture.sizes)) is not None:
        rows = torch.arange(weight.shape[0], device="cpu")
        return [_Part(names[key], rows.view(heads, 2, -1).mT.flatten())]
    if is_gpt_oss and names[key] == TABLE and architecture.is_tied:
        # It does not fall back to the table.
        return [_Part(TABLE, None), _Part(HEAD, None)]
    return [_Part(names[key], None)]


def _source(architecture: Architecture, key: str, weight: Weight, parts: list[_Part]) -> Source:
    first, shape = parts[0].name, list(weight.shape)
    is_matrix = len(shape) >= 2 and first.endswith(".weight")
    is_transposed = False
    if isinstance(kind := weight.kind, str):
        _check_quantized(architecture, key, first, weight)
    else:
        # llama.cpp takes norms, biases and routers only in float32.
        kind = _TYPE_OF_DTYPE.get(kind, _F32) if is_matrix and "gate_inp" not in first else _F32
        if is_transposed := architecture.family == "gpt-oss" and len(shape) == 3:
            shape[1:] = shape[2], shape[1]
    axis = -2 if is_matrix else -1
    has_input_scale = kind == "nvfp4" and weight.input_scale is not None
    records = []
    for name, rows in parts:
        shape[axis] = shape[axis] if rows is None else len(rows)
        records.append(Record(name, kind, tuple(shape)))
        for end in ["scale"] * (kind == "nvfp4") + ["input_scale"] * has_input_scale:
            records.append(Record(name.removesuffix("weight") + end, _F32, (*shape[:-2],) or (1,)))

    def encode() -> Iterator[Tensor]:
        values, scales = weight.read(), None
        if isinstance(values, QuantizedTensor):
            data, scales = _blocks(key, values.to("cpu"))
        else:
            data = (values.mT if is_transposed else values).to("cpu", FLOAT_TYPES[kind])
            if offset := norm_offset(first, architecture.model_type):
                data = data + offset
        for _, rows in parts:
            yield data if rows is None else data.index_select(axis, rows)
            if scales is not None:
                scale = _one_for_each_matrix(key, scales if rows is None else scales[..., rows])
                yield scale
                if has_input_scale:
                    yield torch.full_like(scale, weight.input_scale or 1)

    return Source(key, records, encode)


def _check_quantized(architecture: Architecture, key: str, name: str, weight: Weight) -> None:
    check_format(f"{quote(key)}, which is in ", str(weight.kind))
    if weight.kind != "nvfp4":
        return
    if weight.shape[-1] % _NVFP4_BLOCK != 0:
        raise FileError(
            f"{quote(key)} has rows of {weight.shape[-1]} values, and GGUF's NVFP4 needs a "
            f"multiple of {_NVFP4_BLOCK}: choose another format, or skip the layer"
        )
    # It scales an MLP's product after it has added the bias.
    is_biased = ".ffn_" in name and architecture.sizes.get("mlp_bias")
    if architecture.family not in _WITH_GLOBAL_SCALES or name == TABLE or is_biased:
        raise FileError(
            f"{quote(key)} cannot be in NVFP4: llama.cpp applies its global scales only in "
            f"{', '.join(_WITH_GLOBAL_SCALES)}, and not to the table or to an MLP with biases"
        )


def _blocks(key: str, w: QuantizedTensor) -> tuple[Tensor, Tensor | None]:
    """The bytes of its rows, and for NVFP4 each row's global scale."""
    check_scales(key, w)
    data = w.data if w.scale is None else join_blocks(w.format, w.data, w.scale)
    if w.format == "nvfp4":
        scale = torch.ones(1, device="cpu") if w.global_scale is None else w.global_scale
        return data, scale.expand(*w.shape[:-1], 1)[..., 0]
    if w.global_scale is not None:
        raise FileError(f"{quote(key)} has a global scale, which GGUF's {w.format} cannot hold")
    return data, None


def _one_for_each_matrix(key: str, scales: Tensor) -> Tensor:
    if not (scales == scales[..., :1]).all():
        raise FileError(f"{quote(key)} has several global scales, and GGUF has one for a matrix")
    return scales[..., 0].reshape(-1)
