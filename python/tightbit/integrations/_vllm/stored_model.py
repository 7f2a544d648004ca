"""A checkpoint as vLLM is to see it, after the checks that `load` makes."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.stacks import select_experts, stack
from tightbit._models.config import TightbitConfig
from tightbit._models.report import report
from tightbit.checkpoints._layer import Entry, Layer, in_own_blocks
from tightbit.checkpoints._loading import layer_options
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._naming import Route
from tightbit.checkpoints._open import open_checkpoint
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._quantizing import Quantizing
from tightbit.checkpoints._skeleton import (
    build_skeleton,
    drop_absent_poolers,
    model_class,
    read_config,
)
from tightbit.integrations._vllm.cuts import cut_stack_columns, cut_stack_rows, share_of_channels
from tightbit.integrations._vllm.stand_ins import Matrix, StandIn
from tightbit.nn import Experts, GroupedLinear
from tightbit.nn._experts import standing_in
from tightbit.nn._float_layers import is_conv1d, shape_of
from tightbit.nn._grouped import options_for_experts


class StoredModel:
    """Floats are quantized on `device`, to the bytes that `quantize_model` would give.

    Attributes:
        experts: The modules of quantized experts, by their names in transformers' model.
        matrices: The other quantized weights, once `tensors` has given them.
    """

    def __init__(
        self, location: Location, request: TightbitConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        if location.gguf is not None:
            raise FileError(f"{quote(location.name)} is a GGUF file: vLLM is served safetensors")
        self._dtype, self._device, self.options = dtype, device, request._layer_options
        checkpoint = open_checkpoint(location)
        self.cache_scales = {} if checkpoint.cache is None else checkpoint.cache.scales
        config = read_config(location, checkpoint)
        model = build_skeleton(location.name, model_class(location.name, config), config, dtype)
        drop_absent_poolers(model, checkpoint)
        self._placement = placement = Placement(model, checkpoint)
        placement.check(location.name)
        self.experts = {path: each.floats for path, each in placement.experts.items()}
        self.matrices: list[Matrix] = []
        self._quantizing = None
        is_quantized = any(entry.shape is None for entry in checkpoint.entries.values())
        if is_quantized == (request._recipe is not None):
            raise FileError(
                f"{quote(location.name)} is quantized already, got format={request.format!r}: give "
                "no format, or the original model"
                if is_quantized
                else f"{quote(location.name)} holds floats, so name a format: --additional-config "
                """'{"tightbit": {"format": "int4"}}'"""
            )
        if request._recipe is not None and request._recipe.is_calibrated():
            raise FileError("vLLM cannot calibrate as it loads: run `tightbit quantize` first")
        if request._recipe is not None:
            self._quantizing = Quantizing(placement, request._recipe)
            self.experts = self._quantizing.selection.experts
            for name in self._quantizing.selection.formats:
                if len(placement.ties.get(f"{name}.weight", ())) > 1:
                    raise FileError(f"{quote(name)} is tied, and vLLM holds tied weights in floats")
            report("vllm", model, self._quantizing.selection, stacklevel=1)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All but quantized experts, with the names and shapes of a checkpoint of floats."""
        placement = self._placement
        keys: dict[str, list[str]] = {}
        for key, route in placement.routes.items():
            if key.rpartition(".")[0] not in self.experts:
                keys.setdefault(route.key, []).append(key)
        for own in keys.values():
            route = placement.routes[own[0]]
            for name in route.names:
                yield name, self._tensor(placement.entries[name], route, own)
        for key in placement.slots.keys() - placement.routes.keys():
            # vLLM ties a head to its table, and never the other way round.
            module = placement.model.get_submodule(key.rpartition(".")[0])
            head = placement.source_of(key)
            if isinstance(module, torch.nn.Embedding) and head is not None:
                yield key, self._tensor(placement.entry_of(head), placement.routes[head], [head])
        for name in placement.extras():
            if (entry := placement.entries[name]).shape is not None:
                yield name, _floats(entry)
        yield from self.cache_scales.items()

    def experts_at(self, name: str) -> str | None:
        """The quantized experts that vLLM calls so. Its names differ, but not their numbers."""
        found = [path for path in self.experts if _numbers(path) == _numbers(name)]
        if len(found) > 1:
            found = [path for path in found if name in (path, *self._stored_paths(path))]
            if len(found) != 1:
                raise FileError(f"cannot tell which of the stored experts vLLM's {name!r} are")
        return found[0] if found else None

    def read_experts(self, path: str, places: Sequence[int], rank: int, ranks: int) -> Experts:
        """Those that have a place, cut to this rank's share of their intermediate channels."""
        floats, placement = self.experts[path]._replace(is_batched=False), self._placement
        own = sorted((i for i, place in enumerate(places) if place >= 0), key=places.__getitem__)
        layers = self._stacks(path, own)
        *first, down = (layer.weight for layer in layers)
        biases = [bias[own] for bias in placement.biases(path, floats)]
        try:
            if ranks > 1:
                share, size = share_of_channels(down, rank, ranks), down.shape[-1]
                order = torch.arange(size) if down.column_order is None else down.column_order
                channels = order.expand(len(own), size)[:, share.start : share.stop].long()
                is_gated = floats.shapes[floats.first][1] > size
                halves = floats.split(torch.arange(2 * size))
                both = floats.joined(*(h[channels] for h in halves)) if is_gated else channels
                first = [
                    cut_stack_rows(w, [*(both if len(first) == 1 else channels)]) for w in first
                ]
                down = cut_stack_columns(down, share)
                if biases:
                    biases = [biases[0].gather(1, both), biases[1] * (rank == 0)]
            modules = [
                GroupedLinear(
                    weight.to(self._device),
                    dtype=self._dtype,
                    **options_for_experts(layer_options(layer, self.options)),
                )
                for weight, layer in zip((*first, down), layers, strict=True)
            ]
            biases = [bias.to(self._device) for bias in biases]
            return standing_in(floats, modules, biases, None if len(own) == len(places) else places)
        except (TypeError, ValueError) as error:
            raise FileError(f"at {quote(path)}: {error}") from None

    def _stacks(self, path: str, own: list[int]) -> list[Layer]:
        if self._quantizing is None:
            return self._placement.experts[path].read(own)
        floats, layers = self.experts[path], []
        for name in floats.shapes:
            matrices = (w for w, _ in self._quantizing.experts(f"{path}.{name}", self._device))
            layers.append(Layer(select_experts(stack(matrices, floats.num_experts), own)))
        return layers

    def _stored_paths(self, path: str) -> set[str]:
        placement = self._placement
        if path in placement.experts:
            name = placement.experts[path].first.name
        else:
            name = placement.entry_of(f"{path}.{self.experts[path].first}").name
        return {name[: dot.start()] for dot in re.finditer(r"\.", name)}

    def _tensor(self, entry: Entry, route: Route, keys: list[str]) -> Tensor:
        """`keys` are those of transformers' model that the route fills."""
        placement, quantizing = self._placement, self._quantizing
        paths = [key.removesuffix(".weight") for key in keys]
        is_chosen = quantizing is not None and {*paths} <= quantizing.selection.formats.keys()
        if entry.shape is not None and not is_chosen:
            return _floats(entry)
        module = placement.model.get_submodule(paths[0])
        if route.converter is None:
            read = partial(self._read, keys[0])
            shape: Sequence[int] = shape_of(module)
        else:
            read = partial(self._read_unconverted, entry, paths[0])
            shape = entry.shape or read().weight.shape
        self.matrices.append(matrix := Matrix(entry.name, tuple(shape), read))
        stand_in = StandIn(matrix, self._dtype)
        return stand_in.T if is_conv1d(module) else stand_in

    def _read(self, key: str) -> Layer:
        if self._quantizing is not None:
            return Layer(self._quantizing.quantize(key.removesuffix(".weight"), self._device)[0])
        layer = self._placement.read(key)
        assert isinstance(layer, Layer)
        return layer

    def _read_unconverted(self, entry: Entry, path: str) -> Layer:
        """transformers would cut it up or join it to others, but vLLM takes it as it is stored."""
        if self._quantizing is not None:
            values = _floats(entry).to(self._device, self._dtype)
            format = self._quantizing.selection.formats[path]
            return Layer(self._quantizing.recipe.quantize(values, format, None))
        layer = (
            entry.read_for(aliases=[path], classes=["Linear"]) if entry.read_for else entry.read()
        )
        assert isinstance(layer, Layer)
        return in_own_blocks(layer)


def _floats(entry: Entry) -> Tensor:
    values = entry.read()
    assert isinstance(values, Tensor)
    return values


def _numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdecimal()]
