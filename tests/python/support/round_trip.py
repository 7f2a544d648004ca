"""Takes one model through every way in and out."""

import copy
import re
import warnings
from unittest import mock

import torch

import tightbit as tb
from support.architectures import generated, inputs_of, output_of, transformers
from support.checkpoint_samples import assert_same_layers, layers_of, stored_tensors
from support.cli_runner import run_json
from support.comparisons import assert_same_bits

PARTS = ("_packed", "_scale", "_global_scale", "_zero_point", "_shape", "_descriptor")


def stored_names(folder):
    return set(stored_tensors(folder))


def float_names(folder):
    """The names that the tensors would have in floats."""
    names = stored_names(folder)
    weights = {
        name.removesuffix(end)
        for name in names
        for end in ("_packed", "_descriptor")
        if name.endswith(end)
    }
    weights |= {name.removesuffix("_scale") for name in names if name.endswith("weight_scale")}
    return names - {name + part for name in weights for part in PARTS} | weights


@torch.no_grad()
def expanded(original, model):
    """The float model with the quantized one's values."""
    floats = copy.deepcopy(original)
    for name, layer in layers_of(model).items():
        values = layer.weight.unpack().dequantize()
        if values.dim() == 3:
            path, _, part = name.rpartition(".")
            module = floats.get_submodule(path)
            stack = getattr(module, part if hasattr(module, part) else "up_proj")
            is_transposed = getattr(module, "is_transposed", "Llama4" in type(module).__name__)
            stack.copy_(values.mT if is_transposed else values)
            continue
        module = floats.get_submodule(name)
        module.weight = torch.nn.Parameter(values.T if hasattr(module, "nf") else values)
    return floats


def assert_near(actual, expected, share, what):
    assert expected.isfinite().any(), what
    largest = expected[expected.abs() < 1e8].abs().max().item()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=share * largest, msg=lambda m: f"{what}: {m}"
    )


def aligned(model):
    """Floats that transformers maps from a file may not be, and BLAS then sums in another order."""
    for parameter in model.parameters():
        if parameter.data_ptr() > 0 and parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()
    return model


def assert_same_model(model, other, inputs, what):
    assert type(other) is type(model), what
    assert_same_layers(other, model)
    model, other = tb.optimize(model), tb.optimize(other)
    assert_same_bits(output_of(aligned(other), inputs), output_of(aligned(model), inputs), what)


def assert_accounted_for(model, report):
    """Each matrix is quantized, or listed with a reason."""
    listed = {model.get_parameter(name) for kept in report["floats"] for name in kept["names"]}
    for name, parameter in model.named_parameters():
        assert (
            parameter.dim() < 2
            or name.endswith("_proj.bias")
            or not parameter.numel()
            or parameter in listed
            or hasattr(parameter, "format")
            or not parameter.is_floating_point()
        ), name


def assert_right_or_refused_without_tightbit(folder, floats, inputs, share):
    """With compressed-tensors, which expands the weights. Returns whether it loads."""
    with (
        mock.patch.dict(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING) as configs,
        warnings.catch_warnings(),
    ):
        del configs["tightbit"]
        warnings.simplefilter("ignore")
        try:
            output = output_of(type(floats).from_pretrained(folder), inputs)
        except Exception:
            return False
    assert_near(output, output_of(floats, inputs), share, "without tightbit")
    return True


def round_trip(original, folder, format, **options):
    """Returns the report of the command, and whether transformers alone can load the result."""
    kind, inputs, source = type(original), inputs_of(original), folder / "source"
    original.save_pretrained(source)
    original = kind.from_pretrained(source)
    exact = tb.quantize_model(kind.from_pretrained(source), format, activations=None, **options)
    floats = expanded(original, exact)
    unfused = output_of(exact, inputs)
    assert_near(unfused, output_of(floats, inputs), 1e-3, "forward")
    assert_near(output_of(tb.optimize(exact), inputs), unfused, 1e-4, "optimized")
    unties = options.keys() & {"include_head", "include_embeddings"}
    assert unties or exact.num_parameters() == original.num_parameters()

    model = tb.optimize(tb.quantize_model(kind.from_pretrained(source), format, **options))
    tokens = generated(model, inputs)
    tb.save(model, folder / "saved")
    model.save_pretrained(folder / "pretrained")
    flags = [f"--{name.replace('_', '-')}" for name, value in options.items() if value is True]
    flags += ["--skip", ",".join(options["skip"])] if "skip" in options else []
    if block := options.get("block"):
        flags += ["--block", block if isinstance(block, str) else "x".join(map(str, block))]
    flags += ["--device", "cpu"]
    report = run_json("quantize", source, "--format", format, "-o", folder / "command", *flags)
    assert_accounted_for(model, report)

    others = {
        "quantized as it loads": kind.from_pretrained(
            source, quantization_config=tb.TightbitConfig(format, **options)
        ),
        "load": tb.load(folder / "saved"),
        "from_pretrained": kind.from_pretrained(
            folder / "pretrained", quantization_config=tb.TightbitConfig()
        ),
        "command": tb.load(folder / "command"),
    }
    for what, other in others.items():
        assert_same_model(model, other, inputs, what)
    assert tokens is None or generated(others["load"], inputs).tolist() == tokens.tolist()
    has_experts = any(isinstance(module, tb.nn.Experts) for module in model.modules())
    for name in ("saved", "pretrained", "command"):
        added = float_names(folder / name) ^ stored_names(source)
        # Stacks have their names in the model in one container, and Llama 4's are cut in the other.
        if has_experts and (report["container"] == "tightbit" or "Llama4" in kind.__name__):
            added = {each for each in added if not re.search(r"experts\.|put_linear", each)}
        assert not added or ("include_head" in options and not added & stored_names(source)), (
            name,
            added,
        )
    return report, assert_right_or_refused_without_tightbit(folder / "saved", floats, inputs, 2e-2)
