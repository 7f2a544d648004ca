"""Has a language model write its own calibration text."""

from typing import Any

import torch
from torch import Tensor

from tightbit._models.calibration.twin import Twin
from tightbit._models.progress import Progress

_TOKENS_AT_ONCE = 2**15
"""It bounds the key-value cache."""


def sample_windows(
    twin: Twin, start: list[int], count: int, length: int, seed: int, progress: Progress
) -> Tensor:
    """Each begins with `start` and a random token, and goes on at a temperature of 1."""
    import transformers

    model = twin.model
    generator = torch.Generator().manual_seed(seed)
    vocabulary = model.config.get_text_config().vocab_size
    # Vocabularies list their frequent tokens first.
    firsts = torch.randint(-(-vocabulary // 4), (count, 1), generator=generator, device="cpu")
    prompts = torch.cat([firsts.new_tensor(start).expand(count, -1), firsts], 1)
    groups = prompts.to(twin.device).split(max(_TOKENS_AT_ONCE // length, 1))
    steps = length - prompts.shape[1]
    advance = progress.stage("writing text", len(groups) * steps)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Leaves one token, so that no global generator is drawn from."""
        advance()
        cumulative = logits.softmax(-1).nan_to_num().cumsum(-1)
        chance = torch.rand(len(logits), 1, generator=generator, device="cpu").to(logits)
        chosen = (cumulative < chance * cumulative[:, -1:]).sum(-1, keepdim=True)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    # The model's own settings would narrow its text, and stop it early.
    settings: Any = transformers.GenerationConfig
    model.generation_config = settings(do_sample=False, max_new_tokens=steps, use_cache=True)
    with twin.holding(twin.blocks_that_fit()):
        texts = [
            transformers.GenerationMixin.generate(
                model, ids, attention_mask=torch.ones_like(ids), logits_processor=[draw]
            )
            for ids in groups
        ]
    return torch.cat(texts).cpu()
