"""Quantizes a checkpoint of floats into a GGUF file, one weight at a time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tightbit._core.settings import Settings
from tightbit._core.stacks import stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.recipe import Recipe
from tightbit._models.ties import declared_ties
from tightbit.checkpoints._convert import Conversion
from tightbit.checkpoints._gguf_output import HEAD_KEY, VISION_MODULES, GgufOutput, is_of_vision
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints._load import read_generation_config
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints.conventions.gguf.writer.config import WITH_VISION, family_of
from tightbit.checkpoints.conventions.gguf.writer.tensors import Weight, check_format


class GgufConversion(Conversion):
    """Gives the file that `quantize_model` and `save` would."""

    def __init__(self, source: Location, recipe: Recipe, quantizes_activations: bool) -> None:
        check_format("", recipe.format)
        if source.gguf is None:
            model_type = Settings.from_json(source.file(CONFIG)).values.get("model_type")
            family_of(model_type)
            if model_type == WITH_VISION:
                recipe = recipe._replace(skip=(*recipe.skip, *VISION_MODULES))
        super().__init__(source, recipe, quantizes_activations)
        self.kept = [
            kept._replace(names=names)
            for kept in self.kept
            if (names := [name for name in kept.names if not is_of_vision(name)])
        ]
        model, self._device = self._placement.model, torch.device("cpu")
        if model.can_generate():
            read_generation_config(model, source)
        keys = [key for key in self._placement.slots if key != HEAD_KEY or not self._is_tied()]
        generation = getattr(model, "generation_config", None)
        weights = {key: self._weight(key) for key in keys}
        self._output = GgufOutput(model.config, generation, weights, source)

    @property
    def steps(self) -> int:
        return len(self._output.sources)

    def write(self, path: Path, device: torch.device, advance: Callable[[str], None]) -> None:
        self._device = device
        self._output.write(path, advance)

    def _is_tied(self) -> bool:
        """Whether the head will have the table's bytes."""
        placement = self._placement
        table = declared_ties(placement.model).get(HEAD_KEY)
        if table is None or self._weight(table).kind != self._weight(HEAD_KEY).kind:
            return False
        if not {table, HEAD_KEY} <= placement.routes.keys():
            return True
        ours, theirs = map(placement.read, (table, HEAD_KEY))
        return isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.equal(theirs)

    def _weight(self, key: str) -> Weight:
        name, slot = key.removesuffix(".weight"), self._placement.slots[key]
        format = self.selection.stacks.get(key) or self.selection.formats.get(name)
        shape = self.shapes.get(name, tuple(slot.shape))
        return Weight(shape, format or slot.dtype, partial(self._read, key))

    def _read(self, key: str) -> Tensor | QuantizedTensor:
        if key in self.selection.stacks:
            return stack(self._measured(key, self._device), self.shapes[key][0])
        value = self._value(key, self._device)
        return value.weight if isinstance(value, Layer) else value
