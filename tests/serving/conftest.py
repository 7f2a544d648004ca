"""Sets up this process, and all that it starts, to run vLLM on the CPU and on loopback only."""

import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PATHS = [str(path) for path in (HERE, HERE / "scaffold", HERE.parent / "python")]

sys.path[:0] = PATHS
os.environ.update(
    PYTHONPATH=os.pathsep.join([*PATHS, *filter(None, [os.environ.get("PYTHONPATH")])]),
    CUDA_VISIBLE_DEVICES="-1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TIGHTBIT_TUNING="off",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)
