"""A GGUF file's tokenizer keys, from a tokenizer of transformers.

llama.cpp knows pre-tokenizers only by name, so the name is chosen by how text is cut. The keys are
then read back, and must give the original's tokens.
"""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from tightbit._core.file_errors import FileError, quote
from tightbit._core.settings import Settings
from tightbit.checkpoints.conventions.gguf.pre_tokenizers import PRE_TOKENIZERS
from tightbit.checkpoints.conventions.gguf.tokenizer import (
    NAME,
    PHI3_NAME,
    PHI3_UNSTRIPPED,
    ROLES,
    SPACE,
    TEMPLATE,
    tokenizer_of,
    word_splitter,
)
from tightbit.checkpoints.conventions.gguf.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    PREFIX,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
)

PROBES = (
    "The keeper's lamp isn't out; they'll row, WE'VE LANDED, and I'D stay.",
    "x\n\n1 12 123 1234567 3.14 a1b22 $5+7 <=> ^~| `q` (a|b)!?\n",
    "def f(x):\n    return x  # ok\r\n\r\n\t//a/b\n/c;\n\n   d ...\n/  ",
    "camelCase HTTPServer snake_case école Straße маяк 灯台の光。 등대 ١٢٣٤ “so” — 👍 €9",
)
"""They tell all of llama.cpp's pre-tokenizers apart, and avoid where it departs from originals."""


def tokenizer_keys(tokenizer: Any, rows: int, name: str, stops: Sequence[int]) -> dict[str, Any]:
    """With `general.name`, on which llama.cpp's tokens depend.

    Args:
        rows: Of the model's table. The vocabulary must have as many tokens.
        stops: The tokens at which the model's generation ends.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = {} if backend is None else json.loads(backend.to_str())["model"]
    if backend is None or model["type"] != "BPE":
        raise FileError(
            "a GGUF file needs a BPE tokenizer of the tokenizers package, byte-level or "
            f"SentencePiece's, got {model.get('type', type(tokenizer).__name__)}"
        )
    if (size := max(model["vocab"].values()) + 1) > rows:
        raise FileError(f"the tokenizer has {size} tokens, but the model only {rows}")
    added = {i: token for i, token in backend.get_added_tokens_decoder().items() if i < rows}
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [UNUSED] * rows
    for text, index in model["vocab"].items():
        tokens[index], types[index] = text, NORMAL
    for index, token in added.items():
        tokens[index], types[index] = token.content, CONTROL if token.special else USER_DEFINED
    if model["byte_fallback"]:
        values = _sentencepiece(tokenizer, model["merges"], tokens, types)
    else:
        values = _byte_level(backend, model)
    values |= {"tokens": tokens, "token_type": types} | _roles(tokenizer, rows, stops)
    keys = {PREFIX + key: value for key, value in values.items()} | _templates(tokenizer)
    strips = any(token.rstrip for token in added.values())
    keys[NAME] = _name(name, strips and {"</s>", *PHI3_UNSTRIPPED} <= {*tokens})
    _check(tokenizer, keys, [token.content for token in added.values() if token.special])
    return keys | _more_stops(keys, [index for index in stops if index < rows])


def _byte_level(backend: Any, model: dict[str, Any]) -> dict[str, Any]:
    def words(splitter: Any) -> list[list[str]]:
        return [[word for word, _ in splitter.pre_tokenize_str(text)] for text in PROBES]

    original = backend.pre_tokenizer and words(backend.pre_tokenizer)
    alike = [
        name for name, rules in PRE_TOKENIZERS.items() if words(word_splitter(rules)) == original
    ]
    if not alike:
        raise FileError(
            "the tokenizer cuts text into words as none of llama.cpp's pre-tokenizers that "
            "tightbit knows"
        )
    pre = max(alike, key=lambda name: PRE_TOKENIZERS[name].ignore_merges == model["ignore_merges"])
    return {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in model["merges"]]}


def _sentencepiece(
    tokenizer: Any, merges: list[list[str]], tokens: list[str], types: list[int]
) -> dict[str, Any]:
    """Mends `tokens` and `types`. A token scores the higher, the earlier a merge makes it."""
    made = dict.fromkeys(left + right for left, right in merges)
    ranks = {text: rank for rank, text in enumerate(made)}
    scores = [-float(ranks.get(text, len(ranks) + index)) for index, text in enumerate(tokens)]
    for index, text in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[index] = BYTE
        elif index == tokenizer.unk_token_id:
            types[index] = UNKNOWN
        elif types[index] == USER_DEFINED and SPACE in text:
            # llama.cpp matches and prints such a token as it is spelt.
            if text in made:
                types[index] = NORMAL
            else:
                tokens[index] = text.replace(SPACE, " ")
    known = set(tokens)
    for byte in range(256):
        if f"<0x{byte:02X}>" not in known and not (byte < 128 and chr(byte) in known):
            raise FileError(
                f"the tokenizer has no token for the byte {byte}, which llama.cpp needs"
            )
    has_prefix = tokenizer.tokenize("a")[0].startswith(SPACE)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}


def _roles(tokenizer: Any, rows: int, stops: Sequence[int]) -> dict[str, Any]:
    ids = {role: getattr(tokenizer, f"{name}_id") for role, name in ROLES.items()}
    ids = {role: index for role, index in ids.items() if index is not None and index < rows}
    if "eos" not in ids:
        if not stops:
            raise FileError("neither the tokenizer nor the model has the EOS that llama.cpp needs")
        ids["eos"] = stops[0]
    plain, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    adds = {"bos": whole[0] != plain[0], "eos": whole[-1] != plain[-1]}
    if adds["bos"]:
        ids["bos"] = whole[0]
    # Without one, llama.cpp would take an ordinary token for it.
    ids.setdefault("bos", ids["eos"])
    flags = {f"add_{role}_token": flag for role, flag in adds.items()}
    return {f"{role}_token_id": index for role, index in ids.items()} | flags


def _templates(tokenizer: Any) -> dict[str, Any]:
    given = tokenizer.chat_template or {}
    named = {"default": given} if isinstance(given, str) else given
    others = {re.sub(r"\W", "_", name): text for name, text in named.items() if name != "default"}
    keys: dict[str, Any] = {f"{TEMPLATE}.{name}": text for name, text in others.items()}
    if others:
        keys[f"{TEMPLATE}s"] = list(others)
    return keys | ({TEMPLATE: named["default"]} if "default" in named else {})


def _name(name: str, strips: bool) -> str:
    """llama.cpp lets control tokens swallow the spaces after them if the name says Phi-3."""
    if strips:
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(lambda match: f"{match[0][:3]} 3", name)


def _check(original: Any, keys: dict[str, Any], controls: list[str]) -> None:
    written = tokenizer_of(Settings(keys, "the new file"))
    for text in PROBES:
        if (ours := written.encode(text)) != (theirs := original.encode(text)):
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), -1)
            tokens = (original.convert_ids_to_tokens(ids[at:][:3]) for ids in (ours, theirs))
            raise FileError(
                "llama.cpp would not give this tokenizer's tokens: {} in the place of {}".format(
                    *map(quote, tokens)
                )
            )
    for text in (" a", *(f"a {token}b{token} c{token}\nd" for token in controls)):
        if written.encode(text) != original.encode(text):
            warnings.warn(
                "tightbit: llama.cpp treats spaces at the start of a text, or beside control "
                f"tokens, otherwise than this tokenizer does, as in {quote(text)}",
                stacklevel=1,
            )
            return


def _more_stops(keys: dict[str, Any], stops: Sequence[int]) -> dict[str, int]:
    """llama.cpp knows many by their text, and has keys for two others."""
    known = Vocabulary(Settings(keys, "the new file")).stops
    missing = [index for index in dict.fromkeys(stops) if index not in known]
    if len(missing) > 2:
        warnings.warn(
            f"tightbit: llama.cpp will not stop at the tokens {missing[2:]}", stacklevel=1
        )
    roles = zip(("eot", "eom"), missing, strict=False)
    return {f"{PREFIX}{role}_token_id": index for role, index in roles}
