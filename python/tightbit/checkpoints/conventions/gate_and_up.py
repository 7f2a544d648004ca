"""How a writer has cut a stack into `gate_proj` and `up_proj` where their rows alternate.

gpt-oss's do. Some writers give those names to the stack's two halves, each of which then holds rows
of both, and no tensor shows it.
"""

import re

from tightbit._core.settings import Settings
from tightbit.checkpoints._layer import Cut

_OF_EITHER_CUT = re.compile(r"0\.1[78]\.")
"""The releases of compressed-tensors under which llm-compressor 0.12 and 0.13 wrote halves."""


def cut_of(method: str | None, settings: Settings) -> Cut:
    if "gptqmodel:" in str(settings.values.get("meta")):
        return "halves"
    if method == "compressed-tensors" and _OF_EITHER_CUT.match(str(settings.values.get("version"))):
        return "unknown"
    return "roles"
