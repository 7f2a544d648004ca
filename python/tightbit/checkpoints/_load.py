"""From a checkpoint to a transformers model, by way of transformers' own loader."""

import os
from typing import Any

import torch

from tightbit._core.checks import check_float_dtype
from tightbit._core.file_errors import FileError, blaming, public, quote
from tightbit._core.settings import Settings
from tightbit._models.config import TightbitConfig
from tightbit._models.recipe import checked_layer_options
from tightbit.checkpoints._layer import Checkpoint
from tightbit.checkpoints._loading import Loading
from tightbit.checkpoints._location import CONFIG, GENERATION_CONFIG, Location
from tightbit.checkpoints._open import open_checkpoint
from tightbit.checkpoints._skeleton import Model, model_class, read_config, stored_dtype
from tightbit.checkpoints.conventions.gguf.sampling import gguf_sampling

_OP = "load"


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = "auto",
    revision: str | None = None,
    device_mesh: Any = None,
    experts_device: torch.device | str | int | None = None,
    device_map: Any = None,
    max_memory: Any = None,
    offload_folder: str | os.PathLike[str] | None = None,
    attn_implementation: Any = None,
) -> Model:
    """A model of transformers, in eval mode, whose weights stay quantized.

    It has the class that the checkpoint names. Reads compressed-tensors, ModelOpt, block FP8, AWQ,
    GPTQ, AutoRound, gpt-oss's MXFP4, GGUF and whatever `save` writes. It loads no pickle, and runs
    no code that comes with the model. The arguments that are not described here are those of
    `from_pretrained`.

    Args:
        path_or_hub_id: A folder, a `.gguf` file, "owner/name" or "owner/name/file.gguf".
        device: By default the CPU, or this rank's device in `device_mesh`.
        dtype: Of all that is not quantized. By default the checkpoint's.
        activations: As for `nn.Linear`. The format that the checkpoint names for them comes with
            its blocks and static scales.
        revision: A branch, tag or commit on the hub.
        device_mesh: A 1-D `DeviceMesh`, to shard the model over its ranks. Each must make the call.
        experts_device: Where a mixture's experts are held and run, such as "cpu" under a GPU.
    """
    if dtype is not None:
        check_float_dtype(_OP, "dtype", dtype)
    checked_layer_options(_OP, activations)
    with public(_OP):
        if device_map is not None and (device is not None or device_mesh is not None):
            raise FileError("device_map goes with neither device nor device_mesh")
        if device_map is not None and experts_device is not None:
            raise FileError("experts_device goes with device, and not with device_map")
        where = _checked_device(device, device_mesh)
        apart = None if experts_device is None else _checked_device(experts_device, None)
        location = Location(path_or_hub_id, revision)
        checkpoint = open_checkpoint(location)
        return build_model(
            location,
            checkpoint,
            where if device_map is None else device_map,
            dtype or stored_dtype(checkpoint, _main_device(device_map) or where),
            activations,
            device_mesh,
            apart,
            max_memory=max_memory,
            offload_folder=offload_folder,
            attn_implementation=attn_implementation,
        )


def _main_device(device_map: Any) -> torch.device | None:
    """A GPU, if the map may use one."""
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    uses_gpu = any(str(place) not in ("None", "cpu", "disk") for place in places)
    return torch.device("cuda") if uses_gpu and torch.cuda.is_available() else None


def _checked_device(device: torch.device | str | int | None, mesh: Any) -> torch.device:
    if mesh is not None and (not hasattr(mesh, "get_group") or mesh.ndim != 1):
        raise FileError(f"device_mesh must be a DeviceMesh with one axis, got {quote(mesh)}")
    if device is None:
        device = "cpu" if mesh is None else mesh.device_type
    with blaming(f"cannot use the device {quote(device)}"):
        where = torch.empty(0, device=device).device
    if where.type not in ("cpu", "cuda"):
        raise FileError(f"device must be the CPU or CUDA, got {where}")
    if mesh is not None and where.type != mesh.device_type:
        raise FileError(f"device must be the mesh's, {mesh.device_type}, got {where}")
    return where


def build_model(
    location: Location,
    checkpoint: Checkpoint,
    device_map: Any,
    dtype: torch.dtype,
    activations: str | None,
    mesh: Any = None,
    experts_device: torch.device | None = None,
    **options: Any,
) -> Model:
    config = read_config(location, checkpoint)
    kind = model_class(location.name, config)
    request = TightbitConfig(activations=activations)
    source = (str(location.local_path or location.name), location.revision, None)
    request._loading = Loading(
        checkpoint, source, None, request._layer_options, True, mesh, experts_device
    )
    with blaming(f"transformers cannot load {quote(location.name)}"):
        model = kind.from_pretrained(
            None,
            config=config,
            state_dict={},
            quantization_config=request,
            dtype=dtype,
            device_map=None if device_map == torch.device("cpu") else device_map,
            **options,
        )
    model.name_or_path = model.config.name_or_path = location.name
    if all(entry.shape is not None for entry in checkpoint.entries.values()):
        del model.hf_quantizer, model.config.quantization_config
    if model.can_generate():
        read_generation_config(model, location)
    return model


def read_generation_config(model: Model, location: Location) -> None:
    with blaming(f"the settings for generation of {quote(location.name)} are unusable"):
        kind = type(model.generation_config)
        if location.gguf is not None:
            model.generation_config.update(**gguf_sampling(location, location.gguf))
        elif (file := location.find(GENERATION_CONFIG)) is not None:
            model.generation_config = kind.from_dict(dict(Settings.from_json(file).values))
        else:
            # Older models keep them among the others.
            values = dict(Settings.from_json(location.file(CONFIG)).values)
            model.generation_config = kind.from_model_config(values)
