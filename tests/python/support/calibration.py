"""A tiny language model with uneven activations, and a measure of what quantizing does to it."""

import torch

from support.checkpoint_samples import WORDS, tiny_model, tiny_tokenizer


def uneven_model(family="llama", **changes):
    torch.manual_seed(0)
    model = tiny_model(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("layernorm.weight"):
            parameter *= 0.5 * torch.randn_like(parameter).exp()
    return model


def save_uneven_model(folder, **changes):
    uneven_model(**changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def windows(count=16, seed=1):
    return torch.randint(2, len(WORDS), (count, 64), generator=torch.Generator().manual_seed(seed))


def text_of(ids):
    return " ".join(WORDS[token] for token in ids.flatten().tolist())


@torch.no_grad()
def divergence(model, original):
    """On tokens that no test calibrates on."""
    logits = (each(windows(8, seed=99).to(original.device)).logits for each in (original, model))
    p, q = (each.cpu().double().log_softmax(-1) for each in logits)
    return float((p.exp() * (p - q)).sum(-1).mean())
