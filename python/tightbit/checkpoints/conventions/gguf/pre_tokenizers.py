"""How llama.cpp cuts text into words before BPE, for each value of `tokenizer.ggml.pre`."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """For Oniguruma. Each in turn cuts every piece so far around its matches."""
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole."""
    add_bos: bool = False
    """Unless the header says."""


def _ranges(text: str) -> str:
    """The inside of a character class, from code points in hexadecimal."""
    return "".join("-".join(rf"\x{{{end}}}" for end in run.split("-")) for run in text.split())


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_OTHER = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_OTHER}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGITS}|{_OTHER}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_OTHER}[\r\n]*|{_SPACES}"
_SEED = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_OTHER}|{_SPACES}"

# llama.cpp tells the cases apart only in ASCII, and takes no combining mark into these words.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_TEKKEN = rf"{_CASED_WORD}|{_DIGIT}|{_OTHER}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}(?:{_CONTRACTION})?|{_DIGITS}|{_OTHER}[\r\n/]*|{_SPACES}"

_BLOOM = rf" ?[^\s()|.,!?{_ranges('60C 6D4 964 2026 3001 3002 FF0C')}]+"

_DEEPSEEK_LETTERS = _ranges(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 "
    "388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA "
    "1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 "
    "1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB "
    "1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D "
    "212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A "
    "FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943"
)
_DEEPSEEK_MARKS = _ranges("21-2F 3A-7E 2018-201F 3001 3002 FF01-FF0F FF1A-FF5E")
# llama.cpp matches no white space by a range.
_DEEPSEEK_CJK = rf"[{_ranges('800-9FA5 AC00-D7FF')}&&\S]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    rf"\s?[{_DEEPSEEK_MARKS}]+",
    r"\s+\z",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)

_GROUPS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0": PreTokenizer((_LLAMA3,), True, True),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2": PreTokenizer((_QWEN2,)),
    "seed-coder": PreTokenizer((_SEED,)),
    "gpt-2 olmo mpt trillion granite-docling mellum a.x-4.0": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "tekken": PreTokenizer((_TEKKEN,), True, True),
    "gpt-4o": PreTokenizer((_GPT4O,)),
    "poro-chat": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: rules for names, rules in _GROUPS.items() for name in names.split()}
