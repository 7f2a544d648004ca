"""Quantize, dequantize and multiply low-precision tensors on NVIDIA GPUs and CPUs."""

from tightbit import _pickles, compat, integrations, nn  # noqa: F401
from tightbit._core.packed import PackedWeight, pack
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.activation import Activation
from tightbit._functional.decoder import fused_linear, rms_norm, rotary_embedding
from tightbit._functional.explain import Explanation
from tightbit._functional.fused import rms_norm_quantize, silu_mul_quantize
from tightbit._functional.grouped import grouped_linear
from tightbit._functional.linear import linear
from tightbit._functional.moe import moe
from tightbit._functional.quantize import cast, quantize
from tightbit._functional.routing import topk_softmax
from tightbit._models.config import TightbitConfig
from tightbit._models.explain import explain
from tightbit._models.optimize import optimize
from tightbit._models.quantize import quantize_model
from tightbit._native.formats import formats
from tightbit._native.invariance import batch_invariant
from tightbit._native.library import ops as _ops
from tightbit._tuning import cache as _tuning_cache
from tightbit._tuning.search import Tuning, tune
from tightbit.checkpoints._load import load
from tightbit.checkpoints._save import save

__version__: str = _ops._version()

# Pickles name it by this module.
Activation.__module__ = __name__

__all__ = [
    "Activation",
    "Explanation",
    "PackedWeight",
    "QuantizedTensor",
    "TightbitConfig",
    "Tuning",
    "batch_invariant",
    "cast",
    "compat",
    "explain",
    "formats",
    "fused_linear",
    "grouped_linear",
    "linear",
    "load",
    "moe",
    "nn",
    "optimize",
    "pack",
    "quantize",
    "quantize_model",
    "rms_norm",
    "rms_norm_quantize",
    "rotary_embedding",
    "save",
    "silu_mul_quantize",
    "topk_softmax",
    "tune",
]

_tuning_cache.load()
