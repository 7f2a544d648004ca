"""Between the names of stored tensors and the experts of a model that stacks them."""

import re
from typing import NamedTuple

import torch

from tightbit._core.file_errors import FileError, quote
from tightbit.checkpoints._layer import Cut, Entry
from tightbit.checkpoints._naming import Naming, original_tensors
from tightbit.nn._float_experts import DOWN, GATE, GATE_UP, UP, FloatExperts, stack_names

_ROLES = {GATE_UP: GATE_UP, GATE: GATE, UP: UP, DOWN: DOWN, "w1": GATE, "w3": UP, "w2": DOWN}
_OF_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_ROLES)})\.(weight|bias)")


class Place(NamedTuple):
    path: str
    """Of the module."""
    role: str
    """The name of one of its stacks, or of gate or up alone."""
    expert: int | None = None
    """None for a whole stack."""
    is_bias: bool = False


def in_stored_order(floats: FloatExperts, cut: Cut, first: Entry) -> FloatExperts:
    """Its `joined` makes the module's rows from the `gate_proj` and `up_proj` of such a writer."""
    if cut == "unknown" and floats.is_interleaved:
        raise FileError(
            f"beside {quote(first.name)}, gate_proj and up_proj may each hold rows of both, as "
            "llm-compressor 0.12 and 0.13 wrote them: quantize the model again with a later release"
        )
    return floats._replace(is_interleaved=False) if cut == "halves" else floats


class ExpertNames:
    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._paths = {path for path, m in naming.model.named_modules() if stack_names(m)}
        self._renamed: dict[str, str] = {}

    def place_of(self, name: str) -> Place | None:
        if not self._paths:
            return None
        if match := _OF_ONE_EXPERT.fullmatch(name):
            path = self._path_of(match[1])
            place = Place(path, _ROLES[match[3]], int(match[2]), match[4] == "bias")
        else:
            stem, _, role = name.rpartition(".")
            if role in _ROLES:
                path = self._path_of(stem)
            else:
                path, _, role = self._naming.rename(name)[0].rpartition(".")
            if role not in _ROLES:
                return None
            place = Place(path, _ROLES[role])
        return place if path in self._paths else None

    def separate_names(self, path: str, floats: FloatExperts) -> dict[Place, str] | None:
        """Those of a layer for each projection of each expert, if transformers can load such."""
        empty = {
            f"{path}.{stack}": torch.empty(shape, device="meta")
            for stack, shape in floats.shapes.items()
        }
        roles = [GATE, UP, DOWN] if floats.first == GATE_UP else [UP, DOWN]
        wanted = {
            Place(path, role, expert) for role in roles for expert in range(floats.num_experts)
        }
        names = list(original_tensors(self._naming.model, empty))
        if floats.is_batched:
            # For a quantized checkpoint, it gives Llama 4 a list of separate experts.
            stem = names[0].rpartition(".")[0]
            names = [f"{stem}.{place.expert}.{place.role}.weight" for place in wanted]
        elif floats.has_bias or floats.is_transposed or floats.is_interleaved:
            return None
        found = {place: name for name in names if (place := self.place_of(name))}
        return found if found.keys() == wanted else None

    def _path_of(self, stem: str) -> str:
        """transformers adds or strips the base model's prefix only from the name of a tensor."""
        if stem not in self._renamed:
            self._renamed[stem] = self._naming.rename(f"{stem}.{DOWN}")[0].rpartition(".")[0]
        return self._renamed[stem]
