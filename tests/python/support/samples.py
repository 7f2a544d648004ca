"""Test data. It is drawn on the CPU, so that a seed means the same on every device."""

import torch

import tightbit as tb
from support import gguf_oracle, oracle
from support.comparisons import FIELDS, assert_same_bits, bits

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


def _row_factors(shape, exact):
    factors = torch.exp2(torch.randint(-1, 2, (*shape[:-1], 1)).float())
    return factors if exact else factors * 0.7


def operand(kind, shape, block="row", *, exact=False, global_scale=False, device="cpu"):
    """Floats if `kind` is a dtype, else a QuantizedTensor. "int8+zp" has zero points.

    `exact` gives small integers under powers of two, whose products no kernel may round.
    Otherwise the codes span their range. Float scales have both signs, and INT4's either dtype.
    A format with a block of its own ignores `block`.
    """
    if isinstance(kind, torch.dtype):
        return (small_integers(shape) if exact else torch.randn(shape)).to(kind).to(device)
    if kind in oracle.GGUF:
        data = gguf_oracle.random_blocks(kind, shape, exact)
        factors = _row_factors(shape, exact) if global_scale else None
        return tb.QuantizedTensor(kind, shape, data, global_scale=factors).to(device)
    format = kind.removesuffix("+zp")
    block = oracle.FIXED_BLOCKS.get(format, block)
    top, blocks = oracle.top(format), oracle.scale_shape(shape, block)
    if exact:
        codes, scale = small_integers(shape), torch.exp2(torch.randint(-1, 2, blocks).float())
    else:
        scale = torch.exp2(torch.rand(blocks) * 3 - 1) / top
        if format == "int8":
            codes = torch.randint(-128, 128, shape)
        elif format not in oracle.FOUR_BIT:
            codes = (torch.randn(shape) * (top / 3)).clamp(-top, top)
    tables = {}
    if kind == "int4+zp":
        reach = 3 if exact else 8
        tables["zero_point"] = torch.randint(8 - reach, 8 + reach, blocks, dtype=torch.uint8)
    elif kind != format:
        reach = 3 if exact else 127
        tables["zero_point"] = torch.randint(-reach, reach + 1, blocks, dtype=torch.int32)
    if global_scale:
        tables["global_scale"] = _row_factors(shape, exact)
    elif format == "nvfp4":
        tables["global_scale"] = torch.tensor(0.5 if exact else 0.7)

    if format not in oracle.FOUR_BIT:
        data = codes.to(oracle.code_dtype(format))
    elif exact:
        data = nibbles_of(codes, format)
    else:
        data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    if format not in oracle.FIXED_BLOCKS:
        scale = scale * _signs(blocks)
    dtype = torch.float16 if format == "int4" and torch.rand(()) < 0.5 else torch.bfloat16
    scale = oracle.stored_scales(scale, format, dtype)
    return tb.QuantizedTensor(format, shape, data, scale, block=block, **tables).to(device)


def nibbles_of(integers, format):
    """The `data` of integers from -4 to 4. NF4 has only their signs."""
    tables = {"int4": range(4, 13), "nf4": [0] * 4 + [7] + [15] * 4}
    table = tables.get(format, [14, 13, 12, 10, 0, 2, 4, 5, 6])
    return oracle.to_data(torch.tensor(table, dtype=torch.uint8)[integers.long() + 4], format)


def rounded(x, format, block=None, symmetric=True, rule="absmax", global_scale=None):
    """`x` as the oracle quantizes it, on the device of `x`."""
    block = oracle.FIXED_BLOCKS.get(format, block)
    if format == "nvfp4":
        global_scale = oracle.choose_global_scale(x) if global_scale is None else global_scale.cpu()
    data, scale, zeros = oracle.quantize(
        x, format, block, symmetric, rule, global_scale=global_scale
    )
    tables = {"zero_point": zeros, "global_scale": global_scale}
    return tb.QuantizedTensor(format, x.shape, data, scale, block=block, **tables).to(x.device)


def with_fields(q, **changes):
    fields = {name: getattr(q, name) for name in FIELDS} | changes
    shape = (*fields["data"].shape[:-1], q.shape[-1])
    return tb.QuantizedTensor(q.format, shape, block=q.block, **fields)


def with_column_order(q):
    return with_fields(q, column_order=torch.randperm(q.shape[-1]).to(q.device, torch.int32))


def poisoned(shape, dtype, device):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((size,), POISON, dtype=torch.uint8, device=device).view(dtype).view(shape)


def check_framed_quantize(x, q, margin):
    """Quantizing `x` into the middle of poisoned frames writes `q` there, and nothing else."""
    frames, outputs = [], []
    for part in (q.data, q.scale):
        shape = (part.shape[0] + 2, part.shape[1] + 2 * margin)
        frames.append(poisoned(shape, part.dtype, x.device))
        outputs.append(frames[-1][1:-1, margin:-margin])
    torch.ops.tightbit.quantize_into(*outputs, x, q._descriptor(), global_scale=q.global_scale)
    for frame, part in zip(frames, (q.data, q.scale), strict=True):
        expected = bits(poisoned(frame.shape, frame.dtype, x.device))
        expected[1:-1, margin:-margin] = bits(part)
        assert_same_bits(bits(frame), expected, f"{q} {margin}")


VIEWS = ("misaligned", "padded", "odd_padding", "transposed", "stepped")


def as_view(tensor, kind):
    """The same values with other strides or another offset, with poison all around them."""
    if tensor.dim() == 0:
        return tensor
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
