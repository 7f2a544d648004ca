"""Tiny checkpoints of mixtures of experts, with the float models that they stand for."""

import re

import torch
from safetensors.torch import save_file

from support import checkpoint_samples as samples
from support.architectures import tiny

EXPERTS = "model.layers.0.mlp.experts"
"""The first layer's, in most families."""


def mixture(kind, **changes):
    """Its experts decide its logits, and their products pass any limit."""
    model = tiny(kind, **changes).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if re.search(r"experts\.(gate_)?up_proj$", name):
            parameter *= 40
    return model


def store(folder, model, state, settings):
    model.config.save_pretrained(folder)
    samples.set_config(folder, quantization_config=settings)
    state = {name: tensor.contiguous().clone() for name, tensor in state.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def write_separate(folder, convention, model, layer=None):
    """With a layer for each projection of each expert, under the names that transformers saves.

    `layer` is given each name and shape. Returns the float model, as transformers reads it.
    """
    make, settings = samples.CONVENTIONS[convention]
    floats = folder / "floats"
    model.save_pretrained(floats)
    state, expanded = samples.stored_tensors(floats), {}
    for name in [name for name in state if re.search(r"experts\.\d|self_attn\.\w_proj.w", name)]:
        shape = state.pop(name).shape
        tensors, values = make(*shape) if layer is None else layer(name, *shape)
        state |= {name.removesuffix("weight") + part: t for part, t in tensors.items()}
        expanded[name] = values.float()
    samples.edit_tensors(floats, expanded)
    store(folder, model, state, settings)
    return type(model).from_pretrained(floats)


def write_stacks(folder, model, settings, tensors_of):
    """`tensors_of` takes a stack's name and `(E, N, K)`, and gives its tensors and its values.

    The model is left with those values.
    """
    state = dict(model.state_dict())
    for name in [name for name in state if re.search(r"experts\.\w+_proj$", name)]:
        stack = state.pop(name)
        stack = stack.mT if model.config.model_type in ("gpt_oss", "llama4_text") else stack
        tensors, values = tensors_of(name, *stack.shape)
        stack.copy_(values)
        state |= tensors
    store(folder, model, state, settings)
    return model


def stacked(make, count, n, k):
    """The tensors and the values of `make`, for each expert."""
    layers, values = zip(*(make(n, k) for _ in range(count)), strict=True)
    return {p: torch.stack([each[p] for each in layers]) for p in layers[0]}, torch.stack(values)


def gpt_oss_mxfp4(name, count, n, k):
    """Gate and up are large enough to be clamped."""
    tensors, values = stacked(samples.mxfp4, count, n, k)
    gain = 4 if "gate_up" in name else 0
    blocks = tensors["weight_packed"].unflatten(-1, (-1, 16))
    stored = {f"{name}_blocks": blocks, f"{name}_scales": tensors["weight_scale"] + gain}
    return stored, values * 2**gain
