"""From the names of stored tensors to a model's keys, by transformers' own conversions.

Most only rename. Some split, join or permute tensors, and where that only moves whole rows, it is
done to quantized weights as well.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._core.file_errors import blaming, quote
from tightbit.checkpoints._skeleton import Model

Shape = tuple[int, ...]


class Route(NamedTuple):
    """Stored tensors, and how they become some of the model's."""

    key: str
    """The first or only key that they fill."""
    names: list[str]
    converter: Any = None
    """None if one tensor is taken as it is."""
    patterns: Sequence[str] = ()
    """That of the converter's which each name matches."""


class Naming:
    """`conversions` are by default those that transformers would load the model with."""

    def __init__(self, model: Model, conversions: Sequence[Any] | None = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self.model = model
        self.slots: dict[str, Tensor] = model.state_dict(keep_vars=True)
        if conversions is None:
            conversions = get_model_conversion_mapping(model)
        self._conversions = list(conversions)
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._renamings: list[Any] = [
            each for each in conversions if not isinstance(each, WeightConverter)
        ]

    def rename(self, name: str) -> tuple[str, str | None]:
        """The key, which the model may lack, and any converter's pattern that the name matches."""
        from transformers.core_model_loading import rename_source_key

        known = (self.model.base_model_prefix, self.slots)
        found: tuple[str, str | None]
        found = rename_source_key(name, self._renamings, self._converters, *known)
        return (name, None) if found[0] not in self.slots and name in self.slots else found

    def routes(self, names: Iterable[str]) -> tuple[list[Route], dict[str, str]]:
        """Also what each unused name is renamed to."""
        from transformers.core_model_loading import dot_natural_key

        converters = {p: each for each in self._converters for p in each.source_patterns}
        routes: dict[str, Route] = {}
        unused = {}
        for name in sorted(names, key=dot_natural_key):
            key, pattern = self.rename(name)
            if key not in self.slots or (
                key in routes and None in (pattern, routes[key].converter)
            ):
                unused[name] = key
            elif pattern is None:
                routes[key] = Route(key, [name])
            else:
                route = routes.setdefault(key, Route(key, [], converters[pattern], []))
                route.names.append(name)
                route.patterns.append(pattern)  # type: ignore[attr-defined]
        return list(routes.values()), unused

    def used_conversions(self) -> list[Any]:
        return [each for each in self._conversions if each.was_used()]

    def convert(self, route: Route, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """By their keys."""
        if route.converter is None:
            return {route.key: tensors[0]}
        converter = copy.deepcopy(route.converter)
        for name, pattern, tensor in zip(route.names, route.patterns, tensors, strict=True):
            converter.add_tensor(route.key, name, pattern, tensor)
        with blaming(f"transformers cannot convert {quote(route.names[0])}"):
            found = converter.convert(route.key, model=self.model, config=self.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in found.items()}

    def shapes(self, route: Route, stored: Sequence[Shape]) -> dict[str, Shape]:
        """Of the tensors that `convert` gives."""
        empty = [torch.empty(shape, device="meta") for shape in stored]
        return {key: tuple(tensor.shape) for key, tensor in self.convert(route, empty).items()}

    def rows(self, route: Route, stored: Sequence[Shape]) -> dict[str, Tensor] | None:
        """For each key, its rows among those of the stored matrices, set one below another.

        None if the converter does anything but move whole rows. Numbered rows show what it does.
        """
        shapes = [*stored, *self.shapes(route, stored).values()]
        if any(len(shape) != 2 or shape[1] != stored[0][1] for shape in shapes):
            return None
        heights = [shape[0] for shape in stored]
        numbers = torch.arange(sum(heights), dtype=torch.float64)
        probe = torch.stack([numbers, numbers + 0.5], 1)
        found = self.convert(route, probe.split(heights))
        if any(rows.shape[1:] != (2,) for rows in found.values()):
            return None
        moved = torch.cat(list(found.values()))
        if not moved[moved[:, 0].argsort()].equal(probe):
            return None
        return {key: rows[:, 0].long() for key, rows in found.items()}


def original_tensors(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` would name and arrange these tensors of the model."""
    from transformers.core_model_loading import revert_weight_conversion

    with blaming("transformers cannot give the tensors their original names"):
        return dict(revert_weight_conversion(model, dict(tensors)))
