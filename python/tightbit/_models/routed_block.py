"""Makes Llama 4's block hand each token only to the experts that it chose.

Its own `forward` copies every token for every expert, and multiplies most copies by zero. The block
becomes a subclass, so that it keeps its hooks and all who look for its class still find it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tightbit.nn._experts import BatchedExperts
from tightbit.nn._float_experts import twin_of
from tightbit.nn._float_layers import has_own_forward

_CHILDREN = {"router", "experts", "shared_expert"}
_HARMLESS_HOOKS = ("tightbit.", "transformers.utils.output_capturing")
"""By their modules. They move tensors or record them."""
_PROBE_POWERS = range(-8, 13, 2)
"""A token of each magnitude, so that some pass any limit."""


class RoutedBlock(Module):
    """Goes before the model's own class, whose `forward` runs whenever the proof may not hold."""

    router: Any
    experts: Module
    shared_expert: Module
    _proved: tuple[Any, Any]
    """The classes of the block and of its router."""
    _forwards: tuple[Any, Any]
    """Theirs, before any program patches them."""

    def forward(self, hidden_states: Tensor) -> Any:
        router, experts = self.router, self.experts
        if (
            type(router) is self._proved[1]
            and self._proved[0].forward is self._forwards[0]
            and self._proved[1].forward is self._forwards[1]
            and getattr(experts, "takes_routing", False)
            and not (has_own_forward(router) or has_own_forward(experts))
            and not (_has_hooks(router) or _has_hooks(experts))
        ):
            return _routed(self, hidden_states)
        return super().forward(hidden_states)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_proved" not in vars(type(self)):  # A program's own subclass.
            return super().__reduce_ex__(protocol)
        return empty_block, self._proved, self.__getstate__()


def route_chosen_tokens(block: Any) -> None:
    """Any module that is not seen to compute as Llama 4's block does stays as it is."""
    if (
        isinstance(block._modules.get("experts"), BatchedExperts)
        and block._modules.keys() == _CHILDREN
        and not (isinstance(block, RoutedBlock) or has_own_forward(block))
        and _is_equal_when_routed(block)
    ):
        classes: tuple[type, type] = type(block), type(block.router)
        block.__class__ = _routed_class(*classes)
        # accelerate holds on to the bound method.
        slot = "_old_forward" if "_hf_hook" in vars(block) else "forward"
        if slot in vars(block):
            vars(block)[slot] = type(block).forward.__get__(block)


def empty_block(kind: type, router: type) -> Module:
    """Pickles name this function."""
    return object.__new__(_routed_class(kind, router))


@functools.cache
def _routed_class(kind: Any, router: Any) -> type[Module]:
    proved = {"_proved": (kind, router), "_forwards": (kind.forward, router.forward)}
    return type(kind.__name__, (RoutedBlock, kind), proved)


def _routed(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.router.top_k)
    sums = block.experts(x, ids, weights)
    shared = block.shared_expert(x)
    return shared + sums.to(shared.dtype), logits


def _has_hooks(module: Module) -> bool:
    """Such as would see other arguments, or could change the scores."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    is_ours = (str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS) for hook in hooks)
    return not all(is_ours) or bool(module._backward_hooks or module._backward_pre_hooks)


class _ProbeExperts(Module):
    """Takes both calls of `BatchedExperts`. Its experts differ, and none of them is linear."""

    def __init__(self, gains: Tensor) -> None:
        super().__init__()
        self._gains = gains

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        if not routing:
            rows = x.view(len(self._gains), -1, x.shape[-1])
            return self._activated(rows * self._gains[:, None]).view_as(x)
        ids, weights = routing
        return self._activated(x[:, None] * weights[..., None] * self._gains[ids]).sum(1)

    def _activated(self, values: Tensor) -> Tensor:
        return torch.nn.functional.silu(values).roll(1, -1)


def _is_equal_when_routed(block: Any) -> bool:
    """Runs both ways on a copy with a random router, in both modes. No weight is read."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=()),
    ):
        try:
            count, hidden = block.router.weight.shape
            noise = {name: drawn(*w.shape) / hidden for name, w in block.router.named_parameters()}
            router = twin_of(block.router, block.router._parameters | noise)
            twin = twin_of(block, {})
            twin._modules |= {
                "router": router,
                "experts": _ProbeExperts(drawn(count, hidden)),
                "shared_expert": torch.nn.Softplus(),
            }
            magnitudes = torch.tensor(_PROBE_POWERS, dtype=torch.float32).exp2()
            x = drawn(2, len(magnitudes), hidden) * magnitudes[:, None]
            return all(
                _are_near(twin.train(mode).forward(x.clone()), _routed(twin, x))
                for mode in (False, True)
            )
        except Exception:  # Its code is arbitrary, and may need what the copy lacks.
            return False


def _are_near(found: Any, expected: tuple[Tensor, ...]) -> bool:
    return type(found) is tuple and all(
        ours.shape == theirs.shape
        and ((ours - theirs).abs() <= 1e-5 * theirs.abs().amax(-1, keepdim=True)).all()
        for ours, theirs in zip(found, expected, strict=True)
    )
