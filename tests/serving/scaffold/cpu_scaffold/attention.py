"""Causal attention over paged caches, which are `[block, head, slot, dim]`."""

import torch


def cpu_attn_get_scheduler_metadata(*arguments, **options):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *rest, **options):
    (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
    slots, size = slot_mapping[tokens], key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[tokens]
    value_cache[slots // size, :, slots % size] = value[tokens]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    assert options["causal"] and options["alibi_slopes"] is None
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        own = slice(starts[request], starts[request + 1])
        blocks = block_table[request, : -(-length // size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        output[own] = _attend(query[own].transpose(0, 1), keys, values, **options).transpose(0, 1)


def _attend(queries, keys, values, *, scale, softcap, sliding_window, s_aux, **unused):
    keys, values = (t.float().repeat_interleave(len(queries) // len(t), 0) for t in (keys, values))
    scores = queries.float() @ keys.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    positions = torch.arange(keys.shape[1])
    ages = positions[-queries.shape[1] :, None] - positions
    window = sliding_window if sliding_window > 0 else len(positions)
    scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(*scores.shape[:2], 1)], -1)
    return scores.softmax(-1)[..., : len(positions)] @ values
