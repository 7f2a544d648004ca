"""The comparisons must be able to fail."""

import pytest
import torch

from support import oracle, samples
from support.comparisons import assert_product, assert_same_bits, assert_same_quantized


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("fault", [1.05, -1.0, 0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("size", [1.0, 1e-3])
def test_one_wrong_element_fails_a_product(dtype, fault, size):
    x, w = torch.randn(9, 64) * size, samples.operand("int8", (33, 64))
    out = oracle.product(x, w).to(dtype)
    assert_product(out, x, w)
    out[-1, out[-1].argmin()] *= fault
    with pytest.raises(AssertionError, match="1 of 297 are wrong"):
        assert_product(out, x, w)


def test_the_widest_bound_notices_a_missing_block():
    x, w = (samples.operand("fp8_e4m3", (n, 576), (1, 128)) for n in (4, 16))
    short = oracle.exact_values(x)[:, :512] @ oracle.exact_values(w)[:, :512].T
    with pytest.raises(AssertionError):
        assert_product(short.float(), x, w, target="sm_90a")


def test_bits_tell_zeros_apart_but_not_nans():
    assert_same_bits(torch.tensor([torch.nan]), -torch.tensor([torch.nan]))
    for other in (
        -torch.zeros(1),
        torch.tensor([torch.nan]),
        torch.zeros(1).half(),
        torch.zeros(2),
    ):
        with pytest.raises(AssertionError):
            assert_same_bits(torch.zeros(1), other)


def test_a_changed_table_fails():
    q = samples.operand("int8+zp", (3, 8))
    for change in ({"scale": q.scale * 2}, {"zero_point": q.zero_point + 1}, {"zero_point": None}):
        with pytest.raises(AssertionError):
            assert_same_quantized(samples.with_fields(q, **change), q)
