"""`tightbit quantize --calibration`, and the same from `TightbitConfig`."""

import pytest
import torch

import tightbit as tb
from support.calibration import divergence, save_uneven_model, text_of, windows
from support.checkpoint_samples import (
    assert_same_files,
    assert_same_layers,
    assert_same_logits,
    assert_same_weights,
    config_in,
    from_pretrained,
    stored_tensors,
    tiny_tokenizer,
)
from support.cli_runner import refusal, run, run_json
from support.mixture_samples import mixture

gguf = pytest.importorskip("gguf")

CPU = ("--device", "cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_uneven_model(tmp_path_factory.mktemp("uneven"))


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(text_of(windows(8)))
    return path


def write_importance(path, table):
    """As llama-imatrix does."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, sums in table.items():
        writer.add_tensor(f"{name}.weight.in_sum2", sums.numpy())
        writer.add_tensor(f"{name}.weight.counts", torch.ones(1, 1).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("source", ["auto", "text"])
def test_every_way_in_gives_the_same_bytes(folder, text, tmp_path, source, device):
    given = "auto" if source == "auto" else text
    command = ("quantize", folder, "--format", "nvfp4", "--device", device)
    command += ("--calibration", given, "--calibration-tokens", 256)
    assert run_json(*command, "-o", tmp_path / "a")["calibration"] == str(given)
    status, out, err = run(*command, "-o", tmp_path / "b")
    assert (status, err) == (0, "") and "calibrated" in out
    assert_same_files(tmp_path / "a", tmp_path / "b")
    options = {"calibration": given, "calibration_tokens": 256, "calibration_device": device}
    expected = tb.quantize_model(from_pretrained(folder), "nvfp4", **options)
    assert_same_layers(tb.load(tmp_path / "a", device="cpu"), expected)
    config = tb.TightbitConfig("nvfp4", **options)
    assert_same_layers(from_pretrained(folder, quantization_config=config), expected)


def test_experts_from_a_checkpoint(text, tmp_path):
    mixture("qwen3_moe").save_pretrained(source := tmp_path / "floats")
    tiny_tokenizer().save_pretrained(source)
    run_json(
        "quantize", source, "--format", "int8", "--calibration", text, "-o", tmp_path / "q", *CPU
    )
    options = {"calibration": text, "calibration_device": "cpu"}
    expected = tb.quantize_model(from_pretrained(source), "int8", **options)
    assert_same_layers(tb.load(tmp_path / "q", device="cpu"), expected)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "int8"])
def test_compressed_tensors_reads_the_same_model(folder, text, tmp_path, format):
    pytest.importorskip("compressed_tensors")
    output = tmp_path / "q"
    run_json("quantize", folder, "--format", format, "--calibration", text, "-o", output, *CPU)
    ours = tb.load(output, device="cpu", activations=None)
    # It expands NVFP4 to bfloat16, whatever the model's dtype.
    is_narrow = format == "nvfp4"
    stock = from_pretrained(output, dtype=torch.bfloat16 if is_narrow else torch.float32)
    assert_same_logits(stock, ours, share=0.1 if is_narrow else 1e-4)
    assert_same_weights(ours, stock, step=2**-7 if is_narrow else 2**-21)


def test_nvfp4_activations_get_their_global_scales(folder, text, tmp_path):
    command = ("quantize", folder, "--format", "nvfp4", "--activations", "nvfp4", *CPU)
    assert "--activations" in refusal(*command, "-o", tmp_path / "q")
    run_json(*command, "--calibration", text, "-o", tmp_path / "q")
    (group,) = config_in(tmp_path / "q")["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] == "local"
    options = {"activations": "nvfp4", "calibration": text, "calibration_device": "cpu"}
    tb.save(tb.quantize_model(from_pretrained(folder), "nvfp4", **options), tmp_path / "saved")
    ours, theirs = (
        {k: float(v) for k, v in stored_tensors(tmp_path / name).items() if "input_global" in k}
        for name in ("q", "saved")
    )
    assert ours == theirs and len(ours) == 14 and len({*ours.values()}) == 8


def test_an_importance_matrix(folder, tmp_path):
    model, table = from_pretrained(folder), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(
                lambda _, args, name=name: table.update(
                    {names.get_name(name): args[0].detach().square().sum((0, 1))[None]}
                )
            )
    model(windows())
    matrix = write_importance(tmp_path / "imatrix.dat", table)
    command = ("quantize", folder, "--format", "q4_0", *CPU)
    run_json(*command, "-o", tmp_path / "plain")
    run_json(*command, "-o", tmp_path / "weighted", "--calibration", matrix)
    plain, weighted = (
        divergence(tb.load(tmp_path / name, device="cpu", activations=None), model)
        for name in ("plain", "weighted")
    )
    assert weighted < 0.8 * plain

    write_importance(matrix, {"blk.0.attn_q": torch.ones(1, 128)})
    status, _, err = run(*command, "-o", tmp_path / "partial", "--calibration", matrix)
    assert status == 0 and "nothing on 13 of 14 layers" in err
    for table, message in (
        ({"blk.0.attn_q": torch.ones(1, 64)}, "of another model"),
        ({"blk.9.attn_q": torch.ones(1, 128)}, "none of the layers"),
        ({"blk.0.attn_q": -torch.ones(1, 128)}, "negative or not finite"),
        ({}, "not an importance matrix"),
    ):
        write_importance(matrix, table)
        assert message in refusal(*command, "-o", tmp_path / "bad", "--calibration", matrix)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"w1 w2", "at least 128 tokens, got 2"),
        ("a.txt", b"caf\xe9 au lait", "save it as UTF-8"),
        ("a.json", b"[]", "named .jsonl"),
        ("a.jsonl", b'{"text": "w1"}\n{"text"', "line 2 of"),
        ("a.jsonl", b'\n{"body": "w1"}', "line 2 of"),
        ("a.dat", b"\x02\0\0\0\x13\0\0\0", "old format"),
        ("a.gguf", b"GGUF\x03\0\0\0\x01", "not an importance matrix"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_written(folder, tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    command = ("quantize", folder, "--format", "int4", "--calibration", path, *CPU)
    assert message in refusal(*command, "-o", tmp_path / "q")
    assert list(tmp_path.iterdir()) == [path]


def test_options_that_need_calibration(folder, tmp_path):
    line = refusal("quantize", folder, "--format", "int8", "--seed", 2, "-o", tmp_path / "q")
    assert line == "tightbit: --seed needs --calibration"
    with pytest.raises(TypeError, match="Give batches to quantize_model"):
        tb.TightbitConfig("int4", calibration=windows())
