"""tightbit as a guest in a process: imports, environment, threads and forks."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import samples
import tightbit as tb
from comparisons import assert_same_bits, assert_same_quantized

PRELUDE = """
import os, sys, torch, tightbit as tb

def work():
    x = torch.ones(64, 1024)
    w = tb.pack(tb.quantize(torch.ones(256, 1024), "int8", scale=1.0))
    assert (tb.linear(x, w) == 1024).all()
    return tb.explain(x, w)
"""


def run_python(code, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )


def test_import_is_light_and_the_cap_is_read():
    result = run_python(
        """
        tb.compat.vllm.scaled_fp8_quant, tb.nn.Linear
        heavy = {"transformers", "safetensors", "typer", "rich", "matplotlib", "torch._dynamo"}
        print(sorted(heavy & set(sys.modules)), torch.cuda.is_initialized(), work().target)
        """,
        TIGHTBIT_CPU_ISA="portable",
    )
    assert result.stdout.strip() == "[] False portable", result.stderr


def test_an_unknown_cap_is_an_error():
    result = run_python("work()", TIGHTBIT_CPU_ISA="sse9")
    assert result.returncode == 1
    assert "TIGHTBIT_CPU_ISA" in result.stderr and "'sse9'" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_torchs_threads_run_and_a_forked_child_works():
    result = run_python(
        """
        import signal
        torch.set_num_threads(2)
        torch.ones(2**20).sum()
        before = len(os.listdir("/proc/self/task"))
        work()
        added = len(os.listdir("/proc/self/task")) - before
        if os.fork() == 0:
            signal.alarm(60)
            # As torch's own workers do: its pool does not survive a fork.
            torch.set_num_threads(1)
            work()
            os._exit(0)
        print(added, os.wait()[1])
        """
    )
    assert result.stdout.strip() == "0 0", result.stderr


def test_quantized_bytes_do_not_depend_on_the_thread_count():
    x, threads = samples.varied((300, 2000)), torch.get_num_threads()
    try:
        for block in ("tensor", "row", (128, 128)):
            results = []
            for count in (1, 3):
                torch.set_num_threads(count)
                results.append(tb.quantize(x, "int8", block=block, symmetric=False))
            assert_same_quantized(*results, block)
    finally:
        torch.set_num_threads(threads)


def test_threads_may_share_a_weight(device):
    w = tb.pack(samples.operand("int8", (136, 576), device=device), activations="int8")
    inputs = [torch.randn(m, 576).to(device) for m in (1, 70, 3, 33) * 4]

    def run(x):
        return tb.linear(x, w, activations="int8")

    with ThreadPoolExecutor(4) as pool:
        expected = [pool.submit(run, x).result() for x in inputs]
        for pair in zip(pool.map(run, inputs), expected, strict=True):
            assert_same_bits(*pair)
