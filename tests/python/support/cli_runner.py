"""Runs the command line in this process."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import torch

from tightbit.cli import main


def run(*arguments):
    """The exit status, stdout and stderr, at 80 columns."""
    out, err, threads = io.StringIO(), io.StringIO(), torch.get_num_threads()
    with redirect_stdout(out), redirect_stderr(err), mock.patch.dict(os.environ, COLUMNS="80"):
        status = main([str(argument) for argument in arguments])
    torch.set_num_threads(threads)
    return status, out.getvalue(), err.getvalue()


def run_json(*arguments):
    status, out, err = run(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(*arguments):
    """The one line that a failing command prints."""
    status, out, err = run(*arguments)
    assert status != 0 and out == ""
    (line,) = err.splitlines()
    assert line.startswith("tightbit: ")
    return line
