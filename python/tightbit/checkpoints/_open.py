"""Opens a checkpoint: finds its convention, and sorts its tensors into layers."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tightbit._core.file_errors import FileError, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints._errors import require_extra, short
from tightbit.checkpoints._layer import Cache, Checkpoint, Entry, Layer
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._notes import with_note
from tightbit.checkpoints._shards import NAMED_WEIGHTS, Stored, open_shards
from tightbit.checkpoints.conventions import (
    auto_round,
    awq,
    bitsandbytes,
    block_fp8,
    compressed_tensors,
    gate_and_up,
    gptq,
    modelopt,
    mxfp4,
    own,
    stacked,
    stacked_scales,
)
from tightbit.checkpoints.conventions.gguf.model import open_gguf
from tightbit.checkpoints.conventions.parts import Parts, Reader

SECTIONS = ("quantization_config", "compression_config")
_READERS: dict[str, Callable[[Settings], Reader]] = {
    "compressed-tensors": compressed_tensors.reader,
    "modelopt": modelopt.reader,
    "fp8": block_fp8.reader,
    "awq": awq.reader,
    "gptq": gptq.reader,
    "auto-round": auto_round.reader,
    "mxfp4": mxfp4.reader,
    bitsandbytes.METHOD: bitsandbytes.reader,
}
_METHODS = (*_READERS, own.METHOD)
_PACKED_CODES = ("weight_packed", "qweight")
LAYER_PARTS = ("weight_scale", "weight_global_scale", "weight_zero_point", "input_scale", "qzeros")
_BIASES = ("bias", "e_score_correction_bias")
"""The second is a router's."""
_CACHE_SETTINGS = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype")
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "k_zero_point", "v_zero_point")

FindFile = Callable[[str], Path | None]


def open_checkpoint(location: Location) -> Checkpoint:
    """Reads only settings, headers, and any scales of the key-value cache."""
    require_extra()
    if location.gguf is not None:
        return open_gguf(location, location.gguf)
    config = Settings.from_json(location.file(CONFIG))
    return sort_tensors(config, location.find, partial(open_shards, location, config))


def sort_tensors(
    config: Settings, find: FindFile, open_tensors: Callable[[], dict[str, Stored]]
) -> Checkpoint:
    """The settings are checked before any tensor's file is fetched."""
    method, settings = _find_method(config, find)
    reader = _READERS[method](settings) if method in _READERS else None
    cache = Cache({key: settings.values[key] for key in _CACHE_SETTINGS if settings.has(key)}, {})
    tensors = open_tensors()
    if method == "fp8":
        stacked_scales.move_beside_their_codes(tensors)
    entries = own.take_entries(settings, tensors) if method == own.METHOD else {}
    entries |= {} if reader is None else stacked.take_entries(reader, tensors)
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in tensors.items():
        module, _, part = name.rpartition(".")
        if method == bitsandbytes.METHOD:
            module, part = bitsandbytes.split_name(name)
        if cache.settings and part in _CACHE_SCALES:
            cache.scales[name] = stored.read()
        else:
            modules[module][part] = stored
    for module, parts in modules.items():
        entries |= _entries(module, parts, reader)
    cut = gate_and_up.cut_of(method, settings)
    return Checkpoint(
        method, _plain(config.values), entries, cache if cache.settings else None, cut
    )


def _plain(config: Any) -> dict[str, Any]:
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*SECTIONS, NAMED_WEIGHTS)
    }


def is_quantized(location: Location) -> bool:
    """By its settings alone. Any GGUF file counts."""
    if location.gguf is not None:
        return True
    return _find_method(Settings.from_json(location.file(CONFIG)), location.find)[0] is not None


def _find_method(config: Settings, find: FindFile) -> tuple[str | None, Settings]:
    if not any(map(config.has, SECTIONS)) and isinstance(config.values.get("text_config"), dict):
        config = config.section("text_config")
    key = next(filter(config.has, SECTIONS), None)
    if key is not None and config.section(key).has("quant_method"):
        settings = config.section(key)
        method = settings.choice("quant_method", _METHODS)
        if method != "modelopt" or settings.has("quant_algo"):
            return method, settings
    if (file := find(modelopt.SETTINGS_FILE)) is not None:
        whole = Settings.from_json(file)
        settings = whole.section("quantization")
        whole.finish("producer")
        return "modelopt", settings
    if key is not None:
        settings = config.section(key)
        return settings.choice("quant_method", _METHODS), settings
    return None, Settings({}, config.file)


def _entries(module: str, tensors: dict[str, Stored], reader: Reader | None) -> dict[str, Entry]:
    """The tensors show whether a layer is quantized, since skip lists often misname layers."""
    codes = next((tensors[part] for part in _PACKED_CODES if part in tensors), None)
    weight = tensors.get("weight")
    is_bytes = weight and weight.dtype.itemsize == 1 and weight.dtype != torch.bool
    if codes is None and (is_bytes or bitsandbytes.STATE in tensors):
        codes = weight
    if codes is None:
        for part, stored in tensors.items():
            # Without settings, it may be a parameter of the model's own.
            if reader is not None and part.startswith((*LAYER_PARTS, bitsandbytes.PREFIX)):
                why = "holds floats" if "weight" in tensors else "is missing"
                raise FileError(f"{quote(stored.name)} is unused: its layer's weight {why}")
        return {stored.name: _float_entry(stored) for stored in tensors.values()}
    if reader is None:
        raise FileError(
            f"{quote(codes.name)} is {short(codes.dtype)}, but {CONFIG} has no quantization_config "
            "for it"
        )
    parts = {part: stored for part, stored in tensors.items() if part not in _BIASES}
    nbytes = sum(stored.nbytes for stored in parts.values())
    read = partial(_read_layer, reader, module, parts, codes.notes.get(f"{module}.weight"))
    entries = {f"{module}.weight": Entry(codes.name, codes.file, nbytes, None, read, None, read)}
    return entries | {f"{module}.{b}": _float_entry(tensors[b]) for b in _BIASES if b in tensors}


def _float_entry(stored: Stored) -> Entry:
    header = (stored.name, stored.file, stored.nbytes, stored.shape)
    return Entry(*header, stored.read, stored.dtype, read_at=stored.read_at)


def _read_layer(
    reader: Reader, module: str, tensors: dict[str, Stored], note: object, **known: Any
) -> Layer:
    parts = Parts(module, tensors, **known)
    layer = reader(parts)
    parts.finish()
    return with_note(module, layer, note)
