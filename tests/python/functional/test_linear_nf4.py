"""Products with NF4 weights, on every kernel and configuration."""

import itertools
import random

import pytest
import torch

import tightbit as tb
from support import oracle, samples
from support.comparisons import assert_product, relative_bound
from support.every_choice import check_case, draw_shape, forms, run_choices

BLOCKS = ((1, 64), (1, 64), (1, 128), (1, 256), (1, 32), (1, 16), "row", "tensor", (5, 100))
FORMS = ["standard", "packed"]


@pytest.mark.parametrize("x_kind", [*oracle.FLOATS, "int8", "int8+zp", "fp8_e4m3", "nf4"], ids=str)
def test_around_tile_edges(backend, x_kind):
    draw = random.Random(f"{backend} {x_kind}")
    for m, exact in itertools.product((1, 2, 7, 17, 65, 300), (True, False)):
        shape = draw_shape(draw, backend, m, (1, 15, 136, 257), (6, 64, 202, 576, 2304), 2 * 10**6)
        layout = draw.choice(["row", (1, 32), (1, 128)]), draw.choice(BLOCKS)
        check_case(backend, draw, (x_kind, "nf4"), layout, shape, exact, FORMS)


@pytest.mark.parametrize("x_kind", [*oracle.FLOATS, "int8"], ids=str)
def test_each_code_has_its_level_in_each_place(backend, x_kind):
    codes = (torch.arange(64)[:, None] + torch.arange(128)) % 16
    # In float16, the second block's least levels must stay above the subnormals.
    scales = torch.tensor([3.0, 2.0**-20]).expand(64, 2).contiguous()
    w = tb.QuantizedTensor("nf4", (64, 128), oracle.to_data(codes.byte(), "nf4"), scales)
    w, eye = w.to(backend.device), torch.eye(128, device=backend.device)
    x = tb.quantize(eye, "int8", scale=1.0) if x_kind == "int8" else eye.to(x_kind)
    expected = oracle.exact_values(w).T
    target = "sm_80" if w.data.is_cuda else ""
    allowed = 0 if x_kind == torch.float32 and not target else relative_bound(x, w, target)
    for weight in forms(w):
        choices, outputs = run_choices(x, weight, None, torch.float32)
        for choice, out in zip(choices, outputs[0], strict=True):
            assert ((out - expected.float()).abs() <= allowed * expected.abs()).all(), choice


def test_float32_activations_keep_their_precision(backend):
    w = tb.pack(tb.quantize(torch.randn(72, 512, device=backend.device), "nf4"))
    for m in (3, 200):
        x = torch.randn(m, 512, device=backend.device)
        expected = oracle.product(x, w.unpack())
        assert (tb.linear(x, w) - expected).norm() <= 1e-6 * expected.norm()


def test_several_waves_and_long_sums(gpu_backend):
    draw = random.Random(str(gpu_backend))
    for shape in [(2100, 4360, 1152), (3, 20_000, 384), (40, 264, 14_336)]:
        check_case(gpu_backend, draw, (torch.bfloat16, "nf4"), ("row", (1, 64)), shape, True, FORMS)


@pytest.mark.parametrize("m", [1, 300])
def test_the_default_layer_is_tuned(backend, m):
    w = tb.quantize(torch.randn(256, 512, device=backend.device), "nf4")
    x = torch.randn(m, 512, device=backend.device).bfloat16()
    layer = tb.nn.Linear(w, dtype=torch.bfloat16)
    kernel = tb.explain(x, layer.weight, activations=layer.activations).kernel
    assert kernel.endswith("_w4a16") if x.is_cuda else kernel.startswith("cpu_int8")
    multiplied = x if x.is_cuda else samples.rounded(x, "int8", (1, 32))
    assert_product(layer(x), multiplied, w, None, backend.target)


def test_it_is_no_format_for_activations():
    w = tb.quantize(torch.randn(8, 64), "nf4")
    with pytest.raises(
        ValueError, match="cannot be quantized to nf4, which is a format for weights"
    ):
        tb.linear(torch.randn(2, 64), w, activations="nf4")
