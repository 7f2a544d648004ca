"""From a checkpoint to a transformers model, one layer at a time."""

import os
from collections import defaultdict
from typing import Any

import torch

from tightbit._checks import check_float_dtype, find_activations
from tightbit._float_layers import is_plain_embedding, is_plain_layer
from tightbit._formats import BY_NAME, FLOAT_DTYPES
from tightbit._module import check_device
from tightbit.checkpoints._errors import CheckpointError, blaming, public, quote, short
from tightbit.checkpoints._layer import Checkpoint, Entry, Layer
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._open import open_checkpoint
from tightbit.checkpoints._output import GENERATION_CONFIG
from tightbit.checkpoints._parallel import Plan
from tightbit.checkpoints._settings import Settings
from tightbit.checkpoints._skeleton import (
    Model,
    build_skeleton,
    check_shape,
    compute_buffers,
    find_places,
)
from tightbit.nn import Embedding, Linear

DECLARED = "_declared_rounding"
"""The attribute of a loaded layer that keeps the checkpoint's `Rounding`, for `save`."""

_OP = "load"


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = "auto",
    revision: str | None = None,
    device_mesh: Any = None,
) -> Model:
    """A causal language model of transformers, in eval mode, whose weights stay quantized.

    Reads compressed-tensors, ModelOpt, block FP8, AWQ, GPTQ and GGUF. It loads no pickle, and runs
    no code that comes with the model.

    Args:
        path_or_hub_id: A folder, a `.gguf` file, "owner/name" or "owner/name/file.gguf".
        device: By default the CPU, or this rank's device in `device_mesh`.
        dtype: Of all that is not quantized. By default the checkpoint's.
        activations: As for `nn.Linear`. The format that the checkpoint names for them comes with
            its blocks and static scales.
        revision: A branch, tag or commit on the hub.
        device_mesh: A 1-D `DeviceMesh`, to shard the model over its ranks. Each must make the call.
    """
    if dtype is not None:
        check_float_dtype(_OP, "dtype", dtype)
    if activations not in (None, "auto"):
        find_activations(_OP, activations, "activations, unless 'auto' or None,")
    with public(_OP):
        where = _checked_device(device, device_mesh)
        location = Location(path_or_hub_id, revision)
        checkpoint = open_checkpoint(location)
        dtype = dtype or stored_dtype(checkpoint, where)
        return build_model(location, checkpoint, where, dtype, activations, device_mesh)


def _checked_device(device: torch.device | str | int | None, mesh: Any) -> torch.device:
    if mesh is not None and (not hasattr(mesh, "get_group") or mesh.ndim != 1):
        raise CheckpointError(f"device_mesh must be a DeviceMesh with one axis, got {quote(mesh)}")
    if device is None:
        device = "cpu" if mesh is None else mesh.device_type
    with blaming(f"cannot use the device {quote(device)}"):
        where = torch.empty(0, device=device).device
    check_device(_OP, where)
    if mesh is not None and where.type != mesh.device_type:
        raise CheckpointError(f"device must be the mesh's, {mesh.device_type}, got {where}")
    return where


def stored_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    """Where the checkpoint has none, as in GGUF, the one that suits the device."""
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    default = torch.float32 if device.type == "cpu" else torch.bfloat16
    return next((dtype for dtype in FLOAT_DTYPES if short(dtype) == name), default)


def build_model(
    location: Location,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    activations: str | None,
    mesh: Any = None,
) -> Model:
    model = build_skeleton(location.name, checkpoint, dtype)
    model.config._commit_hash = location.revision
    places = find_places(model, checkpoint)
    plan = None if mesh is None else Plan(model, mesh)
    with blaming(f"the configuration of {quote(location.name)} is unusable"):
        compute_buffers(model, model)
    filler = _Filler(model, device, dtype, activations, plan)
    # The largest go first, while there is room for their temporary copies.
    for key, entry in sorted(places.items(), key=lambda place: -place[1].nbytes):
        filler.fill(key, entry, [k for k in filler.ties(key) if k not in places])
    filler.settle_ties()
    if plan is not None:
        plan.connect(model, filler.scattered_columns)
    if location.gguf is None and (file := location.find(GENERATION_CONFIG)):
        with blaming(f"cannot read {quote(str(file))}"):
            settings = dict(Settings.from_json(file).values)
            model.generation_config = type(model.generation_config).from_dict(settings)
    return model.to(device).eval()


def _untie(model: Model) -> None:
    """Otherwise `tie_weights` would put one module's weight in another's place."""
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


class _Filler:
    """Puts entries in the place of a skeleton's empty tensors."""

    def __init__(
        self,
        model: Model,
        device: torch.device,
        dtype: torch.dtype,
        activations: str | None,
        plan: Plan | None,
    ) -> None:
        self._model, self._device, self._dtype = model, device, dtype
        self._activations, self._plan = activations, plan
        self._slots = model.state_dict(keep_vars=True)
        self._keys_of_slot: dict[int, list[str]] = defaultdict(list)
        for key, slot in self._slots.items():
            self._keys_of_slot[id(slot)].append(key)
        self._wide = set(model._keep_in_fp32_modules_strict or ())
        if dtype == torch.float16:
            self._wide |= set(model._keep_in_fp32_modules or ())
        self.scattered_columns: dict[str, torch.Tensor] = {}

    def ties(self, key: str) -> list[str]:
        return self._keys_of_slot[id(self._slots[key])]

    def fill(self, key: str, entry: Entry, tied_keys: list[str]) -> None:
        value = entry.read()
        if isinstance(value, torch.Tensor):
            self._set_floats([key, *tied_keys], entry, value)
            return
        check_shape(entry, value.weight.shape, self._slots[key])
        for name in (key, *tied_keys):
            self._set_layer(name.removesuffix(".weight"), entry, value)

    def settle_ties(self) -> None:
        """A checkpoint may hold both sides of a tie. They stay tied if they are equal floats."""
        for first, *others in self._keys_of_slot.values():
            for other in others:
                owners = [self._owner(key) for key in (first, other)]
                a, b = (getattr(*owner) for owner in owners)
                if all(isinstance(t, torch.Tensor) for t in (a, b)) and (a is b or a.equal(b)):
                    setattr(*owners[1], a)
                else:
                    _untie(self._model)

    def _owner(self, key: str) -> tuple[Any, str]:
        module, _, part = key.rpartition(".")
        return self._model.get_submodule(module), part

    def _set_floats(self, keys: list[str], entry: Entry, values: torch.Tensor) -> None:
        slot = self._slots[keys[0]]
        if slot.is_floating_point() and not (values.is_floating_point() and values.itemsize > 1):
            raise CheckpointError(f"{quote(entry.name)} must be floats, got {short(values.dtype)}")
        if self._plan is not None:
            values = self._plan.cut_floats(keys[0], values)
        is_wide = slot.is_floating_point() and self._wide & set(keys[0].split("."))
        values = values.to(self._device, torch.float32 if is_wide else slot.dtype)
        if isinstance(slot, torch.nn.Parameter):
            values = torch.nn.Parameter(values, slot.requires_grad)
        for key in keys:
            setattr(*self._owner(key), values)

    def _set_layer(self, name: str, entry: Entry, layer: Layer) -> None:
        empty, weight = self._model.get_submodule(name), layer.weight
        is_linear = isinstance(empty, torch.nn.Linear) and is_plain_layer(empty)
        if not (is_linear or is_plain_embedding(empty)):
            raise CheckpointError(
                f"{quote(entry.name)} is quantized, but belongs to a {type(empty).__name__}: only "
                "plain Linear and Embedding layers can be"
            )
        if self._plan is not None:
            weight, columns = self._plan.cut_weight(name, weight)
            if columns is not None:
                self.scattered_columns[name] = columns
        weight = weight.to(self._device)
        if not is_linear:
            self._model.set_submodule(name, Embedding(weight, out_dtype=self._dtype))
            return
        try:
            module = Linear(weight, **self._options(layer))
        except ValueError as error:
            raise CheckpointError(f"at {quote(entry.name)}: {error}") from None
        # The bias may be still to come.
        module.bias = empty.bias
        setattr(module, DECLARED, layer.rounding)
        self._model.set_submodule(name, module)

    def _options(self, layer: Layer) -> dict[str, Any]:
        """Under "auto", a static scale counts where the layer rounds to its own 8-bit format."""
        wanted, declared = self._activations, layer.rounding
        options: dict[str, Any] = {"activations": wanted}
        if declared is None:
            return options
        is_own = declared.format == layer.weight.format and BY_NAME[declared.format].code_bits == 8
        if wanted == declared.format or (wanted == "auto" and is_own and declared.scale):
            options |= {"activation_block": declared.block, "activation_scale": declared.scale}
        return options
