"""`save` writes compressed-tensors checkpoints that others read as we do, or else its own."""

import copy
import os
from unittest import mock

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import (
    FIRST,
    assert_same_files,
    assert_same_logits,
    assert_same_weights,
    from_pretrained,
    stored_tensors,
)
from support.comparisons import assert_same_bits
from support.samples import with_fields

safe_open = pytest.importorskip("safetensors").safe_open

RECIPES = {
    "fp8": ("fp8_e4m3", {}),
    "fp8-tensor": ("fp8_e4m3", {"block": "tensor"}),
    "fp8-blocks": ("fp8_e4m3", {"block": (128, 128)}),
    "fp8-dynamic": ("fp8_e4m3", {"activations": "fp8_e4m3"}),
    "int8": ("int8", {}),
    "int8-asymmetric": ("int8", {"symmetric": False, "block": (1, 32)}),
    "w8a8": ("int8", {"activations": "int8"}),
    "w8a8-asymmetric": ("int8", {"activations": "int8", "symmetric": False}),
    "w8a8-groups": ("int8", {"activations": "int8", "block": (1, 64)}),
    "int8-tensor": ("int8", {"block": "tensor"}),
    "int8-blocks": ("int8", {"block": (128, 128)}),
    "int4-partial-groups": ("int4", {}),
    "int4-asymmetric": ("int4", {"symmetric": False, "block": (1, 64)}),
    "int4-tensor": ("int4", {"symmetric": False, "block": "tensor"}),
    "int4-head": ("int4", {"block": (1, 32), "include_head": True, "skip": "layers.1.mlp"}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "mxfp8": ("mxfp8", {}),
}


OWN_RECIPES = {
    "int4-table": ("int4", {"block": (1, 32), "include_embeddings": True}),
    "int8-table": ("int8", {"include_embeddings": True, "activations": "auto"}),
    "q4_0": ("q4_0", {"include_head": True}),
    "fp8_e5m2": ("fp8_e5m2", {"activations": "fp8_e4m3", "activation_block": (1, 64)}),
}
"""Those that compressed-tensors cannot express."""


def quantized(recipe="int8", device="cpu"):
    format, options = (RECIPES | OWN_RECIPES)[recipe]
    model = samples.tiny_model(attention_bias=True).to(device)
    return tb.quantize_model(model, format, **{"activations": None} | options)


@pytest.mark.parametrize("recipe", RECIPES | OWN_RECIPES)
def test_save_load_and_save_again(tmp_path, device, recipe):
    model = quantized(recipe, device)
    tb.save(model, tmp_path / "first")
    loaded = tb.load(tmp_path / "first", device=device)
    samples.assert_same_layers(loaded, model)
    assert_same_logits(loaded, model, share=0)
    tb.save(loaded, tmp_path / "second")
    assert_same_files(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize("recipe", RECIPES)
def test_stock_transformers_gives_the_same_logits(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    model = quantized(recipe)
    tb.save(model, tmp_path)
    # It expands NVFP4 and MX to bfloat16, whatever the model's dtype.
    is_narrow = recipe in ("nvfp4", "mxfp4", "mxfp8")
    stock, report = from_pretrained(
        tmp_path, dtype=torch.bfloat16 if is_narrow else torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    is_exact = not is_narrow and "activations" not in RECIPES[recipe][1]
    assert_same_logits(stock, model, share=1e-4 if is_exact else 0.1)
    assert_same_weights(model, stock, step=2**-7 if is_narrow else 2**-21)


def test_a_scheme_that_vllm_lacks_is_saved_with_a_warning(tmp_path):
    model = tb.quantize_model(samples.tiny_model(), "fp8_e4m3", block=(1, 64))
    with pytest.warns(UserWarning, match="vLLM has no scheme of its own for FP8 in blocks of 1x64"):
        tb.save(model, tmp_path)
    samples.assert_same_layers(tb.load(tmp_path), model)


@pytest.mark.parametrize("convention", ["fp8", "modelopt-fp8", "deepseek", "w8a8", "awq"])
def test_other_conventions_keep_their_weights_and_activations(tmp_path, convention):
    expanded = samples.write(tmp_path / "theirs", convention)
    tb.save(tb.load(tmp_path / "theirs", activations=None), tmp_path / "ours")
    assert_same_weights(tb.load(tmp_path / "ours"), expanded)
    format = tb.load(tmp_path / "ours").get_submodule(FIRST).weight.format
    layers = [
        tb.load(tmp_path / name, activations=format).get_submodule(FIRST)
        for name in ("theirs", "ours")
    ]
    x = torch.randn(3, 128)
    assert_same_bits(layers[0](x), layers[1](x))


def global_scales(folder, *names):
    stored = stored_tensors(folder)
    return {stored[f"model.layers.0.{name}_proj.weight_global_scale"].item() for name in names}


def test_fused_layers_share_a_global_scale(tmp_path):
    model = samples.tiny_model()
    model.model.layers[0].self_attn.k_proj.weight[0, 0] = -4
    tb.save(tb.quantize_model(model, "nvfp4"), tmp_path)
    (shared,) = global_scales(tmp_path, "self_attn.q", "self_attn.k", "self_attn.v")
    assert shared == pytest.approx(2688 / 4)
    assert len(global_scales(tmp_path, "mlp.gate", "mlp.up")) == 1


def test_fused_layers_with_their_own_global_scales_are_brought_to_one(tmp_path):
    expanded = samples.write(tmp_path / "theirs", "modelopt-nvfp4")
    with pytest.warns(UserWarning, match="quantized again"):
        tb.save(tb.load(tmp_path / "theirs"), tmp_path / "ours")
    assert len(global_scales(tmp_path / "ours", "mlp.gate", "mlp.up")) == 1
    layer = tb.load(tmp_path / "ours", activations="nvfp4").get_submodule(FIRST)
    values = expanded.get_submodule(FIRST).weight
    assert (layer.weight.unpack().dequantize() - values).norm() < 0.05 * values.norm()
    assert layer.activation_scale == 1 / 128


@pytest.mark.parametrize("recipe", OWN_RECIPES)
def test_its_own_container_is_small_and_stops_a_process_without_tightbit(tmp_path, recipe):
    model = quantized(recipe)
    tb.save(model, tmp_path)
    stored = sum(tensor.nbytes for tensor in stored_tensors(tmp_path).values())
    assert stored < 1.05 * model.get_memory_footprint() < 0.4 * 4 * model.num_parameters()
    auto = samples.transformers.quantizers.auto
    with mock.patch.dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING) as methods:
        del methods["tightbit"]
        with pytest.raises(RuntimeError, match="mismatch"):
            from_pretrained(tmp_path)


def test_an_activation_order_is_kept(tmp_path):
    expanded = samples.write(tmp_path / "ordered", "gptq-ordered")
    tb.save(tb.load(tmp_path / "ordered"), tmp_path / "saved")
    loaded = tb.load(tmp_path / "saved", activations=None)
    assert loaded.get_submodule(FIRST).weight.unpack().column_order is not None
    assert_same_weights(loaded, expanded, step=0)
    assert_same_logits(loaded, expanded)


@pytest.mark.parametrize(
    ("part", "change", "expected"),
    [
        ("weight_zero_point", None, "weight_zero_point' is missing"),
        ("weight_scale", None, "does not fit its descriptor"),
        ("weight_scale", lambda scale: scale / 0, "not finite"),
        ("weight", lambda codes: codes[1:], "does not fit its descriptor"),
        ("weight", None, "weight' is missing"),
        ("weight_descriptor", None, "has no quantization_config for it"),
    ],
)
def test_a_damaged_container_of_its_own_is_refused(tmp_path, part, change, expected):
    model = tb.quantize_model(
        samples.tiny_model(), "int8", symmetric=False, include_embeddings=True
    )
    tb.save(model, tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    samples.edit_tensors(tmp_path, {f"{FIRST}.{part}": change})
    samples.save_file(stored_tensors(tmp_path), tmp_path / "model.safetensors", metadata)
    with pytest.raises(ValueError, match=f"{FIRST}.*{expected}"):
        tb.load(tmp_path)


@pytest.mark.parametrize("format", ["nvfp4", "q8_0"])
def test_what_cannot_be_saved(tmp_path, format):
    def refuses(model, expected):
        with pytest.raises(ValueError, match=expected):
            tb.save(model, tmp_path / "out")
        assert os.listdir(tmp_path) == []

    model = samples.tiny_model()
    model.get_submodule(FIRST).weight[0, 0] = torch.nan
    refuses(tb.quantize_model(model, format), f"'{FIRST}' .*finite")
    model = tb.quantize_model(samples.tiny_model(), format)
    refuses(copy.deepcopy(model).to("meta"), "meta device")
    model.model.layers.pop(1)
    refuses(model, "differs from the one that its configuration describes")
    with pytest.raises(TypeError, match="must be one of transformers"):
        tb.save(torch.nn.Linear(2, 2), tmp_path / "out")


@pytest.mark.parametrize("convention", ["fp8", "modelopt-fp8", "fp8-tensor"])
def test_the_scales_of_the_cache_are_kept(tmp_path, convention):
    scheme = samples.FP8("tensor", dynamic=False)
    setting, names = {
        "fp8": ({"kv_cache_scheme": scheme}, ["k_scale", "v_scale"]),
        "modelopt-fp8": ({"kv_cache_quant_algo": "FP8"}, ["k_proj.k_scale", "v_proj.v_scale"]),
        "fp8-tensor": ({"kv_cache_scheme": "static"}, ["kv_scale"]),
    }[convention]
    theirs, attention = tmp_path / "theirs", "model.layers.0.self_attn"
    samples.write(theirs, convention, samples.tiny_model(num_hidden_layers=1))
    samples.edit_config(theirs, lambda config: config["quantization_config"].update(setting))
    scales = [torch.tensor([0.25]), torch.tensor([0.5])][: len(names)]
    samples.edit_tensors(
        theirs, {f"{attention}.{n}": s for n, s in zip(names, scales, strict=True)}
    )
    tb.save(tb.load(theirs), tmp_path / "first")
    tb.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    stored = stored_tensors(tmp_path / "second")
    assert [stored[f"{attention}.{part}_scale"] for part in "kv"] == [scales[0], scales[-1]]
    assert (
        samples.config_in(tmp_path / "second")["quantization_config"]["kv_cache_scheme"] == scheme
    )


@pytest.mark.parametrize(
    "names",
    [
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("w1", "w3"),
        ("query", "key", "value"),
        ("to_q", "to_k", "to_v"),
    ],
)
def test_every_group_that_an_engine_fuses_has_one_global_scale(names):
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8) for name in (*names, "other")})
    tb.quantize_model(layers, "nvfp4")
    scales = [layer.weight.unpack().global_scale.item() for layer in layers.values()]
    assert len(set(scales[:-1])) == 1 and scales[-1] != scales[0]


def with_first_layer(format, block=None, global_scale=None, **options):
    model = samples.tiny_model()
    w = tb.quantize(model.get_submodule(FIRST).weight, format, block=block)
    w = w if global_scale is None else with_fields(w, global_scale=global_scale)
    model.set_submodule(FIRST, tb.nn.Linear(w, **options))
    return model, w


@pytest.mark.parametrize("block", ["tensor", "row", (1, 64), (64, 64), (128, 64)], ids=str)
def test_a_global_scale_is_folded_into_the_scales_or_kept(tmp_path, block):
    for index, factors in enumerate([torch.full((128, 1), 0.5), torch.exp2(torch.arange(128) % 3)]):
        model, w = with_first_layer("fp8_e4m3", block, factors.view(128, 1))
        tb.save(model, tmp_path / str(index))
        loaded = tb.load(tmp_path / str(index)).get_submodule(FIRST).weight.unpack()
        assert_same_bits(loaded.dequantize(), w.dequantize())
        assert (loaded.global_scale is None) == (index == 0 or block in ("row", (1, 64)))


@pytest.mark.parametrize(
    ("format", "options", "part"),
    [
        ("nvfp4", {"global_scale": torch.tensor(0.0)}, "weight_global_scale"),
        ("nvfp4", {"global_scale": torch.tensor(-1.0)}, "weight_global_scale"),
        ("nvfp4", {"activations": "nvfp4", "activation_scale": 0.0}, "input_global_scale"),
        ("int8", {"activations": "int8", "activation_scale": -1.0}, "input_scale"),
    ],
)
def test_no_scale_is_written_that_load_would_refuse(tmp_path, format, options, part):
    with pytest.raises(ValueError, match=f"'{FIRST}.{part}' must be finite and positive"):
        tb.save(with_first_layer(format, **options)[0], tmp_path)
    assert os.listdir(tmp_path) == []
