"""llama.cpp's own programs, as the oracle for what a GGUF file means."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

FOLDER = "TIGHTBIT_LLAMA_CPP"


def _run(name, *arguments, text=""):
    program = shutil.which(name, path=os.environ.get(FOLDER))
    if program is None:
        assert FOLDER not in os.environ, f"{FOLDER} names a folder without {name}"
        pytest.skip(f"needs llama.cpp's programs on the PATH, or their folder in {FOLDER}")
    command = [program, *map(str, arguments)]
    child = subprocess.run(command, input=text.encode(), capture_output=True, timeout=300)
    out, err = (stream.decode(errors="replace") for stream in (child.stdout, child.stderr))
    assert child.returncode == 0, err[-2000:]
    return out, err


def tokenize(path, text):
    out, _ = _run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", text=text)
    return json.loads(out)


def stops(path):
    """The end-of-generation tokens, which it logs."""
    _, log = _run("llama-tokenize", "-m", path, "--stdin", "--ids", text="ab")
    return {int(index) for index in re.findall(r"EOG token +=\s*(\d+)", log)}


def quantize(path, recipe):
    """The new file. The recipe F32 expands a quantized one."""
    output = path.with_name(f"{path.stem}-{recipe}.gguf")
    _run("llama-quantize", "--allow-requantize", path, output, recipe, 1)
    return output


def importance_matrix(path, text):
    """The new file."""
    source, output = path.with_name("text.txt"), path.with_name("imatrix.gguf")
    source.write_text(text)
    sizes = ("--ctx-size", 64, "--batch-size", 64, "--threads", 1)
    _run("llama-imatrix", "-m", path, "-f", source, "-o", output, "--no-ppl", *sizes)
    return output


def last_logits(path, text):
    """The tokens of the text, and the logits after them, with attention in float32."""
    folder = path.with_suffix("")
    exact = ("--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--threads", 1, "--no-warmup")
    _run(
        "llama-debug",
        "-m",
        path,
        "-p",
        text,
        "--save-logits",
        "--logits-output-dir",
        folder,
        *exact,
    )
    stem = folder / f"llamacpp-{path.stem}"
    tokens = torch.from_numpy(np.fromfile(f"{stem}-tokens.bin", np.int32)).long()
    return tokens, torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32))


def error_of(model, path, text):
    """Of a model's last logits, as a share of the largest that llama.cpp gives for the file."""
    tokens, theirs = last_logits(path, text)
    with torch.no_grad():
        ours = model(tokens[None]).logits[0, -1]
    return (ours - theirs).abs().max() / theirs.abs().max()
