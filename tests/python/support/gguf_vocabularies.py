"""Varied strings, and vocabularies for them as the keys of a GGUF header."""

import json
import random
from functools import cache

import pytest

from support.gguf_samples import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    tokenizer_keys,
)

tokenizers = pytest.importorskip("tokenizers")

SEPARATOR = "<|next|>"
ADDED = {
    "<s>": CONTROL,
    "</s>": CONTROL,
    SEPARATOR: CONTROL,
    "<|im_start|>": CONTROL,
    "<think>": USER_DEFINED,
    "<think>\n": USER_DEFINED,
    "<\uff5cUser\uff5c>": USER_DEFINED,
    "[PAD7]": UNUSED,
    # llama.cpp makes control tokens of these by their text.
    "<|im_end|>": NORMAL,
    "<|fim_prefix|>": NORMAL,
    "<|channel|>": NORMAL,
}
SENTENCES = [
    "x\n\n1",
    "It's 3 o'clock; we'll go, they've left, I'M HERE, you'Re late, he'd DON'T 'Ll it'\u017f",
    "def f(x):\n    if x >= 10_000:\n\t\treturn x**2  # `ok`\r\n\r\n    return -1.5e-3\n",
    "https://example.org/a/b?c=1&d=%20#e\n//comment\n/*x*/\n/",
    "camelCaseWord HTTPServer XMLHttpRequest ÉcoleNormale straßeÜber ΑθήναΠόλη",
    "1 12 123 1234 12345 1234567890 3.14159 1,000,000 $5 +7 a1b22c333",
    "Съешь ещё этих мягких французских булок, да выпей чаю.",
    "灯台は海を照らす。ライトハウス、灯塔\uff0c照亮了海面\uff01",
    "등대는 바다를 비춘다. 한국어 123개",
    "مرحبا بالعالم، هذه ٣٤٥٦ منارة",
    "שָׁלוֹם עוֹלָם",
    "नमस्ते दुनिया। यह १२३४ है",
    "สวัสดีครับ ประภาคาร ๑๒๓",
    "Tiếng Việt, Tie\u0302\u0301ng Vie\u0323\u0302t, cafe\u0301",
    "👩\u200d👩\u200d👧 🇫🇷 👍🏽 ❤\ufe0f ½ ² Ⅷ ① €9 ±∞ ©™",
    "“quoted” \u2018text\u2019 \u2013 and… (so) [on] {x} <y> a|b ~c^ \\d @e",
    "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n<think>\n\n",
    "<s> [INST] hi [/INST]</s></s> <|im_en <|im_end|> ▁marked▁▁text",
]
PIECES = [
    *(" " * count for count in (1, 1, 1, 1, 2, 3, 4, 7, 17, 40)),
    *"\n\n\n\r\t\v\f\x01\x04\x1c\x1f\x7f\x85\xa0\xad\u1680\u2003\u200b\u2028\u3000\ufeff\ue000",
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    *["\r\n", "\n\n", "'s", "'T", "'re", "'VE", "'ll", "...", "!!", "0", "42", "007", "98765"],
    *["\U00010400", "\U00020000", "\u01c5", "\u02b0", "\u0301", "\uff21\uff11", "\u3002"],
    *ADDED.keys() - {SEPARATOR},
]


def varied_texts(count, seed=0):
    draw = random.Random(seed)
    pools = sorted(PIECES), " ".join(SENTENCES).split()
    mixtures = [
        "".join(draw.choice(pools[draw.random() < 0.35]) for _ in range(draw.randint(1, 12)))
        for _ in range(count - len(SENTENCES))
    ]
    return SENTENCES + mixtures


TEXTS = varied_texts(400)


def _train(texts, size, **options):
    """With no cuts between words, so that a cut in the wrong place shows in the tokens."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    trained.train_from_iterator(texts, trainer)
    model = json.loads(trained.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def _plain(texts):
    for text in texts:
        for added in ADDED:
            text = text.replace(added, "")
        yield text


@cache
def byte_level():
    coder = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    coded = ["".join(word for word, _ in coder.pre_tokenize_str(text)) for text in _plain(TEXTS)]
    # As in SmolLM2, one byte has no token.
    lost = coder.pre_tokenize_str("\x04")[0][0]
    parts = [part for text in coded for part in text.split(lost)]
    tokens, merges = _train(parts, 4000, initial_alphabet=sorted({*coder.alphabet()} - {lost}))
    # Without its merge, a token is found only where whole words are looked up.
    merges = [" ".join(merge) for index, merge in enumerate(merges) if index % 50 != 49]
    return tokenizer_keys(
        model="gpt2",
        tokens=[*ADDED, *tokens],
        token_type=[*ADDED.values(), *[NORMAL] * len(tokens)],
        merges=merges + merges[:20],
        bos_token_id=0,
        eos_token_id=1,
    )


@cache
def sentencepiece():
    """Laid out as Llama 2's: rare characters fall back to bytes, and runs of spaces tie."""
    words = [f"▁{word}" for text in _plain(TEXTS) for word in text.replace("▁", " ").split(" ")]
    trained, _ = _train(words, 2000, limit_alphabet=150)
    pieces = sorted(trained, key=lambda piece: len(piece) == 1)
    runs = ["▁" * length for length in (2, 4, 8, 16, 3, 5, 6, 7, *range(9, 16))]
    first = {"<unk>": UNKNOWN} | ADDED | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    return tokenizer_keys(
        model="llama",
        tokens=[*first, *runs, *pieces],
        token_type=[*first.values(), *[NORMAL] * (len(runs) + len(pieces))],
        scores=[0.0] * len(first) + [-1e9] * len(runs) + [-float(n) for n in range(len(pieces))],
    )


def published(name, pre):
    """A byte-level vocabulary of the hub, as llama.cpp's converter writes it."""
    from huggingface_hub import hf_hub_download

    try:
        file = hf_hub_download(name, "tokenizer.json", local_files_only=True)
    except OSError:
        try:
            file = hf_hub_download(name, "tokenizer.json")
        except Exception as error:
            pytest.skip(f"cannot fetch {name}: {type(error).__name__}")
    original = tokenizers.Tokenizer.from_file(file)
    ids, added = original.get_vocab(), original.get_added_tokens_decoder()
    types = [NORMAL] * len(ids)
    for index, token in added.items():
        types[index] = CONTROL if token.special else USER_DEFINED
    return tokenizer_keys(
        model="gpt2",
        pre=pre,
        tokens=[*sorted(ids, key=ids.get), SEPARATOR],
        token_type=[*types, CONTROL],
        merges=[" ".join(merge) for merge in json.loads(original.to_str())["model"]["merges"]],
        eos_token_id=ids["<|endoftext|>"],
    )
