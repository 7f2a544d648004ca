"""Swaps a model's float layers for quantized ones."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._core.file_errors import public
from tightbit._core.stacks import stack
from tightbit._models.calibration.job import Job
from tightbit._models.calibration.run import Calibration
from tightbit._models.fusion import GlobalScales
from tightbit._models.recipe import BUDGET_FORMAT, Recipe
from tightbit._models.report import report
from tightbit._models.selection import select_layers
from tightbit._models.source import pin_sources
from tightbit._models.swap import Replacements
from tightbit._native.formats import Block
from tightbit.nn._float_layers import is_conv1d, is_layer
from tightbit.nn._offload import fetch

Model = TypeVar("Model", bound=Module)

_OP = "quantize_model"


def quantize_model(
    model: Model,
    format: str | None = None,
    *,
    block: Block | None = None,
    symmetric: bool = True,
    scale_rule: str | None = None,
    activations: str | None = "auto",
    activation_block: Block | None = None,
    round_weights: bool = False,
    skip: str | Iterable[str] = (),
    include_head: bool = False,
    include_embeddings: bool = False,
    calibration: str | os.PathLike[str] | Iterable[Any] | None = None,
    calibration_tokens: int | None = None,
    calibration_device: torch.device | str | None = None,
    seed: int = 0,
    static_activations: bool = False,
    bits: float | None = None,
) -> Model:
    """Replace the `torch.nn.Linear` and `Conv1D` layers with `tightbit.nn.Linear`, in place.

    A mixture's stacked experts become `tightbit.nn.Experts`. Returns the model. After an error, it
    is as it was. The arguments that are not described here are those of `nn.Linear.from_float`. A
    layer whose K the format cannot hold stays in floats, or falls back to a GGUF format with blocks
    of 32, and a warning says so. Another gives the reason for all that stays in floats, if that is
    more than the head, the tables and the routers.

    Args:
        skip: Modules to leave alone, with all that they hold. Each pattern stands for consecutive
            parts of a dotted name, and may have wildcards: "down_proj", "layers.0", "*_proj".
        include_head: Also replace the output head, and layers whose weight is tied to another
            module's. The ties are lost.
        include_embeddings: Also replace the token embeddings, and a head that is tied to them. A
            table is left alone if some module must keep its floats.
        calibration: Inputs by which to round the weights, in the same bytes: "auto", for a language
            model to write its own text; a file of text, of JSON lines or of llama.cpp's importance
            matrix; or an iterable of texts, or of batches of the model's inputs.
        calibration_tokens: How much text to write or to take. By default 32,768 tokens.
        calibration_device: Where it runs, a block at a time. By default on a GPU, if there is one.
        seed: Of the text that a model writes.
        static_activations: Gives each layer's input one scale, from the calibration. NVFP4
            activations get their global scale from it in any case.
        bits: A budget for each weight, scales included. Layers that matter more get more of it:
            `int8` in place of `format`, which is by default `int4`, or for one of GGUF's formats,
            any of those. The head and the embeddings take part. It calibrates, by default "auto".
    """
    if not isinstance(model, Module):
        raise TypeError(f"tightbit.{_OP}: model must be a Module, got {type(model).__name__}")
    recipe = Recipe(
        BUDGET_FORMAT if format is None and bits is not None else format,  # type: ignore[arg-type]
        block,
        symmetric,
        scale_rule,
        activations,
        activation_block,
        round_weights,
        skip,  # type: ignore[arg-type]
        include_head,
        include_embeddings,
        calibration,
        calibration_tokens,
        calibration_device,  # type: ignore[arg-type]
        seed,
        static_activations,
        bits,
    ).checked(_OP)
    if is_layer(model):
        raise ValueError(
            f"tightbit.{_OP}: a lone layer cannot be replaced in place, got "
            f"{type(model).__name__}. Use from_float() of nn.Linear or nn.Embedding"
        )
    with public(_OP):
        selection = select_layers(model, recipe)

    def values_of(name: str) -> Tensor:
        layer = model.get_submodule(name)
        values = fetch(layer, "weight").detach()
        return values.T if is_conv1d(layer) else values

    def matrices_of(key: str) -> Tensor:
        path, _, part = key.rpartition(".")
        return selection.experts[path].stack(model.get_submodule(path), part)

    def tensor_of(key: str) -> Tensor:
        path, _, part = key.rpartition(".")
        return fetch(model.get_submodule(path), part)

    job = Job(model, selection, recipe, values_of, matrices_of)
    if recipe.is_calibrated():
        with public(_OP):
            work = Calibration(job, tensor_of)
            work.choose_formats()
            work.run()
    global_scales = GlobalScales(selection.formats, values_of)
    replacements = Replacements(model)
    for name in (*selection.formats, *selection.experts):
        try:
            if name in selection.experts:
                _add_experts(replacements, name, job)
                continue
            options = recipe.layer_options() | job.static_options(name)
            if replacements.share(name, options):
                continue
            if name in job.weights:
                weight = job.weights.pop(name).to(values_of(name).device)
            else:
                used, scale = selection.formats[name], global_scales.of(name)
                weight = recipe.quantize(values_of(name), used, scale)
            replacements.add(name, weight, options)
        except ValueError as error:
            raise ValueError(
                f"tightbit.{_OP}: at layer {name!r}: {error}. Layers named in skip stay as they are"
            ) from None
    report(_OP, model, selection)
    replacements.apply()
    pin_sources(model)
    return model


def _add_experts(replacements: Replacements, name: str, job: Job) -> None:
    model, selection, recipe = job.model, job.selection, job.recipe
    module, floats = model.get_submodule(name), selection.experts[name]
    if module in replacements.experts:
        return
    stacks = []
    for part in floats.shapes:
        key, values = f"{name}.{part}", floats.stack(module, part)
        if key in job.weights:
            weight = job.weights.pop(key).to(values.device)
        else:
            matrices = (recipe.quantize(each, selection.stacks[key], None) for each in values)
            weight = stack(matrices, floats.num_experts)
        stacks.append((weight, recipe.layer_options()))
    replacements.add_experts(name, floats, stacks, floats.biases(module))
