"""Test data. It is drawn on the CPU, so that a seed means the same on every device."""

import torch

import oracle
import tightbit as tb
from comparisons import bits

POISON = 0x7F
"""A byte that is NaN or huge in every dtype."""


def varied(shape, dtype=torch.float32):
    """Normal values whose size changes from row to row and from column to column."""
    rows = torch.exp2(torch.randint(-6, 7, (*shape[:-1], 1)).float())
    columns = torch.exp2(torch.randint(-3, 4, shape[-1:]).float())
    return (torch.randn(shape) * rows * columns).to(dtype)


def every_value(dtype):
    """All 65536 values of a 16-bit float."""
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def rounding_edges(format):
    """Every finite code, every midpoint between two, and the float32 neighbours of both."""
    codes = oracle.code_values(format)
    codes = codes[codes.isfinite()].unique()
    points = torch.cat([codes, (codes[1:] + codes[:-1]) / 2]).float()
    far = torch.full_like(points, torch.inf)
    return torch.cat([points, points.nextafter(far), points.nextafter(-far)])


def small_integers(shape, limit=4):
    return torch.randint(-limit, limit + 1, shape).float()


def _signs(shape):
    return torch.randint(0, 2, shape) * 2.0 - 1


def operand(kind, shape, block="row", *, exact=False, global_scale=False, device="cpu"):
    """Floats if `kind` is a dtype, else a QuantizedTensor. "int8+zp" has zero points.

    `exact` gives small integers under powers of two, whose products no kernel may round.
    Otherwise the codes span their range. Scales have both signs.
    """
    if isinstance(kind, torch.dtype):
        return (small_integers(shape) if exact else torch.randn(shape)).to(kind).to(device)
    format = kind.removesuffix("+zp")
    top, blocks = oracle.top(format), oracle.scale_shape(shape, block)
    if exact:
        codes, scale = small_integers(shape), torch.exp2(torch.randint(-1, 2, blocks).float())
    else:
        scale = torch.exp2(torch.rand(blocks) * 3 - 1) / top
        if format == "int8":
            codes = torch.randint(-128, 128, shape)
        else:
            codes = (torch.randn(shape) * (top / 3)).clamp(-top, top)
    tables = {}
    if kind != format:
        reach = 3 if exact else 127
        tables["zero_point"] = torch.randint(-reach, reach + 1, blocks, dtype=torch.int32)
    if global_scale:
        factors = torch.exp2(torch.randint(-1, 2, (*shape[:-1], 1)).float())
        tables["global_scale"] = factors if exact else factors * 0.7
    data = codes.to(oracle.code_dtype(format))
    scale = scale * _signs(blocks)
    return tb.QuantizedTensor(format, shape, data, scale, block=block, **tables).to(device)


def rounded(x, format, block):
    """`x` as the oracle quantizes it, on the device of `x`."""
    data, scale, _ = oracle.quantize(x, format, block)
    return tb.QuantizedTensor(format, x.shape, data, scale, block=block).to(x.device)


def with_fields(q, **changes):
    fields = {name: getattr(q, name) for name in ("data", "scale", "zero_point", "global_scale")}
    fields |= changes
    return tb.QuantizedTensor(q.format, fields["data"].shape, block=q.block, **fields)


def poisoned(shape, dtype, device):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((size,), POISON, dtype=torch.uint8, device=device).view(dtype).view(shape)


VIEWS = ("misaligned", "padded", "odd_padding", "transposed", "stepped")


def as_view(tensor, kind):
    """The same values with other strides or another offset, with poison all around them."""
    *leading, columns = tensor.shape

    def space(*shape):
        return bits(poisoned(shape, tensor.dtype, tensor.device))

    if kind == "misaligned":
        view = space(tensor.numel() + 2)[1:-1].view(tensor.shape)
    elif kind == "padded":
        view = space(*leading, columns + 64 - columns % 32)[..., :columns]
    elif kind == "odd_padding":
        view = space(*leading, columns + 7)[..., 3 : 3 + columns]
    elif kind == "transposed":
        view = space(*reversed(tensor.shape)).permute(*reversed(range(tensor.dim())))
    else:
        view = space(*leading, 2 * columns)[..., ::2]
    return view.copy_(bits(tensor)).view(tensor.dtype)


def operand_view(value, kind):
    """`as_view`, for each tensor of floats or of a QuantizedTensor."""
    return torch.utils._pytree.tree_map(lambda tensor: as_view(tensor, kind), value)
