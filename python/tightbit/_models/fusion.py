"""Layers that serving engines join into one matrix, which has a single NVFP4 global scale."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch

from tightbit._native.formats import BY_NAME, FLOAT_DTYPES

FUSED = (
    "q_proj k_proj v_proj",
    "gate_proj up_proj",
    "q_a_proj kv_a_proj_with_mqa",
    "in_proj_qkv in_proj_z",
    "in_proj_a in_proj_b",
    "query key value",
    "wq wk wv",
    "wq_a wkv",
    "w1 w3",
)
"""Siblings of these names are joined wherever they occur."""

_MAYBE_FUSED = (
    "q_proj k_proj v_proj q_a_proj kv_a_proj_with_mqa g_proj b_proj f_a_proj g_a_proj "
    "output_gate_proj",
    "gate_proj up_proj dense_h_to_4h",
    "wq wk wv weights_proj",
    "wq_a wkv wgate",
    "wq_du wk_dv wv_dv wr_du",
    "q k v",
    "query_proj key_proj value_proj",
    "query_net key_net value_net",
    "linear_q linear_k linear_v",
    "fc1 fc3",
    "wi_0 wi_1",
    "to_q to_k to_v",
    "add_q_proj add_k_proj add_v_proj",
)
"""These are in some models. Sharing a scale from the start costs next to nothing."""

ALL_FUSED = (*FUSED, *_MAYBE_FUSED)

_NVFP4_TOP = 2688.0
_LEAST_SCALE = 2.0**-126


def fused_groups(names: Iterable[str], families: Iterable[str] = FUSED) -> list[list[str]]:
    """The sets of two or more of these modules that would be joined."""
    family_of = {leaf: family for family in families for leaf in family.split()}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        parent, _, leaf = name.rpartition(".")
        if leaf in family_of:
            groups[parent, family_of[leaf]].append(name)
    return [group for group in groups.values() if len(group) > 1]


class GlobalScales:
    """Finds each group's scale when the first of its layers is quantized.

    Args:
        formats: Of the layers, by name.
        values_of: Reads a layer's floats. They are never held together.
    """

    def __init__(
        self, formats: Mapping[str, str], values_of: Callable[[str], torch.Tensor]
    ) -> None:
        names = (name for name, format in formats.items() if BY_NAME[format].has_global_scale)
        groups = fused_groups(names, ALL_FUSED)
        self._groups = {name: tuple(group) for group in groups for name in group}
        self._values_of = values_of
        self._scales: dict[tuple[str, ...], float] = {}

    def group_of(self, name: str) -> tuple[str, ...]:
        return self._groups.get(name, (name,))

    def of(self, name: str) -> float | None:
        """None for a layer that stands alone."""
        if (group := self._groups.get(name)) is None:
            return None
        if group not in self._scales:
            self._scales[group] = shared_global_scale(map(self._values_of, group))
        return self._scales[group]


def shared_global_scale(weights: Iterable[torch.Tensor]) -> float:
    """The one that `quantize` would choose for all of them together."""
    amax = torch.tensor(max(map(_finite_amax, weights)), dtype=torch.float32)
    return max(float(amax / torch.tensor(_NVFP4_TOP, dtype=torch.float32)), _LEAST_SCALE)


def _finite_amax(weight: torch.Tensor) -> float:
    if weight.numel() == 0 or weight.is_meta or weight.dtype not in FLOAT_DTYPES:
        return 0.0
    amax = torch.stack(weight.detach().aminmax()).abs().max()
    return float(amax if amax.isfinite() else weight.detach().nan_to_num(0, 0, 0).abs().max())
