"""Opens a checkpoint: finds its convention, and sorts its tensors into layers."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tightbit.checkpoints._errors import NO_EXPERTS, CheckpointError, quote, require_extra, short
from tightbit.checkpoints._gguf import open_gguf
from tightbit.checkpoints._layer import Checkpoint, Entry, Layer
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._readers import awq, block_fp8, compressed_tensors, gptq, modelopt
from tightbit.checkpoints._readers.parts import Parts, Reader
from tightbit.checkpoints._settings import Settings
from tightbit.checkpoints._shards import Stored, open_shards

_READERS: dict[str, Callable[[Settings], Reader]] = {
    "compressed-tensors": compressed_tensors.reader,
    "modelopt": modelopt.reader,
    "fp8": block_fp8.reader,
    "awq": awq.reader,
    "gptq": gptq.reader,
}
_SECTIONS = ("quantization_config", "compression_config")
_PACKED_CODES = ("weight_packed", "qweight")
_COMPANIONS = ("weight_scale", "weight_global_scale", "weight_zero_point", "input_scale", "qzeros")
_CACHE_SETTINGS = ("kv_cache_scheme", "kv_cache_quant_algo")
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "k_zero_point", "v_zero_point")


def open_checkpoint(location: Location) -> Checkpoint:
    """Reads only settings and headers."""
    require_extra()
    if location.gguf is not None:
        return open_gguf(location, location.gguf)
    config = Settings.from_json(location.file(CONFIG))
    method, settings = _find_method(location, config)
    reader = None if method is None else _READERS[method](settings)
    has_cache_scales = any(map(settings.has, _CACHE_SETTINGS))

    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in open_shards(location).items():
        if method is not None and ".experts." in name:
            raise CheckpointError(f"{quote(name)} is in {NO_EXPERTS}")
        module, _, part = name.rpartition(".")
        # The cache stays in floats, where its scales have no part to play.
        if not (has_cache_scales and part in _CACHE_SCALES):
            modules[module][part] = stored
    entries: dict[str, Entry] = {}
    for module, tensors in modules.items():
        entries |= _entries(module, tensors, reader)
    plain = {key: value for key, value in config.values.items() if key not in _SECTIONS}
    return Checkpoint(method, plain, entries)


def is_quantized(location: Location) -> bool:
    """By its settings alone. Any GGUF file counts."""
    if location.gguf is not None:
        return True
    return _find_method(location, Settings.from_json(location.file(CONFIG)))[0] is not None


def _find_method(location: Location, config: Settings) -> tuple[str | None, Settings]:
    key = next(filter(config.has, _SECTIONS), None)
    if key is not None and config.section(key).has("quant_method"):
        settings = config.section(key)
        if settings.values["quant_method"] == "mxfp4":
            raise CheckpointError(
                f"the quant_method 'mxfp4' in {quote(config.file)} is for mixture-of-experts "
                "layers, which are not supported"
            )
        method = settings.choice("quant_method", _READERS)
        if method != "modelopt" or settings.has("quant_algo"):
            return method, settings
    if (file := location.find(modelopt.SETTINGS_FILE)) is not None:
        return "modelopt", Settings.from_json(file).section("quantization")
    if key is not None:
        settings = config.section(key)
        return settings.choice("quant_method", _READERS), settings
    return None, Settings({}, config.file)


def _entries(module: str, tensors: dict[str, Stored], reader: Reader | None) -> dict[str, Entry]:
    """The tensors show whether a layer is quantized, since skip lists often misname layers."""
    codes = next((tensors[part] for part in _PACKED_CODES if part in tensors), None)
    if codes is None and "weight" in tensors and tensors["weight"].dtype.itemsize == 1:
        codes = tensors["weight"]
    if codes is None:
        for part, stored in tensors.items():
            if part.startswith(_COMPANIONS):
                why = "holds floats" if "weight" in tensors else "is missing"
                raise CheckpointError(f"{quote(stored.name)} is unused: its layer's weight {why}")
        return {stored.name: _float_entry(stored) for stored in tensors.values()}
    if reader is None:
        raise CheckpointError(
            f"{quote(codes.name)} is {short(codes.dtype)}, but {CONFIG} has no quantization_config"
        )
    parts = {part: stored for part, stored in tensors.items() if part != "bias"}
    nbytes = sum(stored.nbytes for stored in parts.values())
    read = partial(_read_layer, reader, module, parts)
    entries = {f"{module}.weight": Entry(codes.name, codes.file, nbytes, None, read)}
    if "bias" in tensors:
        entries[f"{module}.bias"] = _float_entry(tensors["bias"])
    return entries


def _float_entry(stored: Stored) -> Entry:
    return Entry(stored.name, stored.file, stored.nbytes, stored.shape, stored.read)


def _read_layer(reader: Reader, module: str, tensors: dict[str, Stored]) -> Layer:
    parts = Parts(module, tensors)
    layer = reader(parts)
    parts.finish()
    return layer
