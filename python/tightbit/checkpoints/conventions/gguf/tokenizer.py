"""A tokenizer of transformers that gives a GGUF file's text the tokens that llama.cpp does."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._location import Location
from tightbit.checkpoints.conventions.gguf.file import read_array, read_header, warn_of
from tightbit.checkpoints.conventions.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from tightbit.checkpoints.conventions.gguf.vocabulary import (
    NORMAL,
    PREFIX,
    USER_DEFINED,
    Vocabulary,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SPACE = "▁"
TEMPLATE = "tokenizer.chat_template"
NAME = "general.name"
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
ROLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "padding": "pad_token",
    "mask": "mask_token",
}
_KNOWN_KEYS = re.compile(
    r"model|pre|tokens|token_type|scores|merges|add_space_prefix|suppress_tokens|\w+_token_ids?"
    r"|add_\w+_token|token_type_count|remove_extra_whitespaces|precompiled_charsmap"
)
"""Those that are applied, and those that llama.cpp uses for neither kind of vocabulary."""


def gguf_tokenizer(location: Location) -> PreTrainedTokenizerFast:
    require_extra("transformers", "gguf")
    if location.gguf is None:
        raise FileError(f"{quote(location.name)} is no GGUF file")
    return tokenizer_of(read_header(location.file(location.gguf))[0])


def tokenizer_of(keys: Settings) -> PreTrainedTokenizerFast:
    import transformers

    is_bpe = keys.choice(f"{PREFIX}model", ["gpt2", "llama"]) == "gpt2"
    vocabulary = Vocabulary(keys)
    if not vocabulary.tokens or len(vocabulary.ids) < len(vocabulary.tokens):
        raise keys.refusal(f"{PREFIX}tokens", "an array of distinct strings")
    for key in keys.values:
        if key.startswith(PREFIX) and not _KNOWN_KEYS.fullmatch(key.removeprefix(PREFIX)):
            warn_of(keys, key, "is not applied, so the tokens may not be llama.cpp's")

    with blaming(f"the tokenizer of {quote(keys.file)} is unusable"):
        if is_bpe:
            rules = _pre_tokenizer(keys)
            backend, add_bos = _byte_level(keys, vocabulary, rules), rules.add_bos
        else:
            backend, add_bos = _sentencepiece(keys, vocabulary), True
        backend.add_tokens(_added_tokens(keys, vocabulary))
        backend.post_processor = _post_processor(keys, vocabulary, add_bos)
        # transformers would cut a named token's text out of prompts, whatever its type.
        names = {
            ROLES[role]: vocabulary.tokens[index]
            for role, index in vocabulary.named.items()
            if role in ROLES and vocabulary.is_added(index)
        }
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=_chat_templates(keys),
            clean_up_tokenization_spaces=False,
            **dict.fromkeys(ROLES.values()) | names,
        )


def _pre_tokenizer(keys: Settings) -> PreTokenizer:
    name = keys.get(key := f"{PREFIX}pre", str, "") or "default"
    if name not in PRE_TOKENIZERS:
        raise FileError(
            f"{quote(key)} in {quote(keys.file)} is {quote(name)}, which is not supported"
        )
    return PRE_TOKENIZERS[name]


def word_splitter(rules: PreTokenizer) -> Any:
    from tokenizers import Regex, pre_tokenizers

    steps: list[Any] = [pre_tokenizers.Split(Regex(p), "isolated") for p in rules.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    return pre_tokenizers.Sequence(steps)


def _byte_level(keys: Settings, vocabulary: Vocabulary, rules: PreTokenizer) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    # A repeated merge keeps its first rank.
    listed = dict.fromkeys(read_array(keys, f"{PREFIX}merges", str))
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in listed)]
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=rules.ignore_merges))
    steps: list[Any] = list(word_splitter(rules))
    # A byte that has no token is dropped, but its neighbours must not merge.
    if missing := sorted(set(pre_tokenizers.ByteLevel.alphabet()) - vocabulary.ids.keys()):
        codes = "".join(rf"\x{{{ord(character):X}}}" for character in missing)
        steps.append(pre_tokenizers.Split(Regex(f"[{codes}]"), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(keys: Settings, vocabulary: Vocabulary) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    unknown = vocabulary.tokens[vocabulary.named["unknown"]]
    merges = _merges_by_score(keys, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", SPACE)]
    after: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get(f"{PREFIX}add_space_prefix", bool, True):
        before.append(normalizers.Prepend(SPACE))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend


def _merges_by_score(keys: Settings, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best token, and of equal ones the leftmost.

    Ranks cannot say "leftmost". Among runs of spaces, which share a score, the longest left half
    comes to the same. Other ties go by id, which is the order of training.
    """
    tokens, key = vocabulary.tokens, f"{PREFIX}scores"
    scores = read_array(keys, key, float, len(tokens)) if keys.has(key) else [0.0] * len(tokens)
    lengths = sorted({len(text) for text in tokens})
    ranked, learned = [], set()
    for index, text in enumerate(tokens):
        is_spaces = not text.strip(SPACE)
        for cut in lengths:
            if cut >= len(text):
                break
            if text[:cut] in vocabulary.ids and text[cut:] in vocabulary.ids:
                tie = len(tokens) if is_spaces else index
                ranked.append((-scores[index], tie, -cut, text[:cut], text[cut:]))
                if vocabulary.types[index] == NORMAL and not is_spaces:
                    learned.add(index)
    if len({scores[index] for index in learned}) < len(learned):
        warn_of(keys, key, "has ties. They go by id, so the tokens may not be llama.cpp's")
    return [(left, right) for *_, left, right in sorted(ranked)]


def _added_tokens(keys: Settings, vocabulary: Vocabulary) -> list[Any]:
    from tokenizers import AddedToken

    # No key says that Phi-3's tokens swallow the spaces after them, so llama.cpp goes by the name.
    is_phi3 = bool(PHI3_NAME.search(keys.get(NAME, str, "")))
    return [
        AddedToken(
            text,
            special=vocabulary.types[index] != USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and text not in PHI3_UNSTRIPPED,
        )
        for index, text in enumerate(vocabulary.tokens)
        if vocabulary.is_added(index)
    ]


def _post_processor(keys: Settings, vocabulary: Vocabulary, add_bos: bool) -> Any:
    from tokenizers import processors

    added = []
    for role, default in (("bos", add_bos), ("eos", False)):
        if keys.get(f"{PREFIX}add_{role}_token", bool, default):
            if role not in vocabulary.named:
                raise keys.refusal(f"{PREFIX}{role}_token_id", "a token's id")
            index = vocabulary.named[role]
            added.append({"id": role, "ids": [index], "tokens": [vocabulary.tokens[index]]})
    roles = [token["id"] for token in added]

    def template(text: str, kind: int) -> list[str]:
        return [f"{part}:{kind}" for part in ("bos", text, "eos") if part in (text, *roles)]

    single = template("$A", 0)
    return processors.TemplateProcessing(single, single + template("$B", 1), added)


def _chat_templates(keys: Settings) -> str | dict[str, str] | None:
    templates = {}
    for key in keys.values:
        # A name becomes a file's name when the tokenizer is saved.
        if match := re.fullmatch(rf"{re.escape(TEMPLATE)}(?:\.(\w+))?", key):
            source = keys.get(key, str)
            if source and "{" not in source:
                why = f"{quote(key)} is {quote(source)}, a template built into llama.cpp, not Jinja"
                source = f"{{{{ raise_exception({json.dumps(why)}) }}}}"
            if source:
                templates[match[1] or "default"] = source
    return templates if templates.keys() - {"default"} else templates.get("default")
