"""`optimize`: the results of the model's own code, and that code wherever they could differ."""

import copy
import gc
import io
import pkgutil
import threading
import weakref

import pytest
import torch

import tightbit as tb
from support import architectures
from support.comparisons import assert_same_bits
from support.optimized import (
    CHANGES,
    CLOSE,
    FAMILIES,
    IDS,
    MIXTURES,
    calls_of,
    generated,
    logits_of,
    new_layer,
    pair,
    reasons_of,
    tiny,
)

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:tightbit", "ignore:`past_key_values`")


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_at_every_step(device, kind):
    own, fused = pair(kind, device)
    assert reasons_of(fused) == {}
    calls = calls_of(fused)
    assert (calls["rotary_embedding"], calls["linear"]) == (2, 0)
    assert calls["fused_linear"] == (4 if kind in MIXTURES else 8)
    assert calls["topk_softmax"] == (2 if kind in MIXTURES else 0)
    # The longer call outgrows the cache's first buffers.
    for tokens in (70, 5):
        torch.testing.assert_close(generated(fused, tokens), generated(own, tokens), **CLOSE)
    torch.testing.assert_close(logits_of(fused, use_cache=False), logits_of(own), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_in_16_bits_it_is_as_accurate_as_the_model(device, kind, dtype):
    def steps(model):
        cache = transformers.DynamicCache(config=model.config)
        parts = IDS.split([7, 1, 1, 1, 1], 1)
        return torch.cat([logits_of(model, ids, past_key_values=cache) for ids in parts], 1)

    own, fused = pair(kind, device, "auto")
    expected = steps(own)
    errors = [(steps(model.to(dtype)) - expected).norm() for model in (own, fused)]
    assert calls_of(fused)["rotary_embedding"] == 2
    assert errors[1] <= 1.2 * errors[0]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_k": 20},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate(device, options):
    results = []
    for model in pair("gemma3_text", device):
        torch.manual_seed(0)
        results.append(generated(model, 12, **options))
    torch.testing.assert_close(results[1], results[0], **CLOSE)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_cache_can_be_copied_and_cropped(device, kind):
    def run(model):
        def step(cache, first, end):
            return logits_of(model, IDS[:, first:end], past_key_values=cache)

        cache = transformers.DynamicCache(config=model.config)
        step(cache, 0, 4)
        held = cache.layers[0].keys
        deep, shallow = copy.deepcopy(cache), copy.copy(cache)
        shallow.layers = list(map(copy.copy, cache.layers))
        results = [step(cache, 4, 6), step(shallow, 7, 9), step(deep, 9, 10), step(cache, 6, 7)]
        longer = cache.layers[0].keys
        cache.crop(-2)
        results += [step(cache, 0, 6), step(shallow, 0, 1), step(deep, 0, 1), step(cache, 0, 1)]
        return results, held, longer

    own, fused = pair(kind, device)
    torch.testing.assert_close(run(fused), run(own), **CLOSE)


def test_a_step_copies_no_keys():
    model, cache = tb.optimize(tiny()), transformers.DynamicCache()
    addresses = set()
    for token in range(IDS.shape[1]):
        logits_of(model, IDS[:, token : token + 1], past_key_values=cache)
        addresses.add(cache.layers[1].keys.data_ptr())
    assert (len(addresses), cache.get_seq_length()) == (1, IDS.shape[1])


def test_two_threads_generate_at_once(device):
    own, fused = pair(device=device)
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(generated(fused, 20))) for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [generated(own, 20)] * 2, **CLOSE)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_counts(change):
    own, fused = pair()
    before = logits_of(fused)
    for model in (own, fused):
        CHANGES[change](model.model.layers[1])
    assert (logits_of(own) - before).abs().max() > 0.01
    if change == "layer":
        # Its INT8 activations would magnify the rounding before them.
        assert calls_of(fused)["fused_linear"] == 8
        torch.testing.assert_close(logits_of(fused), logits_of(own), rtol=0, atol=0.01)
    else:
        torch.testing.assert_close(logits_of(fused), logits_of(own), **CLOSE)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def rounding(update):
    return lambda self, keys, *args, **kwargs: update(self, keys.round(), *args, **kwargs)


def reading_positions(attend):
    def shifted(*args, position_ids, **kwargs):
        return attend(*args, **kwargs)[0] + position_ids[..., None, None], None

    return shifted


@pytest.mark.parametrize(
    ("target", "change"),
    [
        (
            "transformers.models.llama.modeling_llama.apply_rotary_pos_emb",
            lambda _: lambda *a: a[:2],
        ),
        ("transformers.models.llama.modeling_llama.rotate_half", doubled),
        ("tightbit.nn.Linear.forward", doubled),
        ("transformers.DynamicCache.update", rounding),
        ("transformers.cache_utils.DynamicLayer.update", rounding),
        ("sdpa", reading_positions),
    ],
)
def test_a_patched_function_counts(monkeypatch, target, change):
    own, fused = pair()
    before = logits_of(fused)
    if target == "sdpa":
        table = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        monkeypatch.setitem(table, target, change(table[target]))
    else:
        monkeypatch.setattr(target, change(pkgutil.resolve_name(target)))
    assert (logits_of(own) - before).abs().max() > 0.01
    torch.testing.assert_close(logits_of(fused), logits_of(own), **CLOSE)


def test_a_shallow_copy_of_a_layer_runs_itself():
    own, fused = pair()
    for model in (own, fused):
        logits_of(model)
        layers = model.model.layers
        layers[0] = copy.copy(layers[0])
        layers[0]._modules = layers[0]._modules | {"mlp": layers[1].mlp}
    torch.testing.assert_close(logits_of(fused), logits_of(own), **CLOSE)
    assert calls_of(fused)["rotary_embedding"] == 2


def test_accelerates_hooks_come_and_go():
    hooks = pytest.importorskip("accelerate.hooks")
    model = tb.optimize(tiny())
    logits = logits_of(model)
    for layer in model.model.layers:
        hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu"))
    for each in (copy.deepcopy(model), tb.optimize(model)):
        assert calls_of(each)["rotary_embedding"] == 2
        assert_same_bits(logits_of(each), logits)
    hooks.attach_align_device_hook(model, "cpu")
    hooks.remove_hook_from_submodules(model)
    assert calls_of(model)["rotary_embedding"] == 2


@pytest.mark.parametrize("training", [False, True])
def test_a_replaced_layer_is_freed_by_the_next_call(training):
    model = tb.optimize(tiny())
    logits_of(model)
    layer = model.model.layers[0]
    old = weakref.ref(layer.mlp.up_proj)
    new_layer(layer)
    layer.self_attn.register_forward_hook(lambda *_: None)
    logits_of(model.train(training))
    gc.collect()
    assert old() is None


def test_a_block_that_keeps_its_activations_is_not_fused(monkeypatch):
    model = tb.optimize(tiny())
    mlp = model.model.layers[0].mlp
    own = type(mlp).forward

    def forward(self, x):
        self.latest = x
        return own(self, x)

    monkeypatch.setattr(type(mlp), "forward", forward)
    for tokens in (3, 5):
        logits_of(model, IDS[:, :tokens])
        assert mlp.latest.shape[1] == tokens


@torch.no_grad()
def test_a_norm_keeps_the_strides_of_its_input():
    own, fused = (model.model.norm for model in pair())
    x = torch.randn(2, 3, 64).transpose(0, 1)
    assert fused(x).stride() == own(x).stride()


@torch.no_grad()
def test_a_replica_uses_its_own_weights():
    norm = tb.optimize(tiny()).model.norm
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.zeros(64)
    assert not replica(torch.randn(2, 64)).any()


def test_a_cache_from_inference_mode_goes_on_outside_it():
    results = []
    for model in pair():
        cache = transformers.DynamicCache()
        with torch.inference_mode():
            logits_of(model, IDS[:, :4], past_key_values=cache)
        results.append(logits_of(model, IDS[:, 4:5], past_key_values=cache))
    torch.testing.assert_close(results[1], results[0], **CLOSE)


def test_it_fuses_again_once_a_hook_is_gone():
    model = tb.optimize(tiny())
    hook = model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    assert reasons_of(model) == {"model.layers.0": "self_attn.q_proj has a hook"}
    assert calls_of(model) == {"fused_linear": 6, "linear": 4, "rms_norm": 3, "rotary_embedding": 1}
    hook.remove()
    assert calls_of(model) == {"fused_linear": 8, "rms_norm": 1, "rotary_embedding": 2}


def test_outputs_that_transformers_records():
    outputs = []
    own, fused = pair()
    for model in (own, fused):
        model.set_attn_implementation("eager")
        with torch.no_grad():
            result = model(IDS, output_attentions=True, output_hidden_states=True)
        outputs.append((result.attentions, result.hidden_states))
    assert len(outputs[1][0]) == 2
    torch.testing.assert_close(outputs[1], outputs[0], **CLOSE)
    assert calls_of(fused)["rotary_embedding"] == 2


def test_gradients_autocast_and_compilers_get_the_models_own_code():
    own, fused = pair()
    for model in (own, fused):
        model(IDS, labels=IDS).loss.backward()
    assert_same_bits(*(model.model.norm.weight.grad for model in (own, fused)))
    with torch.autocast("cpu"):
        assert_same_bits(logits_of(fused), logits_of(own))
    with torch.no_grad():
        compiled = torch.compile(fused, backend="eager", fullgraph=True)(IDS, use_cache=False)
        exported = torch.export.export(fused, (IDS,), {"use_cache": False}).module()
        torch.testing.assert_close(exported(IDS, use_cache=False).logits, compiled.logits, **CLOSE)
    torch.testing.assert_close(compiled.logits, logits_of(own), **CLOSE)


def test_an_adapter_counts():
    peft = pytest.importorskip("peft")
    own, fused = pair()
    before = logits_of(fused)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    for model in (own, fused):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, model).eval()
    assert (logits_of(own) - before).abs().max() > 0.01
    torch.testing.assert_close(logits_of(fused), logits_of(own), **CLOSE)
    assert set(reasons_of(fused).values()) == {"v_proj is no quantized layer, or has an adapter"}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("cohere", {}),
        ("olmo2", {}),
        ("ministral3", {}),
        ("helium", {}),
        ("olmoe", {"clip_qkv": 8.0}),
    ],
)
def test_a_layer_that_only_looks_alike_keeps_its_code(kind, changes):
    own, fused = pair(kind, **changes)
    calls = calls_of(fused)
    assert calls["rotary_embedding"] == 0
    assert calls["fused_linear"] + calls["rms_norm"] > 0
    torch.testing.assert_close(generated(fused, 4), generated(own, 4), **CLOSE)


def test_it_is_still_the_same_model():
    own, fused = pair()
    logits = logits_of(fused)
    kinds = [{name: type(m) for name, m in model.named_modules()} for model in (own, fused)]
    assert kinds[0] == kinds[1]
    assert list(fused.state_dict()) == list(own.state_dict())
    torch.save(fused, file := io.BytesIO())
    twins = [copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    fused.model.layers[0].input_layernorm.weight.data.zero_()
    for twin in twins:
        assert_same_bits(logits_of(twin), logits)
    assert_same_bits(logits_of(tb.optimize(twins[0], enabled=False)), logits_of(own))
    assert set(reasons_of(twins[0]).values()) == {"optimize has not seen it"}


def test_deleting_the_model_frees_its_weights_at_once():
    model = tb.optimize(tiny())
    logits_of(model)
    gc.collect()
    layer = weakref.ref(model.model.layers[0].mlp.up_proj)
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_quantizing_an_optimized_model_frees_its_floats():
    model = tb.optimize(architectures.tiny("llama", "CAUSAL_LM"))
    logits_of(model)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    tb.quantize_model(model, "nvfp4")
    gc.collect()
    assert weight() is None
    assert reasons_of(model) == {}


def test_loading_optimizes(tmp_path):
    architectures.tiny("llama", "CAUSAL_LM").save_pretrained(tmp_path / "floats")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=tb.TightbitConfig("nvfp4")
    )
    tb.save(model, tmp_path / "saved")
    for each in (model, tb.load(tmp_path / "saved")):
        assert str(tb.explain(each)).splitlines() == [
            "Fused: 2 decoder layers (model.layers.0, model.layers.1)",
            "Fused: 1 norm (model.norm)",
            "Fused: 1 decode step (the model)",
        ]
