"""Has AutoRound and GPTQModel quantize a tiny Llama, for test_dense_writers.py.

PYTHONPATH=tests/python python -m support.foreign_llamas [NAME...]

Each checkpoint goes to data/llamas/NAME, with the logits of transformers' float model that holds
its weights as that tool expands them. Give the tools an environment of their own. The stored files
are from auto-round 0.16.1 and gptqmodel 7.7.0, which needs GPTQMODEL_CPU_WORKERS=2 on a machine
with two cores.
"""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from support import DATA
from support.checkpoint_samples import config_in, stored_tensors
from support.foreign_mixtures import (
    CALIBRATION,
    GROUP,
    LOGITS,
    TOKENS,
    WIDTH,
    expanded,
    load,
    write_floats,
)

FOLDER = DATA / "llamas"


def autoround(source, folder, format="auto_round", **options):
    from auto_round import AutoRound

    tuned = {"dataset": list(CALIBRATION[:, None]), "seqlen": 32, "nsamples": 8, "iters": 2}
    tool = AutoRound(str(source), device_map="cpu", enable_torch_compile=False, **tuned | options)
    simulated = {}
    if options["scheme"] == "FPW8A16":  # Its loader refuses this one.
        simulated = copy.deepcopy(tool.quantize()[0].state_dict())
        tool.save_quantized(str(source / "output"), format=format)
    else:
        tool.quantize_and_save(str(source / "output"), format=format)
    next((source / "output").rglob("config.json")).parent.rename(folder)
    return simulated or (expanded if format == "auto_gptq" else expanded_by_autoround)(folder)


def expanded_by_autoround(folder):
    """Its layers would round scales and products to 16 bits."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from transformers import AutoRoundConfig

    stored = stored_tensors(folder)
    if "awq" in config_in(folder)["quantization_config"]["packing_format"]:
        for stem in [name.removesuffix("qweight") for name in stored if name.endswith("qweight")]:
            codes, zeros, scales = (stored[stem + part] for part in ("qweight", "qzeros", "scales"))
            stored[f"{stem}weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, GROUP).T
        return stored
    model = load(folder, torch.float32, quantization_config=AutoRoundConfig(backend="torch"))
    state = dict(model.state_dict())
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales, layer.bias = layer.scales.float(), None
            state[f"{name}.weight"] = layer(torch.eye(WIDTH)).T
        elif hasattr(layer, "dequant_weight_online"):
            layer.dtype, layer.weight_scale = torch.float32, stored[f"{name}.weight_scale"]
            state[f"{name}.weight"] = layer.dequant_weight_online()
    return state


def gptqmodel(source, folder, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    common = {"bits": 8, "group_size": GROUP, "device": "cpu", "offload_to_disk": False}
    model = GPTQModel.load(str(source), QuantizeConfig(**common | settings))
    model.quantize([{"input_ids": row[None]} for row in CALIBRATION], batch_size=1)
    model.save(str(folder))
    return expanded(folder)


W4 = partial(autoround, scheme="W4A16", group_size=GROUP)
W8 = partial(autoround, scheme="W8A16", group_size=GROUP)
MIXED = {
    "model.layers.0.self_attn.v_proj": {"bits": 8, "group_size": -1},
    "model.layers.0.self_attn.o_proj": {"bits": 16},
    "up_proj": {"group_size": 64},
    "lm_head": {"bits": 8},
}
WRITERS = {
    "autoround-w4": W4,
    "autoround-w4-zero-points": partial(W4, sym=False),
    "autoround-mixed": partial(W4, layer_config=MIXED),
    "autoround-mixed-zero-points": partial(W4, layer_config=MIXED, sym=False),
    "autoround-gptqmodel": partial(W4, sym=False, format="auto_round:gptqmodel"),
    "autoround-gptq-w8": partial(W8, format="auto_gptq"),
    "autoround-nvfp4": partial(autoround, scheme="NVFP4"),
    "autoround-mxfp4-mxfp8": partial(
        autoround, scheme="MXFP4", layer_config={"down_proj": "MXFP8"}
    ),
    "autoround-fp8-static": partial(autoround, scheme="FP8_STATIC"),
    "autoround-fp8-weights": partial(autoround, scheme="FPW8A16"),
    "gptqmodel-w8": partial(gptqmodel, sym=True, desc_act=False),
    "gptqmodel-w8-ordered": partial(gptqmodel, sym=False, desc_act=True),
    "gptqmodel-w8-v2": partial(gptqmodel, sym=False, format="gptq_v2"),
}


def write(name, temporary):
    source, output = temporary / "floats", temporary / "quantized"
    write_floats("llama", 1, source)
    state, model = WRITERS[name](source, output), load(source, torch.float32)
    for key, parameter in model.named_parameters():
        # It shows that each weight has found its place.
        assert (state[key] - parameter).norm() < 0.25 * parameter.norm(), key
        parameter.data = state[key].float()
    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in (output / "config.json", *output.glob("model*.safetensors*")):
        shutil.copy(file, folder)
    torch.save(model(TOKENS).logits.detach(), folder / LOGITS)


if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as temporary:
            write(name, Path(temporary))
