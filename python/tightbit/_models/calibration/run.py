"""A whole calibration."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from tightbit._functional.products import operand_dtype
from tightbit._models.calibration.batches import AUTO, Batch, CalibrationError, batches_of
from tightbit._models.calibration.budget import Budget
from tightbit._models.calibration.importance import is_importance_matrix, quantize_by_importance
from tightbit._models.calibration.job import Job
from tightbit._models.calibration.layers import Layers
from tightbit._models.calibration.sensitivity import measure
from tightbit._models.calibration.sequential import quantize_in_order
from tightbit._models.calibration.twin import Reader, Twin
from tightbit._models.messages import first_names
from tightbit._models.progress import Progress
from tightbit._native.formats import BY_NAME
from tightbit._native.targets import devices

_NAMED_LAYERS = 3


class CalibrationWarning(UserWarning):
    """Some layers were quantized without calibration."""


class Calibration:
    """It changes nothing but its job."""

    def __init__(self, job: Job, read: Reader) -> None:
        self.job, self._read = job, read
        recipe = job.recipe
        self._device = torch.device(recipe.calibration_device or _default_device(job))
        self._given = recipe.calibration
        self._is_matrix = is_importance_matrix(self._given)
        self._batches: list[Batch] = []
        if self._is_matrix and (recipe.has_static_activations() or not job.searches):
            raise CalibrationError(
                "an importance matrix only weights the search for scales: static activation scales "
                "need text, and scale_rule must be mse"
            )

    def choose_formats(self) -> None:
        """Rewrites those of the job's selection, if its recipe has a budget."""
        job = self.job
        if job.recipe.bits is None:
            return
        budget = Budget(job, job.recipe.bits)
        with self._working() as progress:
            batches = self._inputs(progress)
            measure(self._twin, budget.sensitivities, batches, job.recipe.seed, progress)
            budget.spend(self._device)

    def run(self) -> None:
        job = self.job
        with self._working() as progress:
            if self._is_matrix:
                path = Path(self._given).expanduser()
                quantize_by_importance(job, path, self._device, progress)
            else:
                batches = self._inputs(progress)
                quantize_in_order(self._twin, Layers(self._twin, job), batches, progress)
        self._release()
        wanted = (*job.linear_layers(), *job.selection.stacks)
        if missed := [name for name in wanted if name not in job.weights]:
            warnings.warn(
                f"tightbit: the calibration has nothing on {len(missed)} of {len(wanted)} layers, "
                f"which are quantized without it ({first_names(missed, _NAMED_LAYERS)})",
                CalibrationWarning,
                stacklevel=3,
            )

    @contextmanager
    def _working(self) -> Iterator[Progress]:
        with (
            Progress() as progress,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield progress

    @cached_property
    def _twin(self) -> Twin:
        recipe = self.job.recipe
        dtype = operand_dtype(self._device, recipe.bits or BY_NAME[recipe.format].code_bits)
        return Twin(self.job.model, self._read, self._device, dtype)

    def _inputs(self, progress: Progress) -> list[Batch]:
        if not self._batches:
            recipe, given = self.job.recipe, AUTO if self._is_matrix else self._given
            self._batches = batches_of(
                given, self._twin, recipe.calibration_tokens, recipe.seed, progress
            )
        return self._batches

    def _release(self) -> None:
        """The twin's modules refer to it, so its weights would wait for the garbage collector."""
        if (twin := vars(self).pop("_twin", None)) is not None:
            for module in twin.names:
                module._parameters.clear()
        self._batches = []


def _default_device(job: Job) -> torch.device:
    on_gpu = (p.device for p in job.model.parameters() if p.is_cuda)
    has_gpu = any(each.device.startswith("cuda") for each in devices())
    return next(on_gpu, torch.device("cuda" if has_gpu else "cpu"))
