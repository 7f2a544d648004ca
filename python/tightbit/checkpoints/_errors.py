"""What the refusals of checkpoints share, beside `FileError`."""

from importlib.metadata import version
from importlib.util import find_spec

from tightbit._core.file_errors import FileError, quote

_EXTRA = ("transformers", "safetensors", "huggingface_hub")
_OLDEST_TRANSFORMERS = (5, 17)


def short(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def differs_at(key: str) -> FileError:
    return FileError(
        f"at {quote(key)}, the model differs from the one that its configuration describes"
    )


def require_extra(*packages: str) -> None:
    for package in packages or _EXTRA:
        if find_spec(package) is None:
            raise FileError(f"this needs {package}: pip install 'tightbit[models]'")
        if package == "transformers":
            found = version(package)
            if tuple(map(int, found.split(".")[:2])) < _OLDEST_TRANSFORMERS:
                raise FileError(
                    f"this needs transformers {'.'.join(map(str, _OLDEST_TRANSFORMERS))} or later, "
                    f"found {found}: pip install --upgrade transformers"
                )
