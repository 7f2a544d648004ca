"""The manual's examples run, and it names the whole public API."""

import re
from pathlib import Path

import pytest

import tightbit as tb

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.usefixtures("tuning_file", "short_timings")
@pytest.mark.parametrize("page", ["python.md", "compat.md", "tuning.md"])
def test_examples_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert names["y"].isfinite().all()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("python.md", [*tb.__all__, *tb.nn.__all__]),
        ("formats.md", tb.formats()),
        ("compat.md", [name for m in tb.compat.__all__ for name in getattr(tb.compat, m).__all__]),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", text)] == []
