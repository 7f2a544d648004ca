"""A GGUF file's tokens, and the roles that llama.cpp gives them by the header and by their text."""

from tightbit._core.settings import Settings
from tightbit.checkpoints.conventions.gguf.file import read_array

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask")
_OLD_ROLES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# DeepSeek writes its bars as U+FF5C.
_FILL_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
"""For filling in the middle. A role that the header leaves out goes to one token of these."""

_STOP_TEXTS = (
    "</s> <eos> [EOS] <|endoftext|> <|end_of_text|> <\uff5cend▁of▁sentence\uff5c> <|im_end|> "
    "<|eot_id|> <|eom_id|> <EOT> _<EOT> [EOT] <|end|> <end_of_turn> <end_of_utterance> <turn|> "
    "<|return|> <|call|> <|calls|> <|flush|> <|tool_response>"
)
_SHOWN_TEXTS = "<|start|> <|channel|> <|message|> <|constrain|>"


class Vocabulary:
    def __init__(self, keys: Settings) -> None:
        listed = read_array(keys, key, str) if keys.has(key := f"{PREFIX}tokens") else []
        self.tokens = [text or f"[EMPTY_{index}]" for index, text in enumerate(listed)]
        self.ids = {text: index for index, text in enumerate(self.tokens)}
        self.types = [NORMAL] * len(listed)
        if keys.has(key := f"{PREFIX}token_type"):
            self.types = read_array(keys, key, int, len(listed))[: len(listed)]
        self.named = self._read_roles(keys)
        """Ids by their roles' names in the header."""
        for role, texts in _FILL_TEXTS.items():
            if role not in self.named and (found := self._find(texts)):
                self.named[role], self.types[found[0]] = found[0], CONTROL
        for index in self._find(_SHOWN_TEXTS):
            self.types[index] = USER_DEFINED
        self.stops = self._settle_stops()
        """All that end generation, the header's EOS first."""

    def is_added(self, index: int) -> bool:
        """Whether the token's text is cut out of a prompt before the rest is tokenized."""
        return self.types[index] in (UNKNOWN, CONTROL, USER_DEFINED)

    def _find(self, texts: str) -> list[int]:
        return [self.ids[text] for text in texts.split() if text in self.ids]

    def _read_roles(self, keys: Settings) -> dict[str, int]:
        """An id outside the vocabulary, such as the 2^32 - 1 of old converters, counts as none."""
        stated = list(_DEFAULT_IDS.get(keys.get(f"{PREFIX}model", str, ""), {}).items())
        for role in (*_ROLES, *_FILL_TEXTS, *_OLD_ROLES):
            if keys.has(key := f"{PREFIX}{role}_token_id"):
                stated.append((_OLD_ROLES.get(role, role), keys.get(key, int)))
        size = len(self.tokens) or 2**31
        return {role: index for role, index in stated if 0 <= index < size}

    def _settle_stops(self) -> list[int]:
        for index in (by_text := self._find(_STOP_TEXTS)):
            self.types[index] = CONTROL
        by_role = [self.named[role] for role in _STOPPING_ROLES if role in self.named]
        stops = list(dict.fromkeys(by_role + by_text))
        # In formats with tool calls, "<|end|>" closes one message of a turn.
        calls, returns = self._find("<|call|> <|calls|>"), self._find("<|return|> <|flush|>")
        exceptions = {"<|end|>": USER_DEFINED} if calls and returns else {}
        if "<|tool_response>" in self.ids:
            exceptions["</s>"] = NORMAL
        for text, kind in exceptions.items():
            if text in self.ids:
                stops.remove(self.ids[text])
                self.types[self.ids[text]] = kind
        return stops
