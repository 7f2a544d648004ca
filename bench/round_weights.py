"""What `round_weights=True` costs an NVFP4 model in quality, with FP8 activations.

    python bench/round_weights.py [MODEL]

It needs no GPU: each layer multiplies, in float32, the values that Hopper's kernel would. A layer
whose scales that kernel cannot hold is counted, and left as it is.
"""

import argparse

import torch

import tightbit as tb
from tightbit.cli._bench.rounded_weights import rounded_values
from tightbit.cli._compare.command import DEFAULT_MODEL
from tightbit.cli._compare.measure import Scorer
from tightbit.cli._compare.model import load_model, read_config, sharing_copy, tokenize
from tightbit.cli._compare.text import read_text
from tightbit.cli._models import quiet_transformers

TOKENS = 4096


def round_input(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return tb.quantize(inputs[0], "fp8_e4m3").dequantize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    name = parser.parse_args().model
    quiet_transformers()
    config = read_config(name)
    original = load_model(name, config, "float32", torch.device("cpu"))
    scorer = Scorer(original, tokenize(name, config, read_text(None, 16 * TOKENS), TOKENS))
    model = sharing_copy(original)
    weights = {
        layer: tb.quantize(layer.weight, "nvfp4", scale_rule="mse")
        for layer in model.base_model.modules()
        if isinstance(layer, torch.nn.Linear)
    }

    def report(label: str) -> None:
        perplexity, divergence = scorer.score(model, lambda _: None)
        print(f"{label:24} perplexity {perplexity:.2f}, KL divergence {divergence:.4f}")

    for layer, q in weights.items():
        layer.weight = torch.nn.Parameter(q.dequantize(), requires_grad=False)
    report("nvfp4")
    for layer in weights:
        layer.register_forward_pre_hook(round_input)
    report("with FP8 activations")
    held = 0
    for layer, q in weights.items():
        if (values := rounded_values(q)) is not None:
            layer.weight.copy_(values)
            held += 1
    report("and rounded weights")
    print(f"{held} of {len(weights)} layers were rounded; {scorer.tokens} tokens were scored")


if __name__ == "__main__":
    main()
