"""`activations="auto"` rounds x only where that pays, and lets no outlier erase other values."""

import pytest
import torch

import tightbit as tb
from support import oracle
from support.comparisons import assert_everywhere, assert_same_bits
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments

OUTLIER_KERNEL = "hopper_prefill_w8a8_outliers"


def with_outliers(m, k, columns, device):
    x = torch.randn(m, k)
    x[torch.randint(m, (columns,)), torch.randperm(k)[:columns]] *= 300
    return x.to(device)


def outlier_outputs(x, w):
    arguments = op_arguments(x, w, activations="auto", out_dtype=torch.float32)
    choices = enumerate(explain.choices(arguments))
    outputs = [explain.run_choice(arguments, i) for i, c in choices if c.kernel == OUTLIER_KERNEL]
    assert outputs
    return torch.stack(outputs)


@pytest.mark.parametrize("format", ["int8", "q8_0", "q4_0", "int4", "nvfp4"])
@pytest.mark.parametrize("m", [1, 100])
def test_one_large_value_leaves_most_of_the_others(device, format, m):
    """The product is 127. llama.cpp's blocks of 32 keep 96 of the ones."""
    x, w = torch.ones(m, 128, device=device), torch.ones(1, 128, device=device)
    x[:, 0], w[:, 0] = 300, 0
    weight = tb.quantize(w, format)
    ones = tb.nn.Linear(weight)(x) / weight.dequantize()[0, -1]
    assert ones.round().min() >= 96 and ones.round().max() <= 127


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "nvfp4", "q8_0"])
def test_linear_does_what_a_layer_does(device, format):
    layer = tb.nn.Linear(tb.quantize(torch.randn(2048, 1024, device=device), format))
    for m in (3, 700):
        x = torch.randn(m, 1024, device=device).bfloat16()
        assert_same_bits(tb.linear(x, layer.weight, activations="auto"), layer(x))


@pytest.mark.parametrize("options", [{}, {"activations": None}, {"activation_scale": 0.1}], ids=str)
def test_tuning_a_layers_weight_tunes_the_layer(
    device, tuning_file, short_timings, monkeypatch, options
):
    weight = tb.quantize(torch.randn(64, 256, device=device), "int8")
    layer = tb.nn.Linear(weight, dtype=torch.float16, **options)
    slots = []
    monkeypatch.setattr("tightbit._tuning.cache.remember", slots.extend)
    tb.tune(layer.weight, [4])
    x = torch.empty(4, 256, dtype=torch.float16, device=device)
    used = (layer.activations, layer.activation_block, layer.activation_scale)
    assert [slot._asdict() for slot in slots] == [
        explain.plan(op_arguments(x, layer.weight, None, *used)).slot
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "fp8_e4m3"])
def test_only_many_tokens_are_rounded(hopper, format):
    layer = tb.nn.Linear(tb.quantize(torch.randn(4096, 4096, device="cuda"), format))
    for m, scheme in [(1, "w8a16"), (16, "w8a16"), (2048, "w8a8")]:
        x = torch.randn(m, 4096, device="cuda").bfloat16()
        assert scheme in tb.explain(x, layer.weight, activations="auto").kernel
        expected = oracle.product(x, layer.weight.unpack())
        assert (layer(x) - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k", "columns"),
    [
        (333, 2184, 2304, 0),
        (333, 2184, 2304, 5),
        (150, 17_540, 1288, 300),
        (700, 1000, 4096, 3000),
        (70, 72, 128, 1),
    ],
)
def test_outliers_are_kept_whether_gathered_or_not(hopper, m, n, k, columns, dtype):
    """A step of 6.4 / 127 of the other values leaves an error of 0.015 of them."""
    x = with_outliers(m, k, columns, "cuda").to(dtype)
    w = tb.quantize(torch.randn(n, k, device="cuda"), "int8")
    outputs = outlier_outputs(x, tb.pack(w))
    assert_everywhere(outputs == outputs[0], outputs, outputs[0])
    errors = (outputs[0] - oracle.product(x, w)).norm(dim=1) / (n * k) ** 0.5
    assert errors.max() < 0.02


def test_a_token_does_not_depend_on_the_others_outliers(hopper):
    w = tb.pack(tb.quantize(torch.randn(264, 1024, device="cuda"), "int8"))
    x = with_outliers(70, 1024, 20, "cuda").bfloat16()
    others = with_outliers(200, 1024, 900, "cuda").bfloat16()
    others[0, 3], others[1, 5], others[2] = torch.nan, torch.inf, 0
    together = outlier_outputs(torch.cat([x, others]), w)[0]
    assert_same_bits(together[:70], outlier_outputs(x, w)[0])
    assert (
        together[70:72].isnan().all() and not together[72].any() and together[73:].isfinite().all()
    )


def test_sums_of_outliers_do_not_overflow(hopper):
    """A tenth of the columns are far above the rest, and all the products are positive."""
    x = torch.full((70, 32768), 2.0**-12, device="cuda").bfloat16()
    x[:, ::10] = 1
    w = tb.quantize(torch.ones(8, 32768, device="cuda"), "int8")
    outputs, expected = outlier_outputs(x, w), oracle.product(x, w)
    assert_everywhere((outputs - expected).abs() < 0.01 * expected, outputs, expected)
