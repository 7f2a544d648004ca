"""Two gloo ranks on loopback, each of which observes every checkpoint in a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from support import ROOT
from support.child_process import free_port, run_program


def run_ranks(module, folder):
    """Runs a module that calls `record` under torchrun."""
    ranks = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *ranks, "-m", module.__name__]
    run_program(*command, folder, cwd=ROOT / "tests/python", timeout=600, GLOO_SOCKET_IFNAME="lo")


def record(observe, save):
    """Writes to RANK.pt what `observe(path, mesh)` gives, and why `save(folder, mesh)` fails."""
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    results = {}
    for path in sorted(filter(Path.is_dir, folder.iterdir())):
        try:
            results[path.name] = observe(path, mesh)
        except ValueError as error:
            results[path.name] = str(error)
    try:
        save(folder, mesh)
    except ValueError as error:
        results["saved"] = str(error)
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
