"""GGUF's blocks, written again from their specification. It needs only torch, on any device.

    value = (scale * sub_scale) * level + sign * (min * sub_min)

A field is a function from the indexes of its numbers to their pieces, lowest first. A piece is
(byte, shift, bits).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SIGNED_BYTES = (*range(128), *range(-128, 0))


class Layout(NamedTuple):
    values: int
    bytes: int
    levels: Sequence[int]
    """What each code stands for."""
    code: Callable
    scale: int = 0
    """The place of a float16."""
    min: int | None = None
    sign: int = 1
    group: int = 32
    sub_levels: Sequence[int] = ()
    sub_scale: Callable | None = None
    sub_min: Callable | None = None


def _halves(start):
    return lambda i: [(start + i % 16, i // 16 * 4, 4)]


def _five_bits(start):
    return lambda i: [*_halves(start + 4)(i), (start + i // 8, i % 8, 1)]


def _pairs(start, i):
    return start + 32 * (i // 128) + i % 32, 2 * (i // 32 % 4), 2


def _nibbles(start, i):
    return start + 32 * (i // 64) + i % 32, 4 * (i // 32 % 2), 4


def _six_bits(which):
    def pieces(j):
        early = j < 4
        own = 4 + 4 * which + j % 4
        low = torch.where(early, own, 8 + j), torch.where(early, 0, 4 * which), 4
        return [low, (own, torch.where(early, 4, 6), 2)]

    return pieces


_SIX_BIT_SCALES = {
    "min": 2,
    "sign": -1,
    "sub_levels": range(64),
    "sub_scale": _six_bits(0),
    "sub_min": _six_bits(1),
}
LAYOUTS = {
    "q4_0": Layout(32, 18, range(-8, 8), _halves(2)),
    "q4_1": Layout(32, 20, range(16), _halves(4), min=2),
    "q5_0": Layout(32, 22, range(-16, 16), _five_bits(2)),
    "q5_1": Layout(32, 24, range(32), _five_bits(4), min=2),
    "q8_0": Layout(32, 34, SIGNED_BYTES, lambda i: [(2 + i, 0, 8)]),
    "q2_k": Layout(
        *(256, 84, range(4), lambda i: [_pairs(16, i)]),
        scale=80,
        min=82,
        sign=-1,
        group=16,
        sub_levels=range(16),
        sub_scale=lambda j: [(j, 0, 4)],
        sub_min=lambda j: [(j, 4, 4)],
    ),
    "q3_k": Layout(
        *(256, 110, range(-4, 4), lambda i: [_pairs(32, i), (i % 32, i // 32, 1)]),
        scale=108,
        group=16,
        sub_levels=range(-32, 32),
        sub_scale=lambda j: [(96 + j % 8, j // 8 * 4, 4), (104 + j % 4, j // 4 * 2, 2)],
    ),
    "q4_k": Layout(256, 144, range(16), lambda i: [_nibbles(16, i)], **_SIX_BIT_SCALES),
    "q5_k": Layout(
        *(256, 176, range(32), lambda i: [_nibbles(48, i), (16 + i % 32, i // 32, 1)]),
        **_SIX_BIT_SCALES,
    ),
    "q6_k": Layout(
        *(256, 210, range(-32, 32)),
        lambda i: [(64 * (i // 128) + i % 64, i // 64 % 2 * 4, 4), _pairs(128, i)],
        scale=208,
        group=16,
        sub_levels=SIGNED_BYTES,
        sub_scale=lambda j: [(192 + j, 0, 8)],
    ),
    "iq4_nl": Layout(32, 18, UNEVEN, _halves(2)),
    "iq4_xs": Layout(
        *(256, 136, UNEVEN, lambda i: [(8 + i // 32 * 16 + i % 16, i % 32 // 16 * 4, 4)]),
        sub_levels=range(-32, 32),
        sub_scale=lambda j: [(4 + j // 2, j % 2 * 4, 4), (2 + j // 4, j % 4 * 2, 2)],
    ),
}
WITH_OFFSETS = tuple(name for name, layout in LAYOUTS.items() if layout.min is not None)


def values(data, format):
    """In float32. Each product is exact, so the one rounding is that of the sum."""
    layout = LAYOUTS[format]
    blocks = _blocks(data, layout)
    return _on_lines(blocks, layout, _read(blocks, layout.code, layout.values, layout.levels))


def reach(data, format):
    """For each value, the largest magnitude that any code would have in its place."""
    layout = LAYOUTS[format]
    ends = (_on_lines(_blocks(data, layout), layout, end(layout.levels)) for end in (min, max))
    return torch.maximum(*map(torch.abs, ends))


def arbitrary_bytes(format, shape):
    layout = LAYOUTS[format]
    size = (*shape[:-1], shape[-1] // layout.values * layout.bytes)
    return torch.randint(256, size, dtype=torch.uint8)


def finite_blocks(format, shape):
    """Every field spans its range, but for the infinities and NaNs of float16."""
    layout, data = LAYOUTS[format], arbitrary_bytes(format, shape)
    for place in {layout.scale, layout.min} - {None}:
        high = _blocks(data, layout)[..., place + 1]
        high[high & 0x7C == 0x7C] ^= 0x40
    return data


def random_blocks(format, shape, exact):
    """Values of about 1, or with `exact`, 8-bit integers under a power of two for each block."""
    layout, data = LAYOUTS[format], arbitrary_bytes(format, shape)
    blocks = _blocks(data, layout)
    count, top = (*blocks.shape[:-1], 1), max(map(abs, layout.levels))

    def signed(magnitudes):
        return magnitudes * (torch.randint(2, count) * 2 - 1)

    if exact:
        scale = signed(torch.exp2(torch.randint(-6, -3, count).float()))
        least = scale * (1 if layout.sub_min else torch.randint(-top, top + 1, count))
        small = torch.tensor([i for i, n in enumerate(layout.sub_levels) if abs(n) * top <= 128])
        for field in filter(None, (layout.sub_scale, layout.sub_min)):
            size = (*count[:-1], layout.values // layout.group)
            _write(blocks, field, small[torch.randint(len(small), size)])
    else:
        scale, least = (
            signed(torch.exp2(torch.rand(count) * 3 - 1)) / max(layout.sub_levels, default=1)
            for _ in range(2)
        )
        scale /= top
    for place, number in ((layout.scale, scale), (layout.min, least)):
        if place is not None:
            half = number.half().view(torch.int16)
            blocks[..., place : place + 2] = torch.cat([half, half >> 8], -1).to(torch.uint8)
    return data


def _blocks(data, layout):
    return data.unflatten(-1, (data.shape[-1] // layout.bytes, layout.bytes))


def _on_lines(blocks, layout, levels):
    def factor(place, field):
        number = blocks[..., place].int() | blocks[..., place + 1].int() << 8
        half = number.short().view(torch.float16).float()[..., None]
        if field is not None:
            half = half * _read(blocks, field, layout.values // layout.group, layout.sub_levels)
        return half.repeat_interleave(layout.group, -1)

    result = factor(layout.scale, layout.sub_scale) * levels
    if layout.min is not None:
        result = result + layout.sign * factor(layout.min, layout.sub_min)
    return result.flatten(-2)


def _read(blocks, field, count, levels):
    number, place = 0, 0
    for byte, shift, bits in field(torch.arange(count, device=blocks.device)):
        number = number | (blocks[..., byte].long() >> shift & 2**bits - 1) << place
        place += bits
    return torch.tensor(levels, dtype=torch.float32, device=blocks.device)[number]


def _write(blocks, field, numbers):
    for index in range(numbers.shape[-1]):
        number = numbers[..., index]
        for byte, shift, bits in field(torch.tensor(index)):
            mask = 2**bits - 1
            kept = blocks[..., int(byte)].long() & ~(mask << int(shift))
            blocks[..., int(byte)] = (kept | (number & mask) << int(shift)).to(torch.uint8)
            number = number >> bits
