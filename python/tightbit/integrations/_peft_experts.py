"""Keeps PEFT's adapters off quantized experts, and says so.

Their projections have the names of an MLP's layers. PEFT would refuse them, or else leave out every
layer of that name.
"""

import re
import warnings
from functools import partial
from types import ModuleType
from typing import Any

from torch.nn import Module

from tightbit.integrations._imports import wrap
from tightbit.nn import Experts, GroupedLinear


def install(module: ModuleType) -> None:
    wrap(module.BaseTuner, "inject_adapter", partial(_inject, module.check_target_module_exists))
    wrap(Experts, "_load_from_state_dict", _load)


def _inject(
    is_target: Any,
    original: Any,
    self: Any,
    model: Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    stacks = [name for name, layer in model.named_modules() if isinstance(layer, GroupedLinear)]
    config = self.peft_config[adapter_name]
    if not (stacks and hasattr(config, "exclude_modules")):
        return original(self, model, adapter_name, *args, **kwargs)
    is_asked = config.target_modules == "all-linear" or (
        config.target_modules and any(is_target(config, name) for name in stacks)
    )
    is_asked = is_asked or any(
        f".{whole}." in f".{name}."
        for whole in getattr(config, "modules_to_save", None) or ()
        for name in stacks
    )
    own = config.exclude_modules
    if isinstance(own, str):
        config.exclude_modules = "|".join([own, *map(re.escape, stacks)])
    else:
        config.exclude_modules = {*(own or ()), *stacks}
    try:
        result = original(self, model, adapter_name, *args, **kwargs)
    finally:
        config.exclude_modules = own
    # By now, PEFT has turned the names of separate experts into those of their stacks.
    ends = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    if is_asked or any(f".{name}".endswith(ends) for name in stacks):
        warnings.warn(
            f"tightbit: quantized experts, such as {stacks[0]!r}, get no adapter and stay frozen. "
            "To train them, leave them in floats with skip='experts'",
            stacklevel=1,
        )
    return result


def _load(original: Any, self: Experts, state: dict[str, Any], prefix: str, *report: Any) -> None:
    """PEFT would drop the tensors for which it has made no place."""
    for key in state:
        if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
            raise ValueError(
                f"tightbit.nn.Experts: quantized experts take no adapter, got {key!r}. Merge it "
                "before quantizing, or leave them in floats with skip='experts'"
            )
    original(self, state, prefix, *report)
