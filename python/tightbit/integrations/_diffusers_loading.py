"""The quantizer that `from_pretrained` of diffusers makes of a `TightbitConfig`.

diffusers hands over the tensors of one file at a time. Those of quantized layers are taken out
before it sees them, and the layers are swapped in as they become complete. `from_single_file` hands
over one tensor at a time instead.
"""

from collections import defaultdict
from typing import Any

import torch
from diffusers.models.model_loading_utils import _determine_param_device
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from tightbit._core.file_errors import public
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.config import TightbitConfig
from tightbit._models.fusion import GlobalScales
from tightbit._models.report import report
from tightbit._models.selection import select_layers
from tightbit._models.swap import Replacements
from tightbit.checkpoints._scales import check_scales
from tightbit.checkpoints.conventions.own import SETTINGS
from tightbit.nn import Linear
from tightbit.nn._float_layers import is_conv1d, is_plain_embedding, is_plain_layer, shape_of
from tightbit.nn._state import DESCRIPTOR, STATIC_SCALE, weight_from

_OP = "TightbitConfig"


class Quantizer(DiffusersQuantizer):
    """It leaves `is_quantized` unset, under which diffusers would refuse `to(dtype)`."""

    quantization_config: Any
    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        if not hasattr(DiffusersQuantizer, "maybe_update_state_dict"):
            raise ValueError(f"tightbit.{_OP}: this needs diffusers 0.40 or later")
        stored = quantization_config._stored
        if stored is not None and stored["version"] != SETTINGS["version"]:
            raise ValueError(
                f"tightbit.{_OP}: the checkpoint must be of version {SETTINGS['version']}, got "
                f"{stored['version']!r}"
            )
        self._names: list[str] | None = None
        self._layers: _Layers | None = None

    def validate_environment(self, *others: Any, device_map: Any = None, **named: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                f"tightbit.{_OP}: diffusers cannot load quantized layers to 'disk'. Load the model "
                "on the CPU, and use the pipeline's offloading"
            )
        if self._layers is not None:
            self._layers.device_map = device_map

    def maybe_update_loaded_keys(self, loaded_keys: list[str], *others: Any) -> list[str]:
        self._names = loaded_keys
        layers = _stored_layers(loaded_keys)
        own = {name for names in layers.values() for name in names if not name.endswith(".weight")}
        return [name for name in loaded_keys if name not in own]

    def preprocess_model(self, model: Any, **options: Any) -> None:
        self._process_model_before_weight_loading(model)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._layers = _Layers(model, self.quantization_config, self._names)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return state_dict if self._layers is None else self._layers.take(state_dict)

    def check_if_quantized_param(  # type: ignore[override]
        self, model: Any, value: Any, name: str, *others: Any, **named: Any
    ) -> bool:
        return self._layers is not None and name.removesuffix(".weight") in self._layers.needs

    def create_quantized_param(
        self, model: Any, value: Any, name: str, device: Any, *others: Any, **named: Any
    ) -> Any:
        assert self._layers is not None
        self._layers.device_map = {"": device}
        self._layers.take({name: value})

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name in self._layers.needs if self._layers else ():
            raise ValueError(f"tightbit.{_OP}: the checkpoint has no weight for the layer {name!r}")
        for module in model.modules():
            if isinstance(module, Linear):
                module._pack()
        self._layers = self._names = None
        return model


class _Layers:
    """The layers that still wait for their tensors."""

    def __init__(self, model: Any, config: TightbitConfig, names: list[str] | None) -> None:
        self._model, self._recipe = model, config._recipe
        self.device_map: Any = None
        self._held: dict[str, Tensor] = {}
        self._formats: dict[str, str] = {}
        self._options = (config._stored or {}).get("options", {})
        self.needs = _stored_layers(names or [])
        """The tensors that must all have come before each layer is made."""
        if self._recipe is not None and self._recipe.is_calibrated():
            raise ValueError(
                f"tightbit.{_OP}: diffusers cannot calibrate a model as it loads it: give "
                "quantize_model batches of its inputs afterwards"
            )
        if self._recipe is not None:
            absent = set() if names is None else model.state_dict().keys() - set(names)
            with public(_OP):
                selection = select_layers(model, self._recipe, absent)
            for name in selection.experts:
                raise ValueError(
                    f"tightbit.{_OP}: diffusers cannot quantize the experts in {name!r} as it "
                    "loads them: name them in skip, and call quantize_model afterwards"
                )
            report(_OP, model, selection, stacklevel=1)
            self._formats = selection.formats
        self._scales = GlobalScales(self._formats, self._floats)
        for name in self._formats:
            self.needs[name] = [f"{each}.weight" for each in self._scales.group_of(name)]

    def take(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns those that are not for quantized layers."""
        wanted = {name for names in self.needs.values() for name in names}
        self._held |= {name: tensors[name] for name in wanted & tensors.keys()}
        ready = [name for name, needs in self.needs.items() if self._held.keys() >= {*needs}]
        # diffusers reads the model's `state_dict` for each file, which would unpack every weight.
        replacements = Replacements(self._model, packs=False)
        for name in ready:
            try:
                replacements.add(name, *self._layer(name))
            except (TypeError, ValueError) as error:
                raise ValueError(f"tightbit.{_OP}: at layer {name!r}: {error}") from None
        replacements.apply()
        for key in {key for name in ready for key in self.needs.pop(name)}:
            del self._held[key]
        return {name: tensor for name, tensor in tensors.items() if name not in wanted}

    def _floats(self, name: str) -> Tensor:
        module = self._model.get_submodule(name)
        values = self._held[f"{name}.weight"].to(module.weight.dtype)
        return values.T if is_conv1d(module) else values

    def _layer(self, name: str) -> tuple[QuantizedTensor, dict[str, Any]]:
        module = self._model.get_submodule(name)
        place = _determine_param_device(f"{name}.weight", self.device_map)
        device = torch.empty(0, device=place).device
        if self._recipe is not None:
            values = self._floats(name).to(device)
            weight = self._recipe.quantize(values, self._formats[name], self._scales.of(name))
            options = self._recipe.layer_options()
        else:
            keys = self.needs[name]
            entries = {k.rpartition(".")[2]: self._held[k].to(device, copy=True) for k in keys}
            weight, options = weight_from(entries)[0], self._options.get(name, {})
        if not (is_plain_layer(module) or is_plain_embedding(module)):
            raise ValueError(f"it is a {type(module).__name__}, which cannot be quantized")
        if weight.shape != shape_of(module):
            raise ValueError(
                f"its shape must be {list(shape_of(module))}, got {list(weight.shape)}"
            )
        check_scales(name, weight)
        return weight, options


def _stored_layers(names: list[str]) -> dict[str, list[str]]:
    """The tensors of each layer that a checkpoint holds quantized."""
    layers = defaultdict(list)
    for name in names:
        module, _, part = name.rpartition(".")
        if part.startswith("weight") or part == STATIC_SCALE:
            layers[module].append(name)
    return {module: own for module, own in layers.items() if f"{module}.{DESCRIPTOR}" in own}
