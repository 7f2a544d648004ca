"""`quantize_model`."""

import copy
import warnings

import pytest
import torch
from torch import nn

import tightbit as tb
from support import gguf_oracle
from support.comparisons import assert_same_quantized


def quantized_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, tb.nn.Linear)]


def assert_near(actual, expected):
    """INT8 moves the outputs of these small models by a percent or two."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05 * expected.abs().max().item())


def blocks():
    def block():
        return nn.ModuleDict({"up_proj": nn.Linear(8, 16), "down_proj": nn.Linear(16, 8)})

    return nn.ModuleDict({"layers": nn.ModuleList([block(), block()]), "out": nn.Linear(8, 2)})


def tiny(architecture, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(architecture, vocab_size=96, **settings)
    seq2seq = config.is_encoder_decoder
    maker = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return maker.from_config(config).eval()


def tiny_llama(**settings):
    sizes = {"hidden_size": 64, "intermediate_size": 136, "num_attention_heads": 2}
    return tiny("llama", num_hidden_layers=2, **sizes, **settings)


def tiny_t5():
    return tiny("t5", d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)


def test_swaps_in_place_with_the_given_options():
    model = blocks()
    options = {
        "block": (1, 4),
        "symmetric": False,
        "activations": "int8",
        "activation_block": "row",
    }
    assert tb.quantize_model(model, "int8", **options) is model
    assert len(quantized_names(model)) == 5
    assert model.out.weight.block == (1, 4) and model.out.weight.unpack().zero_point is not None
    assert (model.out.activations, model.out.activation_block) == ("int8", "row")


@pytest.mark.parametrize("format", tb.formats())
def test_mse_is_the_default_rule_below_8_bits(format):
    layer = nn.Linear(256, 16)
    default = "absmax" if "8" in format else "mse"
    for asked, meant in [(None, default), ("absmax", "absmax"), ("mse", "mse")]:
        model = tb.quantize_model(nn.Sequential(layer), format, scale_rule=asked)
        expected = tb.quantize(layer.weight, format, scale_rule=meant)
        assert_same_quantized(model[0].weight.unpack(), expected)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("out", 4),
        (["down_proj"], 3),
        (["layers.0", "out"], 2),
        (["*_proj"], 1),
        (["layers.*.up_proj"], 3),
    ],
)
def test_skip(skip, left):
    assert len(quantized_names(tb.quantize_model(blocks(), "int8", skip=skip))) == left


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp7"}, "'fp7'"),
        ({"block": (0, 1)}, r"\(0, 1\)"),
        ({"activations": "fp7"}, "'fp7'"),
        ({"format": "mxfp4"}, "no layer can be replaced.*multiple of 32"),
        ({"skip": ["proj"]}, "'proj'"),
        ({"skip": [3]}, "3"),
        ({"skip": "*"}, "none"),
        ({}, "'out'.*float64"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, message):
    model = blocks()
    model.out.double()
    before = list(model.modules())
    with pytest.raises((TypeError, ValueError), match=f"tightbit.quantize_model.*{message}"):
        tb.quantize_model(model, **{"format": "int8", **options})
    assert list(model.modules()) == before


def test_what_cannot_be_replaced_is_refused():
    cases = [
        (nn.Linear(4, 4), "from_float"),
        (tb.quantize_model(blocks(), "int8"), "none"),
        ("gpt2", "str"),
    ]
    for model, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            tb.quantize_model(model, "int8")


def test_shared_layers_stay_shared():
    shared = nn.Linear(8, 8)
    model = tb.quantize_model(nn.Sequential(shared, shared, nn.Sequential(shared)), "int8")
    assert isinstance(model[0], tb.nn.Linear) and model[0] is model[1] is model[2][0]


def test_tied_weights_and_custom_layers_are_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), Doubled(8, 8), nn.Linear(8, 9))
    model[3].weight = model[0].weight
    assert quantized_names(tb.quantize_model(model, "int8")) == ["1"]
    assert quantized_names(tb.quantize_model(model, "int8", include_head=True)) == ["1", "3"]


def test_forward_hooks_carry_over():
    model, calls = blocks(), []
    handle = model.out.register_forward_hook(lambda module, *_: calls.append(module))
    tb.quantize_model(model, "int8").out(torch.ones(8))
    handle.remove()
    model.out(torch.ones(8))
    assert calls == [model.out]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_torchs_own_transformer():
    model = nn.Transformer(32, 2, 1, 1, 48, batch_first=True).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = model(x, x, **masks)
    assert len(quantized_names(tb.quantize_model(model, "int8"))) == 4
    assert_near(model(x, x, **masks), expected)


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: tiny_llama(tie_word_embeddings=True), 14),
        (lambda: tiny_llama(tie_word_embeddings=False), 14),
        (lambda: tiny("gpt2", n_embd=48, n_layer=2, n_head=2), 8),
        (tiny_t5, 16),
    ],
    ids=["tied llama", "llama", "gpt2", "t5"],
)
@torch.no_grad()
def test_transformers_models(device, make, layers):
    model, ids = make(), torch.randint(96, (2, 7)).to(device)
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    original = copy.deepcopy(model).to(device)
    tb.quantize_model(model, "int8").to(device)
    assert len(quantized_names(model)) == layers and type(model.lm_head) is nn.Linear
    assert model.dtype == torch.float32
    assert model.get_memory_footprint() < original.get_memory_footprint()
    assert_near(model(**inputs).logits, original(**inputs).logits)
    assert_near(model.bfloat16()(**inputs).logits.float(), original(**inputs).logits)


def test_generate():
    model = tb.quantize_model(tiny_llama(), "fp8_e4m3", include_head=True)
    tokens = model.generate(torch.tensor([[5, 6]]), min_new_tokens=4, max_new_tokens=4)
    assert model(tokens[:, :2]).logits[0, -1].argmax() == tokens[0, 2]


def test_layers_that_float16_would_overflow_are_left_alone():
    names = quantized_names(tb.quantize_model(tiny_t5().half(), "int8"))
    assert len(names) == 14 and not any(name.endswith(".wo") for name in names)


FALLBACKS = {
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    **dict.fromkeys(("q2_k", "q3_k", "iq4_xs"), "iq4_nl"),
}


def layers_of_depths(*depths):
    return nn.ModuleList(nn.Linear(k, 4) for k in depths)


@pytest.mark.parametrize(
    "format", [name for name, layout in gguf_oracle.LAYOUTS.items() if layout.values == 256]
)
def test_layers_fall_back_as_in_llama_cpp(format):
    model, other = layers_of_depths(512, 576, 40, 32, 96), FALLBACKS[format]
    with pytest.warns(UserWarning) as caught:
        tb.quantize_model(model, format, block=(1, 256))
    assert [str(warning.message) for warning in caught] == [
        f"tightbit.quantize_model: {format} needs K to be a multiple of 256, so it falls back to "
        f"{other} for 3 of 5 layers (1, 3 and 1 more) and to floats for 1 of 5 layers (2)"
    ]
    assert caught[0].filename == __file__
    assert [getattr(m.weight, "format", None) for m in model] == [format, other, None, other, other]


def test_a_fallback_is_never_silent_or_half_done():
    model = layers_of_depths(256, 96)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tb.quantize_model(layers_of_depths(256, 768), "q4_k")
        with pytest.raises(UserWarning, match="q5_0"):
            tb.quantize_model(model, "q4_k")
    assert quantized_names(model) == []
    with pytest.raises(ValueError, match=r"no layer can be replaced.*floats for 2 of 2"):
        tb.quantize_model(layers_of_depths(8, 40), "q4_k")
    with pytest.warns(UserWarning, match=r"multiple of 32.*floats for 1 of 2 layers \(1\)"):
        assert quantized_names(tb.quantize_model(layers_of_depths(32, 40), "q4_0")) == ["0"]


def test_conv1d_layers_fall_back_by_their_own_k():
    model = tiny("gpt2", n_embd=64, n_layer=1, n_head=2)
    with pytest.warns(UserWarning, match="3 of 4 layers"):
        mlp = tb.quantize_model(model, "q6_k").transformer.h[0].mlp
    assert (mlp.c_fc.weight.format, mlp.c_proj.weight.format) == ("q8_0", "q6_k")


def table_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, tb.nn.Embedding)]


@pytest.mark.parametrize(
    ("make", "tables", "tied"),
    [
        (lambda: tiny_llama(tie_word_embeddings=True), ["model.embed_tokens"], True),
        (lambda: tiny_llama(tie_word_embeddings=False), ["model.embed_tokens"], False),
        (lambda: tiny("gpt2", n_embd=48, n_layer=2, n_head=2), ["transformer.wte"], True),
        (tiny_t5, ["shared", "encoder.embed_tokens", "decoder.embed_tokens"], True),
    ],
    ids=["tied llama", "llama", "gpt2", "t5"],
)
@torch.no_grad()
def test_embeddings_on_request(make, tables, tied):
    model, ids = make(), torch.randint(96, (2, 7))
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    expected = model(ids, **inputs).logits
    assert table_names(tb.quantize_model(copy.deepcopy(model), "int8", include_head=True)) == []
    tb.quantize_model(model, "int8", include_embeddings=True)
    assert table_names(model) == tables
    assert len({model.get_submodule(name).weight.data_ptr() for name in tables}) == 1
    assert isinstance(model.lm_head, tb.nn.Linear) == tied
    if tied:
        assert_same_quantized(
            *(m.weight.unpack() for m in (model.lm_head, model.get_input_embeddings()))
        )
    assert_near(model(ids, **inputs).logits, expected)
    assert_near(model.bfloat16()(ids, **inputs).logits.float(), expected)
    assert model.generate(ids[:1], max_new_tokens=2, decoder_start_token_id=0).shape[0] == 1


def test_tables_that_must_keep_their_floats_are_left_alone():
    model = nn.Sequential(
        *(nn.Embedding(9, 96), nn.Embedding(9, 96, max_norm=1.0), nn.Embedding(9, 96)),
        nn.Linear(96, 9),
    )
    model[3].weight = model[2].weight
    with pytest.warns(UserWarning, match="q5_0 for 1 of 1"):
        tb.quantize_model(model, "q4_k", include_embeddings=True, skip="3")
    assert (table_names(model), quantized_names(model)) == (["0"], [])
