"""Lists of names in messages about a model."""

from collections.abc import Sequence


def first_names(names: Sequence[str], count: int) -> str:
    """As in "a, b and 5 more"."""
    shown = ", ".join(names[:count])
    return f"{shown} and {len(names) - count} more" if len(names) > count else shown
