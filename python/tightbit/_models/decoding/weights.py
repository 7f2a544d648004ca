"""A model's tensors, as they were when its step was bound."""

from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tightbit._core.packed import PackedWeight
from tightbit._models.blocks.probe import require
from tightbit.nn._weight import QuantizedWeight


class Weights:
    """It keeps their memory, which a step that has started early may still read."""

    def __init__(self, model: Module, device: torch.device) -> None:
        self._tables: list[dict[str, Any]] = [
            table
            for each in model.modules()
            for table in (each._parameters, each._buffers)
            if table
        ]
        tensors = [each for each in self._entries() if each is not None]
        self._quantized = [each for each in tensors if type(each) is QuantizedWeight]
        self._plain = [each for each in tensors if type(each) is not QuantizedWeight]
        require(all(type(each) in (Parameter, Tensor) for each in self._plain), "it is sharded")
        self._counted = [each for each in self._plain if not each.is_inference()]
        self._objects = self._read_objects()
        self._memory: list[Tensor] = [each.detach() for each in self._plain]
        self._kinds: list[Any] = [(each.dtype, each.shape, each.stride()) for each in self._plain]
        for storage in (each._storage for each in self._quantized):
            weight = storage.weight
            if isinstance(weight, PackedWeight):
                self._memory += [
                    weight._buffer,
                    *([] if storage.scale is None else [storage.scale]),
                ]
                self._kinds.append((weight._layout, storage.activations, storage.block))
            else:
                self._memory += storage.tensors()
                self._kinds.append(weight._signature())
        require(all(each.device == device for each in self._memory), "it is on several devices")
        self._addresses = [each.data_ptr() for each in self._memory]
        self.bytes = sum(each.nbytes for each in self._memory)

    def _entries(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _read_objects(self) -> list[Any]:
        return self._entries() + [each._storage.weight for each in self._quantized]

    def are_unchanged(self) -> bool:
        """But for their values."""
        objects = self._read_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and [each.data_ptr() for each in self._plain] == self._addresses[: len(self._plain)]
        )

    def versions(self) -> list[int]:
        """They count writes to the float tensors. A write to a packed weight replaces it."""
        return [each._version for each in self._counted]

    def key(self) -> Any:
        """All that a graph knows of them. It keeps none of them alive."""
        return self._addresses, self._kinds
