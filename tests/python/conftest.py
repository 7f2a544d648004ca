"""Back ends, markers and options for the whole suite."""

import os
from typing import NamedTuple

import pytest
import torch

# Before the import, which would read the user's own tuning file.
os.environ["TIGHTBIT_TUNING"] = "off"

from tightbit._native import targets
from tightbit._tuning import timing

CUDA_TARGETS = ("sm_80", "sm_90a")
"""Named here, so that a build without CUDA shows their tests as skipped. The other targets share
sm_80's kernels, and test_linear_mma.py has what they add."""


class Backend(NamedTuple):
    device: str
    target: str


CPU_BACKENDS = [pytest.param(Backend("cpu", t), id=t) for t in targets.built_targets("cpu")]
GPU_BACKENDS = [pytest.param(Backend("cuda", t), id=t, marks=pytest.mark.gpu) for t in CUDA_TARGETS]


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="also sweep every float32 value, and run tensors of several GB",
    )
    parser.addoption(
        "--examples",
        type=int,
        default=20,
        metavar="N",
        help="how many examples each property test draws for each format",
    )
    parser.addoption(
        "--real-layers",
        metavar="FILE",
        default=os.environ.get("TIGHTBIT_REAL_LAYERS"),
        help="read the real model's layers from a file that support.real_model wrote",
    )
    parser.addoption(
        "--foreign-checkpoints",
        metavar="FOLDER",
        help="also load the checkpoints that support.foreign_writers wrote there",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
        if not targets.built_targets("cuda"):
            pytest.skip("needs a build with CUDA")
    # Here and not in the fixtures, so that the summary has one line for each instruction set.
    for value in item.callspec.params.values() if hasattr(item, "callspec") else ():
        if isinstance(value, Backend) and value.target not in targets.usable_targets(value.device):
            pytest.skip(f"this machine cannot run {value.target}")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    """Switches the tuning file on, at a path of the test's own, and forgets all tuning after it."""
    path = tmp_path / "cache" / "tuning.json"
    monkeypatch.setenv("TIGHTBIT_TUNING", "on")
    monkeypatch.setenv("TIGHTBIT_TUNING_FILE", str(path))
    yield path
    torch.ops.tightbit._clear_tuning()


@pytest.fixture
def short_timings(monkeypatch):
    monkeypatch.setattr(timing, "ROTATED_BYTES", dict.fromkeys(("cpu", "cuda"), 2**18))
    monkeypatch.setattr(timing, "REPEATS", 1)


def _capped(backend):
    backend = Backend(*backend)
    if backend.target not in targets.usable_targets(backend.device):
        pytest.skip(f"this machine cannot run {backend.target}")
    with targets.capped(*backend):
        yield backend


@pytest.fixture(params=CPU_BACKENDS + GPU_BACKENDS)
def backend(request):
    """Each instruction set of each kind of device."""
    yield from _capped(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    yield from _capped(request.param)


@pytest.fixture(params=GPU_BACKENDS[-1:])
def hopper(request):
    yield from _capped(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each kind of device, on its best instruction set."""
    return request.param
