"""Makes diffusers' `save_pretrained` say which layers are quantized, however they came to be.

The files hold the model's `state_dict`. Without tightbit, diffusers refuses the method by name.
"""

import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

from tightbit.checkpoints.conventions.own import SETTINGS
from tightbit.integrations._imports import when_imported, wrap
from tightbit.nn import Linear
from tightbit.nn._weight import has_quantized_weights


def install(modeling: ModuleType) -> None:
    wrap(modeling.ModelMixin, "save_pretrained", _save_pretrained)
    when_imported(
        "diffusers.hooks.group_offloading",
        lambda hooks: wrap(hooks, "_apply_group_offloading", _apply_group_offloading),
    )


def _apply_group_offloading(original: Any, module: Any, config: Any) -> Any:
    if config.offload_to_disk_path and has_quantized_weights(module):
        raise ValueError(
            "tightbit: diffusers cannot offload quantized layers to disk: leave out "
            "offload_to_disk_path"
        )
    return original(module, config)


def _save_pretrained(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if has_quantized_weights(self):
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        _check(self, Path(given["save_directory"]), given.get("use_flashpack"))
        layers = ((name, m) for name, m in self.named_modules() if isinstance(m, Linear))
        options = {name: found for name, m in layers if (found := m._options())}
        self.register_to_config(quantization_config=SETTINGS | {"options": options})
    return original(self, *args, **kwargs)


def _check(model: Any, folder: Path, uses_flashpack: bool | None) -> None:
    if uses_flashpack:
        raise ValueError("tightbit.save_pretrained: a quantized model takes no use_flashpack")
    if not (folder / model.config_name).exists():
        return
    source = Path(str(model.config.get("_name_or_path") or "-")).resolve()
    # A model that was loaded with `subfolder` remembers only the folder above.
    is_own = source in (folder.resolve(), folder.resolve().parent)
    if is_own and not model.load_config(folder).get("quantization_config"):
        raise ValueError(
            f"tightbit.save_pretrained: {str(folder)!r} holds the model's original floats, which "
            "would be lost: name another folder"
        )
