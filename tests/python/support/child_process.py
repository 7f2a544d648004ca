"""Runs a few lines in a new interpreter."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, sys, torch, tightbit as tb

def work():
    x = torch.ones(64, 1024)
    w = tb.pack(tb.quantize(torch.ones(256, 1024), "int8", scale=1.0))
    assert (tb.linear(x, w) == 1024).all()
    return tb.explain(x, w)
"""


def run_python(code: str, first: str = "", **environment: str) -> subprocess.CompletedProcess[str]:
    """`first` runs before the imports, and `code` after them."""
    command = [sys.executable, "-c", textwrap.dedent(first) + PRELUDE + textwrap.dedent(code)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
