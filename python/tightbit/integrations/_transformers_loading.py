"""The quantizer that `from_pretrained` of transformers makes of a `TightbitConfig`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._models.config import TightbitConfig
from tightbit._models.optimize import optimize
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._layer import Checkpoint
from tightbit.checkpoints._loading import Loading, Source
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._open import SECTIONS, sort_tensors
from tightbit.checkpoints._shards import SUFFIX, Stored, in_memory, open_files
from tightbit.nn._module import QuantizedModule


class Quantizer(HfQuantizer):
    """It leaves `is_quantized` unset, under which transformers refuses `half()` and training."""

    quantization_config: Any
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: TightbitConfig, **options: Any) -> None:
        require_extra()
        # The floats that transformers sees are never those of a quantized layer.
        super().__init__(quantization_config, pre_quantized=False)  # type: ignore[arg-type]
        self.has_weights_to_load = True
        self._loading: Loading | None = quantization_config._loading
        self._model: Any = None
        self._files: list[str] | None = None
        self._conversions: list[Any] = []
        self._is_planned = False

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        self._model, self._files = model, options.get("checkpoint_files")

    def update_weight_conversions(self, weight_conversions: Any, *others: Any, **named: Any) -> Any:
        if self.has_weights_to_load:
            self._conversions = weight_conversions
            # A device map is made from the sizes, before the weights are loaded.
            if self._loading is not None or self._files is not None:
                self._plan(None)
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        size = self._loading and self._is_planned and self._loading.bytes_per_value(param_name)
        return size or param.element_size()

    def load_weights(
        self, load_floats: Callable[..., Any], state_dict: Any, load_config: Any
    ) -> tuple[Any, Any]:
        """In the place of transformers' `_load_pretrained_model`, which is `load_floats`."""
        from transformers.integrations.accelerate import get_device

        if load_config.device_mesh is not None:
            raise FileError(
                "transformers cannot shard tightbit's layers: give tightbit.load the device_mesh"
            )
        loading = self._loading if self._is_planned else self._plan(state_dict)
        assert loading is not None
        floats, places = loading.floats(), load_config.device_map
        plain = dataclasses.replace(load_config, hf_quantizer=None, weight_mapping=[])
        info, on_disk = load_floats(self._model, floats, None, plain, list(floats))

        def device_of(key: str) -> torch.device:
            return torch.empty(0, device=get_device(places, key, valid_torch_device=True)).device

        def offload(key: str, layer: QuantizedModule) -> None:
            if get_device(places, key) == "disk":
                _move_to_disk(key, layer, load_config.disk_offload_folder, on_disk)

        # accelerate reads the `state_dict` of a model that it spreads, which unpacks every weight.
        is_spread = places is not None and (len({*places.values()}) > 1 or on_disk is not None)
        info.missing_keys -= loading.fill(device_of, not is_spread, offload)
        info.unexpected_keys |= loading.unexpected_keys()
        self.has_weights_to_load = False
        return info, on_disk

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        assert self._loading is not None
        self._loading.finish()
        self._loading = self._model = self.quantization_config._loading = None
        self._conversions = []
        model.config.quantization_config = self.quantization_config
        return optimize(model)

    def is_serializable(self) -> bool:
        return True

    def _plan(self, state_dict: Mapping[str, torch.Tensor] | None) -> Loading:
        if self._loading is None:
            config, name = self.quantization_config, str(self._model.name_or_path or "")
            folder = Path(self._files[0]).parent if self._files else None
            source = _source(name, folder)
            checkpoint = self._open(state_dict, source, folder)
            self._loading = Loading(checkpoint, source, config._recipe, config._layer_options)
        self._loading.plan(self._model, self._conversions)
        self._is_planned = True
        return self._loading

    def _open(self, state_dict: Any, source: Source, folder: Path | None) -> Checkpoint:
        tensors = _open_tensors(self._files, state_dict)

        def find(name: str) -> Path | None:
            if folder is None or (folder / name).exists():
                return folder and folder / name
            has_codes = any(tensor.dtype.itemsize == 1 for tensor in tensors.values())
            return Location(*source).find(name) if has_codes else None

        stored = Settings({"quantization_config": self.quantization_config._stored}, CONFIG)
        # The model's configuration may be the caller's own, or one part of the file's.
        if folder is not None and (folder / CONFIG).exists():
            written = Settings.from_json(folder / CONFIG)
            stored = written if any(map(written.has, SECTIONS)) else stored
        return sort_tensors(stored, find, lambda: dict(tensors))


def _source(name: str, folder: Path | None) -> Source:
    """The hub's cache names a snapshot's folder after its commit."""
    if folder is None:
        return name, None, None
    if folder.parent.name == "snapshots" and not os.path.isdir(name):
        return name, folder.name, str(folder.parents[2].resolve())
    return str(folder.resolve()), None, None


def _open_tensors(files: list[str] | None, state_dict: Any) -> dict[str, Stored]:
    from transformers.modeling_utils import load_state_dict

    if files is None:
        return in_memory(state_dict)
    if files[0].endswith(SUFFIX):
        return open_files((Path(file).name, Path(file)) for file in files)
    return in_memory({name: t for file in files for name, t in load_state_dict(file).items()})


def _move_to_disk(key: str, layer: QuantizedModule, folder: str | None, index: Any) -> None:
    from transformers.integrations.accelerate import offload_weight

    prefix = key.removesuffix("weight")
    # transformers has offloaded the bias of a linear layer, which has none yet.
    biases = {name: p.detach() for name, p in layer.named_parameters() if name == "bias"}
    for part, tensor in (layer._entries() | biases).items():
        offload_weight(tensor.contiguous(), prefix + part, folder, index)
    layer._parameters["weight"] = type(layer._weight)(layer._weight.to("meta"))
