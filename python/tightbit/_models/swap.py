"""Puts a quantized layer in the place of a float one, with all that was attached to that."""

import weakref
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._core.tensor import QuantizedTensor
from tightbit._models.routed_block import route_chosen_tokens
from tightbit._models.ties import forget_ties, tie_groups
from tightbit.nn import Embedding, Experts, GroupedLinear, Linear
from tightbit.nn._experts import standing_in
from tightbit.nn._float_experts import DOWN, FloatExperts
from tightbit.nn._float_layers import BOUND_ATTRIBUTES, is_conv1d
from tightbit.nn._offload import offloading_hook
from tightbit.nn._weight import QuantizedWeight

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_OF_EXPERTS = ("num_experts", "activation", "weights_input", "_first")


class Replacements:
    """New layers for a model, which is as it was until `apply`.

    Args:
        packs: Whether linear layers pack their weights at once.
    """

    def __init__(self, model: Module, packs: bool = True) -> None:
        self._model, self._packs = model, packs
        self._ties = tie_groups(model)
        self.layers: dict[Module, Linear | Embedding] = {}
        self.experts: dict[Module, Experts] = {}

    def add(
        self, name: str, weight: QuantizedTensor, options: Mapping[str, Any]
    ) -> Linear | Embedding:
        """The layer may keep the weight's tensors. `options` are those of `Linear`."""
        old = self._model.get_submodule(name)
        dtype = old.get_parameter("weight").dtype
        if isinstance(old, torch.nn.Embedding):
            self.layers[old] = Embedding._holding(weight, dtype)
        else:
            self.layers[old] = Linear._holding(weight, dtype, self._packs, **options)
        return self.layers[old]

    def add_experts(
        self,
        name: str,
        floats: FloatExperts,
        stacks: Sequence[tuple[QuantizedTensor, Mapping[str, Any]]],
        biases: Sequence[Tensor],
        expert_map: Sequence[int] | None = None,
    ) -> Experts:
        """Each stack comes with options as for `add`."""
        old = self._model.get_submodule(name)
        dtype = old.get_parameter(DOWN).dtype
        layers = [GroupedLinear._holding(w, dtype, self._packs, **options) for w, options in stacks]
        self.experts[old] = standing_in(floats, layers, biases, expert_map)
        return self.experts[old]

    def share(
        self, name: str, options: Mapping[str, Any], device: torch.device | None = None
    ) -> Linear | Embedding | None:
        """Gives a layer the codes of one that it is tied to, if that has been added."""
        old = self._model.get_submodule(name)
        if old in self.layers:
            return self.layers[old]
        paths = (key.rpartition(".")[0] for key in self._ties[f"{name}.weight"])
        tied = [m for m in map(self._model.get_submodule, paths) if is_conv1d(m) == is_conv1d(old)]
        twins = [self.layers[module].weight for module in tied if module in self.layers]
        # One that has been offloaded has no codes to give.
        twins = [twin for twin in twins if device is None or not twin.is_meta]
        if not twins:
            return None
        new = self.add(name, twins[0].unpack().to(device or twins[0].device), options)
        for twin in twins:
            if (twin.device, twin._storage.request) == (
                new.weight.device,
                new.weight._storage.request,
            ):
                new.weight = twin
        return new

    def apply(self) -> None:
        for old, new in self.layers.items():
            _inherit(new, old)
        for old, experts in self.experts.items():
            _inherit_experts(experts, old)
        for parent in list(self._model.modules()):
            for name, child in parent._modules.items():
                if child in self.layers:
                    parent._modules[name] = self.layers[child]
                    if name == "base_layer" and is_conv1d(child):
                        _untranspose(parent)
                elif child in self.experts:
                    parent._modules[name] = self.experts[child]
                    route_chosen_tokens(parent)
        forget_ties(self._model, lambda a, b: a is not b and QuantizedWeight in (type(a), type(b)))
        _leave_fused_paths(self._model)


def _inherit(new: Linear | Embedding, old: Module) -> None:
    """The bias, the hooks, the mode, and any attribute that other code has set."""
    for name, value in vars(old).items():
        if name in _REGISTRIES:
            getattr(new, name).update({key: v for key, v in value.items() if key != "weight"})
        elif name not in (*BOUND_ATTRIBUTES, "in_features", "out_features", "num_embeddings"):
            vars(new)[name] = value
    _rebind_hooks(new)
    if (hook := getattr(old, "_hf_hook", None)) is not None:
        _move_hook(new, hook)


def _inherit_experts(new: Experts, old: Module) -> None:
    left_out = (*_REGISTRIES, *BOUND_ATTRIBUTES, *_OF_EXPERTS)
    vars(new).update({name: value for name, value in vars(old).items() if name not in left_out})
    new.train(old.training)
    _rebind_hooks(new)
    if (hook := getattr(old, "_hf_hook", None)) is not None:
        _move_experts_hook(new, hook)


def _rebind_hooks(new: Module) -> None:
    for wrapper in new._load_state_dict_pre_hooks.values():
        if getattr(wrapper, "with_module", False):
            wrapper.module = weakref.ref(new)  # type: ignore[attr-defined]


def _untranspose(adapter: Module) -> None:
    """PEFT's layer has learnt that the weight beneath it is `[K, N]`."""
    for module in adapter.modules():
        if "fan_in_fan_out" in vars(module):
            vars(module)["fan_in_fan_out"] = False


def _move_hook(new: Linear | Embedding, hook: Any) -> None:
    from accelerate.hooks import add_hook_to_module

    if (offloading := offloading_hook(hook)) is None:
        add_hook_to_module(new, hook)
        return
    devices = offloading.original_devices
    offloading.weights_map = ChainMap({"weight": new.weight}, offloading.weights_map)
    add_hook_to_module(new, hook)
    offloading.original_devices = devices


def _move_experts_hook(new: Experts, hook: Any) -> None:
    """The tensors are its children's now, so those take over any offloading."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    if (offloading := offloading_hook(hook)) is not None:
        device = offloading.execution_device
        for layer in new.children():
            tensors = dict(layer.named_parameters())
            add_hook_to_module(layer, AlignDevicesHook(device, offload=True, weights_map=tensors))
        hook = AlignDevicesHook(device, io_same_device=offloading.io_same_device)
    add_hook_to_module(new, hook)


def _leave_fused_paths(model: Module) -> None:
    """torch's encoder has an inference path that would decode its layers' weights at each call."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and _is_quantized(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and _is_quantized(module):
            module.use_nested_tensor = False


def _is_quantized(module: Module) -> bool:
    return any(isinstance(child, Linear) for child in module.modules())
