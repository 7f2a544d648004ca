"""TensorRT-LLM's and vLLM's FP4 functions."""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, poison, samples
from support.comparisons import (
    assert_everywhere,
    assert_product,
    assert_same_bits,
    assert_same_leaves,
)
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._tuning import search
from tightbit.compat import _fp4, trtllm, vllm
from tightbit.compat.trtllm import FP4GemmRunner

E4M3 = torch.float8_e4m3fn
GEMM_SHAPES = [(1024, 1024, 1024), (512, 32, 64), (7, 32, 32)]
BUCKETS = [1, 16, 32, 48, 64, 1024, 2048, 4096]
to_float = trtllm.e2m1_and_ufp8sf_scale_to_float_v2


def global_scale_of(x):
    return 448 * 6 / x.abs().max().float()


def inverse(scale):
    return torch.ones(()) / scale.cpu()


def quantized_with_dirty_memory(function, x, *arguments):
    with poison.new_memory(x.device.type):
        return function(x, *arguments)


def test_the_oracles_swizzle_is_the_published_one():
    scale = torch.zeros(130, 5, dtype=torch.uint8)
    places = {(0, 3): 3, (1, 0): 16, (32, 0): 4, (127, 3): 511, (0, 4): 512, (129, 4): 1552}
    for value, place in enumerate(places, 1):
        scale[place] = value
    swizzled = oracle.swizzle(scale)
    assert len(swizzled) == 2048 and swizzled[list(places.values())].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("block", "ue8m0"), [(16, False), (32, True), (16, True)])
def test_quantize_gives_the_oracles_bytes(backend, block, ue8m0):
    shapes = [(1, block), (13, 3 * block), (128, 128), (130, 352), (2, 70, 160), (0, 32), (3, 0)]
    dtypes = itertools.cycle([torch.float16, torch.bfloat16, E4M3, torch.float32, torch.bfloat16])
    for shape, swizzled in itertools.product(shapes, (True, False)):
        x, scale = samples.varied(shape).clamp(-448, 448).to(next(dtypes)), torch.rand(()) * 9 + 1
        values = x.float().flatten(end_dim=-2)
        if x.dtype == E4M3:
            values = values * 6 if ue8m0 else (values * (6 * inverse(scale))).half()
        elif ue8m0 and block == 16:
            values = values * scale
        if ue8m0:
            data, table, _ = oracle.quantize(values, "mxfp4", (1, block), rule="ceil")
        else:
            data, table, _ = oracle.quantize(values, "nvfp4", (1, 16), global_scale=inverse(scale))

        arguments = (scale.to(backend.device), block, ue8m0, swizzled)
        context = f"{shape} {x.dtype} swizzled={swizzled}"
        x = x.to(backend.device)
        for view in (x, samples.as_view(x, "odd_padding")):
            codes, sf = quantized_with_dirty_memory(trtllm.fp4_quantize, view, *arguments)
            assert_same_bits(codes, data.view(*shape[:-1], shape[-1] // 2), context)
            assert_same_bits(sf, oracle.swizzle(table) if swizzled else table.flatten(), context)

        format = "mxfp4" if ue8m0 else "nvfp4"
        expected = oracle.code_values(format).float()[oracle.to_codes(data, format).long()]
        expected = expected * oracle.scale_values(table, format).repeat_interleave(block, 1) * scale
        floats = to_float(codes, sf, arguments[0], block, int(not ue8m0), swizzled)
        assert_same_bits(floats, expected.view(shape), context)


def test_blocks_of_32_need_no_global_scale(device):
    x = torch.randn(5, 64).to(device, torch.bfloat16)
    values = to_float(*trtllm.fp4_quantize(x, None, 32, True), None, 32, 0)
    assert_same_bits(values, tb.quantize(x, "mxfp4", scale_rule="ceil").dequantize())


@pytest.mark.parametrize(
    ("shape", "dtype", "ue8m0"),
    [
        ((1024, 1024), torch.float16, False),
        ((2, 512), torch.bfloat16, False),
        ((64, 64), E4M3, False),
        ((13, 16), torch.float16, True),
    ],
    ids=str,
)
def test_normal_data_round_trips_within_one(backend, shape, dtype, ue8m0):
    x = torch.randn(shape).to(backend.device, torch.float32 if dtype == E4M3 else dtype)
    scale = global_scale_of(x)
    given = tb.cast(x * (scale / 6), E4M3) if dtype == E4M3 else x
    codes, sf = trtllm.fp4_quantize(given, scale, 16, ue8m0)
    values = to_float(codes.cpu(), sf.cpu(), inverse(scale), 16, int(not ue8m0))
    torch.testing.assert_close(values, x.float().cpu(), atol=1, rtol=0)


def gemm_inputs(m, n, k, device):
    """`fp4_gemm`'s first five arguments, and the two operands' values."""
    floats = [torch.randn(rows, k).to(device, torch.float16) for rows in (m, n)]
    scales = [global_scale_of(x) for x in floats]
    (a, a_sf), (b, b_sf) = map(trtllm.fp4_quantize, floats, scales, (16, 16))
    values = to_float(a, a_sf, 1 / scales[0], 16, 1), to_float(b, b_sf, 1 / scales[1], 16, 1)
    return (a, b, a_sf, b_sf, 1 / (scales[0] * scales[1])), values


@pytest.mark.parametrize("shape", GEMM_SHAPES, ids=str)
def test_gemm_equals_the_product_of_the_values(device, shape):
    operands, (a, b) = gemm_inputs(*shape, device)
    out = trtllm.fp4_gemm(*operands, False)
    assert out.dtype == torch.float16
    torch.testing.assert_close(out.float(), a @ b.T, atol=1e-2, rtol=1e-2)


def test_gemm_reads_swizzled_scales_in_every_configuration(backend):
    shapes = [(1, 15, 16), (7, 136, 96), (40, 257, 208), (130, 33, 576)]
    if backend.device == "cuda":
        shapes += [(16, 520, 2304), (64, 520, 1312), (300, 520, 2304)]
    names = _fp4.Signature("test", *"abcde")
    for (m, n, k), dtype in zip(shapes, itertools.cycle(oracle.FLOATS)):
        x, w = (
            samples.operand("nvfp4", (rows, k), exact=True).to(backend.device) for rows in (m, n)
        )
        alpha = x.global_scale * w.global_scale
        operands = (x.data, w.data, oracle.swizzle(x.scale), oracle.swizzle(w.scale), alpha)
        expected = oracle.product(x, w).to(dtype)
        assert_same_bits(trtllm.fp4_gemm(*operands, False, dtype), expected, (m, n, k))
        arguments = _fp4.op_arguments(names, *operands, dtype)
        choices = explain.choices(op_arguments(x, w, out_dtype=dtype))
        for index, choice in enumerate(choices):
            out = _fp4.multiply("test", arguments, index)
            assert_everywhere(out == expected, out, expected, choice)


def test_gemm_takes_views_leading_axes_and_empty_shapes(device):
    operands, _ = gemm_inputs(6, 40, 96, device)
    expected = trtllm.fp4_gemm(*operands)
    for kind in samples.VIEWS:
        assert_same_bits(trtllm.fp4_gemm(*samples.operand_view(operands, kind)), expected, kind)
    a, b, a_sf, b_sf, alpha = operands
    assert_same_bits(trtllm.fp4_gemm(a.view(2, 3, -1), *operands[1:]), expected.view(2, 3, -1))
    assert trtllm.fp4_gemm(a[:0], b, a_sf[:0], b_sf, alpha).shape == (0, 40)
    assert not trtllm.fp4_gemm(a[:, :0], b[:, :0], a_sf[:0], b_sf[:0], alpha).any()


def test_vllm(backend):
    floats = [
        torch.randn(shape).to(backend.device, torch.bfloat16) for shape in [(2, 3, 80), (130, 80)]
    ]
    scales = [global_scale_of(x) for x in floats]
    outputs, rounded = [], []
    for x, scale, rows in zip(floats, scales, (128, 256), strict=True):
        codes, sf = quantized_with_dirty_memory(vllm.scaled_fp4_quant, x, scale.view(1))
        q = samples.rounded(x.flatten(end_dim=-2), "nvfp4", global_scale=inverse(scale))
        assert_same_bits(codes, q.data)
        assert_same_bits(sf, oracle.swizzle(q.scale).view(E4M3).view(rows, 8))
        outputs.append((codes, sf))
        rounded.append(q)
    (a, a_sf), (b, b_sf) = outputs
    for dtype in oracle.FLOATS:
        out = vllm.cutlass_scaled_fp4_mm(a, b, a_sf, b_sf, 1 / (scales[0] * scales[1]), dtype)
        assert out.dtype == dtype
        assert_product(out, *rounded, None, backend.target)
        bias = torch.randn(130).to(backend.device, dtype)
        out = vllm.cutlass_scaled_fp4_mm(a, b, a_sf, b_sf, 1 / (scales[0] * scales[1]), dtype, bias)
        assert_product(out, *rounded, bias, backend.target)


def test_vllms_other_layouts_of_scales(device):
    x = torch.randn(33, 80).to(device, torch.bfloat16)
    scale = global_scale_of(x)
    q = samples.rounded(x, "nvfp4", global_scale=inverse(scale))
    assert_same_leaves(vllm.scaled_fp4_quant(x, scale, False), (q.data, q.scale.view(E4M3)))
    assert_same_leaves(
        vllm.scaled_fp4_quant(x, scale, backend="trtllm"), vllm.scaled_fp4_quant(x, scale)
    )
    expected = torch.zeros(16 * 8, dtype=torch.uint8)
    for row, block in itertools.product(range(11), range(5)):
        expected[row // 8 * 64 + block // 4 * 32 + row % 8 * 4 + block % 4] = q.scale[row, block]
    found = vllm.scaled_fp4_quant(x[:11], scale, backend="flashinfer-trtllm")
    assert_same_leaves(found, (q.data[:11], expected.view(E4M3).view(16, 8)))


def test_vllms_padded_columns_add_nothing_to_a_product(device):
    x = torch.randn(5, 80).to(device, torch.bfloat16)
    scale = global_scale_of(x)
    (a, a_sf), (b, b_sf) = (vllm.scaled_fp4_quant(x, scale, padded_n=n) for n in (None, 160))
    assert (b.shape, b_sf.shape) == ((5, 80), (128, 12)) and not b[:, 40:].any()
    assert_same_bits(b[:, :40], a)
    q = samples.rounded(x, "nvfp4", global_scale=inverse(scale))
    assert_product(vllm.cutlass_scaled_fp4_mm(b, b, b_sf, b_sf, scale**-2, torch.float32), q, q)
    assert a_sf.shape == (128, 8)


def test_the_type_of_gemm_may_stand_where_the_flag_did(device):
    operands, _ = gemm_inputs(6, 40, 96, device)
    expected = trtllm.fp4_gemm(*operands, False)
    assert_same_bits(trtllm.fp4_gemm(*operands, 0), expected)
    assert_same_bits(trtllm.fp4_gemm(*operands, fp4GemmType=0), expected)
    assert_same_bits(FP4GemmRunner(torch.float16, 0).run_gemm(*operands, 0, -1, None), expected)
    with pytest.raises(ValueError, match="the kind of the output's buffer, must be False or 0"):
        FP4GemmRunner(torch.float16, 0).run_gemm(*operands, 1, -1)


def test_mxfp8_by_mxfp4(device):
    x, w = (
        tb.quantize(torch.randn(rows, 160, device=device), format)
        for rows, format in ((7, "mxfp8"), (136, "mxfp4"))
    )
    alpha = torch.full([1], 0.75, device=device)
    operands = (x.data, w.data, oracle.swizzle(x.scale), oracle.swizzle(w.scale), alpha)
    out = trtllm.fp4_gemm(*operands, 1, torch.float32)
    assert_product(out, x, samples.with_fields(w, global_scale=alpha))
    runner = FP4GemmRunner(torch.float32, 1)
    assert runner.get_num_configs() == 1
    assert_same_bits(runner.run_gemm(*operands, 0, 0), out)


def test_batches_of_matrices(device):
    batches = [gemm_inputs(6, 40, 96, device)[0][:4] for _ in range(3)]
    a, b, a_sf, b_sf = map(torch.stack, zip(*batches, strict=True))
    alpha = torch.full([1], 1e-6, device=device)
    expected = torch.stack([trtllm.fp4_gemm(*each, alpha) for each in batches])
    assert_same_bits(trtllm.fp4_gemm(a, b, a_sf.flatten(), b_sf.flatten(), alpha, 0), expected)


@pytest.mark.usefixtures("tuning_file", "short_timings")
@pytest.mark.parametrize("shape", GEMM_SHAPES, ids=str)
def test_every_configuration_agrees_with_fp4_gemm(device, shape):
    """From 16 up, 1e-2 is less than a step of float16."""
    m, n, k = shape
    operands, _ = gemm_inputs(m, n, k, device)
    expected = trtllm.fp4_gemm(*operands, False)
    runner = FP4GemmRunner(torch.float16, device)
    runner.run_profile(n, k, BUCKETS)
    assert 0 <= runner.get_best_config_id(m, n, k) < runner.get_num_configs()
    assert runner.get_num_configs() > 1
    for config in range(-1, runner.get_num_configs()):
        out = runner.run_gemm(*operands, False, config)
        assert_everywhere((out.float() - expected.float()).abs() <= 1e-2, out, expected, config)


@pytest.fixture
def last_choice_wins(monkeypatch, tuning_file):
    """Takes the clock out of the tuner. Gives the numbers of tokens that were tuned."""
    tuned = []

    def final(trial, challenger):
        tuned.append(trial._expected.shape[0])
        worthy = [i for i, c in enumerate(trial._choices) if c.generic == trial._choices[0].generic]
        return worthy[-1], 1.0, 1.0

    monkeypatch.setattr(search._Trial, "screen", lambda *_: [])
    monkeypatch.setattr(search._Trial, "final", final)
    return tuned


@pytest.mark.usefixtures("short_timings")
def test_runner_uses_the_largest_bucket_not_above_m(device, last_choice_wins, monkeypatch):
    runner, (n, k) = FP4GemmRunner(torch.bfloat16, device), (256, 1024)
    runner.run_profile(n, k, [256, 4, 4])
    small, large = (runner.get_best_config_id(m, n, k) for m in (4, 256))
    ids = [runner.get_best_config_id(m, n, k) for m in (1, 255, 257, 9999)]
    assert ids == [small, small, large, large]

    ran = []
    monkeypatch.setattr(_fp4, "multiply", lambda op, arguments, choice: ran.append(choice))
    for m, config in [(4, small), (256, large)]:
        runner.run_gemm(*gemm_inputs(m, n, k, device)[0], False, config)
        x, w = (samples.operand("nvfp4", (rows, k), device=device) for rows in (m, n))
        assert ran[-1] == (explain.plan(op_arguments(x, w)).measured or 0)

    runner.run_profile(n, k, [4, 8])
    assert last_choice_wins == [4, 256, 8]
    runner.run_profile(32, 32, [2])
    with pytest.raises(ValueError, match=r"run_profile.*m=4, n=256, k=1024 with buckets \[2\]"):
        runner.get_best_config_id(4, n, k)


def test_there_is_one_runner_for_each_dtype():
    first, second, other = map(FP4GemmRunner.get_instance, [torch.half, torch.half, torch.float32])
    assert first is second and first is not other
    assert other.run_gemm(*gemm_inputs(3, 8, 32, "cpu")[0], False, 0).dtype == torch.float32
