"""How a layer's weight is quantized by default."""

from tightbit._native.formats import Format


def choose_scale_rule(format: Format, given: str | None) -> str:
    """A weight is quantized once, so a search is worth its time where the codes are few."""
    if given is not None:
        return given
    return "mse" if format.code_bits < 8 else "absmax"
