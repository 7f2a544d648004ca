"""One model's loading. transformers builds it and places its floats; this supplies the layers."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.stacks import stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.fallback import SMALLER_BLOCKS
from tightbit._models.recipe import Recipe
from tightbit._models.report import report
from tightbit._models.swap import Replacements
from tightbit._models.ties import forget_ties
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._experts_device import exchange_activations, movable_experts
from tightbit.checkpoints._layer import Checkpoint, Layer
from tightbit.checkpoints._origin import DECLARED, ORIGIN, STORED_OPTIONS, Origin
from tightbit.checkpoints._parallel import Plan
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._quantizing import Quantizing
from tightbit.checkpoints._skeleton import Model, drop_absent_poolers
from tightbit.checkpoints.conventions import bitsandbytes
from tightbit.nn import Embedding, Experts, GroupedLinear, Linear
from tightbit.nn._linear import LAYER_OPTIONS
from tightbit.nn._module import QuantizedModule

Source = tuple[str, str | None, str | None]


class LazyTensor:
    """Read when it is indexed, as the slices that transformers takes from safetensors are."""

    def __init__(self, placement: Placement, key: str) -> None:
        self._placement, self._key = placement, key

    def __getitem__(self, index: Any) -> Any:
        return self._placement.read(self._key)[index]


class Loading:
    """Call `plan`, then `floats` and `fill`, and last `finish`.

    Args:
        source: The checkpoint's name, its revision, and any cache that the hub's files are in.
        recipe: To quantize floats by.
        options: Those of `nn.Linear`.
        is_strict: Refuses what transformers would only report, such as a missing tensor.
        mesh: To shard the model over.
        experts_device: Where stacked experts go, if not with the rest.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: Source,
        recipe: Recipe | None,
        options: Mapping[str, Any],
        is_strict: bool = False,
        mesh: Any = None,
        experts_device: torch.device | None = None,
    ) -> None:
        self._checkpoint, self._source, self._recipe = checkpoint, source, recipe
        self._options, self._is_strict, self._mesh = options, is_strict, mesh
        self._experts_device = experts_device
        self._scattered_columns: dict[str, Tensor] = {}

    def plan(self, model: Model, conversions: Sequence[Any]) -> None:
        self._model = model
        if self._is_strict:
            drop_absent_poolers(model, self._checkpoint)
        self._placement = placement = Placement(model, self._checkpoint, conversions)
        if self._is_strict:
            placement.check(self._source[0])
        self._experts = {path: each.floats for path, each in placement.experts.items()}
        self._plan = None if self._mesh is None else Plan(model, self._mesh, self._experts)
        self._set_apart = set() if self._experts_device is None else movable_experts(model)
        self._quantizing = None
        sources = {key: placement.source_of(key) for key in placement.slots}
        self._keys = {key: at for key, at in sources.items() if at and placement.is_quantized(at)}
        for key, at in self._keys.items():
            placement.layer_of(key, placement.entry_of(at))
        if self._recipe is not None and not (self._keys or self._experts):
            self._quantizing = Quantizing(placement, self._recipe)
            self._quantizing.choose_formats()
            chosen = (f"{name}.weight" for name in self._quantizing.selection.formats)
            self._keys = {key: sources[key] or key for key in chosen}
            self._experts = self._quantizing.selection.experts
            report("TightbitConfig", model, self._quantizing.selection, stacklevel=1)

    def bytes_per_value(self, key: str) -> float | None:
        """None for a tensor that is not quantized."""
        path, _, part = key.rpartition(".")
        is_stack = path in self._experts and part in self._experts[path].shapes
        if key not in self._keys and not is_stack:
            return None
        if self._checkpoint.method == bitsandbytes.METHOD:
            return bitsandbytes.BYTES_PER_VALUE
        if self._quantizing is None and is_stack:
            values = sum(map(math.prod, self._experts[path].shapes.values()))
            return self._placement.experts[path].nbytes / values
        if self._quantizing is None:
            route = self._placement.routes[self._keys[key]]
            stored = sum(self._placement.entries[name].nbytes for name in route.names)
            return min(stored / max(self._placement.slots[key].numel(), 1), 1.125)
        selection = self._quantizing.selection
        format = BY_NAME[selection.stacks[key] if is_stack else selection.formats[path]]
        return format.type_size / format.block_size + (0 if format.has_inline_scales else 1 / 16)

    def floats(self) -> dict[str, LazyTensor]:
        """Those that transformers is to load, by their keys."""
        placement = self._placement
        ours = {*self._keys, *self._experts_keys()}
        keys = (key for key in placement.routes if key not in ours and not self._is_placed(key))
        # A table that stays in floats may be stored only as the head that is quantized.
        sources = {key: key for key in keys} | {
            key: at
            for key in placement.slots
            if key not in self._keys and (at := placement.source_of(key)) in self._keys
        }
        return {key: LazyTensor(placement, at) for key, at in sources.items()}

    def unexpected_keys(self) -> set[str]:
        """For transformers to report."""
        unused = self._placement.unused
        return set() if self._is_strict else {unused[name] for name in self._placement.extras()}

    def fill(
        self,
        device_of: Callable[[str], torch.device],
        packs: bool,
        on_layer: Callable[[str, QuantizedModule], None],
    ) -> set[str]:
        """Swaps the quantized layers in, places some floats, and returns the keys of both.

        `on_layer` is given each key and its new layer. Unless it `packs`, `finish` does.
        """
        placement, filled = self._placement, {}
        replacements = Replacements(self._model, packs)
        # The largest go first, while there is room for their temporary copies.
        for path, floats in self._experts.items():
            key = f"{path}.{floats.first}"
            experts = self._add_experts(replacements, path, self._experts_device or device_of(key))
            for name, layer in experts.named_children():
                assert isinstance(layer, GroupedLinear)
                on_layer(f"{path}.{name}.weight", layer)
        for key in sorted(
            self._keys, key=lambda k: (k != self._keys[k], -placement.slots[k].numel())
        ):
            filled[key] = self._add_layer(replacements, key, device_of(key))
            on_layer(key, filled[key])
        replacements.apply()
        shards = {
            key: self._set_floats(key, device_of(key))
            for key in placement.shapes
            if self._is_placed(key)
        }
        for key, module in (filled | shards).items():
            # Otherwise transformers would draw random values for it.
            getattr(module, key.rpartition(".")[2])._is_hf_initialized = True
        for experts in replacements.experts.values():
            for each in (*experts.modules(), *experts.parameters(), *experts.buffers()):
                each._is_hf_initialized = True  # type: ignore[attr-defined]
        return {*filled, *shards, *self._experts_keys()}

    def finish(self) -> None:
        model, placement = self._model, self._placement
        for module in model.modules():
            if isinstance(module, (Linear, GroupedLinear)):
                module._pack()
            elif isinstance(module, Embedding):
                module._restore_scale()
        forget_ties(model, lambda a, b: a is not b)
        for path in self._set_apart:
            exchange_activations(model.get_submodule(path))
        if self._plan is not None:
            self._plan.connect(model, self._scattered_columns)
        model._weight_conversions = placement.naming.used_conversions()
        names, extras = {}, []
        # Another class than the checkpoint's own keeps neither its names nor its other parts.
        if self._is_strict or type(model).__name__ in (model.config.architectures or ()):
            names = {
                key: route.names[0]
                for key, route in placement.routes.items()
                if route.converter is None and route.names[0] in self._checkpoint.entries
            }
            extras = [name for name in placement.extras() if not placement.is_expected(name)]
        origin = Origin(*self._source[:2], names, extras, self._checkpoint.cache, self._source[2])
        setattr(model, ORIGIN, origin)
        surprises = [name for name in extras if not placement.is_ignored(name)]
        if self._is_strict and surprises:
            rest = f" and {len(surprises) - 1} more" * (len(surprises) > 1)
            warnings.warn(
                f"tightbit.load: a {type(model).__name__} has no place for "
                f"{quote(placement.entries[surprises[0]].name)}{rest}",
                stacklevel=1,
            )

    def _experts_keys(self) -> list[str]:
        """Those of the modules that `Experts` replaces."""
        return [key for key in self._placement.slots if key.rpartition(".")[0] in self._experts]

    def _is_cut(self, key: str) -> bool:
        return self._plan is not None and self._plan.cuts(key)

    def _is_placed(self, key: str) -> bool:
        """Whether these floats are cut for a mesh, or go to another device than the rest."""
        is_apart = any(key.startswith(f"{path}.") for path in self._set_apart)
        return self._is_cut(key) or (is_apart and key.rpartition(".")[0] not in self._experts)

    def _set_floats(self, key: str, device: torch.device) -> torch.nn.Module:
        path, _, part = key.rpartition(".")
        module: torch.nn.Module = self._model.get_submodule(path)
        values = self._placement.read(key)
        assert isinstance(values, Tensor)
        if self._plan is not None and self._plan.cuts(key):
            values = self._plan.cut_floats(key, values).to(device)
        else:
            values = values.to(self._experts_device)
        values = values.to(self._placement.slots[key].dtype)
        setattr(module, part, values if part in module._buffers else torch.nn.Parameter(values))
        return module

    def _add_layer(
        self, replacements: Replacements, key: str, device: torch.device
    ) -> Linear | Embedding:
        name, source = key.removesuffix(".weight"), self._keys[key]
        if self._quantizing is not None:
            options = {**self._options, **self._quantizing.static_options(name)}
            shared = None if source == key else replacements.share(name, options, device)
            if shared is not None:
                return shared
            return replacements.add(name, self._quantizing.quantize(name, device)[0], options)
        layer, stored = self._placement.read(source), quote(self._placement.entry_of(source).name)
        assert isinstance(layer, Layer)
        weight, options = layer.weight, layer_options(layer, self._options)
        self._check_format(stored, weight)
        if self._plan is not None:
            weight, columns = self._plan.cut_weight(name, weight)
            if columns is not None:
                self._scattered_columns[name] = columns.to(device)
        try:
            module = None if source == key else replacements.share(name, options, device)
            if module is None:
                module = replacements.add(name, weight.to(device), options)
        except (TypeError, ValueError) as error:
            raise FileError(f"at {stored}: {error}") from None
        _remember(module, layer)
        return module

    def _add_experts(self, replacements: Replacements, path: str, device: torch.device) -> Experts:
        placement, floats = self._placement, self._experts[path]
        own = range(floats.num_experts) if self._plan is None else self._plan.own_experts(path)
        whole = placement.biases(path, floats)
        biases = [bias[own.start : own.stop].to(device, copy=True) for bias in whole]
        if self._quantizing is not None:
            parts = (self._quantizing.experts(f"{path}.{name}", device) for name in floats.shapes)
            weights = (stack((w for w, _ in part), floats.num_experts) for part in parts)
            return replacements.add_experts(
                path, floats, [(weight, self._options) for weight in weights], biases
            )
        layers, stored = placement.experts[path].read(own), placement.experts[path].first.name
        for layer in layers:
            self._check_format(quote(stored), layer.weight)
        stacks = [
            (layer.weight.to(device), layer_options(layer, self._options)) for layer in layers
        ]
        places = [own.index(index) if index in own else -1 for index in range(floats.num_experts)]
        try:
            experts = replacements.add_experts(
                path, floats, stacks, biases, None if self._plan is None else places
            )
        except (TypeError, ValueError) as error:
            raise FileError(f"at {quote(stored)}: {error}") from None
        for module, layer in zip(experts.children(), layers, strict=True):
            _remember(module, layer)
        return experts

    def _check_format(self, stored: str, weight: QuantizedTensor) -> None:
        wanted = None if self._recipe is None else self._recipe.format
        if wanted is not None and weight.format not in (wanted, SMALLER_BLOCKS.get(wanted)):
            raise FileError(
                f"{stored} is in {weight.format} already, got format={wanted!r}: give no format, "
                "or the original model"
            )


def layer_options(layer: Layer, options: Mapping[str, Any]) -> dict[str, Any]:
    """Under "auto", a static scale counts where the layer quantizes to its own 8-bit format."""
    given = {k: value for k, value in options.items() if value != LAYER_OPTIONS[k]}
    wanted, declared = options["activations"], layer.activations
    if layer.options and wanted in ("auto", layer.options.get("activations", "auto")):
        return dict(layer.options) | given
    if declared is not None:
        is_own = declared.format == layer.weight.format
        is_static = is_own and BY_NAME[declared.format].code_bits == 8 and declared.scale
        if wanted == declared.format or (wanted == "auto" and is_static):
            stored = {"activation_block": declared.block, "activation_scale": declared.scale}
            return given if "activation_block" in given else stored | given
    return given


def _remember(module: torch.nn.Module, layer: Layer) -> None:
    """What `save` is to write again."""
    vars(module).update({DECLARED: layer.activations, STORED_OPTIONS: dict(layer.options)})
