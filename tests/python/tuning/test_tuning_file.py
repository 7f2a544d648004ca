"""The tuning file: where it is, who shares it, and what happens when it is bad."""

import fcntl
import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tightbit as tb
from support import DATA
from support.child_process import run_python
from support.tuning_support import force, slot
from tightbit._tuning import cache
from tightbit._tuning.cache import Slot, Winner

VERSION_1 = (DATA / "tuning-v1.json").read_text()
X = torch.ones(64, 1024)
W = tb.pack(tb.quantize(torch.ones(256, 1024), "int8", scale=1.0))
"""The operands of `work` in a child process."""


def restart():
    torch.ops.tightbit._clear_tuning()
    cache.load()


def write(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)


def entries(path):
    return json.loads(path.read_text())["entries"]


def version_1_from_here(**changes):
    """The stored file, as if this build had written its first entry on this device.

    The wording of a device and of a product belongs to a build, and not to the file's version.
    """
    document = json.loads(VERSION_1)
    device, product, _ = slot(X, W.unpack())
    document["entries"][0] |= {
        "build": cache.build(),
        "device": device,
        "product": product,
    } | changes
    return json.dumps(document, indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens(tuning_file, encoding):
    write(tuning_file, version_1_from_here().replace("\n", "\r\n").encode(encoding))
    restart()
    explanation = tb.explain(X, W.unpack())
    assert explanation.measured and explanation.generic


@pytest.mark.parametrize("field", ["build", "device"])
def test_other_builds_and_devices_are_not_used_but_are_kept(tuning_file, field):
    write(tuning_file, version_1_from_here(**{field: "another"}))
    before = entries(tuning_file)
    restart()
    assert not tb.explain(X, W.unpack()).measured
    force(X, W.unpack())
    assert entries(tuning_file)[:-1] == before


def test_a_later_process_uses_it_from_a_light_import_unless_it_is_off(tuning_file):
    force(X, W)
    code = f"""
        import threading
        torch.set_num_threads({torch.get_num_threads()})
        print(work().measured, torch.cuda.is_initialized(), threading.active_count())
        """
    assert run_python(code).stdout.strip() == "True False 1"
    assert run_python(code, TIGHTBIT_TUNING="off").stdout.strip() == "False False 1"


@pytest.mark.gpu
def test_gpu_entries_load_without_starting_cuda(tuning_file):
    force(X.cuda(), W.to("cuda"))
    result = run_python(
        """
        if os.fork() == 0:  # A child can use CUDA only if its parent has not started it.
            w = tb.pack(tb.quantize(torch.ones(256, 1024, device="cuda"), "int8", scale=1.0))
            print(tb.explain(torch.ones(64, 1024, device="cuda"), w).measured, flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert result.stdout.strip() == "True", result.stderr


def test_off_writes_nothing_but_tuning_lasts_for_the_process(tuning_file, monkeypatch):
    monkeypatch.setenv("TIGHTBIT_TUNING", "off")
    force(X, W)
    assert tb.explain(X, W).measured and not tuning_file.parent.exists()


def test_an_unknown_switch_is_named(tuning_file, monkeypatch):
    force(X, W)
    monkeypatch.setenv("TIGHTBIT_TUNING", "no")
    with pytest.warns(RuntimeWarning, match="TIGHTBIT_TUNING must be on or off, got 'no'"):
        restart()
    assert not tb.explain(X, W).measured


def test_the_default_location(tuning_file, tmp_path, monkeypatch):
    monkeypatch.delenv("TIGHTBIT_TUNING_FILE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for home, folder in [(tmp_path / "xdg", "xdg"), ("", ".cache"), ("relative", ".cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        assert cache.location() == tmp_path.resolve() / folder / "tightbit" / "tuning.json"


BAD_FILES = {
    "cut short": (VERSION_1[:200], "as JSON"),
    "binary": (bytes(range(256)), "as JSON"),
    "deep": ("[" * 10**6, "as JSON"),
    "foreign": ('{"version": 1, "entries": []}', "'kind' in 'tuning.json' must be"),
    "a list": ("[]", "must hold an object"),
    "newer": (VERSION_1.replace('"version": 1', '"version": 2'), "must be 1, got 2"),
    "no entries": (
        VERSION_1.replace('"entries"', '"items"'),
        "'entries' in 'tuning.json' must be a list",
    ),
    "no kernel": (VERSION_1.replace('"kernel"', '"name"'), "'entries.kernel'"),
    "odd bucket": (VERSION_1.replace('"bucket": 64', '"bucket": 48'), "power of two, got 48"),
    "text bucket": (VERSION_1.replace('"bucket": 64', '"bucket": "64"'), "a number, got '64'"),
}


@pytest.mark.parametrize(("data", "words"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_one_warning_and_is_left_alone(tuning_file, data, words):
    write(tuning_file, data)
    before = tuning_file.read_bytes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        restart()
        force(X, W)
    (message,) = (str(warning.message) for warning in caught)
    assert words in message and str(tuning_file) in message
    assert tb.explain(X, W).measured
    assert tuning_file.read_bytes() == before and os.listdir(tuning_file.parent) == ["tuning.json"]


def test_an_empty_file_and_a_link_are_written_through(tuning_file, tmp_path):
    (tmp_path / "shared.json").touch()
    tuning_file.parent.mkdir()
    tuning_file.symlink_to(tmp_path / "shared.json")
    force(X, W)
    assert tuning_file.is_symlink() and len(entries(tuning_file)) == 1


def test_a_place_that_cannot_be_written_gets_a_warning(tuning_file):
    tuning_file.parent.touch()
    with pytest.warns(RuntimeWarning, match="cannot write the tuning file"):
        force(X, W)
    assert tb.explain(X, W).measured


def test_a_failed_write_leaves_the_old_file(tuning_file, monkeypatch):
    write(tuning_file, VERSION_1)

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        force(X, W)
    assert tuning_file.read_text() == VERSION_1
    assert sorted(os.listdir(tuning_file.parent)) == ["tuning.json", "tuning.json.lock"]


def test_writers_at_once_lose_nothing_and_readers_see_whole_files(tuning_file):
    """The lock belongs to an open file, so threads contend for it as processes do."""

    def save(number):
        cache.save({Slot("a device", f"product {number}", 1): Winner("a kernel", "")})
        return len(entries(tuning_file))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(save, range(40))) == 40


def test_a_child_forked_during_a_write_does_not_keep_the_lock(tuning_file, monkeypatch):
    """A fork copies the lock's descriptor, as `dup` does."""
    inherited, flock = [], fcntl.flock

    def lock_then_fork(file, operation):
        flock(file, operation)
        inherited.append(os.dup(file))

    monkeypatch.setattr(fcntl, "flock", lock_then_fork)
    force(X, W)
    with open(f"{tuning_file}.lock") as lock:
        flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert inherited and len(entries(tuning_file)) == 1
    for descriptor in inherited:
        os.close(descriptor)
