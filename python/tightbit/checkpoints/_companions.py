"""The files that come with a model's weights: tokenizers, processors, templates and licences."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from tightbit._core.file_errors import blaming, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints.conventions.gguf.tokenizer import gguf_tokenizer
from tightbit.checkpoints.conventions.modelopt import SETTINGS_FILE

TOKENIZER_FILES = (
    "tokenizer*",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)
LEGACY_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json")
"""transformers no longer writes these, but lets them overrule the files that it does write."""
QUANTIZATION_FILES = (
    SETTINGS_FILE,
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
"""Readers take these for the settings of the weights beside them."""

_WEIGHTS = (
    *(f"{stem}*.safetensors*" for stem in ("model", "consolidated", "diffusion_pytorch_model")),
    *(
        f"{stem}*"
        for stem in ("pytorch_model", "tf_model", "flax_model", "rust_model", "openvino_")
    ),
    *("consolidated*.pth", "*.gguf", "*.onnx*", "*.tflite", "*.mlmodel", "*.ckpt*", "*.nemo"),
    *("model.pt", "model.pth", "model.bin", "ema*.safetensors"),
)
_OTHERS = (
    *(".*", "*/.*", "adapter_config.json", "adapter_model.*", "recipe.yaml"),
    *("trainer_state.json", "training_args.bin", "scaler.pt", "global_step*/*", "optimizer_*/*"),
    *("optimizer.*", "scheduler.pt", "rng_state*", "runs/*", "checkpoint-*/*"),
    *(f"{folder}/*" for folder in ("onnx", "openvino", "coreml", "original", "metal")),
)
"""Hidden files, the state of a training run, and the folders of other exports."""
_TEMPLATES = "additional_chat_templates"
_PROCESSOR = "processor_config.json"
_PROCESSOR_PARTS = {
    "feature_extractor": "preprocessor_config.json",
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_MODULES = "modules.json"
"""sentence-transformers lists there the folders of the layers that follow the model."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def copy_companions(source: Location, target: Path, but: Iterable[str] = ()) -> None:
    """All that is not the weights or their settings, nor matches a pattern in `but`."""
    but = tuple(but)
    if source.gguf is not None:
        if not matches("tokenizer.json", but):
            gguf_tokenizer(source).save_pretrained(target)
        return
    source.file(CONFIG)
    folders = _module_folders(source)
    within = [f"*/{pattern}" for pattern in _WEIGHTS]
    root = source.snapshot(["*"], [*_WEIGHTS, *within, *_OTHERS])
    if folders:
        source.snapshot([f"{folder}/*" for folder in folders], _OTHERS)
    unwanted = (CONFIG, *_WEIGHTS, *_OTHERS, *QUANTIZATION_FILES, *_listed_weights(root), *but)
    for name in _file_names(root, folders):
        is_kept = name.partition("/")[0] in folders and not matches(name, (*_OTHERS, *but))
        if (is_kept or not matches(name, unwanted)) and not (target / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, target / name)


def split_processor(folder: Path, but: Iterable[str]) -> None:
    """Moves each part to its own file, as it would overrule one that is saved there later."""
    if not (file := folder / _PROCESSOR).exists():
        return
    whole = dict(Settings.from_json(file).values)
    keys = {name: key for key, name in _PROCESSOR_PARTS.items() if key in whole}
    for name, key in keys.items():
        part = whole.pop(key)
        if name not in but:
            (folder / name).write_text(json.dumps(part, indent=2) + "\n")
    if keys:
        file.write_text(json.dumps(whole, indent=2) + "\n")


def _module_folders(source: Location) -> list[str]:
    if (file := source.find(_MODULES)) is None:
        return []
    with blaming(f"cannot read {quote(str(file))}"):
        return [module["path"] for module in json.loads(file.read_bytes()) if module["path"]]


def _listed_weights(root: Path) -> set[str]:
    """Shards may have any name."""
    names: set[str] = set()
    for index in root.glob("*.index.json"):
        places = Settings.from_json(index).get("weight_map", dict, {})
        names |= {index.name, *map(str, places.values())}
    return names


def _file_names(root: Path, kept: list[str]) -> Iterator[str]:
    """A folder that holds another model is passed over."""
    links = [root / name for name in (_TEMPLATES, *kept) if (root / name).is_symlink()]
    for folder, inner, files in chain.from_iterable(map(os.walk, (root, *links))):
        path = Path(folder).relative_to(root)
        is_own = not path.parts or path.parts[0] in kept
        if is_own or not any(matches(file, _WEIGHTS) for file in files):
            yield from (str(path / file) for file in files if Path(folder, file).is_file())
            inner[:] = [name for name in inner if not matches(f"{path / name}/", _OTHERS)]
        else:
            inner.clear()
