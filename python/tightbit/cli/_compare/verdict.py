"""The figures for each format, and the recommendation that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass

ORIGINAL = "original"

MOST_DIVERGENCE = 0.05
_MOST_PERPLEXITY = 1.05
_SAME_SPEED = 0.9
"""Speeds this close count as equal: a busy machine moves them as much."""


@dataclass(frozen=True)
class Row:
    format: str
    activations: list[str]
    """What the layers multiply by: formats, or the model's dtype."""
    size_bytes: int
    perplexity: float
    kl_divergence: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    fallback: str | None = None
    """Says which layers are in another format."""


@dataclass(frozen=True)
class Verdict:
    format: str
    text: str
    command: str | None = None
    """The `tightbit quantize` that writes it."""


def recommend(original: Row, rows: Sequence[Row]) -> Verdict:
    """Among faithful formats the fastest at decoding, then at prefill, then the closest."""
    faithful = [
        row
        for row in rows
        if row.kl_divergence <= MOST_DIVERGENCE
        and row.perplexity <= _MOST_PERPLEXITY * original.perplexity
    ]
    if not faithful:
        return Verdict(
            ORIGINAL,
            f"Keep the original: no format has KL under {MOST_DIVERGENCE} and perplexity within "
            f"{_MOST_PERPLEXITY - 1:.0%}.",
        )
    decode = max(row.decode_tokens_per_second for row in faithful)
    fast = [row for row in faithful if row.decode_tokens_per_second >= _SAME_SPEED * decode]
    prefill = max(row.prefill_tokens_per_second for row in fast)
    fast = [row for row in fast if row.prefill_tokens_per_second >= _SAME_SPEED * prefill]
    best = min(fast, key=lambda row: row.kl_divergence)

    size = f"{best.size_bytes / original.size_bytes:.0%} of the size"
    speed = best.decode_tokens_per_second / original.decode_tokens_per_second
    if speed < _SAME_SPEED:
        return Verdict(
            ORIGINAL,
            f"Keep the original if it fits: {best.format} is {size}, but decodes at {speed:.2f}x.",
        )
    change = best.perplexity / original.perplexity - 1
    return Verdict(
        best.format,
        f"Use {best.format}: {size}, {speed:.2f}x the decode speed, perplexity {change:+.1%}.",
    )
