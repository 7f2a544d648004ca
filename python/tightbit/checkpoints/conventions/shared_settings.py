"""Settings that GPTQModel, AutoRound and their kin write alike for GPTQ, AWQ and FP8."""

import re
from collections.abc import Callable

from tightbit._core.file_errors import blaming, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints.conventions.parts import SKIP_LISTS, Parts, Reader

_PROVENANCE = (
    *("quant_method", "meta", "provider", "autoround_version"),
    *("model_name_or_path", "model_file_base_name"),
)
_CALIBRATION = (
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "mse"),
    *("act_group_aware", "gptaq", "foem", "hessian", "fallback", "failsafe", "v2", "v2_alpha"),
    *("smooth", "smoother", "pack_impl"),
    # AutoRound's.
    *("iters", "lr", "minmax_lr", "nsamples", "n_samples", "seqlen", "train_bs", "amp"),
    *("gradient_accumulate_steps", "low_gpu_mem_usage", "scale_dtype", "enable_minmax_tuning"),
    *("enable_quanted_input", "use_quant_input", "enable_norm_bias_tuning"),
)
_LAYER_LISTS = (
    *SKIP_LISTS,
    *("lm_head", "modules_to_convert"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "to_quant_block_names"),
    *("quant_block_list", "module_name_preceding_first_block"),
)
_KERNELS = (
    *("backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16"),
    *("max_input_length", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "dequantize"),
)
_CACHE = (
    *("kv_cache_scheme", "static_kv_dtype", "static_kv_granularity"),
    *("static_attention_dtype", "static_attention_granularity"),
)
HARMLESS = (*_PROVENANCE, *_CALIBRATION, *_LAYER_LISTS, *_KERNELS, *_CACHE)
"""The tensors show which layers are quantized, and attention and its cache stay in floats."""
ACTIVATION_DETAILS = ("act_data_type", "act_group_size", "act_sym", "act_dynamic")
"""AutoRound's, which it writes even where `act_bits` leaves the inputs in floats."""


def with_rules(settings: Settings, reader: Callable[[Settings], Reader]) -> Reader:
    """Applies `dynamic`: the first pattern that matches a layer's name overrides its settings.

    Patterns that exclude layers have no say, as with any skip list.
    """
    rules = Settings({}, settings.file)
    if settings.has("dynamic"):
        rules = settings.section("dynamic")
    default = reader(settings)
    base = Settings({**settings.values, "dynamic": None}, settings.file)
    readers: list[tuple[re.Pattern[str], Reader]] = []
    for key in rules.values:
        if not key.startswith("-:"):
            with blaming(f"the rule {quote(key)} in {quote(rules.file)} is no regular expression"):
                pattern = re.compile(key.removeprefix("+:"))
            readers.append((pattern, reader(rules.section(key).over(base))))

    def read(parts: Parts) -> Layer:
        matching = (each for pattern, each in readers if any(map(pattern.match, parts.names)))
        return next(matching, default)(parts)

    return read
