"""Which layers are quantized, and the account of those that are not."""

import copy
import logging
import warnings

import pytest
import torch
from torch import nn

import tightbit as tb
from support.architectures import inputs_of, output_of, tiny
from support.checkpoint_samples import layers_of, transformers
from support.cli_runner import refusal, run_json
from support.comparisons import assert_same_bits
from support.round_trip import assert_near, expanded


class Transposed(nn.Linear):
    def forward(self, input):
        out = input.to(self.weight.dtype) @ self.weight.t()
        return out if self.bias is None else out + self.bias


class Deferring(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp_(max=1e4)


class Unbiased(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Untransposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight + self.bias


class Widened(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x.double(), self.weight.double(), self.bias.double())


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_subclasses_are_quantized_if_they_only_multiply():
    plain = [Transposed(8, 8), Transposed(8, 8, bias=False), Deferring(8, 8)]
    others = [kind(8, 8) for kind in (Clamped, Unbiased, Untransposed, Widened, Branching)]
    with pytest.warns(UserWarning, match=r"5\d\.\d%, layers that do more than multiply"):
        model = tb.quantize_model(nn.ModuleList([*plain, *others]), "int8")
    assert list(layers_of(model)) == ["0", "1", "2"]


def test_what_is_attached_to_a_layer_stays():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].is_causal = True
    model[0].register_buffer("count", torch.ones(1))
    (layer,) = tb.quantize_model(model, "int8")
    assert layer.is_causal and "0.count" in model.state_dict()


@pytest.mark.parametrize("kind", ["mamba", "jamba", "falcon_mamba", "falcon"])
def test_parents_that_multiply_by_a_weight_give_the_float_models_logits(kind):
    original = tiny(kind)
    model = tb.quantize_model(copy.deepcopy(original), "int8", activations=None)
    inputs = inputs_of(original)
    assert any(name.endswith(("dt_proj", "query_key_value")) for name in layers_of(model))
    assert_near(output_of(model, inputs), output_of(expanded(original, model), inputs), 1e-4, kind)


def test_a_layer_that_its_parent_writes_to_stays_in_floats():
    with pytest.warns(UserWarning, match=r"written to by a parent's forward.*feed_forward\.value"):
        names = layers_of(tb.quantize_model(tiny("rwkv"), "int8"))
    leaves = {name.split(".", 3)[3] for name in names}
    assert "attention.value" in leaves and leaves.isdisjoint(
        {"attention.output", "feed_forward.value"}
    )


def test_routers_send_each_token_where_they_did():
    model = tiny("switch_transformers", num_experts=16)
    routers = {n: m for n, m in model.named_modules() if n.endswith("router.classifier")}
    tb.quantize_model(model, "int4")
    assert routers and all(model.get_submodule(name) is router for name, router in routers.items())
    assert any(".experts.expert_15." in name for name in layers_of(model))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("ergo", "also computes with post_expert_norm"), ("jetmoe", "has no 3-D parameters")],
)
def test_experts_that_would_stay_in_floats_are_an_error(tmp_path, kind, reason):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    model = tiny(kind)
    expected = next(type(m).__name__ for m in model.modules() if "Experts" in type(m).__name__)
    expected = f"stacks experts that cannot be quantized: a {expected} {reason}"
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=expected):
        tb.quantize_model(model, "int8")
    with pytest.raises(ValueError, match=expected):
        type(model).from_pretrained(tmp_path, quantization_config=tb.TightbitConfig("int8"))
    assert expected in refusal("quantize", tmp_path, "--format", "int8", "-o", tmp_path / "out")
    assert layers_of(model) == {}


@pytest.mark.parametrize(
    ("attribute", "dtype", "is_kept"),
    [
        ("_keep_in_fp32_modules", torch.float16, True),
        ("_keep_in_fp32_modules", torch.bfloat16, False),
        ("_keep_in_fp32_modules_strict", torch.float16, True),
        ("_keep_in_fp32_modules_strict", torch.bfloat16, True),
    ],
)
def test_layers_that_the_model_keeps_in_float32(attribute, dtype, is_kept):
    model = tiny("llama").to(dtype)
    setattr(model, attribute, ["self_attn.o_proj"])
    with warnings.catch_warnings(record=True):
        names = layers_of(tb.quantize_model(model, "int8"))
    assert len(names) == (12 if is_kept else 14)
    assert any(name.endswith("o_proj") for name in names) != is_kept


def test_the_usual_account_is_only_logged(caplog):
    with warnings.catch_warnings(), caplog.at_level(logging.INFO, "tightbit"):
        warnings.simplefilter("error")
        tb.quantize_model(tiny("llama"), "int8", skip="mlp")
    for part in ("named in skip (", "head, without include_head (lm_head.weight)", "embed_tokens"):
        assert part in caplog.text


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("wav2vec2", {}, r"%, convolutions \(wav2vec2\.feature_extractor"),
        ("llama", {"vocab_size": 4096}, r"8\d\.\d% of the weights stay.*include_embeddings"),
    ],
)
def test_any_other_is_a_warning(tmp_path, kind, changes, expected):
    model = tiny(kind, **changes)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=expected) as caught:
        tb.quantize_model(model, "int8")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=expected):
        type(model).from_pretrained(tmp_path, quantization_config=tb.TightbitConfig("int8"))
    report = run_json("quantize", tmp_path, "--format", "int8", "-o", tmp_path / "out")
    matrices = sum(p.numel() for p in model.parameters() if p.dim() > 1)
    assert report["weights"] + sum(kept["weights"] for kept in report["floats"]) == matrices


def tied_llama():
    return tiny("llama", tie_word_embeddings=True)


def test_num_parameters_counts_the_weights():
    model = tied_llama()
    count, size = model.num_parameters(), model.get_memory_footprint()
    tb.quantize_model(model, "nvfp4")
    assert model.num_parameters() == count and model.get_memory_footprint() < size / 3


@pytest.mark.parametrize("option", ["include_head", "include_embeddings"])
def test_tie_weights_changes_nothing(option):
    model = tb.quantize_model(tied_llama(), "int8", **{option: True})
    inputs = inputs_of(model)
    before = output_of(model, inputs)
    model.tie_weights()
    assert model.lm_head.weight.format == "int8"
    assert_same_bits(output_of(model, inputs), before)


def test_the_vocabulary_is_resized_unless_its_table_is_quantized():
    model = tb.quantize_model(tied_llama(), "int8", include_head=True, activations=None)
    inputs = inputs_of(model)
    before = output_of(model, inputs)
    model.resize_token_embeddings(130)
    torch.testing.assert_close(output_of(model, inputs)[..., :-2], before)
    model = tb.quantize_model(tied_llama(), "int8", include_embeddings=True)
    with pytest.raises(ValueError, match=r"is quantized, and must keep its shape \[128, 64\]"):
        model.resize_token_embeddings(130)
    assert model.config.vocab_size == len(model.get_input_embeddings().weight) == 128


class WithMethod(nn.Linear):
    def logits(self, x):
        return self(x).softmax(-1)


class ScaledInEval(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.training else 2 * super().forward(x)


class ClampedInHalf(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(max=1e4) if x.dtype == torch.float16 else x)


@pytest.mark.parametrize("kind", [WithMethod, ScaledInEval, ClampedInHalf])
def test_a_subclass_that_could_do_more_stays_in_floats(kind):
    with pytest.warns(UserWarning, match="layers that do more than multiply"):
        model = tb.quantize_model(nn.Sequential(nn.Linear(8, 8), kind(8, 8)), "int8")
    assert list(layers_of(model)) == ["0"]


@pytest.mark.parametrize("include_head", [False, True])
def test_a_classifier_counts_as_the_head(include_head):
    model = transformers.BertForSequenceClassification(tiny("bert").config)
    tb.quantize_model(model, "int8", include_head=include_head)
    assert isinstance(model.classifier, tb.nn.Linear) == include_head


def test_a_compiled_layer_does_not_go_on_with_its_floats():
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(2, 32)
    model[0].compile(backend="eager")
    expected = tb.nn.Linear.from_float(model[0], "int4", block=(1, 32))(x)
    assert_same_bits(tb.quantize_model(model, "int4", block=(1, 32))(x), expected)


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="'0' is lazy"):
        tb.quantize_model(nn.Sequential(nn.LazyLinear(8)), "int8")
