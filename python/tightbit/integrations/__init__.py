"""The code that leans on other projects' hooks. It imports none of them before the program does.

Importing tightbit only enters the method "tightbit" in their tables. The rest is installed once the
process has a quantized layer or a `TightbitConfig`, and then acts only on models that use one.
"""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from tightbit._models.config import Method, TightbitConfig
from tightbit.integrations._imports import when_imported
from tightbit.nn import _first_use

_TABLES = ("transformers", "diffusers")
_WRAPPED = {
    "transformers": "transformers.modeling_utils",
    "diffusers": "diffusers.models.modeling_utils",
    "peft": "peft.utils.other",
    "peft_experts": "peft.tuners.tuners_utils",
    "distributed_checkpoint": "torch.distributed.checkpoint.state_dict_loader",
}


def _register(library: str, tables: ModuleType) -> None:
    def make_quantizer(config: TightbitConfig, **options: Any) -> Any:
        return import_module(f"{__name__}._{library}_loading").Quantizer(config, **options)

    tables.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.TIGHTBIT.value] = TightbitConfig
    tables.AUTO_QUANTIZER_MAPPING[Method.TIGHTBIT.value] = make_quantizer


def _install(library: str, models: ModuleType) -> None:
    import_module(f"{__name__}._{library}").install(models)


for _library in _TABLES:
    when_imported(f"{_library}.quantizers.auto", partial(_register, _library))
for _library, _module in _WRAPPED.items():
    _first_use.on_activation(partial(when_imported, _module, partial(_install, _library)))
