"""vLLM's fused ops: its roundings and layouts, with tightbit's scales and codes."""

import itertools

import pytest
import torch

from support import oracle, samples
from support.comparisons import assert_same_bits, bits
from tightbit.compat import vllm

EPSILON = 1e-5
CODES = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e4m3fnuz: "fp8_e4m3fnuz", torch.int8: "int8"}
FLIPS = 2e-3
"""The share of codes that may differ: a last bit of float32 can turn a rounding to 16 bits. Leaving
out one of those roundings changes several times as many."""


@pytest.fixture(params=[(torch.bfloat16, 1024), (torch.float16, 1024), (torch.bfloat16, 1001)])
def operands(request, backend):
    """x, a residual and a weight. An odd width takes the GPU's other kernel."""
    dtype, columns = request.param
    shapes = ((2, 8, columns), (2, 8, columns), (columns,))
    return [torch.randn(shape).to(backend.device, dtype) for shape in shapes]


def normalized(z, weight):
    z = z.cpu().double()
    unit = z / (z.square().mean(-1, keepdim=True) + EPSILON).sqrt()
    return unit.float().to(weight.dtype) * weight.cpu()


def silu(gate):
    return torch.nn.functional.silu(gate.cpu().double()).float()


def output(x, dtype=torch.float8_e4m3fn):
    return samples.poisoned(x.shape, dtype, x.device)


def assert_codes(result, expected, context=""):
    steps = (bits(result).cpu().int() - bits(expected).int()).abs()
    assert ((steps <= 1) | (steps == 255)).all(), context
    assert steps.count_nonzero() <= FLIPS * steps.numel(), context


def assert_dynamic(result, scale, values, block, ceiling=torch.inf):
    format = CODES[result.dtype]
    _, scales, _ = oracle.quantize(values, format, block, ceiling=ceiling)
    scale = scale.cpu().reshape(scales.shape)
    errors = (scale / scales - 1).abs()
    assert errors.max() <= 2 * torch.finfo(torch.bfloat16).eps
    assert (errors > 2.0**-20).count_nonzero() <= 1
    assert_codes(result, oracle.encode(values, format, block, scale), (format, block))


def test_static_scales(operands):
    x, residual, weight = operands
    scale, result = torch.tensor([0.02], device=x.device), output(x)

    def check(values):
        assert_codes(result, oracle.encode(values, "fp8_e4m3", "tensor", scale))

    vllm.rms_norm_static_fp8_quant(result, x, weight, scale, EPSILON)
    check(normalized(x, weight))
    vllm.silu_and_mul_quant(result, torch.cat([x, residual], -1), scale)
    check(silu(x).to(x.dtype) * residual.cpu())
    total = x + residual
    vllm.fused_add_rms_norm_static_fp8_quant(result, x, residual, weight, scale, EPSILON)
    assert_same_bits(residual, total)
    check(normalized(total, weight))


def test_a_scale_for_each_token(operands):
    x, residual, weight = operands
    for dtype, adds, bound in itertools.product(CODES, (False, True), (None, 2.5)):
        result, scale = output(x, dtype), samples.poisoned((16, 1), torch.float32, x.device)
        updated = residual.clone() if adds else None
        scale_ub = bound and torch.tensor(bound, device=x.device)
        vllm.rms_norm_dynamic_per_token_quant(result, x, weight, scale, EPSILON, scale_ub, updated)
        values = normalized(x.float() + residual.float() * adds, weight)
        assert_dynamic(result, scale, values, "row", bound or torch.inf)
        if adds:
            assert_same_bits(updated, x + residual)


@pytest.mark.parametrize("group", [64, 128])
def test_a_scale_for_each_group_in_either_order(operands, group):
    x, residual, weight = operands
    groups = -(-x.shape[-1] // group)
    both = torch.cat([x, residual], -1)

    def tables():
        """What is passed, whether it is transposed, and the same memory as `[M, groups]`."""
        memory = samples.poisoned((groups, 20), torch.float32, x.device)
        dense = memory.flatten()[: groups * 16]
        yield dense.view(16, groups), False, dense.view(16, groups)
        yield dense.view(groups, 16).T, True, dense.view(groups, 16).T
        yield dense.view(groups, 16), True, dense.view(groups, 16).T
        yield memory.T[:16], True, memory.T[:16]

    for (scale, transposed, table), dtype in zip(tables(), itertools.cycle(CODES)):
        result, updated = output(x, dtype), residual.clone()
        vllm.rms_norm_per_block_quant(
            result, x, weight, scale, EPSILON, None, updated, group, transposed
        )
        assert_dynamic(result, table, normalized(x.float() + residual.float(), weight), (1, group))
        assert_same_bits(updated, x + residual)
        vllm.silu_and_mul_per_block_quant(result, both, scale, group, None, transposed)
        assert_dynamic(result, table, silu(x) * residual.cpu().float(), (1, group))


def test_the_bound_on_silu_caps_the_scale_itself(device):
    both = torch.randn(4, 512).to(device, torch.bfloat16)
    result, scales = output(both[:, :256]), torch.empty(4, 2, device=device)
    vllm.silu_and_mul_per_block_quant(result, both, scales, 128, scales.new_tensor([2.0**-12]))
    assert (scales == 2.0**-12).all()


def test_only_the_outputs_are_written(device):
    x, residual = torch.randn(2, 5, 200).to(device, torch.bfloat16)
    expected = [output(x), torch.empty(5, 2, device=device), residual.clone()]
    frames = [samples.poisoned((7, t.shape[1] + 16), t.dtype, device) for t in expected]
    inner = [frame[1:-1, 8:-8] for frame in frames]
    inner[2].copy_(residual)
    for result, scale, updated in (expected, inner):
        vllm.rms_norm_per_block_quant(result, x, x[0], scale, EPSILON, None, updated, 128, False)
    for frame, part in zip(frames, expected, strict=True):
        whole = bits(samples.poisoned(frame.shape, frame.dtype, device))
        whole[1:-1, 8:-8] = bits(part)
        assert_same_bits(bits(frame), whole)


def test_bad_arguments_are_named():
    x, one = torch.randn(4, 128), torch.ones(1)
    out, weight, scales = output(x), x[0], torch.ones(4, 1)
    static, added = vllm.rms_norm_static_fp8_quant, vllm.fused_add_rms_norm_static_fp8_quant
    by_token = vllm.rms_norm_dynamic_per_token_quant
    for function, arguments, message in [
        (static, (output(x, torch.int8), x, weight, one, 0), "result must be.*got torch.int8"),
        (static, (out, x, weight, scales, 0), "elements in scale must be 1"),
        (static, (out, x, weight, one, -1), "epsilon must be finite and not negative, got -1"),
        (added, (out, x, None, weight, one, 0), "residual must be a tensor"),
        (added, (out, x, weight.expand_as(x), weight, one, 0), "must not overlap"),
        (by_token, (out, x, weight, one, 0), "elements in scale must be 4"),
        (by_token, (out, x, weight, scales, 0, scales), "elements in scale_ub must be 1"),
        (vllm.rms_norm_per_block_quant, (out, x, weight, scales, 0, None, None, 0, False), "group"),
        (vllm.silu_and_mul_quant, (out, x, one), r"result must have shape \[4, 64\]"),
        (vllm.silu_and_mul_quant, (out, x[:, 1:], one), "an even number of columns"),
        (vllm.silu_and_mul_per_block_quant, (out[:, :64], x, x[:2, :2], 64), "contiguous or have"),
    ]:
        pattern = f"tightbit.compat.vllm.{function.__name__}: .*{message}"
        with pytest.raises((ValueError, TypeError), match=pattern):
            function(*arguments)
