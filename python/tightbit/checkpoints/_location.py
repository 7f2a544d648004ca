"""Where a checkpoint's files are: a folder, or one revision of a repository on the hub."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from tightbit._core.file_errors import FileError, blaming, quote, reason_of

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
GGUF = ".gguf"


class Location:
    """A folder, a `.gguf` file, `owner/name` or `owner/name/file.gguf`. A local path wins."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, cache: str | None = None
    ) -> None:
        if not isinstance(name, (str, os.PathLike)):
            raise FileError(f"the model must be a path or a hub id, got {quote(name)}")
        self.name = os.fspath(name)
        self.gguf: str | None = None
        """The name of the GGUF file, if it is one."""
        self._repository: str | None = None
        self.revision, self._is_pinned, self._cache = revision, False, cache
        self._folder = path = Path(os.path.expanduser(self.name))
        parts, is_gguf = self.name.split("/"), self.name.lower().endswith(GGUF)
        if self.name and os.path.isdir(path):
            return
        if os.path.isfile(path):
            if not is_gguf:
                raise FileError(
                    f"{quote(self.name)} is a file: give the model's folder, or a {GGUF} file"
                )
            self._folder, self.gguf = path.parent, path.name
        elif not all(parts) or parts[0][0] in ".~" or is_gguf != (len(parts) > 2):
            raise FileError(f"there is no {'file' if is_gguf else 'folder'} {quote(self.name)}")
        else:
            self._repository, self.gguf = "/".join(parts[:2]), "/".join(parts[2:]) or None

    def find(self, name: str) -> Path | None:
        """A file of the checkpoint, downloaded if need be."""
        # Windows' rules take both kinds of slash, and drives.
        pure = PureWindowsPath(name)
        if pure.anchor or ".." in pure.parts or not name.isprintable():
            raise FileError(f"the file name {quote(name)} leads outside the checkpoint")
        if self._repository is not None:
            return self._download(self._repository, name)
        return self._folder / name if os.path.isfile(self._folder / name) else None

    def file(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            hint = f". For a GGUF model, give its {GGUF} file" if name == CONFIG else ""
            hint = " that can be fetched" * (self._repository is not None) + hint
            raise FileError(f"{quote(self.name)} has no file {quote(name)}{hint}")
        return path

    @property
    def local_path(self) -> Path | None:
        """Absolute. None for a model on the hub."""
        return None if self._repository else self._folder.resolve() / (self.gguf or "")

    def snapshot(self, wanted: Sequence[str], unwanted: Sequence[str]) -> Path:
        """A folder with at least the files that match a `wanted` pattern, and no `unwanted` one."""
        if self._repository is None:
            return self._folder
        from huggingface_hub import snapshot_download

        with blaming(f"cannot fetch the files of {quote(self.name)}"):
            folder = snapshot_download(
                self._repository,
                revision=self.revision,
                cache_dir=self._cache,
                allow_patterns=list(wanted),
                ignore_patterns=list(unwanted),
            )
        return Path(folder)

    def _download(self, repository: str, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(
                hf_hub_download(repository, name, revision=self.revision, cache_dir=self._cache)
            )
        except Exception as error:
            was_found = self._is_pinned
            unreachable = isinstance(error, errors.LocalEntryNotFoundError) and not was_found
            if isinstance(error, errors.EntryNotFoundError) and not unreachable:
                return None
            what = f"cannot fetch {quote(name)}" if was_found else "it is no local path"
            raise FileError(
                f"{quote(self.name)}: {what}, and Hugging Face gave: {reason_of(error)}"
            ) from None
        # The cache names the folder after the commit, so all other files come from that one.
        self.revision, self._is_pinned = path.parents[name.count("/")].name, True
        return path
