"""Tiny checkpoints in each convention, with the values that they stand for.

Codes and scales are drawn at random, laid out as each convention says, and expanded here in
float64, so nothing is shared with tightbit's readers.
"""

import json
from functools import partial

import pytest
import torch

import tightbit as tb
from support import oracle
from support.comparisons import (
    FLOAT32_STEP,
    assert_everywhere,
    assert_same_bits,
    assert_same_quantized,
)

transformers = pytest.importorskip("transformers", minversion="5.0")
pytest.importorskip("safetensors", minversion="0.8")
from safetensors.torch import load_file, save_file  # noqa: E402

WORDS = ["<unk>", "<end>", *(f"w{index}" for index in range(62))]
TOKENS = torch.tensor([[5, 9, 63, 2, 40, 17, 31, 32]])
GROUP = 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
FIRST = "model.layers.0.self_attn.q_proj"
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def tiny_model(family="llama", **changes):
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 64,
        "initializer_range": 0.08,
        "tie_word_embeddings": True,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def tiny_tokenizer(words=WORDS):
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def words(fields, bits=4):
    """Unsigned fields along the last axis, lowest first, in int32."""
    count = 32 // bits
    shifted = fields.long().unflatten(-1, (-1, count)) << torch.arange(count) * bits
    return shifted.sum(-1).to(torch.int32)


def spread(table, rows, columns, shape):
    grown = table.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return grown[: shape[0], : shape[1]]


def random_scales(size, *shape, dtype=torch.float32):
    return (size * (1 + torch.rand(shape))).to(dtype)


def fp8(n, k, rows=None, columns=None, dtype=torch.bfloat16, name="weight_scale"):
    rows, columns = rows or n, columns or k
    codes = (60 * torch.randn(n, k)).to(torch.float8_e4m3fn)
    scale = random_scales(1e-3, -(-n // rows), -(-k // columns), dtype=dtype)
    stored = scale.reshape(1) if (rows, columns) == (n, k) else scale
    return {"weight": codes, name: stored}, codes.double() * spread(scale, rows, columns, (n, k))


def static_fp8(n, k, dtype=torch.bfloat16):
    tensors, values = fp8(n, k, dtype=dtype)
    return tensors | {"input_scale": torch.tensor([2**-5], dtype=dtype)}, values


def modelopt_fp8(n, k):
    tensors, values = static_fp8(n, k, torch.float32)
    return {name: tensor.squeeze() for name, tensor in tensors.items()}, values


def inverse_fp8(n, k, rows=None, columns=None):
    """As GPTQModel has it: the scales divide, and have no axes of length one."""
    rows, columns = rows or n, columns or k
    codes = (60 * torch.randn(n, k)).to(torch.float8_e4m3fn)
    divisor = random_scales(500, n // rows, k // columns)
    values = codes.double() / spread(divisor, rows, columns, (n, k))
    return {"weight": codes, "weight_scale_inv": divisor.squeeze()}, values


def int8(n, k):
    codes, scale = torch.randint(-128, 128, (n, k)), random_scales(1e-3, n, 1, dtype=torch.float16)
    return {"weight": codes.to(torch.int8), "weight_scale": scale}, codes * scale.double()


def fp4_codes(n, k):
    codes = torch.randint(16, (n, k))
    return words(codes).view(torch.uint8), E2M1[codes]


def nvfp4(n, k, inputs=True):
    packed, values = fp4_codes(n, k)
    scale, divisor = random_scales(200, n, k // 16).to(torch.float8_e4m3fn), random_scales(9e3, 1)
    tensors = {"weight_packed": packed, "weight_scale": scale, "weight_global_scale": divisor}
    if inputs:
        tensors["input_global_scale"] = torch.tensor([128.0])
    return tensors, values * spread(scale, 1, 16, (n, k)) / divisor.double()


def modelopt_nvfp4(n, k, inputs=True):
    packed, values = fp4_codes(n, k)
    scale, factor = random_scales(200, n, k // 16).to(torch.float8_e4m3fn), random_scales(1e-4)
    tensors = {"weight": packed, "weight_scale": scale, "weight_scale_2": factor}
    if inputs:
        tensors["input_scale"] = torch.tensor(1 / 128)
    return tensors, values * spread(scale, 1, 16, (n, k)) * factor.double()


def mxfp4(n, k):
    packed, values = fp4_codes(n, k)
    scale = torch.randint(120, 123, (n, k // 32), dtype=torch.uint8)
    factors = 2 ** (spread(scale, 1, 32, (n, k)) - 127)
    return {"weight_packed": packed, "weight_scale": scale}, values * factors


def int4(n, k, symmetric, ordered, dtype, group=GROUP):
    """Unsigned codes, zero points, scales, each column's group, and the values."""
    codes, scale = torch.randint(16, (n, k)), random_scales(8e-3, n, k // group, dtype=dtype)
    zero = torch.full(scale.shape, 8) if symmetric else torch.randint(16, scale.shape)
    groups = (torch.randperm(k) if ordered else torch.arange(k)) // group
    return codes, zero, scale, groups.int(), (codes - zero[:, groups]) * scale.double()[:, groups]


def w4a16(n, k, symmetric=True, ordered=False, dtype=torch.bfloat16):
    codes, zero, scale, groups, values = int4(n, k, symmetric, ordered, dtype)
    tensors = {"weight_packed": words(codes), "weight_scale": scale}
    tensors["weight_shape"] = torch.tensor([n, k])
    if not symmetric:
        tensors["weight_zero_point"] = words(zero.T).T
    return tensors | ({"weight_g_idx": groups} if ordered else {}), values


def awq(n, k, symmetric=False, group=GROUP):
    codes, zero, scale, _, values = int4(n, k, symmetric, False, torch.float16, group)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    packed = {"qweight": words(codes[order].T), "qzeros": words(zero[order].T)}
    return packed | {"scales": scale.T}, values


def gptq(n, k, symmetric=False, ordered=False, offset=0x11111111, group=GROUP):
    codes, zero, scale, groups, values = int4(n, k, symmetric, ordered, torch.float16, group)
    if symmetric:  # As AutoRound has them.
        signs = torch.randint(2, scale.shape) * 2 - 1
        scale, values = scale * signs, values * signs[:, groups]
    packed = {"qweight": words(codes).T, "qzeros": (words(zero.T).long() - offset).int()}
    return packed | {"scales": scale.T, "g_idx": groups}, values


def gptq8(n, k):
    """In activation order, with zero points that borrow."""
    codes, zero = torch.randint(256, (n, k)), torch.randint(256, (n, k // GROUP))
    scale = random_scales(5e-4, *zero.shape, dtype=torch.float16)
    groups = torch.randperm(k) // GROUP
    packed = {"qweight": words(codes, 8).T, "qzeros": (words(zero.T, 8).long() - 0x01010101).int()}
    values = (codes - zero[:, groups]) * scale.double()[:, groups]
    return packed | {"scales": scale.T, "g_idx": groups.int()}, values


def nf4(n, k):
    """With nested scales."""
    codes, levels = torch.randint(16, (n, k), dtype=torch.uint8), oracle.code_values("nf4").float()
    count, table = n * k // 64, torch.linspace(-1, 1, 256)
    absmax = torch.randint(256, (count,), dtype=torch.uint8)
    nested = random_scales(0.01, -(-count // 256))
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [n, k]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.0625}
    parts = {"absmax": absmax, "quant_map": levels, "nested_absmax": nested}
    parts |= {"nested_quant_map": table}
    parts["quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(state).encode()]).byte()
    tensors = {"weight": (codes[:, 0::2] << 4 | codes[:, 1::2]).reshape(-1, 1)}
    scales = table[absmax.long()] * nested[torch.arange(count) // 256] + 0.0625
    values = levels[codes.long()].view(-1, 64).double() * scales[:, None]
    return tensors | {f"weight.{part}": t for part, t in parts.items()}, values.view(n, k)


def args(kind, bits, strategy, **more):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | more


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


FP8, INT8 = partial(args, "float", 8), partial(args, "int", 8)
NVFP4 = args("float", 4, "tensor_group", group_size=16)
INT4 = args("int", 4, "group", group_size=GROUP)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
INVERSE_FP8 = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
CONVENTIONS = {
    "fp8": (static_fp8, compressed("float-quantized", FP8("tensor"), FP8("tensor"))),
    "fp8-dynamic": (
        partial(fp8, rows=1),
        compressed("float-quantized", FP8("channel"), FP8("token", dynamic=True)),
    ),
    "fp8-block": (
        partial(fp8, rows=48, columns=64, dtype=torch.float64),
        compressed(
            "float-quantized",
            FP8("block", block_structure=[48, 64]),
            FP8("group", group_size=64, dynamic=True),
        ),
    ),
    "w8a8": (int8, compressed("int-quantized", INT8("channel"), INT8("token", dynamic=True))),
    "nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"})),
    "nvfp4a16": (partial(nvfp4, inputs=False), compressed("nvfp4-pack-quantized", NVFP4)),
    "mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", args("float", 4, "group", group_size=32))),
    "w4a16": (w4a16, compressed("pack-quantized", INT4)),
    "w4a16-asymmetric": (
        partial(w4a16, symmetric=False),
        compressed("pack-quantized", INT4 | {"symmetric": False}),
    ),
    "w4a16-ordered": (
        partial(w4a16, ordered=True),
        compressed("pack-quantized", INT4 | {"actorder": "group"}),
    ),
    "modelopt-fp8": (modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt-nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-fp8-rows": (
        partial(fp8, rows=1),
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "modelopt-nvfp4-weights": (
        partial(modelopt_nvfp4, inputs=False),
        {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    ),
    "fp8-tensor": (modelopt_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "deepseek": (
        partial(fp8, rows=32, columns=128, dtype=torch.float32, name="weight_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 128]},
    ),
    "fp8-inverse": (partial(inverse_fp8, rows=1), INVERSE_FP8 | {"weight_scale_method": "row"}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
    "gptq": (gptq, GPTQ),
    "gptq-symmetric": (partial(gptq, symmetric=True), GPTQ | {"sym": True}),
    "gptq-ordered": (partial(gptq, ordered=True), GPTQ | {"desc_act": True}),
    "gptq-8-bit-ordered": (
        gptq8,
        GPTQ | {"bits": 8, "desc_act": True, "meta": {"quantizer": ["gptqmodel:7"]}},
    ),
    "auto-round": (partial(gptq, symmetric=True), GPTQ | AUTO_ROUND),
    "gptq-v2": (partial(gptq, offset=0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "nf4": (
        nf4,
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    ),
}


def write(folder, convention, model=None, *, layer=None, keep=()):
    """Writes a checkpoint, and returns the float32 model that it stands for."""
    model = model or tiny_model()
    make, settings = CONVENTIONS[convention]
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    for name, module in projections(model).items():
        if name not in keep:
            tensors, values = (layer or make)(*module.weight.shape)
            module.weight.copy_(values)
            del state[f"{name}.weight"]
            state |= {f"{name}.{part}": tensor.contiguous() for part, tensor in tensors.items()}
    model.config.save_pretrained(folder)
    set_config(folder, quantization_config=settings)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return model


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, change):
    change(config := config_in(folder))
    (folder / "config.json").write_text(json.dumps(config))


def set_config(folder, **changes):
    edit_config(folder, lambda config: config.update(changes))


def stored_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def edit_tensors(folder, changes):
    """Each is None to remove a tensor, a new tensor, or a function of the old one."""
    state = stored_tensors(folder)
    for name, change in changes.items():
        state[name] = change(state[name]) if callable(change) else change
    kept = {name: tensor.contiguous() for name, tensor in state.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def layers_of(model):
    modules = model.named_modules(remove_duplicate=False)
    kinds = (tb.nn.Linear, tb.nn.Embedding, tb.nn.GroupedLinear)
    return {name: m for name, m in modules if isinstance(m, kinds)}


def quantized_weights(model):
    return {name: layer.weight.unpack() for name, layer in layers_of(model).items()}


def assert_same_layers(model, expected):
    ours, theirs = quantized_weights(model), quantized_weights(expected)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same_quantized(ours[name], theirs[name], name)


def assert_same_weights(model, expanded, step=4 * FLOAT32_STEP):
    weights = quantized_weights(model)
    assert weights
    for name, w in weights.items():
        ours, theirs = w.dequantize().cpu(), expanded.get_submodule(name).weight.float()
        assert_everywhere((ours - theirs).abs() <= step * theirs.abs(), ours, theirs, name)


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits.float().cpu()


def assert_same_logits(model, expanded, share=1e-4, tokens=TOKENS):
    """`share` is of the largest logit. The default is 4 times the matmul's bound at K = 192."""
    if share == 0:
        model, expanded = tb.optimize(model), tb.optimize(expanded)
    ours, theirs = logits_of(model, tokens), logits_of(expanded, tokens)
    assert_everywhere((ours - theirs).abs() <= share * theirs.abs().max(), ours, theirs, "logits")


def assert_same_files(first, second):
    ours, theirs = stored_tensors(first), stored_tensors(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same_bits(ours[name], theirs[name], name)
    assert config_in(first)["quantization_config"] == config_in(second)["quantization_config"]


def load_as(folder, *format, **options):
    """Under a `TightbitConfig`. The options are those of `from_pretrained`."""
    return from_pretrained(folder, quantization_config=tb.TightbitConfig(*format), **options)


def refused(path, **options):
    """The one line with which `load` fails."""
    with pytest.raises(ValueError, match=r"^tightbit\.load: ") as caught:
        tb.load(path, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)
