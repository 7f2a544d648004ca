"""What the property tests draw: shapes, blocks, patterns of values and placements."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from support import gguf_oracle, oracle, samples
from support.guards import Placement

TILE_EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 130)
"""Powers of two, which vectors and tiles are, and their neighbours."""


def _outliers(shape):
    return torch.randn(shape) * torch.where(torch.rand(shape) < 0.01, 300, 0.1)


def _zero_runs(shape):
    kept = torch.rand(*shape[:-1], shape[-1] // 256 + 1) < 0.5
    return torch.randn(shape) * kept.repeat_interleave(256, -1)[..., : shape[-1]]


def _ties(shape):
    """Quarters up to 6 or halves up to 7.5: under a scale of one, every midpoint of four bits."""
    top, step = (6, 0.25) if torch.rand(()) < 0.5 else (7.5, 0.5)
    x = samples.small_integers(shape, int(top / step)) * step
    x[..., ::16] = top
    return x


def _any_bits(shape):
    return torch.randint(-(2**31), 2**31, shape).int().view(torch.float32)


def _not_finite(shape):
    faults = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, shape)]
    return torch.where(torch.rand(shape) < 0.005, faults, torch.randn(shape))


ORDINARY: dict[str, Callable] = {
    "normal": torch.randn,
    "varied": lambda shape: samples.varied(shape) / 16,
    "one sign": lambda shape: torch.rand(shape) + 1,
    "outliers": _outliers,
    "runs of zeros": _zero_runs,
    "ties": _ties,
}
"""Values that every format and dtype can hold, and sum."""
PATTERNS = ORDINARY | {
    "subnormal": lambda shape: torch.randn(shape) * 2.0**-130,
    "huge": lambda shape: (torch.rand(shape) * 2 - 1) * torch.finfo(torch.bfloat16).max,
    "any bits": _any_bits,
    "not finite": _not_finite,
}


class Values(NamedTuple):
    """Floats, by description, so that a failure prints briefly."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pattern: str
    seed: int

    def make(self) -> torch.Tensor:
        torch.manual_seed(self.seed)
        return PATTERNS[self.pattern](self.shape).to(self.dtype)


seeds = st.integers(0, 2**16)
float_dtypes = st.sampled_from(oracle.FLOATS)
placements = st.lists(
    st.builds(
        Placement,
        offset=st.sampled_from([0, 0, 0, 1, 2, 3, 4, 7, 8, 16, 17]),
        at_end=st.booleans(),
        step=st.sampled_from([1, 1, 1, 1, 2, 3]),
        padding=st.sampled_from([0, 0, 0, 1, 3, 8, 16, 64]),
        rotation=st.sampled_from([0, 0, 0, 1, 2]),
    ),
    min_size=1,
    max_size=3,
)


def unit_of(format):
    """The values of which a row holds a whole number."""
    if format in oracle.GGUF:
        return gguf_oracle.LAYOUTS[format].values
    return oracle.FIXED_BLOCKS.get(format, (1, 2 if format in oracle.FOUR_BIT else 1))[1]


def extents(most):
    """Mostly beside the edge of a tile, and now and then zero."""
    return st.sampled_from([*(n for n in TILE_EDGES if n <= most), *range(6, most, 13), 0])


def row_lengths(unit):
    lengths = (*TILE_EDGES, 96, 192, 256, 257, 384, 500, 512, 640, 768, 1000, 1024, 1280, 0)
    return st.sampled_from([length + -length % unit for length in lengths])


def shapes(format):
    leading = st.tuples(extents(70)) | st.tuples(extents(3), extents(17)) | st.tuples()
    return st.builds(lambda rows, k: (*rows, k), leading, row_lengths(unit_of(format)))


def blocks(format):
    """None for GGUF."""
    if format not in (*oracle.EIGHT_BIT, "int4", "nf4"):
        return st.just(oracle.FIXED_BLOCKS.get(format))
    usual = st.sampled_from(["row", (1, 128), "tensor", (128, 128), (1, 32), (1, 64), (1, 256)])
    return usual | st.tuples(st.integers(1, 9), st.integers(1, 80))


def kinds(format):
    """Its name, or for an integer format also that with "+zp", which has zero points."""
    return st.sampled_from([format, f"{format}+zp"] if format in ("int8", "int4") else [format])


def rules(format):
    return st.sampled_from(["absmax", "mse"] + ["ceil"] * (format not in oracle.GGUF))


def values(shape, patterns):
    return st.builds(Values, st.just(shape), float_dtypes, st.sampled_from(list(patterns)), seeds)
