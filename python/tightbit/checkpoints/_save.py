"""From a model in memory to a compressed-tensors checkpoint."""

import copy
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit._checks import check_flags
from tightbit._fusion import fused_groups, shared_global_scale
from tightbit._quantize import quantize
from tightbit._state import keys_of
from tightbit._tensor import QuantizedTensor
from tightbit.checkpoints._encode import Scheme, check_format, scheme_of, settings_of, tensors_of
from tightbit.checkpoints._errors import (
    NO_EXPERTS,
    CheckpointError,
    public,
    quote,
    require_extra,
    short,
)
from tightbit.checkpoints._layer import Rounding
from tightbit.checkpoints._load import DECLARED
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._output import GENERATION_CONFIG, Output, check_target, new_output
from tightbit.checkpoints._parallel_layers import Shard
from tightbit.checkpoints._skeleton import Model
from tightbit.nn import Embedding, Linear

_OP = "save"
_SHARD_BYTES = 2 * 10**9


def save(
    model: Model, folder: str | os.PathLike[str], *, tokenizer: Any = None, force: bool = False
) -> None:
    """Write a transformers model as a standard compressed-tensors checkpoint.

    The folder appears whole or not at all.

    Args:
        model: From `load` or `quantize_model`.
        folder: It must be new or empty, unless `force` is set.
        tokenizer: To save with the model. By default, that of its source is copied.
        force: Replace the checkpoint in `folder`. Other files there stay.
    """
    check_flags(_OP, force=force)
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"tightbit.{_OP}: folder must be a path, got {folder!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"tightbit.{_OP}: tokenizer must be one of transformers, got {type(tokenizer).__name__}"
        )
    with public(_OP):
        require_extra()
        import transformers

        if not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(
                f"tightbit.{_OP}: model must be one of transformers, got {type(model).__name__}"
            )
        target = check_target(folder, force, "force=True")
        modules = dict(model.named_modules(remove_duplicate=False))
        layers = {name: m for name, m in modules.items() if isinstance(m, Linear)}
        schemes = {name: _scheme(name, layer) for name, layer in layers.items()}
        floats = _float_tensors(modules)
        _check_structure(model, modules, layers, floats)
        config = _config(model, modules, schemes)
        with new_output(target, force) as output:
            for shard in _shards(_all_tensors(floats, layers, schemes)):
                output.add_shard(shard)
            _add_companions(output, model, tokenizer)
            output.finish(config)


def _float_tensors(modules: Mapping[str, torch.nn.Module]) -> dict[str, Tensor]:
    """As `state_dict` has them, which would also unpack every weight at once."""
    found = {}
    for prefix, module in modules.items():
        if isinstance(module, Embedding):
            # transformers cannot load a packed table.
            found[f"{prefix}.weight"] = module.weight.to("cpu").dequantize(module.out_dtype)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found[f"{prefix}.{name}".lstrip(".")] = tensor
    return found


def _check_structure(
    model: Model,
    modules: Mapping[str, torch.nn.Module],
    layers: Mapping[str, Linear],
    floats: Mapping[str, Tensor],
) -> None:
    """Others will build the model from its configuration, so it must be that model."""
    if any(isinstance(module, Shard) for module in modules.values()):
        raise CheckpointError("the model is sharded over a device_mesh: save it unsharded")
    with torch.device("meta"):
        built = type(model)(copy.deepcopy(model.config))
    expected = {key: slot.shape for key, slot in built.state_dict().items()}
    held = {key: tensor.shape for key, tensor in floats.items()}
    held |= {f"{name}.weight": layer.weight.shape for name, layer in layers.items()}
    for name in layers:
        if ".experts." in name:
            raise CheckpointError(f"{quote(name)} is in {NO_EXPERTS}")
        if f"{name}.weight" in expected:
            check_module(name, built.get_submodule(name))
    for key in (*held, *expected):
        if held.get(key) != expected.get(key):
            raise CheckpointError(
                f"at {quote(key)}, the model differs from the one that its configuration describes"
            )


def check_module(name: str, module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Linear):
        raise CheckpointError(
            f"{quote(name)} is a {type(module).__name__}, which compressed-tensors cannot hold "
            "quantized"
        )


def _rounding(layer: Linear) -> Rounding | None:
    """What its checkpoint declared, or else what it was asked for. "auto" declares nothing."""
    if hasattr(layer, DECLARED):
        return getattr(layer, DECLARED, None)
    if layer._wanted_activations in (None, "auto") or layer.activations is None:
        return None
    scale = layer.activation_scale
    return Rounding(
        layer.activations, layer.activation_block, None if scale is None else scale.item()
    )


def _scheme(name: str, layer: Linear) -> Scheme:
    w = layer.weight
    check_format(w.format, f"the format of {quote(name)}")
    keys = keys_of(w)
    if "weight_column_order" in keys:
        raise CheckpointError(
            f"{quote(name)} has an activation order, which compressed-tensors no longer holds"
        )
    is_symmetric = "weight_zero_point" not in keys
    return scheme_of(w.format, w.block, w.shape[1], is_symmetric, _rounding(layer))


def _config(
    model: Model, modules: Mapping[str, torch.nn.Module], schemes: Mapping[str, Scheme]
) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": short(model.dtype)}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if None not in ends and ends[0].weight is not ends[1].weight:
        config["tie_word_embeddings"] = False
    if schemes:
        float_layers = [name for name, m in modules.items() if isinstance(m, torch.nn.Linear)]
        config["quantization_config"] = settings_of(schemes, float_layers)
    return config


def _all_tensors(
    floats: Mapping[str, Tensor], layers: Mapping[str, Linear], schemes: Mapping[str, Scheme]
) -> Iterator[dict[str, Tensor]]:
    """A layer's at a time. Of tied tensors, only the first."""
    firsts = {id(tensor): key for key, tensor in reversed(list(floats.items()))}
    for key in sorted(firsts.values()):
        yield {key: floats[key].detach().cpu().contiguous()}
    fused = fused_groups(name for name, scheme in schemes.items() if scheme.format == "nvfp4")
    joined = {name for group in fused for name in group}
    for group in (*fused, *([name] for name in layers if name not in joined)):
        weights = {name: layers[name].weight.unpack().to("cpu") for name in group}
        for name, w in _on_one_global_scale(weights).items():
            rounding = _rounding(layers[name])
            yield tensors_of(name, w, schemes[name], None if rounding is None else rounding.scale)


def _on_one_global_scale(weights: dict[str, QuantizedTensor]) -> dict[str, QuantizedTensor]:
    """An engine would read them all under one of their global scales, and get the others wrong."""
    if len(weights) == 1:
        return weights
    scales = [torch.ones(1) if w.global_scale is None else w.global_scale for w in weights.values()]
    if len(torch.cat([scale.flatten() for scale in scales]).unique()) == 1:
        return weights
    warnings.warn(
        f"tightbit.{_OP}: NVFP4 layers that engines fuse have different global scales, so they are "
        "quantized again under a shared one, which adds error",
        stacklevel=1,
    )
    values = {name: w.dequantize() for name, w in weights.items()}
    scale = shared_global_scale(values.values())
    return {n: quantize(v, "nvfp4", scale=scale, scale_rule="mse") for n, v in values.items()}


def _shards(groups: Iterator[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    nbytes = 0
    for tensors in groups:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard and nbytes + added > _SHARD_BYTES:
            yield shard
            shard, nbytes = {}, 0
        # safetensors refuses tensors that share memory, as a layer's with its twin may.
        held = {tensor.data_ptr() for tensor in shard.values()}
        shard |= {key: t.clone() if t.data_ptr() in held else t for key, t in tensors.items()}
        nbytes += added
    yield shard


def _add_companions(output: Output, model: Model, tokenizer: Any) -> None:
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(output.folder / GENERATION_CONFIG)
    if tokenizer is not None:
        tokenizer.save_pretrained(output.folder)
    elif model.name_or_path:
        try:
            source = Location(model.name_or_path, getattr(model.config, "_commit_hash", None))
            if source.gguf is None:
                output.copy_tokenizer(source)
        except CheckpointError as error:
            warnings.warn(f"tightbit.{_OP}: no tokenizer is saved: {error}", stacklevel=3)
