"""Quantizes the layers of a checkpoint of floats, one at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.stacks import matrix_of
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.calibration.job import Job
from tightbit._models.calibration.run import Calibration
from tightbit._models.fusion import GlobalScales
from tightbit._models.recipe import Recipe
from tightbit._models.selection import select_layers
from tightbit._native.formats import FLOAT_DTYPES
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._placement import Placement
from tightbit.nn._float_layers import is_conv1d


class Quantizing:
    """Gives the bytes that `quantize_model` would give on the loaded model."""

    def __init__(self, placement: Placement, recipe: Recipe) -> None:
        self._placement = placement
        absent = {
            key
            for key, slot in placement.slots.items()
            if placement.shapes.get(placement.source_of(key) or "") != slot.shape
        }
        self.selection = select_layers(placement.model, recipe, absent)
        self._job = Job(placement.model, self.selection, recipe, self.values, self._matrices)
        self._calibration = Calibration(self._job, self._tensor) if recipe.is_calibrated() else None
        self._global_scales = GlobalScales(self.selection.formats, self.values)

    @property
    def recipe(self) -> Recipe:
        return self._job.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        self._job.recipe = recipe

    def choose_formats(self) -> None:
        """Spends any budget of bits, which changes the formats in `selection`."""
        if self._calibration is not None:
            self._calibration.choose_formats()

    def calibrate(self) -> None:
        """Runs any calibration, once. Its quantized weights are kept, but no floats."""
        if self._calibration is not None:
            self._calibration.run()
            self._calibration = None

    def static_options(self, name: str) -> dict[str, float]:
        """A layer's `activation_scale`, if the recipe wants one."""
        self.calibrate()
        return self._job.static_options(name)

    def values(self, name: str) -> Tensor:
        """A layer's `[N, K]` floats, in the model's dtype."""
        placement, key = self._placement, f"{name}.weight"
        values = self._checked(key, placement.read(placement.source_of(key) or key))
        return values.T if is_conv1d(placement.model.get_submodule(name)) else values

    def quantize(self, name: str, device: torch.device) -> tuple[QuantizedTensor, Tensor]:
        """A layer's weight, and the floats that it stands for."""
        self.calibrate()
        if name in self._job.weights:
            return self._job.weights[name].to(device), self.values(name).to(device)
        scale = self._global_scales.of(name)
        return self._quantize(
            name, self.values(name).to(device), self.selection.formats[name], scale
        )

    def experts(self, key: str, device: torch.device) -> Iterator[tuple[QuantizedTensor, Tensor]]:
        """As `quantize`, for each expert of a stack in turn."""
        self.calibrate()
        for index, matrix in enumerate(self._matrices(key)):
            values = matrix.to(device)
            if key in self._job.weights:
                yield matrix_of(self._job.weights[key], index).to(device), values
            else:
                yield self._quantize(key, values, self.selection.stacks[key], None)

    def _matrices(self, key: str) -> Iterator[Tensor]:
        is_transposed = self.selection.experts[key.rpartition(".")[0]].is_transposed
        for matrix in self._placement.matrices(key):
            yield self._checked(key, matrix.T if is_transposed else matrix)

    def _tensor(self, key: str) -> Tensor:
        """Any parameter or buffer. It is on the meta device if it is not stored."""
        placement = self._placement
        if (source := placement.source_of(key)) is None:
            return torch.empty(0, device="meta")
        values = placement.read(source)
        assert isinstance(values, Tensor)
        return values.to(placement.slots[key].dtype)

    def _checked(self, key: str, values: object) -> Tensor:
        placement = self._placement
        stored = quote(placement.entry_of(placement.source_of(key) or key).name)
        assert isinstance(values, Tensor)
        if values.dtype not in (*FLOAT_DTYPES, torch.float64):
            raise FileError(f"{stored} must be floats, got {short(values.dtype)}")
        values = values.to(placement.slots[key].dtype)
        if values.numel() > 0 and not torch.stack(values.aminmax()).isfinite().all():
            raise FileError(f"{stored} holds values that are not finite")
        return values

    def _quantize(
        self, name: str, values: Tensor, format: str, scale: float | None
    ) -> tuple[QuantizedTensor, Tensor]:
        try:
            return self.recipe.quantize(values, format, scale), values
        except ValueError as error:
            raise FileError(f"at {quote(name)}: {error}") from None
