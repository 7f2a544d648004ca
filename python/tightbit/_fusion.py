"""Layers that serving engines join into one matrix, which has a single NVFP4 global scale."""

from collections import defaultdict
from collections.abc import Iterable

import torch

_FAMILIES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_NVFP4_TOP = 2688.0
_LEAST_SCALE = 2.0**-126


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """The sets of two or more of these modules that would be joined."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in names:
        parent, _, leaf = name.rpartition(".")
        for index, family in enumerate(_FAMILIES):
            if leaf in family:
                groups[parent, index].append(name)
    return [group for group in groups.values() if len(group) > 1]


def shared_global_scale(weights: Iterable[torch.Tensor]) -> float:
    """The one that `quantize` would choose for all of them together."""
    amax = torch.tensor(max(map(_finite_amax, weights)), dtype=torch.float32)
    return max(float(amax / torch.tensor(_NVFP4_TOP, dtype=torch.float32)), _LEAST_SCALE)


def _finite_amax(weight: torch.Tensor) -> float:
    if weight.numel() == 0:
        return 0.0
    amax = torch.stack(weight.detach().aminmax()).abs().max()
    return float(amax if amax.isfinite() else weight.detach().nan_to_num(0, 0, 0).abs().max())
