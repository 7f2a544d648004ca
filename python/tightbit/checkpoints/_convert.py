"""Quantizes a checkpoint of floats one file at a time, without ever holding the model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.rows import decoded_rows
from tightbit._core.stacks import stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.recipe import Recipe
from tightbit._models.report import account
from tightbit._models.ties import declared_ties
from tightbit._native.formats import BY_NAME, WHOLE, Block, extents_of
from tightbit.checkpoints._companions import copy_companions
from tightbit.checkpoints._container import Container, Description, Tensors
from tightbit.checkpoints._contents import describe
from tightbit.checkpoints._layer import InputActivations, Layer, Value
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._naming import Route, original_tensors
from tightbit.checkpoints._open import is_quantized, open_checkpoint
from tightbit.checkpoints._output import Output
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._quantizing import Quantizing
from tightbit.checkpoints._skeleton import skeleton_of
from tightbit.checkpoints.conventions.compressed_tensors_writer import FORMATS
from tightbit.nn._float_layers import shape_of

_INT4_GROUPS = (128, 64, 32)


class Conversion:
    """Making one checks all that can be checked before the work.

    Args:
        quantizes_activations: Tells engines to quantize inputs to the weights' format.

    Attributes:
        shapes: Of the layers and stacks that are quantized, by name.
        kept: The account of all that is not.
        errors: Each finished layer's relative RMS error.
    """

    def __init__(self, source: Location, recipe: Recipe, quantizes_activations: bool) -> None:
        if is_quantized(source):
            what = "a GGUF file" if source.gguf else "quantized already"
            raise FileError(f"{quote(source.name)} is {what}: give the original model")
        self._source, self._checkpoint = source, open_checkpoint(source)
        model = skeleton_of(source, self._checkpoint)
        self._placement = placement = Placement(model, self._checkpoint)
        placement.check(source.name)
        self.source_bytes = sum(entry.nbytes for entry in placement.entries.values())
        self._quantizing = Quantizing(placement, recipe)
        self.selection = self._quantizing.selection
        self.kept = account(model, self.selection)
        self.shapes: dict[str, tuple[int, ...]] = {
            name: shape_of(model.get_submodule(name)) for name in self.selection.formats
        }
        for path, floats in self.selection.experts.items():
            self.shapes |= {f"{path}.{name}": shape for name, shape in floats.shapes.items()}
        self.block = self._choose_block(recipe)
        self._quantizing.recipe = recipe._replace(block=self.block)
        self._activations = InputActivations(recipe.format) if quantizes_activations else None
        if self._activations is not None and recipe.has_static_activations():
            # Each layer has its own by the time that it is written.
            self._activations = self._activations._replace(scale=1.0)
            if self.selection.experts:
                raise FileError("experts can have no static activation scales: skip them")
        self._quantizing.choose_formats()
        self.errors: dict[str, float] = {}

        layers = {f"{name}.weight": self._describe(name) for name in self.selection.formats}
        experts = {
            path: (floats, {name: self._describe(f"{path}.{name}") for name in floats.shapes})
            for path, floats in self.selection.experts.items()
        }
        ties = declared_ties(model).items()
        apart = {a for a, b in ties if (a in layers) != (b in layers)}
        self._routes = placement.routes | self._added_routes(ties, apart)
        extras = {name: describe(placement.entries[name]) for name in placement.extras()}
        self.container = Container(
            placement.naming, self._routes, layers, apart, extras, None, experts
        )

    @property
    def steps(self) -> int:
        return len({route.key for route in self._routes.values()})

    def calibrate(self) -> None:
        """`run` would do it too, but it needs no output."""
        self._quantizing.calibrate()

    def run(self, output: Output, device: torch.device, advance: Callable[[str], None]) -> None:
        placement = self._placement
        copy_companions(self._source, output.folder)
        files: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, route in self._routes.items():
            files[placement.entry_of(placement.source_of(key) or key).file][route.key].append(key)
        extras: dict[str, list[str]] = defaultdict(list)
        for name in placement.extras():
            extras[placement.entries[name].file].append(name)
        for file in sorted({*files, *extras}):
            for first, keys in files[file].items():
                advance(first)
                for tensors in self._convert(self._routes[first], keys, device):
                    output.add(tensors)
            for name in extras[file]:
                output.add(self.container.encode(name, placement.entries[name].read()))
            output.end_shard()
        output.finish(self.container.config(self._checkpoint.config))

    def _choose_block(self, recipe: Recipe) -> Block:
        info, block = BY_NAME[recipe.format], recipe.block
        if block is None and info.name == "int4":
            widths = (k for *_, k in self.shapes.values() if k % _INT4_GROUPS[-1] == 0)
            common = math.gcd(*widths)
            return 1, next(group for group in _INT4_GROUPS if common % group == 0)
        if block is None or info.has_fixed_block:
            return info.default_block
        rows, width = extents_of(block)
        for name, (*_, k) in self.shapes.items():
            if rows == 1 and width != WHOLE and k % width != 0:
                raise FileError(
                    f"{quote(name)} has rows of {k} values, and these blocks need a multiple of "
                    f"{width}: choose another block, or skip the layer"
                )
        return block

    def _describe(self, name: str) -> Description:
        recipe, stacks = self._quantizing.recipe, self.selection.stacks
        format = stacks.get(name) or self.selection.formats[name]
        block = self.block if format == recipe.format else BY_NAME[format].default_block
        block = "row" if block == "tensor" and name in stacks else block
        columns, is_standard = self.shapes[name][-1], format in FORMATS
        return Description(format, block, columns, recipe.symmetric, self._activations, is_standard)

    def _added_routes(self, ties: Iterable[tuple[str, str]], apart: set[str]) -> dict[str, Route]:
        """A quantized head and its table of floats are stored apart."""
        routes = {}
        for key in {key for pair in ties if pair[0] in apart for key in pair}:
            if key not in self._placement.routes:
                (name,) = original_tensors(self._placement.model, {key: self._placement.slots[key]})
                routes[key] = Route(key, [name])
        return routes

    def _convert(self, route: Route, keys: list[str], device: torch.device) -> Iterable[Tensors]:
        placement = self._placement
        if stacks := [key for key in keys if key in self.selection.stacks]:
            return self._convert_stacks(route, stacks, keys, device)
        is_stored = route.key in placement.routes
        if is_stored and not any(key.removesuffix(".weight") in self.shapes for key in keys):
            return [self.container.encode(n, placement.entries[n].read()) for n in route.names]
        stored = [placement.entries[name].shape or () for name in route.names if is_stored]
        return self.container.encode_route(route, stored, {k: self._value(k, device) for k in keys})

    def _convert_stacks(
        self, route: Route, stacks: list[str], keys: list[str], device: torch.device
    ) -> Iterator[Tensors]:
        if stacks != keys:
            raise FileError(f"{quote(route.names[0])} also fills experts that stay in floats")
        for key in stacks:
            path, _, role = key.rpartition(".")
            weight = stack(self._measured(key, device), self.shapes[key][0])
            yield from self.container.encode_stack(path, role, Layer(weight, self._activations))

    def _measured(self, key: str, device: torch.device) -> Iterator[QuantizedTensor]:
        """A stack's experts. Its error is set once all have been taken."""
        squares = []
        for weight, values in self._quantizing.experts(key, device):
            squares.append(_squares(weight, values))
            yield weight
        self.errors[key] = _relative_error(*map(sum, zip(*squares, strict=True)))

    def _value(self, key: str, device: torch.device) -> Value:
        name = key.removesuffix(".weight")
        if name not in self.shapes:
            return self._placement.read(self._placement.source_of(key) or key)
        weight, values = self._quantizing.quantize(name, device)
        self.errors[name] = _relative_error(*_squares(weight, values))
        scale = self._quantizing.static_options(name).get("activation_scale")
        return Layer(weight, self._activations and self._activations._replace(scale=scale))


def _squares(w: QuantizedTensor, values: Tensor) -> tuple[float, float]:
    """The sums of the squared errors, and of the squared values."""
    error = total = 0.0
    for rows, decoded in decoded_rows(w):
        original = values[rows].flatten().float()
        difference = decoded.flatten().sub_(original)
        error += float(difference @ difference)
        total += float(original @ original)
    return error, total


def _relative_error(error: float, total: float) -> float:
    return math.sqrt(error / total) if total else 0.0
