"""The bookkeeping of a batch, without draft tokens. `states` are its requests' rows in tables."""

import torch


def _requests(states, starts):
    """Each one's row, and the span of its tokens in the batch."""
    starts = starts.tolist()
    return [(state, starts[i], starts[i + 1]) for i, state in enumerate(states.tolist())]


def gumbel_sample_cpu(logits, *rest):
    return logits.argmax(-1)


def gather_block_table_cpu(table, out, states, counts, rows):
    for index, state in enumerate(states.tolist()):
        out[index, : counts[state]] = table[state, : counts[state]]


def compute_slot_mapping_cpu(table, slots, states, starts, positions, size, is_enabled, padding):
    slots.fill_(padding)
    for state, start, stop in _requests(states, starts) if is_enabled else ():
        own = positions[start:stop]
        slots[start:stop] = table[state, own // size] * size + own % size


def prepare_prefill_inputs_cpu(ids, following, states, starts, tokens, prompt_lengths, computed):
    for state, start, stop in _requests(states, starts):
        if computed[state] < prompt_lengths[state]:
            ids[start:stop] = tokens[state, computed[state] :][: stop - start]


def get_prompt_logprobs_token_ids_cpu(count, starts, states, computed, tokens):
    targets = torch.zeros(count, dtype=torch.int64)
    for state, start, stop in _requests(states, starts):
        targets[start:stop] = tokens[state, computed[state] + 1 :][: stop - start]
    return targets


def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for index, (state, start, stop) in enumerate(_requests(states, starts)):
        positions[start:stop] = computed[state] + torch.arange(stop - start)
        lengths[index] = computed[state] + stop - start


def combine_sampled_and_draft_tokens_cpu(ids, states, sampled, starts, lengths, prompts, *drafts):
    for index, (state, _, stop) in enumerate(_requests(states, starts)):
        if lengths[index] > prompts[state]:
            ids[stop - 1] = sampled[state].item()
    return starts[1 : len(states) + 1].long() - 1


def post_update_cpu(
    states, computed, last, counts, sampled, taken, rejected, starts, tokens, total
):
    for index, state in enumerate(states.tolist()):
        if state < 0:
            continue
        if taken[index] > 0:
            last[state] = tokens[state, total[state]] = sampled[index, 0]
            total[state] += 1
        if starts is not None:
            computed[state] += starts[index + 1] - starts[index]
