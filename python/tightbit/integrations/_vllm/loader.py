"""One worker's loading: it chooses each layer's method, and then fills the model."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from tightbit._core.file_errors import FileError, public, quote
from tightbit._models.config import Method, TightbitConfig
from tightbit._native import invariance
from tightbit.checkpoints._location import Location
from tightbit.integrations._imports import wrap
from tightbit.integrations._vllm.methods import TightbitExpertsMethod, TightbitLinearMethod
from tightbit.integrations._vllm.stored_model import StoredModel

_OP = "vllm"
_METHOD = Method.TIGHTBIT.value
_LOAD_FORMATS = ("auto", "hf", "safetensors")

_logger = init_logger("vllm.tightbit")


class Loader:
    """Made while vLLM builds the model, for the plugin's `QuantizationConfig`."""

    def __init__(self, quant_config: Any) -> None:
        self._quant_config = quant_config
        self._config = config = get_current_vllm_config()
        model = config.model_config
        device = torch.device(config.load_config.device or config.device_config.device)
        with public(_OP), torch.device("cpu"):
            _check_engine(config)
            location = Location(model.model, model.revision, config.load_config.download_dir)
            request = _request(config.additional_config.get(_METHOD, {}))
            self._stored = StoredModel(location, request, model.dtype, device)
        if envs.VLLM_BATCH_INVARIANT:
            invariance.enable_for_process()
        _install()

    def method_for(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return TightbitLinearMethod()
        if isinstance(layer, ParallelLMHead):
            config = get_current_vllm_config().model_config.hf_config
            configs = (config, config.get_text_config())
            is_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
            return None if is_tied else TightbitLinearMethod()
        if isinstance(layer, RoutedExperts):
            with public(_OP):
                path = self._stored.experts_at(prefix)
            return None if path is None else TightbitExpertsMethod(layer.moe_config, path)
        if isinstance(layer, (Attention, MLAAttention)) and self._stored.cache_scales:
            return BaseKVCacheMethod(self._quant_config)
        return None

    def load(self, model: Any, default_loader: Any) -> None:
        stored = self._stored
        linear = _layers_with(TightbitLinearMethod, model)
        experts = _layers_with(TightbitExpertsMethod, model)
        self._check_experts(model, [method.path for *_, method in experts])
        for _, layer, method in linear:
            method.open(layer)
        loaded = model.load_weights(stored.tensors())
        for name, layer, method in linear:
            method.close(layer, name, stored.options)
        if loaded is not None and default_loader.enable_weights_track is not False:
            default_loader.track_weights_loading(model, loaded)
        for _, layer, method in experts:
            method.load(layer, stored)
        if expanded := [matrix.name for matrix in stored.matrices if matrix.is_expanded]:
            _logger.warning(
                "tightbit: vLLM's model holds %d quantized weights as floats: %s",
                len(expanded),
                ", ".join(expanded),
            )
        self._key_compile_cache(model, [method for *_, method in (*linear, *experts)])

    def _check_experts(self, model: Any, paths: list[str]) -> None:
        """Each stored module of experts has one place, on some stage of a pipeline."""
        is_whole = self._config.parallel_config.pipeline_parallel_size == 1
        for path in self._stored.experts:
            if paths.count(path) > 1 or (is_whole and path not in paths):
                raise FileError(
                    f"{quote(path)} is quantized, but vLLM's {type(model).__name__} has "
                    f"{paths.count(path)} such modules of experts"
                )

    def _key_compile_cache(self, model: Any, methods: list[Any]) -> None:
        """A graph names each weight's packed layout, which depends on the values of its scales."""
        digest = hashlib.sha256(repr([method.layouts for method in methods]).encode()).hexdigest()
        # A language model within another has a copy of the configuration.
        configs = (getattr(module, "vllm_config", None) for module in model.modules())
        for config in (self._config, *filter(None, configs)):
            config.additional_config[f"{_METHOD}_layouts"] = digest


def _layers_with(kind: type, model: Any) -> list[tuple[str, Any, Any]]:
    """Each one's name, module and method."""
    found = ((name, m, getattr(m, "quant_method", None)) for name, m in model.named_modules())
    return [each for each in found if isinstance(each[2], kind)]


def _request(options: Any) -> TightbitConfig:
    if not isinstance(options, dict):
        raise FileError(f"{_METHOD!r} in --additional-config must be an object, got {options!r}")
    if options.get("include_embeddings"):
        raise FileError("vLLM holds embedding tables in floats, got include_embeddings")
    return TightbitConfig(**options)


def _check_engine(config: Any) -> None:
    offload, format = config.offload_config, config.load_config.load_format
    if format not in _LOAD_FORMATS:
        raise FileError(f"--load-format must be one of {_LOAD_FORMATS}, got {format!r}")
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        raise FileError("packed weights cannot be offloaded to the CPU")
    if config.model_config.quantization_config is not None:
        raise FileError("--quantization-config is for vLLM's methods: use --additional-config")


@functools.cache
def _install() -> None:
    """vLLM has chosen its loader before it asks a method for anything."""
    wrap(DefaultModelLoader, "load_weights", _load_weights)
    wrap(DefaultModelLoader, "get_all_weights", _get_all_weights)


def _load_weights(original: Callable[..., None], self: Any, model: Any, model_config: Any) -> None:
    if model_config.quantization != _METHOD:
        return original(self, model, model_config)
    config = get_current_vllm_config().quant_config
    with public(_OP):
        if model_config.runner_type == "draft":
            raise FileError("a draft model for speculative decoding must use another method")
        if (loader := getattr(config, "loader", None)) is None:
            raise FileError("weights cannot be loaded again: restart the engine")
        # Its files and transformers' skeleton are not needed again.
        config.loader = None
        loader.load(model, self)
    return None


def _get_all_weights(original: Callable[..., Any], self: Any, model_config: Any, model: Any) -> Any:
    if model_config.quantization == _METHOD:
        raise ValueError(f"tightbit.{_OP}: weights cannot be loaded again: restart the engine")
    return original(self, model_config, model)
