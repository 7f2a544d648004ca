"""The place in a model of each of a checkpoint's tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.rows import concatenate_rows, select_rows
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.mixtures import routers
from tightbit._models.ties import tie_groups
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._expert_names import ExpertNames, Place
from tightbit.checkpoints._layer import (
    Checkpoint,
    Entry,
    Layer,
    Value,
    check_shape,
    check_size,
    in_own_blocks,
)
from tightbit.checkpoints._naming import Naming, Route, Shape
from tightbit.checkpoints._separate_floats import stacked_entries
from tightbit.checkpoints._skeleton import Model
from tightbit.checkpoints._stored_experts import StoredExperts
from tightbit.nn._float_experts import BIAS, DOWN, FloatExperts, float_experts, stack_names
from tightbit.nn._float_layers import is_layer, is_plain_embedding, is_plain_layer, shape_of

_STALE = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$", r"\bposition_ids$")
"""Buffers that earlier releases of transformers stored."""
_ONLY_FOR_TRAINING = r"\bmasked_spec_embed$"
"""Published speech models lack it."""
_REARRANGED = "is quantized, but transformers rearranges it as it loads"
_MERGING = {"MergeModulelist", "Concatenate"}
"""The operations by which transformers stacks the matrices of experts."""

PlaceOf = Callable[[str], Place | None]


class Placement:
    """Reads no floats until `read`. The model must have no weights yet.

    Attributes:
        routes: By each key that they fill.
        shapes: Of each key's stored floats. A quantized weight has none.
        unused: What each name is renamed to, for the tensors that the model lacks.
        experts: By their modules' names, those that are stored quantized. They have no routes.
    """

    def __init__(
        self, model: Model, checkpoint: Checkpoint, conversions: Sequence[Any] | None = None
    ) -> None:
        self.model, self.entries, self._cut = model, dict(checkpoint.entries), checkpoint.cut
        self.naming = Naming(model, conversions)
        self.slots = self.naming.slots
        self.ties = tie_groups(model)
        found, self.unused = self.naming.routes(self.entries)
        self.experts: dict[str, StoredExperts] = {}
        place_of = ExpertNames(self.naming).place_of
        found = self._take_experts(found, place_of)
        found += self._stack_floats({route.key for route in found}, place_of)
        self._expand_routers(found)
        self.routes: dict[str, Route] = {}
        self.shapes: dict[str, Shape] = {}
        for route in found:
            stored = [self.entries[name].shape for name in route.names]
            if None in stored:
                keys = self._quantized_keys(route)
            else:
                shapes = self.naming.shapes(route, stored)  # type: ignore[arg-type]
                self.shapes |= shapes
                keys = list(shapes)
            self.routes |= {key: route for key in keys if key in self.slots}
        for name in self.unused:
            if self.entries[name].shape is None and "expert" in name and self.is_expected(name):
                raise FileError(
                    f"{quote(self.entries[name].name)} is quantized, but this "
                    f"{type(model).__name__} has no such experts"
                )
            module, part = self._owner(self.unused[name])
            if module is not None and part.startswith(stack_names(module)) and "scale" in part:
                raise FileError(
                    f"{quote(self.entries[name].name)} is unused: its stack holds floats"
                )

    def source_of(self, key: str) -> str | None:
        """That key if it is stored, or else one that is tied to it."""
        return next((each for each in (key, *self.ties.get(key, ())) if each in self.routes), None)

    def entry_of(self, key: str) -> Entry:
        """The first, if several make it."""
        return self.entries[self.routes[key].names[0]]

    def is_quantized(self, key: str) -> bool:
        return key in self.routes and key not in self.shapes

    def read(self, key: str) -> Value:
        route = self.routes[key]
        if not self.is_quantized(key):
            tensors = [self.entries[name].read() for name in route.names]
            return self.naming.convert(route, tensors)[key]  # type: ignore[arg-type]
        layer = self._read_layers(route)[key]
        entry = self.entry_of(key)
        check_shape(entry, layer.weight.shape, shape_of(self.layer_of(key, entry)))
        return in_own_blocks(layer)

    def matrices(self, key: str) -> Iterator[Tensor]:
        """The experts of a stack of floats, read one at a time where the file allows it."""
        route, count = self.routes[key], len(self.slots[key])
        read_at = self.entry_of(key).read_at
        if route.converter is None and read_at is not None:
            yield from map(read_at, range(count))
        elif "MergeModulelist" in _operations(route) and _operations(route) <= _MERGING:
            names: dict[str, list[str]] = defaultdict(list)
            for name, pattern in zip(route.names, route.patterns, strict=True):
                names[pattern].append(name)
            for own in zip(*names.values(), strict=True):
                one = route._replace(names=list(own), patterns=list(names))
                tensors = [self.entries[name].read() for name in own]
                yield self.naming.convert(one, tensors)[key][0]  # type: ignore[arg-type]
        else:
            yield from self.read(key)  # type: ignore[misc]

    def biases(self, path: str, floats: FloatExperts) -> list[Tensor]:
        """Those of a module of experts, in the model's dtype."""
        keys = [f"{path}.{name}{BIAS}" for name in floats.shapes if floats.has_bias]
        found: Sequence[Any]
        if path in self.experts and self.experts[path].has_biases:
            found = self.experts[path].biases()
        else:
            for key in keys:
                if self.shapes.get(key) != (shape := self.slots[key].shape):
                    raise FileError(f"{quote(key)} must be stored, with shape {list(shape)}")
            found = [self.read(key) for key in keys]
        return [bias.to(self.slots[key].dtype) for key, bias in zip(keys, found, strict=True)]

    def layer_of(self, key: str, entry: Entry) -> torch.nn.Module:
        """The module that is to hold that quantized weight."""
        path, _, part = key.rpartition(".")
        module: torch.nn.Module = self.model.get_submodule(path)
        if part == "weight" and (is_plain_layer(module) or is_plain_embedding(module)):
            return module
        raise FileError(
            f"{quote(entry.name)} is quantized, but belongs to a {type(module).__name__}: only "
            "plain Linear, Conv1D and Embedding layers can be, and experts under their usual names"
        )

    def check(self, name: str) -> None:
        """Refuses floats that do not fit, and tensors that are missing or that a layer lacks."""
        for key, shape in self.shapes.items():
            if key in self.slots:
                self._check_floats(self.entry_of(key), shape, self.slots[key])
        for stored in self.unused:
            if self.is_expected(stored) and not self.is_leftover(stored):
                raise FileError(
                    f"{quote(self.entries[stored].name)} is unused: this "
                    f"{type(self.model).__name__} has no such tensor"
                )
        optional = (_ONLY_FOR_TRAINING, *(self.model._keys_to_ignore_on_load_missing or ()))
        held = {
            f"{path}.{stack}{end}"
            for path, each in self.experts.items()
            for stack in each.floats.shapes
            for end in ("", BIAS * each.has_biases)
        }
        for key in self.slots:
            if key not in held and self.source_of(key) is None and not _matches(optional, key):
                raise FileError(f"{quote(key)} is missing from {quote(name)}")

    def extras(self) -> list[str]:
        """The unused tensors that belong to other parts, such as a head for another task."""
        return [name for name in self.unused if not self.is_leftover(name)]

    def is_leftover(self, name: str) -> bool:
        """A buffer that the model computes, or the zero bias that GPTQ's tools give any layer."""
        if _matches(_STALE, name):
            return True
        module, part = self._owner(self.unused[name])
        if module is None:
            return False
        if part == "bias" and isinstance(values := self.entries[name].read(), Tensor):
            return not values.float().any()
        return part in module._non_persistent_buffers_set

    def is_ignored(self, name: str) -> bool:
        """Whether the model says that its checkpoints may hold such a tensor."""
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return _matches(patterns, name) or _matches(patterns, self.unused[name])

    def is_expected(self, name: str) -> bool:
        """Whether an unused tensor lies in a layer or a stack of layers that the model has."""
        if self.is_ignored(name):
            return False
        if self.entries[name].shape is None and "expert" in name:
            return True
        key = self.unused[name]
        module, _ = self._owner(key)
        first = re.sub(r"\.\d+\.", ".0.", f".{key}")[1:]
        return (module is not None and is_layer(module)) or any(
            each in self.slots for each in self._spellings(first)
        )

    def _take_experts(self, routes: list[Route], place_of: PlaceOf) -> list[Route]:
        """Returns the routes of all else."""
        quantized = [name for name, entry in self.entries.items() if entry.shape is None]
        paths = {place.path for name in quantized if (place := place_of(name))}
        held: dict[str, dict[Place, Entry]] = defaultdict(dict)
        taken: dict[str, Place] = {}
        for name, entry in self.entries.items() if paths else ():
            if (place := place_of(name)) and place.path in paths:
                taken[name] = place
                if (other := held[place.path].setdefault(place, entry)) is not entry:
                    raise FileError(f"{quote(entry.name)} has the place of {quote(other.name)}")
        for route in routes:
            if (place := taken.get(route.names[0])) is not None:
                known = {"Transpose"} if place.expert is None else _MERGING
                if not _operations(route) <= known:
                    raise FileError(f"{quote(route.names[0])} {_REARRANGED}")
        for path, entries in held.items():
            module = self.model.get_submodule(path)
            self.experts[path] = StoredExperts(path, module, entries, self._cut)
        self.unused = {name: key for name, key in self.unused.items() if name not in taken}
        return [route for route in routes if route.names[0] not in taken]

    def _stack_floats(self, filled: set[str], place_of: PlaceOf) -> list[Route]:
        """Each stack becomes an entry, under its key, in the place of its experts' entries."""
        names: dict[str, dict[Place, str]] = defaultdict(dict)
        for name in self.unused:
            if (place := place_of(name)) and place.expert is not None:
                names[place.path].setdefault(place, name)
        routes = []
        for path, own in names.items():
            if f"{path}.{DOWN}" in filled:
                continue
            with blaming(f"cannot stack {quote(next(iter(own.values())))}"):
                floats = float_experts(self.model.get_submodule(path))
            entries = {place: self.entries.pop(name) for place, name in own.items()}
            stacks = stacked_entries(path, floats, entries, self._cut)
            self.entries |= stacks
            routes += [Route(key, [key]) for key in stacks]
            for name in own.values():
                del self.unused[name]
        return routes

    def _expand_routers(self, routes: list[Route]) -> None:
        """Some tools quantize them as linear layers, which those of transformers are not."""
        found = {module for module in routers(self.model) if not is_plain_layer(module)}
        for route in routes if found else ():
            entry, (path, _, part) = self.entries[route.names[0]], route.key.rpartition(".")
            is_weight = entry.shape is None and route.converter is None and part == "weight"
            if is_weight and self.model.get_submodule(path) in found:
                shape = tuple(self.slots[route.key].shape)
                check_size(entry, self.slots[route.key], entry.nbytes)
                read = partial(_expanded, entry, path, shape)
                self.entries[route.names[0]] = entry._replace(shape=shape, read=read)

    def _spellings(self, key: str) -> tuple[str, ...]:
        prefix = f"{self.model.base_model_prefix}."
        return key, prefix + key, key.removeprefix(prefix)

    def _owner(self, key: str) -> tuple[torch.nn.Module | None, str]:
        for each in self._spellings(key):
            path, _, part = each.rpartition(".")
            try:
                return self.model.get_submodule(path), part
            except AttributeError:
                continue
        return None, key

    def _quantized_keys(self, route: Route) -> list[str]:
        entries = [self.entries[name] for name in route.names]
        self.layer_of(route.key, entries[0])
        check_size(entries[0], self.slots[route.key], sum(entry.nbytes for entry in entries))
        return [route.key] if route.converter is None else list(self._read_layers(route))

    def _read_layers(self, route: Route) -> dict[str, Layer]:
        path = route.key.rpartition(".")[0]
        classes = [kind.__name__ for kind in type(self.model.get_submodule(path)).__mro__]
        values = [
            entry.read_for(aliases=[path], classes=classes) if entry.read_for else entry.read()
            for entry in map(self.entries.__getitem__, route.names)
        ]
        layers = [each for each in values if isinstance(each, Layer)]
        if route.converter is None:
            return {route.key: layers[0]}
        refusal = f"{quote(route.names[0])} {_REARRANGED}"
        is_alike = len(layers) == len(values) and len({each.activations for each in layers}) == 1
        rows = is_alike and self.naming.rows(route, [each.weight.shape for each in layers])
        if not rows:
            raise FileError(refusal)
        try:
            stack = concatenate_rows([each.weight for each in layers])
        except ValueError as error:
            raise FileError(f"{refusal}: {error}") from None
        return {
            key: layers[0]._replace(weight=_with_one_global_scale(select_rows(stack, index)))
            for key, index in rows.items()
        }

    @staticmethod
    def _check_floats(entry: Entry, shape: Shape, slot: Tensor) -> None:
        check_shape(entry, shape, slot.shape)
        dtype = entry.dtype or slot.dtype
        if slot.is_floating_point() and not (dtype.is_floating_point and dtype.itemsize > 1):
            raise FileError(f"{quote(entry.name)} must be floats, got {short(dtype)}")


def _expanded(entry: Entry, path: str, shape: Shape) -> Tensor:
    layer = entry.read_for(aliases=[path], classes=["Linear"]) if entry.read_for else entry.read()
    assert isinstance(layer, Layer)
    check_shape(entry, layer.weight.shape, shape)
    return layer.weight.dequantize()


def _operations(route: Route) -> set[str]:
    return {type(each).__name__ for each in getattr(route.converter, "operations", ())}


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _with_one_global_scale(w: QuantizedTensor) -> QuantizedTensor:
    if w.global_scale is None or len(w.global_scale.unique()) > 1:
        return w
    return w._with({"global_scale": w.global_scale[:1].clone()})
