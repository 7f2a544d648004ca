"""Has other projects' tools quantize tiny mixtures, for test_expert_writers.py.

PYTHONPATH=tests/python python -m support.foreign_mixtures [NAME...]

Each checkpoint goes to data/mixtures/NAME, with the logits of transformers' float model that holds
its weights as those tools expand them. Give the tools an environment of their own. The stored files
are from nvidia-modelopt 0.49.0, gptqmodel 7.7.0, auto-round 0.16.1 and llmcompressor 0.15.0, with
autoawq 0.2.9 to expand AWQ. Each config.json has the release of transformers. GPTQModel needs
GPTQMODEL_CPU_WORKERS=2 on a machine with two cores.
"""

import copy
import multiprocessing
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from support import DATA
from support.checkpoint_samples import config_in, stored_tensors
from support.foreign_writers import without_its_models
from support.mixture_samples import mixture

FOLDER, LOGITS = DATA / "mixtures", "logits.pt"
WORDS, COUNT, WIDTH, GROUP = 32, 3, 64, 32
TOKENS = torch.arange(WORDS)[None]
CALIBRATION = torch.randint(WORDS, (8, 32), generator=torch.Generator().manual_seed(0))
_OF_ONE_EXPERT = re.compile(r"(.+\.experts)\.0\.down_proj\.(weight|bias)")


def write_floats(kind, layers, folder):
    from tokenizers import Tokenizer, models

    defaults = transformers.CONFIG_MAPPING[kind]().to_dict()
    sizes = {name: WIDTH for name in defaults if "intermediate_size" in name}
    sizes |= {name: COUNT for name in defaults if re.fullmatch(r"n\w*_experts", name)}
    sizes |= {name: 0 for name in defaults if name.endswith(("_token_id", "dense_replace"))}
    sizes |= {name: 1 for name in defaults if name == "n_shared_experts"}
    for name in defaults.keys() & {"layer_types", "no_rope_layers", "moe_layers"}:
        sizes[name] = defaults[name][:layers]
    model = mixture(kind, **sizes, vocab_size=WORDS, num_hidden_layers=layers)
    model.bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    tokenizer.save_pretrained(folder)


def load(folder, dtype=torch.bfloat16, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def stacked(state, is_transposed, join):
    """transformers reads separate experts only in some families, and under some names."""
    for match in filter(None, map(_OF_ONE_EXPERT.fullmatch, list(state))):
        path, part = match.groups()
        gate, up, down = (
            torch.stack([state.pop(f"{path}.{e}.{role}_proj.{part}") for e in range(COUNT)])
            for role in ("gate", "up", "down")
        )
        for name, values in (("gate_up", join(gate, up)), ("down", down)):
            if part == "bias":
                state[f"{path}.{name}_proj_bias"] = values
            else:
                state[f"{path}.{name}_proj"] = values.mT if is_transposed else values
    return state


def side_by_side(gate, up):
    return torch.cat([gate, up], 1)


def alternating(gate, up):
    return torch.stack([gate, up], 2).flatten(1, 2)


def modelopt(recipe, source, folder):
    # It decorates a function with this, which recent releases of torch lack.
    vars(torch.jit).setdefault("script", lambda function: function)
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = load(source)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, f"{recipe}_CFG")), lambda m: m(CALIBRATION))
    # The export traces the model, and NVFP4's simulated rounding needs a GPU.
    for module in model.modules():
        if hasattr(module, "disable_quant"):
            module.disable_quant()
    export_hf_checkpoint(model, export_dir=folder)
    stored = stored_tensors(folder)

    def expand(codes, scale, global_scale):
        if global_scale is None:
            scale = scale.reshape(-1, 1)
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        return NVFP4QTensor(shape, torch.float32, codes.contiguous()).dequantize(
            scale=scale.contiguous(), double_scale=global_scale, block_sizes={-1: 16}
        )

    def share(tensor, index):
        return tensor if tensor is None or tensor.dim() == 0 else tensor[index].t()

    state = {name: t for name, t in stored.items() if "_scale" not in name}
    for name, codes in state.items():
        stem = name if codes.dim() == 2 else f"{name}_weight"
        tensors = (codes, stored.get(f"{stem}_scale"), stored.get(f"{stem}_scale_2"))
        if codes.itemsize == 1 and codes.dim() == 2:
            state[name] = expand(*tensors)
        elif codes.itemsize == 1:
            matrices = [expand(*(share(t, index) for t in tensors)) for index in range(COUNT)]
            state[name] = torch.stack(matrices).mT
    return state


def expanded_by_autoawq(folder):
    without_its_models("awq")
    from awq.utils.packing_utils import dequantize_gemm

    state = stored_tensors(folder)
    for stem in [name.removesuffix("qweight") for name in state if name.endswith("qweight")]:
        codes, zeros, scales = (state.pop(stem + part) for part in ("qweight", "qzeros", "scales"))
        state[f"{stem}weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, GROUP).T
    return state


def expanded(folder):
    """GPTQModel expands all but AWQ, whose columns it would leave shuffled."""
    if config_in(folder)["quantization_config"]["quant_method"] == "awq":
        return expanded_by_autoawq(folder)
    from gptqmodel.utils.model_dequant import dequantize_model

    with tempfile.TemporaryDirectory() as temporary:
        dequantize_model(folder, output := Path(temporary, "floats"), target_dtype=torch.float32)
        return stored_tensors(output)


def gptqmodel(settings, source, folder):
    from gptqmodel import GPTQModel, QuantizeConfig

    common = {"group_size": GROUP, "sym": False, "device": "cpu", "offload_to_disk": False}
    model = GPTQModel.load(str(source), QuantizeConfig(bits=4, **common, **settings))
    model.quantize([{"input_ids": row[None]} for row in CALIBRATION], batch_size=1)
    model.save(str(folder))
    return expanded(folder)


def autoround(scheme, group, format, source, folder):
    from auto_round import AutoRound

    plain = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    tool = AutoRound(str(source), scheme=scheme, group_size=group, device_map="cpu", **plain)
    tool.quantize_and_save(str(source / "output"), format=format)
    next((source / "output").rglob("config.json")).parent.rename(folder)
    return expanded(folder)


def llmcompressor(source, folder):
    """It leaves the experts of any second layer in floats."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = GROUP
    ignore = ["lm_head", "re:.*router", r"re:.*layers\.1\..*\.experts\."]
    # It would expand the weights of a bfloat16 model to bfloat16.
    model = load(source, torch.float32)
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"all": scheme}, ignore=ignore))
    model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return {name: t for name, t in model.state_dict().items() if ".weight_" not in name}


def transformers_fp8(source, folder):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    # It asks for a GPU, which only its products need.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = load(source, quantization_config=settings)
    model.save_pretrained(folder)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith("_scale_inv")]:
        scales = state.pop(name).repeat_interleave(GROUP, -1).repeat_interleave(GROUP, -2)
        weight = name.removesuffix("_scale_inv")
        state[weight] = state[weight].float() * scales
    return state


GPTQ = partial(gptqmodel, {"desc_act": True})
WRITERS = {
    "modelopt-nvfp4": (partial(modelopt, "NVFP4_DEFAULT"), "deepseek_v3 llama4_text gpt_oss"),
    "modelopt-fp8": (partial(modelopt, "FP8_DEFAULT"), "mixtral"),
    "modelopt-fp8-rows": (partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN"), "llama4_text"),
    "gptqmodel-gptq": (GPTQ, "mixtral gpt_oss"),
    "gptqmodel-awq": (partial(gptqmodel, {"quant_method": "awq", "format": "gemm"}), "qwen3_moe"),
    "autoround-gptq": (partial(autoround, "W4A16", GROUP, "auto_gptq"), "gpt_oss"),
    "autoround-awq": (partial(autoround, "W4A16", GROUP, "auto_awq"), "granitemoe"),
    "autoround-fp8": (partial(autoround, "FP8_BLOCK", (GROUP, GROUP), "fp8"), "qwen3_moe"),
    "transformers-fp8": (transformers_fp8, "mixtral granitemoe"),
    "llmcompressor": (llmcompressor, "gpt_oss"),
}
"""Each with the families that it writes."""
NAMES = [f"{writer}-{kind}" for writer, (_, kinds) in WRITERS.items() for kind in kinds.split()]


def float_model(state, writer, source):
    """Its weights must have the original's signs, which shows that each has found its place."""
    original = load(source, torch.float32)
    kind = original.config.model_type
    alternates = kind == "gpt_oss" and not writer.startswith("gptqmodel")
    is_transposed = kind in ("gpt_oss", "llama4_text")
    state = stacked(state, is_transposed, alternating if alternates else side_by_side)
    (folder := source / "expanded").mkdir()
    shutil.copy(source / "config.json", folder)
    state = {name: values.float().contiguous().clone() for name, values in state.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    model, report = load(folder, torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    for name, values in model.named_parameters():
        expected = original.get_parameter(name)
        agree = (values.sign() == expected.sign()) | (values == 0)
        assert agree.float().mean() > 0.9, name
    return model


def run_writer(writer, source, output):
    state = WRITERS[writer][0](source, output)
    torch.save({name: values.detach() for name, values in state.items()}, source / "expanded.pt")


def write(name, temporary):
    writer, _, kind = name.rpartition("-")
    source, output = temporary / "floats", temporary / "quantized"
    write_floats(kind, 2 if writer == "llmcompressor" else 1, source)
    # Some tools patch transformers' classes.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(run_writer, writer, source, output).result()
    state = torch.load(source / "expanded.pt")
    with torch.no_grad():
        logits = float_model(state, writer, source)(TOKENS).logits
    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    folder.mkdir(parents=True)
    for pattern in ("config.json", "hf_quant_config.json", "model*.safetensors*"):
        for file in output.glob(pattern):
            shutil.copy(file, folder)
    torch.save(logits, folder / LOGITS)


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as temporary:
            write(name, Path(temporary))
