"""From a model in memory to a checkpoint's folder, or to a GGUF file."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from tightbit._core.checks import check_flags
from tightbit._core.file_errors import FileError, blaming, public, quote
from tightbit.checkpoints._commit import check_file_target, check_target
from tightbit.checkpoints._companions import (
    LEGACY_TOKENIZER_FILES,
    TOKENIZER_FILES,
    copy_companions,
    matches,
    split_processor,
)
from tightbit.checkpoints._contents import Contents
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._gguf_output import names_gguf
from tightbit.checkpoints._location import CONFIG, GENERATION_CONFIG, Location
from tightbit.checkpoints._open import is_quantized, open_checkpoint
from tightbit.checkpoints._origin import origin_of
from tightbit.checkpoints._output import SHARD_BYTES, new_output
from tightbit.checkpoints._save_gguf import write_gguf
from tightbit.checkpoints._skeleton import Model

_OP = "save"


def save(
    model: Model, folder: str | os.PathLike[str], *, tokenizer: Any = None, force: bool = False
) -> None:
    """Write a transformers model, with all the files that came with it.

    The checkpoint is in compressed-tensors if that can express the model, and otherwise in a
    container of tightbit's own. The folder always holds the old checkpoint or the new one.

    Args:
        model: From `load` or `quantize_model`.
        folder: It must be new or empty, unless `force` is set. A name that ends in `.gguf` is
            that of a GGUF file, for llama.cpp.
        tokenizer: To save with the model. By default, that of its source is copied.
        force: Replace the checkpoint in `folder`. Other files there stay.
    """
    check_flags(_OP, force=force)
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"tightbit.{_OP}: folder must be a path, got {folder!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"tightbit.{_OP}: tokenizer must be one of transformers, got {type(tokenizer).__name__}"
        )
    with public(_OP):
        require_extra()
        import transformers

        if not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(
                f"tightbit.{_OP}: model must be one of transformers, got {type(model).__name__}"
            )
        if names_gguf(folder):
            write_gguf(model, check_file_target(folder, force, "force=True"), force, tokenizer)
        else:
            target = check_target(folder, force, "force=True")
            write_model(model, target, force, tokenizer=tokenizer)


def write_model(
    model: Model,
    target: Path,
    force: bool,
    *,
    tokenizer: Any = None,
    state_dict: Mapping[str, Tensor] | None = None,
    shard_bytes: int | None = None,
    is_one_part: bool = False,
) -> dict[str, Any]:
    """Returns the configuration that it wrote.

    Args:
        state_dict: Its floats are stored in the place of the model's.
        is_one_part: Others may save a tokenizer or a processor there, before or afterwards.
    """
    from transformers.dynamic_module_utils import custom_object_save

    contents = Contents(model, state_dict)
    config = contents.config()
    if "quantization_config" in config:
        _refuse_original(model, contents, target)
    with new_output(target, force, shard_bytes or SHARD_BYTES) as output:
        for tensors in contents.tensors():
            output.add(tensors)
        if getattr(model, "generation_config", None) is not None:
            file = output.folder / GENERATION_CONFIG
            model.generation_config.to_json_file(file, keys_to_pop=["compile_config"])
        for custom in (model, model.config):
            if custom._auto_class is not None:
                custom_object_save(custom, output.folder, config)
        if tokenizer is not None:
            tokenizer.save_pretrained(output.folder)
        try:
            if (origin := origin_of(model)).source and is_one_part:
                _add_missing_companions(model, output.folder, target)
            elif origin.source:
                but = () if tokenizer is None else TOKENIZER_FILES
                copy_companions(origin.location(), output.folder, but)
        except FileError as error:
            lost = "tokenizer or other file" if tokenizer is None else "other file"
            message = f"tightbit.{_OP}: no {lost} of the source is saved: {error}"
            warnings.warn(message, stacklevel=3)
        output.finish(config)
    return config


def _refuse_original(model: Model, contents: Contents, target: Path) -> None:
    source = origin_of(model).source
    if not (source and (target / CONFIG).exists()):
        return
    is_original = False
    with suppress(FileError):
        if not is_quantized(Location(target)):
            # Its name may leave out a subfolder, or the folder may have been moved.
            is_original = Path(source).expanduser().resolve() == target or contents.come_from(
                open_checkpoint(Location(target))
            )
    if is_original:
        raise FileError(
            f"{quote(str(target))} holds the model's original floats, which would be lost: name "
            "another folder"
        )


def _add_missing_companions(model: Model, folder: Path, target: Path) -> None:
    """They must neither replace the files of other parts, nor overrule those that come later."""
    import transformers

    source = origin_of(model).location()
    present = [path.name + "/*" * path.is_dir() for path in target.glob("*")]
    has_tokenizer = any(matches(name, TOKENIZER_FILES) for name in present)
    copy_companions(source, folder, (*present, *(TOKENIZER_FILES if has_tokenizer else ())))
    split_processor(folder, present)
    if legacy := [folder / name for name in LEGACY_TOKENIZER_FILES if (folder / name).exists()]:
        with blaming("cannot rewrite the tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=model.config, trust_remote_code=False
            )
            for path in legacy:
                path.unlink()
            tokenizer.save_pretrained(folder)
