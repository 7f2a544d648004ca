"""A saved folder has all its original's files and names, and saving removes nothing else."""

import itertools
import json
import os
import signal

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support import gguf_samples
from support.checkpoint_samples import (
    assert_same_logits,
    from_pretrained,
    load_as,
    stored_tensors,
    transformers,
)
from support.child_process import run_python
from support.cli_runner import run_json
from support.round_trip import float_names, stored_names
from tightbit.checkpoints import _commit, _output, _save

SAVED_FILES = {"config.json", "generation_config.json", "model.safetensors"}


def quantized(format="int8"):
    torch.manual_seed(0)
    return tb.quantize_model(samples.tiny_model(), format)


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def format_in(folder):
    return tb.load(folder).get_submodule(samples.FIRST).weight.format


def test_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_save, "SHARD_BYTES", 10**5)
    model, first, second = quantized(), tmp_path / "deep" / "first", tmp_path / "second"
    tb.save(model, first, tokenizer=samples.tiny_tokenizer())
    assert len(list(first.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert len({path.stat().st_mode for path in first.iterdir()}) == 1
    tb.save(tb.load(first), second)
    assert sorted(os.listdir(first)) == sorted(os.listdir(second))
    assert transformers.AutoTokenizer.from_pretrained(second).tokenize("w3") == ["w3"]
    assert_same_logits(tb.load(second), model, share=0)


WRITERS = {
    "save": lambda source, out: tb.save(tb.quantize_model(tb.load(source), "int8"), out),
    "save_pretrained": lambda source, out: load_as(source, "int8").save_pretrained(out),
    "command": lambda source, out: run_json("quantize", source, "--format", "int8", "-o", out),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_companion_file_is_kept_and_no_other_weights(tmp_path, writer):
    source, out = tmp_path / "source", tmp_path / "out"
    samples.tiny_model().save_pretrained(source, max_shard_size="300kB")
    tokenizer = samples.tiny_tokenizer()
    tokenizer.chat_template = {"default": "w1", "tool_use": "w2"}
    tokenizer.save_pretrained(source)
    (source / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    kept = ["spiece.model", "tekken.json", "preprocessor_config.json", "LICENSE", "voices/a.npy"]
    kept += ["2_Dense/config.json", "2_Dense/model.safetensors"]
    others = ["pytorch_model.bin", "model.onnx", "onnx/config.json", ".git/HEAD", "optimizer.pt"]
    others += ["int4/model.safetensors", "int4/config.json", "consolidated.safetensors"]
    others += ["model.pt", "trainer_state.json", "training_args.bin", "global_step5/states.pt"]
    for name in (*kept, *others):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    WRITERS[writer](source, out)
    before, after = files_in(source), files_in(out)
    assert "additional_chat_templates/tool_use.jinja" in before
    companions = {
        name for name in before if not name.startswith(("model-", "model.s", "config", "gen"))
    }
    assert {n: before[n] for n in companions - {*others}}.items() <= after.items()
    assert after.keys().isdisjoint(others)
    assert format_in(out) == "int8"


@pytest.mark.parametrize("writer", WRITERS)
def test_tensors_keep_their_names_and_unused_parts_are_carried(tmp_path, writer, recwarn):
    """As GPT-2's own files, these lack the prefix of the base model."""
    source, out = tmp_path / "source", tmp_path / "out"
    samples.tiny_model().save_pretrained(source)
    state = {name.removeprefix("model."): t for name, t in stored_tensors(source).items()}
    state["mtp.fc.weight"] = torch.randn(4, 4)
    samples.save_file(state, source / "model.safetensors")
    WRITERS[writer](source, out)
    assert float_names(out) == stored_names(source)
    assert stored_tensors(out)["mtp.fc.weight"].equal(state["mtp.fc.weight"])
    assert "mtp.fc" in samples.config_in(out)["quantization_config"]["ignore"]
    with pytest.warns(UserWarning, match="has no place for 'mtp.fc.weight'"):
        assert format_in(out) == "int8"


def test_a_gguf_model_is_saved_with_its_tokenizer(tmp_path):
    gguf_samples.write(tmp_path / "model.gguf", gguf_samples.wide_model())
    model = tb.load(tmp_path / "model.gguf")
    tb.save(model, tmp_path / "out")
    assert_same_logits(tb.load(tmp_path / "out"), model, share=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").tokenize("abA") == [
        "ab",
        "A",
    ]
    size = (tmp_path / "out" / "model.safetensors").stat().st_size
    assert size < 1.05 * (tmp_path / "model.gguf").stat().st_size


def test_only_force_replaces_a_checkpoint_and_it_keeps_other_files(tmp_path):
    folder, floats = tmp_path / "model", samples.tiny_model()
    floats.save_pretrained(folder, max_shard_size="200kB", variant="ema")
    (folder / "notes").mkdir()
    for name in ("notes/todo.txt", "model_backup.safetensors", "models.safetensors", "recipe.yaml"):
        (folder / name).write_text("keep")
    others = {name: data for name, data in files_in(folder).items() if "config" not in name}
    floats.save_pretrained(tmp_path / "plain", max_shard_size="200kB")
    for path in (tmp_path / "plain").iterdir():
        path.rename(folder / path.name)
    with pytest.raises(ValueError, match="is not empty: force=True"):
        tb.save(quantized(), folder)
    tb.save(quantized(), folder, force=True)
    after = files_in(folder)
    assert others.items() <= after.items()
    assert after.keys() - others.keys() == SAVED_FILES


@pytest.mark.parametrize("load", [tb.load, from_pretrained])
def test_the_original_floats_are_never_overwritten(tmp_path, load):
    samples.tiny_model().save_pretrained(tmp_path / "source")
    (tmp_path / "link").symlink_to("source")
    model, before = (
        tb.quantize_model(load(tmp_path / "source"), "int8"),
        files_in(tmp_path / "source"),
    )
    for save in (lambda to: tb.save(model, to, force=True), model.save_pretrained):
        with pytest.raises(ValueError, match="holds the model's original floats"):
            save(tmp_path / "link")
    assert files_in(tmp_path / "source") == before
    tb.save(model, tmp_path / "out")
    tb.save(tb.load(tmp_path / "out"), tmp_path / "out", force=True)
    assert_same_logits(tb.load(tmp_path / "out"), model, share=0)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_changes_nothing(tmp_path, monkeypatch, error):
    def fail(*arguments):
        raise error

    tb.save(quantized(), tmp_path / "old")
    before = files_in(tmp_path)
    monkeypatch.setattr(_output.Output, "finish", fail)
    for name in ("new", "old"):
        with pytest.raises(ValueError if isinstance(error, OSError) else KeyboardInterrupt):
            tb.save(quantized("nvfp4"), tmp_path / name, force=True)
    assert os.listdir(tmp_path) == ["old"] and files_in(tmp_path) == before


KILLED_SAVES = """
import itertools, pathlib, shutil, signal
from tightbit.checkpoints import _save
torch.set_num_threads(1)
root = pathlib.Path(os.environ["ROOT"])
model, _save.SHARD_BYTES = tb.load(root / "new"), int(os.environ["SHARD"])
for step in itertools.count():
    folder = shutil.copytree(root / "old", root / "tries" / str(step))
    if os.fork() == 0:
        count = itertools.count()
        def audit(event, arguments):
            is_change = event in ("os.rename", "os.remove", "os.link", "os.rmdir")
            if is_change and next(count) == step:
                os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        sys.addaudithook(audit)
        tb.save(model, folder, force=True)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.parametrize(
    ("number", "shard_bytes"),
    [(signal.SIGKILL, 10**9), (signal.SIGKILL, 10**5), (signal.SIGTERM, 10**9)],
)
def test_a_save_that_is_killed_leaves_the_old_checkpoint_or_the_new(tmp_path, number, shard_bytes):
    """It is killed before each change to the folder in turn."""
    models = {"int8": quantized(), "mxfp4": quantized("mxfp4")}
    models["int8"].save_pretrained(tmp_path / "old", max_shard_size="200kB")
    tb.save(models["mxfp4"], tmp_path / "new")
    run_python(KILLED_SAVES, ROOT=str(tmp_path), SHARD=str(shard_bytes), SIGNAL=str(int(number)))
    found = []
    for folder in sorted((tmp_path / "tries").iterdir(), key=lambda path: int(path.name)):
        found.append(format_in(folder))
        loaded = load_as(folder)
        assert_same_logits(loaded, models[found[-1]], share=0)
        tb.save(models["int8"], folder, force=True)
        assert set(os.listdir(folder)) == SAVED_FILES
    assert [format for format, _ in itertools.groupby(found)] == ["int8", "mxfp4"]
    assert found.count("mxfp4") > 5


def test_every_file_is_flushed_before_it_takes_its_place(tmp_path, monkeypatch):
    def flush(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)

    flushed = set()
    monkeypatch.setattr(os, "fsync", flush)
    for force in (False, True):
        flushed.clear()
        tb.save(quantized(), tmp_path / "out", force=force)
        assert {
            path.stat().st_ino for path in (tmp_path / "out", *tmp_path.glob("out/*"))
        } <= flushed


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    tb.save(quantized(), tmp_path)
    assert format_in(tmp_path) == "int8" and len(os.listdir(tmp_path)) == 3


def quantized_from(folder, **options):
    return tb.quantize_model(from_pretrained(folder, **options), "int8")


def test_the_original_is_known_though_its_name_does_not_lead_to_it(tmp_path):
    samples.tiny_model().save_pretrained(tmp_path / "root" / "inner")
    model = quantized_from(tmp_path / "root", subfolder="inner")
    moved = (tmp_path / "root").rename(tmp_path / "moved") / "inner"
    for part in (model, model.model):
        with pytest.raises(ValueError, match="holds the model's original floats"):
            part.save_pretrained(moved)
    samples.tiny_model(initializer_range=0.5).save_pretrained(tmp_path / "other")
    with pytest.warns(UserWarning, match="no tokenizer or other file of the source is saved"):
        model.save_pretrained(tmp_path / "other")
    assert format_in(tmp_path / "other") == "int8"


def test_the_source_stays_when_the_working_directory_changes(tmp_path, monkeypatch):
    for name in "ab":
        samples.tiny_model().save_pretrained(tmp_path / name)
        (tmp_path / name / "LICENSE").write_text(name)
    monkeypatch.chdir(tmp_path / "a")
    model = quantized_from(".")
    monkeypatch.chdir(tmp_path / "b")
    tb.save(model, "../out")
    assert (tmp_path / "out" / "LICENSE").read_text() == "a"


def test_links_in_the_source_and_a_model_card_in_the_target(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    samples.tiny_model().save_pretrained(source)
    for name in ("templates/tool_use.jinja", "source/README.md", "out/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (source / "additional_chat_templates").symlink_to("../templates")
    (source / "latest").symlink_to("nowhere")
    tb.save(quantized_from(source), out, force=True)
    assert (out / "additional_chat_templates" / "tool_use.jinja").is_file()
    assert (out / "README.md").read_text() == "out/README.md"


def test_the_files_of_a_hub_model_come_from_its_own_cache(tmp_path):
    repository, commit = tmp_path / "cache" / "models--owner--name", "0" * 40
    samples.tiny_model().save_pretrained(repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "LICENSE").write_text("terms")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    code = f"""
        import transformers
        config = tb.TightbitConfig("int8")
        transformers.AutoModelForCausalLM.from_pretrained(
            "owner/name", cache_dir="{tmp_path}/cache", quantization_config=config
        ).save_pretrained("{tmp_path}/out")
    """
    run_python(code, HF_HUB_OFFLINE="1")
    assert (tmp_path / "out" / "LICENSE").read_text() == "terms"


def test_another_save_may_clear_a_staging_folder_before_it_is_locked(tmp_path, monkeypatch):
    def locked(*arguments, **options):
        monkeypatch.undo()
        _commit._clear_leftovers(tmp_path)
        assert not os.listdir(tmp_path)
        return _commit._locked(*arguments, **options)

    monkeypatch.setattr(_commit, "_locked", locked)
    tb.save(quantized(), tmp_path / "out")
    assert format_in(tmp_path / "out") == "int8"


@pytest.mark.parametrize("is_first", [False, True])
def test_an_image_processor_that_is_saved_beside_it_wins(tmp_path, is_first):
    source, out, kind = tmp_path / "source", tmp_path / "out", transformers.CLIPImageProcessorPil
    samples.tiny_model().save_pretrained(source)
    transformers.CLIPProcessor(kind(size=48), transformers.CLIPTokenizer()).save_pretrained(source)
    model = quantized_from(source)
    model.save_pretrained(tmp_path / "alone")
    assert kind.from_pretrained(tmp_path / "alone").size["shortest_edge"] == 48
    for part in (kind(size=100), model) if is_first else (model, kind(size=100)):
        part.save_pretrained(out)
    assert kind.from_pretrained(out).size["shortest_edge"] == 100
