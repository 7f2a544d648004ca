"""Checkpoints without experts, on one rank."""

import pytest
import torch

import tightbit as tb
from engines import EXACT, answers, assert_same_answers, assert_serves, engine, model_of
from support import checkpoint_samples as samples
from support.architectures import tiny
from support.comparisons import assert_same_bits, assert_same_quantized
from tightbit._core.packed import PackedWeight
from tightbit.integrations._vllm.products import Product
from tiny_checkpoints import dense, saved, written

FUSED = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj": ["mlp.down_proj"],
}


def products(module):
    return [each for each in module.modules() if isinstance(each, Product)]


def weights(module):
    return [PackedWeight(each.packed, each.layout).unpack() for each in products(module)]


@pytest.mark.parametrize("convention", samples.CONVENTIONS)
def test_every_convention(tmp_path, convention):
    """vLLM has a class of its own for Qwen3, and builds Llama from that of transformers."""
    family = ("llama", "qwen3")[[*samples.CONVENTIONS].index(convention) % 2]
    model = assert_serves(written(tmp_path, convention, dense(family)))
    # Parts are apart only where each has a column order of its own.
    assert len(products(model)) == 2 * (7 if "ordered" in convention else 4)


@pytest.mark.parametrize(
    ("convention", "dtype"),
    [("fp8", "float32"), ("w8a8", "float16"), ("nvfp4", "bfloat16"), ("awq", "float32")],
)
def test_by_default_each_layer_rounds_its_input_as_it_does_in_load(tmp_path, convention, dtype):
    expected = tb.load(written(tmp_path, convention), dtype=getattr(torch, dtype)).model.layers[1]
    with engine(tmp_path, dtype=dtype) as llm:
        assert all(logits.isfinite().all() for *_, logits in answers(llm))
        for name, parts in FUSED.items():
            layer = model_of(llm).model.layers[1].get_submodule(name)
            x = torch.randn(5, layer.input_size, dtype=getattr(torch, dtype))
            theirs = torch.cat([expected.get_submodule(part)(x) for part in parts], -1)
            torch.testing.assert_close(layer.quant_method.apply(layer, x), theirs)


def test_parts_keep_their_own_static_scales(tmp_path):
    written(tmp_path, "fp8")
    samples.edit_tensors(tmp_path, {"model.layers.0.self_attn.v_proj.input_scale": lambda t: 3 * t})
    with engine(tmp_path, tightbit={"activations": "fp8_e4m3"}) as llm:
        layer = model_of(llm).model.layers[0].self_attn.qkv_proj
        found = [(each.out_features, each.scale.item()) for each in products(layer)]
    assert found == [(128 + 64, 2**-5), (64, 3 * 2**-5)]


def test_a_fused_layer_may_be_partly_or_wholly_in_floats(tmp_path):
    first = "model.layers.0"
    kept = [f"{first}.self_attn.k_proj", f"{first}.mlp.gate_proj", f"{first}.mlp.up_proj"]
    layer = assert_serves(written(tmp_path, "awq", dense("qwen2"), keep=kept)).model.layers[0]
    assert [each.out_features for each in products(layer.self_attn.qkv_proj)] == [128, 64]
    assert type(layer.mlp.gate_up_proj.quant_method).__name__ == "UnquantizedLinearMethod"


@pytest.mark.parametrize(
    ("kind", "format", "changes"),
    [
        ("phi3", "int4", {}),
        ("gpt_neox", "q8_0", {}),
        ("gpt2", "fp8_e5m2", {"activation_function": "gelu"}),
    ],
    ids=["stored fused", "rows to permute", "transposed"],
)
def test_vllms_own_loaders_arrange_the_rows(tmp_path, kind, format, changes):
    model = assert_serves(saved(tmp_path, tiny(kind, **changes), format))
    assert [w.format for w in weights(model)] == [format] * 8


def test_a_quantized_head_with_a_padded_vocabulary(tmp_path):
    model = dense(tie_word_embeddings=False, vocab_size=100)
    served = assert_serves(saved(tmp_path, model, "int8", include_head=True))
    assert [tuple(w.shape) for w in weights(served.lm_head)] == [(100, 128)]


def test_a_quantized_table_is_held_in_floats_with_a_warning(tmp_path, caplog):
    saved(tmp_path, dense("qwen3"), "int8", include_head=True, include_embeddings=True)
    assert_serves(tmp_path)
    assert "as floats: model.embed_tokens.weight" in caplog.text


def test_a_table_that_is_stored_only_as_its_head(tmp_path):
    written(tmp_path, "w4a16", dense("qwen3"))
    head = {f"lm_head.{part}": tensor for part, tensor in samples.w4a16(64, 128)[0].items()}
    samples.edit_tensors(tmp_path, head | {"model.embed_tokens.weight": None})
    assert_serves(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4"},
        {"format": "int4", "block": [1, 32], "symmetric": False, "skip": ["mlp"]},
    ],
    ids=["nvfp4", "int4"],
)
def test_floats_get_the_bytes_of_quantize_model(tmp_path, options):
    model = dense()
    model.save_pretrained(tmp_path)
    tb.quantize_model(model, **options, **EXACT)
    with engine(tmp_path, tightbit=options | EXACT) as llm:
        assert_same_answers(answers(llm), model)
        ours, theirs = model_of(llm).model.layers[1].self_attn, model.model.layers[1].self_attn
        assert_same_quantized(*weights(ours.o_proj), theirs.o_proj.weight.unpack())
        parts = [getattr(theirs, f"{name}_proj").weight.dequantize() for name in "qkv"]
        assert_same_bits(weights(ours.qkv_proj)[0].dequantize(), torch.cat(parts))
        assert len(products(model_of(llm))) == (4 if "skip" in options else 8)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_scales_of_the_cache_reach_attention(tmp_path, monkeypatch, family):
    """No token is run, so the CPU need not have what an FP8 cache asks for."""
    backend = "vllm.v1.attention.backends.cpu_attn"
    monkeypatch.setattr(f"{backend}.CPUAttentionBackend.supports_kv_cache_dtype", lambda _: True)
    monkeypatch.setattr(f"{backend}._get_attn_isa", lambda *arguments, **options: "vec")
    written(tmp_path, "fp8", dense(family))
    scheme = samples.FP8("tensor", dynamic=False)
    samples.edit_config(tmp_path, lambda c: c["quantization_config"].update(kv_cache_scheme=scheme))
    scales = {
        f"model.layers.{i}.self_attn.{n}_scale": (1 + i) / d
        for i in (0, 1)
        for n, d in (("k", 4), ("v", 8))
    }
    samples.edit_tensors(tmp_path, {name: torch.tensor([s]) for name, s in scales.items()})
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        attention = model_of(llm).model.layers[1].self_attn.attn
        assert (attention._k_scale_float, attention._v_scale_float) == (2 / 4, 2 / 8)


def test_vllms_switch_makes_the_layers_batch_invariant(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: torch.ops.tightbit._set_process_invariance(False))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM's own share in it needs a GPU: its attention, and kernels in the place of torch's ops.
    attention = "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"
    monkeypatch.setattr(f"{attention}.supports_batch_invariance", lambda: True)
    monkeypatch.setattr(
        "vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None
    )
    with engine(written(tmp_path, "nvfp4"), tightbit=EXACT) as llm:
        layer = model_of(llm).model.layers[1].mlp.down_proj
        x = torch.randn(40, layer.input_size)
        whole, alone = (layer.quant_method.apply(layer, rows) for rows in (x, x[:1]))
        assert_same_bits(alone, whole[:1])
        assert torch.ops.tightbit._is_batch_invariant()
