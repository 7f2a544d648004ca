"""Has a language model write its own calibration text."""

from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._models.calibration.twin import Twin
from tightbit._models.progress import Progress

_TOKENS_AT_ONCE = 2**15
"""It bounds the key-value cache."""

_OPENINGS = (
    "Officials said on Tuesday that",
    "The history of the",
    "She had not expected the",
    "Last weekend we finally",
    "In this study, we",
    "The town lies on",
    "Whether you are buying a",
    "The team won its",
    "Born in the north of",
    "The film follows a",
    "To make this dish,",
    "Critics have argued that",
    "The most common cause of",
    "Under the new law,",
    "My first impression of the",
    "Shares rose sharply after",
    "Before you install the",
    "It was nearly dark when",
    "The species is found in",
    "Students who wish to",
    "Their second album,",
    "Thank you for writing about",
    "Imagine that you have",
    "Visitors to the island",
)
"""From random tokens alone, a model that was tuned for chat writes little but code and answers."""

_RANDOM_EVERY = 4
"""One window in so many has no opening, and so may come in any language, or in code."""


class Prompts(NamedTuple):
    start: list[int]
    """What all the model's texts begin with."""
    openings: list[list[int]]
    suppressed: list[int]
    """Tokens that would end a text."""


def prompts_of(model: Any, tokenizer: Any, start: list[int]) -> Prompts:
    """`tokenizer` may be None."""
    config = model.config.get_text_config()
    suppressed: list[int] = []
    openings: list[list[int]] = []
    for each in (config, model.config, getattr(model, "generation_config", None)):
        ends = getattr(each, "eos_token_id", None)
        suppressed += [ends] if isinstance(ends, int) else ends or []
    if tokenizer is not None:
        suppressed += tokenizer.all_special_ids
        # A vocabulary of words with no unknown token raises a bare Exception for English.
        with suppress(Exception):
            openings = [tokenizer.encode(text, add_special_tokens=False) for text in _OPENINGS]
    known = [ids for ids in openings if ids and max(ids) < config.vocab_size]
    return Prompts(start, [ids for ids in known if {*ids}.isdisjoint(suppressed)], suppressed)


def sample_windows(
    twin: Twin, prompts: Prompts, count: int, length: int, seed: int, progress: Progress
) -> Tensor:
    """Each begins with an opening or a random token, and goes on at a temperature of 1."""
    import transformers

    model = twin.model
    generator = torch.Generator().manual_seed(seed)
    given = _given_tokens(prompts, count, length, model, generator)
    groups = given.to(twin.device).split(max(_TOKENS_AT_ONCE // length, 1))
    first = len(prompts.start) + 1
    steps = length - first
    advance = progress.stage("writing text", len(groups) * steps)

    def draw(group: Tensor, ids: Tensor, logits: Tensor) -> Tensor:
        """Leaves one token, so that no global generator is drawn from."""
        advance()
        cumulative = logits.softmax(-1).nan_to_num().cumsum(-1)
        chance = torch.rand(len(logits), 1, generator=generator, device="cpu").to(logits)
        chosen = (cumulative < chance * cumulative[:, -1:]).sum(-1, keepdim=True)
        forced = group[:, ids.shape[1], None]
        chosen = chosen.where(forced < 0, forced)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    # The model's own settings would narrow its text, and stop it early.
    settings: Any = transformers.GenerationConfig
    model.generation_config = settings(
        do_sample=False,
        max_new_tokens=steps,
        use_cache=True,
        suppress_tokens=prompts.suppressed or None,
    )
    with twin.holding(twin.blocks_that_fit()):
        texts = [
            transformers.GenerationMixin.generate(
                model,
                group[:, :first],
                attention_mask=torch.ones_like(group[:, :first]),
                logits_processor=[partial(draw, group)],
            )
            for group in groups
        ]
    return torch.cat(texts).cpu()


def _given_tokens(
    prompts: Prompts, count: int, length: int, model: Any, generator: torch.Generator
) -> Tensor:
    """Negative where the model chooses."""
    vocabulary = model.config.get_text_config().vocab_size
    # Vocabularies list their frequent tokens first.
    firsts = torch.randint(-(-vocabulary // 4), (count,), generator=generator, device="cpu")
    given = firsts.new_full((count, length), -1)
    openings = cycle(prompts.openings)
    for index, first in enumerate(firsts.tolist()):
        is_random = not prompts.openings or (index + 1) % _RANDOM_EVERY == 0
        ids = (prompts.start + ([first] if is_random else next(openings)))[:length]
        given[index, : len(ids)] = given.new_tensor(ids)
    return given
