"""What the proofs share. Each runs a copy of a block on the CPU, with stand-ins for its weights.

A stand-in notes its input and returns values of our choosing. So a proof sees each step of the
block alone, needs no product, and holds whatever the weights are or become.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_MOST_ELEMENTS = 1 << 22
"""Of a tensor that a copy replaces with noise."""


class Refusal(Exception):
    """Why a block is not fused."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Refusal(reason)


@contextmanager
def proving() -> Iterator[None]:
    with refusing(), torch.no_grad(), torch.device("cpu"):
        yield


@contextmanager
def refusing() -> Iterator[None]:
    """Whatever the block raises is a refusal too."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"its code does more than the fused ops: {error!r}") from None


class Probe:
    """Values whose size differs from token to token, which brings out any epsilon and any clamp.

    Float32 shows small differences. Another dtype shows what the block does only in that one.
    """

    def __init__(self, dtype: torch.dtype, tokens: tuple[int, ...]) -> None:
        self.dtype, self.tokens = dtype, tokens
        self._generator = torch.Generator().manual_seed(0)
        top = 4 if dtype == torch.float32 else 1
        count = torch.Size(tokens).numel()
        self._sizes = torch.logspace(-top, top, count, dtype=torch.float32).view(*tokens, 1)
        self._tolerance = 2e-6 if dtype == torch.float32 else 2**-5

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self.dtype)

    def rows(self, columns: int) -> Tensor:
        return (self.noise(*self.tokens, columns) * self._sizes).to(self.dtype)

    def check(self, step: str, found: object, expected: Tensor) -> None:
        is_equal = (
            isinstance(found, Tensor)
            and (found.shape, found.dtype) == (expected.shape, expected.dtype)
            and (
                (found.float() - expected).abs()
                <= self._tolerance * expected.float().abs().amax(-1, keepdim=True)
            ).all()
        )
        require(is_equal, f"{step} differs from the fused ops'")

    def copy(self, module: Module, stand_ins: dict[Module, Module]) -> Any:
        """With its class's own `forward`, no hooks, and noise in all its tensors."""
        if module in stand_ins:
            return stand_ins[module]
        twin = object.__new__(type(module))
        state = vars(twin)
        state |= vars(module)
        state.pop("forward", None)
        state |= {name: type(d)() for name, d in state.items() if name.endswith("_hooks")}
        for kind in ("_parameters", "_buffers"):
            state[kind] = {name: self._replacement(t) for name, t in state[kind].items()}
        state["_modules"] = {
            name: None if child is None else self.copy(child, stand_ins)
            for name, child in module._modules.items()
        }
        twin.training = False
        return twin

    def _replacement(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        require(tensor.numel() <= _MOST_ELEMENTS, "it has weights that the fused ops do not take")
        return self.noise(*tensor.shape)


def run(twin: Module, x: Tensor, **arguments: Any) -> Any:
    """A copy's result. It may change neither its input nor itself, as the fused ops would not."""

    def state() -> list[Any]:
        modules = (each for each in twin.modules() if not isinstance(each, StandIn))
        return [
            (name, id(value), len(value) if isinstance(value, (list, dict)) else 0)
            for module in modules
            for name, value in vars(module).items()
        ]

    given, before = x.clone(), state()
    result = twin(given, **arguments)
    require(torch.equal(given, x), "it writes to its input")
    require(state() == before, "it keeps something from each call")
    return result


class StandIn(Module):
    def __init__(self, output: Tensor, returns_pair: bool = False) -> None:
        super().__init__()
        self.output, self._returns_pair = output, returns_pair
        self._inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        self._inputs.append(x.clone())
        return (self.output.clone(), None) if self._returns_pair else self.output.clone()

    @property
    def input(self) -> Tensor | None:
        """None unless it was called exactly once."""
        return self._inputs[0] if len(self._inputs) == 1 else None


def probes(dtype: torch.dtype, axes: int) -> list[Probe]:
    """For inputs of that dtype, with so many axes. The first has several tokens to a sequence."""
    ones = (1,) * (axes - 2)
    many = (3, *ones[1:], 5) if ones else (15,) * (axes - 1)
    return [Probe(torch.float32, many), Probe(dtype, (4, *ones)[: axes - 1])]
