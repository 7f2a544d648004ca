"""Tiny models of the families that `optimize` covers, and ways to change them."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tightbit as tb
from support import architectures

WINDOW = {"sliding_window": 8}
FAMILIES = {
    "llama": {},
    "mistral": WINDOW,
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": WINDOW,
    "phi3": {"rope_parameters": {"partial_rotary_factor": 0.5}},
    "granite": {"residual_multiplier": 0.22, "attention_multiplier": 0.1},
    "qwen3_moe": {},
    "mixtral": {},
    "gpt_oss": WINDOW,
    "granitemoe": {"residual_multiplier": 0.22},
}
MIXTURES = ("qwen3_moe", "mixtral", "gpt_oss", "granitemoe")
CLOSE = {"rtol": 0, "atol": 1e-4}
"""Of logits near one, in float32 and with float activations."""
IDS = torch.randint(8, 100, (3, 11), generator=torch.Generator().manual_seed(0))


def tiny(kind="llama", device="cpu", activations=None, **changes):
    sizes = {"num_key_value_heads": 1, "initializer_range": 0.1, "eos_token_id": None}
    model = architectures.tiny(kind, "CAUSAL_LM", **sizes | FAMILIES.get(kind, {}) | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    tb.quantize_model(model, "nvfp4", activations=activations)
    return model.to(device)


def pair(*args, **kwargs):
    """A model, and an optimized twin."""
    return tiny(*args, **kwargs), tb.optimize(tiny(*args, **kwargs))


@torch.no_grad()
def logits_of(model, ids=IDS, **options):
    return model(ids.to(model.device), **options).logits


def generated(model, tokens, **options):
    """Each step's logits, for a batch that is padded on the left."""
    mask = torch.arange(IDS.shape[1]) >= torch.tensor([0, 4, 9])[:, None]
    result = model.generate(
        IDS.to(model.device),
        attention_mask=mask.long().to(model.device),
        max_new_tokens=tokens,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **{"do_sample": False} | options,
    )
    return torch.stack(result.logits), result.sequences


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tightbit":
            self.counts[op.name().removeprefix("tightbit::")] += 1
        return op(*args, **kwargs or {})


def calls_of(model):
    logits_of(model)  # The proofs call the ops too.
    with Calls() as calls:
        logits_of(model)
    return calls.counts


def reasons_of(model):
    return {
        block.name: block.reason
        for block in tb.explain(model).blocks
        if not block.fused and block.kind != "decode step"
    }


def new_weight(layer):
    layer.self_attn.k_proj.weight = layer.self_attn.v_proj.weight.dequantize()


def new_layer(layer):
    layer.mlp.up_proj = tb.nn.Linear(tb.quantize(layer.mlp.up_proj.weight.dequantize(), "q4_0"))


def new_class(layer):
    layer.mlp.__class__ = type("Other", (type(layer.mlp),), {"forward": lambda self, x: x})


CHANGES = {
    "class": new_class,
    "weight": new_weight,
    "layer": new_layer,
    "bias": lambda it: setattr(it.mlp.down_proj, "bias", torch.nn.Parameter(torch.ones(64))),
    "norm": lambda it: setattr(it.input_layernorm, "weight", torch.nn.Parameter(torch.ones(64))),
    "epsilon": lambda it: setattr(it.post_attention_layernorm, "variance_epsilon", 0.5),
    "scaling": lambda it: setattr(it.self_attn, "scaling", 1.0),
    "function": lambda it: setattr(it.mlp, "act_fn", torch.nn.Tanh()),
    "hook": lambda it: it.self_attn.o_proj.register_forward_hook(lambda _, x, out: -out),
    "pre-hook": lambda it: it.mlp.act_fn.register_forward_pre_hook(lambda _, x: -x[0]),
    "forward": lambda it: setattr(it.mlp, "forward", torch.tanh),
}
