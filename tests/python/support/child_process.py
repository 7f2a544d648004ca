"""Runs a program, or a few lines in a new interpreter."""

import os
import socket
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


def run_program(*command, status=0, cwd=None, timeout=300, **environment):
    """It must end with that status."""
    options = {"cwd": cwd, "env": os.environ | environment, "timeout": timeout}
    child = subprocess.run(command, capture_output=True, text=True, **options)
    assert child.returncode == status, child.stderr
    return child


def run_python(code, first="", **options):
    """`first` runs before the imports, and `code` after them."""
    code = textwrap.dedent(first) + PRELUDE + textwrap.dedent(code)
    return run_program(sys.executable, "-c", code, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
