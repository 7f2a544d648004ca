"""Tells the integrations when a process first has a quantized layer, or asks for one."""

from collections.abc import Callable

_waiting: list[Callable[[], None]] = []


def on_activation(callback: Callable[[], None]) -> None:
    _waiting.append(callback)


def activate() -> None:
    while _waiting:
        _waiting.pop()()
