"""Quantize, dequantize and multiply low-precision tensors on NVIDIA GPUs and CPUs."""

from tightbit import _fakes, _ops, _tuning_file, compat, integrations, nn  # noqa: F401
from tightbit._choices import Explanation, explain
from tightbit._formats import formats
from tightbit._linear import linear
from tightbit._models._config import TightbitConfig
from tightbit._models._quantize import quantize_model
from tightbit._packed import PackedWeight, pack
from tightbit._producers import rms_norm_quantize, silu_mul_quantize
from tightbit._quantize import cast, quantize
from tightbit._tensor import QuantizedTensor
from tightbit._tune import Tuning, tune
from tightbit.checkpoints._load import load
from tightbit.checkpoints._save import save

__version__: str = _ops.ops._version()

__all__ = [
    "Explanation",
    "PackedWeight",
    "QuantizedTensor",
    "TightbitConfig",
    "Tuning",
    "cast",
    "compat",
    "explain",
    "formats",
    "linear",
    "load",
    "nn",
    "pack",
    "quantize",
    "quantize_model",
    "rms_norm_quantize",
    "save",
    "silu_mul_quantize",
    "tune",
]

_tuning_file.load()
