"""`tightbit compare`, on tiny random models and once on the default model."""

import codecs
import json
import shlex
import shutil
import sys

import pytest
import torch

import tightbit as tb
from support.checkpoint_samples import from_pretrained, set_config, stored_tensors
from support.child_process import run_program
from support.cli_runner import refusal, run, run_json
from tightbit.cli._compare import command, measure
from tightbit.cli._compare.command import SHORTLIST
from tightbit.cli._compare.text import read_text
from tightbit.cli._compare.verdict import Row, Verdict, recommend

transformers = pytest.importorskip("transformers")

TEXT = "The café opened at six.\nNobody came until nine.\n\nThen it rained for a week. " * 2
CONTEXT = 64
CPU = ("--device", "cpu")


def save_model(folder, config):
    """With a tokenizer that has one token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.1,
    )
    return save_model(tmp_path_factory.mktemp("llama"), config)


@pytest.fixture
def folder(llama, tmp_path):
    """A copy to damage."""
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(measure, "SPEED_RUNS", 1)
    monkeypatch.setattr(measure, "_DECODED_TOKENS", 2)
    monkeypatch.setattr(measure, "_PROMPT_TOKENS", 8)


@torch.no_grad()
def expected_figures(folder, format):
    """Perplexity from the model's own loss, and torch's divergence."""
    original, model = (from_pretrained(folder) for _ in range(2))
    if format != "original":
        format, _, rule = format.partition(":")
        tb.quantize_model(model, format, scale_rule=rule or None)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT.strip())])
    loss = divergence = count = 0
    for window in ids.split(CONTEXT, dim=1):
        out, scored = model(window, labels=window), window.shape[1] - 1
        log_q, log_p = (o.logits[0, :-1].double().log_softmax(-1) for o in (out, original(window)))
        divergence += torch.nn.functional.kl_div(log_q, log_p, reduction="sum", log_target=True)
        loss, count = loss + out.loss * scored, count + scored
    return float((loss / count).exp()), float(divergence / count), count


def test_figures_match_an_independent_computation(llama, text):
    formats = ["fp8_e5m2", "int8", "nvfp4", "nvfp4:absmax"]
    result = run_json("compare", llama, *CPU, "--text", text, "--formats", ",".join(formats))
    assert [row["format"] for row in result["rows"]] == ["original", *formats]
    for row in result["rows"]:
        perplexity, divergence, count = expected_figures(llama, row["format"])
        assert row["perplexity"] == pytest.approx(perplexity, rel=1e-5)
        assert row["kl_divergence"] == pytest.approx(divergence, rel=1e-2)
        assert result["scored_tokens"] == count
    original, *others = result["rows"]
    assert all(row["size_bytes"] < original["size_bytes"] for row in others)


def test_logits_that_are_not_kept_give_the_same_figures(llama, text, monkeypatch):
    def figures():
        row = run_json("compare", llama, *CPU, "--text", text, "--formats", "int8")["rows"][1]
        return row["perplexity"], row["kl_divergence"]

    kept = figures()
    monkeypatch.setattr(measure, "size_in_bytes", lambda model: 0)
    assert figures() == kept


def test_table_and_plot(llama, tmp_path, device):
    plot = tmp_path / "formats.svg"
    status, out, err = run("compare", llama, "--device", device, "--tokens", 100, "--plot", plot)
    assert (status, err) == (0, "")
    firsts = [line.split()[0] for line in out.splitlines() if line.strip()]
    start = firsts.index("original")
    assert firsts[start : start + len(SHORTLIST) + 1] == ["original", *SHORTLIST]
    assert "q4_k needs K to be a multiple of 256" in out
    assert firsts[-1] == "Keep" or firsts[-2:] == ["Use", "tightbit"]
    assert "<svg" in plot.read_text(encoding="utf-8")


def test_calibrated_and_mixed_rows_and_the_command_for_each(llama, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scoring = ("compare", llama, *CPU, "--text", text, "--activations", "none")
    options = ("--formats", "int8,nvfp4", "--bits", "6", "--calibration", "auto")
    for name in ("nvfp4+cal", "mixed@6"):
        monkeypatch.setattr(command, "recommend", lambda *_, name=name: Verdict(name, "Use it."))
        result = run_json(*scoring, *options, "--calibration-tokens", 256, "--plot", "a.svg")
        rows = {row["format"]: row["kl_divergence"] for row in result["rows"]}
        assert list(rows) == ["original", "int8", "nvfp4", "nvfp4+cal", "mixed@6"]
        _, *arguments = shlex.split(result["recommendation"]["command"])
        run_json(*arguments, *CPU)
        stored = run_json(*scoring, "--checkpoint", arguments[-1])["rows"][1]
        assert stored["kl_divergence"] == pytest.approx(rows[name], rel=1e-4)


def test_it_does_not_score_what_it_calibrated_on(llama, text, tmp_path):
    (other := tmp_path / "other.txt").write_text("A preface of some length.\n" + TEXT, "utf-16")
    arguments = ("compare", llama, *CPU, "--formats", "int4", "--calibration", other)
    assert "is in the calibration text" in refusal(*arguments, "--text", text)
    assert run_json(*arguments, "--tokens", 64)["rows"][-1]["format"] == "int4+cal"
    assert "positive numbers" in refusal("compare", llama, "--bits", "4.8,x")


def test_all_formats(llama):
    rows = run_json("compare", llama, *CPU, "--tokens", 20, "--formats", "all")["rows"]
    assert [row["format"] for row in rows] == ["original", *tb.formats()]
    fallbacks = {row["format"]: row["fallback"] for row in rows}
    assert fallbacks["q4_0"] is None and "q8_0 for 7 of 7 layers" in fallbacks["q6_k"]


def test_the_shortlist_leaves_out_formats_that_do_not_fit(tmp_path, text):
    config = transformers.GPT2Config(vocab_size=257, n_embd=24, n_layer=1, n_head=2, n_positions=32)
    command = ("compare", save_model(tmp_path / "gpt2", config), *CPU, "--text", text)
    formats = [row["format"] for row in run_json(*command)["rows"]]
    assert formats == ["original", "int8", "fp8_e4m3", "int4:mse"]
    asked = json.dumps(run_json(*command, "--formats", "nvfp4"))
    assert "multiple of 16, so it falls back to floats for 3 of 4 layers" in asked


@pytest.mark.parametrize(("option", "used"), [("none", "bfloat16"), ("fp8_e4m3", "fp8_e4m3")])
def test_activations_and_dtype_on_conv1d_layers(tmp_path, text, option, used):
    config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=1, n_head=2, n_positions=32)
    options = ("--formats", "int8", "--activations", option, "--dtype", "bfloat16")
    result = run_json("compare", save_model(tmp_path / "gpt2", config), "--text", text, *options)
    assert result["dtype"] == "bfloat16" and result["rows"][1]["activations"] == [used]


def test_a_cached_model_without_an_index_is_read_offline(llama, tmp_path):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    snapshot = shutil.copytree(llama, repository / "snapshots" / commit)
    assert [path.name for path in snapshot.glob("model.*")] == ["model.safetensors"]
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    # The hub's client reads these variables as it is imported.
    command = (sys.executable, "-m", "tightbit", "compare", "owner/name", *CPU)
    options = ("--tokens", "20", "--formats", "int8", "--json")
    child = run_program(*command, *options, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert [row["format"] for row in json.loads(child.stdout)["rows"]] == ["original", "int8"]


def test_the_default_model():
    status, out, err = run("compare", *CPU, "--tokens", 256, "--formats", "int8,fp8_e4m3", "--json")
    if "Hugging Face gave" in err:
        pytest.skip(f"needs the default model: {err}")
    assert status == 0, err
    original, *others = json.loads(out)["rows"]
    assert 5 < original["perplexity"] < 60
    for row in others:
        assert row["perplexity"] == pytest.approx(original["perplexity"], rel=0.05)
        assert 0 < row["kl_divergence"] < 0.05


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(text, mark, encoding, ending):
    text.write_bytes(mark + (TEXT + "\n").replace("\n", ending).encode(encoding))
    for characters in (*range(1, 30), 1000):
        assert read_text(text, characters) == TEXT[:characters].strip()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b" \r\n", "is empty"),
        (b"a", "at least 2 tokens"),
        ("one\ncafé au lait".encode("cp1252"), "not UTF-8 at line 2 (byte 0xe9)"),
        (bytes(100), "binary data"),
    ],
)
def test_bad_text(llama, text, content, expected):
    text.write_bytes(content)
    assert expected in refusal("compare", llama, "--text", text)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--formats int8,int7", "got 'int7'"),
        ("--formats nvfp4:best", "got 'best'"),
        ("--activations fp8", "got 'fp8'"),
        ("--dtype int8", "got 'int8'"),
        ("--tokens 1", "--tokens"),
        ("--device tpu", "got 'tpu'"),
        ("--text missing.txt", "cannot read the text 'missing.txt'"),
        ("--text .", "cannot read the text '.'"),
        ("--plot no/such/folder/formats.png", "cannot write the plot"),
        ("", "no folder './missing'"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options, expected):
    assert expected in refusal("compare", "./missing", *options.split())


def test_a_refused_run_leaves_plot_files_as_they_were(tmp_path):
    (tmp_path / "old.png").write_bytes(b"old")
    for name in ("old.png", "new.png"):
        refusal("compare", "./missing", "--plot", tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old.png": b"old"}


def test_a_checkpoint_scores_as_the_format_that_it_holds(llama, text, tmp_path):
    saved = tmp_path / "saved"
    run_json("quantize", llama, "--format", "nvfp4", "--output", saved, *CPU)
    options = ("--text", text, "--checkpoint", saved, *CPU)
    _, made, loaded = run_json("compare", llama, "--formats", "nvfp4", *options)["rows"]
    assert loaded["format"] == str(saved) and loaded["size_bytes"] == made["size_bytes"]
    assert loaded["kl_divergence"] == pytest.approx(made["kl_divergence"], rel=0.05)
    assert len(run_json("compare", llama, *options)["rows"]) == 2
    assert "--checkpoint" in refusal("compare", saved)

    config = transformers.AutoConfig.from_pretrained(llama, vocab_size=300)
    assert "another model" in refusal("compare", save_model(tmp_path / "other", config), *options)


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "tightbit[models]" in refusal("compare", llama)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "t5"}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized already"),
        ({"num_hidden_layers": 2}, "missing or of the wrong shape"),
        ({"intermediate_size": 96}, "missing or of the wrong shape"),
        ({"vocab_size": 100}, "which it lacks"),
        ({"transformers_weights": "adapter_model.bin"}, "only safetensors"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
    ],
)
def test_unsuitable_models(folder, changes, expected):
    set_config(folder, **changes)
    assert expected in refusal("compare", folder)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("config.json", "no file 'config.json'"),
        ("tokenizer*", "tokenizer"),
        ("model.*", "safetensors"),
    ],
)
def test_missing_files(folder, pattern, expected):
    for path in folder.glob(pattern):
        path.unlink()
    assert expected in refusal("compare", folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_files(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert "cannot load the model" in refusal("compare", folder)


@pytest.mark.parametrize("indexed", [False, True])
def test_pickles_are_not_read(folder, indexed):
    weights = from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    if indexed:
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "safetensors" in refusal("compare", folder)


def row(format, perplexity=10.0, divergence=0.01, prefill=100.0, decode=10.0):
    return Row(format, [], 100, perplexity, divergence, prefill, decode)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([row("a", decode=12), row("b", decode=20)], "b"),
        ([row("a"), row("b", decode=20, divergence=0.2)], "a"),
        ([row("a"), row("b", decode=20, perplexity=11)], "a"),
        ([row("a", decode=10.5), row("b", prefill=200)], "b"),
        ([row("a", decode=10.5), row("b", divergence=0.001)], "b"),
        ([row("a", decode=5)], "original"),
        ([row("a", perplexity=float("nan"))], "original"),
    ],
)
def test_recommendation(rows, expected):
    assert recommend(row("original"), rows).format == expected


def test_sizes_are_those_of_the_stored_model_whatever_it_runs_in(llama, tmp_path, text):
    floats, out = tmp_path / "floats", tmp_path / "out"
    shutil.copytree(llama, floats)
    from_pretrained(llama).bfloat16().save_pretrained(floats)
    run_json("quantize", floats, "--format", "int8", "-o", out)
    options = ("--formats", "int8", "--dtype", "float32", "--text", text)
    rows = run_json("compare", floats, *CPU, *options)["rows"]
    for row, folder in zip(rows, (floats, out), strict=True):
        stored = sum(tensor.nbytes for tensor in stored_tensors(folder).values())
        assert row["size_bytes"] == pytest.approx(stored, rel=0.05)
