"""What a measurement ran on."""

from dataclasses import dataclass

import torch

import tightbit
from tightbit._native.targets import DeviceInfo


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    target: str
    threads: int | None
    tightbit: str
    torch: str

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{self.name} ({self.target}{threads}), torch {self.torch}"


def describe(info: DeviceInfo) -> Machine:
    threads = torch.get_num_threads() if info.device == "cpu" else None
    return Machine(*info, threads, tightbit.__version__, str(torch.__version__))
