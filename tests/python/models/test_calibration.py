"""`quantize_model(..., calibration=...)`."""

import copy
import json

import pytest
import torch

import tightbit as tb
from support.architectures import inputs_of, output_of, tiny
from support.calibration import divergence, save_uneven_model, text_of, uneven_model, windows
from support.checkpoint_samples import assert_same_layers, from_pretrained, layers_of, transformers
from support.mixture_samples import mixture
from support.tiny_tokenizers import by_pattern, tokenizers
from tightbit._functional import products
from tightbit._functional.compensation import Compensator
from tightbit._models.calibration import batches, sampling, sequential
from tightbit._models.calibration.run import CalibrationWarning

INT4 = {"block": (1, 32), "activations": None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_uneven_model(tmp_path_factory.mktemp("uneven"))


@pytest.fixture
def cpu_features(monkeypatch):
    """Sets those by which calibration chooses the precision of its products."""
    return lambda *features: monkeypatch.setattr(products, "features_of", lambda device: features)


def quantized(model, format="int4", **options):
    options = (INT4 if format == "int4" else {"activations": None}) | options
    return tb.quantize_model(copy.deepcopy(model), format, **options)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4", "q4_0", "fp8_e4m3"])
def test_it_brings_the_model_closer(format, device):
    model = uneven_model().to(device)
    calibrated = quantized(model, format, calibration=windows(), calibration_device=device)
    assert divergence(calibrated, model) < 0.5 * divergence(quantized(model, format), model)


@pytest.mark.gpu
def test_a_model_on_the_cpu_is_calibrated_on_the_gpu_and_stays():
    model = uneven_model().bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    calibrated = quantized(model, calibration=windows())
    assert torch.cuda.max_memory_allocated() > before
    assert {p.device.type for p in calibrated.parameters()} == {"cpu"}
    assert divergence(calibrated, model) < 0.5 * divergence(quantized(model), model)


def test_a_model_writes_its_own_text_by_its_seed(device):
    model = uneven_model().to(device)
    options = {"calibration": "auto", "calibration_tokens": 1024, "calibration_device": device}
    state = torch.get_rng_state()
    first, again, other = (quantized(model, seed=seed, **options) for seed in (0, 0, 1))
    assert torch.get_rng_state().equal(state)
    assert_same_layers(first, again)
    assert divergence(first, model) != divergence(other, model)
    assert divergence(first, model) < 0.6 * divergence(quantized(model), model)


def test_its_own_text_opens_with_prose_and_never_ends(device, tmp_path, monkeypatch):
    tokenizer, written = by_pattern(size=300), []
    model = uneven_model(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = ends = [20, 21]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def record(*arguments):
        written.append(sampling.sample_windows(*arguments))
        return written[-1]

    monkeypatch.setattr(batches, "sample_windows", record)
    monkeypatch.setattr(sampling, "_TOKENS_AT_ONCE", 2 * 512)
    options = {"calibration_tokens": 5 * 512, "calibration_device": device}
    quantized(from_pretrained(tmp_path), calibration="auto", **options)
    (ids,) = written
    assert (ids[:, 0] == tokenizer.bos_token_id).all()
    assert {*ids[:, 2:].flatten().tolist()}.isdisjoint(tokenizer.all_special_ids + ends)
    texts = tokenizer.batch_decode(ids[:, 1:])
    assert texts[0].startswith("Officials said on Tuesday that")
    assert not texts[3].startswith(sampling._OPENINGS)
    assert texts[4].startswith("Last weekend we finally")


def test_a_tokenizer_without_english_gives_no_openings():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({".": 0, "e4": 1, "e5": 2}))
    chess = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert sampling.prompts_of(uneven_model(), chess, []).openings == []


def test_remembered_outputs_change_no_byte(monkeypatch):
    model = uneven_model()
    expected = quantized(model, calibration=windows(4))
    monkeypatch.setattr(sequential, "_MEMO_BYTES", 0)
    assert_same_layers(quantized(model, calibration=windows(4)), expected)


@pytest.mark.parametrize("format", ["int4", "q5_0", "int8"])
def test_bfloat16_products_calibrate_as_well_as_float32(cpu_features, format):
    model, divergences = uneven_model(attention_bias=True), []
    for layer in model.model.layers:
        layer.self_attn.v_proj.bias.normal_()
    for features in ((), ("avx512_bf16",)):
        cpu_features(*features)
        calibrated = quantized(model, format, calibration=windows(), calibration_device="cpu")
        divergences.append(divergence(calibrated, model))
    assert divergences[1] < 1.1 * divergences[0]
    if torch.backends.mkldnn.is_available():
        assert (divergences[0] == divergences[1]) == (format == "int8")


def test_each_layer_sees_the_inputs_of_both_models(monkeypatch, cpu_features):
    """Gemma's blocks take different masks and rotations."""
    cpu_features()
    model, seen = tiny("gemma3_text", sliding_window=4), []
    quantize = Compensator.quantize
    monkeypatch.setattr(
        Compensator, "quantize", lambda c, *a: seen.append(c._moments) or quantize(c, *a)
    )
    options = {"calibration": windows(3), "calibration_device": "cpu", "activations": "auto"}
    calibrated = quantized(model, **options)
    inputs = {model: [], calibrated: []}
    for each, found in inputs.items():
        for name in layers_of(calibrated):
            each.get_submodule(name).register_forward_pre_hook(
                lambda _, args, found=found: found.append(args[0].flatten(0, 1))
            )
        output_of(each, {"input_ids": windows(3)})
    for moments, reference, x in zip(seen, *inputs.values(), strict=True):
        close = {"rtol": 0, "atol": 1e-4 * float((x.T @ x).max())}
        torch.testing.assert_close(moments.hessian(), x.T @ x, **close)
        torch.testing.assert_close(moments.drift, (reference - x).T @ x, **close)


class Block(torch.nn.Module):
    def __init__(self, join):
        super().__init__()
        self.up, self.down, self.join = torch.nn.Linear(64, 96), torch.nn.Linear(96, 64), join

    def forward(self, x):
        return self.join(x, self.down(self.up(x).relu()))


@pytest.mark.parametrize(
    ("join", "factor"),
    [
        (lambda x, y: x + y, 1),
        (lambda x, y: torch.nn.functional.dropout(y, training=False).add_(x), 1),
        (lambda x, y: (x.flatten() + 0.25 * y.view(y.numel()).to(x.dtype)).view(x.shape), 0.25),
        (lambda x, y: x + [y.mul_(2), y][1], 2),
        (lambda x, y: x + y.tanh(), None),
        (lambda x, y: x + y.flip(-1), None),
        (lambda x, y: torch.add(x, y, alpha=3), None),
        (lambda x, y: x * y, None),
        (lambda x, y: y, None),
    ],
)
def test_a_layer_makes_up_for_the_stream_that_it_is_added_to(
    monkeypatch, cpu_features, join, factor
):
    cpu_features()
    model, x, seen = torch.nn.Sequential(Block(join), Block(join)), torch.randn(200, 64), []
    quantize = Compensator.quantize
    monkeypatch.setattr(
        Compensator, "quantize", lambda c, *a: seen.append(c._moments) or quantize(c, *a)
    )
    calibrated = quantized(model, calibration=[x], calibration_device="cpu", activations="auto")
    assert [moments.output_drift is not None for moments in seen] == [False, bool(factor)] * 2
    if factor:
        with torch.no_grad():
            stream = calibrated[0](x)
            hidden = calibrated[1].up(stream).relu()
            shortfall = (model(x) - join(stream, model[1].down(hidden))) / factor
        torch.testing.assert_close(seen[3].output_drift, shortfall.T @ hidden, rtol=0, atol=1e-3)


class Branch(Block):
    """Only batches of more than 100 tokens reach its third layer."""

    def __init__(self, end):
        super().__init__(end)
        self.extra = torch.nn.Linear(96, 96)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.join(self.down(self.extra(hidden) if len(x) > 100 else hidden))


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


@pytest.mark.parametrize(
    "end", [lambda y: y, lambda y: [y.view(-1).mul_(2), y][1], lambda y: y.bfloat16().float()]
)
@pytest.mark.parametrize("sizes", [(200, 150), (50, 200)])
def test_a_module_that_ends_in_a_layer_is_remembered_only_if_that_is_exact(monkeypatch, end, sizes):
    model = torch.nn.Sequential(Wrapped(Branch(end)), Wrapped(Branch(end)))
    options = {"calibration": [torch.randn(m, 64) for m in sizes], "calibration_device": "cpu"}
    expected = quantized(model, **options)
    monkeypatch.setattr(sequential, "_MEMO_BYTES", 0)
    assert_same_layers(quantized(model, **options), expected)


def test_text_in_each_form_gives_the_bytes_of_its_tokens(folder, tmp_path):
    model, ids = from_pretrained(folder), windows(4)
    expected, text = quantized(model, calibration=ids), text_of(ids)
    (tmp_path / "a.txt").write_text(text + "\r\n", encoding="utf-16")
    (tmp_path / "b.jsonl").write_text(f"\n{json.dumps({'id': 1, 'text': text})}\n\n")
    chat = {"messages": [{"role": "user", "content": text}]}
    (tmp_path / "c.jsonl").write_text(json.dumps(chat), encoding="utf-8-sig")
    for given in (*tmp_path.iterdir(), str(tmp_path / "a.txt"), iter([text])):
        assert_same_layers(quantized(model, calibration=given), expected)


def test_padding_does_not_count():
    model, ids = uneven_model(), windows(4)
    mask = (torch.arange(64) < 40).long().expand(4, -1)
    first, second = (
        quantized(model, calibration=[{"input_ids": each, "attention_mask": mask}])
        for each in (ids, ids * mask)
    )
    assert_same_layers(first, second)


@pytest.mark.parametrize(
    "kind", ["gpt2", "bert", "albert", "t5", "vit", "whisper", "mamba", "llava", "qwen3_moe"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_architectures(kind):
    model = tiny(kind)
    inputs = inputs_of(model)
    expected = output_of(model, inputs)

    def distance(**options):
        each = quantized(model, include_head=True, **options)
        return (output_of(each, inputs) - expected).norm()

    assert distance(calibration=[inputs] * 64 if kind == "vit" else [inputs] * 16) < distance()


def test_any_module(device):
    layers = (torch.nn.Linear(64, 128), torch.nn.ReLU(inplace=True), torch.nn.Linear(128, 32))
    model = torch.nn.Sequential(*layers, torch.nn.Dropout()).to(device)
    x, other = (torch.randn(2, 512, 8) @ torch.randn(8, 64)).to(device)
    calibrated, plain = quantized(model, calibration=x.split(128)), quantized(model)
    assert calibrated.training
    ours, theirs = ((m.eval()(other) - model.eval()(other)).norm() for m in (calibrated, plain))
    assert ours < 0.5 * theirs


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
def test_experts(kind, device):
    model = mixture(kind).to(device)
    options = {"skip": "self_attn", "calibration_device": device}
    plain = divergence(quantized(model, skip="self_attn"), model)
    assert divergence(quantized(model, calibration=windows(32), **options), model) < 0.7 * plain
    # One token leaves half of the experts with none.
    assert divergence(quantized(model, calibration=windows(1)[:, :1], **options), model) < 2 * plain


def test_a_tied_head_keeps_one_set_of_codes():
    model = quantized(uneven_model(), calibration=windows(4), include_embeddings=True)
    assert model.lm_head.weight.unpack().data.equal(model.model.embed_tokens.weight.unpack().data)


def test_a_layer_that_never_runs_is_named():
    model = uneven_model()
    model.model.layers[0].spare = torch.nn.Linear(64, 8)
    with pytest.warns(CalibrationWarning, match="1 of 15 layers.*layers.0.spare"):
        calibrated = quantized(model, calibration=windows(2))
    assert isinstance(calibrated.model.layers[0].spare, tb.nn.Linear)
    with pytest.raises(ValueError, match="never reaches"), pytest.warns(CalibrationWarning):
        quantized(model, "nvfp4", calibration=windows(2), activations="nvfp4")


@pytest.mark.parametrize(("format", "top"), [("nvfp4", 2688), ("fp8_e4m3", 448), ("int8", 127)])
def test_static_activation_scales(format, top, device):
    model, ids = uneven_model().to(device), windows(4).to(device)
    options = {"activations": format, "static_activations": format != "nvfp4"}
    calibrated = quantized(model, format, calibration=ids, **options)
    amax = model.model.layers[0].input_layernorm(model.model.embed_tokens(ids)).abs().max()
    for name in ("q_proj", "k_proj", "v_proj"):
        layer = calibrated.model.layers[0].self_attn.get_submodule(name)
        assert layer._options()["activation_scale"] == pytest.approx(float(amax) / top)


def test_an_offloaded_model_gives_the_same_bytes():
    accelerate = pytest.importorskip("accelerate")
    expected = quantized(uneven_model(), calibration=windows(2))
    model = accelerate.cpu_offload(uneven_model(), torch.device("cpu"))
    tb.quantize_model(model, "int4", calibration=windows(2), **INT4)
    assert divergence(model, expected) == 0


def test_an_interruption_leaves_the_model_as_it_was(monkeypatch):
    model, quantize, calls = uneven_model().train(), Compensator.quantize, []
    before = {m: (dict(vars(m)), dict(m._parameters)) for m in model.modules()}

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return quantize(*arguments)

    monkeypatch.setattr(Compensator, "quantize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tb.quantize_model(model, "int4", calibration="auto", calibration_tokens=128)
    for module in model.modules():
        attributes, parameters = before[module]
        assert {k: id(v) for k, v in vars(module).items()} == {
            k: id(v) for k, v in attributes.items()
        }
        assert all(module._parameters[name] is value for name, value in parameters.items())
    assert divergence(model.eval(), uneven_model()) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "at least one batch"),
        ({"calibration": torch.zeros(0, 8, dtype=torch.long)}, "at least one batch"),
        ({"calibration": ["w1 w2", " "]}, "at least 128 tokens, got 2"),
        ({"calibration": "absent.txt"}, "cannot read the text 'absent.txt'"),
        ({"calibration": [3.0]}, "Got a float"),
        ({"calibration": [torch.tensor([[1000]])]}, "cannot run a batch"),
        ({"calibration": [{"inputs_embeds": torch.full((1, 4, 128), torch.inf)}]}, "not finite"),
        ({"calibration": "auto", "calibration_tokens": 3}, "integer from 128"),
        ({"calibration": "auto", "calibration_device": "tpu"}, "must be one of cpu"),
        ({"calibration": "auto", "static_activations": True}, "needs FP8, int8 or nvfp4"),
        ({"seed": 3}, "seed needs calibration"),
    ],
)
def test_refusals(folder, options, message):
    model = from_pretrained(folder)
    if "calibration" in options:
        options = {"calibration_device": "cpu"} | options
    with pytest.raises(ValueError, match=f"tightbit.quantize_model: .*{message}"):
        tb.quantize_model(model, "int4", **options)
    assert not layers_of(model)


def test_only_a_language_model_writes_text():
    with pytest.raises(ValueError, match="only a causal language model"):
        quantized(tiny("vit"), calibration="auto")
    with pytest.raises(ValueError, match="names no tokenizer"):
        quantized(uneven_model(), calibration=["some text"])
