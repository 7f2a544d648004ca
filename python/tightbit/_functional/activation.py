"""The activation between an expert's two products, as data."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from tightbit._core.checks import check_flags
from tightbit._native.descriptor import extend

_OP = "Activation"
# In the order of the enumerators in experts.h.
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
GATES = ("first_half", "even_rows", None)


@dataclass(frozen=True)
class Activation:
    """`function(min(g, limit)) * (clamp(u, -limit, limit) + up_offset)`, for a gate g and up u.

    `moe` runs it in its own kernels. Calling it on `[..., 2 * I]` floats computes it with torch.

    Args:
        function: "silu", "gelu", "gelu_tanh", "relu", or "relu2" for its square.
        gate: Which rows of the first projection are the gate's: "first_half" or "even_rows". With
            None, all are, and there is no u.
        alpha: "silu" is `g * sigmoid(alpha * g)`.
        limit: None clamps nothing.
        limits_result: Whether the limit caps the function's result in place of its argument.
    """

    function: str = "silu"
    _: KW_ONLY
    gate: str | None = "first_half"
    alpha: float = 1.0
    limit: float | None = None
    limits_result: bool = False
    up_offset: float = 0.0
    _descriptor: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _require(self.function in FUNCTIONS, "function", f"one of {FUNCTIONS}", self.function)
        _require(self.gate in GATES, "gate", f"one of {GATES}", self.gate)
        check_flags(_OP, limits_result=self.limits_result)
        for name in ("alpha", "up_offset", *(() if self.limit is None else ("limit",))):
            value = getattr(self, name)
            _require(isinstance(value, Real) and math.isfinite(value), name, "a number", value)
            object.__setattr__(self, name, float(value))
        _require(self.limit is None or self.limit > 0, "limit", "positive", self.limit)
        _require(self.function == "silu" or self.alpha == 1, "alpha", "1 but for silu", self.alpha)
        has_up = self.gate is not None
        _require(has_up or self.up_offset == 0, "up_offset", "0 without a gate", self.up_offset)
        descriptor = extend(
            f"function={FUNCTIONS.index(self.function)} gate={GATES.index(self.gate)}",
            alpha=self.alpha,
            limit=self.limit,
            limits_result=int(self.limits_result),
            up_offset=self.up_offset,
        )
        object.__setattr__(self, "_descriptor", descriptor)

    def __call__(self, projected: Tensor) -> Tensor:
        if self.gate is None:
            return self._of_gate(projected)
        if projected.shape[-1] % 2 != 0:
            raise ValueError(
                f"tightbit.{_OP}: gate and up must be equally wide, got {projected.shape[-1]} "
                "columns for both"
            )
        if self.gate == "even_rows":
            gate, up = projected[..., ::2], projected[..., 1::2]
        else:
            gate, up = projected.tensor_split(2, -1)
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
        return self._of_gate(gate) * (up + self.up_offset)

    def _of_gate(self, gate: Tensor) -> Tensor:
        if self.limit is not None and not self.limits_result:
            gate = gate.clamp(max=self.limit)
        if self.function == "silu":
            gate = silu(gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)
        elif self.function in ("gelu", "gelu_tanh"):
            gate = gelu(gate, approximate="none" if self.function == "gelu" else "tanh")
        else:
            gate = gate.relu() if self.function == "relu" else gate.relu().square()
        return gate.clamp(max=self.limit) if self.limit is not None and self.limits_result else gate


def _require(holds: bool, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise ValueError(f"tightbit.{_OP}: {name} must be {wanted}, got {value!r}")


_BY_NAME = {name: Activation(name) for name in FUNCTIONS}

ActivationLike = str | Activation | Callable[[Tensor], Tensor]


def as_activation(op: str, activation: ActivationLike) -> Callable[[Tensor], Tensor]:
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in _BY_NAME:
        raise ValueError(
            f"tightbit.{op}: activation must be one of {', '.join(FUNCTIONS)}, an Activation or a "
            f"function, got {activation!r}"
        )
    return _BY_NAME[activation]
