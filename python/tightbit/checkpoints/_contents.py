"""What a model in memory is stored as: its tensors, under the names that its original had."""

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._models.fusion import fused_groups
from tightbit.checkpoints._container import Container, Description, Tensors, on_one_global_scale
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._held_model import HeldModel
from tightbit.checkpoints._layer import Checkpoint, Entry, Layer
from tightbit.checkpoints._naming import Route, Shape, original_tensors
from tightbit.checkpoints._open import open_checkpoint
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._skeleton import Model


class Contents(HeldModel):
    """Weights are unpacked only as `tensors` reaches them."""

    def __init__(self, model: Model, given: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(model, given)
        ties, apart = self._ties, self._apart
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


def describe(entry: Entry) -> Shape | Description:
    if entry.shape is not None:
        return entry.shape
    layer = entry.read()
    assert isinstance(layer, Layer)
    described = Description.of(layer)
    # No module says how a stack would be cut into layers.
    return described if len(layer.weight.shape) == 2 else described._replace(is_standard=False)
