"""The tensors of a model in memory, checked against the model that its configuration describes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._models.ties import declared_ties
from tightbit.checkpoints._errors import differs_at
from tightbit.checkpoints._held_experts import HeldExperts
from tightbit.checkpoints._layer import InputActivations, Layer, Value
from tightbit.checkpoints._naming import Naming
from tightbit.checkpoints._origin import DECLARED, STORED_OPTIONS, origin_of
from tightbit.checkpoints._parallel_layers import is_sharded
from tightbit.checkpoints._skeleton import Model, build_skeleton, without_storage
from tightbit.nn import Experts, GroupedLinear, Linear
from tightbit.nn._float_layers import is_conv1d, is_plain_embedding, is_plain_layer
from tightbit.nn._module import QuantizedModule
from tightbit.nn._offload import fetch
from tightbit.nn._weight import QuantizedWeight


class HeldModel:
    """The base of what `save` makes of a model. Making one checks the model.

    Args:
        given: A `state_dict`, whose floats are stored in the place of the model's.
    """

    def __init__(self, model: Model, given: Mapping[str, Tensor] | None = None) -> None:
        self._model, self._given, self._origin = model, given or {}, origin_of(model)
        self._owners = dict(_owners(model))
        self._config = without_storage(model.config)
        # The file will have the type of the class, which decides the names that are read.
        vars(self._config).pop("model_type", None)
        name = self._origin.source or type(model).__name__
        self._naming = Naming(build_skeleton(name, type(model), self._config, model.dtype))
        self._quantized = {
            key for key in self._owners if isinstance(self._held(key), QuantizedWeight)
        }
        if is_sharded(model):
            raise FileError("the model is sharded over a device_mesh: save it unsharded")
        self._experts = {
            path: HeldExperts(path, module, self._naming.model)
            for path, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, Experts)
        }
        self._keys = [key for key in self._owners if not self._is_of_experts(key)]
        """Of all else."""
        self._check_structure()
        self._check_given()
        self._heads: dict[str, torch.nn.Module] = {}
        """The linear layer that is tied to a table, whose options are stored with that."""

        self._ties = ties = {
            a: b
            for a, b in declared_ties(self._naming.model).items()
            if {a, b} <= self._owners.keys()
        }
        self._apart = apart = {a for a, b in ties.items() if not self._are_equal(a, b)}
        """The keys that no longer have the values of those that they are tied to."""
        for head, table in ties.items():
            if head not in apart and isinstance(self._owners[head][0], Linear):
                self._heads[table] = self._owners[head][0]

    def _is_of_experts(self, key: str) -> bool:
        """Whether it is a weight or a bias of one of their projections."""
        return key.rsplit(".", 2)[0] in self._experts and key.endswith((".weight", ".bias"))

    def _stacks(self, held: HeldExperts) -> Iterator[tuple[str, Layer]]:
        return ((role, self._layer(f"{name}.weight")) for role, name in held.layers.items())

    def _held(self, key: str) -> Tensor:
        """It may be offloaded."""
        held: Tensor = getattr(*self._owners[key])
        return held

    def _value(self, key: str) -> Value:
        return self._layer(key) if key in self._quantized else self._floats(key)

    def _floats(self, key: str) -> Tensor:
        given = self._given.get(key)
        return (self._fetch(key) if given is None or given.is_meta else given).detach()

    def _layer(self, key: str) -> Layer:
        return layer_of(self._owners[key][0], self._fetch(key), self._heads.get(key))

    def _fetch(self, key: str) -> Tensor:
        if (values := fetch(*self._owners[key])).is_meta:
            raise FileError(f"{quote(key)} is on the meta device, and has no values")
        return values

    def _check_given(self) -> None:
        for key in self._quantized & self._given.keys():
            path, module = key.removesuffix("weight"), self._owners[key][0]
            assert isinstance(module, QuantizedModule)
            for part, own in module._entries().items():
                given = self._given.get(path + part, own)
                if not (own.is_meta or given.is_meta or are_same_bytes(given, own)):
                    raise FileError(
                        f"{quote(key)} in state_dict is not the model's: load that state_dict first"
                    )

    def _are_equal(self, a: str, b: str) -> bool:
        if self._held(a) is self._held(b):
            return True
        if not {a, b} <= self._quantized:
            return False
        ours, theirs = (self._layer(key).weight for key in (a, b))
        return ours._is_like(theirs) and all(
            are_same_bytes(tensor, getattr(theirs, name))
            for name, tensor in ours._tensors().items()
        )

    def _check_structure(self) -> None:
        """Others will build the model from its configuration, so it must be that model."""
        built, every = self._naming.model, self._naming.slots
        slots = {key: s for key, s in every.items() if key.rpartition(".")[0] not in self._experts}
        held = {key: tuple(self._held(key).shape) for key in self._keys}
        for key in self._quantized & slots.keys():
            module = built.get_submodule(key.rpartition(".")[0])
            if not (
                key.endswith(".weight") and (is_plain_layer(module) or is_plain_embedding(module))
            ):
                raise FileError(
                    f"{quote(key)} is quantized, but would be loaded into a {type(module).__name__}"
                )
            held[key] = held[key][::-1] if is_conv1d(module) else held[key]
        # A whole part may be left out, as BERT's pooler often is, but not one of a stack of layers.
        kinds = set(map(_without_numbers, held))
        for key in (*held, *(key for key in slots if _without_numbers(key) in kinds)):
            if key not in slots or held.get(key) != slots[key].shape:
                raise differs_at(key)


def layer_of(module: torch.nn.Module, weight: Tensor, head: torch.nn.Module | None = None) -> Layer:
    """A table takes the options of any `head` that is tied to it."""
    assert isinstance(weight, QuantizedWeight)
    standard, owner = weight._storage.standard(), module if head is None else head
    if hasattr(owner, DECLARED):
        return Layer(standard, getattr(owner, DECLARED), getattr(owner, STORED_OPTIONS, {}))
    options = owner._options() if isinstance(owner, (Linear, GroupedLinear)) else {}
    return Layer(standard, _input_activations(options), options)


def _owners(model: Model) -> Iterator[tuple[str, tuple[torch.nn.Module, str]]]:
    """By the keys of `state_dict`, which would also unpack every weight at once."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), (module, name)


def _input_activations(options: Mapping[str, Any]) -> InputActivations | None:
    """What is declared to other engines, which is nothing for "auto"."""
    if options.get("activations") is None:
        return None
    return InputActivations(
        options["activations"], options.get("activation_block"), options.get("activation_scale")
    )


def are_same_bytes(a: Tensor, b: Tensor) -> bool:
    ours, theirs = (each.cpu().flatten().contiguous().view(torch.uint8) for each in (a, b))
    return ours.equal(theirs)


def _without_numbers(key: str) -> str:
    return re.sub(r"\b\d+\b", "", key)
