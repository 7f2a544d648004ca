"""Comparisons that bound every element, and say where the first wrong one is."""

import torch
from torch.utils import _pytree as pytree

from support import gguf_oracle, oracle

INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

FIELDS = ("data", "scale", "zero_point", "global_scale", "column_order")

FLOAT32_STEP = 2.0**-23
"""Allowed for each term of a sum. A whole step, because tensor cores truncate."""
BFLOAT16_ROUNDING = 2.0**-8
FLOAT16_ROUNDING = 2.0**-11
HOPPER_FP8_ERROR = 2.0**-6
FP8_MMA_TARGETS = ("sm_89", "sm_90a", "sm_120")
EPILOGUE_STEPS = 8
GGUF_ROUNDINGS = 1.02
NF4_ROUNDINGS = 3.02
"""On a GPU: of the level, of the scale, and of their product."""
NF4_IN_WORDS = 2.0**-12
OFFSET_ROUNDINGS = 3


def bits(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def assert_everywhere(holds, actual, expected, context=""):
    if bool(holds.all()):
        return
    wrong = (~holds).nonzero()
    first = tuple(wrong[0].tolist())
    got, wanted = (t.expand(holds.shape)[first].cpu().double().item() for t in (actual, expected))
    raise AssertionError(
        f"{context}: {len(wrong)} of {holds.numel()} are wrong, from {first} to "
        f"{tuple(wrong[-1].tolist())}. The first is {got!r}, not {wanted!r}"
    )


def assert_same_bits(actual, expected, context=""):
    """The same dtype, shape and bytes, NaN payloads aside."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    actual, expected = actual.detach(), expected.detach()
    if torch.equal(bits(actual), bits(expected).to(actual.device)):
        return
    actual, expected = actual.cpu(), expected.cpu()
    both_nan = actual.float().isnan() & expected.float().isnan()
    assert_everywhere((bits(actual) == bits(expected)) | both_nan, actual, expected, context)


def assert_same_quantized(actual, expected, context=""):
    described = [(q.format, q.shape, q.block) for q in (actual, expected)]
    assert described[0] == described[1], context
    for name in FIELDS:
        ours, theirs = getattr(actual, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), f"{context} {name}"
        if ours is not None:
            assert_same_bits(ours, theirs, f"{context} {name}")


def assert_same_leaves(actual, expected, context=""):
    """`assert_same_bits`, for each tensor in two pytrees."""
    leaves = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    for index, (ours, theirs) in enumerate(leaves):
        assert (ours is None) == (theirs is None), f"{context}, tensor {index}"
        if theirs is not None:
            assert_same_bits(ours, theirs, f"{context}, tensor {index}")


def has_block_scales(operand):
    scale = getattr(operand, "scale", None)
    return scale is not None and scale.shape[-1:] not in ((), (1,))


def _may_round(operand):
    """Whether code times block scale may not fit 16 bits. In NVFP4 and MX it always does."""
    return has_block_scales(operand) and operand.format not in oracle.FIXED_BLOCKS


def _weight_rounding(x, w):
    if w.format in ("int4", *oracle.GGUF) and isinstance(x, torch.Tensor):
        # A float32 scale is itself rounded to float16 first.
        float16 = FLOAT16_ROUNDING * (1 + (w.format == "int4" and w.scale.dtype == torch.float32))
        return {torch.bfloat16: BFLOAT16_ROUNDING, torch.float16: float16}.get(x.dtype, 0)
    return BFLOAT16_ROUNDING


def _nf4_rounding(x, target):
    if not target.startswith("sm_"):
        return NF4_IN_WORDS if getattr(x, "format", None) == "int8" else 0
    kind = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    roundings = {torch.bfloat16: BFLOAT16_ROUNDING, torch.float16: FLOAT16_ROUNDING}
    return NF4_ROUNDINGS * roundings.get(kind, 0)


def _magnitudes(w):
    """What each weight's error is in proportion to."""
    if w.format not in gguf_oracle.WITH_OFFSETS:
        return oracle.exact_values(w).abs()
    reach = OFFSET_ROUNDINGS * gguf_oracle.reach(w.data, w.format).double()
    return reach if w.global_scale is None else reach * w.global_scale.abs()


def relative_bound(x, w, target):
    """The published bound on a product's error, as a share of the sum of its terms' magnitudes."""
    bound = (w.shape[-1] + EPILOGUE_STEPS) * FLOAT32_STEP
    is_widened = w.format not in oracle.EIGHT_BIT and getattr(x, "zero_point", None) is not None
    bound += BFLOAT16_ROUNDING * (_may_round(x) or is_widened)
    if w.format == "nf4":
        return bound + _nf4_rounding(x, target)
    bound += _weight_rounding(x, w) * (GGUF_ROUNDINGS if w.format in oracle.GGUF else _may_round(w))
    x_format = getattr(x, "format", None)
    both_fp8 = x_format in oracle.FP8 and w.format in oracle.FP8
    both_fp8 |= x_format == "fp8_e4m3" and w.format in ("mxfp4", "nvfp4")
    return max(bound, HOPPER_FP8_ERROR) if both_fp8 and target in FP8_MMA_TARGETS else bound


def product_limits(x, w, bias, dtype, target):
    """The float64 product, and how far each element of a correct output may be from it."""
    expected = oracle.product(x, w, bias)
    magnitude = oracle.exact_values(x).abs() @ _magnitudes(w).T
    error = relative_bound(x, w, target) * magnitude + FLOAT32_STEP * expected.abs()
    info = torch.finfo(dtype)
    return expected, error + (expected.abs() + error).clamp(min=info.tiny) * info.eps / 2


def assert_product(out, x, w, bias=None, target=None, context=""):
    """`out` is `x @ w.T + bias`. Without a target, on whichever the device prefers."""
    target = target or ("sm_90a" if out.is_cuda else "")
    expected, allowed = product_limits(x, w, bias, out.dtype, target)
    assert out.shape == expected.shape, context
    out = out.detach()
    assert_everywhere((out.double() - expected).abs() <= allowed, out, expected, context)
