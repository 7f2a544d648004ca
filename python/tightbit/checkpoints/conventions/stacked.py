"""Tensors that hold one projection of every expert. Each expert's share is an ordinary layer."""

import re
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.stacks import in_one_scheme, stack
from tightbit.checkpoints._layer import Entry, Layer
from tightbit.checkpoints._shards import Stored, in_memory
from tightbit.checkpoints.conventions.parts import Parts, Reader

_CODES = re.compile(
    r"(?P<stack>.+\.(gate_up|up|down)_proj)(_blocks)?|(?P<module>.+(moe|experts)\..+)\.weight"
)
_PART_NAMES = {"": "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_GLOBAL_SCALE = "weight_scale_2"


def take_entries(reader: Reader, tensors: dict[str, Stored]) -> dict[str, Entry]:
    """Takes the quantized stacks' tensors out of `tensors`."""
    entries = {}
    for codes in [each for each in tensors.values() if len(each.shape) > 2]:
        if codes.dtype.itemsize != 1 or not (match := _CODES.fullmatch(codes.name)):
            continue
        stem = match["stack"] or match["module"]
        prefix = stem + ("_" if match["stack"] else ".")
        parts = {}
        for name in [name for name in tensors if name == stem or name.startswith(prefix)]:
            if (part := name[len(prefix) :]) != "bias":
                parts[_PART_NAMES.get(part, part)] = tensors.pop(name)
        nbytes = sum(part.nbytes for part in parts.values())
        read = partial(_read, reader, stem, codes, parts)
        entry = Entry(codes.name, codes.file, nbytes, None, read, None, read)
        entries[match["stack"] or codes.name] = entry._replace(codes_shape=codes.shape)
    return entries


def _read(
    reader: Reader,
    stem: str,
    codes: Stored,
    stored: dict[str, Stored],
    *,
    aliases: Sequence[str] = (),
    is_transposed: bool = False,
    is_interleaved: bool = False,
) -> Layer:
    """`is_transposed` says that the tensors are `[E, K, N]`, as some models hold their floats."""
    count = codes.shape[0]
    tensors = {part: each.read() for part, each in stored.items()}
    halves = None
    if _GLOBAL_SCALE in tensors and tensors[_GLOBAL_SCALE].shape == (count, 2):
        halves = _checked_halves(stored[_GLOBAL_SCALE].name, tensors[_GLOBAL_SCALE])
        tensors[_GLOBAL_SCALE] = halves[:, 0]

    def share(tensor: Tensor, index: int) -> Tensor:
        own = tensor[index] if tensor.shape[:1] == (count,) else tensor
        return own.T.contiguous() if is_transposed and own.dim() == 2 else own

    layers = []
    for index in range(count):
        shares = in_memory({stored[part].name: share(t, index) for part, t in tensors.items()})
        named = {part: shares[each.name] for part, each in stored.items()}
        parts = Parts(stem, named, aliases=aliases, is_expert=True)
        layers.append(reader(parts))
        parts.finish()
    with blaming(f"cannot stack the experts of {quote(codes.name)}"):
        weight = stack(in_one_scheme([layer.weight for layer in layers]), count)
        if halves is not None:
            pairs = halves[:, None].expand(-1, weight.shape[1] // 2, -1)
            by_row = (pairs if is_interleaved else pairs.mT).reshape(count, weight.shape[1], 1)
            weight = weight._with({"global_scale": by_row})
    return Layer(weight, layers[0].activations)


def _checked_halves(name: str, scales: Tensor) -> Tensor:
    """Gate's global scale and up's, for each expert."""
    if not (scales.isfinite() & (scales > 0)).all():
        raise FileError(f"{quote(name)} must be finite and positive")
    return scales.float()
