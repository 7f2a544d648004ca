"""What calibration keeps of a layer's inputs."""

import torch
from torch import Tensor

_LARGEST_TOKEN = 8
"""Times the median norm. Larger ones are scaled down to that: a norm does so to their errors later,
and a few massive activations would otherwise be all that a layer is fitted to."""
_STRIPS = 4
"""The Hessian is symmetric, so only so many strips of its upper triangle are summed."""


class Moments:
    """Sums over tokens, in float32.

    Attributes:
        operand_dtype: If not None, each batch's products are computed in it.
        drift: `(reference - x).T @ x`, or None if no reference was given.
        output_drift: Likewise, `shortfall.T @ x`.
    """

    def __init__(
        self, width: int, device: torch.device, operand_dtype: torch.dtype | None = None
    ) -> None:
        self.operand_dtype = operand_dtype
        self._upper = torch.zeros(width, width, dtype=torch.float32, device=device)
        self._amax = self._upper.new_zeros(())
        self.drift: Tensor | None = None
        self.output_drift: Tensor | None = None
        self.tokens = 0

    def add(
        self, x: Tensor, reference: Tensor | None = None, shortfall: Tensor | None = None
    ) -> None:
        """`x` is `[tokens, K]`.

        Args:
            reference: What the float model has in its place.
            shortfall: What the layer's output for `x` lacks, `[tokens, N]`.
        """
        if len(x) == 0:
            return
        self.tokens += len(x)
        self._amax = torch.maximum(self._amax, torch.stack(x.aminmax()).abs().max())
        weights = token_weights(x)
        difference = None if reference is None else (reference - x).mul_(weights)
        x = (x * weights).to(self.operand_dtype)
        step = -(-x.shape[1] // (8 * _STRIPS)) * 8
        for first in range(0, x.shape[1], step):
            own = slice(first, first + step)
            self._add_product(self._upper[own, first:], x[:, own], x[:, first:])
        if difference is not None:
            if self.drift is None:
                self.drift = torch.zeros_like(self._upper)
            self._add_product(self.drift, difference, x)
        if shortfall is not None:
            if self.output_drift is None:
                self.output_drift = self._upper.new_zeros(shortfall.shape[1], x.shape[1])
            self._add_product(self.output_drift, shortfall * weights, x)

    def add_prior(self, squares: Tensor) -> None:
        """Adds to the Hessian's diagonal."""
        self._upper.diagonal().add_(squares)

    def hessian(self) -> Tensor:
        """`x.T @ x`."""
        return self._upper.triu().add_(self._upper.triu(1).T)

    @property
    def amax(self) -> float:
        return float(self._amax)

    def is_finite(self) -> bool:
        sums = (self._amax, self._upper.diagonal(), self.drift, self.output_drift)
        return all(each is None or bool(each.isfinite().all()) for each in sums)

    def _add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if self.operand_dtype is not None:
            total += a.to(self.operand_dtype).T @ b
        elif a.is_cuda and a.dtype.itemsize == 2:
            total += torch.mm(a.T, b, out_dtype=torch.float32)
        else:
            total.addmm_(a.T.float(), b.float())


def token_weights(x: Tensor) -> Tensor:
    """`[tokens, 1]`: one, but for the largest tokens."""
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    limit = _LARGEST_TOKEN * norms.where(norms > 0, torch.nan).nanmedian()
    weights: Tensor = torch.where(norms > limit, limit / norms, 1.0).to(x.dtype)
    return weights
