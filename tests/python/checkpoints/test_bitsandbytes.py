"""NF4 checkpoints as bitsandbytes writes them, through transformers."""

import copy
import json

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support import oracle
from support.architectures import inputs_of, output_of, tiny
from support.checkpoint_samples import FIRST, TOKENS, logits_of, refused
from support.comparisons import assert_same_bits
from support.round_trip import assert_near

bnb = pytest.importorskip("bitsandbytes")
transformers = pytest.importorskip("transformers")

EXACT = {"activations": None, "dtype": torch.float32}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
STATE = f"{FIRST}.weight.quant_state.bitsandbytes__nf4"


def dequantized(model):
    """Each weight in float32, by bitsandbytes' own code."""
    weights = {}
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            state = copy.copy(module.weight.quant_state)
            state.dtype = torch.float32
            weights[name] = bnb.functional.dequantize_4bit(module.weight.data, state)
    return weights


def written(tmp_path, floats, settings):
    """The folder, and the float model with the values that bitsandbytes reads from it."""
    floats.save_pretrained(tmp_path / "floats")
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings)}
    model = type(floats).from_pretrained(tmp_path / "floats", device_map="cpu", **options)
    model.save_pretrained(tmp_path / "nf4")
    for name, values in dequantized(model).items():
        layer = floats.get_submodule(name)
        layer.weight.data = values if isinstance(layer, torch.nn.Linear) else values.T
    return tmp_path / "nf4", floats.float().eval()


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (NF4, {}),
        (NESTED | {"bnb_4bit_compute_dtype": "bfloat16"}, {"attention_bias": True}),
        (NESTED | {"bnb_4bit_quant_storage": "bfloat16"}, {}),
        (NESTED | {"llm_int8_skip_modules": ["lm_head", "o_proj"]}, {"intermediate_size": 208}),
    ],
    ids=["plain", "nested", "stored as floats", "blocks across rows"],
)
def test_the_values_are_those_of_bitsandbytes(tmp_path, device, settings, changes):
    folder, expected = written(tmp_path, samples.tiny_model(**changes), settings)
    model = tb.load(folder, device=device, **EXACT)
    weights = samples.quantized_weights(model)
    assert len(weights) == (12 if "llm_int8_skip_modules" in settings else 14)
    for name, w in weights.items():
        assert w.format == "nf4"
        assert torch.equal(w.dequantize().cpu(), expected.get_submodule(name).weight), name
    assert_near(logits_of(model), logits_of(expected), 1e-5, "load")
    samples.assert_same_layers(samples.load_as(folder), tb.load(folder))
    tb.save(model, tmp_path / "again")
    samples.assert_same_layers(tb.load(tmp_path / "again", device=device, **EXACT), model)


def test_conv1d_layers(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2)
    folder, expected = written(tmp_path, transformers.GPT2LMHeadModel(config), NESTED)
    model = tb.load(folder, **EXACT)
    assert len(samples.layers_of(model)) == 4
    assert_near(logits_of(model), logits_of(expected), 1e-5, "load")


def test_a_weight_norm_is_no_part_of_a_quantized_weight(tmp_path):
    folder, expected = written(tmp_path, tiny("wav2vec2"), NESTED)
    model, inputs = tb.load(folder, **EXACT), inputs_of(expected)
    assert samples.layers_of(model)
    assert_near(output_of(model, inputs), output_of(expected, inputs), 1e-5, "load")


def test_qlora_has_the_gradients_of_the_same_floats(tmp_path, device):
    peft = pytest.importorskip("peft")
    folder, floats = written(tmp_path, samples.tiny_model(), NESTED)
    found = []
    for base in (peft.prepare_model_for_kbit_training(tb.load(folder, **EXACT)), floats):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model, tokens = peft.get_peft_model(base, config).to(device).train(), TOKENS.to(device)
        model(tokens, labels=tokens).loss.backward()
        found.append([p.grad for p in model.parameters() if p.requires_grad])
    assert len(found[0]) == 28
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, 1e-4, "gradient")


def test_quantize_gives_the_codes_of_bitsandbytes(device):
    """It multiplies by a reciprocal, which changes a code only beside a boundary."""
    x = torch.randn(256, 512)
    packed, state = bnb.functional.quantize_4bit(x, quant_type="nf4")
    q = tb.quantize(x.to(device), "nf4").to("cpu")
    assert_same_bits(q.scale.flatten(), state.absmax)
    assert_same_bits(oracle.code_values("nf4").float(), state.code)
    theirs = oracle.to_codes(packed.view(256, -1), "nf4").view(256, -1, 2).flip(-1).flatten(1)
    quotients = x / q.scale.repeat_interleave(64, 1)
    distance = (quotients[..., None] - (state.code[1:] + state.code[:-1]) / 2).abs().amin(-1)
    assert (distance[oracle.to_codes(q.data, "nf4") != theirs] <= 2**-23).all()


@pytest.mark.parametrize(
    ("settings", "key"),
    [({"load_in_4bit": True}, "bnb_4bit_quant_type"), ({"load_in_8bit": True}, "load_in_8bit")],
)
def test_its_other_formats_are_refused_by_name(tmp_path, settings, key):
    folder, _ = written(tmp_path, samples.tiny_model(), settings)
    assert f"quantization_config.{key}" in refused(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"shape": [128, 64]}, f"{FIRST}.weight'"),
        ({"shape": [2, 64, 128]}, "'shape'"),
        ({"shape": [16384, 1]}, "'shape'"),
        ({"blocksize": 128}, "weight.absmax"),
        ({"quant_type": "fp4"}, "'quant_type'"),
        ({"nested_offset": float("inf")}, STATE),
        ({"nested_offset": "0"}, "'nested_offset'"),
        ({"rotation": 3}, "'rotation'"),
    ],
    ids=str,
)
def test_a_state_that_does_not_fit_is_named(tmp_path, change, named):
    samples.write(tmp_path, "nf4")
    state = json.loads(bytes(samples.stored_tensors(tmp_path)[STATE])) | change
    samples.edit_tensors(tmp_path, {STATE: torch.tensor([*json.dumps(state).encode()]).byte()})
    assert named in refused(tmp_path)


def test_other_levels_are_refused(tmp_path):
    samples.write(tmp_path, "nf4")
    samples.edit_tensors(tmp_path, {f"{FIRST}.weight.quant_map": torch.linspace(-1, 1, 16)})
    assert "must be NF4's levels" in refused(tmp_path)
