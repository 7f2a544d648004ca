"""Stacks of experts as vLLM's `fused_experts` takes them, with their values in float64."""

import torch

from support.checkpoint_samples import random_scales, words

EXPERTS, HIDDEN, CHANNELS = 4, 128, 64
SCHEMES = {
    "fp8 by tensor": ("fp8_w8a8", None, {}),
    "fp8 by channel": ("fp8_w8a8", (1, 0), {}),
    "fp8 in blocks": ("fp8_w8a8", (64, 64), {"block_shape": [64, 64]}),
    "w8a8": ("int8_w8a8", (1, 0), {}),
    "w8a16": ("int8_w8a16", (1, 0), {}),
    "w8a16 in groups": ("int8_w8a16", (1, 32), {"block_shape": [0, 32]}),
    "w8a16 with zero points": ("int8_w8a16", (1, 32), {"block_shape": [0, 32]}),
    "w4a16": ("int4_w4a16", (1, 32), {"block_shape": [0, 32]}),
    "w4a16 with zero points": ("int4_w4a16", (1, 32), {"block_shape": [0, 32]}),
}
"""vLLM's name, the rows and columns of a block (0 for all), and further settings."""


def _stack(scheme, rows, columns):
    name, block, settings = SCHEMES[scheme]
    height, width = (n or whole for n, whole in zip(block or (0, 0), (rows, columns), strict=True))
    shape, table = (EXPERTS, rows, columns), (EXPERTS, rows // height, columns // width)
    top = 16 if name == "int4_w4a16" else 256
    scale, zeros, stored_zeros = random_scales(0.25 / top, *table), torch.zeros(table), None
    if name == "fp8_w8a8":
        stored = (60 * torch.randn(shape)).to(torch.float8_e4m3fn)
        codes = stored.double()
    elif not settings:
        stored = codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    else:
        codes, zeros = torch.randint(top, shape), zeros + top // 2
        stored = words(codes).view(torch.uint8) if top == 16 else codes.to(torch.uint8)
        if "zero points" in scheme:
            zeros = torch.randint(top // 4, 3 * top // 4, table)
            pairs = zeros[:, 0::2] + 16 * zeros[:, 1::2]
            stored_zeros = (pairs if top == 16 else zeros).to(torch.uint8)

    def spread(table):
        return table.double().repeat_interleave(height, 1).repeat_interleave(width, 2)

    values = (codes.double() - spread(zeros)) * spread(scale)
    return stored, scale.flatten() if block is None else scale, stored_zeros, values


def stacks(scheme, device="cpu"):
    """`w1` and `w2`, the arguments of vLLM's configuration for them, and their values."""
    codes, values, settings = [], [], dict(SCHEMES[scheme][2])
    for name, shape in (("w1", (2 * CHANNELS, HIDDEN)), ("w2", (HIDDEN, CHANNELS))):
        stored, scale, zeros, exact = _stack(scheme, *shape)
        codes.append(stored.to(device))
        values.append(exact.to(device))
        settings[f"{name}_scale"] = scale.to(device)
        if zeros is not None:
            settings[f"{name}_zp"] = zeros.to(device)
    return codes, settings, values
