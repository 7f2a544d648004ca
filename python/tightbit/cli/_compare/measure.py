"""A model's quality against the original's, and its speed."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from tightbit._tuning.timing import wall_seconds
from tightbit.checkpoints._skeleton import Model
from tightbit.cli._compare.model import cache_argument, size_in_bytes, takes
from tightbit.cli._models import context_length
from tightbit.cli._terminal import Advance

_CHUNK_TOKENS = 32
"""Log-probabilities are taken for so many tokens at once, to bound their memory."""

_PROMPT_TOKENS = 256
_DECODED_TOKENS = 8
SPEED_RUNS = 3
"""Few suffice, since scoring has warmed the model up."""


class Quality(NamedTuple):
    perplexity: float
    kl_divergence: float


class Speed(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float


class Scorer:
    """Scores models on a text. It keeps the original's logits, up to the original's own size."""

    def __init__(self, original: Model, windows: list[torch.Tensor]) -> None:
        self._original = original
        self._windows = [window.to(original.device) for window in windows]
        self._kept: dict[int, torch.Tensor] = {}
        self._room = size_in_bytes(original)
        self.tokens = sum(len(window) - 1 for window in windows)

    def score(self, model: Model, advance: Advance) -> Quality:
        """Both figures are means over the tokens. The divergence is KL(original || model)."""
        totals = torch.zeros(2, dtype=torch.float64, device=model.device)
        for index, window in enumerate(self._windows):
            advance("scoring the text")
            reference = self._reference(index)
            logits = reference if model is self._original else _logits(model, window)
            chunks = (part.split(_CHUNK_TOKENS) for part in (reference, logits, window[1:, None]))
            for reference_chunk, chunk, targets in zip(*chunks, strict=True):
                log_p = reference_chunk.log_softmax(-1, dtype=torch.float32)
                log_q = chunk.log_softmax(-1, dtype=torch.float32)
                p = log_p.exp()
                totals[0] -= log_q.gather(-1, targets).sum()
                totals[1] += (p * (log_p - log_q)).masked_fill_(p == 0, 0).sum()
        loss, divergence = totals / self.tokens
        return Quality(float(loss.exp()), float(divergence.clamp(min=0)))

    def _reference(self, index: int) -> torch.Tensor:
        if index in self._kept:
            return self._kept[index]
        logits = _logits(self._original, self._windows[index])
        if logits.nbytes <= self._room:
            self._room -= logits.nbytes
            self._kept[index] = logits
        return logits


def _logits(model: Model, window: torch.Tensor) -> torch.Tensor:
    """Row i predicts token i + 1."""
    logits: torch.Tensor = model(window[None], use_cache=False).logits[0, :-1]
    return logits


def time_model(model: Model, window: torch.Tensor, advance: Advance) -> Speed:
    """Medians for one sequence: a prompt at once, then the tokens that follow it one by one."""
    context = context_length(model.config)
    steps = min(_DECODED_TOKENS, context // 2)
    length = min(_PROMPT_TOKENS, context - steps)
    tokens = window[torch.arange(length + steps) % len(window)].to(model.device)[None]
    pieces = tokens.split([length] + [1] * steps, dim=1)
    runs = []
    for _ in range(SPEED_RUNS):
        advance("timing")
        runs.append(_seconds_to_add(model, pieces))
    return Speed(
        prefill=length / statistics.median(run[0] for run in runs),
        decode=1 / statistics.median(seconds for run in runs for seconds in run[1:]),
    )


def _seconds_to_add(model: Model, pieces: Sequence[torch.Tensor]) -> list[float]:
    """Feeds a model as generation does: with a cache, and with logits for the last token only."""
    cache = cache_argument(model)
    options = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}

    def add(tokens: torch.Tensor) -> None:
        options[cache] = model(tokens, use_cache=True, **options)[cache]

    return [wall_seconds(partial(add, piece), piece.device) for piece in pieces]
