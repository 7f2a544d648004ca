"""The devices that this build can use, and the instruction sets that it holds."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tightbit._ops import ops


class DeviceInfo(NamedTuple):
    device: str
    name: str
    target: str
    """The instruction set in use, after any cap."""


def devices() -> list[DeviceInfo]:
    """The CPU, then each usable GPU."""
    return [DeviceInfo(**entry) for entry in json.loads(ops._devices())]


def built_targets(device_type: str) -> list[str]:
    """This build's instruction sets for "cpu" or "cuda", weakest first."""
    return list(json.loads(ops._targets(device_type == "cuda")))


def usable_targets(device_type: str) -> list[str]:
    """Those of `built_targets` that the first such device can run under the present cap."""
    built = built_targets(device_type)
    for info in devices():
        if info.device.startswith(device_type):
            return built[: built.index(info.target) + 1]
    return []


@contextmanager
def capped(device_type: str, target: str) -> Iterator[None]:
    """Run with that instruction set at most. The cap is the whole process's, not one thread's."""
    previous = usable_targets(device_type)[-1]
    ops._cap_target(device_type == "cuda", target)
    try:
        yield
    finally:
        ops._cap_target(device_type == "cuda", previous)
