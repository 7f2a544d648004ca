"""A module that is an RMS norm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tightbit._functional.decoder import describe_norms, rms_norm
from tightbit._models.blocks.probe import Refusal, probes, proving, require, run
from tightbit._native.library import ops

_OFFSETS = (0.0, 1.0)


def looks_like_norm(module: Module) -> bool:
    """torch's own is one op already."""
    weight = module._parameters.get("weight")
    return (
        weight is not None
        and weight.dim() == 1
        and _epsilon(module) is not None
        and module._parameters.get("bias") is None
        and not module._modules
        and not type(module).__module__.startswith("torch.")
    )


def _epsilon(module: Module) -> float | None:
    state = vars(module)
    value = state.get("variance_epsilon", state.get("eps"))
    return value if isinstance(value, float) else None


@dataclass(frozen=True)
class Norm:
    parameters: dict[str, Any]
    """The module's own dictionary, in which a new weight would show."""
    eps: float
    offset: float
    descriptor: str

    @staticmethod
    def prove(module: Module, dtype: torch.dtype, axes: int) -> "Norm":
        eps = _epsilon(module)
        if eps is None or not looks_like_norm(module):
            raise Refusal(f"{type(module).__name__} is no RMS norm")
        for offset in _OFFSETS:
            norm = Norm(module._parameters, eps, offset, describe_norms("optimize", eps, offset))
            try:
                with proving():
                    norm._check(module, dtype, axes)
            except Refusal:
                continue
            return norm
        raise Refusal(f"{type(module).__name__} differs from an RMS norm")

    def _check(self, module: Module, dtype: torch.dtype, axes: int) -> None:
        for probe in probes(dtype, axes):
            twin = probe.copy(module, {})
            x = probe.rows(len(twin.weight))
            probe.check("the norm", run(twin, x), self.of(x, twin))

    def of(self, x: Tensor, twin: Any) -> Tensor:
        """For a proof: with the weight of a copy of the module."""
        return rms_norm(x, twin.weight, eps=self.eps, weight_offset=self.offset)

    def operands(self, x: Tensor) -> Tensor:
        weight: Tensor = self.parameters["weight"]
        require(
            type(weight) in (Parameter, Tensor) and weight.dtype == x.dtype,
            "a norm's weight is no plain tensor of its input's dtype",
        )
        return weight

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.operands(x)
        # The module's own result would have the strides of its input.
        require(x.shape[-1] == weight.shape[0] and x.is_contiguous(), "its input has another form")
        out: Tensor = ops.rms_norm.default(x, weight, self.descriptor)
        return out
