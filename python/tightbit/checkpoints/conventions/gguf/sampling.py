"""The sampling that a GGUF file recommends, as `generation_config.json` would state it."""

from typing import Any

from tightbit.checkpoints._location import Location
from tightbit.checkpoints.conventions.gguf.file import read_array, read_header, warn_of

_PREFIX = "general.sampling."
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_SAMPLERS: dict[str, tuple[str, type]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
}
_PENALTY, _PENALTY_WINDOW = "penalty_repeat", "penalty_last_n"
_PARAMETERS = ("xtc_threshold", "mirostat_tau", "mirostat_eta")
"""Of samplers that another key switches on."""


def gguf_sampling(location: Location, file: str) -> dict[str, Any]:
    """For `GenerationConfig.update`. A model's configuration has no place for these."""
    keys, _ = read_header(location.file(file))
    settings: dict[str, Any] = {
        option: max(keys.get(_PREFIX + name, kind), 0)
        for name, (option, kind) in _SAMPLERS.items()
        if keys.has(_PREFIX + name)
    }
    if settings:
        settings = {} if settings.get("temperature") == 0 else settings | {"do_sample": True}
    window = keys.get(_PREFIX + _PENALTY_WINDOW, int, -1)
    if (penalty := keys.get(_PREFIX + _PENALTY, float, 1.0)) != 1 and window != 0:
        settings["repetition_penalty"] = penalty
        if window > 0:
            warn_of(keys, _PREFIX + _PENALTY_WINDOW, "is not applied: all tokens so far count")
    if keys.has(_SUPPRESSED):
        settings["suppress_tokens"] = read_array(keys, _SUPPRESSED, int)
    known = {_PREFIX + name for name in (*_SAMPLERS, _PENALTY, _PENALTY_WINDOW, *_PARAMETERS)}
    for key, value in keys.values.items():
        if key.startswith(_PREFIX) and key not in known and value:
            warn_of(keys, key, "is not applied: transformers has no such sampler")
    return settings


def sampling_keys(generation_config: Any) -> dict[str, Any]:
    """The way back. A setting that is not given stays at llama.cpp's default."""

    def given(option: str) -> Any:
        return getattr(generation_config, option, None)

    keys = {
        _PREFIX + name: kind(given(option))
        for name, (option, kind) in _SAMPLERS.items()
        if given("do_sample") and given(option) is not None
    }
    if (penalty := given("repetition_penalty")) not in (None, 1):
        keys |= {_PREFIX + _PENALTY: float(penalty), _PREFIX + _PENALTY_WINDOW: -1}
    return keys | ({_SUPPRESSED: list(tokens)} if (tokens := given("suppress_tokens")) else {})
