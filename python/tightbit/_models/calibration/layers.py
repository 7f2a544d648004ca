"""From what a layer or a module of experts is called with, to its quantized weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._core.stacks import stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.compensation import Compensator
from tightbit._functional.moments import Moments, token_weights
from tightbit._functional.products import linear
from tightbit._models.calibration.batches import Batch, CalibrationError
from tightbit._models.calibration.job import Job
from tightbit._models.calibration.twin import Twin
from tightbit.nn import Linear
from tightbit.nn._float_experts import BIAS, DOWN, FloatExperts
from tightbit.nn._float_layers import is_conv1d

Decoded = tuple[Module, str, Callable[[torch.dtype], Tensor]]
"""A module, the name of its parameter, and the values that this has once it is quantized."""

_SEPARATE_EXPERT = re.compile(r"experts?[._]\d+\b")
_EXPERTS_BYTES = 2**30
"""A guess at the tokens that a module of experts keeps."""
_LEAST_SHARED = 4
"""An expert's Hessian starts from the diagonal of all tokens', with the weight of so many."""


class Call(NamedTuple):
    """Of a module."""

    arguments: list[Any]
    residual: Tensor | None = None
    """What the model adds to its output, if that is known."""


class LinearInputs:
    def __init__(self, layer: Any, twin: Twin, is_routed: bool) -> None:
        self.moments = Moments(shape_of_layer(layer)[1], twin.device, twin.operand_dtype)
        self._layer, self._is_routed = layer, is_routed

    def add(self, batch: Batch, call: Call, reference: Call | None) -> None:
        x = batch.rows(call.arguments[0])
        # The two streams send different tokens to an expert.
        if (
            reference is None
            or self._is_routed
            or reference.arguments[0].shape != call.arguments[0].shape
        ):
            self.moments.add(x)
        elif call.residual is None or reference.residual is None:
            self.moments.add(x, batch.rows(reference.arguments[0]))
        else:
            residual, weight = batch.rows(call.residual), self._layer.weight
            lost = (batch.rows(reference.residual) - residual).mul_(token_weights(residual))
            difference = batch.rows(reference.arguments[0]) - x
            weight = (weight.T if is_conv1d(self._layer) else weight).to(x.dtype)
            shortfall = linear(difference, weight, None, self.moments.operand_dtype)
            self.moments.add(x, shortfall=shortfall.add_(lost))


class ExpertInputs:
    """It keeps the tokens, which take less room than a Hessian for each expert would."""

    def __init__(self, floats: FloatExperts) -> None:
        self._floats = floats
        self._calls: list[tuple[Tensor, Tensor]] = []

    def add(self, batch: Batch, call: Call, reference: Call | None) -> None:
        x = call.arguments[0].reshape(-1, call.arguments[0].shape[-1])
        if self._floats.is_batched:
            ids = torch.arange(self._floats.num_experts, device=x.device)
            ids, live = ids.repeat_interleave(len(x) // len(ids)), x.any(-1)
            self._calls.append((x[live], ids[live, None]))
        else:
            self._calls.append((x.clone(), call.arguments[1].reshape(len(x), -1).clone()))

    def tokens(self) -> tuple[Tensor, Tensor] | None:
        """Their inputs, and the experts that each went to."""
        if not self._calls:
            return None
        x, ids = map(torch.cat, zip(*self._calls, strict=True))
        self._calls = []
        return x, ids


class Layers:
    """The twin's modules that are to be quantized. The results go to the job."""

    def __init__(self, twin: Twin, job: Job) -> None:
        self._twin, self._job = twin, job
        named = [*job.linear_layers(), *job.selection.experts]
        self.modules: dict[Module, str] = {}
        for name in named:
            self.modules.setdefault(twin.model.get_submodule(name), name)

    def is_routed(self, module: Module) -> bool:
        """Whether it is a layer of one expert."""
        return _SEPARATE_EXPERT.search(self.modules[module]) is not None

    def is_stack(self, module: Module) -> bool:
        return self.modules[module] in self._job.selection.experts

    def moments_bytes(self, module: Module) -> int:
        if self.is_stack(module):
            return _EXPERTS_BYTES
        return 8 * shape_of_layer(module)[1] ** 2

    def collector(self, group: Sequence[Module]) -> LinearInputs | ExpertInputs:
        if (floats := self._job.selection.experts.get(self.modules[group[0]])) is not None:
            return ExpertInputs(floats)
        return LinearInputs(group[0], self._twin, self.is_routed(group[0]))

    def quantize(
        self, group: Sequence[Module], inputs: LinearInputs | ExpertInputs
    ) -> Iterator[Decoded]:
        job = self._job
        if isinstance(inputs, ExpertInputs):
            yield from self._quantize_experts(group[0], inputs)
            return
        if inputs.moments.tokens == 0:
            return
        compensator = self._compensator(self.modules[group[0]], inputs.moments)
        for module in group:
            name = self.modules[module]
            job.note_input(name, inputs.moments.amax)
            if (w := job.weights.get(name)) is None:
                values = job.values(name).to(self._twin.device)
                # Another module reads a tied weight, and has none of this one's error to undo.
                corrects = not job.is_tied(name)
                w = compensator.quantize(values, job.encoder(name), job.searches, corrects)
                job.keep(name, w)
            yield module, "weight", partial(_operand, w.to(self._twin.device), is_conv1d(module))

    def _compensator(self, name: str, moments: Moments) -> Compensator:
        if not moments.is_finite():
            raise CalibrationError(
                f"the calibration gives {name!r} inputs that are not finite, or too large to square"
            )
        return Compensator(moments)

    def _quantize_experts(self, module: Module, inputs: ExpertInputs) -> Iterator[Decoded]:
        job, path, device = self._job, self.modules[module], self._twin.device
        floats = job.selection.experts[path]
        if (tokens := inputs.tokens()) is None:
            return
        x, ids = tokens
        dtype = self._twin.operand_dtype
        keys = [f"{path}.{part}" for part in floats.shapes]
        biases = [None] * floats.num_experts
        if floats.has_bias:
            biases = list(self._twin.place(self._twin.read(keys[0] + BIAS)))
        typical = torch.linalg.vector_norm(x, dim=0, dtype=torch.float32).square() / max(len(x), 1)
        results: tuple[list[QuantizedTensor], ...] = ([], [])
        for index, (first, down) in enumerate(zip(*map(job.matrices, keys), strict=True)):
            own, first, down = x[(ids == index).any(-1)], first.to(device), down.to(device)
            moments = Moments(x.shape[1], device, dtype)
            moments.add(own)
            moments.add_prior(typical * _LEAST_SHARED)
            encode = job.encoder(keys[0], first)
            w = self._compensator(path, moments).quantize(first, encode, job.searches)
            results[0].append(w.to("cpu"))

            moments = Moments(floats.shapes[DOWN][2], device, dtype)
            if len(own):
                matrices = (w.dequantize(own.dtype), first.to(own.dtype))
                outputs = (linear(own, m, biases[index], dtype) for m in matrices)
                moments.add(*map(floats.activation, outputs))
            encode = job.encoder(keys[1], down)
            w = self._compensator(path, moments).quantize(down, encode, job.searches)
            results[1].append(w.to("cpu"))
        for part, key, result in zip(floats.shapes, keys, results, strict=True):
            job.keep(key, w := stack(result, floats.num_experts))
            yield module, part, partial(_decoded_stack, w, device, floats.is_transposed)


def shape_of_layer(module: Any) -> tuple[int, int]:
    """A twin's weight need not be a Parameter."""
    rows, columns = module.weight.shape
    return (columns, rows) if is_conv1d(module) else (rows, columns)


def _decoded(w: QuantizedTensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
    return w.dequantize(dtype).mT if is_transposed else w.dequantize(dtype)


def _operand(w: QuantizedTensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
    """A CPU multiplies the codes several times as fast as their floats."""
    if w.device.type != "cpu":
        return _decoded(w, is_transposed, dtype)
    weight: Tensor = Linear(w, dtype=dtype).weight
    return weight.mT if is_transposed else weight


def _decoded_stack(
    w: QuantizedTensor, device: torch.device, is_transposed: bool, dtype: torch.dtype
) -> Tensor:
    return _decoded(w.to(device), is_transposed, dtype).contiguous()
