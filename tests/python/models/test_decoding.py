"""The decode steps of `generate`: bound on a CPU, and replayed as a graph on a GPU.

A graph needs 16-bit floats, so there each step's logits are held against float32 ones for the same
tokens, and must be about as near as the model's own code gets.
"""

import copy
import gc
import threading
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import tightbit as tb
from support.comparisons import assert_same_bits
from support.optimized import CHANGES, CLOSE, FAMILIES, IDS, generated, logits_of, pair, tiny
from tightbit._models.blocks.mlp import Mlp
from tightbit._models.decoding import graphs, layers, proof, steps
from tightbit._models.decoding.inputs import Inputs

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:tightbit", "ignore:`past_key_values`")

MASK = (torch.arange(IDS.shape[1]) >= torch.tensor([0, 4, 9])[:, None]).long()


@pytest.fixture
def counts(monkeypatch):
    """Of bound steps, of runs of them, and of captures."""
    counts = Counter()

    def count(owner, method, name):
        own = getattr(owner, method)

        def counted(*args):
            result = own(*args)
            counts[name] += 1
            return result

        monkeypatch.setattr(owner, method, counted)

    count(steps.Steps, "step", "steps")
    count(steps.Steps, "__init__", "runs")
    count(graphs.GraphSteps, "_capture", "captures")
    return counts


def for_steps(model):
    """In a dtype whose steps its device takes."""
    return model.half() if model.device.type == "cuda" else model


@torch.no_grad()
def forced(model, sequences, mask=MASK):
    """The logits for those tokens, after a prompt as long as the mask."""
    first = mask.shape[1]
    mask = torch.nn.functional.pad(mask, (0, sequences.shape[1] - first), value=1).to(model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(sequences, attention_mask=mask, position_ids=positions).logits
    return logits[:, first - 1 : -1].transpose(0, 1).float()


def assert_right(result, own, mask=MASK):
    """`own` is a model in float32 that is not optimized."""
    logits, sequences = result
    expected = forced(own, sequences, mask)
    if logits.is_cpu:
        torch.testing.assert_close(logits, expected, **CLOSE)
        return
    errors = (logits - expected).norm(dim=-1)
    usual = (forced(copy.deepcopy(own).half(), sequences, mask) - expected).norm(dim=-1)
    # A near tie in a router may send a token elsewhere.
    is_mixture = any(isinstance(each, tb.nn.Experts) for each in own.modules())
    share = 0.9 if is_mixture else 1
    assert errors.quantile(share) <= 2 * usual.quantile(share)


def steps_of(model):
    (block,) = (each for each in tb.explain(model).blocks if each.kind == "decode step")
    return block.reason


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_at_every_step(device, kind, counts):
    own, fused = pair(kind, device)
    assert steps_of(for_steps(fused)) == ""
    # The longer call outgrows the first buffers.
    for tokens in (5, 150, 12):
        assert_right(generated(fused, tokens), own)
    assert counts["steps"] == 4 + 149 + 11
    assert counts["runs"] == 4
    assert "__call__" not in vars(fused)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
def test_one_sequence_with_a_long_prompt(device, kind, groups, counts):
    changes = {"num_attention_heads": 4 if groups == 2 else 2, "num_key_value_heads": 2}
    own, fused = pair(kind, device, sliding_window=600, max_position_embeddings=1024, **changes)
    ids = torch.randint(8, 100, (1, 595), device=device)
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 20}
    result = for_steps(fused).generate(ids, **options)
    assert_right((torch.stack(result.logits), result.sequences), own, torch.ones_like(ids))
    assert counts["steps"] == 19


def test_a_prompt_that_the_mlp_takes_in_pieces(device):
    own, fused = pair(device=device)
    ids = torch.randint(8, 100, (29, 113))
    torch.testing.assert_close(logits_of(fused, ids), logits_of(own, ids), **CLOSE)


def test_sampling_stopping_and_streaming_see_the_same_calls(device, counts):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def run(model, replayed=None):
        """With the logits of another run, it must take that one's course exactly."""
        seen, streamer = [], Streamer()

        def process(ids, scores):
            seen.append(scores if replayed is None else replayed[len(seen)])
            return seen[-1].clone()

        def is_long(ids, scores, **_):
            return torch.full([len(ids)], ids.shape[1] > 30, device=ids.device)

        torch.manual_seed(0)
        options = {"logits_processor": [process], "stopping_criteria": [is_long]}
        options |= {"do_sample": True, "eos_token_id": [3, 4, 5, 6, 7], "streamer": streamer}
        result = generated(model, 50, **options)
        return result, seen, (result[1].tolist(), streamer, torch.rand(1, device=device).item())

    own, fused = pair(device=device)
    result, seen, course = run(for_steps(fused))
    assert counts["steps"] == len(seen) - 1 > 5
    assert run(own, seen)[2] == course
    assert_right(result, own)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_cache_that_is_handed_out_stays_and_goes_on(device, kind, counts):
    own, fused = pair(kind, device)
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    stop = {"stopping_criteria": [lambda ids, _: ids.new_full([3], ids.shape[1] > 16).bool()]}
    first = for_steps(fused).generate(IDS.to(device), max_new_tokens=40, **options, **stop)
    cache = first.past_key_values
    held = [(layer.keys, layer.keys.clone()) for layer in cache.layers]
    assert cache.get_seq_length() == 16
    generated(fused, 40)
    longer = torch.cat([first.sequences, IDS[:, :2].to(device)], 1)
    second = fused.generate(longer, past_key_values=cache, max_new_tokens=6, **options)
    assert_right((torch.stack(second.logits), second.sequences), own, torch.ones_like(longer))
    for keys, before in held:
        assert_same_bits(keys, before)
    assert counts["steps"] == 5 + 39 + 5


def negate(weight):
    with torch.no_grad():
        weight.copy_(-weight.dequantize() if hasattr(weight, "unpack") else -weight)


def add_adapter(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


def in_layer(change):
    def changed(model):
        change(model.model.layers[1])
        model.to(model.device, model.dtype)

    return changed


def new_data(model):
    model.model.norm.weight.data = -model.model.norm.weight.data


MODEL_CHANGES = {name: in_layer(change) for name, change in CHANGES.items() if name != "layer"} | {
    "values": lambda it: negate(it.model.layers[0].mlp.down_proj.weight),
    "head": lambda it: negate(it.lm_head.weight),
    "data": new_data,
    "frequencies": lambda it: setattr(
        it.model.rotary_emb, "inv_freq", it.model.rotary_emb.inv_freq * 0
    ),
    "hook on the head": lambda it: it.lm_head.register_forward_hook(lambda _, x, out: -out),
    "hook on the model": lambda it: it.register_forward_hook(
        lambda _, x, out: out.__setitem__("logits", -out.logits)
    ),
    "depth": lambda it: setattr(it.config, "num_hidden_layers", 1),
    "adapter": add_adapter,
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_a_change_between_calls_counts(device, change):
    own, fused = pair(device=device)
    before = generated(for_steps(fused), 6)[0]
    for model in (own, fused):
        MODEL_CHANGES[change](model)
    result = generated(fused, 6)
    assert (result[0] - before).abs().max() > 0.05
    assert_right(result, own)


@pytest.mark.parametrize("change", sorted(MODEL_CHANGES.keys() - {"depth"}))
def test_a_change_within_a_call_counts(device, change, counts):
    def run(model, tokens=None):
        def process(ids, scores):
            if ids.shape[1] == 14:
                MODEL_CHANGES[change](model)
            if tokens is None:
                return scores
            return torch.zeros_like(scores).scatter_(1, tokens[:, ids.shape[1], None], 1)

        return generated(model, 8, logits_processor=[process])

    own, fused = pair(device=device)
    logits, tokens = run(for_steps(fused))
    assert counts["steps"] >= 3
    tolerance = CLOSE if logits.is_cpu else {"rtol": 0, "atol": 0.02}
    torch.testing.assert_close(logits, run(own, tokens)[0], **tolerance)


def test_a_streamer_may_write_to_a_weight_after_the_next_step_has_started(device):
    def run(model, tokens=None):
        def put(_):
            calls.append(None)
            if len(calls) == 4:
                negate(model.model.norm.weight)

        def force(ids, scores):
            return torch.zeros_like(scores).scatter_(1, tokens[:, ids.shape[1], None], 1)

        calls, streamer = [], SimpleNamespace(put=put, end=lambda: None)
        processors = [] if tokens is None else [force]
        return generated(model, 6, streamer=streamer, logits_processor=processors)

    own, fused = pair(device=device)
    logits, tokens = run(for_steps(fused))
    tolerance = CLOSE if logits.is_cpu else {"rtol": 0, "atol": 0.02}
    torch.testing.assert_close(logits, run(own, tokens)[0], **tolerance)


def test_a_list_in_the_configuration_may_change_in_place():
    own, fused = pair("gpt_oss")
    generated(fused, 4)
    for model in (own, fused):
        model.config.layer_types[:] = ["full_attention"] * 2
    torch.testing.assert_close(generated(fused, 6), generated(own, 6), **CLOSE)


def test_a_models_own_call_counts():
    own, fused = pair()

    class Doubling(type(own)):
        def __call__(self, *args, **kwargs):
            out = super().__call__(*args, **kwargs)
            out.logits = 2 * out.logits
            return out

    generated(fused, 3)
    own.__class__ = fused.__class__ = Doubling
    torch.testing.assert_close(generated(fused, 4), generated(own, 4), **CLOSE)


def test_a_proof_leaves_a_rotary_embedding_that_has_grown():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    own, fused = pair(rope_parameters=rope, max_position_embeddings=16)
    ids = torch.randint(8, 100, (2, 22))
    mask = (torch.arange(22) >= torch.tensor([[15], [0]])).long()
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    results = []
    for model in (own, fused):
        generated(model, 60)
        tb.explain(model)
        results.append(model.generate(ids, attention_mask=mask, max_new_tokens=4, **options).logits)
    torch.testing.assert_close(*results, **CLOSE)


def test_steps_go_on_after_a_prompt_in_chunks_and_a_call_within_a_call(counts):
    own, fused = pair()
    assert_right(generated(fused, 10, prefill_chunk_size=4), own)
    assert counts["steps"] == 9
    streamer = SimpleNamespace(put=lambda _: generated(fused, 2), end=lambda: None)
    assert_right(generated(fused, 5, streamer=streamer), own)
    assert counts["steps"] == 9 + 4 + 6


def test_optimize_after_an_interrupt_whose_traceback_is_kept(counts):
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    own, fused = pair()
    with pytest.raises(KeyboardInterrupt) as kept:
        generated(fused, 5, logits_processor=[interrupt])
    assert_right(generated(tb.optimize(fused), 5), own)
    assert counts["steps"] == 4 and kept.tb is not None


def test_a_model_may_move(device, counts):
    own, fused = pair(device=device)
    first = generated(for_steps(fused), 6)
    assert_right(
        generated(fused.to("cpu", torch.float32), 6),
        for_steps(copy.deepcopy(own)).to("cpu", torch.float32),
    )
    with torch.inference_mode():
        assert_same_bits(generated(for_steps(fused.to(device)), 6)[0], first[0])
    assert_same_bits(generated(fused, 6)[0], first[0])
    assert counts["steps"] == 20


def test_what_cannot_be_bound_takes_the_ordinary_loop(device, counts):
    holed = MASK.clone()
    holed[0, 3] = 0
    own, fused = pair(device=device, num_attention_heads=4, num_key_value_heads=2)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    for mask, records in ((holed, False), (MASK, True)):
        given = {"attention_mask": mask.to(device), "output_hidden_states": records}
        result = for_steps(fused).generate(IDS.to(device), pad_token_id=0, **given, **options)
        assert_right((torch.stack(result.logits), result.sequences), own, mask)
    assert len(result.hidden_states[-1]) == 3
    assert counts["steps"] == 0


def reading_the_cache(own, self, *args, **kwargs):
    out = own(self, *args, **kwargs)
    out.last_hidden_state = out.last_hidden_state * out.past_key_values.get_seq_length()
    return out


def reading_the_mask(own, self, *args, attention_mask, **kwargs):
    out = own(self, *args, attention_mask=attention_mask, **kwargs)
    out.last_hidden_state = out.last_hidden_state * attention_mask.sum()
    return out


def counting(own, self, *args, **kwargs):
    self.calls = getattr(self, "calls", 0) + 1
    return own(self, *args, **kwargs)


def hiding_a_token(own, self, *args, attention_mask, **kwargs):
    attention_mask = attention_mask.index_fill(-1, torch.tensor([0]), 0)
    return own(self, *args, attention_mask=attention_mask, **kwargs)


@pytest.mark.parametrize("forward", [reading_the_cache, reading_the_mask, counting, hiding_a_token])
def test_code_around_the_layers_that_a_step_would_break(monkeypatch, forward, counts):
    own, fused = pair()
    kind = type(own.model)
    method = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: forward(method, *args, **kwargs))
    torch.testing.assert_close(generated(fused, 5), generated(own, 5), rtol=1e-4, atol=1e-3)
    assert counts["steps"] == 0
    assert steps_of(fused) != ""


def between_layers(model, mix):
    """As in a model whose loop over the layers does more than call them."""

    class Layers(list):
        def __getitem__(self, part):
            return [partial(call, layer) for layer in super().__getitem__(part)]

    def call(layer, x, **arguments):
        return mix(x, layer(x, **arguments))

    vars(model.model)["layers"] = Layers(model.model.layers)


@pytest.mark.parametrize(
    ("mix", "calls"),
    [(lambda x, out: out, 4), (lambda x, out: (x + out) / 2, 0), (lambda x, out: out.add_(1), 0)],
)
def test_one_call_runs_all_layers_only_if_they_are_a_chain(monkeypatch, counts, mix, calls):
    seen, run_all = [], layers._decode_layers
    monkeypatch.setattr(layers, "_decode_layers", lambda *args: seen.append(1) or run_all(*args))
    own, fused = pair()
    for model in (own, fused):
        between_layers(model, mix)
    assert_right(generated(fused, 5), own)
    assert (counts["steps"], len(seen)) == (4, calls)


@pytest.mark.parametrize("way", ["streamer", "prefix_allowed_tokens_fn", "stopping_criteria"])
def test_any_code_of_the_users_may_change_the_model(way, counts):
    def run(model):
        def change(*_):
            calls.append(None)
            if len(calls) == 3:
                new_data(model)
                MODEL_CHANGES["hook on the head"](model)

        calls = []
        given = {
            "streamer": SimpleNamespace(put=change, end=change),
            "prefix_allowed_tokens_fn": lambda *_: change() or list(range(100)),
            "stopping_criteria": [lambda *_: change() or torch.zeros(1, dtype=torch.bool)],
        }
        options = {"output_logits": True, "return_dict_in_generate": True, way: given[way]}
        return model.generate(IDS[:1], max_new_tokens=6, **options).logits

    own, fused = pair()
    torch.testing.assert_close(run(fused), run(own), **CLOSE)
    assert 0 < counts["steps"] < 5


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.sum().item(),
        torch.rand_like,
        torch.nonzero,
        lambda x: x[x > 0],
        lambda x: x.to("meta"),
    ],
)
def test_ops_that_a_graph_cannot_hold(code):
    x = torch.ones(3)
    with proof._GraphCheck(x.device):
        x[x.long()].softmax(0)
        with pytest.raises(proof.Refusal, match="a graph cannot hold"):
            code(x)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_graph_can_hold_each_familys_own_code(kind):
    model = tb.optimize(tiny(kind))
    inputs = Inputs.example(model)
    with torch.no_grad():
        proved = proof.Proof(model, inputs).layers
        with proof._GraphCheck(model.device):
            logits = model(**inputs.arguments(proof._MuteProbe(proved))).logits
            for layer in proved.values():
                layer.called_mlp and layer.called_mlp(torch.ones(1, 1, 64))
    assert logits.shape == (1, 1, model.config.vocab_size)


def test_threads_generate_and_sample_at_once(device, counts):
    own, fused = pair(device=device)
    for_steps(fused)
    results = []

    def run(first):
        for tokens in (first, 130, 9):
            results.append(generated(fused, tokens, do_sample=True))

    threads = [threading.Thread(target=run, args=[first]) for first in (20, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 6
    for result in results:
        assert_right(result, own)
    assert counts["steps"] == sum(len(logits) - 1 for logits, _ in results)
    assert "__call__" not in vars(fused)


def test_a_copy_during_a_call_and_a_compiled_call():
    own, fused = pair()
    twins = []
    generated(fused, 3, logits_processor=[lambda _, x: twins.append(copy.deepcopy(fused)) or x])
    assert "__call__" not in vars(twins[0])
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    assert_right(generated(fused, 4, cache_implementation="static", compile_config=config), own)
    tb.optimize(fused, enabled=False).model.norm.weight.data.zero_()
    assert_right(generated(twins[0], 4), own)


def test_deleting_the_model_after_a_call_frees_its_weights_at_once(device):
    model = for_steps(tb.optimize(tiny(device=device)))
    generated(model, 4)
    gc.collect()
    layer = weakref.ref(model.model.layers[0].mlp.up_proj)
    gc.disable()
    try:
        generated(model, 4)
        del model
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_graphs_are_reused_and_memory_does_not_grow(counts):
    model = for_steps(tb.optimize(tiny(device="cuda")))
    for _ in range(10):
        generated(model, 9)
    assert counts["captures"] < counts["runs"] == 10
    sizes = []
    for call in range(60):
        ids = torch.randint(8, 100, (1 + call % 3, 5 + call * 37 % 200), device="cuda")
        model.generate(ids, max_new_tokens=2 + call % 5, pad_token_id=0)
        sizes.append(torch.cuda.memory_allocated())
    assert max(sizes[30:]) <= max(sizes[:30]) + 2**14


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "fp8_e4m3"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_activation_of_many_tokens_goes_with_the_next_product(kind, activations):
    mlp = tiny(kind, "cuda").half().model.layers[0].mlp
    for name, layer in list(mlp.named_children()):
        if name.endswith("proj"):
            weight = tb.quantize(layer.weight.unpack().dequantize(), "fp8_e4m3")
            setattr(mlp, name, tb.nn.Linear(weight, activations=activations))
    x = torch.randn(2, 40, 64, device="cuda").half()
    with torch.no_grad():
        expected = mlp(x).float()
        found = Mlp(mlp.eval(), x.dtype, 3)(x).float()
    assert (found - expected).norm() <= (0.03 if activations else 0.002) * expected.norm()


@pytest.mark.gpu
def test_float32_on_a_gpu_says_why_it_has_no_graph():
    assert "FlashAttention" in steps_of(tb.optimize(tiny(device="cuda")))
