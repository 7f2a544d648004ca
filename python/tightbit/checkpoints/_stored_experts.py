"""Reads the quantized experts of one module, whether they are stored stacked or one by one."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._core.file_errors import FileError, quote
from tightbit._core.rows import select_rows
from tightbit._core.stacks import in_one_scheme, join_gate_and_up, matrix_of, stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._expert_names import Place, in_stored_order
from tightbit.checkpoints._layer import (
    Cut,
    Entry,
    InputActivations,
    Layer,
    check_shape,
    check_size,
    in_own_blocks,
)
from tightbit.nn._float_experts import DOWN, GATE, GATE_UP, UP, float_experts


class StoredExperts:
    """Making one checks that each expert has all its projections.

    Attributes:
        floats: What the model's module computes.
        entries: All that it reads.
    """

    def __init__(self, path: str, module: Module, entries: Mapping[Place, Entry], cut: Cut) -> None:
        self._path, self.entries = path, dict(entries)
        self.first = next(entry for entry in entries.values() if entry.shape is None)
        self.nbytes = sum(entry.nbytes for entry in entries.values())
        check_size(self.first, module.get_parameter(DOWN), self.nbytes)
        try:
            self.floats = float_experts(module)
        except ValueError as error:
            raise FileError(f"{quote(self.first.name)} is quantized, but {error}") from None
        self._roles, self._order = list(self.floats.shapes), self.floats
        if self.floats.first == GATE_UP and not any(place.role == GATE_UP for place in entries):
            self._roles = [GATE, UP, DOWN]
            self._order = in_stored_order(self.floats, cut, self.first)
        self.has_biases = self.floats.has_bias and any(place.is_bias for place in entries)
        """Whether each expert has its own. Otherwise they are stored as the model holds them."""
        self._check_places()

    def read(self, experts: Sequence[int] | None = None) -> list[Layer]:
        """The stacks of these experts: gate and up in one if they can be, and then down."""
        chosen = range(self.floats.num_experts) if experts is None else experts
        *first, down = self._roles
        try:
            return [*self._stacks(first, chosen), *self._stacks([down], chosen)]
        except FileError:
            raise
        except ValueError as error:
            raise FileError(f"cannot stack {quote(self.first.name)}: {error}") from None

    def biases(self) -> list[Tensor]:
        def of(role: str) -> Tensor:
            places = (
                Place(self._path, role, expert, True) for expert in range(self.floats.num_experts)
            )
            return torch.stack([self.entries[place].read() for place in places])  # type: ignore[misc]

        *first, down = map(of, self._roles)
        return [first[0] if len(first) == 1 else self._order.joined(*first), down]

    def layer_at(self, place: Place) -> Layer:
        """One entry, as it is stored."""
        entry, shape = self.entries[place], self.floats.shape_of(place.role)
        # Settings may name the layer as the model would have it, or the whole module.
        index = "" if place.expert is None else f".{place.expert}"
        aliases = [f"{self._path}{index}.{place.role}", self._path]
        if entry.read_for is None:
            layer = entry.read()
        elif place.expert is not None:
            layer = entry.read_for(aliases=aliases, is_expert=True)
        else:
            layer = entry.read_for(
                aliases=aliases,
                is_transposed=len(entry.codes_shape) == 3 and self._is_transposed(),
                is_interleaved=self.floats.is_interleaved,
            )
        assert isinstance(layer, Layer)
        check_shape(entry, layer.weight.shape, shape if place.expert is None else shape[1:])
        return in_own_blocks(layer)._replace(activations=_dynamic(layer.activations))

    def _is_transposed(self) -> bool:
        """Writers differ. The place of N shows it, and a square stack is as the other one."""
        for place, entry in self.entries.items():
            rows = self.floats.shape_of(place.role)[1]
            if len(entry.codes_shape) == 3 and entry.codes_shape[1:].count(rows) == 1:
                return entry.codes_shape[2] == rows
        return self.floats.is_transposed

    def _check_places(self) -> None:
        wanted = []
        for role in self._roles:
            each = [Place(self._path, role, expert) for expert in range(self.floats.num_experts)]
            is_stacked = (whole := Place(self._path, role)) in self.entries
            wanted += [whole] if is_stacked else each
            wanted += [place._replace(is_bias=True) for place in each if self.has_biases]
        for place in wanted:
            if place not in self.entries:
                what = f"{place.role}{' bias' * place.is_bias} of expert {place.expert}"
                raise FileError(f"the {what} is missing, beside {quote(self.first.name)}")
            entry = self.entries[place]
            if place.is_bias:
                check_shape(entry, entry.shape or (), self.floats.shape_of(place.role)[1:2])
            elif entry.shape is not None:
                raise FileError(
                    f"{quote(entry.name)} holds floats, but {quote(self.first.name)} is quantized: "
                    "all the experts of a layer must be"
                )
        for place in self.entries.keys() - {*wanted}:
            entry = self.entries[place]
            # GPTQ's tools give any layer a bias of zeros.
            if not (place.is_bias and entry.shape) or entry.read().any():  # type: ignore[union-attr]
                raise FileError(f"{quote(entry.name)} is unused: the model has no such tensor")

    def _matrices(self, role: str, experts: Sequence[int]) -> list[Layer]:
        if (whole := Place(self._path, role)) not in self.entries:
            return [self.layer_at(whole._replace(expert=expert)) for expert in experts]
        layer = self.layer_at(whole)
        return [layer._replace(weight=matrix_of(layer.weight, expert)) for expert in experts]

    def _stacks(self, roles: Sequence[str], experts: Sequence[int]) -> Iterator[Layer]:
        layers, count = [self._matrices(role, experts) for role in roles], len(experts)
        if len(layers) == 2:
            matrices = in_one_scheme([layer.weight for each in layers for layer in each])
            pairs = list(zip(matrices[:count], matrices[count:], strict=True))
            if all(_can_join(*pair) for pair in pairs):
                joined = stack((self._joined(*pair) for pair in pairs), count)
                yield layers[0][0]._replace(weight=_with_fewest_global_scales(joined))
                return
            if self._order.is_interleaved != self.floats.is_interleaved:
                raise ValueError("the two halves of gate and up must be quantized alike")
        for each in layers:
            weight = stack(in_one_scheme([layer.weight for layer in each]), count)
            yield each[0]._replace(weight=weight)

    def _joined(self, gate: QuantizedTensor, up: QuantizedTensor) -> QuantizedTensor:
        both = join_gate_and_up(gate, up)
        if not self._order.is_interleaved:
            return both
        return select_rows(both, self._order.joined(*torch.arange(both.shape[0]).chunk(2)))


def _can_join(gate: QuantizedTensor, up: QuantizedTensor) -> bool:
    ours, theirs = gate.column_order, up.column_order
    return gate._is_like(up) and (ours is None or theirs is None or ours.equal(theirs))


def _with_fewest_global_scales(w: QuantizedTensor) -> QuantizedTensor:
    """One for each expert, if every gate has that of its up."""
    if w.global_scale is None or not (w.global_scale == w.global_scale[:, :1]).all():
        return w
    return w._with({"global_scale": w.global_scale[:, :1].clone()})


def _dynamic(declared: InputActivations | None) -> InputActivations | None:
    """Experts choose a scale for each row of their input. NVFP4 has no such form."""
    if declared is None or BY_NAME[declared.format].has_global_scale:
        return None
    return InputActivations(
        declared.format, "row" if declared.block == "tensor" else declared.block
    )
