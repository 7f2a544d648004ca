"""What a layer gets whose K a format cannot hold. For GGUF, those are llama.cpp's choices."""

from collections.abc import Mapping

from tightbit._models.messages import first_names
from tightbit._native.formats import BY_NAME

SMALLER_BLOCKS = {
    "q2_k": "iq4_nl",
    "q3_k": "iq4_nl",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
_NAMED_LAYERS = 2


class FallbackWarning(UserWarning):
    """Some layers are not in the format that was asked for."""


def format_for(format: str, columns: int) -> str | None:
    """None leaves the layer in floats."""
    names = (format, SMALLER_BLOCKS.get(format, format))
    return next((name for name in names if columns % BY_NAME[name].block_size == 0), None)


def describe(format: str, chosen: Mapping[str, str | None]) -> str | None:
    """One sentence on the layers, by name, that `format_for` gave another format."""
    outcomes = []
    for other in dict.fromkeys(name for name in chosen.values() if name != format):
        layers = [layer for layer, name in chosen.items() if name == other]
        outcomes.append(
            f"{other or 'floats'} for {len(layers)} of {len(chosen)} layers "
            f"({first_names(layers, _NAMED_LAYERS)})"
        )
    if not outcomes:
        return None
    rule = f"{format} needs K to be a multiple of {BY_NAME[format].block_size}"
    return f"{rule}, so it falls back to {' and to '.join(outcomes)}"
