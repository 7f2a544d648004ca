"""The real model of the tests. Run this file to store its layers for a machine with no network:

PYTHONPATH=tests/python python -m support.real_model FILE
pytest --real-layers=FILE
"""

import sys

import torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (
    "model.layers.0.self_attn.q_proj",
    "model.layers.2.mlp.down_proj",
    "model.layers.11.mlp.down_proj",
    "model.layers.15.self_attn.k_proj",
    "model.layers.29.mlp.up_proj",
)
"""The inputs of the two down projections hold outliers."""

TEXT = """\
A lighthouse has one job, which is to be seen. For most of history that meant a fire on a tower, \
and most of the light went up into the sky or back over the land, where no sailor needed it. The \
great improvement came in the nineteenth century, when rings of glass prisms were arranged around \
the lamp to gather its light into a single flat beam. A small flame could then be seen from more \
than twenty miles away. Each station was given its own pattern of flashes, so that a navigator who \
counted the seconds between them could look the pattern up in a book and know which part of the \
coast lay ahead. The keepers trimmed the wicks, wound the clockwork that turned the lens, and \
wrote down the weather every few hours. Today nearly all of the lights are automatic, and ships \
find their position by satellite, but the towers are still maintained, because a light on a rock \
keeps working when the instruments on board have failed."""


def load():
    """The float32 model, and the tokens of the text. Downloads only what is not cached."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def fetch(kind, **options):
        try:
            return kind.from_pretrained(NAME, local_files_only=True, **options)
        except (OSError, ValueError):
            return kind.from_pretrained(NAME, **options)

    model = fetch(AutoModelForCausalLM, dtype=torch.float32)
    return model, fetch(AutoTokenizer)(TEXT, return_tensors="pt").input_ids


@torch.no_grad()
def record_layers(model, tokens):
    """Each layer's weight and input, in bfloat16."""
    layers = {}

    def recorder(name):
        def record(module, inputs):
            layers[name] = (module.weight.bfloat16(), inputs[0][0].bfloat16())

        return record

    hooks = [model.get_submodule(name).register_forward_pre_hook(recorder(name)) for name in LAYERS]
    model(tokens)
    for hook in hooks:
        hook.remove()
    return layers


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.save(record_layers(*load()), sys.argv[1])
