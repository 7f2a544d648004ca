"""Chooses how a model's quantized layers are stored, and turns them into named tensors.

That is compressed-tensors, if transformers and engines will read the same model from it, and
otherwise tightbit's own container.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.rows import concatenate_rows, select_rows
from tightbit._core.stacks import matrices_of, matrix_of, split_gate_and_up
from tightbit._functional.quantize import quantize
from tightbit._models.fusion import shared_global_scale
from tightbit._models.mixtures import routers, stacked_experts
from tightbit._models.ties import declared_ties
from tightbit._native.formats import Block, extents_of
from tightbit.checkpoints._expert_names import ExpertNames, Place
from tightbit.checkpoints._layer import Cache, InputActivations, Layer, Value
from tightbit.checkpoints._naming import Naming, Route, Shape
from tightbit.checkpoints._notes import note_of
from tightbit.checkpoints._open import LAYER_PARTS
from tightbit.checkpoints._scales import check_scales
from tightbit.checkpoints.conventions import compressed_tensors_writer, own
from tightbit.nn._float_experts import GATE, GATE_UP, UP, FloatExperts

_TIE = "tie_word_embeddings"
_HEAD = "lm_head"
"""A class with a head may load a base model, and tie this layer to its table."""
_FP8_CACHE = {
    "type": "float",
    "num_bits": 8,
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


class Description(NamedTuple):
    """What must be known of each layer before the first is written."""

    format: str
    block: Block
    columns: int
    is_symmetric: bool
    activations: InputActivations | None
    is_standard: bool
    """Whether compressed-tensors has a place for each of its tensors."""

    @staticmethod
    def of(layer: Layer) -> "Description":
        w = layer.weight
        is_standard = all(map(compressed_tensors_writer.can_hold, matrices_of(w)))
        return Description(
            w.format, w.block, w.shape[-1], w.zero_point is None, layer.activations, is_standard
        )

    def scheme(self) -> compressed_tensors_writer.Scheme:
        return compressed_tensors_writer.scheme_of(*self[:5])


class Tensors(NamedTuple):
    """Some of a file's tensors, and the notes that go with them."""

    tensors: dict[str, Tensor]
    notes: dict[str, Any]


class Container:
    """Settles on one as it is made.

    Args:
        routes: By each key that is stored.
        layers: The quantized ones by their keys, whether stored or tied to one that is.
        apart: The keys that transformers would tie to another, but whose values differ from its.
        extras: Tensors that the model has no place for: each one's shape or description.
        experts: The quantized ones by their modules' names, and each of their stacks by its role.
    """

    def __init__(
        self,
        naming: Naming,
        routes: Mapping[str, Route],
        layers: Mapping[str, Description],
        apart: set[str],
        extras: Mapping[str, Shape | Description],
        cache: Cache | None,
        experts: Mapping[str, tuple[FloatExperts, Mapping[str, Description]]],
    ) -> None:
        self._naming, self._routes, self._layers = naming, routes, layers
        self._extras, self._cache = extras, cache
        model, ties = naming.model, declared_ties(naming.model)
        # Where it stands for more than this one tie, the flag must stay as it is.
        self._unties = (
            len(ties) == 1 and apart == ties.keys() and not model.config.is_encoder_decoder
        )
        tied = set() if self._unties else {*ties, *ties.values()}
        described = [*layers.values(), *(e for e in extras.values() if isinstance(e, Description))]
        stacks = [each for _, roles in experts.values() for each in roles.values()]
        described += stacks
        self._is_quantized = bool(described) or cache is not None
        self._expert_names = _separate_names(naming, experts)
        self._expert_schemes = {stack.scheme() for stack in stacks}
        in_floats = {key.rpartition(".")[0] for key in stacked_experts(model)} - experts.keys()
        self.is_standard = (
            all(each.is_standard for each in described)
            and not (tied & layers.keys())
            and all(map(self._is_standard_layer, layers))
            and not any(key.rpartition(".")[2].startswith(LAYER_PARTS) for key in routes)
            and not ((layers or experts) and in_floats)
            and (not experts or bool(self._expert_names))
            # transformers reads all of a model's experts by one scheme.
            and len(self._expert_schemes) <= 1
            and (cache is None or _cache_scheme(cache) is not None)
        )
        foreign = {each.scheme().foreign_to_vllm for each in described if self.is_standard}
        if self.is_standard:
            foreign |= {scheme.foreign_to_vllms_experts for scheme in self._expert_schemes}
        elif experts and all(each.is_standard for each in described):
            foreign = {"this mixture, which only tightbit's own container can hold"}
        for what in sorted(filter(None, foreign)):
            warnings.warn(
                f"tightbit.save: vLLM has no scheme of its own for {what}, so it will need "
                "--quantization tightbit",
                stacklevel=1,
            )

    def encode(self, name: str, value: Value) -> Tensors:
        if isinstance(value, Tensor):
            return Tensors({name: value}, {})
        w, module = value.weight.to("cpu"), name.removesuffix(".weight")
        check_scales(module, w)
        if not self.is_standard:
            note = note_of(value, rounding=value.activations, tensors=own.optional_tensors(w))
            return Tensors(own.tensors_of(name, w), {name: note} if note else {})
        scheme = Description.of(value).scheme()
        exact = None
        if w.format == "nvfp4" and w.global_scale is not None:
            scale = w.global_scale.flatten()[0]
            exact = None if 1 / (1 / scale) == scale else scale.item()
        block = None if scheme.block == w.block else w.block
        note = note_of(value._replace(block=block), global_scale=exact)
        return Tensors(
            compressed_tensors_writer.tensors_of(module, w, scheme, value.activations),
            {name: note} if note else {},
        )

    def encode_stack(self, path: str, role: str, layer: Layer) -> Iterator[Tensors]:
        """compressed-tensors has a layer for each projection of each expert."""
        if not self.is_standard:
            yield self.encode(f"{path}.{role}", layer)
            return
        w = layer.weight.to("cpu")
        for expert in range(w.shape[0]):
            matrices = {role: matrix_of(w, expert)}
            if role == GATE_UP:
                matrices = dict(zip((GATE, UP), split_gate_and_up(matrices[role]), strict=True))
            for part, matrix in matrices.items():
                name = self._expert_names[Place(path, part, expert)]
                yield self.encode(name, layer._replace(weight=matrix))

    def encode_route(
        self, route: Route, stored: Sequence[Shape], values: Mapping[str, Value]
    ) -> Iterable[Tensors]:
        """`values` are by key, and some are quantized. `stored` has the shape of each name."""
        if route.converter is None:
            return [self.encode(route.names[0], values[route.key])]
        named: Mapping[str, Value] | None = self._joined(route, stored, values)
        if named is None:
            named = values
            for key in values:
                if self._naming.rename(key) != (key, None):
                    raise FileError(
                        f"{quote(key)} cannot be saved quantized, as transformers rearranges it "
                        "when it loads: leave it in floats"
                    )
        return [self.encode(name, value) for name, value in named.items()]

    def cache_tensors(self) -> Tensors:
        scales = {} if self._cache is None else self._cache.scales
        if not self.is_standard:
            return Tensors(dict(scales), {})
        # compressed-tensors keeps one for keys and one for values, on the attention module.
        renamed = {}
        for name, scale in scales.items():
            name = re.sub(r"\.[qkv]_proj(?=\.[qkv]_\w+$)", "", name)
            for part in ("k_scale", "v_scale"):
                renamed[re.sub(r"\bkv_scale$", part, name)] = scale
        return Tensors(renamed, {})

    def config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The model's configuration, with all that this container adds to it."""
        config = dict(values)
        if self._unties:
            config[_TIE] = False
            if isinstance(config.get("text_config"), dict):
                config["text_config"] = config["text_config"] | {_TIE: False}
        if self._is_quantized:
            config["quantization_config"] = self._settings([])
            # A class for one tower, such as CLIPTextModel, reads only that part.
            for key, paths in _towers(self._naming.model).items():
                if isinstance(config.get(key), dict):
                    config[key] = config[key] | {"quantization_config": self._settings(paths)}
        return config

    def _settings(self, towers: list[str]) -> dict[str, Any]:
        if not self.is_standard:
            return own.SETTINGS | ({} if self._cache is None else self._cache.settings)
        schemes = {
            name: layer.scheme()
            for key, layer in self._layers.items()
            for name in self._spellings(key, towers)
        }
        # To engines, a router is a linear layer of whatever class.
        linears = routers(self._naming.model) if self._expert_names else set()
        linears = {module for module in linears if "weight" in module._parameters}
        floats = [
            name
            for path, module in self._naming.model.named_modules(remove_duplicate=False)
            if isinstance(module, torch.nn.Linear) or module in linears
            if f"{path}.weight" not in self._layers
            for name in self._spellings(f"{path}.weight", towers)
        ]
        model = self._naming.model
        if (towers or model.base_model is model) and not hasattr(model, _HEAD):
            floats.append(_HEAD)
        for name, extra in self._extras.items():
            if isinstance(extra, Description):
                schemes[name.removesuffix(".weight")] = extra.scheme()
            elif len(extra) == 2 and name.endswith(".weight"):
                floats.append(name.removesuffix(".weight"))
        experts = next(iter(self._expert_schemes), None)
        if experts is not None:
            schemes = dict.fromkeys(_patterns(self._expert_names), experts) | schemes
        settings = compressed_tensors_writer.settings_of(
            schemes, list(dict.fromkeys(floats)), experts
        )
        return settings | {"kv_cache_scheme": self._cache and _cache_scheme(self._cache)}

    def _spellings(self, key: str, towers: list[str]) -> list[str]:
        """Engines go by the file's name, and transformers by the module's in the class it loads."""
        model = self._naming.model
        names = [key, *(self._routes[key].names if key in self._routes else ())]
        for path in ("", *towers):
            if key.startswith(f"{path}.".lstrip(".")):
                owner, inner = model.get_submodule(path), key.removeprefix(f"{path}.")
                prefix = f"{getattr(owner, 'base_model_prefix', '')}.".lstrip(".")
                is_base = getattr(owner, "base_model", None) is owner
                names += [inner, prefix + inner if is_base else inner.removeprefix(prefix)]
        return list(dict.fromkeys(name.removesuffix(".weight") for name in names))

    def _is_standard_layer(self, key: str) -> bool:
        """transformers must rename the layer's other tensors as it does its weight."""
        route = self._routes.get(key)
        if route is None or route.converter is not None or not route.names[0].endswith(".weight"):
            return False
        prefix = f"{self._naming.model.base_model_prefix}."
        found, pattern = self._naming.rename(f"{route.names[0]}_scale")
        return (
            isinstance(self._naming.model.get_submodule(key.rpartition(".")[0]), torch.nn.Linear)
            and pattern is None
            and found.removeprefix(prefix) == f"{key}_scale".removeprefix(prefix)
        )

    def _joined(
        self, route: Route, stored: Sequence[Shape], values: Mapping[str, Value]
    ) -> dict[str, Layer] | None:
        """The stored matrices that the route would cut these layers from, if there are such."""
        layers = [value for value in values.values() if isinstance(value, Layer)]
        first = layers[0]
        kinds = [(each.weight.block, each.activations, each.options) for each in layers]
        if len(layers) < len(values) or any(kind != kinds[0] for kind in kinds):
            return None
        if (rows := self._naming.rows(route, stored)) is None:
            return None
        try:
            stack = concatenate_rows([each.weight.to("cpu") for each in layers])
        except ValueError:
            return None
        places = torch.cat([rows[key] for key in values]).argsort().split([s[0] for s in stored])
        block = None if stack.block == first.weight.block else first.weight.block
        return {
            name: first._replace(weight=select_rows(stack, index), block=block)
            for name, index in zip(route.names, places, strict=True)
        }


def _separate_names(
    naming: Naming, experts: Mapping[str, tuple[FloatExperts, Mapping[str, Description]]]
) -> dict[Place, str]:
    """Empty unless all the experts can be stored as layers of their own."""
    names = ExpertNames(naming)
    found: dict[Place, str] = {}
    for path, (floats, stacks) in experts.items():
        separate = names.separate_names(path, floats)
        # Gate and up are stored apart, so no block may lie across the two.
        height = extents_of(stacks[GATE_UP].block)[0] if GATE_UP in stacks else 1
        width = floats.shapes[floats.first][1] // 2
        if separate is None or stacks.keys() != floats.shapes.keys() or width % height != 0:
            return {}
        found |= separate
    return found


def _patterns(names: Mapping[Place, str]) -> list[str]:
    """Targets for all experts. Engines may spell a projection as the file does, or by its role."""
    found = set()
    for place, name in names.items():
        *_, owner, _, leaf, _ = name.split(".")
        found |= {rf"re:.*\.{owner}\.\d+\.{each}$" for each in (leaf, place.role)}
    return sorted(found)


def _towers(model: Any) -> dict[str, list[str]]:
    """By the key of each part of the configuration, the outermost modules that are built of it."""
    towers: dict[str, list[str]] = {}
    for key in model.config.sub_configs:
        part, paths = getattr(model.config, key, None), towers.setdefault(key, [])
        for path, module in model.named_modules():
            is_inner = any(path.startswith(f"{outer}.") for outer in paths)
            if path and not is_inner and vars(module).get("config", model) is part:
                paths.append(path)
    return towers


def on_one_global_scale(layers: Mapping[str, Layer]) -> Mapping[str, Layer]:
    """An engine reads fused NVFP4 layers under one of their scales, and gets the others wrong."""
    found = (layer.weight.global_scale for layer in layers.values())
    if len({1.0 if scale is None else scale.flatten()[0].item() for scale in found}) == 1:
        return layers
    warnings.warn(
        "tightbit.save: NVFP4 layers that engines fuse have different global scales, so they are "
        "quantized again under a shared one, which adds error",
        stacklevel=1,
    )
    values = {key: layer.weight.dequantize() for key, layer in layers.items()}
    scale = shared_global_scale(values.values())
    return {
        key: layer._replace(weight=quantize(values[key], "nvfp4", scale=scale, scale_rule="mse"))
        for key, layer in layers.items()
    }


def _cache_scheme(cache: Cache) -> dict[str, Any] | None:
    """As compressed-tensors has it, if it can."""
    scheme = cache.settings.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return scheme
    names = {str(value).lower() for value in cache.settings.values()}
    return _FP8_CACHE if names <= {"fp8", "static", "float8_e4m3fn"} else None
