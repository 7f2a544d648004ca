"""Quantizes a checkpoint of floats one file at a time, without ever holding the model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tightbit._auto import choose_scale_rule
from tightbit._formats import BY_NAME, FLOAT_DTYPES, WHOLE, Block, extents_of
from tightbit._fusion import fused_groups, shared_global_scale
from tightbit._quantize import quantize
from tightbit._replaceable import replaceable_layers
from tightbit._tensor import QuantizedTensor, assemble
from tightbit.checkpoints._encode import scheme_of, settings_of, tensors_of
from tightbit.checkpoints._errors import CheckpointError, quote, short
from tightbit.checkpoints._layer import Entry, Rounding
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._open import is_quantized, open_checkpoint
from tightbit.checkpoints._output import GENERATION_CONFIG, Output
from tightbit.checkpoints._save import check_module
from tightbit.checkpoints._skeleton import build_skeleton, find_places

_INT4_GROUPS = (128, 64, 32)
_VALUES_A_STEP = 2**17
"""Larger steps leave holes in the heap, which raise the peak of memory by a third."""


class Recipe(NamedTuple):
    format: str
    block: Block | None
    symmetric: bool
    scale_rule: str | None
    rounds_activations: bool
    skip: Sequence[str]
    include_head: bool


class Conversion:
    """Making one checks all that can be checked before the work."""

    def __init__(self, source: Location, recipe: Recipe) -> None:
        if is_quantized(source):
            what = "a GGUF file" if source.gguf else "quantized already"
            raise CheckpointError(f"{quote(source.name)} is {what}: give the original model")
        checkpoint = open_checkpoint(source)
        model = build_skeleton(source.name, checkpoint, torch.float32)
        self._source, self._recipe = source, recipe
        self._places = find_places(model, checkpoint)
        self._config = dict(checkpoint.config)
        self.source_bytes = sum(entry.nbytes for entry in self._places.values())
        try:
            layers = replaceable_layers(model, recipe.skip, recipe.include_head)
        except ValueError as error:
            raise CheckpointError(str(error).removeprefix("tightbit.quantize_model: ")) from None
        if not layers:
            raise CheckpointError(f"{quote(source.name)} has no layer left to quantize")
        slots = model.state_dict(keep_vars=True)
        for name, layer in layers.items():
            check_module(name, layer)
            self._untie(f"{name}.weight", slots)
        self.shapes = {name: slots[f"{name}.weight"].shape for name in layers}
        self.block = self._choose_block()
        self.scale_rule = choose_scale_rule(BY_NAME[recipe.format], recipe.scale_rule)
        rounding = Rounding(recipe.format) if recipe.rounds_activations else None
        self._schemes = {
            name: scheme_of(recipe.format, self.block, shape[1], recipe.symmetric, rounding)
            for name, shape in self.shapes.items()
        }
        linear = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
        kept = [name for name in linear if name not in layers]
        self._config["quantization_config"] = settings_of(self._schemes, kept)
        groups = fused_groups(layers) if recipe.format == "nvfp4" else []
        self._fused = {name: tuple(group) for group in groups for name in group}
        self._global_scales: dict[tuple[str, ...], float] = {}
        self._read_ahead: dict[str, Tensor] = {}
        self.errors: dict[str, float] = {}
        """Each finished layer's relative RMS error."""

    @property
    def steps(self) -> int:
        return len(self._places)

    def run(self, output: Output, device: torch.device, advance: Callable[[str], None]) -> None:
        files: dict[str, list[str]] = defaultdict(list)
        for key, entry in self._places.items():
            files[entry.file].append(key)
        output.copy_tokenizer(self._source)
        output.copy(self._source, GENERATION_CONFIG)
        for keys in files.values():
            shard: dict[str, Tensor] = {}
            for key in keys:
                advance(key)
                shard |= self._convert(key, device)
            output.add_shard(shard)
        output.finish(self._config)

    def _untie(self, key: str, slots: dict[str, Tensor]) -> None:
        """A quantized head and its table are stored apart."""
        tied = [other for other, slot in slots.items() if slot is slots[key]]
        if len(tied) > 1:
            entry = next(self._places[other] for other in tied if other in self._places)
            self._places = dict.fromkeys(tied, entry) | self._places
            self._config["tie_word_embeddings"] = False

    def _choose_block(self) -> Block:
        info, block = BY_NAME[self._recipe.format], self._recipe.block
        if block is None and info.name == "int4":
            common = math.gcd(*(shape[1] for shape in self.shapes.values()))
            block = (1, next((g for g in _INT4_GROUPS if common % g == 0), _INT4_GROUPS[-1]))
        block = block or info.default_block
        rows, width = extents_of(block)
        unit = math.lcm(info.unit_values, width if rows == 1 and width != WHOLE else 1)
        for name, shape in self.shapes.items():
            if shape[1] % unit != 0:
                raise CheckpointError(
                    f"{quote(name)} has rows of {shape[1]} values, and {info.name} in these blocks "
                    f"needs a multiple of {unit}: choose another block or format, or skip the layer"
                )
        return block

    def _convert(self, key: str, device: torch.device) -> dict[str, Tensor]:
        name, _, part = key.rpartition(".")
        if part != "weight" or name not in self.shapes:
            return {key: _floats(self._places[key])}
        scale = self._global_scale(name)
        values = self._read_ahead.pop(name) if name in self._read_ahead else self._weight(name)
        values = values.to(device)
        w = quantize(
            values,
            self._recipe.format,
            block=self.block,
            scale=scale,
            symmetric=self._recipe.symmetric,
            scale_rule=self.scale_rule,
        )
        self.errors[name] = _relative_error(w, values)
        del values
        return tensors_of(name, w.to("cpu"), self._schemes[name])

    def _global_scale(self, name: str) -> float | None:
        if (group := self._fused.get(name)) is None:
            return None
        if group not in self._global_scales:
            self._global_scales[group] = shared_global_scale(self._members(group, name))
        return self._global_scales[group]

    def _members(self, group: tuple[str, ...], first: str) -> Iterator[Tensor]:
        """Those in the file at hand are kept for their turn. Any others will be read again."""
        for name in group:
            values = self._weight(name)
            if self._places[f"{name}.weight"].file == self._places[f"{first}.weight"].file:
                self._read_ahead[name] = values
            yield values

    def _weight(self, name: str) -> Tensor:
        return _checked_weight(self._places[f"{name}.weight"])


def _floats(entry: Entry) -> Tensor:
    values = entry.read()
    assert isinstance(values, Tensor)
    return values


def _checked_weight(entry: Entry) -> Tensor:
    values = _floats(entry)
    if values.dtype not in FLOAT_DTYPES:
        raise CheckpointError(
            f"{quote(entry.name)} must be float32, float16 or bfloat16, got {short(values.dtype)}"
        )
    if not torch.stack(values.aminmax()).isfinite().all():
        raise CheckpointError(f"{quote(entry.name)} holds values that are not finite")
    return values


def _relative_error(w: QuantizedTensor, values: Tensor) -> float:
    error = total = 0.0
    for rows, decoded in decoded_rows(w):
        original = values[rows].flatten().float()
        difference = decoded.flatten().sub_(original)
        error += float(difference @ difference)
        total += float(original @ original)
    return math.sqrt(error / total) if total else 0.0


def decoded_rows(w: QuantizedTensor) -> Iterator[tuple[slice, Tensor]]:
    """A matrix's values a few rows at a time, with its columns in their stored order."""
    height = extents_of(w.block)[0] or 1
    budget = _VALUES_A_STEP if w.device.type == "cpu" else 128 * _VALUES_A_STEP
    step = height * max(1, budget // (height * w.shape[1]))
    for start in range(0, w.shape[0], step):
        rows = slice(start, start + step)
        parts = w._tensors() | {"data": w.data[rows]}
        for name in ("scale", "zero_point"):
            if name in parts and w.block != "tensor":
                parts[name] = parts[name][start // height : (start + step) // height]
        if w.global_scale is not None and w.global_scale.numel() > 1:
            parts["global_scale"] = w.global_scale[rows]
        yield rows, assemble(w.format, w.block, parts)._stored_values(torch.float32)
