"""The router of a mixture: a product, and the softmax of each token's largest logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import linear

from tightbit._models.blocks.probe import Probe, Refusal, probes, proving, require, run
from tightbit._native.library import ops, unwrapped

ROUTER_AXES = 2
"""Its input is [tokens, width]."""

_topk_softmax = unwrapped(ops.topk_softmax.default)


def looks_like_router(module: Module) -> bool:
    weight = module._parameters.get("weight")
    has_k = type(vars(module).get("top_k")) is int
    return has_k and weight is not None and weight.dim() == 2 and not module._modules


class Router:
    """It returns the logits, the weights and the ids, in the module's own order and dtypes."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        """Proves it."""
        self._parameters, self._k = module._parameters, module.top_k
        for self._renormalizes in (True, False):
            try:
                with proving():
                    for probe in probes(dtype, ROUTER_AXES):
                        self._check(probe.copy(module, {}), probe)
                return
            except Refusal:
                continue
        raise Refusal(f"{type(module).__name__} differs from a softmax of the largest logits")

    def _check(self, twin: Any, probe: Probe) -> None:
        x = probe.rows(twin.weight.shape[1])
        found = run(twin, x)
        require(type(found) is tuple and len(found) == 3, "it returns something else")
        self._order = [
            2 if each.dtype == torch.int64 else int(each.shape[-1] == self._k) for each in found
        ]
        logits, weights, ids = (found[self._order.index(place)] for place in range(3))
        self._widens = [each.dtype == torch.float32 for each in (logits, weights)]
        own = self._route(x, twin.weight, twin._parameters.get("bias"))
        probe.check("its logits", logits, own[0])
        probe.check("its weights", weights, own[1])
        # Equal logits, and those with no weight, may be chosen otherwise.
        probe.check("its ids", weights * logits.gather(1, ids), own[1] * own[0].gather(1, own[2]))

    def _route(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        logits = linear(x, weight, bias)
        weights, ids = _topk_softmax(logits, self._k, self._renormalizes, self._widens[1])
        return [logits.float() if self._widens[0] else logits, weights, ids]

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._parameters["weight"], self._parameters.get("bias")
        require(
            type(weight) in (Parameter, Tensor) and weight.dtype == x.dtype,
            "its weight is no plain tensor of its input's dtype",
        )
        return weight, bias

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        results = self._route(x, *self.operands(x))
        return tuple(results[place] for place in self._order)
