"""The code that leans on other projects' hooks. It imports none of them before the program does.

Importing tightbit only enters the method "tightbit" in their tables. The rest is installed once the
process has a quantized layer or a `TightbitConfig`, and then acts only on models that use one.
"""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from tightbit import _activation
from tightbit._models._config import Method, TightbitConfig
from tightbit.integrations._imports import when_imported

_MODELS = {"transformers": "modeling_utils", "diffusers": "models.modeling_utils"}
"""The module of each library's base class."""


def _register(library: str, tables: ModuleType) -> None:
    def make_quantizer(config: TightbitConfig, **options: Any) -> Any:
        return import_module(f"{__name__}._{library}_loading").Quantizer(config, **options)

    tables.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.TIGHTBIT.value] = TightbitConfig
    tables.AUTO_QUANTIZER_MAPPING[Method.TIGHTBIT.value] = make_quantizer


def _install(library: str, models: ModuleType) -> None:
    import_module(f"{__name__}._{library}").install(models)


for _library, _module in _MODELS.items():
    when_imported(f"{_library}.quantizers.auto", partial(_register, _library))
    _activation.on_activation(
        partial(when_imported, f"{_library}.{_module}", partial(_install, _library))
    )
