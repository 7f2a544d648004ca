"""What a loaded model remembers of its checkpoint, so that `save` can write the same again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tightbit._models.source import source_of
from tightbit.checkpoints._layer import Cache
from tightbit.checkpoints._location import Location

ORIGIN = "_tightbit_origin"
"""The attribute of a model that holds its `Origin`."""
DECLARED = "_declared_rounding"
"""The attribute of a loaded layer that holds its `InputActivations`. Pickles name it."""
STORED_OPTIONS = "_stored_options"
"""That which holds the options in the checkpoint's note."""


class Origin(NamedTuple):
    """Pickles name this class."""

    source: str
    revision: str | None
    names: Mapping[str, str]
    """The stored name of each key that was only renamed."""
    extras: list[str]
    """The stored tensors that the model has no place for."""
    cache: Cache | None
    hub_cache: str | None = None
    """The `cache_dir` that it was fetched to."""

    def location(self) -> Location:
        return Location(self.source, self.revision, self.hub_cache)


def origin_of(model: Any) -> Origin:
    """For a model that tightbit did not load, what transformers remembers."""
    known: Origin | None = getattr(model, ORIGIN, None)
    revision = getattr(model.config, "_commit_hash", None)
    return known or Origin(source_of(model), revision, {}, [], None)
