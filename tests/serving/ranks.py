"""One of two ranks under torchrun. It serves each checkpoint in a folder, and writes RANK.pt."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from engines import EXACT, answers, engine, model_of

PARALLELISM = "parallelism.json"
"""In each checkpoint's folder: vLLM's options, and under "tightbit" the plugin's."""


def packed_bytes(model):
    methods = {getattr(module, "quant_method", None) for module in model.modules()}
    stacks = [s for m in methods if hasattr(m, "experts") for s in m.experts.children()]
    layers = [buffer for name, buffer in model.named_buffers() if name.endswith(".packed")]
    return sum(t.numel() for t in layers), sum(s.weight.unpack().nbytes for s in stacks)


def observe(folder):
    options = json.loads((folder / PARALLELISM).read_text())
    options["tightbit"] = options.get("tightbit", {}) | EXACT
    try:
        with engine(folder, distributed_executor_backend="external_launcher", **options) as llm:
            return answers(llm), packed_bytes(model_of(llm))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    # All the engines share one world, since a second rendezvous would meet the first one's keys.
    with mock.patch("torch.distributed.destroy_process_group"):
        results = {path.name: observe(path) for path in sorted(filter(Path.is_dir, root.iterdir()))}
    torch.save(results, root / f"{os.environ['RANK']}.pt")
