"""The call of transformers' attention function, as a module makes it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tightbit._models.blocks.probe import Probe, Refusal, require

_SDPA = "transformers.integrations.sdpa_attention"
_IMPLEMENTATIONS = ("sdpa", "eager")
_PLAIN_OPTIONS = {"scaling", "sliding_window"}
"""The mask has the window."""
_LARGEST_FLASH_HEAD = 256
_BIAS_ALIGNMENT = 16
_PROBED_KEYS = 7
_STEP_TOLERANCE = 1e-4

_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
_efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default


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


def suits_flash(queries: Tensor) -> bool:
    size = queries.shape[-1]
    return (
        queries.is_cuda
        and queries.dtype != torch.float32
        and size % 8 == 0
        and size <= _LARGEST_FLASH_HEAD
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.backends.cuda.is_flash_attention_available()
    )


def with_sinks(attended: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score for each head, with no value.

    `attended` is `[B, heads of keys, group, D]`, and `log_sums` has the first three of those axes.
    """
    kept = (log_sums - sinks.view(log_sums.shape[1:])).sigmoid_()
    return attended.mul_(kept[..., None])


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

    def prove_step(self, twin: Any, arguments: dict[str, Any], shape: tuple[int, int, int]) -> None:
        """Finds whether, for one token, the function is a softmax over the keys and any sinks.

        `shape` is that of the queries' heads, the keys' heads, and a head.
        """
        function, (query_heads, heads, size) = self._function(), shape
        self._of_steps: Any = None
        scale = self._constants.get("scaling")
        self.scale: float = size**-0.5 if scale is None else scale
        self.window: int | None = self._constants.get("sliding_window")
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
            return
        probe = Probe(torch.float32, (3, query_heads, 1))
        # The scores of the last sequence would meet any cap.
        queries = probe.noise(*probe.tokens, size) * torch.tensor([0.1, 1, 30]).view(-1, 1, 1, 1)
        queries /= self.scale * size**0.5
        keys, values = (probe.noise(3, heads, _PROBED_KEYS, size) for _ in range(2))
        own = {option: getattr(twin, name) for option, name in self._parameters.items()}
        own |= {name: arguments[name] for name in self._forwarded}
        found = function(twin, queries, keys, values, None, **self._constants, **own)[0]
        grouped = queries.view(3, heads, -1, size)
        scores = grouped @ keys.mT * self.scale
        for sinks in (None, *self._parameters.values()):
            expected = scores.softmax(-1) @ values
            if sinks is not None:
                expected = with_sinks(expected, scores.logsumexp(-1), getattr(twin, sinks))
            if (found.flatten() - expected.flatten()).abs().max() <= _STEP_TOLERANCE:
                self._of_steps, self._sinks = function, sinks
                return

    def is_softmax(self) -> bool:
        return self._function() is self._of_steps

    def sinks(self) -> Tensor | None:
        return None if self._sinks is None else getattr(self._module, self._sinks)

    def _function(self) -> Any:
        if self._implementation == "eager":
            return self._names["eager_attention_forward"]
        return self._names["ALL_ATTENTION_FUNCTIONS"][self._implementation]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        """The queries are `[B, T, heads, D]`, and the result is `[B, T, heads * D]`."""
        sequences, tokens, _, _ = queries.shape
        function, mask = self._function(), arguments.get("attention_mask")
        out = self._directly(queries, keys, values, mask) if function is self._plain_sdpa else None
        if out is None:
            own = {option: getattr(self._module, name) for option, name in self._parameters.items()}
            own |= {name: arguments[name] for name in self._forwarded if name in arguments}
            out, _ = function(
                self._module, queries.transpose(1, 2), keys, values, mask, **self._constants, **own
            )
        return out.reshape(sequences, tokens, -1)

    def _directly(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor | None:
        """Left to itself torch may choose cuDNN, which plans anew for each length."""
        sequences, tokens, _, size = queries.shape
        if mask is None and suits_flash(queries):
            is_prompt = tokens == keys.shape[2] and getattr(self._module, "is_causal", True)
            if tokens > 1 and not is_prompt:
                return None
            operands = (queries.transpose(1, 2), keys, values)
            out: Tensor = _flash_attention(*operands, 0.0, tokens > 1, scale=self.scale)[0]
            return out.transpose(1, 2)
        if tokens > 1 or not (mask is None or (mask.dim() == 4 and mask.shape[1] == 1)):
            return None
        # The heads that share keys go as one head's tokens, so those are read once.
        queries = queries.view(sequences, keys.shape[1], -1, size)
        if queries.is_cpu:
            return scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
        if size % 8 != 0 or not torch.backends.cuda.mem_efficient_sdp_enabled():
            return None
        bias = None if mask is None else _as_bias(mask, queries).expand(*queries.shape[:3], -1)
        results = _efficient_attention(queries, keys, values, bias, False, scale=self.scale)
        return cast(Tensor, results[0])


def _as_bias(mask: Tensor, like: Tensor) -> Tensor:
    """With aligned rows."""
    keys = mask.shape[-1]
    bias = like.new_zeros(*mask.shape[:-1], keys + -keys % _BIAS_ALIGNMENT)[..., :keys]
    return bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
