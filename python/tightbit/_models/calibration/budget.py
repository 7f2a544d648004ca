"""Gives each layer the format in which a budget of bits costs the model's output least."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tightbit._functional.compensation import weighted
from tightbit._models.calibration.batches import CalibrationError
from tightbit._models.calibration.job import Job
from tightbit._models.calibration.knapsack import Option, choose
from tightbit._models.calibration.sensitivity import Sensitivity
from tightbit._models.fusion import ALL_FUSED, fused_groups
from tightbit._native.formats import BY_NAME, extents_of, scale_shape
from tightbit.nn._float_layers import is_conv1d, shape_of

_GGUF = ("q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q5_0", "q5_k", "q5_1", "q6_k", "q8_0")
"""q4_0 and q4_1 are no smaller than others here, and less exact."""
_SAMPLED_ROWS = 32


class Budget:
    """Making one refuses a budget that cannot be met.

    Attributes:
        sensitivities: To be measured before `spend`, by the name of each parameter.
    """

    def __init__(self, job: Job, bits: float) -> None:
        self._job = job
        model, selection = job.model, job.selection
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._keys: dict[str, str] = {}
        self.sensitivities: dict[str, Sensitivity] = {}
        for name in selection.formats:
            layer = model.get_submodule(name)
            self._shapes[name], self._keys[name] = shape_of(layer), f"{name}.weight"
            self.sensitivities[self._keys[name]] = Sensitivity(is_conv1d(layer))
        for path, floats in selection.experts.items():
            for part, shape in floats.shapes.items():
                key = f"{path}.{part}"
                self._shapes[key], self._keys[key] = shape, key
                self.sensitivities[key] = Sensitivity(floats.is_transposed)

        self._groups = self._grouped()
        self._stored = [name for name in self._shapes if name == job.sharing(name)[0]]
        weights = sum(math.prod(self._shapes[name]) for name in self._stored)
        self._bytes = bits * weights / 8
        least = sum(
            min(self._size(group, f) for f in self._formats(group)) for group in self._groups
        )
        if least > self._bytes:
            raise CalibrationError(
                f"bits must be at least {math.ceil(800 * least / weights) / 100} for this model "
                f"with {job.recipe.format}, got {bits}"
            )

    def spend(self, device: torch.device) -> None:
        """Rewrites the formats of the job's selection."""
        items = []
        for group in self._groups:
            formats = self._formats(group)
            costs = [self._costs(name, formats, device) for name in group]
            items.append(
                [Option(f, self._size(group, f), sum(each[f] for each in costs)) for f in formats]
            )
        selection = self._job.selection
        for group, option in zip(self._groups, choose(items, self._bytes), strict=True):
            for name in group:
                table = selection.stacks if name in selection.stacks else selection.formats
                table[name] = option.format

    def _grouped(self) -> list[list[str]]:
        """Fused or tied layers have one format, as do the stacks of a block."""
        job, selection = self._job, self._job.selection
        stacks = [[f"{path}.{part}" for part in f.shapes] for path, f in selection.experts.items()]
        if not BY_NAME[job.recipe.format].has_inline_scales:
            # transformers reads all of a model's experts by one scheme.
            stacks = [list(selection.stacks)] if selection.stacks else []
        groups = {name: [name] for name in self._shapes}
        fused = fused_groups(selection.formats, ALL_FUSED)
        for together in (*fused, *stacks, *map(job.sharing, self._shapes)):
            joined = list(dict.fromkeys(other for name in together for other in groups[name]))
            groups |= dict.fromkeys(joined, joined)
        return [group for name, group in groups.items() if name == group[0]]

    def _formats(self, group: Iterable[str]) -> list[str]:
        """The recipe's, and others that the same kind of file can hold."""
        recipe = self._job.recipe
        if BY_NAME[recipe.format].has_inline_scales:
            names = [recipe.format, *_GGUF]
        else:
            names = [recipe.format, "int8"]
        widths = [self._shapes[name][-1] for name in group]
        fitting = (f for f in names if all(k % BY_NAME[f].block_size == 0 for k in widths))
        return list(dict.fromkeys(fitting))

    def _size(self, group: Iterable[str], format: str) -> int:
        """In bytes, scales and zero points included."""
        info, recipe, total = BY_NAME[format], self._job.recipe, 0
        block = (recipe.block if format == recipe.format else None) or info.default_block
        each = 0 if info.has_inline_scales else info.scale_dtype.itemsize
        if not recipe.symmetric and info.zero_point_dtype is not None:
            each += info.zero_point_dtype.itemsize
        for shape in (self._shapes[name] for name in group if name in self._stored):
            total += math.prod(shape) // info.block_size * info.type_size
            total += each * math.prod(scale_shape(shape, extents_of(block)))
        return total

    def _costs(self, name: str, formats: list[str], device: torch.device) -> Mapping[str, float]:
        """From a sample of rows, each drawn as often as it matters."""
        sensitivity = self.sensitivities[self._keys[name]]
        rows, columns = sensitivity.rows, sensitivity.columns
        if rows is None or columns is None or not rows.any():
            return dict.fromkeys(formats, 0.0)
        if not (rows.isfinite().all() and columns.isfinite().all()):
            raise CalibrationError(f"the calibration gives {name!r} a gradient that is not finite")
        running = rows.double().cumsum(0)
        steps = torch.arange(_SAMPLED_ROWS, device="cpu") + 0.5
        index = torch.searchsorted(running, steps.double() * running[-1] / _SAMPLED_ROWS)
        sample, columns = self._rows(name, index).to(device), columns.to(device)
        costs = {}
        for format in formats:
            w = weighted(sample, columns, self._job.trial_encoder(format, sample))
            squares = (w.dequantize() - sample).square().mean(0)
            costs[format] = float(squares.double() @ columns.double())
        return costs

    def _rows(self, name: str, index: Tensor) -> Tensor:
        if name not in self._job.selection.stacks:
            values = self._job.values(name)
            return values[index.to(values.device)]
        height = self._shapes[name][1]
        matrices = enumerate(self._job.matrices(name))
        return torch.cat([m[index[index // height == e] % height] for e, m in matrices])
