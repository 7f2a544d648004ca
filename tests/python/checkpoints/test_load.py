"""`load` reads each convention of safetensors checkpoints into an ordinary model."""

import copy
import json
import pickle

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import FIRST, TOKENS, assert_same_logits, assert_same_weights, write
from support.comparisons import assert_same_bits


@pytest.mark.parametrize("convention", samples.CONVENTIONS)
def test_each_convention(tmp_path, device, convention):
    expanded = write(tmp_path, convention)
    model = tb.load(tmp_path, device=device, dtype=torch.float32, activations=None)
    assert type(model) is type(expanded) and not model.training
    assert samples.quantized_weights(model).keys() == samples.projections(expanded).keys()
    assert_same_weights(model, expanded)
    assert_same_logits(model, expanded)
    assert_same_logits(tb.load(tmp_path, device=device), expanded, share=0.5)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3"])
@pytest.mark.parametrize("tied", [False, True])
def test_families_and_ties(tmp_path, family, tied):
    model = samples.tiny_model(family, tie_word_embeddings=tied, pad_token_id=0)
    expanded = write(tmp_path, "w4a16", model)
    loaded = tb.load(str(tmp_path), activations=None)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert_same_logits(loaded, expanded)


def test_the_model_is_an_ordinary_one(tmp_path, device):
    expanded = write(tmp_path, "nvfp4")
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 6}')
    model = tb.load(tmp_path, activations=None).to(device)
    assert model.device.type == device
    assert model.generate(TOKENS.to(device)).tolist() == (
        expanded.generate(TOKENS, max_new_tokens=6).tolist()
    )
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_logits(other, model, share=0)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_logits(compiled, expanded)
    assert_same_logits(model.to("cpu"), expanded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_is_the_checkpoints_unless_given(tmp_path, device, dtype):
    expanded = write(tmp_path, "fp8-dynamic")
    samples.set_config(tmp_path, dtype=str(dtype).removeprefix("torch."))
    model = tb.load(tmp_path, device=device, activations=None)
    assert model.dtype == dtype and model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert_same_logits(model, expanded, share=16 * torch.finfo(dtype).eps)
    assert tb.load(tmp_path, dtype=torch.float32).dtype == torch.float32


def test_float_checkpoints_in_several_files(tmp_path):
    model = samples.tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="200kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tb.load(tmp_path), model, share=0)


def test_a_hub_id_is_read_from_one_commit(tmp_path, monkeypatch):
    import huggingface_hub

    def download(repository, name, revision, cache_dir):
        requests.append((repository, revision))
        if not (folder / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return str(folder / name)

    folder, requests = tmp_path / "commit", []
    expanded = write(folder, "awq")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **named: str(folder))
    model = tb.load("owner/name", revision="branch", activations=None)
    assert_same_logits(model, expanded)
    tb.save(model, tmp_path / "saved")
    assert requests[0] == ("owner/name", "branch")
    assert set(requests[1:]) == {("owner/name", "commit")}
    assert "commit" not in (tmp_path / "saved" / "config.json").read_text()


def test_a_layers_tensors_may_lie_in_different_files(tmp_path):
    expanded = write(tmp_path, "nvfp4")
    state = samples.stored_tensors(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(state)}
    for file in set(places.values()):
        samples.save_file({n: t for n, t in state.items() if places[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_logits(tb.load(tmp_path, activations=None), expanded)


@pytest.mark.parametrize("convention", ["fp8", "awq"])
def test_a_skipped_layer_keeps_its_bits_however_the_list_names_it(tmp_path, convention):
    expanded = write(tmp_path, convention, keep=[FIRST])
    misnamed = {key: [f"language_model.{FIRST}"] for key in ("ignore", "modules_to_not_convert")}
    samples.edit_config(tmp_path, lambda config: config["quantization_config"].update(misnamed))
    model = tb.load(tmp_path, activations=None)
    assert_same_bits(model.get_submodule(FIRST).weight, expanded.get_submodule(FIRST).weight)
    assert_same_logits(model, expanded)


@pytest.mark.parametrize("is_equal", [False, True])
def test_both_sides_of_a_tie_may_be_stored(tmp_path, is_equal):
    head = write(tmp_path, "w8a8").lm_head.weight * (1 if is_equal else 2)
    samples.edit_tensors(tmp_path, {"lm_head.weight": head})
    model = tb.load(tmp_path)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_equal
    assert_same_bits(model.lm_head.weight, head)


def test_groups_are_found_by_name_then_pattern_then_class(tmp_path):
    def layer(n, k):
        return {(128, 192): samples.int8, (192, 128): samples.mxfp4}.get((n, k), samples.w4a16)(
            n, k
        )

    def mix(config):
        def group(name, *targets):
            listed = samples.CONVENTIONS[name][1]["config_groups"]
            return listed["group_0"] | {"targets": targets}

        downs = [f"model.layers.{index}.mlp.down_proj" for index in range(2)]
        groups = [group("w4a16", "Linear"), group("mxfp4", "re:.*mlp"), group("w8a8", *downs)]
        config["quantization_config"] |= {
            "format": "mixed-precision",
            "config_groups": dict(zip("abc", groups, strict=True)),
        }

    expanded = write(tmp_path, "w4a16", layer=layer)
    samples.edit_config(tmp_path, mix)
    assert_same_weights(tb.load(tmp_path), expanded)


def test_modelopt_settings_in_their_own_file_and_cache_scales(tmp_path):
    expanded = write(tmp_path, "modelopt-nvfp4")
    samples.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    layers = {name: {"quant_algo": "NVFP4"} for name in samples.projections(expanded)}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    text = json.dumps({"quantization": settings | {"quantized_layers": layers}})
    (tmp_path / "hf_quant_config.json").write_text(text)
    samples.edit_tensors(tmp_path, {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    assert_same_weights(tb.load(tmp_path), expanded)


def test_leftovers_of_older_writers(tmp_path):
    expanded = write(tmp_path, "gptq")
    leftovers = {f"{FIRST}.bias": torch.zeros(128)}
    leftovers["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    samples.edit_tensors(tmp_path, leftovers)
    assert_same_logits(tb.load(tmp_path, activations=None), expanded)


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_float32_scales_of_int4_are_kept_exactly(tmp_path, precision):
    def widened(n, k):
        tensors, values = samples.w4a16(n, k, dtype=precision)
        return tensors | {"weight_scale": tensors["weight_scale"].float()}, values

    expanded = write(tmp_path, "w4a16", layer=widened)
    model = tb.load(tmp_path, activations=None)
    assert {w.scale.dtype for w in samples.quantized_weights(model).values()} == {precision}
    assert_same_weights(model, expanded, step=0)
    assert_same_logits(model, expanded)
    tb.save(model, tmp_path / "saved")
    given, saved = (
        samples.load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "saved")
    )
    scales = [name for name in given if name.endswith("weight_scale")]
    assert scales and all(torch.equal(saved[name].float(), given[name]) for name in scales)


@pytest.mark.parametrize(
    ("convention", "format", "block", "scale"),
    [
        ("fp8", "fp8_e4m3", "tensor", 2**-5),
        ("modelopt-fp8", "fp8_e4m3", "tensor", 2**-5),
        ("nvfp4", "nvfp4", None, 1 / 128),
        ("modelopt-nvfp4", "nvfp4", None, 1 / 128),
        ("w8a8", "int8", "row", None),
        ("deepseek", "fp8_e4m3", (1, 128), None),
    ],
)
def test_the_checkpoints_activations_come_with_their_scale(
    tmp_path, convention, format, block, scale
):
    write(tmp_path, convention)
    layer = tb.load(tmp_path, activations=format).get_submodule(FIRST)
    x = torch.randn(3, 128)
    rounded = tb.quantize(x, format, block=block, scale=scale)
    torch.testing.assert_close(layer(x), tb.linear(rounded, layer.weight, out_dtype=x.dtype))


def test_a_scale_is_never_used_for_another_format(tmp_path):
    write(tmp_path, "nvfp4")
    for activations in ("auto", "int8", None):
        layer = tb.load(tmp_path, activations=activations).get_submodule(FIRST)
        assert layer.activation_scale is None


@pytest.mark.parametrize(
    "preset", ["FP8_DYNAMIC", "W8A8", "W8A16", "NVFP4A16", "MXFP4A16", "MXFP8A16", "W4A16_ASYM"]
)
def test_files_that_compressed_tensors_packs(tmp_path, preset):
    """Its own code lays out and expands the weights. Any scales will do."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config, preset_name_to_scheme

    model = samples.tiny_model(intermediate_size=256).bfloat16()
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for layer in samples.projections(model).values():
        scale = layer.weight_scale.data
        scale.copy_(2.0 ** torch.randint(-7, -4, scale.shape))
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data.fill_(0.7)
        if hasattr(layer, "weight_zero_point") and not scheme.weights.symmetric:
            layer.weight_zero_point.data.random_(-8, 8)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert_same_weights(tb.load(tmp_path), model, step=2**-7)


def test_gate_and_up_keep_their_own_divisors(tmp_path, device):
    """An engine that fused them under one global scale would give 8 for both."""
    model = samples.tiny_model(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    write(tmp_path, "nvfp4a16", model)
    expected = {
        "model.layers.0.mlp.gate_proj": (1.0, 16.0),
        "model.layers.0.mlp.up_proj": (2.0, 8.0),
    }
    for name, (divisor, _) in expected.items():
        ones = {
            "weight_packed": torch.full((16, 8), 0x22, dtype=torch.uint8),
            "weight_scale": torch.ones(16, 1).to(torch.float8_e4m3fn),
            "weight_global_scale": torch.tensor([divisor]),
        }
        samples.edit_tensors(tmp_path, {f"{name}.{part}": t for part, t in ones.items()})
    loaded = tb.load(tmp_path, device=device, activations=None)
    for name, (_, total) in expected.items():
        assert loaded.get_submodule(name)(torch.ones(1, 16, device=device)).tolist() == [
            [total] * 16
        ]
