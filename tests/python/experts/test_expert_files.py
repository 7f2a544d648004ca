"""Experts are read from each convention, and written for other readers."""

import re
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tightbit as tb
from support import checkpoint_samples as samples
from support.checkpoint_samples import (
    assert_same_layers,
    assert_same_logits,
    config_in,
    edit_tensors,
    layers_of,
    load_as,
    refused,
    stored_tensors,
)
from support.cli_runner import refusal, run, run_json
from support.mixture_samples import (
    EXPERTS,
    gpt_oss_mxfp4,
    mixture,
    stacked,
    write_separate,
    write_stacks,
)
from support.round_trip import expanded
from tightbit.cli._compare import measure

KINDS = ["mixtral", "qwen3_moe", "deepseek_v3", "olmoe", "glm4_moe"]
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
NVFP4 = samples.CONVENTIONS["modelopt-nvfp4"][1]


def assert_read_and_saved(folder, floats):
    """Returns the model. Saving it must lose nothing."""
    model = tb.load(folder, activations=None)
    assert any(isinstance(module, tb.nn.Experts) for module in model.modules())
    assert_same_logits(model, floats)
    assert run_json("inspect", folder)["total"]["weights"] == sum(
        map(torch.numel, floats.state_dict().values())
    )
    tb.save(model, folder / "again")
    again = tb.load(folder / "again", activations=None)
    for name, layer in layers_of(model).items():
        if isinstance(layer, tb.nn.GroupedLinear):
            assert again.get_submodule(name).weight.dequantize().equal(layer.weight.dequantize())
    return model


@pytest.mark.filterwarnings("ignore:tightbit.save")
@pytest.mark.parametrize(
    ("convention", "kind"), [(c, KINDS[i % len(KINDS)]) for i, c in enumerate(samples.CONVENTIONS)]
)
def test_separate_experts_in_every_convention(tmp_path, convention, kind):
    floats = write_separate(tmp_path, convention, mixture(kind))
    assert_read_and_saved(tmp_path, floats)
    assert_same_logits(load_as(tmp_path), tb.load(tmp_path), 0)


@pytest.mark.parametrize("convention", ["nvfp4", "modelopt-nvfp4"])
def test_gate_and_up_keep_their_own_global_scales(tmp_path, convention):
    def layer(name, n, k):
        tensors, values = samples.CONVENTIONS[convention][0](n, k)
        gain = 8 if "up_proj" in name else 1
        if "weight_scale_2" in tensors:
            return tensors | {"weight_scale_2": tensors["weight_scale_2"] * gain}, values * gain
        divisor = tensors["weight_global_scale"] / gain
        return tensors | {"weight_global_scale": divisor}, values * gain

    floats = write_separate(tmp_path, convention, mixture("qwen3_moe"), layer)
    experts = assert_read_and_saved(tmp_path, floats).get_submodule(EXPERTS)
    gate, up = experts.gate_up_proj.weight.unpack().global_scale.chunk(2, 1)
    assert (up > 3 * gate).all()
    assert config_in(tmp_path / "again")["quantization_config"]["quant_method"] == "tightbit"
    assert any("0.gate_proj" in line for line in run_json("inspect", tmp_path)["warnings"])


@pytest.mark.parametrize(
    ("convention", "part", "activations"),
    [
        ("fp8", "input_scale", "fp8_e4m3"),
        ("fp8-tensor", "input_scale", "fp8_e4m3"),
        ("modelopt-fp8", "input_scale", "fp8_e4m3"),
        ("modelopt-nvfp4", "input_scale", "nvfp4"),
        ("nvfp4", "input_global_scale", "nvfp4"),
    ],
)
def test_an_expert_needs_no_input_scale(tmp_path, convention, part, activations):
    write_separate(tmp_path, convention, mixture("qwen3_moe"))
    expected = tb.load(tmp_path, activations=activations)
    down = expected.get_submodule(EXPERTS).down_proj
    wanted = (None, None) if activations == "nvfp4" else (activations, "row")
    assert (down.activations, down.activation_block) == wanted
    edit_tensors(tmp_path, {f"{EXPERTS}.0.down_proj.{part}": None})
    edit_tensors(tmp_path, {f"{EXPERTS}.1.up_proj.{part}": torch.zeros_like})
    assert_same_logits(tb.load(tmp_path, activations=activations), expected, 0)
    assert run("inspect", tmp_path)[0] == 0
    edit_tensors(tmp_path, {f"{samples.FIRST}.{part}": None})
    assert f"{samples.FIRST}.{part}' is missing" in refused(tmp_path)


def test_gptq_experts_that_differ_in_their_tensors(tmp_path):
    """One that no token chose is rounded plainly, and gate and up may share their order."""

    def layer(name, n, k):
        torch.manual_seed(len(name.replace("gate_", "up_")) + name.count("2"))
        is_plain = ".experts.1." in name
        tensors, values = samples.gptq(n, k, symmetric=is_plain, ordered=not is_plain)
        return tensors | {"bias": torch.zeros(n).half()}, values

    floats = write_separate(tmp_path, "gptq-ordered", mixture("qwen3_moe"), layer)
    model = tb.load(tmp_path, activations=None)
    assert_same_logits(model, floats)
    assert model.get_submodule(EXPERTS).gate_up_proj.weight.unpack().column_order.shape == (4, 64)


def test_the_mxfp4_of_gpt_oss(tmp_path):
    floats = write_stacks(tmp_path, mixture("gpt_oss"), MXFP4, gpt_oss_mxfp4)
    assert_read_and_saved(tmp_path, floats)
    with pytest.raises(ValueError, match="is in mxfp4 already"):
        load_as(tmp_path, "int8")
    edit_tensors(tmp_path, {f"{EXPERTS}.down_proj_bias": None})
    assert "down_proj_bias' is missing" in refused(tmp_path)
    with pytest.raises(ValueError, match="down_proj_bias' must be stored"):
        load_as(tmp_path)


def test_mxfp4_blocks_mean_what_they_do_to_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    write_stacks(tmp_path, mixture("gpt_oss"), MXFP4, gpt_oss_mxfp4)
    stored, name = stored_tensors(tmp_path), f"{EXPERTS}.gate_up_proj"
    theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    assert tb.load(tmp_path).get_submodule(name).weight.dequantize().equal(theirs.float().mT)


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text", "gpt_oss"])
@pytest.mark.parametrize("scales", ["one", "each", "gate and up"])
def test_the_stacks_of_modelopt(tmp_path, kind, scales):
    def tensors_of(name, count, n, k):
        tensors, values = stacked(samples.modelopt_nvfp4, count, n, k)
        values = values / tensors["weight_scale_2"].double().view(-1, 1, 1)
        has_halves = scales == "gate and up" and "gate_up" in name
        shape = () if scales == "one" else (count, 2) if has_halves else (count,)
        factors = tensors["weight_scale_2"] = samples.random_scales(1e-4, *shape)
        if has_halves:
            is_even = kind == "gpt_oss"
            factors = factors.repeat(1, n // 2) if is_even else factors.repeat_interleave(n // 2, 1)
        values = values * factors.reshape(*factors.shape[:1], -1, 1)
        if kind != "qwen3_moe":
            tensors |= {part: tensors[part].mT for part in ("weight", "weight_scale")}
        stored = {f"{name}_{part}": tensor for part, tensor in tensors.items() if part != "weight"}
        return stored | {name: tensors["weight"]}, values

    assert_read_and_saved(tmp_path, write_stacks(tmp_path, mixture(kind), NVFP4, tensors_of))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "gpt_oss"])
def test_stacks_in_block_fp8(tmp_path, kind, is_transposed):
    """One stack of each model is square, so only the other shows how the two are stored."""

    def tensors_of(name, count, n, k):
        tensors, values = stacked(partial(samples.fp8, rows=32, columns=32), count, n, k)
        stored = {name: tensors["weight"], f"{name}_scale_inv": tensors["weight_scale"]}
        return {key: t.mT if is_transposed else t for key, t in stored.items()}, values

    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    sizes = (
        {"text_config": {"moe_intermediate_size": 32}}
        if "vl" in kind
        else {"intermediate_size": 64}
    )
    floats = write_stacks(tmp_path, mixture(kind, **sizes), settings, tensors_of)
    assert_read_and_saved(tmp_path, floats)


def test_the_stacks_of_granite(tmp_path):
    def tensors_of(name, count, n, k):
        tensors, values = stacked(partial(samples.fp8, rows=1), count, n, k)
        layer = "input_linear" if "gate_up" in name else "output_linear"
        stem = f"{name.partition('.experts.')[0]}.{layer}"
        return {f"{stem}.{part}": tensor for part, tensor in tensors.items()}, values

    settings = samples.CONVENTIONS["fp8-dynamic"][1]
    assert_read_and_saved(
        tmp_path, write_stacks(tmp_path, mixture("granitemoe"), settings, tensors_of)
    )


@pytest.mark.parametrize("convention", ["w4a16", "gptq-ordered"])
@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss", "granitemoe"])
def test_separate_experts_of_models_that_store_stacks(tmp_path, kind, convention):
    """As llm-compressor writes them. gpt-oss's gate and up come apart, with their biases."""
    make, settings = samples.CONVENTIONS[convention]
    model, biases = mixture(kind), {}

    def tensors_of(name, count, n, k):
        path, roles = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
        stored, parts = {}, []
        for index, role in enumerate(roles):
            tensors, values = stacked(make, count, n // len(roles), k)
            if kind == "gpt_oss":
                tensors["bias"] = model.get_parameter(f"{name}_bias")[:, index :: len(roles)]
                biases[f"{name}_bias"] = None
            for part, tensor in tensors.items():
                stored |= {f"{path}.{e}.{role}_proj.{part}": tensor[e] for e in range(count)}
            parts.append(values)
        return stored, torch.stack(parts, 2 if kind == "gpt_oss" else 1).flatten(1, 2)

    write_stacks(tmp_path, model, settings, tensors_of)
    edit_tensors(tmp_path, biases)
    assert_same_logits(tb.load(tmp_path, activations=None), model)
    tb.save(tb.load(tmp_path), tmp_path / "again")
    assert_same_logits(tb.load(tmp_path / "again", activations=None), model)


@pytest.mark.filterwarnings("ignore:tightbit.save")
@pytest.mark.parametrize("convention", ["gptq-symmetric", "nvfp4"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_a_quantized_router_is_expanded(tmp_path, kind, convention):
    count = "n_routed_experts" if kind == "deepseek_v3" else "num_local_experts"
    floats = write_separate(tmp_path, convention, mixture(kind, **{count: 8}))
    (name,) = (n for n in stored_tensors(tmp_path) if re.search(r"layers\.1\..*\.gate\.weight", n))
    make, stem = samples.CONVENTIONS[convention][0], name.removesuffix("weight")
    tensors, values = make(8, 64)
    edit_tensors(tmp_path, {name: None})
    edit_tensors(tmp_path, {stem + part: tensor for part, tensor in tensors.items()})
    floats.model.layers[1].mlp.gate.weight.data.copy_(values)
    model = assert_read_and_saved(tmp_path, floats)
    assert type(model.model.layers[1].mlp.gate.weight) is torch.nn.Parameter
    assert_same_logits(tb.load(tmp_path / "again", activations=None), floats)
    assert_same_logits(load_as(tmp_path), tb.load(tmp_path), 0)
    edit_tensors(tmp_path, {stem + part: tensor for part, tensor in make(16, 64)[0].items()})
    assert "must hold values of shape [8, 64]" in refused(tmp_path)


def without(name):
    return {f"{name}.weight": None, f"{name}.weight_scale": None}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (without(f"{EXPERTS}.2.up_proj"), "the up_proj of expert 2 is missing"),
        ({f"{EXPERTS}.2.up_proj.weight_scale": None}, "2.up_proj.weight_scale' is missing"),
        (
            without(f"{EXPERTS}.1.up_proj") | {f"{EXPERTS}.1.up_proj.weight": torch.ones(128, 64)},
            "1.up_proj.weight' holds floats, but",
        ),
        (
            {f"{EXPERTS}.4.up_proj.{part}": t for part, t in samples.int8(128, 64)[0].items()},
            "4.up_proj.weight' is unused",
        ),
        (
            {f"{EXPERTS}.3.up_proj.{part}": t for part, t in samples.int8(96, 64)[0].items()},
            "3.up_proj.weight' must hold values of shape [128, 64]",
        ),
        ({f"{EXPERTS}.0.up_proj.bias": torch.ones(128)}, "0.up_proj.bias' is unused"),
        ({f"{EXPERTS}.down_proj": torch.ones(4, 64, 128)}, "experts.down_proj' holds floats"),
        ({f"{EXPERTS}.3.down_proj.weight_scale": lambda t: t / 0}, "scale' must be finite"),
    ],
)
def test_wrong_tensors(tmp_path, changes, expected):
    write_separate(tmp_path, "w8a8", mixture("qwen3_moe"))
    edit_tensors(tmp_path, changes)
    assert expected in refused(tmp_path) and expected in refusal("inspect", tmp_path)
    with pytest.raises(ValueError, match=re.escape(expected)):
        load_as(tmp_path)


@pytest.mark.filterwarnings("ignore:tightbit.*stay in floats")
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4"])
def test_the_clamp_survives_every_way_in(tmp_path, kind):
    original = mixture(kind, swiglu_limit=3.0)
    original.save_pretrained(tmp_path / "floats")
    model = tb.quantize_model(tb.load(tmp_path / "floats"), "int8", activations=None)
    floats, unclamped = expanded(original, model), expanded(mixture(kind, swiglu_limit=1e6), model)
    with pytest.raises(AssertionError):
        assert_same_logits(unclamped, floats, 0.1)
    tb.save(model, tmp_path / "saved")
    run_json("quantize", tmp_path / "floats", "--format", "int8", "-o", tmp_path / "command")
    config = tb.TightbitConfig("int8", activations=None)
    for each in (
        model,
        samples.from_pretrained(tmp_path / "floats", quantization_config=config),
        load_as(tmp_path / "saved"),
        tb.load(tmp_path / "command", activations=None, experts_device="cpu"),
    ):
        assert each.get_submodule(EXPERTS).activation.limit == 3
        assert_same_logits(each, floats)


def read_by_compressed_tensors(folder, shapes):
    """Its package expands plain linear layers of these names."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tree = torch.nn.Module()
    for name, (n, k) in shapes.items():
        parts = name.split(".")
        for depth in range(1, len(parts)):
            if not hasattr(
                parent := tree.get_submodule(".".join(parts[: depth - 1])), parts[depth - 1]
            ):
                parent.add_module(parts[depth - 1], torch.nn.Module())
        tree.set_submodule(name, torch.nn.Linear(k, n, bias=False))
    config = QuantizationConfig.model_validate(config_in(folder)["quantization_config"])
    compressor = ModelCompressor(quantization_config=config)
    apply_quantization_config(tree, config)
    compressor.compress_model(tree)
    stored = stored_tensors(folder)
    tree.load_state_dict({name: stored[name] for name in tree.state_dict()}, assign=True)
    compressor.decompress_model(tree)
    return {name: tree.get_submodule(name).weight.float() for name in shapes}


@pytest.mark.parametrize(
    ("format", "options", "loads"),
    [
        ("nvfp4", {}, False),
        ("mxfp4", {}, True),
        ("mxfp8", {}, False),
        ("int4", {"block": (1, 32)}, True),
        ("int4", {"block": (1, 32), "symmetric": False}, False),
        ("int8", {}, True),
        ("int8", {"activations": "int8"}, False),
        ("fp8_e4m3", {"block": "tensor"}, True),
        ("fp8_e4m3", {"block": (32, 32), "activations": "fp8_e4m3"}, False),
    ],
)
def test_compressed_tensors_reads_what_is_saved(tmp_path, format, options, loads):
    """transformers alone reads the same experts, or else raises."""
    pytest.importorskip("compressed_tensors")
    model = tb.quantize_model(mixture("mixtral"), format, **options)
    tb.save(model, tmp_path / "saved")
    floats = expanded(mixture("mixtral"), model)
    floats.save_pretrained(tmp_path / "floats")
    expected = {
        name.removesuffix(".weight"): values
        for name, values in stored_tensors(tmp_path / "floats").items()
        if "block_sparse_moe" in name or "_proj" in name
    }
    found = read_by_compressed_tensors(
        tmp_path / "saved", {n: t.shape for n, t in expected.items()}
    )
    for name, values in expected.items():
        # It expands to bfloat16.
        torch.testing.assert_close(found[name], values, rtol=2**-7, atol=0)
    try:
        theirs = samples.from_pretrained(tmp_path / "saved").get_submodule(EXPERTS)
    except RuntimeError:
        assert not loads
    else:
        ours = floats.get_submodule(EXPERTS).gate_up_proj
        torch.testing.assert_close(theirs.gate_up_proj.float(), ours, rtol=2**-7, atol=0)


class LargestFloats(TorchDispatchMode):
    """Watches for the largest tensor of plain float32 that an op takes or gives."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves((args, result)):
            if type(each) is torch.Tensor and each.dtype == torch.float32 and not each.is_meta:
                self.most = max(self.most, each.untyped_storage().nbytes() // 4)
        return result


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "gpt_oss"])
def test_floats_are_read_one_expert_at_a_time(tmp_path, kind):
    experts = EXPERTS.replace("mlp", "block_sparse_moe") if kind == "granitemoe" else EXPERTS
    mixture(kind).save_pretrained(tmp_path)
    expected = tb.quantize_model(tb.load(tmp_path), "nvfp4")
    with LargestFloats() as seen:
        model = load_as(tmp_path, "nvfp4")
    assert_same_layers(model, expected)
    assert seen.most == expected.get_submodule(experts).gate_up_proj.weight[0].numel()


def test_quantized_experts_are_never_expanded(tmp_path, monkeypatch):
    write_separate(tmp_path, "nvfp4", mixture("qwen3_moe"))
    monkeypatch.delattr(tb.QuantizedTensor, "_stored_values")
    assert samples.logits_of(tb.load(tmp_path)).isfinite().all()


def test_the_commands(tmp_path, monkeypatch, tuning_file, short_timings):
    monkeypatch.setattr(measure, "SPEED_RUNS", 1)
    floats, saved, text = tmp_path / "floats", tmp_path / "saved", tmp_path / "text.txt"
    mixture("qwen3_moe", vocab_size=len(samples.WORDS)).save_pretrained(floats)
    samples.tiny_tokenizer().save_pretrained(floats)
    text.write_text(" ".join(samples.WORDS[2:]))
    cpu = ("--device", "cpu")
    report = run_json("quantize", floats, "--format", "int8", "-o", saved, *cpu)
    assert 0.003 < report["errors"][f"{EXPERTS}.down_proj"] < 0.01
    assert report["bytes"] < 0.35 * report["source_bytes"]
    status, out, _ = run("generate", saved, "w1 w2", "--tokens", 3, *cpu)
    assert status == 0 and out.strip()
    options = ("--formats", "int8", "--checkpoint", saved, "--text", text, *cpu)
    original, quantized, stored = run_json("compare", floats, *options)["rows"]
    assert quantized["size_bytes"] == stored["size_bytes"] < 0.4 * original["size_bytes"]
    assert quantized["perplexity"] == stored["perplexity"]
    assert run_json("tune", saved, "--m", 1, *cpu)["untuned_experts"] == 2
    out = run("tune", floats, "--format", "int8", "--m", 1, *cpu)[1]
    assert "The experts of 2 layers are not tuned." in out
