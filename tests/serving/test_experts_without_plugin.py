"""vLLM's own methods load the experts that `save` writes, or else `save` has said they will not.

All their kernels need a GPU. So vLLM chooses its method, makes its parameters and fills them, and
the test reads those back where vLLM would go on to repack them.
"""

import importlib
import warnings

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.model_loader import base_loader

import tightbit as tb
from engines import engine
from support.checkpoint_samples import E2M1, config_in
from tiny_checkpoints import mixture

METHODS = "vllm.model_executor.layers.quantization"
SCHEMES = ("wna16", "w8a8_fp8", "w8a8_int8", "w8a8_mxfp8", "w4a4_nvfp4", "w4a4_mxfp4")
SIZES = {"hidden_size": 256, "intermediate_size": 256}
KINDS = {
    "mixtral": {},
    "olmoe": {},
    "qwen2_moe": {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 128},
    "qwen3_moe": {"moe_intermediate_size": 256},
    "granitemoe": {},
}
REFUSALS = (AssertionError, AttributeError, RuntimeError, ValueError)
FP8 = {"activations": "fp8_e4m3"}


class Loaded(Exception):
    """Holds the model."""


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    def stop(model, *_):
        raise Loaded(model)

    monkeypatch.setattr(base_loader, "process_weights_after_loading", stop)
    stem = f"{METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
    for name in (f"{METHODS}.mxfp4", *(f"{stem}_{scheme}" for scheme in SCHEMES)):
        module = importlib.import_module(name)
        chosen = (WNA16MoEBackend.MARLIN if "wna16" in name else None, None)
        for function in [each for each in vars(module) if each.endswith("_moe_backend")]:
            monkeypatch.setattr(module, function, lambda *_, chosen=chosen, **__: chosen)


def spread(table, shape):
    for axis in (1, 2):
        table = table.repeat_interleave(shape[axis] // table.shape[axis], axis)
    return table


def decoded(layer, stack, shape, format):
    """The values that vLLM's parameters stand for."""

    def part(name):
        return getattr(layer, f"{stack}_weight{name}", None)

    codes, scale = (part("") if part("_packed") is None else part("_packed")).data, part("_scale")
    if codes.dtype == torch.int32:
        bits = int(format[-1])
        codes = torch.stack([unpack_from_int32(c, bits, shape[1:]) for c in codes]).float()
        if (zeros := part("_zero_point")) is not None:
            zeros = [unpack_from_int32(z, bits, scale.shape[1:], packed_dim=0) for z in zeros.data]
            codes = codes - spread(torch.stack(zeros), shape)
    elif codes.dtype == torch.uint8:
        codes = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    scale = (scale.view(torch.float8_e8m0fnu) if "mx" in format else scale).float()
    if format == "nvfp4":
        scale = scale / spread(part("_global_scale").view(len(scale), -1, 1), scale.shape)
    return codes.float() * spread(scale, shape)


def saved(folder, kind, format, options):
    """The model, and what `save` has said of vLLM. Other layers stay in floats."""
    model = mixture(kind, **SIZES | KINDS[kind])
    others = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    tb.quantize_model(model, format, skip=others, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tb.save(model, folder)
    return model, [text for each in caught if "vLLM" in (text := str(each.message))]


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("qwen3_moe", "int4", {}),
        ("mixtral", "int4", {"symmetric": False}),
        ("qwen2_moe", "int8", {}),
        ("olmoe", "int8", {"activations": "int8"}),
        ("mixtral", "fp8_e4m3", FP8),
        ("qwen3_moe", "fp8_e4m3", FP8 | {"block": (128, 128)}),
        ("mixtral", "nvfp4", {}),
        ("qwen3_moe", "mxfp4", {}),
        ("qwen3_moe", "mxfp4", {"activations": "mxfp4"}),
        ("olmoe", "mxfp8", {}),
    ],
    ids=str,
)
def test_its_parameters_get_our_values(tmp_path, kind, format, options):
    model, said = saved(tmp_path, kind, format, options)
    assert said == []
    with pytest.raises(Loaded) as caught, engine(tmp_path, quantization=None):
        pass
    *_, layer = (m for m in caught.value.args[0].modules() if hasattr(m, "w2_weight_scale"))
    *_, experts = (m for m in model.modules() if isinstance(m, tb.nn.Experts))
    for stack, ours in (("w13", experts.gate_up_proj), ("w2", experts.down_proj)):
        values = ours.weight.unpack().dequantize()
        theirs = decoded(layer, stack, values.shape, format)
        torch.testing.assert_close(theirs, values, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("mixtral", "fp8_e4m3", {}),
        ("mixtral", "fp8_e4m3", {"block": (128, 128)}),
        ("mixtral", "int8", {"activations": "int8", "symmetric": False}),
        ("mixtral", "int8", {"activations": "int8", "block": (1, 128)}),
        ("mixtral", "int8", {"activations": "int8", "activation_block": (1, 32)}),
        ("mixtral", "fp8_e4m3", FP8 | {"activation_block": (1, 128)}),
    ],
    ids=str,
)
def test_save_warns_of_experts_that_it_refuses(tmp_path, kind, format, options):
    _, said = saved(tmp_path, kind, format, options)
    with pytest.raises(REFUSALS) as caught, engine(tmp_path, quantization=None):
        pass
    assert any("compressed_tensors_moe" in str(frame.path) for frame in caught.traceback)
    assert len(said) == 1 and "--quantization tightbit" in said[0]


def test_save_warns_of_experts_that_compressed_tensors_cannot_hold(tmp_path):
    _, said = saved(tmp_path, "granitemoe", "int8", {})
    assert config_in(tmp_path)["quantization_config"]["quant_method"] == "tightbit"
    assert len(said) == 1 and "own container" in said[0]
