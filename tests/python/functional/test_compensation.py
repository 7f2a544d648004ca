"""Calibrated rounding of one matrix."""

import pytest
import torch

import tightbit as tb
from support.comparisons import assert_same_bits, assert_same_quantized
from tightbit._functional import compensation
from tightbit._functional.compensation import Compensator, weighted
from tightbit._functional.moments import Moments

N, K = 24, 256
SCHEMES = [
    *((format, {}) for format in tb.formats()),
    ("int4", {"block": (1, 32), "symmetric": False}),
    ("int4", {"block": (1, 96)}),
    ("int4", {"block": "row"}),
    ("int8", {"block": (1, 160), "symmetric": False}),
]
SHARED = [("fp8_e4m3", {"block": (16, 128)}), ("int8", {"block": "tensor"})]
each_scheme = pytest.mark.parametrize(("format", "options"), SCHEMES, ids=str)
with_shared = pytest.mark.parametrize(("format", "options"), SCHEMES + SHARED, ids=str)


def inputs(tokens=2048):
    """Correlated, and of uneven size."""
    mixing = torch.randn(K, K) * torch.logspace(0, -2, K)[:, None]
    return torch.randn(tokens, K) @ mixing * torch.randn(K).exp()


def moments_of(x, reference=None):
    moments = Moments(x.shape[1], x.device)
    moments.add(x, reference)
    return moments


def encoder(format, **options):
    return lambda values: tb.quantize(values, format, **options)


def error(x, q, w):
    return float((x @ (q.dequantize().cpu() - w).T).square().sum())


def panel(format, options, device, has_feedback):
    """The weight after one call of the kernel, what it was given, and the errors that it leaves."""
    torch.manual_seed(1)
    w = torch.randn(N, K)
    q = tb.quantize(w.to(device), format, **options)
    group = compensation._group_of(q)
    group = 0 if has_feedback and group > 128 else group
    order = compensation._order(torch.rand(K), group or 1)
    importance = torch.rand(K) + 0.1
    feedback = (0.05 * torch.randn(K, K)).triu(1) * has_feedback + torch.eye(K)
    errors = w[:, order].contiguous().to(device)
    operands = (order.to(device), importance.to(device), feedback.to(device))
    compensation._encode_panel(
        q, errors, *operands[:2], operands[2] if has_feedback else None, group
    )
    return q, w, order, feedback, errors


@with_shared
@pytest.mark.parametrize("has_feedback", [False, True])
def test_the_stored_bytes_have_the_errors_that_were_fed_back(format, options, device, has_feedback):
    q, w, order, feedback, errors = panel(format, options, device, has_feedback)
    actual = (w - q.dequantize().cpu())[:, order]
    torch.testing.assert_close(errors.cpu() @ feedback, actual, rtol=0, atol=1e-5)


@pytest.mark.gpu
@with_shared
@pytest.mark.parametrize("has_feedback", [False, True])
def test_both_devices_give_the_same_bytes(format, options, has_feedback):
    ours, theirs = (panel(format, options, device, has_feedback) for device in ("cuda", "cpu"))
    assert_same_quantized(ours[0].to("cpu"), theirs[0])
    assert_same_bits(ours[-1].cpu(), theirs[-1])


def test_fixed_scales_give_the_codes_of_gptq(monkeypatch):
    """The paper's recursion in float64, which updates the inverse Hessian after each column."""
    monkeypatch.setattr(compensation, "_DAMPING", (0.01, 0.0))
    monkeypatch.setattr(compensation, "_floored", lambda squares, share: squares)
    x, w = inputs(), torch.randn(N, K)
    q = Compensator(moments_of(x)).quantize(w, encoder("int8"), searches=False)
    hessian = x.double().T @ x.double()
    inverse = torch.linalg.inv(hessian + 0.01 * hessian.diag().diag())
    values, scale, codes = w.double(), q.scale[:, 0].double(), torch.zeros(N, K)
    for column in hessian.diag().argsort(descending=True):
        codes[:, column] = (values[:, column] / scale).round().clamp(-128, 127).float()
        lost = values[:, column] - codes[:, column] * scale
        shares = inverse[column] / inverse[column, column]
        values = values - torch.outer(lost, shares)
        inverse = inverse - torch.outer(inverse[:, column], shares)
    # A near tie may fall the other way in float32, and then moves the rest of its row.
    assert (q.data == codes).all(1).sum() >= N - 4


@each_scheme
def test_each_step_lowers_the_error_on_other_inputs(format, options, device):
    (x, other), w = inputs(4096).chunk(2), torch.randn(N, K)
    encode, values = encoder(format, **options), w.to(device)
    plain = error(other, tb.quantize(w, format, scale_rule="mse", **options), w)
    searched = error(other, weighted(values, x.square().mean(0), encode), w)
    compensated = error(other, Compensator(moments_of(x.to(device))).quantize(values, encode), w)
    # Powers of two leave the search next to no choice.
    assert searched < (1.001 if format.startswith("mx") else 0.85) * plain
    assert compensated < 0.6 * searched


def test_it_makes_up_for_an_error_in_its_inputs(device):
    reference, w = inputs(4096), torch.randn(N, K)
    x = 0.9 * reference
    compensator = Compensator(moments_of(x.to(device), reference.to(device)))

    def distance(corrects):
        q = compensator.quantize(w.to(device), encoder("int8"), corrects=corrects)
        return (x @ q.dequantize().cpu().T - reference @ w.T).norm()

    assert distance(True) < 0.3 * distance(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_moments(device, dtype):
    x, reference = torch.randn(2, 70, 100).to(device, dtype)
    moments = Moments(100, x.device)
    for pair in zip(x.split(32), reference.split(32), strict=True):
        moments.add(*pair)
    wide, close = x.double(), {"rtol": 0, "atol": 1e-3, "check_dtype": False}
    torch.testing.assert_close(moments.hessian(), wide.T @ wide, **close)
    torch.testing.assert_close(moments.drift, (reference - x).double().T @ wide, **close)
    assert (moments.tokens, moments.amax) == (70, x.abs().max())


@pytest.mark.parametrize("offset", [0, 30])
def test_bfloat16_moments_lose_next_to_nothing(offset):
    """An offset makes the columns nearly equal, so that rounding leaves the Hessian indefinite."""
    (reference, other), w = (inputs(4096) + offset).chunk(2), torch.randn(256, K)
    errors = []
    for dtype in (None, torch.bfloat16):
        moments = Moments(K, w.device, dtype)
        moments.add(0.95 * reference, reference)
        q = Compensator(moments).quantize(w, encoder("int4"))
        errors.append(error(other, q, w / 0.95))
    assert errors[0] != errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("width", [1, 128, 129, 1000])
def test_the_inverse_of_a_triangle(width, device):
    identity = torch.eye(width, device=device)
    upper = (torch.randn_like(identity) / width).triu(1) + identity
    torch.testing.assert_close(compensation._inverse(upper) @ upper, identity)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "q4_k"])
@pytest.mark.parametrize("kind", ["dead", "silent", "one token", "no token", "massive"])
def test_poor_inputs_leave_a_sound_weight(format, kind, device):
    x, w = torch.randn(1024, K), torch.randn(N, K)
    w[0] = 0
    if kind == "dead":
        x[:, ::2] = 0
    elif kind == "massive":
        x[0, :3] = 1e15
    else:
        x = {"silent": 0 * x, "one token": x[:1], "no token": x[:0]}[kind]
    q = Compensator(moments_of(x.to(device))).quantize(w.to(device), encoder(format))
    plain = tb.quantize(w, format, scale_rule="mse")
    assert error(torch.eye(K), q, w) < 3 * error(torch.eye(K), plain, w)
    assert not q.dequantize()[0].any()


def test_the_kernel_refuses_operands_that_do_not_fit():
    w = torch.randn(N, K)
    good = {"values": w, "columns": torch.arange(K), "importance": torch.ones(K)}
    good |= {"w": tb.quantize(w, "int4"), "feedback": torch.eye(K), "group": 128}
    for change, message in (
        ({"values": w[1:]}, "values"),
        ({"columns": torch.arange(K - 1)}, "columns"),
        ({"importance": torch.ones(K).half()}, "importance"),
        ({"feedback": torch.eye(K - 1)}, "feedback"),
        ({"group": 256}, "at most 128"),
        ({"w": tb.quantize(w, "int8", block="tensor")}, "several rows"),
    ):
        with pytest.raises(RuntimeError, match=message):
            compensation._encode_panel(**good | change)
