"""Recognises the modules of float experts that `Experts` can stand in for, by running them."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._functional.activation import Activation
from tightbit.nn._float_layers import BOUND_ATTRIBUTES, has_own_forward
from tightbit.nn._gates import Gate, OwnGate, equal_activation
from tightbit.nn._offload import fetch

GATE_UP, GATE, UP, DOWN = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
BIAS = "_bias"
"""It follows the name of a stack."""

_PROBE_WIDTH = 12
"""The hidden size at which a module is run."""
_PROBE_POWERS = (-4, -2, 0, 2, 4, 8, 12)
"""A token of each magnitude, so that some pass any limit."""


class FloatExperts(NamedTuple):
    """What a module has been seen to compute.

    Attributes:
        shapes: `(E, N, K)`, by the name of each of its two stacks.
        is_transposed: Whether it holds them as `[E, K, N]`.
        is_interleaved: Whether gate's rows alternate with up's.
        is_batched: Whether it is called with a batch of rows for each expert, and no routing.
    """

    shapes: dict[str, tuple[int, int, int]]
    activation: Gate
    has_bias: bool
    is_transposed: bool
    is_interleaved: bool
    is_batched: bool

    @property
    def first(self) -> str:
        return GATE_UP if GATE_UP in self.shapes else UP

    @property
    def num_experts(self) -> int:
        return self.shapes[DOWN][0]

    def shape_of(self, role: str) -> tuple[int, int, int]:
        """Of one of its stacks, or of gate or up alone."""
        if role in self.shapes:
            return self.shapes[role]
        count, rows, columns = self.shapes[self.first]
        return count, rows // 2, columns

    def stack(self, module: Module, name: str) -> Tensor:
        """`[E, N, K]`."""
        values = fetch(module, name).detach()
        return values.mT if self.is_transposed else values

    def biases(self, module: Module) -> list[Tensor]:
        return [fetch(module, name + BIAS) for name in self.shapes if self.has_bias]

    def joined(self, gate: Tensor, up: Tensor) -> Tensor:
        """Along the last axis, in the order of the module's rows."""
        if self.is_interleaved:
            return torch.stack([gate, up], -1).flatten(-2)
        return torch.cat([gate, up], -1)

    def split(self, both: Tensor) -> tuple[Tensor, ...]:
        return (both[..., ::2], both[..., 1::2]) if self.is_interleaved else both.chunk(2, -1)


def stack_names(module: Module) -> tuple[str, ...]:
    """Those of its two stacks, if it names them as transformers does."""
    stacks = {name for name, p in module._parameters.items() if p is not None and p.dim() == 3}
    return next((pair for pair in ((GATE_UP, DOWN), (UP, DOWN)) if stacks == {*pair}), ())


def float_experts(module: Module) -> FloatExperts:
    """Its weights are not read. A ValueError gives the reason why it cannot be replaced."""
    kind, names = type(module).__name__, stack_names(module)
    if not names:
        raise ValueError(f"a {kind} has no 3-D parameters {GATE_UP} and {DOWN}")
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    biases = {name + BIAS for name in names}
    has_bias = biases <= held
    if others := held - {*names} - (biases if has_bias else set()):
        raise ValueError(f"a {kind} also computes with {min(others)}")
    if has_own_forward(module):
        raise ValueError(f"the forward of this {kind} has been replaced")
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for shapes, is_transposed in _arrangements(module, names):
            try:
                found = _described(module, shapes, has_bias, is_transposed)
                if _is_faithful(module, found):
                    return found
            except Exception:  # Its code is arbitrary, and may not take this arrangement.
                continue
    raise ValueError(f"a {kind} computes something other than two products and an activation")


def _arrangements(
    module: Module, names: tuple[str, ...]
) -> Iterator[tuple[dict[str, tuple[int, int, int]], bool]]:
    first, down = (module.get_parameter(name) for name in names)
    for is_transposed in (False, True):
        count, hidden, width = (down.mT if is_transposed else down).shape
        shape = (count, width * (2 if names[0] == GATE_UP else 1), hidden)
        if [*(first.mT if is_transposed else first).shape] == [*shape] and down.numel() > 0:
            yield {names[0]: shape, DOWN: (count, hidden, width)}, is_transposed


def _described(
    module: Module, shapes: dict[str, tuple[int, int, int]], has_bias: bool, is_transposed: bool
) -> FloatExperts:
    own = OwnGate(twin_of(module, {}), GATE_UP in shapes)
    activation = equal_activation(own, shapes[DOWN][2], GATE_UP in shapes) or own
    is_interleaved = not getattr(module, "is_concatenated", True)
    if isinstance(activation, Activation):
        is_interleaved = activation.gate == "even_rows"
    is_batched = len(inspect.signature(type(module).forward).parameters) == 2
    return FloatExperts(shapes, activation, has_bias, is_transposed, is_interleaved, is_batched)


def twin_of(module: Module, parameters: dict[str, Tensor]) -> Any:
    """With other parameters, and none of the hooks that could hold on to the module's."""
    twin: Any = object.__new__(type(module))
    Module.__init__(twin)
    left_out = {*vars(twin), *BOUND_ATTRIBUTES}
    vars(twin).update({name: v for name, v in vars(module).items() if name not in left_out})
    vars(twin).update(_parameters=parameters, _modules=dict(module._modules), training=False)
    return twin


def _is_faithful(module: Module, found: FloatExperts) -> bool:
    """Runs its `forward` on narrow stacks. Small integers keep the first product exact."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        """Its rows overlap in memory, so the number of experts costs nothing."""
        strides = (3, 5, 1)[-len(shape) :]
        length = sum(size * stride for size, stride in zip(shape, strides, strict=True))
        values = torch.randint(-4, 5, (length,), generator=generator, dtype=torch.float32)
        return (values / 4).as_strided(shape, strides)

    count, rows, hidden = found.shapes[found.first]
    first = drawn(count, rows, _PROBE_WIDTH)
    down = drawn(count, _PROBE_WIDTH, found.shapes[DOWN][2])
    biases = [drawn(count, size) * found.has_bias for size in (rows, _PROBE_WIDTH)]
    parameters = {}
    for name, stack, bias in zip(found.shapes, (first, down), biases, strict=True):
        parameters[name] = stack.mT if found.is_transposed else stack
        parameters |= {name + BIAS: bias} if found.has_bias else {}
    twin = twin_of(module, parameters)
    for name in ("hidden_size", "hidden_dim"):
        if vars(twin).get(name) == hidden:
            vars(twin)[name] = _PROBE_WIDTH
    if hasattr(getattr(twin, "config", None), "_experts_implementation"):
        # transformers' other implementations do not run the class's own code.
        twin.config = copy.copy(twin.config)
        twin.config._experts_implementation_internal = "eager"

    def expert(index: int, x: Tensor) -> Tensor:
        activated = found.activation(x @ first[index].T + biases[0][index])
        return activated @ down[index].T + biases[1][index]

    magnitudes = torch.tensor(_PROBE_POWERS, dtype=torch.float32).exp2()
    x = drawn(len(magnitudes), _PROBE_WIDTH) * magnitudes[:, None]
    chosen = [count - 1, 0][:count]
    if found.is_batched:
        if found.has_bias or expert(0, 0 * x).any():
            return False  # `BatchedExperts` skips rows of zeros.
        actual = type(module).forward(twin, x.repeat(count, 1)).view(count, *x.shape)[chosen]
        expected = torch.stack([expert(index, x) for index in chosen])
    else:
        weights = 0.2 + torch.rand(len(x), len(chosen), generator=generator, dtype=torch.float32)
        ids = torch.tensor(chosen).repeat(len(x), 1)
        actual = type(module).forward(twin, x.clone(), ids, weights.clone())
        expected = torch.stack([expert(index, x) for index in chosen], 1)
        expected = (expected * weights[..., None]).sum(1)
    bound = 1e-4 * expected.abs().amax(-1, keepdim=True)
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= bound).all())
