"""From a model in memory to a GGUF file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tightbit._core.file_errors import FileError, quote
from tightbit._core.tensor import QuantizedTensor
from tightbit.checkpoints._commit import staged_file
from tightbit.checkpoints._errors import differs_at
from tightbit.checkpoints._gguf_output import HEAD_KEY, GgufOutput
from tightbit.checkpoints._held_model import HeldModel
from tightbit.checkpoints._origin import origin_of
from tightbit.checkpoints._skeleton import Model
from tightbit.checkpoints.conventions.gguf.file import FLOAT_TYPES, read_header
from tightbit.checkpoints.conventions.gguf.writer.config import family_of
from tightbit.checkpoints.conventions.gguf.writer.tensors import Weight


def write_gguf(model: Model, target: Path, force: bool, tokenizer: Any) -> None:
    family_of(model.config.model_type)
    weights, origin = dict(_HeldWeights(model).weights()), origin_of(model)
    try:
        source = origin.location() if origin.source else None
    except FileError:
        if tokenizer is None:
            raise
        source = None
    if source is not None and source.gguf and source.local_path == target:
        _refuse_original(target, weights)
    generation = getattr(model, "generation_config", None)
    output = GgufOutput(model.config, generation, weights, source, tokenizer)
    with staged_file(target, force) as path:
        output.write(path)


def _refuse_original(target: Path, weights: dict[str, Weight]) -> None:
    is_quantized = any(isinstance(weight.kind, str) for weight in weights.values())
    if is_quantized and all(tensor.type in FLOAT_TYPES for tensor in read_header(target)[1]):
        raise FileError(
            f"{quote(str(target))} holds the model's original floats, which would be lost: name "
            "another file"
        )


class _HeldWeights(HeldModel):
    def weights(self) -> Iterator[tuple[str, Weight]]:
        for key in self._naming.slots:
            if key.rpartition(".")[0] in self._experts:
                continue
            if key not in self._owners:
                raise differs_at(key)
            if key == HEAD_KEY and key in self._ties and key not in self._apart:
                continue
            if key in self._quantized:
                yield key, self._blocks(key)
            else:
                held = self._held(key)
                yield key, Weight(tuple(held.shape), held.dtype, partial(self._floats, key))
        for path, experts in self._experts.items():
            for role, name in experts.layers.items():
                yield f"{path}.{role}", self._blocks(f"{name}.weight")
            for key, bias in experts.biases(self._floats).items():
                yield key, Weight(tuple(bias.shape), bias.dtype, bias.clone)

    def _blocks(self, key: str) -> Weight:
        held: Any = self._held(key)
        inputs = self._layer(key).activations if held.format == "nvfp4" else None
        scale = inputs.scale if inputs is not None and inputs.format == "nvfp4" else None
        return Weight(tuple(held.shape), held.format, partial(self._unpacked, key), scale)

    def _unpacked(self, key: str) -> QuantizedTensor:
        return self._layer(key).weight
