"""The real model, as other projects' tools quantize it. foreign_writers.py makes the files."""

from pathlib import Path

import pytest
import torch

import tightbit as tb
from support import checkpoint_samples as samples
from support import real_model
from support.comparisons import FLOAT32_STEP, assert_everywhere


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--foreign-checkpoints")
        found = [p for kind in ("expanded", "gguf") for p in Path(folder or "").glob(f"*.{kind}")]
        skip = pytest.param(None, marks=pytest.mark.skip(reason="needs --foreign-checkpoints"))
        cases = [pytest.param(path, id=path.stem) for path in sorted(found)]
        metafunc.parametrize("path", cases if folder else [skip])


def test_weights_and_logits_are_those_of_the_tool(path):
    expanded, tokens = real_model.load()
    if path.suffix == ".gguf":
        model = tb.load(path, activations=None, dtype=torch.float32)
        # transformers expands the file with the gguf package, and maps its names by itself.
        expanded = samples.transformers.AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=torch.float32
        )
        theirs = expanded.state_dict()
    else:
        model = tb.load(path.with_suffix(""), activations=None, dtype=torch.float32)
        theirs = samples.load_file(path)
        # Some tools convert the other tensors to float16.
        floats = dict(model.named_parameters(remove_duplicate=False))
        expanded.load_state_dict({n: (theirs | floats)[n] for n in expanded.state_dict()})
        assert len(samples.quantized_weights(model)) == len(theirs)
    step = 4 * FLOAT32_STEP
    for name, w in samples.quantized_weights(model).items():
        ours, expected = w.dequantize(), theirs[f"{name}.weight"]
        step = max(step, torch.finfo(expected.dtype).eps)
        bound = step * expected.float().abs().clamp(min=torch.finfo(expected.dtype).tiny)
        assert_everywhere((ours - expected).abs() <= bound, ours, expected, name)
    # Where the tool rounds its weights to 16 bits, every layer passes that error on.
    samples.assert_same_logits(model, expanded, max(1e-4, 8 * step), tokens[:, :24])
