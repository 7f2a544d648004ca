"""Tokenizers of transformers in the manner of published ones, with small trained vocabularies."""

import json
from functools import cache

import pytest

from support.checkpoint_samples import transformers
from support.gguf_vocabularies import SEPARATOR, TEXTS

tokenizers = pytest.importorskip("tokenizers")
from tokenizers import Regex, pre_tokenizers, processors  # noqa: E402

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = "|".join([*_CASED, r"\p{N}", _REST])
O200K = "|".join(
    [*(word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _CASED), r"\p{N}{1,3}", _REST]
)
_CONTROLS = ["<unk>", "<s>", "</s>", SEPARATOR, "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "</s>"}


def _trained(texts, size, first, **options):
    """With no cuts between words, so that a cut in the wrong place shows in the tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    backend.train_from_iterator([text for text in texts if "<" not in text], trainer)
    model = json.loads(backend.to_str())["model"]
    tokens = [*first, *sorted(model["vocab"], key=model["vocab"].get)]
    return {text: index for index, text in enumerate(tokens)}, list(map(tuple, model["merges"]))


@cache
def _of_bytes(size):
    coder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    coded = ["".join(word for word, _ in coder.pre_tokenize_str(text)) for text in TEXTS]
    return _trained(coded, size - len(_CONTROLS), _CONTROLS, initial_alphabet=coder.alphabet())


@cache
def _of_pieces():
    """The merges are those that transformers makes of SentencePiece's scores."""
    first = [*_CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁▁▁▁", "▁▁"]
    words = [f"▁{word}" for text in TEXTS for word in text.replace("▁", " ").split(" ")]
    ids, _ = _trained(words, 1500, first, limit_alphabet=150)
    cuts = ((text[:cut], text[cut:]) for text in ids for cut in range(len(text) - 1, 0, -1))
    return ids, [pair for pair in cuts if pair[0] in ids and pair[1] in ids]


def _completed(tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": _CONTROLS[3:]})
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def by_pattern(pattern=LLAMA_3, size=2000, ignore_merges=True):
    """It adds a BOS."""
    model = tokenizers.models.BPE(*_of_bytes(size), ignore_merges=ignore_merges)
    backend = tokenizers.Tokenizer(model)
    coder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, coder])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _completed(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_NAMED))


def of_class(name, size=2000, **options):
    """As that class of transformers sets itself up."""
    ids, merges = _of_pieces() if name in ("Llama", "Gemma") else _of_bytes(size)
    kind = getattr(transformers, f"{name}Tokenizer")
    return _completed(kind(vocab=dict(ids), merges=list(merges), **_NAMED | options))
