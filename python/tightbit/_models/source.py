"""Where a transformers model came from. It remembers only the name that it was given."""

import os

from torch.nn import Module

_PINNED = "_tightbit_source"


def pin_sources(model: Module) -> None:
    """A relative path would lead elsewhere once the working directory changes."""
    for module in model.modules():
        name = vars(module).get("name_or_path")
        if isinstance(name, str) and os.path.isdir(name):
            vars(module).setdefault(_PINNED, os.path.realpath(name))


def source_of(model: Module) -> str:
    return str(getattr(model, _PINNED, model.name_or_path) or "")
