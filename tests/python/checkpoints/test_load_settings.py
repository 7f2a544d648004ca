"""Every setting of a checkpoint is applied, known to be harmless, or refused by name."""

import copy
import json
from functools import partial

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import (
    FIRST,
    GPTQ,
    INVERSE_FP8,
    assert_same_logits,
    assert_same_weights,
    refused,
)
from tightbit._core.settings import Settings
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._shards import open_shards
from tightbit.checkpoints.conventions import compressed_tensors, gptq, modelopt
from tightbit.checkpoints.conventions.parts import Parts

transformers = samples.transformers
AWQ = samples.CONVENTIONS["awq"][1]
DEEPSEEK = samples.CONVENTIONS["deepseek"][1]
W4A16 = samples.CONVENTIONS["w4a16"][1]
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}


def write(folder, settings, layer):
    expanded = samples.write(folder, "gptq", samples.tiny_model(num_hidden_layers=1), layer=layer)
    samples.set_config(folder, quantization_config=settings)
    return expanded


def assert_loads(folder, settings, layer):
    expanded = write(folder, settings, layer)
    model = tb.load(folder, activations=None)
    assert_same_weights(model, expanded)
    assert_same_logits(model, expanded)
    return model


def down_proj_as(special, usual):
    return lambda n, k: (special if (n, k) == (128, 192) else usual)(n, k)


@pytest.mark.parametrize(
    ("method", "rows", "columns"), [("tensor", None, None), ("row", 1, None), ("block", 32, 64)]
)
def test_inverse_scales_divide(tmp_path, method, rows, columns):
    settings = INVERSE_FP8 | {"weight_scale_method": method}
    if method == "block":
        settings["weight_block_size"] = [rows, columns]
    assert_loads(tmp_path, settings, partial(samples.inverse_fp8, rows=rows, columns=columns))
    samples.edit_tensors(tmp_path, {f"{FIRST}.weight_scale_inv": torch.zeros_like})
    assert f"'{FIRST}.weight_scale_inv' must be finite when inverted" in refused(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
def test_scales_that_are_powers_of_two(tmp_path, dtype):
    def layer(n, k):
        codes = (60 * torch.randn(n, k)).to(torch.float8_e4m3fn)
        powers = torch.randint(-11, -8, (n // 32, -(-k // 128)))
        scale = (powers + 127 if dtype == torch.uint8 else 2.0**powers).to(dtype)
        values = codes.double() * samples.spread(2.0**powers, 32, 128, (n, k))
        return {"weight": codes, "weight_scale_inv": scale}, values

    assert_loads(tmp_path, DEEPSEEK | {"scale_fmt": "ue8m0"}, layer)


def test_one_scale_for_each_weight_and_input(tmp_path):
    settings = DEEPSEEK | {"weight_per_tensor": True, "act_per_tensor": True}
    assert_loads(tmp_path, settings, partial(samples.fp8, name="weight_scale_inv"))
    layer = tb.load(tmp_path, activations="fp8_e4m3").get_submodule(FIRST)
    x = torch.randn(3, 128)
    rounded = tb.quantize(x, "fp8_e4m3", block="tensor")
    torch.testing.assert_close(layer(x), tb.linear(rounded, layer.weight, out_dtype=x.dtype))


@pytest.mark.parametrize(
    ("word", "zeros", "writer"),
    [
        (0x777776FF, [0, 1, 8, 8, 8, 8, 8, 8], {}),
        (0x7777776F, [0, 8, 8, 8, 8, 8, 8, 8], {}),
        (0xEEEEEEEF, [0] * 8, {}),
        (0xF7777777, [8, 8, 8, 8, 8, 8, 8, 0], {}),
        (0xFF777777, [8, 8, 8, 8, 8, 8, 0, 1], GPTQMODEL),
        (0xFF777777, [8, 8, 8, 8, 8, 8, 0, 1], {"autoround_version": "0.7.1"}),
        (0xFF777777, None, {}),
        (0xFFFFFFFF, None, {}),
    ],
)
def test_a_gptq_zero_point_of_0(tmp_path, word, zeros, writer):
    """GPTQModel borrows from the next field. AutoGPTQ overwrites all those above, if any."""
    write(tmp_path, GPTQ | writer, partial(samples.gptq, symmetric=True))
    stored = samples.stored_tensors(tmp_path)[f"{FIRST}.qzeros"]
    stored[1, 2] = torch.tensor(word).int()
    samples.edit_tensors(tmp_path, {f"{FIRST}.qzeros": stored})
    if zeros is None:
        assert f"'{FIRST}.qzeros' has lost zero points at [1, 2]" in refused(tmp_path)
        return
    expected = torch.full((128, 4), 8)
    expected[16:24, 1] = torch.tensor(zeros)
    w = samples.quantized_weights(tb.load(tmp_path))[FIRST]
    assert w.zero_point.tolist() == expected.tolist()


def test_awq_without_zero_points(tmp_path):
    model = assert_loads(
        tmp_path, AWQ | {"zero_point": False}, partial(samples.awq, symmetric=True)
    )
    assert all(w.zero_point is None for w in samples.quantized_weights(model).values())
    samples.edit_tensors(tmp_path, {f"{FIRST}.qzeros": torch.zeros_like})
    assert f"'{FIRST}.qzeros' must be 8 where zero_point is false" in refused(tmp_path)


@pytest.mark.parametrize(
    ("settings", "usual", "rule", "special"),
    [
        (
            GPTQ | {"group_size": 64},
            partial(samples.gptq, group=64),
            {"group_size": 32, "desc_act": True, "mse": 2.4},
            partial(samples.gptq, ordered=True),
        ),
        (GPTQ, samples.gptq, {"group_size": -1}, partial(samples.gptq, group=192)),
        (
            AWQ | {"zero_point": False},
            partial(samples.awq, symmetric=True),
            {"bits": 4, "group_size": 64, "sym": False},
            partial(samples.awq, group=64),
        ),
        (
            INVERSE_FP8 | {"weight_scale_method": "row"},
            partial(samples.inverse_fp8, rows=1),
            {"weight_scale_method": "block", "weight_block_size": [32, 64]},
            partial(samples.inverse_fp8, rows=32, columns=64),
        ),
    ],
)
def test_the_first_rule_that_matches_overrides(tmp_path, settings, usual, rule, special):
    rules = {"-:.*": {}, "up_proj": rule, r"+:.*\.down_proj": rule, ".*mlp": {}}
    assert_loads(tmp_path, settings | {"dynamic": rules}, down_proj_as(special, usual))


AUTO_ROUND = {
    "autoround_version": "0.4.7",
    "provider": "auto-round",
    "amp": True,
    "batch_size": 8,
    "data_type": "int",
    "dataset": "NeelNanda/pile-10k",
    "enable_minmax_tuning": True,
    "enable_quanted_input": True,
    "gradient_accumulate_steps": 1,
    "iters": 1000,
    "low_gpu_mem_usage": True,
    "lr": 0.001,
    "minmax_lr": 0.001,
    "nsamples": 512,
    "scale_dtype": "torch.float16",
    "seqlen": 2048,
    "to_quant_block_names": "model.layers",
}
AUTO_ROUND_INPUTS = {"act_bits": 16, "act_data_type": "int", "act_dynamic": True, "act_sym": True}
WRITTEN = {
    "AutoGPTQ": (
        "gptq",
        {"damp_percent": 0.01, "static_groups": True, "true_sequential": True, "sym": False}
        | {"model_name_or_path": "a", "model_file_base_name": "model", "is_marlin_format": False},
    ),
    "transformers 4, GPTQ": (
        "gptq",
        {"use_exllama": True, "exllama_config": {"version": 1}, "use_cuda_fp16": True}
        | {"block_name_to_quantize": "model.layers", "model_seqlen": 4096, "dataset": "c4"}
        | {"module_name_preceding_first_block": ["model.embed_tokens"]},
    ),
    "transformers 4, AWQ": (
        "awq",
        {"backend": "autoawq", "do_fuse": True, "fuse_max_seq_len": 512, "zero_point": True},
    ),
    "GPTQModel": (
        "gptq",
        {"method": "gptq", "format": "gptq", "checkpoint_format": "gptq", "pack_dtype": "int32"}
        | {"lm_head": True, "pack_impl": "cpu", "meta": {"anything": {"at": "all"}}},
    ),
    "AutoRound, GPTQ": ("gptq-symmetric", AUTO_ROUND | AUTO_ROUND_INPUTS),
    "AutoRound, AWQ": ("awq", AUTO_ROUND | {"sym": False, "modules_to_not_convert": ["lm_head"]}),
    "AutoRound, FP8": (
        "deepseek",
        AUTO_ROUND
        | {"bits": 8, "act_bits": 8, "data_type": "fp", "group_size": [32, 128], "fmt": "e4m3"}
        | {"extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}},
    ),
    "AutoFP8": ("fp8-tensor", {"ignored_layers": ["lm_head"], "kv_cache_scheme": "static"}),
    "Qwen": ("deepseek", {"fmt": "e4m3", "weight_per_tensor": False, "act_per_tensor": False}),
    "ModelOpt": (
        "modelopt-nvfp4",
        {"producer": {"name": "modelopt", "version": "0.49.0"}, "ignore": ["lm_head"]}
        | {"config_groups": {"group_0": {"weights": samples.NVFP4}}, "group_size": 16}
        | {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}},
    ),
    "llm-compressor": (
        "w4a16",
        {"version": "0.7.1", "global_compression_ratio": 1.9, "transform_config": {}}
        | {"sparsity_config": {"format": "dense", "global_sparsity": 0.1, "targets": ["Linear"]}},
    ),
    "a later one": ("gptq", {"a": None, "b": False, "c": "", "d": [], "e": {}}),
}


@pytest.mark.parametrize("writer", WRITTEN)
def test_harmless_settings(tmp_path, writer):
    convention, more = WRITTEN[writer]
    layer, settings = samples.CONVENTIONS[convention]
    assert_loads(tmp_path, settings | more, layer)


@pytest.mark.parametrize(
    ("convention", "name", "options"),
    [
        ("gptq", "GPTQConfig", {"bits": 4, "group_size": 32, "dataset": "c4", "sym": False}),
        ("awq", "AwqConfig", {"group_size": 32, "modules_to_not_convert": ["lm_head"]}),
        ("deepseek", "FineGrainedFP8Config", {"weight_block_size": (32, 128), "dequantize": True}),
    ],
)
def test_settings_as_transformers_writes_them(tmp_path, convention, name, options):
    settings = getattr(transformers, name)(**options).to_dict()
    assert_loads(tmp_path, settings, samples.CONVENTIONS[convention][0])


def test_settings_as_compressed_tensors_writes_them(tmp_path):
    """With a rotation folded into the weights, and attention and its cache in FP8."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization, transform

    weights = quantization.QuantizationArgs(
        **samples.INT4 | {"symmetric": False},
        actorder="static",
        observer="mse",
        observer_kwargs={"grid": 50},
        scale_dtype=torch.bfloat16,
        zp_dtype=torch.int8,
    )
    fp8 = quantization.QuantizationArgs(type="float")
    groups = {
        "a": quantization.QuantizationScheme(targets=["LlamaAttention"], input_activations=fp8),
        "b": quantization.QuantizationScheme(targets=["Linear"], weights=weights),
    }
    step = transform.TransformArgs(targets="Linear", location="weight_input", inverse=True)
    rotation = transform.TransformScheme(type="hadamard", apply=[step], randomize=True, head_dim=32)
    settings = quantization.QuantizationConfig(config_groups=groups, kv_cache_scheme=fp8).to_dict()
    rotations = transform.TransformConfig(config_groups={"R1": rotation})
    settings |= {"format": "pack-quantized", "transform_config": rotations.model_dump()}
    assert_loads(tmp_path, settings, partial(samples.w4a16, symmetric=False))


def group_with(**changes):
    return W4A16 | {"config_groups": {"g": W4A16["config_groups"]["group_0"] | changes}}


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"activation": {"mode": "w4afp8"}}, "activation"),
        (GPTQ | {"adapter": {"rank": 8}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"format": "gptq_p"}, "format"),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "format"),
        (GPTQ | {"method": "qqq"}, "method"),
        (GPTQ | {"act_bits": 8}, "act_bits"),
        (GPTQ | {"data_type": "mx_fp"}, "data_type"),
        (GPTQ | {"offset": 0}, "offset"),
        (GPTQ | {"dynamic": {".*q_proj": {"bits": 2}}}, "dynamic..*q_proj.bits"),
        (GPTQ | {"dynamic": {".*": 4}}, "dynamic..*"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "+:("),
        (AWQ | {"backend": "llm-awq"}, "backend"),
        (AWQ | {"format": "gemv_fast"}, "format"),
        (DEEPSEEK | {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        (DEEPSEEK | {"scale_fmt": "ue5m3"}, "scale_fmt"),
        (DEEPSEEK | {"store_dtype": "mxfp4"}, "store_dtype"),
        (INVERSE_FP8 | {"weight_scale_method": "block"}, "weight_block_size"),
        (MODELOPT | {"group_size": 32}, "group_size"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale"),
        (MODELOPT | {"has_zero_point": True}, "has_zero_point"),
        (W4A16 | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (group_with(output_activations=samples.INT8("token")), "g.output_activations"),
        (group_with(weights=None, output_activations=samples.INT4), "g.output_activations"),
        (group_with(weights=samples.INT4 | {"type": "codebook"}), "g.weights.type"),
        (group_with(weights=samples.INT4 | {"actorder": "rows"}), "g.weights.actorder"),
        (
            group_with(input_activations=samples.FP8("token", scale_dtype="torch.uint8")),
            "g.input_activations.scale_dtype",
        ),
    ],
)
def test_settings_that_cannot_be_applied(tmp_path, settings, key):
    write(tmp_path, settings, samples.gptq)
    assert f"{key}' in 'config.json'" in refused(tmp_path)


TRANSFORM = {"config_groups": {"v": {"apply": [{"location": "weight_output"}]}}}


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        *((samples.CONVENTIONS[name][1], []) for name in ("fp8", "deepseek", "awq", "gptq")),
        (MODELOPT, []),
        (MODELOPT | {"quantized_layers": {"q": {"quant_algo": "FP8"}}}, ["quantized_layers", "q"]),
        (GPTQ | {"dynamic": {"q": {}}}, ["dynamic", "q"]),
        (DEEPSEEK | {"extra_config": {"q": {}}}, ["extra_config", "q"]),
        (W4A16, ["config_groups", "group_0"]),
        (W4A16, ["config_groups", "group_0", "weights"]),
        (samples.CONVENTIONS["fp8"][1], ["config_groups", "group_0", "input_activations"]),
        (W4A16 | {"sparsity_config": {"format": "dense"}}, ["sparsity_config"]),
        *(
            (W4A16 | {"transform_config": TRANSFORM}, ["transform_config", *path])
            for path in ([], ["config_groups", "v"], ["config_groups", "v", "apply", 0])
        ),
    ],
)
def test_an_unknown_key_at_any_depth(tmp_path, settings, path):
    section = settings = copy.deepcopy(settings)
    for key in path:
        section = section[key]
    section["twist"] = "left"
    write(tmp_path, settings, samples.gptq)
    name = ".".join(["quantization_config", *(key for key in path if key != 0), "twist"])
    assert f"'{name}' in 'config.json' is 'left'" in refused(tmp_path)


def targeting(*targets):
    groups = {
        "a": W4A16["config_groups"]["group_0"],
        "b": {"targets": targets, "weights": samples.INT8("channel")},
    }
    return W4A16 | {"config_groups": groups}


def read_layer(folder, module, settings, tensors, **more):
    samples.save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    read = module.reader(Settings.from_json(folder / "config.json"))
    return read(Parts("as.stored", open_shards(Location(folder), Settings({}, "")), **more)).weight


@pytest.mark.parametrize(
    ("module", "settings", "layer", "more"),
    [
        (compressed_tensors, targeting("as.built"), samples.int8, {"aliases": ["as.built"]}),
        (compressed_tensors, targeting("re:.*built"), samples.int8, {"aliases": ["as.built"]}),
        (compressed_tensors, targeting("Embedding"), samples.int8, {"classes": ["A", "Embedding"]}),
        (
            modelopt,
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"b": {"quant_algo": "FP8"}}},
            samples.modelopt_fp8,
            {"aliases": ["a", "b"]},
        ),
        (
            gptq,
            GPTQ | {"dynamic": {".*built": {"group_size": 64}}},
            partial(samples.gptq, group=64),
            {"aliases": ["as.built"]},
        ),
    ],
)
def test_schemes_are_found_by_other_names_and_by_class(tmp_path, module, settings, layer, more):
    tensors, values = layer(64, 128)
    w = read_layer(tmp_path, module, settings, tensors, **more)
    torch.testing.assert_close(w.dequantize().double(), values, rtol=2**-22, atol=0)
    with pytest.raises(ValueError, match=r"'as\.stored"):
        read_layer(tmp_path, module, settings, tensors)


def test_a_square_gptq_table_is_not_read_transposed(tmp_path):
    with pytest.raises(ValueError, match="is an embedding table"):
        read_layer(tmp_path, gptq, GPTQ, samples.gptq(64, 64)[0], classes=["Embedding"])
