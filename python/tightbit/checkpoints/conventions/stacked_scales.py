"""transformers saves experts that it quantized to FP8 under two sets of names.

The codes get the names and the shapes that the floats had. The scales stay as its module holds
them, in a stack for gate and up and one for down.
"""

import re
from functools import partial
from types import SimpleNamespace

from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit.checkpoints._shards import Stored

_SCALES = re.compile(r"(?P<block>.+)\.experts\.(?P<stack>gate_up|up|down)_proj_scale_inv")
_LAYERS = {
    "gate_up": ("gate_proj up_proj", "w1 w3"),
    "up": ("up_proj",),
    "down": ("down_proj", "w2"),
}
_OF_GRANITE = {"gate_up": "input_linear", "down": "output_linear"}
_PART = "weight_scale_inv"


def move_beside_their_codes(tensors: dict[str, Stored]) -> None:
    for match in filter(None, map(_SCALES.fullmatch, list(tensors))):
        block, stack, scales = match["block"], match["stack"], tensors[match[0]]
        moved = {}
        if f"{block}.{_OF_GRANITE.get(stack)}.weight" in tensors:
            moved[f"{block}.{_OF_GRANITE[stack]}.{_PART}"] = scales
        for layers in map(str.split, _LAYERS[stack]):
            if f"{block}.experts.0.{layers[0]}.weight" in tensors:
                moved |= _shares(scales, f"{block}.experts", layers, tensors)
        if moved and moved.keys().isdisjoint(tensors):
            del tensors[scales.name]
            tensors |= moved


def _shares(
    scales: Stored, experts: str, layers: list[str], tensors: dict[str, Stored]
) -> dict[str, Stored]:
    """A lone row of scales serves both gate and up."""
    if len(scales.shape) != 3 or (scales.shape[1] > 1 and scales.shape[1] % len(layers)):
        raise FileError(
            f"{quote(scales.name)} must have whole blocks for each of {' and '.join(layers)} of "
            f"each expert, got shape {list(scales.shape)}"
        )
    count, height, width = scales.shape
    rows, shares = max(height // len(layers), 1), {}
    for expert in range(count):
        for index, layer in enumerate(layers):
            if f"{experts}.{expert}.{layer}.weight" not in tensors:
                raise FileError(
                    f"the {layer} of expert {expert} is missing, beside {quote(scales.name)}"
                )
            read = partial(_read, scales, expert, index * rows if height > 1 else 0, rows)
            shares[f"{experts}.{expert}.{layer}.{_PART}"] = scales._replace(
                shape=(rows, width), handle=SimpleNamespace(get_tensor=read)
            )
    return shares


def _read(scales: Stored, expert: int, start: int, rows: int, name: str) -> Tensor:
    return scales.read_at(expert)[start : start + rows].clone()
