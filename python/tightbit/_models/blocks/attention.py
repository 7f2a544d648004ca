"""The call of transformers' attention function, as a module makes it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tightbit._models.blocks.probe import Refusal, require

_SDPA = "transformers.integrations.sdpa_attention"
_IMPLEMENTATIONS = ("sdpa", "eager")
_PLAIN_OPTIONS = {"scaling", "sliding_window"}
"""The mask has the window."""
_LARGEST_FLASH_HEAD = 256

_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default


class Recorder:
    """Stands in for the attention function."""

    def __init__(self, output: Tensor) -> None:
        self.output = output
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        self.calls.append((args, kwargs))
        return self.output.clone(), None

    @contextmanager
    def serving(self, twin: Any) -> Iterator[None]:
        """For a copy of an attention module."""
        table, name = _names_of(twin).get("ALL_ATTENTION_FUNCTIONS"), f"tightbit_{id(self)}"
        if table is None:
            raise Refusal("it does not use transformers' attention functions")
        twin.config = _Config(twin.config, name)
        table[name] = self
        try:
            yield
        finally:
            del table[name]


class _Config:
    def __init__(self, config: Any, implementation: str) -> None:
        self._config, self._attn_implementation = config, implementation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _names_of(module: Any) -> dict[str, Any]:
    names: dict[str, Any] = inspect.unwrap(type(module).forward).__globals__
    return names


def _suits_flash(queries: Tensor) -> bool:
    """Left to itself torch may choose cuDNN, which plans anew for each length of the cache."""
    size = queries.shape[-1]
    return (
        queries.is_cuda
        and queries.dtype != torch.float32
        and size % 8 == 0
        and size <= _LARGEST_FLASH_HEAD
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.backends.cuda.is_flash_attention_available()
    )


class Attention:
    """Repeats a recorded call on other queries, keys and values."""

    def __init__(
        self, module: Any, twin: Any, options: dict[str, Any], arguments: dict[str, Any]
    ) -> None:
        """`twin`, a copy of the module, gave `options` when its layer had `arguments`."""
        self._forwarded = [name for name in options if name in arguments]
        require(all(options[n] is arguments[n] for n in self._forwarded), "it changes an argument")
        options = {name: value for name, value in options.items() if name not in arguments}
        self._module, self._names = module, _names_of(module)
        self._implementation = module.config._attn_implementation
        require(
            self._implementation in _IMPLEMENTATIONS,
            f"its attention is {self._implementation}, and not {' or '.join(_IMPLEMENTATIONS)}",
        )
        owned = {id(tensor): name for name, tensor in twin._parameters.items()}
        self._constants: dict[str, Any] = {}
        self._parameters: dict[str, str] = {}
        for option, value in options.items():
            if value is None or isinstance(value, (int, float, str)):
                self._constants[option] = value
            else:
                require(id(value) in owned, f"it computes its attention's {option}")
                self._parameters[option] = owned[id(value)]
        is_plain = not self._parameters and all(
            value is None or option in _PLAIN_OPTIONS or (option, value) == ("dropout", 0)
            for option, value in self._constants.items()
        )
        self._plain_sdpa = self._function() if is_plain else None
        if getattr(self._plain_sdpa, "__globals__", {}).get("__name__") != _SDPA:
            self._plain_sdpa = None

    def _function(self) -> Any:
        if self._implementation == "eager":
            return self._names["eager_attention_forward"]
        return self._names["ALL_ATTENTION_FUNCTIONS"][self._implementation]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        """The queries are `[B, T, heads, D]`, and the result is `[B, T, heads * D]`."""
        sequences, tokens, _, size = queries.shape
        function, mask = self._function(), arguments.get("attention_mask")
        scale, is_step = (
            self._constants.get("scaling"),
            tokens == 1 and function is self._plain_sdpa,
        )
        if (
            is_step
            and queries.is_cpu
            and (mask is None or (mask.dim() == 4 and mask.shape[1] == 1))
        ):
            # The heads that share keys go as one head's tokens, so those are read once.
            queries = queries.view(sequences, keys.shape[1], -1, size)
            out = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        elif is_step and mask is None and _suits_flash(queries):
            out = _flash_attention(queries.transpose(1, 2), keys, values, scale=scale)[0]
        else:
            own = {option: getattr(self._module, name) for option, name in self._parameters.items()}
            own |= {name: arguments[name] for name in self._forwarded if name in arguments}
            out, _ = function(
                self._module, queries.transpose(1, 2), keys, values, mask, **self._constants, **own
            )
        return out.reshape(sequences, tokens, -1)
