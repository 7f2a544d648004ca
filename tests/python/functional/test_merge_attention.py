"""The op that joins attention's results over parts of the keys, and the queries' copies for it."""

import pytest
import torch

from support.comparisons import assert_same_bits
from tightbit._native.library import ops


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("parts", [1, 3, 16, 19, 40])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_it_gives_attention_over_all_keys(device, dtype, parts, has_sinks):
    scores = torch.randn(parts, 6, 5, dtype=torch.float64) * 4 + 200
    values = torch.randn(parts, 5, 136, dtype=torch.float64)
    sinks = (torch.randn(3) * 4 + 205).to(dtype) if has_sinks else None
    every = scores.transpose(0, 1).flatten(1)
    if has_sinks:
        every = torch.cat([every, sinks.double().repeat(2)[:, None]], 1)
    expected = every.softmax(1)[:, : parts * 5] @ values.flatten(0, 1)

    # FlashAttention gives a part with no keys zeros, and a log-sum-exp of plus infinity.
    results = torch.cat([torch.zeros(1, 6, 136), scores.softmax(2) @ values]).to(device, dtype)
    log_sums = torch.cat([torch.full((1, 6), torch.inf), scores.logsumexp(2)]).float().to(device)
    out = ops.merge_attention(results, log_sums, sinks.to(device) if has_sinks else None)
    bound = max(torch.finfo(dtype).eps, 2**-15) * results.abs().max().item()
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=bound)


@pytest.mark.parametrize("size", [64, 24])
def test_each_copy_of_the_queries_is_the_same(device, size):
    qkv, cos, sin = (torch.randn(2, 3, n, device=device).half() for n in (6 * size, size, size))

    def rotate(descriptor):
        cache = qkv.new_empty(2, 2, 1, 3, size)
        return ops.rotary_embedding(qkv, cos, sin, *cache, descriptor, None, None, None)

    assert_same_bits(rotate("query_copies=11"), rotate("").repeat(11, 1, 1, 1))
