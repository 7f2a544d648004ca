"""Quantizes with llama.cpp's importance matrix: the mean square of each input of each layer."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, blaming
from tightbit._core.stacks import stack
from tightbit._functional.compensation import weighted
from tightbit._models.calibration.job import Job
from tightbit._models.progress import Progress
from tightbit.nn._float_experts import DOWN

_MAGIC = b"GGUF"
_SUMS, _COUNTS = ".weight.in_sum2", ".weight.counts"
_ARCHITECTURES = {"gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}


def is_importance_matrix(given: object) -> bool:
    """By its first bytes, since llama-imatrix writes GGUF under any name."""
    if not isinstance(given, (str, os.PathLike)) or given == "auto":
        return False
    path = Path(given).expanduser()
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(len(_MAGIC) + 4)
    if start[:4] != _MAGIC and b"\0" in start and path.suffix.lower() in (".dat", ".imatrix"):
        raise FileError(
            f"'{path}' is in llama.cpp's old format: convert it with `llama-imatrix --in-file`"
        )
    return start[:4] == _MAGIC and b"\0" in start


def quantize_by_importance(job: Job, path: Path, device: torch.device, progress: Progress) -> None:
    table = _read(path)
    names = _Names(job.model)
    wanted = [*job.linear_layers(), *job.selection.stacks]
    widths = job.selection.widths(job.model)
    found = {name: table[key] for name in wanted if (key := names.of(name)) in table}
    if not found:
        raise FileError(f"'{path}' has none of the layers of this {type(job.model).__name__}")
    for name, squares in found.items():
        path_of_experts = name.rpartition(".")[0] if name in job.selection.stacks else None
        count = job.selection.experts[path_of_experts].num_experts if path_of_experts else 1
        if squares.shape != (count, widths[name]):
            raise FileError(
                f"'{path}' is of another model: {name!r} needs {[count, widths[name]]} values, got "
                f"{list(squares.shape)}"
            )
    advance = progress.stage("searching scales", len(found))
    for name, squares in found.items():
        if name in job.selection.stacks:
            pairs = zip(job.matrices(name), squares, strict=True)
            matrices = (weighted(m.to(device), s, job.encoder(name, m)) for m, s in pairs)
            job.keep(name, stack((w.to("cpu") for w in matrices), len(squares)))
        else:
            job.keep(name, weighted(job.values(name).to(device), squares[0], job.encoder(name)))
        advance()


def _read(path: Path) -> dict[str, Tensor]:
    """`[experts, K]` by GGUF's name for the layer. Only their ratios within a row matter."""
    with blaming(f"'{path}' is not an importance matrix"):
        import gguf

        tensors = {each.name: each for each in gguf.GGUFReader(path).tensors}
        table = {}
        for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
            sums = torch.tensor(tensors[name + _SUMS].data, dtype=torch.float32, device="cpu")
            table[name] = sums.reshape(int(tensors[name + _COUNTS].n_elements), -1)
    if not table:
        raise FileError(f"'{path}' is a GGUF file, but not an importance matrix")
    for name, sums in table.items():
        if not (sums.isfinite() & (sums >= 0)).all():
            raise FileError(f"'{path}' has values for {name!r} that are negative or not finite")
    return table


class _Names:
    """GGUF's names for a model's layers."""

    def __init__(self, model: Any) -> None:
        import gguf

        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        kind = getattr(config, "model_type", "")
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        kind = _ARCHITECTURES.get(kind, kind.replace("_", ""))
        depth = getattr(config, "num_hidden_layers", 0)
        self._map = gguf.get_tensor_name_map(known.get(kind, gguf.MODEL_ARCH.LLAMA), depth)

    def of(self, name: str) -> str | None:
        if stacked := re.search(r"\.(\d+)\.\w+\.experts\.(\w+)$", name):
            return f"blk.{stacked[1]}.ffn_{'down' if stacked[2] == DOWN else 'up'}_exps"
        bare = name.replace("language_model.", "")
        return self._map.get_name(bare) or self._map.get_name(bare.removeprefix("transformer."))
