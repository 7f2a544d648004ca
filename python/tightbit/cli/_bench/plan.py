"""What is timed: the tables of sizes and operands, and the selection from them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tightbit import QuantizedTensor, quantize
from tightbit._functional.auto import quantizes_on_cpu_only
from tightbit._native.formats import BY_NAME, Block
from tightbit.cli._terminal import block_name

Shape = tuple[int, int]

CONVERSIONS = ("quantize", "dequantize")
PRODUCTS = ("decode", "mid", "prefill")
EXPERTS = "experts"
FLOATS = "bf16"
"""The name of activations that are not quantized."""
SLICED_COLUMNS = "x[:, 1:-15]"
SLICED_FLAT = "x[1:-15]"
VIEWS = (SLICED_COLUMNS, SLICED_FLAT)
"""Inputs at an odd offset: with gaps between their rows, and without."""


NORM = "rms_norm"
ADD_NORM = "add, rms_norm"
SILU = "silu_mul"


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


class Mixture(NamedTuple):
    experts: int
    slots: int
    hidden: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


_QWEN3_30B = Mixture(128, 8, 2048, 768)
_GPT_OSS_20B = Mixture(32, 4, 2880, 2880)
_DEEPSEEK_V3_SHARD = Mixture(32, 8, 7168, 2048)
MIXTURES = {"cuda": (_QWEN3_30B, _GPT_OSS_20B, _DEEPSEEK_V3_SHARD), "cpu": (_QWEN3_30B,)}
_EXPERT_TOKENS = {"cuda": (1, 16, 256, 4096), "cpu": (1, 16, 512)}
_EXPERT_FORMATS = {"cuda": ("nvfp4", "mxfp4", "fp8_e4m3"), "cpu": ("mxfp4", "q4_0", "q4_k", "q8_0")}

ZERO_POINTS = "zp"
STATIC = "static"
GIVEN_GLOBAL_SCALE = "given global"
_GLOBAL_SCALE = 8 / (448 * 6)
"""It suits normal values."""


class Operand(NamedTuple):
    format: str
    block: Block
    variant: str | None = None
    """ZERO_POINTS, or GIVEN_GLOBAL_SCALE or a fused op's STATIC scale in place of a chosen one."""

    @property
    def reads_twice(self) -> bool:
        """Whether quantizing cannot start before the largest value of all is known."""
        return BY_NAME[self.format].has_global_scale and self.variant != GIVEN_GLOBAL_SCALE

    @property
    def block_name(self) -> str:
        return block_name(self.block)

    def quantize(self, values: torch.Tensor) -> QuantizedTensor:
        scale = _global_scale(values.device) if self.variant == GIVEN_GLOBAL_SCALE else None
        symmetric = self.variant != ZERO_POINTS
        return quantize(values, self.format, block=self.block, scale=scale, symmetric=symmetric)

    def __str__(self) -> str:
        return f"{self.format} {self.block_name} {self.variant or ''}".rstrip()


@functools.cache
def _global_scale(device: torch.device) -> torch.Tensor:
    return torch.tensor(_GLOBAL_SCALE, device=device)


class Pair(NamedTuple):
    w: Operand
    x: Operand | None = None
    torch_matmul: str | None = None
    """torch's matmul on the same operands: a name in `products.TORCH_MATMULS`."""
    is_fp4_gemm: bool = False
    """Ours is the drop-in function, on operands that are not packed."""
    device_type: str | None = None
    """The one kind of device that has a reason to run it."""
    round_weights: bool = False

    def __str__(self) -> str:
        """Activations by weight. The activations' block is named where it is not the weight's."""
        if self.is_fp4_gemm:
            return "fp4_gemm"
        if self.x is None:
            return f"{FLOATS} x {self.w}"
        block = "" if self.x.block == self.w.block else f" {self.x.block_name}"
        rounded = " rounded" if self.round_weights else ""
        return f"{self.x.format.partition('_')[0]}{block} x {self.w}{rounded}"


def _both(format: str, w_block: Block, x_block: Block, torch_matmul: str | None = None) -> Pair:
    return Pair(Operand(format, w_block), Operand(format, x_block), torch_matmul)


def _standard(format: str, variant: str | None = None) -> Operand:
    return Operand(format, BY_NAME[format].default_block, variant)


# Every format is timed at its default block against bf16 activations. These tables add to that.
_MORE_PAIRS = (
    _both("int8", "row", "row", "_int_mm"),
    _both("int8", "row", (1, 128)),
    _both("fp8_e4m3", "row", "row", "_scaled_mm"),
    _both("fp8_e4m3", "tensor", "tensor", "_scaled_mm"),
    _both("fp8_e4m3", (128, 128), (1, 128), "_scaled_mm"),
    Pair(Operand("fp8_e4m3", (128, 128))),
    Pair(_standard("int4", ZERO_POINTS)),
    *(
        Pair(_standard(name), Operand("int8", (1, 32)), device_type="cpu")
        for name, format in BY_NAME.items()
        if quantizes_on_cpu_only(format)
    ),
    Pair(_standard("mxfp4"), Operand("fp8_e4m3", "row"), device_type="cuda"),
    Pair(_standard("nvfp4"), Operand("fp8_e4m3", "row"), device_type="cuda"),
    Pair(_standard("nvfp4"), Operand("fp8_e4m3", "row"), device_type="cuda", round_weights=True),
    Pair(_standard("nvfp4"), _standard("nvfp4"), is_fp4_gemm=True),
)
_MORE_BLOCKS: dict[Block, tuple[Block, ...]] = {"row": ((1, 128), (128, 128), "tensor")}
"""By a format's default block. Formats that scale by row take any block."""
_ONLY_ON_REQUEST = (
    *("fp8_e4m3fnuz", "fp8_e5m2", "fp8_e5m2fnuz"),
    *("q4_1", "q5_1", "q2_k", "q3_k", "iq4_nl", "iq4_xs"),
)
_MISALIGNED = (
    _standard("fp8_e4m3"),
    Operand("int8", (1, 128)),
    _standard("nvfp4", GIVEN_GLOBAL_SCALE),
    _standard("q8_0"),
)
"""These are also quantized from each of VIEWS."""
_FUSED: tuple[tuple[str, Block, str | None], ...] = (
    *((fused_op, "row", None) for fused_op in (NORM, ADD_NORM, SILU)),
    *((fused_op, (1, 128), None) for fused_op in (NORM, SILU)),
    *((fused_op, "tensor", STATIC) for fused_op in (NORM, SILU)),
)
"""The fused ops that are timed, to each format that scales by row."""
_COMPILED_BLOCKS: tuple[Block, ...] = ("row", (1, 128), "tensor")
_SMALL_CONVERSIONS = [(16, 4096), (1024, 4096)]
_TO_FLOAT16 = {"q4_k": (18432, 3072)}
"""These are also dequantized to float16, by default at this shape: a diffusion model's layer."""

DEFAULT_FORMATS = tuple(name for name in BY_NAME if name not in _ONLY_ON_REQUEST)


def blocked(format: str) -> list[Operand]:
    default = BY_NAME[format].default_block
    return [Operand(format, block) for block in (default, *_MORE_BLOCKS.get(default, ()))]


def pairs(format: str, device_type: str) -> list[Pair]:
    more = (pair for pair in _MORE_PAIRS if pair.device_type in (None, device_type))
    return [Pair(_standard(format)), *(pair for pair in more if pair.w.format == format)]


def holds(format: str, shape: Shape) -> bool:
    return shape[1] % BY_NAME[format].block_size == 0


def group_of(tokens: int) -> str:
    return "decode" if tokens <= 16 else "mid" if tokens <= 256 else "prefill"


@dataclass(frozen=True)
class Case:
    group: str
    pair: Pair
    shape: Shape
    tokens: int | None = None
    """M, for a product."""
    view: str | None = None
    """One of VIEWS, for `quantize`."""
    to_float16: bool = False
    """For `dequantize`, in place of bf16."""
    into_out: bool = False
    """For `dequantize` on a CPU, to memory that is mapped already."""
    on_one_thread: bool = False
    """For `quantize` on a CPU, to be beside ggml's encoder."""
    fused_op: str | None = None
    """NORM, ADD_NORM or SILU, fused with `quantize`."""
    beside_compiler: bool = False
    """For `quantize` to FP8, to be beside `torch.compile`."""
    mixture: Mixture | None = None
    """For a whole block of experts. `shape` is then that of gate and up together."""

    @property
    def activations(self) -> str | None:
        if self.tokens is None:
            return None
        return FLOATS if self.pair.x is None else self.pair.x.format

    @property
    def operands(self) -> str:
        if self.fused_op is not None:
            return f"{self.fused_op} to {self.pair.w}"
        if self.view is not None:
            return f"{self.pair.w} from {self.view}"
        if self.on_one_thread:
            return f"{self.pair.w} on one thread"
        if self.into_out:
            return f"{self.pair.w} into out"
        if self.to_float16:
            return f"{self.pair.w} to fp16"
        return str(self.pair.w if self.tokens is None else self.pair)

    @property
    def size(self) -> str:
        sizes = str(self.mixture or "{}x{}".format(*self.shape))
        return sizes + ("" if self.tokens is None else f" M={self.tokens}")

    def __str__(self) -> str:
        return f"{self.group} {self.operands} {self.size}"


def all_cases(
    device_type: str, formats: list[str], shapes: list[Shape] | None, tokens: list[int] | None
) -> Iterator[Case]:
    """Cases that share a weight are neighbours. Given token counts leave out the conversions."""
    sizes = SIZES[device_type]
    if not tokens:
        for case in _conversions(formats, shapes, sizes.conversion):
            yield case
            if device_type == "cpu" and case.group == "dequantize" and not case.to_float16:
                yield replace(case, into_out=True)
    if not tokens and device_type == "cpu":
        yield from _on_one_thread(formats, shapes or [sizes.conversion])
    for shape in shapes or sizes.weights:
        for format in (format for format in formats if holds(format, shape)):
            for pair in pairs(format, device_type):
                yield from (Case(group_of(m), pair, shape, m) for m in tokens or sizes.tokens)


def expert_cases(
    device_type: str, formats: list[str], mixtures: list[Mixture], tokens: list[int] | None
) -> Iterator[Case]:
    for mixture in mixtures or MIXTURES[device_type]:
        shape = (2 * mixture.width, mixture.hidden)
        for format in formats or _EXPERT_FORMATS[device_type]:
            if not (holds(format, shape) and holds(format, (mixture.hidden, mixture.width))):
                continue
            for pair in filter(_suits_experts, pairs(format, device_type)):
                for count in tokens or _EXPERT_TOKENS[device_type]:
                    yield Case(EXPERTS, pair, shape, count, mixture=mixture)


def _suits_experts(pair: Pair) -> bool:
    is_dense_only = pair.is_fp4_gemm or pair.round_weights or pair.w.block == "tensor"
    return not is_dense_only and (pair.w.format != "nvfp4" or pair.device_type != "cuda")


def compiler_cases(device_type: str, formats: list[str], shapes: list[Shape] | None) -> list[Case]:
    """Those that `torch.compile` can be beside. Each costs a compilation, so they are few."""
    cases = []
    for format in (format for format in formats if BY_NAME[format].is_plain_fp8):
        for shape in shapes or _SMALL_CONVERSIONS:
            cases += [Case("quantize", Pair(Operand(format, b)), shape) for b in _COMPILED_BLOCKS]
            cases += _fused_cases(format, shape)
        if not shapes:
            whole = Pair(Operand(format, "tensor"))
            cases.append(Case("quantize", whole, SIZES[device_type].conversion))
    return [replace(case, beside_compiler=True) for case in cases]


def _fused_cases(format: str, shape: Shape) -> Iterator[Case]:
    for fused_op, block, variant in _FUSED if BY_NAME[format].default_block == "row" else ():
        yield Case("quantize", Pair(Operand(format, block, variant)), shape, fused_op=fused_op)


def _on_one_thread(formats: list[str], shapes: list[Shape]) -> Iterator[Case]:
    for shape in shapes:
        for format in formats:
            if BY_NAME[format].has_inline_scales and holds(format, shape):
                yield Case("quantize", Pair(_standard(format)), shape, on_one_thread=True)


def _conversions(formats: list[str], shapes: list[Shape] | None, default: Shape) -> Iterator[Case]:
    for shape in shapes or [default]:
        for format in (format for format in formats if holds(format, shape)):
            if BY_NAME[format].has_global_scale:
                yield Case("quantize", Pair(_standard(format, GIVEN_GLOBAL_SCALE)), shape)
            for operand in blocked(format):
                yield from (Case(group, Pair(operand), shape) for group in CONVERSIONS)
            yield from _fused_cases(format, shape)
            for operand in (operand for operand in _MISALIGNED if operand.format == format):
                yield from (Case("quantize", Pair(operand), shape, view=view) for view in VIEWS)
            if format in _TO_FLOAT16:
                size = shape if shapes else _TO_FLOAT16[format]
                yield Case("dequantize", Pair(_standard(format)), size, to_float16=True)
