"""The ways of quantizing that get a row, and the command that makes each."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._models.calibration.batches import AUTO, batches_of
from tightbit._models.calibration.importance import is_importance_matrix
from tightbit._models.calibration.twin import Twin
from tightbit._models.progress import Progress
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._skeleton import Model
from tightbit.cli._terminal import CommandError

_MIXED = "q4_k"
"""GGUF's formats give a budget the finest steps."""
_PASSAGE_TOKENS = 32
_MOST_SHARED = 0.01
"""Of the scored passages. Unrelated texts share a few, such as licences."""


class Candidate(NamedTuple):
    format: str
    """With any scale rule."""
    is_calibrated: bool = False
    bits: float | None = None

    def __str__(self) -> str:
        if self.bits is not None:
            return f"mixed@{self.bits:g}"
        return self.format.partition(":")[0] + "+cal" if self.is_calibrated else self.format


def with_calibrated(
    formats: Sequence[str], calibrates: bool, budgets: Sequence[float]
) -> list[Candidate]:
    """Calibration adds a row for each format of under 8 bits, or for all if none is."""
    names = list(dict.fromkeys(each.partition(":")[0] for each in formats if calibrates))
    names = [name for name in names if BY_NAME[name].code_bits < 8] or names
    return [
        *map(Candidate, formats),
        *(Candidate(name, is_calibrated=True) for name in names),
        *(Candidate(_MIXED, True, bits) for bits in budgets),
    ]


class Calibrating:
    """The calibration that all rows share. A model writes its text once."""

    def __init__(self, given: str | None, tokens: int | None) -> None:
        self._given, self._tokens = given or AUTO, tokens
        self._inputs: Any = self._given

    def prepare(self, model: Model, scored: Sequence[Tensor]) -> None:
        if is_importance_matrix(self._given):
            return
        tensors = dict(model.named_parameters(remove_duplicate=False))
        tensors |= model.named_buffers(remove_duplicate=False)
        with Progress() as progress, torch.no_grad():
            twin = Twin(model, tensors.__getitem__, model.device)
            self._inputs = [
                b.args for b in batches_of(self._given, twin, self._tokens, 0, progress)
            ]
        if self._given != AUTO:
            _refuse_overlap([row for (ids,) in self._inputs for row in ids], scored)

    def options(self, candidate: Candidate, device: torch.device) -> dict[str, Any]:
        """For `quantize_model`."""
        if not candidate.is_calibrated:
            return {}
        options = {"calibration": self._inputs, "calibration_tokens": self._tokens}
        return options | {"calibration_device": device, "bits": candidate.bits}

    def command(self, model: str, candidate: Candidate) -> str:
        words = ["tightbit", "quantize", model, "--format", candidate.format]
        if candidate.bits is not None:
            words += ["--bits", f"{candidate.bits:g}"]
        if candidate.is_calibrated:
            words += ["--calibration", self._given]
            words += [] if self._tokens is None else ["--calibration-tokens", str(self._tokens)]
        kind = "mixed" if candidate.bits is not None else candidate.format.partition(":")[0]
        return shlex.join([*words, "--output", f"{Path(model).resolve().name}-{kind}"])


def _refuse_overlap(calibration: Sequence[Tensor], scored: Sequence[Tensor]) -> None:
    length = min(_PASSAGE_TOKENS, max(map(len, scored)))

    def passages(windows: Sequence[Tensor]) -> set[tuple[int, ...]]:
        whole = (window for window in windows if len(window) >= length)
        return {tuple(run) for window in whole for run in window.unfold(0, length, 1).tolist()}

    ours = passages(scored)
    share = len(ours & passages(calibration)) / len(ours)
    if share > _MOST_SHARED:
        raise CommandError(
            f"{share:.0%} of the text to score is in the calibration text, which would flatter the "
            "calibrated rows: give --text or --calibration another file"
        )
