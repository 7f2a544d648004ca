"""Runs the command line in this process."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import torch

from tightbit.cli import main
from tightbit.cli._bench import whole_model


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


def shrink_whole_models(monkeypatch):
    """For `tightbit bench --groups model`."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    for name, (kind, own) in whole_model.MODELS.items():
        experts = {"num_experts": 8, "moe_intermediate_size": 32} if "num_experts" in own else {}
        monkeypatch.setitem(whole_model.MODELS, name, (kind, own | sizes | experts))
    for device, tasks in whole_model.TASKS.items():
        short = [task._replace(prompt=4, steps=min(task.steps, 8)) for task in tasks]
        monkeypatch.setitem(whole_model.TASKS, device, short)
