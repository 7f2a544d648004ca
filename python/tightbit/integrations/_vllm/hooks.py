"""All that the plugin takes from vLLM, checked before any of it is used."""

import inspect
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter

TESTED_VERSION = "0.36.0"

_LAYERS = "vllm.model_executor.layers"
_HOOKS = {
    "vllm.config": {"get_current_vllm_config": "", "VllmConfig.compile_factors": ""},
    "vllm.distributed": {"tensor_model_parallel_all_gather": "input_"},
    "vllm.envs": {"VLLM_BATCH_INVARIANT": ""},
    "vllm.logger": {"init_logger": "name"},
    "vllm.model_executor.model_loader.default_loader": {
        "DefaultModelLoader.load_weights": "model model_config",
        "DefaultModelLoader.get_all_weights": "model_config model",
        "DefaultModelLoader.track_weights_loading": "model loaded_weights",
    },
    f"{_LAYERS}.attention": {"Attention": "", "MLAAttention": ""},
    f"{_LAYERS}.fused_moe": {
        "RoutedExperts": "moe_config apply_router_weight_on_input",
        "RoutedExperts.expert_map.fget": "",
        "FusedMoEMethodBase.maybe_roundup_sizes": "hidden_size intermediate_size_per_partition",
        "FusedMoEMethodBase.apply": "layer x topk_weights topk_ids",
    },
    f"{_LAYERS}.linear": {
        "LinearBase": "",
        "LinearMethodBase.create_weights": "layer input_size_per_partition output_partition_sizes",
        "LinearMethodBase.apply": "layer x bias",
        "RowParallelLinear": "",
        "UnquantizedLinearMethod": "",
    },
    f"{_LAYERS}.quantization.kv_cache": {"BaseKVCacheMethod": "quant_config"},
    f"{_LAYERS}.vocab_parallel_embedding": {"ParallelLMHead": "", "UnquantizedEmbeddingMethod": ""},
}
"""By module, each name with the parameters that it must have."""


def check_hooks(config: type) -> None:
    """`config` is the plugin's subclass of vLLM's `QuantizationConfig`."""
    for module, names in _HOOKS.items():
        for name, parameters in names.items():
            try:
                hook = attrgetter(name)(import_module(module))
            except (ImportError, AttributeError):
                raise _refusal(f"has no {module}.{name}") from None
            found = set(inspect.signature(hook).parameters) if parameters else set()
            if missing := [each for each in parameters.split() if each not in found]:
                raise _refusal(f"has no parameter {missing[0]!r} in {module}.{name}")
    methods = import_module("tightbit.integrations._vllm.methods")
    for kind in (config, methods.TightbitLinearMethod, methods.TightbitExpertsMethod):
        if missing := sorted(getattr(kind, "__abstractmethods__", ())):
            raise _refusal(f"asks for {kind.__mro__[1].__name__}.{missing[0]}")


def _refusal(difference: str) -> RuntimeError:
    return RuntimeError(
        f"tightbit: vLLM {version('vllm')} {difference}. Install vllm=={TESTED_VERSION}, which "
        "tightbit was tested with, or a later tightbit"
    )
