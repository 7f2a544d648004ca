"""Quantizes the real model with other projects' tools, for test_checkpoints_foreign.py.

PYTHONPATH=tests/python python -m support.foreign_writers FOLDER [NAME...]
pytest --foreign-checkpoints FOLDER

Each checkpoint lies in FOLDER/NAME, and the weights as its own tool expands them in
FOLDER/NAME.expanded. The tools pin old releases, so give them an environment of their own:
llmcompressor, nvidia-modelopt, autoawq and auto-gptq. Any GGUF files of the model that are put in
FOLDER are tested too: llama.cpp's convert_hf_to_gguf.py and llama-quantize make them.
"""

import importlib.util
import sys
import types
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.real_model import NAME, TEXT

GROUP = 64


def original(dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)


def tokens():
    return AutoTokenizer.from_pretrained(NAME)(TEXT[:80], return_tensors="pt").input_ids


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def llmcompressor(preset, folder, dtype=torch.bfloat16):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    for args in (scheme.weights, scheme.input_activations):
        if args is not None and args.group_size == 128:
            args.group_size = GROUP
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [GROUP, GROUP]
    model, ids = original(dtype), tokens()
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    calibration = {"dataset": data, "num_calibration_samples": 1, "pipeline": "basic"}
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, **(calibration if preset in ("FP8", "NVFP4") else {}))
    model.save_pretrained(folder, save_compressed=True, max_shard_size="60MB")
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return {name: layer.weight.data for name, layer in projections(model).items()}


def modelopt(algorithm, folder):
    # It decorates a function with this, which recent releases of torch lack.
    vars(torch.jit).setdefault("script", lambda function: function)
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, ids = original(), tokens()
    shapes = {name: layer.weight.shape for name, layer in projections(model).items()}
    mtq.quantize(model, getattr(mtq, f"{algorithm}_DEFAULT_CFG"), lambda model: model(ids))
    # The export traces the model, and NVFP4's simulated rounding needs a GPU.
    for module in model.modules():
        if hasattr(module, "disable_quant"):
            module.disable_quant()
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")

    def expand(name):
        codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if algorithm == "FP8":
            return FP8QTensor(shapes[name], torch.float32, codes).dequantize(scale=scale)
        return NVFP4QTensor(shapes[name], torch.float32, codes).dequantize(
            scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16}
        )

    return {name: expand(name) for name in shapes}


def without_its_models(package):
    """Skips a package's `__init__`, which imports parts of transformers that are gone."""
    stub = sys.modules.setdefault(package, types.ModuleType(package))
    if not hasattr(stub, "__path__"):
        del sys.modules[package]
        stub.__path__ = importlib.util.find_spec(package).submodule_search_locations
        sys.modules[package] = stub


def rounded(weight):
    """Values on a 4-bit grid, and its scales and zero points. Neither packer takes zero point 0."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.amin(2, True), groups.amax(2, True)
    scale = ((high - low) / 15).half().float()
    zero = (-low / scale).round().clamp(1, 15)
    values = (((groups / scale).round() + zero).clamp(0, 15) - zero) * scale
    return values.flatten(1), scale[..., 0], zero[..., 0]


def save_packed(model, folder, settings):
    model.config.quantization_config = settings | {"bits": 4, "group_size": GROUP}
    model.save_pretrained(folder)


def autoawq(folder):
    without_its_models("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, expanded = original(torch.float16), {}
    for name, layer in projections(model).items():
        layer.weight.data, scale, zero = rounded(layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, False, scale.T.contiguous(), zero.T)
        model.set_submodule(name, packed)
        expanded[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    save_packed(model, folder, {"quant_method": "awq", "version": "gemm", "zero_point": True})
    return expanded


def autogptq(ordered, folder):
    without_its_models("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    model, expanded = original(torch.float16), {}
    for name, layer in projections(model).items():
        n, k = layer.weight.shape
        order = torch.randperm(k) if ordered else torch.arange(k)
        values, scale, zero = rounded(layer.weight.data[:, order])
        layer.weight.data = values[:, order.argsort()]
        packed = QuantLinear(4, GROUP, k, n, bias=True)
        packed.pack(layer, scale, zero, (order.argsort() // GROUP).int())
        model.set_submodule(name, packed)
        expanded[name] = packed(torch.eye(k)).T.half()
    save_packed(model, folder, {"quant_method": "gptq", "desc_act": ordered, "sym": False})
    return expanded


def transformers_fp8(folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    convert = Fp8Quantize(types.SimpleNamespace(quantization_config=settings)).convert
    model = original()
    state = {name: t for name, t in model.state_dict().items() if name != "lm_head.weight"}
    for name, layer in projections(model).items():
        state |= convert({f"{name}.weight": [layer.weight.data]})
    model.config.quantization_config = settings.to_dict()
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder)
    return {name: layer.weight.data for name, layer in projections(model).items()}


PRESETS = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4", "NVFP4A16", "MXFP4", "W4A16")
WRITERS = {
    **{f"llmcompressor-{p}": partial(llmcompressor, p) for p in (*PRESETS, "W4A16_ASYM")},
    "llmcompressor-W4A16-float32": partial(llmcompressor, "W4A16", dtype=torch.float32),
    **{f"modelopt-{a}": partial(modelopt, a) for a in ("FP8", "NVFP4")},
    "autoawq": autoawq,
    "autogptq": partial(autogptq, False),
    "autogptq-ordered": partial(autogptq, True),
    "transformers-fp8": transformers_fp8,
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    torch.set_grad_enabled(False)
    for name in sys.argv[2:] or WRITERS:
        folder = Path(sys.argv[1], name)
        weights = {f"{k}.weight": w.contiguous() for k, w in WRITERS[name](folder).items()}
        AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
        save_file(weights, f"{folder}.expanded")
