"""The devices that this build can use, and the targets that it has code for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tightbit._native.library import ops


class DeviceInfo(NamedTuple):
    device: str
    name: str
    target: str
    """The instruction set in use, after any cap."""


def devices() -> list[DeviceInfo]:
    """The CPU, then each usable GPU."""
    return [DeviceInfo(**entry) for entry in json.loads(ops._devices())]


def built_targets(device_type: str) -> dict[str, set[str]]:
    """This build's targets for "cpu" or "cuda", with their features. Later ones are preferred."""
    targets = json.loads(ops._targets(device_type == "cuda"))
    return {target["name"]: set(target["features"]) for target in targets}


def features_of(device: torch.device) -> set[str]:
    """Those that the kernels may use there, such as "fp8_mma". The meta device has none."""
    target = next((info.target for info in devices() if info.device == str(device)), None)
    return set() if target is None else built_targets(device.type)[target]


def usable_targets(device_type: str) -> list[str]:
    """Those that the first such device can run under the present cap. The last is in use."""
    built = built_targets(device_type)
    for info in devices():
        if info.device.startswith(device_type):
            return [name for name, needs in built.items() if needs <= built[info.target]]
    return []


@contextmanager
def capped(device_type: str, target: str) -> Iterator[None]:
    """Run with that target's features at most. The cap is the whole process's, not one thread's."""
    previous = usable_targets(device_type)[-1]
    ops._cap_target(device_type == "cuda", target)
    try:
        yield
    finally:
        ops._cap_target(device_type == "cuda", previous)
