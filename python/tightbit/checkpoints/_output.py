"""The files of a checkpoint, gathered in a hidden folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tightbit._core.file_errors import blaming, quote
from tightbit.checkpoints._commit import staged
from tightbit.checkpoints._container import Tensors
from tightbit.checkpoints._location import CONFIG
from tightbit.checkpoints._notes import metadata_of
from tightbit.checkpoints._shards import INDEX, SINGLE, SUFFIX

SHARD_BYTES = 2 * 10**9


class Output:
    """Holds no more tensors than fill one shard."""

    def __init__(self, folder: Path, name: str, shard_bytes: float) -> None:
        self.folder, self._shard_bytes = folder, shard_bytes
        self.nbytes = 0
        """Of the tensors."""
        self._shards: list[list[str]] = []
        self._failure = f"cannot write {quote(name)}"
        self._start_shard()

    def add(self, group: Tensors) -> None:
        """They go into one shard."""
        added = sum(tensor.nbytes for tensor in group.tensors.values())
        if self._held_bytes + added > self._shard_bytes:
            self.end_shard()
        for name, tensor in group.tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory.
            if (address := tensor.untyped_storage().data_ptr()) in self._addresses:
                tensor = tensor.clone()
            self._addresses.add(address)
            self._held.tensors[name] = tensor
        self._held.notes.update(group.notes)
        self._held_bytes += added
        self.nbytes += added

    def end_shard(self) -> None:
        from safetensors.torch import save_file

        if not self._held.tensors:
            return
        path = self.folder / f".{len(self._shards)}"
        with blaming(self._failure):
            save_file(self._held.tensors, path, metadata_of(self._held.notes))
        # safetensors makes a private file, where others follow the umask.
        path.chmod(self.folder.stat().st_mode & 0o666)
        self._shards.append(list(self._held.tensors))
        self._start_shard()

    def finish(self, config: dict[str, Any]) -> None:
        self.end_shard()
        count = len(self._shards)
        places: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = SINGLE if count == 1 else f"model-{index + 1:05}-of-{count:05}{SUFFIX}"
            (self.folder / f".{index}").rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            self._write(INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": places})
        self._write(CONFIG, config)

    def _start_shard(self) -> None:
        self._held, self._held_bytes = Tensors({}, {}), 0
        self._addresses: set[int] = set()

    def _write(self, name: str, values: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


@contextmanager
def new_output(target: Path, force: bool, shard_bytes: float) -> Iterator[Output]:
    with staged(target, force) as folder:
        yield Output(folder, str(target), shard_bytes)
