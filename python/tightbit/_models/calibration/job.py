"""What a calibration works from, and what it leaves."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.compensation import Encoder
from tightbit._models.calibration.batches import CalibrationError
from tightbit._models.fusion import GlobalScales, shared_global_scale
from tightbit._models.recipe import Recipe
from tightbit._models.selection import Selection
from tightbit._models.ties import tie_groups
from tightbit._native.formats import BY_NAME
from tightbit.nn._float_layers import is_conv1d

_GLOBAL_SCALE_ROOM = 2
"""The search may take nearly twice the plain scale, which the largest block's byte must hold."""
_LARGEST_CODE = {"int8": 127.0, "nvfp4": 6.0 * 448}


class Job:
    """Names are those of `Selection`: a layer's, or that of a stack of experts.

    Args:
        values: Reads a layer's `[N, K]` floats.
        matrices: Reads those of each expert of a stack.

    Attributes:
        weights: Those that calibration has reached, on the CPU.
    """

    def __init__(
        self,
        model: Module,
        selection: Selection,
        recipe: Recipe,
        values: Callable[[str], Tensor],
        matrices: Callable[[str], Iterable[Tensor]],
    ) -> None:
        self.model, self.selection, self.recipe = model, selection, recipe
        self._values, self._matrices = values, matrices
        self.searches = recipe.scale_rule in (None, "mse")
        self.weights: dict[str, QuantizedTensor] = {}
        self._largest_inputs: dict[Module, float] = {}
        self._global_scales: GlobalScales | None = None

    @cached_property
    def _ties(self) -> dict[str, list[str]]:
        return tie_groups(self.model)

    def linear_layers(self) -> list[str]:
        layers = {name: self.model.get_submodule(name) for name in self.selection.formats}
        return [name for name, m in layers.items() if not isinstance(m, torch.nn.Embedding)]

    def values(self, name: str) -> Tensor:
        return _finite(name, self._values(name))

    def matrices(self, key: str) -> Iterable[Tensor]:
        return (_finite(key, matrix) for matrix in self._matrices(key))

    def sharing(self, name: str) -> list[str]:
        """The layers or stacks that will have the same codes, itself included."""
        if name in self.selection.stacks:
            return [key for key in self._ties[name] if key in self.selection.stacks]
        paths = (key.rpartition(".")[0] for key in self._ties[f"{name}.weight"])
        kind = is_conv1d(self.model.get_submodule(name))
        chosen = (path for path in paths if path in self.selection.formats)
        return [path for path in chosen if is_conv1d(self.model.get_submodule(path)) == kind]

    def is_tied(self, name: str) -> bool:
        return len(set(map(self.model.get_submodule, self.sharing(name)))) > 1

    def encoder(self, name: str, matrix: Tensor | None = None) -> Encoder:
        """For a layer, or for that matrix of a stack."""
        format = self.selection.stacks.get(name) or self.selection.formats[name]
        scale = None
        if BY_NAME[format].has_global_scale:
            if self._global_scales is None:
                self._global_scales = GlobalScales(self.selection.formats, self._values)
            scale = self._global_scales.of(name) or shared_global_scale(
                [self._values(name) if matrix is None else matrix]
            )
            scale *= _GLOBAL_SCALE_ROOM if self.searches else 1
        return self._encoder(format, scale)

    def trial_encoder(self, format: str, sample: Tensor) -> Encoder:
        """For some rows of a layer, in a format that it might get."""
        if not BY_NAME[format].has_global_scale:
            return self._encoder(format, None)
        return self._encoder(format, _GLOBAL_SCALE_ROOM * shared_global_scale([sample]))

    def _encoder(self, format: str, scale: float | None) -> Encoder:
        recipe = self.recipe
        is_searched_again = format != recipe.format or recipe.scales_rows_apart()
        if self.searches and is_searched_again:
            recipe = recipe._replace(scale_rule="absmax")
        return partial(recipe.quantize, format=format, global_scale=scale)

    def keep(self, name: str, w: QuantizedTensor) -> None:
        self.weights |= dict.fromkeys(self.sharing(name), w.to("cpu"))

    def note_input(self, name: str, amax: float) -> None:
        self._largest_inputs[self.model.get_submodule(name)] = amax

    def static_options(self, name: str) -> dict[str, float]:
        """Those of `nn.Linear` that only calibration can give."""
        scale = self.activation_scale(name)
        return {} if scale is None else {"activation_scale": scale}

    def activation_scale(self, name: str) -> float | None:
        """The static scale of a layer's input, if the recipe wants one."""
        format, layer = self.recipe.activations, self.model.get_submodule(name)
        if not self.recipe.has_static_activations() or isinstance(layer, torch.nn.Embedding):
            return None
        if layer not in self._largest_inputs:
            raise CalibrationError(
                f"the calibration never reaches {name!r}, so its input can have no static scale: "
                "give inputs that do, or name it in skip"
            )
        assert format is not None
        top = _LARGEST_CODE.get(format) or torch.finfo(BY_NAME[format].data_dtype).max
        scale = (self._largest_inputs[layer] or 1.0) / top
        return float(torch.tensor(scale, dtype=torch.float32).clamp(min=2.0**-126))


def _finite(name: str, values: Tensor) -> Tensor:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise CalibrationError(f"{name!r} has weights that are not finite")
    return values
