"""bitsandbytes' NF4: a matrix as one run of nibbles, the first high, and a scale for each block.

The names of a weight's other tensors go on from its own. One holds JSON, which gives its shape.
"""

import functools
import math
import re

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import FLOAT_DTYPES
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints.conventions.parts import Parts, Reader, paired

METHOD = "bitsandbytes"
PREFIX = "weight."
STATE = f"{PREFIX}quant_state.bitsandbytes__nf4"
BYTES_PER_VALUE = 1 / 2 + 4 / 64
"""Once it is loaded, with a float32 for each scale."""

_OF_A_WEIGHT = re.compile(r"(.+)\.(weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))")
_STORAGE = (torch.uint8, torch.int8, *FLOAT_DTYPES)
"""For FSDP, the bytes may be labelled as the floats beside them."""
_HARMLESS = (
    *("quant_method", "load_in_4bit", "_load_in_4bit", "bnb_4bit_compute_dtype"),
    *("bnb_4bit_quant_storage", "bnb_4bit_use_double_quant", "llm_int8_skip_modules"),
    *("llm_int8_threshold", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
)


def reader(settings: Settings) -> Reader:
    settings.choice("load_in_8bit", [False], False)
    settings.choice("bnb_4bit_quant_type", ["nf4"])
    settings.finish(*_HARMLESS)
    return _read_layer


def split_name(name: str) -> tuple[str, str]:
    """A tensor's module, and its part."""
    if match := _OF_A_WEIGHT.fullmatch(name):
        return match[1], match[2]
    module, _, part = name.rpartition(".")
    return module, part


def _read_layer(parts: Parts) -> Layer:
    text = parts.take(STATE, (math.prod(parts.header(STATE).shape),), [torch.uint8])
    state = Settings.parse(text.numpy().tobytes(), f"{parts.module}.{STATE}")
    state.choice("quant_type", ["nf4"])
    (rows, columns), block = state.pair("shape"), state.count("blocksize")
    # Blocks run on from row to row. Smaller ones, with repeated scales, lose nothing.
    width = math.gcd(block, columns)
    if width % 2 != 0:
        raise state.refusal("shape" if columns % 2 else "blocksize", "even along a row")

    size = parts.header("weight").dtype.itemsize
    stored = parts.take("weight", (-(-rows * columns // (2 * size)),), _STORAGE)
    codes = stored.view(torch.uint8)[: rows * columns // 2].view(rows, -1)
    levels = parts.take(f"{PREFIX}quant_map", (16,))
    parts.require(f"{PREFIX}quant_map", levels == _levels(), levels, "NF4's levels")

    scales = _scales(parts, state, -(-rows * columns // block))
    state.finish("dtype")
    if width != block:
        scales = scales[torch.arange(0, rows * columns, width, device="cpu") // block]
    data = codes << 4 | codes >> 4
    return Layer(
        QuantizedTensor("nf4", (rows, columns), data, scales.view(rows, -1), block=(1, width))
    )


def _scales(parts: Parts, state: Settings, count: int) -> Tensor:
    """Nested ones are bytes, with a table, scales and an offset of their own."""

    def floats(part: str, length: int) -> Tensor:
        values = parts.take(PREFIX + part, (length,)).float()
        parts.require(PREFIX + part, values.isfinite(), values, "finite")
        return values

    if not state.has("nested_blocksize"):
        return floats("absmax", count)
    state.choice("nested_dtype", ["float32"])
    block = state.count("nested_blocksize")
    codes = parts.take(f"{PREFIX}absmax", (count,), [torch.uint8])
    factors = floats("nested_absmax", -(-count // block))[
        torch.arange(count, device="cpu") // block
    ]
    scales = floats("nested_quant_map", 256)[codes.long()] * factors
    scales += state.get("nested_offset", float)
    if not scales.isfinite().all():
        raise FileError(f"{parts.name(STATE)} must give finite scales")
    return scales


@functools.cache
def _levels() -> Tensor:
    codes = paired(torch.arange(16, dtype=torch.uint8, device="cpu")[None])
    return QuantizedTensor("nf4", (1, 16), codes, torch.ones(1, 1, device="cpu")).dequantize()[0]
