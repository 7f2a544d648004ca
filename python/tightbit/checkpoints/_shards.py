"""The safetensors files of a checkpoint."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._notes import read_notes

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"
NAMED_WEIGHTS = "transformers_weights"
"""The key by which a configuration names another file in the place of those."""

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
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "C64": "complex64",
    "BOOL": "bool",
}


class Stored(NamedTuple):
    """A tensor in a file, whose header safetensors has checked against the file's size."""

    name: str
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    handle: Any
    notes: Mapping[str, Any]
    """What tightbit wrote into the file's header: see `_notes`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        with blaming(f"cannot read {quote(self.name)} from {quote(self.file)}"):
            tensor: torch.Tensor = self.handle.get_tensor(self.name)
        return tensor

    def read_at(self, index: int) -> torch.Tensor:
        with blaming(f"cannot read {quote(self.name)} from {quote(self.file)}"):
            tensor: torch.Tensor = self.handle.get_slice(self.name)[index]
        return tensor


def open_shards(location: Location, config: Settings) -> dict[str, Stored]:
    files, listed = _file_names(location, config)
    tensors = open_files((file, location.file(file)) for file in files)
    for name, file in listed.items():
        if name not in tensors:
            raise FileError(f"{quote(name)} is missing: the index puts it in {quote(file)}")
    if not tensors:
        raise FileError(f"{quote(location.name)} holds no tensors")
    return tensors


def open_files(files: Iterable[tuple[str, Path]]) -> dict[str, Stored]:
    """Each has a name for messages, and a path."""
    from safetensors import safe_open

    tensors: dict[str, Stored] = {}
    for file, path in files:
        with blaming(f"{quote(str(path))} is truncated or damaged"):
            # The pages of a mapped file would stay resident beside the weights packed from them.
            handle: Any = safe_open(path, "pt", backend="pread")
            notes = read_notes(handle.metadata())
        for name in handle.offset_keys():
            if name in tensors:
                raise FileError(
                    f"{quote(name)} is in both {quote(tensors[name].file)} and {quote(file)}"
                )
            header = handle.get_slice(name)
            if (dtype := header.get_dtype()) not in _DTYPES:
                raise FileError(f"{quote(name)} has the unsupported dtype {dtype}")
            shape = tuple(header.get_shape())
            tensors[name] = Stored(name, file, getattr(torch, _DTYPES[dtype]), shape, handle, notes)
    return tensors


def in_memory(state: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
    """For tensors that another library has read."""
    handle = SimpleNamespace(get_tensor=lambda name: state[name].clone(), get_slice=state.get)
    return {
        name: Stored(name, "the state_dict", tensor.dtype, tuple(tensor.shape), handle, {})
        for name, tensor in state.items()
    }


def _file_names(location: Location, config: Settings) -> tuple[list[str], dict[str, str]]:
    """The files, and where the index says that each tensor is."""
    if config.has(NAMED_WEIGHTS):
        first = config.get(NAMED_WEIGHTS, str)
        if not first.endswith((SUFFIX, f"{SUFFIX}.index.json")):
            raise config.refusal(NAMED_WEIGHTS, f"a {SUFFIX} file or its index")
    else:
        first = next((name for name in (SINGLE, INDEX) if location.find(name)), "")
    if not first:
        raise FileError(
            f"{quote(location.name)} has neither {SINGLE} nor {INDEX}. Pickles are never read"
        )
    if first.endswith(SUFFIX):
        return [first], {}
    places = Settings.from_json(location.file(first)).section("weight_map")
    listed = {name: places.get(name, str) for name in places.values}
    for name, file in listed.items():
        if not file.endswith(SUFFIX):
            raise places.refusal(name, f"a {SUFFIX} file")
    return sorted(set(listed.values())), listed
