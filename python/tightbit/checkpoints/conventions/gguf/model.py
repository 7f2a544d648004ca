"""GGUF models, with their tensors under the names that transformers uses."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch

from tightbit._core.file_errors import FileError, quote
from tightbit._core.settings import Settings
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._layer import Checkpoint, Entry, InputActivations, Layer
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._scales import check_scales
from tightbit.checkpoints.conventions.gguf.config import model_config, optional_biases
from tightbit.checkpoints.conventions.gguf.file import FLOAT_TYPES, GgufTensor, read_header
from tightbit.checkpoints.conventions.gguf.mixtures import arrange_floats
from tightbit.checkpoints.conventions.gguf.names import model_key, norm_offset, permuted_heads
from tightbit.checkpoints.conventions.gguf.rope import rope_tensors

_FP4 = ("mxfp4", "nvfp4")
_MXFP4_BYTES = 17
_GLOBAL_SCALES = ("scale", "input_scale")


def open_gguf(location: Location, file: str) -> Checkpoint:
    require_extra("gguf")
    keys, tensors = _read_splits(location, file)
    config = model_config(keys, tensors)
    model_type, entries = config["model_type"], {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        weight = tensors.get(f"{module}.weight")
        is_scale = part in _GLOBAL_SCALES and weight and weight.type == "nvfp4"
        if is_scale or name in rope_tensors(keys.get("general.architecture", str).lower()):
            continue
        key = model_key(name, model_type)
        # llama.cpp would use it, or refuse it too.
        if key == name or key in entries:
            raise FileError(f"{quote(name)} is unused: the model has no such tensor")
        _check_type(tensor)
        read = partial(_read, tensor, permuted_heads(name, config), tensors)
        if offset := norm_offset(name, model_type):
            read = partial(_less, read, offset)
        shape = tensor.shape if tensor.type in FLOAT_TYPES else None
        entries[key] = Entry(name, tensor.path.name, tensor.nbytes, shape, read)
    arrange_floats(entries, model_type)
    for module in optional_biases(config):
        for name, tensor in tensors.items():
            bias = name.removesuffix("weight") + "bias"
            if name.endswith(f".{module}.weight") and bias not in tensors:
                zeros = partial(torch.zeros, tensor.shape[0])
                entry = Entry(bias, tensor.path.name, 0, tensor.shape[:1], zeros)
                entries[model_key(bias, model_type)] = entry
    return Checkpoint("gguf", config, entries)


def _read_splits(location: Location, file: str) -> tuple[Settings, dict[str, GgufTensor]]:
    keys, found = read_header(location.file(file))
    count = keys.get("split.count", int, 1)
    if count > 1:
        ending = f"-of-{count:05}.gguf"
        stem = file.removesuffix(f"00001{ending}")
        if stem == file:
            raise FileError(
                f"{quote(file)} is one of {count} files: give the one named *-00001{ending}"
            )
        for number in range(2, count + 1):
            found += read_header(location.file(f"{stem}{number:05}{ending}"))[1]
    tensors: dict[str, GgufTensor] = {}
    for tensor in found:
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise FileError(f"{quote(tensor.name)} is in {quote(file)} twice")
    keys.choice("split.tensors.count", [len(tensors)], len(tensors))
    return keys, tensors


def _check_type(tensor: GgufTensor) -> None:
    if tensor.type in FLOAT_TYPES:
        return
    if tensor.type not in BY_NAME:
        raise FileError(
            f"{quote(tensor.name)} has the GGUF type {tensor.type.upper()}, which is not supported"
        )
    axes, noun = (3, "stack") if tensor.name.endswith("_exps.weight") else (2, "matrix")
    if len(tensor.shape) != axes:
        raise FileError(
            f"{quote(tensor.name)} must be a {noun} to be quantized, got shape {list(tensor.shape)}"
        )


def _read(
    tensor: GgufTensor, heads: int | None, tensors: Mapping[str, GgufTensor]
) -> torch.Tensor | Layer:
    data = tensor.read_bytes()
    if tensor.type in FLOAT_TYPES:
        data = data.view(FLOAT_TYPES[tensor.type])
    if heads is not None:
        if len(data) % (2 * heads) != 0:
            raise FileError(
                f"{quote(tensor.name)} must have the rows of {heads} heads, got {len(data)}"
            )
        data = data.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    if tensor.type in FLOAT_TYPES:
        return data
    if tensor.type not in _FP4:
        weight = QuantizedTensor.from_gguf(data, tensor.type)
        check_scales(tensor.name, weight)
        return Layer(weight)
    module = tensor.name.rpartition(".")[0]
    scale = _numbers(tensors.get(f"{module}.scale"), tensor.shape[:-2])
    # The inputs of experts get dynamic scales.
    x_scale = _numbers(tensors.get(f"{module}.input_scale")) if data.dim() == 2 else None
    weight = QuantizedTensor.from_gguf(data, tensor.type, global_scale=scale)
    if tensor.type == "mxfp4" and (data[..., ::_MXFP4_BYTES] == 0xFF).any():
        raise FileError(f"{quote(tensor.name)} must have finite scales, got 2^128")
    return Layer(
        weight, None if x_scale is None else InputActivations("nvfp4", scale=x_scale.item())
    )


def _less(read: Callable[[], torch.Tensor | Layer], offset: int) -> torch.Tensor | Layer:
    values = read()
    return values.float() - offset if isinstance(values, torch.Tensor) else values


def _numbers(tensor: GgufTensor | None, experts: tuple[int, ...] = ()) -> torch.Tensor | None:
    """A global scale for a matrix, or for each one of a stack."""
    if tensor is None:
        return None
    if tensor.type in FLOAT_TYPES:
        values = tensor.read_bytes().view(FLOAT_TYPES[tensor.type]).float()
        if values.numel() == math.prod(experts) and (values.isfinite() & (values > 0)).all():
            return values.view(*experts, 1, 1)
    each = " for each expert" if experts else ""
    raise FileError(f"{quote(tensor.name)} must be one finite, positive number{each}")
