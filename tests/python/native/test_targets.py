"""A target is a set of features, and the library says which."""

import torch

from tightbit._native import targets


def test_a_device_has_the_features_of_its_target(backend):
    device = torch.empty(0, device=backend.device).device
    expected = {
        "portable": set(),
        "avx2": {"avx2"},
        "avx512_vnni": {"avx2", "avx512_vnni"},
        "avx512": {"avx2", "avx512_vnni", "avx512_bf16"},
        "neon": {"neon"},
        "neon_dotprod": {"neon", "dotprod"},
        "neon_i8mm": {"neon", "dotprod", "i8mm"},
        "sm_80": set(),
        "sm_90a": {"fp8_mma", "wgmma", "tma", "pdl"},
    }
    assert targets.features_of(device) == expected[backend.target]
    assert targets.usable_targets(backend.device)[-1] == backend.target


def test_the_meta_device_has_none():
    assert targets.features_of(torch.device("meta")) == set()
