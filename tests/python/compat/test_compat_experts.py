"""vLLM's `fused_experts`. `make test-vllm` also gives it vLLM's own configurations."""

from types import SimpleNamespace

import pytest
import torch

import tightbit as tb
from support import experts
from support.comparisons import assert_same_bits
from support.vllm_experts import EXPERTS, HIDDEN, SCHEMES, stacks
from tightbit.compat.vllm import fused_experts


def inputs(scheme, device="cpu", **more):
    codes, settings, values = stacks(scheme, device)
    config = SimpleNamespace(**{f"use_{SCHEMES[scheme][0]}": True}, **settings | more)
    ids, weights = experts.routing(9, EXPERTS, 2, device)
    return (torch.randn(9, HIDDEN, device=device), *codes, weights, ids), config, values


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "a16" in name])
def test_weights_alone_are_quantized(scheme):
    arguments, config, values = inputs(scheme)
    x, *_, weights, ids = arguments
    out = fused_experts(*arguments, quant_config=config)
    experts.assert_block(out, experts.block(x, *values, ids, weights))


@pytest.mark.parametrize(
    ("scheme", "format", "block"),
    [
        ("fp8 by tensor", "fp8_e4m3", "row"),
        ("fp8 by channel", "fp8_e4m3", "row"),
        ("fp8 in blocks", "fp8_e4m3", (1, 64)),
        ("w8a8", "int8", "row"),
    ],
)
def test_inputs_are_quantized_too(scheme, format, block):
    (x, *codes, weights, ids), config, values = inputs(scheme)
    weight_block = (64, 64) if "blocks" in scheme else "row"
    matrices = []
    for w, scale, exact in zip(codes, (config.w1_scale, config.w2_scale), values, strict=True):
        table = scale if scale.dim() == 3 else scale.view(-1, 1, 1).expand(-1, w.shape[1], 1)
        matrices.append(tb.QuantizedTensor(format, w.shape, w, table, block=weight_block))
        assert_same_bits(matrices[-1].dequantize(), exact.float())
    expected = tb.moe(x, *matrices, ids, weights, activations=format, activation_block=block)
    assert_same_bits(fused_experts(x, *codes, weights, ids, quant_config=config), expected)


def test_a_map_biases_and_weights_on_the_input():
    bias = torch.randn(EXPERTS, HIDDEN)
    arguments, config, values = inputs("w8a16", w2_bias=bias)
    x, *_, weights, ids = arguments
    places = torch.tensor([2, -1, 0, 1], dtype=torch.int32)
    out = fused_experts(*arguments, "silu", True, EXPERTS, places, config)
    options = {"down_bias": bias, "weights_input": True}
    experts.assert_block(out, experts.block(x, *values, places[ids], weights, **options))
    config.w1_bias = bias
    out = fused_experts(*arguments, quant_config=config)
    experts.assert_block(
        out, experts.block(x, *values, ids, weights, gate_up_bias=bias, down_bias=bias)
    )


def test_packed_weights_are_used_as_they_are_in_a_compiled_graph(device):
    (x, *codes, weights, ids), config, _ = inputs("w4a16", device)
    packed = [
        tb.pack(tb.QuantizedTensor("int4", (*w.shape[:2], 2 * w.shape[2]), w, scale, block=(1, 32)))
        for w, scale in zip(codes, (config.w1_scale, config.w2_scale), strict=True)
    ]
    compiled = torch.compile(fused_experts, fullgraph=True, backend="aot_eager")
    expected = fused_experts(x, *codes, weights, ids, quant_config=config)
    assert_same_bits(compiled(x, *packed, weights, ids, quant_config=config), expected)


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({"use_int8_w8a16": False}, {}, "must set one of"),
        ({}, {"activation": "situ"}, "got 'situ'"),
        ({"w2_scale": torch.ones(EXPERTS, 2, 64)}, {}, r"w2_scale must have shape \[4, 128, 1\]"),
        ({"w1_zp": torch.ones(1)}, {}, "w1_zp needs groups"),
        ({"w1_bias": torch.ones(4, 128)}, {"apply_router_weight_on_input": True}, "w1_bias"),
        ({}, {"global_num_experts": 8, "expert_map": torch.arange(4)}, "must be 8"),
    ],
)
def test_refusals(settings, options, words):
    arguments, config, _ = inputs("w8a16")
    vars(config).update(settings)
    with pytest.raises(ValueError, match=rf"^tightbit\.compat\.vllm\.fused_experts: .*{words}"):
        fused_experts(*arguments, quant_config=config, **options)
