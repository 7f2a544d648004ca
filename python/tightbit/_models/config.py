"""The `quantization_config` that transformers and diffusers take. It imports neither."""

from __future__ import annotations

import enum
import json
from typing import Any

from tightbit._models.recipe import Recipe, checked_layer_options
from tightbit.nn import _first_use
from tightbit.nn._linear import LAYER_OPTIONS

_OP = "TightbitConfig"


class Method(str, enum.Enum):
    """Both libraries keep their methods' names in such an enumeration."""

    TIGHTBIT = "tightbit"


class TightbitConfig:
    """Makes `from_pretrained` quantize a model as it loads, or keep a quantized one small.

    Args:
        format: A name from `formats()`, for a checkpoint of floats.
        options: Those of `quantize_model`. With no format, only `activations`, `activation_block`
            and `round_weights`.
    """

    quant_method = Method.TIGHTBIT

    def __init__(self, format: str | None = None, **options: Any) -> None:
        for name, value in options.items():
            if name not in Recipe._field_defaults:
                known = ", ".join(Recipe._field_defaults)
                raise TypeError(f"tightbit.{_OP}: the options are {known}, got {name}")
            if format is None and name not in LAYER_OPTIONS:
                raise ValueError(f"tightbit.{_OP}: {name} needs a format, got {name}={value!r}")
        self._recipe = None if format is None else Recipe(format, **options).checked(_OP)
        if self._recipe is not None and not isinstance(self._recipe.calibration, (str, type(None))):
            raise TypeError(
                f"tightbit.{_OP}: calibration must be 'auto' or a file here, as the options are "
                "stored as JSON. Give batches to quantize_model"
            )
        self._layer_options = checked_layer_options(
            _OP, **{name: value for name, value in options.items() if name in LAYER_OPTIONS}
        )
        self._stored: dict[str, Any] | None = None
        """The settings of the checkpoint that is being loaded, if it is quantized."""
        self._loading: Any = None
        """From `load`, which has opened the checkpoint already."""
        _first_use.activate()

    @property
    def format(self) -> str | None:
        return None if self._recipe is None else self._recipe.format

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> TightbitConfig:
        """From the result of `to_dict`, or the settings of a checkpoint that tightbit wrote."""
        if "version" not in config_dict:
            return cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        config = cls()
        config._stored = dict(config_dict)
        return config

    def to_dict(self) -> dict[str, Any]:
        """The format, and the options that are not at their defaults, as JSON would hold them."""
        options = self._layer_options if self._recipe is None else self._recipe._asdict()
        defaults = Recipe._field_defaults
        chosen = {k: v for k, v in options.items() if k not in defaults or v != defaults[k]}
        return dict(json.loads(json.dumps({"quant_method": self.quant_method} | chosen)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TightbitConfig) and self.to_dict() == other.to_dict()

    def __getstate__(self) -> dict[str, Any]:
        """Open files are left behind."""
        return vars(self) | {"_loading": None}

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in self.to_dict().items() if k != "quant_method")
        return f"{_OP}({', '.join(shown)})"
