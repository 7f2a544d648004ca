"""tightbit as a guest in a process: imports, environment, its share of threads, and forks."""

import sys

import pytest
import torch

import tightbit as tb
from support import samples
from support.child_process import run_python
from support.comparisons import assert_same_quantized

reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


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
    result = run_python("work()", status=1, TIGHTBIT_CPU_ISA="sse9")
    assert "TIGHTBIT_CPU_ISA" in result.stderr and "'sse9'" in result.stderr


@reads_proc
def test_import_starts_no_thread_and_opens_no_gpu(device):
    """The library has a CUDA runtime of its own, of which torch knows nothing."""
    result = run_python(
        """
        print(held() == before)
        """,
        first="""
        import os, torch

        def held():
            paths = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
            return set(os.listdir("/proc/self/task")), {path for path in paths if "nvidia" in path}

        before = held()
        """,
    )
    assert result.stdout.strip() == "True", result.stderr


@reads_proc
def test_a_restricted_process_gets_no_more_threads_than_it_has_cpus():
    result = run_python(
        """
        before = len(os.listdir("/proc/self/task"))
        x = torch.ones(1, 10_000, dtype=torch.bfloat16).expand(5000, -1)
        q = tb.quantize(x, "int8")
        assert q.dequantize(x.dtype)[-1, -1] == 1 and tb.linear(x[:4], q)[-1, -1] > 9000
        tb.quantize(x[:64, :1024], "q4_k"), tb.rms_norm_quantize(x[:64], x[0], "int8"), work()
        print(len(os.listdir("/proc/self/task")) - before < len(allowed))
        """,
        first="""
        import os
        cpus = sorted(os.sched_getaffinity(0))
        allowed = cpus[: max(min(len(cpus) // 2, 8), 1)]
        os.sched_setaffinity(0, allowed)
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ.pop(name, None)
        """,
    )
    assert result.stdout.strip() == "True", result.stderr


@reads_proc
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


def test_a_child_that_keeps_its_parents_thread_count_works():
    """OpenMP would wait there for the workers that the parent's calls started."""
    result = run_python(
        """
        import signal
        torch.set_num_threads(2)
        x = torch.randn(64, 4096)
        expected = tb.linear(x, tb.pack(tb.quantize(x, "int8"))).tolist()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(tb.linear(x, tb.pack(tb.quantize(x, "int8"))).tolist() != expected)
        print(os.wait()[1])
        """
    )
    assert result.stdout.strip() == "0", result.stderr


def test_a_child_works_though_other_threads_were_multiplying_at_the_fork():
    """A new shape takes the lock of the tuning table, which no child may inherit held."""
    result = run_python(
        """
        import signal, threading
        torch.set_num_threads(1)
        work()
        ops = torch.ops.tightbit

        def hold_the_lock():
            # Comparing two long names keeps the lock for most of each call.
            while True:
                ops._set_tuning("cpu", "x" * 2**20, 1, "kernel", "tokens=1 channels=1")

        threading.Thread(target=hold_the_lock, daemon=True).start()
        statuses = set()
        while len(statuses) < 60 and not any(status for _, status in statuses):
            if os.fork() == 0:
                signal.alarm(10)
                work()
                os._exit(0)
            statuses.add(os.wait())
        print({status for _, status in statuses}, flush=True)
        os._exit(0)
        """
    )
    assert result.stdout.strip() == "{0}", result.stderr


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
