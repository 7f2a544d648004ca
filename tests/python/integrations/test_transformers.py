"""`TightbitConfig` under transformers' `from_pretrained`, and every ordinary way to save."""

import copy
import json
import pickle

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.architectures import inputs_of, output_of, tiny
from support.checkpoint_samples import (
    FIRST,
    assert_same_files,
    assert_same_logits,
    assert_same_weights,
    from_pretrained,
    layers_of,
    load_as,
    transformers,
)
from support.child_process import run_python
from support.round_trip import assert_same_model

INPUTS = {"input_ids": samples.TOKENS}


@pytest.fixture
def source(tmp_path):
    samples.tiny_model(attention_bias=True).save_pretrained(
        tmp_path / "source", max_shard_size="100kB"
    )
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {}),
        ("int4", {"block": (1, 64), "symmetric": False, "skip": ["layers.1.mlp"]}),
        ("int8", {"activations": None, "include_head": True}),
        ("q4_0", {"include_embeddings": True}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_gives_what_quantize_model_does(source, device, format, options, dtype):
    where = {"dtype": dtype, "device_map": device}
    model = from_pretrained(
        source, quantization_config=tb.TightbitConfig(format, **options), **where
    )
    expected = tb.quantize_model(from_pretrained(source, **where), format, **options)
    inputs = {"input_ids": samples.TOKENS.to(device)}
    assert all(p.device.type == device and p.dtype == dtype for p in model.parameters())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_model(expected, each, inputs, format)
    assert model.config.quantization_config.format == format
    assert_same_model(expected.float(), model.float(), inputs, "in float32")


def test_no_float_weight_of_a_layer_reaches_the_model(source, monkeypatch):
    def record(module, name, parameter):
        if parameter is not None and parameter.dim() == 2 and not parameter.is_meta:
            seen.add(tuple(parameter.shape))

    seen = set()
    with torch.nn.modules.module.register_module_parameter_registration_hook(record):
        load_as(source, "int8")
    assert seen == {(64, 128)}


def test_other_sources_of_floats(source, tmp_path):
    config, floats = tb.TightbitConfig("nvfp4"), from_pretrained(source)
    expected = tb.quantize_model(copy.deepcopy(floats), "nvfp4")
    floats.save_pretrained(tmp_path / "repository" / "part", variant="fp32")
    floats.config.save_pretrained(tmp_path / "pickled")
    renamed = {name.replace("mlp", "ffn"): t for name, t in floats.state_dict().items()}
    torch.save(renamed, tmp_path / "pickled" / "pytorch_model.bin")
    for name, options in [
        (tmp_path / "repository", {"subfolder": "part", "variant": "fp32"}),
        (tmp_path / "pickled", {"key_mapping": {"ffn": "mlp"}}),
        (None, {"config": floats.config, "state_dict": floats.state_dict()}),
    ]:
        model = type(floats).from_pretrained(name, quantization_config=config, **options)
        assert_same_model(expected, model, INPUTS, name)


def test_a_new_head_stays_in_floats_and_trains(source):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, quantization_config=tb.TightbitConfig("int8"), output_loading_info=True
    )
    assert report["missing_keys"] == {"score.weight"} and len(layers_of(model)) == 14
    model(samples.TOKENS).logits.sum().backward()
    assert model.score.weight.grad.any()


@pytest.mark.parametrize("convention", samples.CONVENTIONS)
def test_with_no_format_a_quantized_checkpoint_stays_small(tmp_path, convention):
    expanded = samples.write(tmp_path, convention)
    model = from_pretrained(tmp_path, quantization_config=tb.TightbitConfig(activations=None))
    assert_same_weights(model, expanded)
    assert_same_logits(model, expanded)


def test_modelopts_own_file_of_settings(tmp_path):
    expanded = samples.write(tmp_path, "modelopt-nvfp4")
    samples.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_same_weights(load_as(tmp_path), expanded)


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    samples.write(tmp_path, "nvfp4")
    assert layers_of(load_as(tmp_path, "nvfp4"))
    with pytest.raises(ValueError, match="is in nvfp4 already, got format='int8'"):
        load_as(tmp_path, "int8")


def test_a_fused_matrix_of_another_writer_is_cut_into_its_layers(tmp_path):
    """transformers holds q, k and v apart, where these checkpoints have one matrix."""
    tiny("nomic_bert").save_pretrained(tmp_path / "floats")
    tiny("nomic_bert").save_pretrained(tmp_path / "theirs")
    name = next(n for n in samples.stored_tensors(tmp_path / "floats") if "Wqkv.weight" in n)
    tensors, values = samples.fp8(192, 64, rows=48, columns=32)
    module = name.removesuffix(".weight")
    samples.edit_tensors(tmp_path / "floats", {name: values.float()})
    samples.edit_tensors(
        tmp_path / "theirs", {f"{module}.{part}": t for part, t in tensors.items()}
    )
    settings = {"quant_method": "fp8", "weight_block_size": [48, 32]}
    samples.set_config(tmp_path / "theirs", quantization_config=settings)
    model = tb.load(tmp_path / "theirs")
    assert len(layers_of(model)) == 3
    assert_same_weights(model, tb.load(tmp_path / "floats"))


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        (["fp7"], {}, "'fp7'"),
        (["nvfp4"], {"block": "row"}, "'row'"),
        (["int8"], {"group_size": 4}, "the options are block, .* got group_size"),
        ([], {"skip": ["mlp"]}, "skip needs a format"),
        ([], {"activations": "q4_0"}, "q4_0"),
    ],
)
def test_bad_options(arguments, options, expected):
    with pytest.raises((TypeError, ValueError), match=f"tightbit.TightbitConfig: .*{expected}"):
        tb.TightbitConfig(*arguments, **options)


def test_the_configuration_survives_json():
    config = tb.TightbitConfig("int4", block=(1, 64), skip="mlp", activations=None)
    assert tb.TightbitConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert (
        repr(config)
        == "TightbitConfig(format='int4', block=[1, 64], activations=None, skip=['mlp'])"
    )


def test_load_takes_the_class_and_the_options_of_transformers(tmp_path):
    model = tiny("bert", "TOKEN_CLASSIFICATION")
    model.save_pretrained(tmp_path)
    loaded = tb.load(tmp_path, attn_implementation="eager")
    assert type(loaded) is type(model) and loaded.config._attn_implementation == "eager"
    assert not hasattr(loaded.config, "quantization_config")
    torch.testing.assert_close(*(output_of(m, inputs_of(model)) for m in (loaded, model)))


def by_hand(model):
    model.set_submodule(FIRST, tb.nn.Linear.from_float(model.get_submodule(FIRST), "int8"))
    return model


def one_part(model):
    tb.quantize_model(model.model.layers[1], "int8")
    return model


@pytest.mark.parametrize("quantize", [lambda m: tb.quantize_model(m, "int8"), by_hand, one_part])
def test_save_pretrained_writes_what_save_does(source, tmp_path, quantize):
    model = quantize(from_pretrained(source))
    tb.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "pretrained")
    model.config.save_pretrained(tmp_path / "pretrained")
    assert_same_files(tmp_path / "saved", tmp_path / "pretrained")
    assert_same_model(model, tb.load(tmp_path / "pretrained"), INPUTS, "the whole")
    model.model.save_pretrained(tmp_path / "base")
    assert_same_model(model.model, tb.load(tmp_path / "base"), INPUTS, "the base model")


@pytest.mark.parametrize("option", [{"variant": "int8"}, {"push_to_hub": True}])
def test_what_save_pretrained_cannot_do_is_refused(tmp_path, option):
    with pytest.raises(ValueError, match=f"takes no {next(iter(option))}"):
        tb.quantize_model(samples.tiny_model(), "int8").save_pretrained(tmp_path, **option)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_tokenizer_that_is_saved_beside_it_wins(source, tmp_path, is_first):
    samples.tiny_tokenizer().save_pretrained(source)
    (source / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    model = load_as(source, "int8")
    model.save_pretrained(tmp_path / "alone")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "alone")
    assert tokenizer.eos_token == "<end>"
    tokenizer.eos_token = "w5"
    for part in (tokenizer, model) if is_first else (model, tokenizer):
        part.save_pretrained(tmp_path / "both")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "both").eos_token == "w5"


@pytest.mark.parametrize("format", ["int8", "q4_0"])
def test_the_trainer_saves_and_resumes(source, tmp_path, format):
    def trainer(steps):
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            max_steps=steps,
            save_steps=2,
            learning_rate=1e-2,
            use_cpu=True,
            report_to=[],
        )
        model = load_as(source, format)
        data = [{"input_ids": samples.TOKENS[0], "labels": samples.TOKENS[0]}] * 4
        return transformers.Trainer(model, arguments, train_dataset=data)

    first = trainer(2)
    before = output_of(first.model, INPUTS)
    first.train()
    first.save_model(tmp_path / "out")
    assert not output_of(first.model.eval(), INPUTS).equal(before)
    assert_same_model(first.model, tb.load(tmp_path / "out"), INPUTS, "saved")
    second = trainer(2)
    second.train(resume_from_checkpoint=True)
    assert_same_model(first.model, second.model.eval(), INPUTS, "resumed")
    other = tb.quantize_model(samples.tiny_model(attention_bias=True), format)
    with pytest.raises(RuntimeError, match=r"cannot load model\.layers\.0"):
        other.load_state_dict(samples.stored_tensors(tmp_path / "out"), strict=False)


def test_importing_tightbit_changes_nothing_but_lets_its_own_checkpoints_load(tmp_path):
    tb.save(tb.quantize_model(samples.tiny_model(), "q4_0"), tmp_path)
    assert samples.config_in(tmp_path)["quantization_config"]["quant_method"] == "tightbit"
    code = """
        assert not {"transformers", "diffusers", "accelerate", "peft"} & sys.modules.keys()
        from transformers import AutoModelForCausalLM, PreTrainedModel
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as methods
        assert [n for n, each in methods.items() if "tightbit" in each.__module__] == ["tightbit"]
        assert not hasattr(PreTrainedModel.save_pretrained, "__wrapped__")
        model = AutoModelForCausalLM.from_pretrained(os.environ["FOLDER"])
        assert model.model.layers[0].mlp.up_proj.weight.format == "q4_0"
    """
    run_python(code, FOLDER=str(tmp_path))


@torch.no_grad()
def test_generate_compiles_with_a_static_cache(source, device):
    model = load_as(source, "int8", device_map=device)
    tokens = samples.TOKENS.to(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    settings = transformers.CompileConfig(
        fullgraph=True, backend=backend, mode=None if device == "cpu" else "reduce-overhead"
    )
    settings._compile_all_devices = True
    compiled = model.generate(
        tokens, max_new_tokens=6, cache_implementation="static", compile_config=settings
    )
    assert hasattr(model, "_compiled_call")
    assert compiled.tolist() == model.generate(tokens, max_new_tokens=6).tolist()


def test_a_state_dict_with_other_codes_is_refused(source, tmp_path):
    model, other = (tb.quantize_model(from_pretrained(source), "int8") for _ in range(2))
    model.save_pretrained(tmp_path / "out", state_dict=other.state_dict())
    other.get_submodule(FIRST).weight.mul_(2)
    with pytest.raises(ValueError, match="in state_dict is not the model's"):
        model.save_pretrained(tmp_path / "out", state_dict=other.state_dict())


def test_settings_for_compiling_are_not_saved(source, tmp_path):
    model = tb.quantize_model(from_pretrained(source), "int8")
    model.generation_config.compile_config = transformers.CompileConfig()
    model.save_pretrained(tmp_path / "out")
    assert tb.load(tmp_path / "out").generation_config.compile_config is None


def test_layers_that_were_left_out_are_not_saved(source, tmp_path):
    model = load_as(source, "int8", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "out")
    assert_same_logits(tb.load(tmp_path / "out"), model, share=0)


CUSTOM = """
import torch, transformers

class CustomConfig(transformers.PreTrainedConfig):
    model_type = "custom"

class Custom(transformers.PreTrainedModel):
    config_class = CustomConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer, self.input_scale = torch.nn.Linear(64, 64), torch.nn.Parameter(torch.rand(1))
        self.register_buffer("weight", torch.rand(64) > 0.5)
        self.post_init()

    def forward(self, x):
        return self.layer(x * self.input_scale) * self.weight
"""


def test_a_model_with_its_own_code_and_names_like_those_of_scales(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM)
    code = f"""
        import custom, transformers
        custom.CustomConfig.register_for_auto_class()
        custom.Custom.register_for_auto_class()
        model, x = tb.quantize_model(custom.Custom(custom.CustomConfig()), "int8"), torch.randn(64)
        model.save_pretrained("{tmp_path}/out")
        loaded = transformers.AutoModel.from_pretrained("{tmp_path}/out", trust_remote_code=True)
        assert loaded.layer.weight.format == "int8" and loaded(x).equal(model(x))
    """
    first = f"import sys; sys.path.append('{tmp_path}')"
    run_python(code, first, HF_MODULES_CACHE=str(tmp_path / "modules"))


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8", "q8_0"])
def test_the_configuration_of_a_saved_model_still_serves_floats(source, tmp_path, format):
    model = tb.quantize_model(from_pretrained(source), format)
    model.save_pretrained(tmp_path / "out")
    assert_same_logits(from_pretrained(source, config=model.config), from_pretrained(source))
    assert_same_logits(from_pretrained(tmp_path / "out", config=model.config), model, share=0)
    floats = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config)).eval()
    floats.save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats" / "config.json").read_text()
    assert_same_logits(from_pretrained(tmp_path / "floats"), floats)
