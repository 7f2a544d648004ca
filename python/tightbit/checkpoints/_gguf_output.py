"""A model as one GGUF file, whether its weights lie in memory or are quantized on the way."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit.checkpoints._companions import TOKENIZER_FILES, matches
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._location import CONFIG, GGUF, Location
from tightbit.checkpoints.conventions.gguf.file import GgufArray, read_array, read_header
from tightbit.checkpoints.conventions.gguf.sampling import sampling_keys
from tightbit.checkpoints.conventions.gguf.vocabulary import PREFIX
from tightbit.checkpoints.conventions.gguf.writer.config import WITH_VISION, architecture_of
from tightbit.checkpoints.conventions.gguf.writer.file import write_file
from tightbit.checkpoints.conventions.gguf.writer.tensors import Weight, plan_tensors
from tightbit.checkpoints.conventions.gguf.writer.tokenizer import tokenizer_keys

HEAD_KEY = "lm_head.weight"
VISION_MODULES = ("vision_tower", "multi_modal_projector")

_LANGUAGE_MODEL = "model.language_model."
_NOT_COPIED = (
    *("general.architecture", "general.type", "general.alignment", "general.file_type"),
    *("general.quantization_version", "general.sampling.*", "tokenizer.ggml.suppress_tokens"),
)


def names_gguf(path: str | os.PathLike[str]) -> bool:
    return Path(path).name.lower().endswith(GGUF)


def is_of_vision(key: str) -> bool:
    return any(f".{module}." in key for module in VISION_MODULES)


class GgufOutput:
    """Making one checks all that can be checked without the weights' values.

    Args:
        weights: By the model's keys, without a head that is tied.
        source: Where the model came from, if that is known.
        tokenizer: By default the source's.
    """

    def __init__(
        self,
        config: Any,
        generation_config: Any,
        weights: Mapping[str, Weight],
        source: Location | None,
        tokenizer: Any = None,
    ) -> None:
        require_extra("gguf")
        architecture = architecture_of(config, is_tied=HEAD_KEY not in weights)
        own = {
            key.replace(_LANGUAGE_MODEL, "model."): weight
            for key, weight in weights.items()
            if not is_of_vision(key)
        }
        self.sources = plan_tensors(architecture, own)
        self._family, self._keys = architecture.family, architecture.keys
        name = architecture.family if source is None else _name_of(source)
        rows = architecture.sizes["vocab_size"]
        if tokenizer is None and source is not None and source.gguf is not None:
            self._keys |= _copied_keys(source, source.gguf, rows)
        else:
            stops = getattr(generation_config, "eos_token_id", None)
            self._keys |= tokenizer_keys(
                _tokenizer_of(source) if tokenizer is None else tokenizer,
                rows,
                name,
                [stops] if isinstance(stops, int) else stops or [],
            )
        self._keys |= sampling_keys(generation_config)
        if config.model_type == WITH_VISION:
            warnings.warn(
                "tightbit: the GGUF file holds the language model, without the vision tower",
                stacklevel=1,
            )

    def write(self, path: Path, advance: Callable[[str], None] = lambda key: None) -> None:
        write_file(path, self._family, self._keys, self.sources, advance)


def _name_of(source: Location) -> str:
    return Path(source.local_path or source.name).name.removesuffix(GGUF)


def _copied_keys(source: Location, file: str, rows: int) -> dict[str, Any]:
    """A GGUF file's description and tokenizer."""
    keys, _ = read_header(source.file(file))
    if (count := len(read_array(keys, f"{PREFIX}tokens", str))) != rows:
        raise FileError(f"{quote(file)} has {count} tokens, but the model {rows}: give a tokenizer")
    return {
        key: value
        for key, value in keys.values.items()
        if key.startswith(("general.", "tokenizer."))
        and not matches(key, _NOT_COPIED)
        and not (isinstance(value, GgufArray) and value.count == 0)
    }


def _tokenizer_of(source: Location | None) -> Any:
    import transformers

    if source is None:
        raise FileError("a GGUF file needs a tokenizer, and the model has no source to give one")
    folder = source.snapshot([*TOKENIZER_FILES, CONFIG], [])
    # Without files, transformers would make one up.
    if not any(matches(path.name, ("tokenizer.*", "vocab.*")) for path in folder.iterdir()):
        raise FileError(f"a GGUF file needs a tokenizer, and {quote(source.name)} has none")
    with blaming(f"cannot load the tokenizer of {quote(source.name)}"):
        if (folder / "tokenizer.json").exists():
            # A model's own class would put its pre-tokenizer in the place of the file's.
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
