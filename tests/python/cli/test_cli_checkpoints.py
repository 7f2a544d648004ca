"""`tightbit quantize`, `inspect` and `generate`."""

import json
import os
import signal

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import FIRST, edit_tensors, stored_tensors
from support.cli_runner import refusal, run, run_json
from tightbit._core import rows
from tightbit.checkpoints import _convert


@pytest.fixture
def source(tmp_path):
    """In several files, which split the layers that share a global scale."""
    folder = tmp_path / "source"
    samples.tiny_model(attention_bias=True).bfloat16().save_pretrained(
        folder, max_shard_size="60kB"
    )
    samples.tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("nvfp4", {}),
        (
            "NVFP4:absmax --skip k_proj,layers.1",
            {"scale_rule": "absmax", "skip": ["k_proj", "layers.1"]},
        ),
        ("int4 --zero-points", {"block": (1, 64), "symmetric": False}),
        ("int8 --activations int8 --include-head", {"activations": "int8", "include_head": True}),
        ("fp8_e4m3 --block 48x128", {"block": (48, 128)}),
        ("mxfp4", {}),
        ("fp8_e5m2", {}),
        ("q4_0 --include-embeddings", {"include_embeddings": True}),
    ],
)
def test_quantize_writes_what_quantize_model_and_save_do(
    source, device, monkeypatch, arguments, options
):
    monkeypatch.setattr(rows, "_VALUES_A_STEP", 1000)
    streamed, saved = source.with_name("streamed"), source.with_name("saved")
    report = run_json(
        "quantize", source, "-o", streamed, "--device", device, "--format", *arguments.split()
    )
    original, model = (
        tb.load(source),
        tb.quantize_model(tb.load(source), report["format"], **options),
    )
    tb.save(model, saved)
    samples.assert_same_files(streamed, saved)
    assert len({samples.config_in(each)["tie_word_embeddings"] for each in (streamed, saved)}) == 1
    assert (streamed / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert report["bytes"] == sum(tensor.nbytes for tensor in stored_tensors(streamed).values())
    for name, w in samples.quantized_weights(tb.load(streamed)).items():
        # A head that is tied to a quantized table is not stored.
        name = name if name in report["errors"] else "model.embed_tokens"
        values = original.get_submodule(name).weight.detach().double()
        error = (w.dequantize() - values).norm() / values.norm()
        assert report["errors"][name] == pytest.approx(error.item(), rel=1e-4)


def test_quantize_reports_and_overwrites_only_by_force(source):
    command = ("quantize", source, "--format", "int8", "--output", source.with_name("out"))
    status, out, _ = run(*command)
    assert status == 0 and "Size: " in out and "Worst layers" in out and "_proj" in out
    assert "Left in floats" in out and "embed_tokens" in out
    assert "is not empty: --force" in refusal(*command)
    assert run(*command, "--force")[0] == 0
    assert "the model's own folder" in refusal(*command[:-1], source, "--force")
    again = ("quantize", command[-1], "--format", "int8", "-o", source.with_name("again"))
    assert "quantized already" in refusal(*again)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("int4 -o model.gguf", "a GGUF file cannot hold int4"),
        ("int3", "--format takes fp8_e4m3"),
        ("int4:best", "scale rule"),
        ("nvfp4 --block row", "--block must be 1x16"),
        ("nvfp4 --zero-points", "needs int8 or int4"),
        ("nvfp4 --activations nvfp4", "with nvfp4, --activations takes none"),
        ("int4 --block 1x128", "down_proj' has rows of 192 values"),
        ("int8 --skip nothing", "must match a module"),
        ("int8 --skip layers", "no layer left"),
    ],
)
def test_quantize_refuses_before_any_work(source, monkeypatch, arguments, expected):
    monkeypatch.delattr(_convert.Conversion, "run")
    output = source.with_name("out")
    assert expected in refusal("quantize", source, "-o", output, "--format", *arguments.split())


def test_quantize_leaves_nothing_when_it_fails_or_is_stopped(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    samples.tiny_model().save_pretrained(tmp_path / "source")
    command = ("quantize", tmp_path / "source", "--format", "nvfp4", "-o", tmp_path / "out")
    edit_tensors(tmp_path / "source", {f"{FIRST}.weight": lambda w: w / 0})
    assert f"'{FIRST}.weight' holds values that are not finite" in refusal(*command)
    monkeypatch.setattr(_convert, "_relative_error", interrupt)
    assert run(*command)[0] == 130
    monkeypatch.setattr(_convert, "_relative_error", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run(*command)
    assert os.listdir(tmp_path) == ["source"]


def test_inspect_counts(tmp_path):
    expanded = samples.write(tmp_path, "mxfp4")
    report = run_json("inspect", tmp_path)
    assert report["method"] == "compressed-tensors" and report["warnings"] == []
    assert report["total"]["weights"] == expanded.num_parameters()
    assert report["total"]["bytes"] == sum(t.nbytes for t in stored_tensors(tmp_path).values())
    bits = {kind["format"]: kind["bits_per_weight"] for kind in report["formats"]}
    assert bits == {"mxfp4": 4.25, "float32": 32}
    status, out, _ = run("inspect", tmp_path, "--tensors")
    assert status == 0 and "4.25" in out and "model.norm.weight" in out and "No suspicious" in out


@pytest.mark.parametrize(
    ("convention", "part", "change", "expected"),
    [
        ("nvfp4", "weight_global_scale", torch.reciprocal, "stored as its reciprocal"),
        ("nvfp4", "weight_global_scale", torch.clone, "engines fuse"),
        ("deepseek", "weight_scale_inv", torch.reciprocal, "stored as its reciprocal"),
        ("w8a8", "weight_scale", torch.ones_like, "all its scales are 1"),
        ("w8a8", "weight_scale", torch.zeros_like, "all its values are zero"),
        ("awq", "scales", lambda s: s * (torch.arange(128) > 0), "4 of its 512 scales are zero"),
        ("fp8", "weight", lambda w: (w.float() * torch.nan).to(w.dtype), "not finite"),
    ],
)
def test_inspect_finds_suspicious_scales(tmp_path, convention, part, change, expected):
    samples.write(tmp_path, convention, samples.tiny_model(num_hidden_layers=1))
    edit_tensors(tmp_path, {f"{FIRST}.{part}": change})
    warnings = run_json("inspect", tmp_path)["warnings"]
    assert any("layers.0.self_attn" in warning and expected in warning for warning in warnings)


def test_inspect_prints_names_as_plain_text(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "\x1b[2J"}))
    samples.save_file({"[red]\x1b[31m\u202e": torch.ones(2)}, tmp_path / "model.safetensors")
    status, out, _ = run("inspect", tmp_path, "--tensors")
    assert status == 0 and r"[red]\x1b[31m\u202e" in out and "cannot be loaded" in out
    assert out.replace("\n", "").isprintable()


def test_generate(tmp_path, device):
    expanded, tokenizer = samples.write(tmp_path, "awq"), samples.tiny_tokenizer()
    tokenizer.chat_template = "w7 {{ messages[0].content }} w8"
    tokenizer.save_pretrained(tmp_path)

    def expected(prompt):
        ids = torch.tensor([tokenizer.encode(prompt)])
        answer = expanded.generate(ids, max_new_tokens=5)[0, ids.shape[1] :]
        return tokenizer.decode(answer, skip_special_tokens=True)

    command = ("generate", tmp_path, "w1 w2", "--activations", "none", "--device", device)
    status, out, err = run(*command, "--tokens", 5)
    assert (status, out) == (0, expected("w7 w1 w2 w8") + "\n") and "5 tokens at" in err
    assert run_json(*command, "--tokens", 5, "--raw")["text"] == expected("w1 w2")
    assert run_json(*command)["tokens"] == 64 - 4
    drawn = [run_json(*command, "--tokens", 9, "--temperature", 2, "--seed", s) for s in (1, 1, 2)]
    assert drawn[0]["text"] == drawn[1]["text"] != drawn[2]["text"]


def test_generate_refusals(source):
    assert "the prompt is empty" in refusal("generate", source, "")
    assert "reads 64 at most" in refusal("generate", source, "w1 " * 64)
    assert "--activations takes" in refusal("generate", source, "w1", "--activations", "q4_0")
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal("generate", source, "w1")
