"""The safetensors files of a checkpoint."""

import math
from typing import Any, NamedTuple

import torch

from tightbit.checkpoints._errors import CheckpointError, blaming, quote
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._settings import Settings

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}


class Stored(NamedTuple):
    """A tensor in a file, whose header safetensors has checked against the file's size."""

    name: str
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    handle: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        with blaming(f"cannot read {quote(self.name)} from {quote(self.file)}"):
            tensor: torch.Tensor = self.handle.get_tensor(self.name)
        return tensor


def open_shards(location: Location) -> dict[str, Stored]:
    from safetensors import safe_open

    files, listed = _file_names(location)
    tensors: dict[str, Stored] = {}
    for file in files:
        path = location.file(file)
        with blaming(f"{quote(str(path))} is truncated or damaged"):
            # The pages of a mapped file would stay resident beside the weights packed from them.
            handle: Any = safe_open(path, "pt", backend="pread")
        for name in handle.offset_keys():
            if name in tensors:
                raise CheckpointError(
                    f"{quote(name)} is in both {quote(tensors[name].file)} and {quote(file)}"
                )
            header = handle.get_slice(name)
            if (dtype := header.get_dtype()) not in _DTYPES:
                raise CheckpointError(f"{quote(name)} has the unsupported dtype {dtype}")
            shape = tuple(header.get_shape())
            tensors[name] = Stored(name, file, getattr(torch, _DTYPES[dtype]), shape, handle)
    for name, file in listed.items():
        if name not in tensors:
            raise CheckpointError(f"{quote(name)} is missing: the index puts it in {quote(file)}")
    if not tensors:
        raise CheckpointError(f"{quote(location.name)} holds no tensors")
    return tensors


def _file_names(location: Location) -> tuple[list[str], dict[str, str]]:
    """The files, and where the index says that each tensor is."""
    if location.find(SINGLE) is not None:
        return [SINGLE], {}
    index = location.find(INDEX)
    if index is None:
        raise CheckpointError(
            f"{quote(location.name)} has neither {SINGLE} nor {INDEX}. Pickles are never read"
        )
    places = Settings.from_json(index).section("weight_map")
    listed = {name: places.get(name, str) for name in places.values}
    for name, file in listed.items():
        if not file.endswith(SUFFIX):
            raise places.refusal(name, f"a {SUFFIX} file")
    return sorted(set(listed.values())), listed
