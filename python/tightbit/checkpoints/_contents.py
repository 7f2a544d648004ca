"""What a model in memory is stored as: its tensors, under the names that its original had."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._models.fusion import fused_groups
from tightbit._models.ties import declared_ties
from tightbit.checkpoints._container import Container, Description, Tensors, on_one_global_scale
from tightbit.checkpoints._errors import differs_at, short
from tightbit.checkpoints._held_experts import HeldExperts
from tightbit.checkpoints._layer import Checkpoint, Entry, InputActivations, Layer, Value
from tightbit.checkpoints._naming import Naming, Route, Shape, original_tensors
from tightbit.checkpoints._open import open_checkpoint
from tightbit.checkpoints._origin import DECLARED, STORED_OPTIONS, origin_of
from tightbit.checkpoints._parallel_layers import is_sharded
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._skeleton import Model, build_skeleton, without_storage
from tightbit.nn import Experts, GroupedLinear, Linear
from tightbit.nn._float_layers import is_conv1d, is_plain_embedding, is_plain_layer
from tightbit.nn._module import QuantizedModule
from tightbit.nn._offload import fetch
from tightbit.nn._weight import QuantizedWeight


class Contents:
    """Making one checks the model. Weights are unpacked only as `tensors` reaches them.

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

        ties = {
            a: b
            for a, b in declared_ties(self._naming.model).items()
            if {a, b} <= self._owners.keys()
        }
        apart = {a for a, b in ties.items() if not self._are_equal(a, b)}
        for head, table in ties.items():
            if head not in apart and isinstance(self._owners[head][0], Linear):
                self._heads[table] = self._owners[head][0]
        self._shapes: dict[str, Shape] = {}
        self._routes = self._find_routes(self._stored_keys(ties, apart))
        self._extras = self._open_extras()
        layers = {
            key: Description.of(self._layer(key)) for key in self._keys if key in self._quantized
        }
        extras = {name: describe(entry) for name, entry in self._extras.items()}
        experts = {
            path: (held.floats, {r: Description.of(layer) for r, layer in self._stacks(held)})
            for path, held in self._experts.items()
        }
        self._container = Container(
            self._naming, self._routes, layers, apart, extras, self._origin.cache, experts
        )
        nvfp4 = (
            key.removesuffix(".weight") for key, each in layers.items() if each.format == "nvfp4"
        )
        groups = fused_groups(nvfp4) if self._container.is_standard else []
        self._fused = [[f"{name}.weight" for name in group] for group in groups]

    def config(self) -> dict[str, Any]:
        values = json.loads(self._config.to_json_string())
        values |= {"architectures": [type(self._model).__name__], "dtype": short(self._model.dtype)}
        return self._container.config(values)

    def tensors(self) -> Iterator[Tensors]:
        container, done = self._container, set()
        for group in self._fused:
            done |= set(group)
            for key, layer in on_one_global_scale({key: self._layer(key) for key in group}).items():
                yield container.encode(self._routes[key].names[0], layer)
        keys_of: dict[str, list[str]] = {}
        for key, route in self._routes.items():
            keys_of.setdefault(route.key, []).append(key)
        for first, keys in keys_of.items():
            if first not in done:
                yield from self._encode(self._routes[first], keys)
        for path, held in self._experts.items():
            for role, layer in self._stacks(held):
                yield from container.encode_stack(path, role, layer)
            yield Tensors(held.biases(self._floats), {})
        for name, entry in self._extras.items():
            yield container.encode(name, entry.read())
        yield container.cache_tensors()

    def come_from(self, checkpoint: Checkpoint) -> bool:
        """Judged by the first weight that stayed in floats and is no constant."""
        placement = Placement(self._naming.model, checkpoint)
        for key, _ in self._model.named_parameters():
            if key in placement.shapes and key in self._owners and key not in self._quantized:
                ours, theirs = self._value(key), placement.read(key)
                assert isinstance(ours, Tensor) and isinstance(theirs, Tensor)
                if ours.numel() and ours.min() != ours.max():
                    return theirs.to(ours).equal(ours)
        return False

    def _encode(self, route: Route, keys: list[str]) -> Iterator[Tensors]:
        values = {key: self._value(key) for key in keys}
        if route.converter is None or self._quantized.intersection(keys):
            stored = [self._shapes[name] for name in route.names]
            yield from self._container.encode_route(route, stored, values)
        else:
            yield Tensors(original_tensors(self._model, values), {})  # type: ignore[arg-type]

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

    def _stored_keys(self, ties: dict[str, str], apart: set[str]) -> list[str]:
        """Of tied tensors, those that the original had, or else the source of the tie."""
        had = self._origin.names
        unsaved = {key for key in self._model._keys_to_ignore_on_save or () if key not in had}
        equals: dict[str, list[str]] = {}
        for target, source in ties.items():
            if target not in apart:
                equals.setdefault(source, [source]).append(target)
        for source, group in equals.items():
            kept = {key for key in group if key in had}
            if not kept or any(ties[target] == source for target in apart):
                kept.add(source)
            unsaved |= set(group) - kept
        return [key for key in self._keys if key not in unsaved]

    def _find_routes(self, keys: list[str]) -> dict[str, Route]:
        """Each key's, once transformers is seen to lead its name back to it."""
        had, slots = self._origin.names, self._naming.slots
        empty = {key: torch.empty(slots[key].shape, device="meta") for key in keys}
        others = {key: tensor for key, tensor in empty.items() if key not in had}
        named = original_tensors(self._model, others) | {had[k]: empty[k] for k in keys if k in had}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in (empty | named).items()}
        routes: dict[str, Route] = {}
        for route in self._naming.routes(named)[0]:
            found = self._naming.shapes(route, [self._shapes[name] for name in route.names])
            if all(key in empty and empty[key].shape == shape for key, shape in found.items()):
                routes |= dict.fromkeys(found, route)
        for key in empty.keys() - routes.keys():
            if self._naming.rename(key) != (key, None):
                raise FileError(f"transformers has no name under which it loads {quote(key)}")
            routes[key] = Route(key, [key])
        return {key: routes[key] for key in keys}

    def _open_extras(self) -> dict[str, Entry]:
        """They are copied from the original."""
        origin = self._origin
        try:
            entries = origin.extras and open_checkpoint(origin.location()).entries
            return {name: entries[name] for name in origin.extras}  # type: ignore[call-overload]
        except (FileError, KeyError):
            warnings.warn(
                f"tightbit.save: {quote(origin.source)} no longer gives the tensors that the model "
                f"does not use, such as {quote(origin.extras[0])}, so they are left out",
                stacklevel=1,
            )
            return {}


def layer_of(module: torch.nn.Module, weight: Tensor, head: torch.nn.Module | None = None) -> Layer:
    """A table takes the options of any `head` that is tied to it."""
    assert isinstance(weight, QuantizedWeight)
    standard, owner = weight._storage.standard(), module if head is None else head
    if hasattr(owner, DECLARED):
        return Layer(standard, getattr(owner, DECLARED), getattr(owner, STORED_OPTIONS, {}))
    options = owner._options() if isinstance(owner, (Linear, GroupedLinear)) else {}
    return Layer(standard, _input_activations(options), options)


def describe(entry: Entry) -> Shape | Description:
    if entry.shape is not None:
        return entry.shape
    layer = entry.read()
    assert isinstance(layer, Layer)
    described = Description.of(layer)
    # No module says how a stack would be cut into layers.
    return described if len(layer.weight.shape) == 2 else described._replace(is_standard=False)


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
