"""The samples of the main suite, with the name of their class, which vLLM needs."""

import tightbit as tb
from support import checkpoint_samples as samples
from support import mixture_samples as mixtures

MXFP4 = {"quant_method": "mxfp4"}


def dense(family="llama", **changes):
    model = samples.tiny_model(family, **changes)
    model.config.architectures = [type(model).__name__]
    return model


def mixture(kind, **changes):
    model = mixtures.mixture(kind, **changes)
    model.config.architectures = [type(model).__name__]
    return model


def written(folder, convention, model=None, **options):
    samples.write(folder, convention, model or dense(), **options)
    return folder


def saved(folder, model, format, **options):
    tb.save(tb.quantize_model(model, format, **options), folder)
    return folder


def separate_experts(folder, convention, kind="qwen3_moe", layer=None, **changes):
    folder.mkdir(exist_ok=True)
    mixtures.write_separate(folder, convention, mixture(kind, **changes), layer)
    return folder


def gpt_oss(folder, **changes):
    mixtures.write_stacks(folder, mixture("gpt_oss", **changes), MXFP4, mixtures.gpt_oss_mxfp4)
    return folder
