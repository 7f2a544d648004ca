"""Products with GGUF's blocks, on every kernel and configuration."""

import itertools
import random

import pytest
import torch

import tightbit as tb
from support import gguf_oracle, oracle, samples
from support.comparisons import assert_product, assert_same_bits
from support.every_choice import check_case, draw_shape, forms, run_choices

X_KINDS = (*oracle.FLOATS, "int8", "fp8_e4m3")
TOKENS = (1, 3, 7, 16, 17, 33, 64, 65, 129, 300)
CHANNELS = (1, 15, 63, 64, 65, 136, 257, 520)
X_BLOCKS = ("row", (1, 128), (1, 128), (1, 32), (1, 256), "tensor")
CPU_PRODUCT = 10**6
BOTH_FORMS = ("standard", "packed")

every_format = pytest.mark.parametrize("format", oracle.GGUF)


def shape_for(draw, backend, format, m):
    is_small = gguf_oracle.LAYOUTS[format].values == 32
    depths = (32, 96, 128, 576, 1312, 2304) if is_small else (256, 512, 768, 1280, 2304)
    return draw_shape(draw, backend, m, CHANNELS, depths, CPU_PRODUCT)


@every_format
@pytest.mark.parametrize("x_kind", X_KINDS, ids=str)
def test_around_tile_edges(backend, x_kind, format):
    """Exact and bounded cases take turns. The pairs that a device is tuned for get every M."""
    draw = random.Random(f"{backend} {x_kind} {format}")
    is_main = x_kind in (torch.bfloat16, torch.float16 if backend.device == "cuda" else "int8")
    for turn, m in enumerate(draw.sample(TOKENS, len(TOKENS) if is_main else 4)):
        layout, shape = (draw.choice(X_BLOCKS), None), shape_for(draw, backend, format, m)
        check_case(backend, draw, (x_kind, format), layout, shape, turn % 2 == 0, BOTH_FORMS)


@every_format
def test_other_operands_and_other_packings(backend, format):
    draw = random.Random(f"{backend} {format}")
    pairs = [(kind, format) for kind in ("int8+zp", "int4", "nvfp4", "int8", torch.bfloat16)]
    for pair in [*pairs, (format, format), (format, "int8"), (format, "mxfp4")]:
        layout, shape = ((1, 128), "row"), (draw.choice(TOKENS[:6]), 24, 512)
        check_case(backend, draw, pair, layout, shape, False, ["packed", "packed for others"])


@every_format
def test_several_waves_and_long_sums(gpu_backend, format):
    draw = random.Random(f"{gpu_backend} {format}")
    shapes = [(600, 4360, 1280), (3, 20_000, 256), (40, 264, 14_336)]
    for shape, dtype in zip(shapes, itertools.cycle(oracle.FLOATS[:0:-1])):
        check_case(gpu_backend, draw, (dtype, format), (None, None), shape, True, ["packed"])


@every_format
def test_encoded_weights(backend, format):
    """As in a model: small scales, and offsets that nearly cancel."""
    w = tb.quantize((samples.varied((72, 768)) * 0.01).to(backend.device), format)
    packed = tb.pack(w)
    for dtype, m in itertools.product(oracle.FLOATS, (2, 70)):
        x = torch.randn(m, 768).to(backend.device, dtype)
        assert_product(tb.linear(x, packed), x, w, None, backend.target, f"{dtype} {m}")


@every_format
def test_scales_of_every_size(backend, format):
    """No row's scales fit the span of float16 here, so another kernel must take over."""
    data = gguf_oracle.finite_blocks(format, (40, 1024)).to(backend.device)
    w = tb.QuantizedTensor(format, (40, 1024), data)
    packed = tb.pack(w)
    for dtype, m in itertools.product(oracle.FLOATS, (2, 70)):
        # Few terms, so that the large ones do not hide the small.
        x = (torch.randn(m, 1024) * (torch.rand(m, 1024) < 0.003)).to(backend.device, dtype)
        out = tb.linear(x, packed, out_dtype=torch.float32)
        assert_product(out, x, w, None, backend.target, f"{dtype} {m}")


@every_format
def test_packed_weights_run_tuned_kernels_on_a_gpu(gpu_backend, format):
    w = tb.pack(tb.quantize(torch.randn(4096, 1024, device="cuda"), format))
    hopper = {1: "hopper_decode_gguf", 4096: "hopper_prefill_gguf"}
    for dtype, m in itertools.product(oracle.FLOATS[1:], hopper):
        choice = tb.explain(torch.empty(m, 1024, dtype=dtype, device="cuda"), w)
        assert choice.kernel == (hopper[m] if gpu_backend.target == "sm_90a" else "mma_gguf")


@every_format
def test_activations_are_quantized_by_the_usual_rule(backend, format):
    cases = [("int8", (1, 128)), ("int8", "row"), ("int8", (1, 32)), ("fp8_e4m3", "row")]
    w = samples.operand(format, (24, 512), device=backend.device)
    bias, dtypes = torch.randn(24).to(backend.device), itertools.cycle(oracle.FLOATS)
    for (activations, block), m in itertools.product(cases, (1, 19)):
        x = samples.varied((m, 512), next(dtypes)).to(backend.device) / 64
        rounded = samples.rounded(x, activations, block)
        for weight in forms(w, activations):
            out = tb.linear(x, weight, bias, activations=activations, activation_block=block)
            assert_product(out, rounded, w, bias, backend.target, f"{weight} {block} {m}")


@every_format
def test_views_give_the_bits_of_their_dense_copy(backend, format):
    w = samples.operand(format, (24, 256), global_scale=True, device=backend.device)
    for x_kind, m in [(torch.bfloat16, 3), (torch.float16, 70), ("int8", 3), (format, 2)]:
        x = samples.operand(x_kind, (m, 256), (1, 128), device=backend.device)
        dense, packed = (tb.linear(x, weight) for weight in forms(w))
        for kind in samples.VIEWS:
            x_view, w_view = samples.operand_view((x, w), kind)
            assert_same_bits(tb.linear(x_view, w_view), dense, f"{x_kind} {kind}")
            assert_same_bits(tb.linear(x_view, tb.pack(w_view)), packed, f"{x_kind} {kind}")


@every_format
def test_arbitrary_bytes_spoil_only_their_own_channels(backend, format):
    sound = samples.operand(format, (70, 512), device=backend.device)
    data = sound.data.clone()
    data[1::2] = gguf_oracle.arbitrary_bytes(format, (35, 512))
    data[1], data[3] = 0xFF, 0x7C
    for x_kind, m in [(torch.bfloat16, 2), (torch.float16, 2), (torch.bfloat16, 70), ("int8", 5)]:
        x = samples.operand(x_kind, (m, 512), (1, 128), device=backend.device)
        kept = samples.with_fields(sound, data=data[::2])
        for weight in forms(samples.with_fields(sound, data=data), getattr(x, "format", None)):
            for choice, out in zip(*_first_outputs(x, weight), strict=True):
                assert_product(out[:, ::2], x, kept, None, backend.target, choice)
                assert out[:, 1].isnan().all(), choice


def _first_outputs(x, weight):
    choices, outputs = run_choices(x, weight, None, torch.float32)
    return choices, outputs[0]


@every_format
def test_empty(backend, format):
    for m, n, k in [(0, 16, 256), (16, 0, 256), (16, 16, 0), (0, 0, 0)]:
        w = samples.operand(format, (n, k), device=backend.device)
        x, bias = torch.randn(m, k).to(backend.device), torch.randn(n).to(backend.device)
        for activations in (None, "int8"):
            for weight in forms(w, activations):
                out = tb.linear(x, weight, bias, activations=activations)
                assert torch.equal(out, bias.expand(m, n)), f"{weight} {m} {activations}"


def test_gradients(device):
    w = samples.operand("q4_k", (9, 256), device=device)
    x, upstream = torch.randn(3, 256).to(device).requires_grad_(), torch.randn(3, 9).to(device)
    for weight in forms(w):
        (grad,) = torch.autograd.grad(tb.linear(x, weight), x, upstream)
        torch.testing.assert_close(grad, (upstream.double() @ oracle.exact_values(w)).float())
