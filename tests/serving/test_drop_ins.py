"""The drop-ins take the calls that this vLLM's own functions take."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm import _aiter_ops, _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation as layers
from vllm.model_executor.layers.fused_moe import config as configs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from support import experts
from support.comparisons import assert_same_bits
from support.vllm_experts import EXPERTS, HIDDEN, SCHEMES, stacks
from tightbit.compat import aiter
from tightbit.compat import vllm as ours

COMPILED = [name for name in ours.__all__ if "rms_norm" in name or "silu" in name]
ELSEWHERE = {"fused_experts": fused_experts, "per_token_group_quant_fp8": per_token_group_quant_fp8}


def arguments(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, getattr(each.default, "value", each.default)) for each in found]


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name not in COMPILED])
def test_vllms_functions(name):
    assert arguments(getattr(ours, name)) == arguments(
        ELSEWHERE.get(name) or getattr(_custom_ops, name)
    )


def test_vllms_compiled_ops():
    """Their library needs a GPU's driver to load, but holds their schemas as text."""
    library = Path(vllm.__file__).with_name("_C_stable_libtorch.abi3.so").read_bytes()
    for name in COMPILED:
        schema = re.search(rb"\0(%b\([^\0]+)" % name.encode(), library)[1].decode()
        theirs = [each.name for each in torch._C.parse_schema(schema).arguments]
        assert [each for each, _ in arguments(getattr(ours, name))] == theirs


def test_aiters_ops():
    assert arguments(aiter.per_tensor_quant) == arguments(
        _aiter_ops.rocm_aiter_ops.per_tensor_quant
    )
    for name in aiter.__all__[1:]:
        theirs = [each for each, _ in arguments(getattr(_aiter_ops, f"_{name}_impl"))]
        op = getattr(aiter, name)
        overloads = [getattr(op, each)._schema.arguments for each in op.overloads()]
        assert theirs in [[each.name for each in own][: len(theirs)] for own in overloads]


def routed(codes, **options):
    torch.manual_seed(1)
    x, (ids, weights) = 4 * torch.randn(9, HIDDEN), experts.routing(9, EXPERTS, 2)
    return ours.fused_experts(x, *codes, weights, ids, **options), (x, ids, weights)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fused_experts_reads_vllms_configurations(scheme):
    name, (codes, settings, _) = SCHEMES[scheme][0], stacks(scheme)
    inputs = {"a1_scale": None, "a2_scale": None} if name == "int8_w8a8" else {}
    theirs = getattr(configs, f"{name}_moe_quant_config")(**settings, **inputs)
    plain = SimpleNamespace(**{f"use_{name}": True}, **settings)
    assert_same_bits(routed(codes, quant_config=theirs)[0], routed(codes, quant_config=plain)[0])


@pytest.mark.parametrize(
    ("activation", "make"),
    [
        (MoEActivation.SILU, layers.SiluAndMul),
        (MoEActivation.GELU, layers.GeluAndMul),
        (MoEActivation.GELU_TANH, lambda: layers.GeluAndMul("tanh")),
        (MoEActivation.SWIGLUOAI, layers.SwigluOAIAndMul),
        (MoEActivation.SWIGLUSTEP, layers.SwigluStepAndMul),
    ],
)
def test_fused_experts_has_vllms_activations(monkeypatch, activation, make):
    # Their constructors only look these kernels up.
    monkeypatch.setattr(torch.ops, "_C", mock.Mock())
    with set_current_vllm_config(VllmConfig()):
        function = make().forward_native
    codes, settings, values = stacks("w8a16")
    config = configs.int8_w8a16_moe_quant_config(**settings)
    out, (x, ids, weights) = routed(codes, activation=activation, quant_config=config)
    experts.assert_block(out, experts.block(x, *values, ids, weights, function))
