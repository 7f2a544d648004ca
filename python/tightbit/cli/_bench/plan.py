"""What is timed: the tables of sizes and operands, and the selection from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tightbit import QuantizedTensor, quantize
from tightbit._formats import BY_NAME, Block

Shape = tuple[int, int]

CONVERSIONS = ("quantize", "dequantize")
PRODUCTS = ("decode", "mid", "prefill")
FLOATS = "bf16"
"""The name of activations that are not quantized."""


class Sizes(NamedTuple):
    conversion: Shape
    weights: tuple[Shape, ...]
    tokens: tuple[int, ...]


SIZES = {
    "cuda": Sizes(
        (8192, 7168),
        ((4096, 4096), (28672, 4096), (4096, 14336), (8192, 8192)),
        (1, 16, 64, 256, 1024, 4096),
    ),
    "cpu": Sizes((4096, 4096), ((4096, 4096), (14336, 4096)), (1, 16, 512)),
}


class Operand(NamedTuple):
    format: str
    block: Block

    @property
    def block_name(self) -> str:
        return self.block if isinstance(self.block, str) else "{}x{}".format(*self.block)

    def quantize(self, values: torch.Tensor) -> QuantizedTensor:
        return quantize(values, self.format, block=self.block)

    def __str__(self) -> str:
        return f"{self.format} {self.block_name}"


class Pair(NamedTuple):
    w: Operand
    x: Operand | None = None
    peer: str | None = None
    """torch's matmul on the same operands: a name in `products.PEERS`."""

    def __str__(self) -> str:
        """Activations by weight. The activations' block is named where it is not the weight's."""
        if self.x is None:
            return f"{FLOATS} x {self.w}"
        block = "" if self.x.block == self.w.block else f" {self.x.block_name}"
        return f"{self.x.format.partition('_')[0]}{block} x {self.w}"


def _both(format: str, w_block: Block, x_block: Block, peer: str | None = None) -> Pair:
    return Pair(Operand(format, w_block), Operand(format, x_block), peer)


# Every format is timed at its default block against bf16 activations. These tables add to that.
_MORE_PAIRS = (
    _both("int8", "row", "row", "_int_mm"),
    _both("int8", "row", (1, 128)),
    _both("fp8_e4m3", "row", "row", "_scaled_mm"),
    _both("fp8_e4m3", "tensor", "tensor", "_scaled_mm"),
    _both("fp8_e4m3", (128, 128), (1, 128), "_scaled_mm"),
    Pair(Operand("fp8_e4m3", (128, 128))),
)
_MORE_BLOCKS: dict[Block, tuple[Block, ...]] = {"row": ((1, 128), (128, 128), "tensor")}
"""By a format's default block. Formats that scale by row take any block."""
_ONLY_ON_REQUEST = ("fp8_e4m3fnuz", "fp8_e5m2", "fp8_e5m2fnuz")

DEFAULT_FORMATS = tuple(name for name in BY_NAME if name not in _ONLY_ON_REQUEST)


def blocked(format: str) -> list[Operand]:
    default = BY_NAME[format].default_block
    return [Operand(format, block) for block in (default, *_MORE_BLOCKS.get(default, ()))]


def pairs(format: str) -> list[Pair]:
    return [Pair(blocked(format)[0]), *(pair for pair in _MORE_PAIRS if pair.w.format == format)]


def group_of(tokens: int) -> str:
    return "decode" if tokens <= 16 else "mid" if tokens <= 256 else "prefill"


@dataclass(frozen=True)
class Case:
    group: str
    pair: Pair
    shape: Shape
    tokens: int | None = None
    """M, for a product."""

    @property
    def activations(self) -> str | None:
        if self.tokens is None:
            return None
        return FLOATS if self.pair.x is None else self.pair.x.format

    @property
    def operands(self) -> str:
        return str(self.pair.w if self.tokens is None else self.pair)

    @property
    def size(self) -> str:
        return "{}x{}".format(*self.shape) + ("" if self.tokens is None else f" M={self.tokens}")

    def __str__(self) -> str:
        return f"{self.group} {self.operands} {self.size}"


def all_cases(
    device_type: str, formats: list[str], shapes: list[Shape] | None, tokens: list[int] | None
) -> Iterator[Case]:
    """Cases that share a weight are neighbours. Given token counts leave out the conversions."""
    sizes = SIZES[device_type]
    for shape in [] if tokens else shapes or [sizes.conversion]:
        for format in formats:
            for operand in blocked(format):
                yield from (Case(group, Pair(operand), shape) for group in CONVERSIONS)
    for shape in shapes or sizes.weights:
        for format in formats:
            for pair in pairs(format):
                yield from (Case(group_of(m), pair, shape, m) for m in tokens or sizes.tokens)
