"""Stacks the float experts that are stored one by one, where transformers reads only stacks.

A quantizer that has taken a model's experts apart also stores so those that it leaves in floats.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._expert_names import Place, in_stored_order
from tightbit.checkpoints._layer import Cut, Entry, check_shape
from tightbit.nn._float_experts import BIAS, GATE, GATE_UP, UP, FloatExperts


def stacked_entries(
    path: str, floats: FloatExperts, entries: Mapping[Place, Entry], cut: Cut
) -> dict[str, Entry]:
    """By the model's keys. All of `entries` must find a place in them."""
    left, first, stacks = dict(entries), next(iter(entries.values())), {}
    floats = in_stored_order(floats, cut, first)

    def take(place: Place) -> Entry:
        if place not in left:
            what = f"{place.role}{' bias' * place.is_bias} of expert {place.expert}"
            raise FileError(f"the {what} is missing, beside {quote(first.name)}")
        entry, (_, rows, columns) = left.pop(place), floats.shape_of(place.role)
        check_shape(entry, entry.shape or (), (rows,) if place.is_bias else (rows, columns))
        if entry.dtype is not None and not entry.dtype.is_floating_point:
            raise FileError(f"{quote(entry.name)} must be floats, got {short(entry.dtype)}")
        return entry

    has_biases = floats.has_bias and any(place.is_bias for place in entries)
    for name, (count, rows, columns) in floats.shapes.items():
        roles = (GATE, UP) if name == GATE_UP else (name,)
        matrix = (columns, rows) if floats.is_transposed else (rows, columns)
        for is_bias in (False, True)[: 1 + has_biases]:
            parts = [[take(Place(path, role, e, is_bias)) for role in roles] for e in range(count)]
            stacks[f"{path}.{name}{BIAS * is_bias}"] = parts[0][0]._replace(
                nbytes=sum(entry.nbytes for own in parts for entry in own),
                shape=(count, rows) if is_bias else (count, *matrix),
                read=partial(_read, floats, parts),
                read_at=partial(_read_at, floats, parts),
            )
    for entry in left.values():
        raise FileError(f"{quote(entry.name)} is unused: the model has no such tensor")
    return stacks


def _read(floats: FloatExperts, parts: Sequence[Sequence[Entry]]) -> Tensor:
    return torch.stack([_read_at(floats, parts, index) for index in range(len(parts))])


def _read_at(floats: FloatExperts, parts: Sequence[Sequence[Entry]], index: int) -> Tensor:
    own = [cast(Tensor, entry.read()).t() for entry in parts[index]]
    columns = own[0] if len(own) == 1 else floats.joined(*own)
    return (columns if floats.is_transposed else columns.t()).contiguous()
