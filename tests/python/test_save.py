"""`save` writes compressed-tensors checkpoints that others read as we do."""

import itertools
import json
import os

import pytest
import torch

import checkpoint_samples as samples
import tightbit as tb
from checkpoint_samples import FIRST, assert_same_logits, assert_same_weights, stored_tensors
from comparisons import assert_same_bits
from samples import with_fields
from tightbit.checkpoints import _output, _save

RECIPES = {
    "fp8": ("fp8_e4m3", {}),
    "fp8-tensor": ("fp8_e4m3", {"block": "tensor"}),
    "fp8-blocks": ("fp8_e4m3", {"block": (128, 128)}),
    "fp8-dynamic": ("fp8_e4m3", {"activations": "fp8_e4m3"}),
    "int8": ("int8", {}),
    "int8-asymmetric": ("int8", {"symmetric": False, "block": (1, 32)}),
    "w8a8": ("int8", {"activations": "int8"}),
    "w8a8-asymmetric": ("int8", {"activations": "int8", "symmetric": False}),
    "int4-partial-groups": ("int4", {}),
    "int4-asymmetric": ("int4", {"symmetric": False, "block": (1, 64)}),
    "int4-tensor": ("int4", {"symmetric": False, "block": "tensor"}),
    "int4-head": ("int4", {"block": (1, 32), "include_head": True, "skip": "layers.1.mlp"}),
    "int4-table": ("int4", {"block": (1, 32), "include_embeddings": True}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "mxfp8": ("mxfp8", {}),
}


def quantized(recipe="int8", device="cpu"):
    format, options = RECIPES[recipe]
    model = samples.tiny_model(attention_bias=True).to(device)
    return tb.quantize_model(model, format, **{"activations": None} | options)


def assert_same_files(first, second):
    ours, theirs = stored_tensors(first), stored_tensors(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same_bits(ours[name], theirs[name], name)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (first, second)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_save_load_and_save_again(tmp_path, device, recipe):
    model = quantized(recipe, device)
    tb.save(model, tmp_path / "first")
    loaded = tb.load(tmp_path / "first", device=device)
    before, after = (dict(samples.quantized_weights(m)) for m in (model, loaded))
    if (table := before.pop("model.embed_tokens", None)) is not None:
        assert_same_bits(loaded.model.embed_tokens.weight, table.dequantize())
    assert before.keys() == after.keys()
    for name, w in before.items():
        # A global scale is stored as its reciprocal.
        step = 2**-21 if w.format == "nvfp4" else 0
        torch.testing.assert_close(after[name].dequantize(), w.dequantize(), rtol=step, atol=0)
    tb.save(loaded, tmp_path / "second")
    assert_same_files(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize("recipe", RECIPES)
def test_stock_transformers_gives_the_same_logits(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    model = quantized(recipe)
    tb.save(model, tmp_path)
    # It expands NVFP4 and MX to bfloat16, whatever the model's dtype.
    is_narrow = recipe in ("nvfp4", "mxfp4", "mxfp8")
    stock, report = samples.transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16 if is_narrow else torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    is_exact = not is_narrow and "activations" not in RECIPES[recipe][1]
    assert_same_logits(stock, model, share=1e-4 if is_exact else 0.1)
    assert_same_weights(model, stock, step=2**-7 if is_narrow else 2**-21)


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


def test_files(tmp_path, monkeypatch):
    monkeypatch.setattr(_save, "_SHARD_BYTES", 10**5)
    model, first, second = quantized(), tmp_path / "deep" / "first", tmp_path / "second"
    tb.save(model, first, tokenizer=samples.tiny_tokenizer())
    assert len(list(first.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert len({path.stat().st_mode for path in first.iterdir()}) == 1
    tb.save(tb.load(first), second)
    assert sorted(os.listdir(first)) == sorted(os.listdir(second))
    assert samples.transformers.AutoTokenizer.from_pretrained(second).tokenize("w3") == ["w3"]
    assert_same_logits(tb.load(second, activations=None), model, share=0)


def test_only_force_replaces_a_checkpoint_and_it_keeps_other_files(tmp_path):
    folder = tmp_path / "model"
    samples.tiny_model().save_pretrained(folder, max_shard_size="200kB")
    (folder / "notes").mkdir()
    (folder / "notes" / "todo.txt").write_text("keep")
    with pytest.raises(ValueError, match="is not empty: force=True"):
        tb.save(quantized(), folder)
    tb.save(quantized(), folder, force=True)
    expected = ["config.json", "generation_config.json", "model.safetensors", "notes"]
    assert sorted(os.listdir(folder)) == expected and os.listdir(tmp_path) == ["model"]
    assert (folder / "notes" / "todo.txt").read_text() == "keep"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_changes_nothing(tmp_path, monkeypatch, error):
    def fail(*arguments):
        raise error

    tb.save(quantized(), tmp_path / "old")
    before = {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    monkeypatch.setattr(_output.Output, "finish", fail)
    for name in ("new", "old"):
        with pytest.raises(ValueError if isinstance(error, OSError) else KeyboardInterrupt):
            tb.save(quantized("nvfp4"), tmp_path / name, force=True)
    assert os.listdir(tmp_path) == ["old"]
    assert {path: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before


@pytest.mark.parametrize("moves", range(6))
def test_an_interrupt_among_the_last_moves_is_undone(tmp_path, monkeypatch, moves):
    def rename(path, target):
        os.rename(path, target)
        if tmp_path in (path.parent, target.parent) and next(count) == moves:
            raise KeyboardInterrupt

    tb.save(quantized(), tmp_path)
    before, count = {path: path.read_bytes() for path in tmp_path.iterdir()}, itertools.count()
    monkeypatch.setattr(type(tmp_path), "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        tb.save(quantized("mxfp4"), tmp_path, force=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_the_container_cannot_hold(tmp_path):
    def refuses(model, expected):
        with pytest.raises(ValueError, match=expected):
            tb.save(model, tmp_path / "out")
        assert os.listdir(tmp_path) == ["ordered"]

    samples.write(tmp_path / "ordered", "gptq-ordered")
    refuses(tb.load(tmp_path / "ordered"), f"'{FIRST}' has an activation order")
    for format in ("q8_0", "fp8_e5m2"):
        refuses(tb.quantize_model(samples.tiny_model(), format), f"'{FIRST}' must be .* {format}")
    config = samples.transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=8)
    refuses(tb.quantize_model(samples.transformers.GPT2LMHeadModel(config), "int8"), "Conv1D")
    model = samples.tiny_model()
    model.get_submodule(FIRST).weight[0, 0] = torch.nan
    refuses(tb.quantize_model(model, "nvfp4"), f"'{FIRST}' has scales that are not finite")
    model = quantized()
    model.model.layers.pop(1)
    refuses(model, "differs from the one that its configuration describes")
    with pytest.raises(TypeError, match="must be one of transformers"):
        tb.save(torch.nn.Linear(2, 2), tmp_path / "out")


def with_first_layer(format, block=None, global_scale=None, **options):
    model = samples.tiny_model()
    w = tb.quantize(model.get_submodule(FIRST).weight, format, block=block)
    w = w if global_scale is None else with_fields(w, global_scale=global_scale)
    model.set_submodule(FIRST, tb.nn.Linear(w, **options))
    return model, w


@pytest.mark.parametrize("block", ["tensor", "row", (1, 64), (64, 64), (128, 64)], ids=str)
def test_a_global_scale_is_folded_into_the_scales_or_refused_by_name(tmp_path, block):
    for index, factors in enumerate([torch.full((128, 1), 0.5), torch.exp2(torch.arange(128) % 3)]):
        model, w = with_first_layer("fp8_e4m3", block, factors.view(128, 1))
        if index == 0 or block in ("row", (1, 64)):
            tb.save(model, tmp_path / str(index))
            loaded = tb.load(tmp_path / str(index)).get_submodule(FIRST).weight.unpack()
            assert_same_bits(loaded.dequantize(), w.dequantize())
        else:
            with pytest.raises(ValueError, match=f"'{FIRST}' has a global scale for each row"):
                tb.save(model, tmp_path / str(index))


@pytest.mark.parametrize(
    ("format", "options", "part"),
    [
        ("nvfp4", {"global_scale": torch.tensor(0.0)}, "weight_global_scale"),
        ("nvfp4", {"global_scale": torch.tensor(torch.nan)}, "weight_global_scale"),
        ("nvfp4", {"activations": "nvfp4", "activation_scale": 0.0}, "input_global_scale"),
        ("int8", {"activations": "int8", "activation_scale": -1.0}, "input_scale"),
    ],
)
def test_no_scale_is_written_that_load_would_refuse(tmp_path, format, options, part):
    with pytest.raises(ValueError, match=f"'{FIRST}.{part}' must be finite and positive"):
        tb.save(with_first_layer(format, **options)[0], tmp_path)
    assert os.listdir(tmp_path) == []
