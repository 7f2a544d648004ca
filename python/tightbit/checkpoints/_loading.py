"""One model's loading. transformers builds it and places its floats; this supplies the layers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._models.fallback import SMALLER_BLOCKS
from tightbit._models.recipe import Recipe
from tightbit._models.report import report
from tightbit._models.swap import Replacements
from tightbit._models.ties import forget_ties
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._layer import Checkpoint, Layer
from tightbit.checkpoints._origin import DECLARED, ORIGIN, STORED_OPTIONS, Origin
from tightbit.checkpoints._parallel import Plan
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._quantizing import Quantizing
from tightbit.checkpoints._skeleton import Model, drop_absent_poolers
from tightbit.nn import Embedding, Linear
from tightbit.nn._linear import LAYER_OPTIONS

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
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: Source,
        recipe: Recipe | None,
        options: Mapping[str, Any],
        is_strict: bool = False,
        mesh: Any = None,
    ) -> None:
        self._checkpoint, self._source, self._recipe = checkpoint, source, recipe
        self._options, self._is_strict, self._mesh = options, is_strict, mesh
        self._scattered_columns: dict[str, Tensor] = {}

    def plan(self, model: Model, conversions: Sequence[Any]) -> None:
        self._model = model
        if self._is_strict:
            drop_absent_poolers(model, self._checkpoint)
        self._placement = placement = Placement(model, self._checkpoint, conversions)
        if self._is_strict:
            placement.check(self._source[0])
        self._plan = None if self._mesh is None else Plan(model, self._mesh)
        self._quantizing = None
        sources = {key: placement.source_of(key) for key in placement.slots}
        self._keys = {key: at for key, at in sources.items() if at and placement.is_quantized(at)}
        for key, at in self._keys.items():
            placement.layer_of(key, placement.entry_of(at))
        if self._recipe is not None and not self._keys:
            self._quantizing = Quantizing(placement, self._recipe)
            chosen = (f"{name}.weight" for name in self._quantizing.selection.formats)
            self._keys = {key: sources[key] or key for key in chosen}
            report("TightbitConfig", model, self._quantizing.selection, stacklevel=1)

    def bytes_per_value(self, key: str) -> float | None:
        """None for a tensor that is not quantized."""
        if key not in self._keys:
            return None
        if self._quantizing is None:
            route = self._placement.routes[self._keys[key]]
            stored = sum(self._placement.entries[name].nbytes for name in route.names)
            return min(stored / max(self._placement.slots[key].numel(), 1), 1.125)
        format = BY_NAME[self._quantizing.selection.formats[key.removesuffix(".weight")]]
        return format.type_size / format.block_size + (0 if format.has_inline_scales else 1 / 16)

    def floats(self) -> dict[str, LazyTensor]:
        """Those that transformers is to load, by their keys."""
        placement = self._placement
        keys = (key for key in placement.routes if key not in self._keys and not self._is_cut(key))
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
        on_layer: Callable[[str, Linear | Embedding], None],
    ) -> set[str]:
        """Swaps the quantized layers in, cuts floats for a mesh, and returns the keys of both.

        `on_layer` is given each key and its new layer. Unless it `packs`, `finish` does.
        """
        placement, filled = self._placement, {}
        replacements = Replacements(self._model, packs)
        # The largest go first, while there is room for their temporary copies.
        for key in sorted(
            self._keys, key=lambda k: (k != self._keys[k], -placement.slots[k].numel())
        ):
            filled[key] = self._add_layer(replacements, key, device_of(key))
            on_layer(key, filled[key])
        replacements.apply()
        shards = {
            key: self._set_shard(key, device_of(key))
            for key in placement.shapes
            if self._is_cut(key)
        }
        for key, module in (filled | shards).items():
            # Otherwise transformers would draw random values for it.
            getattr(module, key.rpartition(".")[2])._is_hf_initialized = True
        return {*filled, *shards}

    def finish(self) -> None:
        model, placement = self._model, self._placement
        for module in model.modules():
            if isinstance(module, Linear):
                module._pack()
        forget_ties(model, lambda a, b: a is not b)
        if self._plan is not None:
            self._plan.connect(model, self._scattered_columns)
        model._weight_conversions = placement.naming.used_conversions()
        names, extras = {}, []
        # Another class than the checkpoint's own keeps neither its names nor its other parts.
        if self._is_strict or type(model).__name__ in (model.config.architectures or ()):
            names = {key: r.names[0] for key, r in placement.routes.items() if r.converter is None}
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

    def _is_cut(self, key: str) -> bool:
        return self._plan is not None and self._plan.cuts(key)

    def _set_shard(self, key: str, device: torch.device) -> torch.nn.Module:
        assert self._plan is not None
        path, _, part = key.rpartition(".")
        module: torch.nn.Module = self._model.get_submodule(path)
        values = self._plan.cut_floats(key, self._placement.read(key))  # type: ignore[arg-type]
        values = values.to(device, self._placement.slots[key].dtype)
        setattr(module, part, torch.nn.Parameter(values))
        return module

    def _add_layer(
        self, replacements: Replacements, key: str, device: torch.device
    ) -> Linear | Embedding:
        name, source = key.removesuffix(".weight"), self._keys[key]
        if self._quantizing is not None:
            shared = None if source == key else replacements.share(name, self._options, device)
            if shared is not None:
                return shared
            return replacements.add(name, self._quantizing.quantize(name, device)[0], self._options)
        layer, stored = self._placement.read(source), quote(self._placement.entry_of(source).name)
        assert isinstance(layer, Layer)
        weight, options = layer.weight, self._layer_options(layer)
        if self._recipe is not None:
            wanted = self._recipe.format
            if weight.format not in (wanted, SMALLER_BLOCKS.get(wanted)):
                raise FileError(
                    f"{stored} is in {weight.format} already, got format={wanted!r}: give no "
                    "format, or the original model"
                )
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
        vars(module).update({DECLARED: layer.activations, STORED_OPTIONS: dict(layer.options)})
        return module

    def _layer_options(self, layer: Layer) -> dict[str, Any]:
        """Under "auto", a static scale counts where the layer quantizes to its own 8-bit format."""
        given = {k: value for k, value in self._options.items() if value != LAYER_OPTIONS[k]}
        wanted, declared = self._options["activations"], layer.activations
        if layer.options and wanted in ("auto", layer.options.get("activations", "auto")):
            return dict(layer.options) | given
        if declared is not None:
            is_own = declared.format == layer.weight.format
            is_static = is_own and BY_NAME[declared.format].code_bits == 8 and declared.scale
            if wanted == declared.format or (wanted == "auto" and is_static):
                stored = {"activation_block": declared.block, "activation_scale": declared.scale}
                return given if "activation_block" in given else stored | given
        return given
