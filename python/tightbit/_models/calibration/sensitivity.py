"""How much a model's output depends on each weight: the diagonal of its Fisher information."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tightbit._models.calibration.batches import Batch, CalibrationError, is_language_model
from tightbit._models.calibration.twin import Twin
from tightbit._models.progress import Progress

_MOST_WINDOWS = 8
_LONGEST_WINDOW = 512


class Sensitivity:
    """The sums of a weight's squared gradients. A stack's experts count as more rows."""

    def __init__(self, is_transposed: bool) -> None:
        self._is_transposed = is_transposed
        self.rows: Tensor | None = None
        self.columns: Tensor | None = None

    def add(self, gradient: Tensor) -> None:
        matrix = gradient.mT if self._is_transposed else gradient
        by_row, by_column = (
            torch.linalg.vector_norm(matrix, dim=axis, dtype=torch.float32).square()
            for axis in (-1, tuple(range(matrix.dim() - 1)))
        )
        self.rows = by_row.flatten().cpu() + (0 if self.rows is None else self.rows)
        self.columns = by_column.cpu() + (0 if self.columns is None else self.columns)


class _Tapped(torch.autograd.Function):
    """A weight whose gradient is measured and dropped. No graph keeps the weight alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, read: Callable[[], Tensor], into: Sensitivity) -> Tensor:
        ctx.into = into
        return read()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.into.add(gradient)
        return None, None, None


def measure(
    twin: Twin,
    weights: Mapping[str, Sensitivity],
    batches: list[Batch],
    seed: int,
    progress: Progress,
) -> None:
    """`weights` are by the parameter's name. Each block runs again for its backward pass."""
    generator = torch.Generator(twin.device).manual_seed(seed)
    anchor = torch.zeros((), device=twin.device, requires_grad=True)
    plain = twin.fetch

    def fetch(key: str) -> Tensor:
        if key not in weights:
            return plain(key)
        return _Tapped.apply(anchor, lambda: plain(key), weights[key])  # type: ignore[no-any-return]

    def recomputed(module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not twin.is_block(module):
            return forward(*args, **kwargs)

        def on_a_copy(*given: Any) -> Any:
            """A block may write to its input, which must serve twice."""
            return forward(*(x.clone() if isinstance(x, Tensor) else x for x in given), **kwargs)

        return checkpoint(on_a_copy, *args, use_reentrant=False)

    chosen = _spread([window for batch in batches for window in _windows(batch)])
    advance = progress.stage("weighing layers", len(chosen))
    twin.fetch = fetch
    try:
        with torch.enable_grad(), twin.intercepting(recomputed):
            for batch in chosen:
                twin.load_outer()
                _loss(twin, batch.run(twin), generator).backward()
                advance()
    finally:
        twin.fetch = plain
        twin.load_outer()


def _windows(batch: Batch) -> list[Batch]:
    """A gradient is squared after its batch is summed, so small batches tell more."""
    ids = batch.args[0] if len(batch.args) == 1 and not batch.kwargs else None
    if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point():
        return [Batch((row,), {}) for row in ids[:, :_LONGEST_WINDOW].split(1)]
    return [batch]


def _spread(batches: list[Batch]) -> list[Batch]:
    count = min(len(batches), _MOST_WINDOWS)
    return [batches[index * len(batches) // count] for index in range(count)]


def _loss(twin: Twin, output: Any, generator: torch.Generator) -> Tensor:
    """Its squared gradient is, on average, the curvature of the KL divergence of a language
    model's predictions, or of the squared error of any other model's output."""
    values = getattr(output, "logits", None)
    if values is None:
        values = next((x for x in tree_leaves(output) if getattr(x, "requires_grad", False)), None)
    if values is None or not values.requires_grad:
        raise CalibrationError("bits needs a model whose output has a gradient")
    if not values.isfinite().any():
        raise CalibrationError("the calibration gives outputs that are not finite")
    noise = torch.randn(values.shape, generator=generator, device=values.device)
    if is_language_model(twin.model):
        chances = values.detach().float().softmax(-1)
        noise *= chances.sqrt()
        noise -= chances * noise.sum(-1, keepdim=True)
    loss: Tensor = (values * noise).sum()
    return loss
