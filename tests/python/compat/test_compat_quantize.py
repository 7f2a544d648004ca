"""The drop-in quantizers: upstream's layouts, with tightbit's bytes."""

import itertools

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_same_bits, assert_same_leaves, bits
from tightbit.compat import aiter, sglang, vllm

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def x(device):
    return samples.varied((6, 384), torch.bfloat16).to(device)


def assert_dynamic(result, x, format, block, scale_shape, **options):
    data, scale, _ = oracle.quantize(x, format, block, **options)
    assert_same_bits(result[0], data)
    assert_same_bits(result[1], scale.reshape(scale_shape))


def test_scaled_fp8_quant_dynamic(x):
    for view in (x, *(samples.as_view(x, kind) for kind in samples.VIEWS), x[:0], x * 0):
        assert_dynamic(vllm.scaled_fp8_quant(view), view, "fp8_e4m3", "tensor", [1])
        per_token = vllm.scaled_fp8_quant(view, use_per_token_if_dynamic=True)
        assert_dynamic(per_token, view, "fp8_e4m3", "row", [len(view), 1])


def test_scale_ub_caps_the_magnitude_in_the_per_token_mode_alone(x):
    bound = x.float().abs().amax(1).median().reshape(1)
    capped = vllm.scaled_fp8_quant(x, scale_ub=bound, use_per_token_if_dynamic=True)
    assert_dynamic(capped, x, "fp8_e4m3", "row", [6, 1], ceiling=bound.item())
    assert_dynamic(vllm.scaled_fp8_quant(x, scale_ub=bound), x, "fp8_e4m3", "tensor", [1])


@pytest.mark.parametrize(
    ("shape", "group_shape", "block"),
    [
        ((), None, "tensor"),
        ((1,), (-1, -1), "tensor"),
        ((6,), (1, -1), "row"),
        ((384,), (-1, 1), (6, 1)),
        ((3,), (-1, 128), (6, 128)),
        ((3,), (2, 384), (2, 384)),
        ((6, 1), None, "row"),
        ((1, 384), None, (6, 1)),
        ((2, 3), None, (3, 128)),
        ((6, 3), (1, 128), (1, 128)),
        ((2, 2), (4, 256), (4, 256)),
    ],
)
def test_scaled_fp8_quant_static(x, shape, group_shape, block):
    scale = (torch.rand(shape) + 0.1).to(x.device)
    table = scale.clone().reshape(oracle.scale_shape(x.shape, block))
    for given in (scale, samples.as_view(scale, "transposed") if shape else scale):
        codes, returned = vllm.scaled_fp8_quant(x, given, group_shape=group_shape)
        assert returned is given
        assert_same_bits(returned, table.view(shape))
        assert_same_bits(codes, oracle.encode(x, "fp8_e4m3", block, table))


def test_token_padding_is_zero(x):
    modes = [{}, {"use_per_token_if_dynamic": True}, {"scale": torch.ones(1, device=x.device)}]
    for mode, padding in itertools.product(modes, (2, 17)):
        plain, plain_scale = vllm.scaled_fp8_quant(x, **mode)
        samples.poisoned((17, 384), E4M3, x.device)
        codes, scale = vllm.scaled_fp8_quant(x, num_token_padding=padding, **mode)
        assert codes.shape == (max(padding, 6), 384)
        assert scale.shape == ((1,) if plain_scale.numel() == 1 else (len(codes), 1))
        assert_same_bits(codes[:6], plain)
        assert_same_bits(scale[:6], plain_scale)
        assert not bits(codes[6:]).any() and not scale[6:].any()


@pytest.mark.parametrize("format", oracle.FP8)
def test_given_outputs_set_the_format(x, format):
    for kind in ("padded", "transposed"):
        out = samples.as_view(samples.poisoned(x.shape, oracle.code_dtype(format), x.device), kind)
        result = vllm.scaled_fp8_quant(x, output=out)
        assert result[0] is out
        assert_dynamic(result, x, format, "tensor", [1])
        result = vllm.per_token_group_quant_fp8(x, 128, out_q=out)
        assert result[0] is out
        assert_dynamic(result, x, format, (1, 128), [6, 3])


@pytest.mark.parametrize(
    ("shape", "column_major", "aligned", "strides"),
    [
        ((6, 384), False, False, (3, 1)),
        ((6, 384), False, True, (3, 1)),
        ((6, 384), True, False, (1, 6)),
        ((6, 384), True, True, (1, 8)),
        ((6, 300), True, True, (1, 8)),
        ((2, 5, 384), True, False, (15, 1, 5)),
        ((2, 2, 5, 384), True, True, (48, 24, 1, 8)),
    ],
)
def test_group_scale_layouts(backend, shape, column_major, aligned, strides):
    x = samples.varied(shape, torch.float16).to(backend.device)
    result = vllm.per_token_group_quant_fp8(
        x, 128, column_major_scales=column_major, tma_aligned_scales=aligned
    )
    assert result[1].stride() == strides
    assert_dynamic(result, x, "fp8_e4m3", (1, 128), [*shape[:-1], 3])


def test_group_options(backend):
    x = samples.varied((6, 384), torch.bfloat16).to(backend.device)
    x[1] = 0
    for size, eps, ue8m0 in itertools.product((64, 128), (1e-10, 0.5), (None, True)):
        result = vllm.per_token_group_quant_fp8(x, size, eps, torch.float8_e5m2, use_ue8m0=ue8m0)
        rule = "ceil" if ue8m0 else "absmax"
        assert_dynamic(result, x, "fp8_e5m2", (1, size), [6, -1], rule=rule, floor=eps)
    codes, scale = vllm.per_token_group_quant_fp8(x[:0], 128, column_major_scales=True)
    assert (codes.shape, scale.shape) == ((0, 384), (0, 3))


@pytest.mark.parametrize("symmetric", [True, False])
def test_scaled_int8_quant(x, symmetric):
    for view in (x, x.view(2, 3, 384), x[0], x[:0], x.T):
        codes, scale, azp = vllm.scaled_int8_quant(view, symmetric=symmetric)
        rows = view.shape[:-1].numel()
        assert_dynamic((codes, scale), view, "int8", "row", [rows, 1], symmetric=symmetric)
        if symmetric:
            assert azp is None
        else:
            assert_same_bits(azp, oracle.quantize(view, "int8", "row", False)[2].view(rows, 1))

    scale = torch.tensor([0.3], device=x.device)
    azp = None if symmetric else torch.tensor([-20], dtype=torch.int32, device=x.device)
    codes, *returned = vllm.scaled_int8_quant(x, scale, azp, symmetric)
    assert returned[0] is scale and returned[1] is azp
    assert_same_bits(codes, oracle.encode(x, "int8", "tensor", scale, azp))


@pytest.mark.parametrize("format", oracle.FP8)
def test_per_tensor_quant_equals_scaled_fp8_quant(x, format):
    dtype = oracle.code_dtype(format)
    for scale in (None, torch.tensor([0.5], device=x.device), torch.tensor(0.5, device=x.device)):
        output = None if dtype == E4M3 else x.new_empty(x.shape, dtype=dtype)
        ours = aiter.per_tensor_quant(x, dtype, scale)
        for pair in zip(ours, vllm.scaled_fp8_quant(x, scale, output=output), strict=True):
            assert_same_bits(*pair)
        assert scale is None or (ours[1] is scale and scale.item() == 0.5)


@pytest.mark.parametrize("format", oracle.EIGHT_BIT)
def test_aiter_ops(x, format):
    dtype = oracle.code_dtype(format)
    out, scale = samples.poisoned(x.shape, dtype, x.device), torch.full((1,), 9e9, device=x.device)
    assert aiter.rocm_aiter_per_tensor_quant(out, x, scale, True) is None
    assert_dynamic((out, scale), x, format, "tensor", [1])
    aiter.rocm_aiter_per_tensor_quant(out, x, scale.fill_(0.5), False)
    assert scale.item() == 0.5
    assert_same_bits(out, oracle.encode(x, format, "tensor", scale))

    batch = x.view(2, 3, 384)
    assert_dynamic(aiter.rocm_aiter_per_token_quant(batch, dtype), batch, format, "row", [2, 3, 1])
    given = torch.zeros(6, 1, device=x.device)
    codes, returned = aiter.rocm_aiter_per_token_quant(x, dtype, given)
    assert_dynamic((codes, given), x, format, "row", [6, 1])
    assert torch.equal(returned, given) and returned.data_ptr() != given.data_ptr()


def test_the_other_quantizers_take_any_view(x):
    for view in (*(samples.as_view(x, kind) for kind in samples.VIEWS), x[:0], x[:, :333]):
        rows = len(view)
        assert_dynamic(vllm.scaled_int8_quant(view), view, "int8", "row", [rows, 1])
        assert_dynamic(aiter.per_tensor_quant(view, E4M3), view, "fp8_e4m3", "tensor", [1])
        per_token = aiter.rocm_aiter_per_token_quant(view, E4M3)
        assert_dynamic(per_token, view, "fp8_e4m3", "row", [rows, 1])
        for function in (vllm.per_token_group_quant_fp8, aiter.rocm_aiter_group_fp8_quant):
            assert_dynamic(function(view, 128), view, "fp8_e4m3", (1, 128), [rows, 3])


def test_aiter_groups_honour_their_size(x):
    assert_dynamic(aiter.rocm_aiter_group_fp8_quant(x, 128), x, "fp8_e4m3", (1, 128), [6, 3])
    result = aiter.rocm_aiter_group_fp8_quant(x, 64, torch.float8_e4m3fnuz)
    assert result[1].is_contiguous()
    assert_dynamic(result, x, "fp8_e4m3fnuz", (1, 64), [6, 6])


def test_aiter_groups_take_transpose_scale_third(x):
    quantize = aiter.rocm_aiter_group_fp8_quant
    codes, scale = quantize(x, 128)
    for found in (quantize(x, 128, False), quantize(x, 128, None)):
        assert_same_leaves(found, (codes, scale))
    for found in (quantize(x, 128, True), quantize(x, 128, transpose_scale=True)):
        assert_same_leaves(found, (codes, scale.T.contiguous().view(6, 3)))
    assert quantize(x, 128, True, torch.float8_e5m2)[0].dtype == torch.float8_e5m2


def test_aiter_ops_are_registered_under_tightbit_alone():
    for name in aiter.__all__[1:]:
        assert getattr(tb.compat.aiter, name) is getattr(torch.ops.tightbit, name)
        assert not hasattr(torch.ops.vllm, name)


def test_cvt_fp8_e4m3(device):
    src = samples.rounding_edges("fp8_e4m3").repeat(2)
    codes = sglang.cvt_fp8_e4m3(src.to(device))
    assert_same_bits(codes, bits(oracle.cast(src, "fp8_e4m3")))
    assert_same_bits(codes, bits(src.clamp(-448, 448).to(E4M3)))
    for length in (0, 3):
        with pytest.raises(RuntimeError, match=rf"cvt_fp8_e4m3.*\[{length}\]"):
            sglang.cvt_fp8_e4m3(src[:length].to(device))
