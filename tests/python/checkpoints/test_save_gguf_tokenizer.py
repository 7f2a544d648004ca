"""In llama.cpp, a GGUF file that tightbit writes gives the tokens of the model's own tokenizer."""

import itertools
import unicodedata

import pytest

import tightbit as tb
from support import llama_programs, real_model
from support.checkpoint_samples import tiny_model, tiny_tokenizer, transformers
from support.gguf_samples import gguf
from support.gguf_vocabularies import SEPARATOR, TEXTS
from support.tiny_tokenizers import O200K, TEKKEN, TEMPLATE, by_pattern, of_class, tokenizers
from tightbit.checkpoints._location import Location
from tightbit.checkpoints.conventions.gguf.pre_tokenizers import PRE_TOKENIZERS
from tightbit.checkpoints.conventions.gguf.tokenizer import gguf_tokenizer, word_splitter
from tightbit.checkpoints.conventions.gguf.writer.tokenizer import PROBES

pytestmark = pytest.mark.filterwarnings("error:tightbit")

# Where llama.cpp departs from the originals: see the manual.
NORMALIZED = [
    text for text in TEXTS if unicodedata.is_normalized("NFC", text) and "\u017f" not in text
]
OF_ASCII = [text for text in TEXTS if text.isascii()]
FOLDED = [text for text in TEXTS if "\u017f" not in text]


def save(path, tokenizer, rows=None, name=""):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = tiny_model(vocab_size=rows or len(tokenizer) + 3, **sizes)
    if name:
        (folder := path.parent / name).mkdir()
        model.name_or_path = str(folder)
    tb.save(model, path, tokenizer=tokenizer)


def key(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def assert_same_tokens(path, tokenizer, texts, separator=SEPARATOR):
    text = separator.join(texts)
    assert llama_programs.tokenize(path, text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("make", "pre", "texts"),
    [
        (by_pattern, "llama-bpe", FOLDED),
        (lambda: by_pattern(ignore_merges=False), "dbrx", FOLDED),
        (lambda: by_pattern(TEKKEN), "tekken", OF_ASCII),
        (lambda: by_pattern(O200K), "gpt-4o", OF_ASCII),
        (lambda: of_class("Qwen2"), "qwen2", NORMALIZED),
        (lambda: of_class("GPT2"), "gpt-2", TEXTS),
    ],
)
def test_byte_level(path, make, pre, texts):
    save(path, tokenizer := make())
    assert key(path, "tokenizer.ggml.pre") == pre
    assert_same_tokens(path, tokenizer, texts)


def test_the_probes_tell_all_pre_tokenizers_apart():
    splitters = map(word_splitter, {r.patterns: r for r in PRE_TOKENIZERS.values()}.values())
    cuts = [[each.pre_tokenize_str(text) for text in PROBES] for each in splitters]
    assert all(a != b for a, b in itertools.combinations(cuts, 2))


def test_the_real_model(path):
    """Its tokenizer.json cuts digits apart, which the class of transformers does not."""
    model = tiny_model(vocab_size=49152, hidden_size=32, num_hidden_layers=1)
    model.name_or_path = real_model.NAME
    tb.save(model, path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(real_model.NAME)
    written = gguf_tokenizer(Location(path))
    assert written.chat_template == tokenizer.chat_template and len(written.encode("x\n\n1")) == 3
    # It has no token for this byte, and merges its neighbours.
    assert_same_tokens(path, tokenizer, [t for t in TEXTS if "\x04" not in t], "<|im_start|>")


def test_gemma(path):
    """Its runs of spaces are added tokens, and its last token has no row in a model of text."""
    tokenizer = of_class("Gemma", add_bos_token=True, mask_token="<unk>")
    tokenizer.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in ("▁▁", "▁▁▁▁")])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]}, False)
    save(path, tokenizer, len(tokenizer) - 1)
    assert_same_tokens(path, tokenizer, [text for text in TEXTS if "▁" not in text])
    written = gguf_tokenizer(Location(path))
    assert written.decode(tokenizer.encode("a    b  c"), skip_special_tokens=True) == "a    b  c"


def test_llama_2_but_for_its_spaces(path):
    with pytest.warns(UserWarning, match="treats spaces at the start of a text"):
        save(path, tokenizer := of_class("Llama", add_bos_token=True, add_eos_token=True))
    assert_same_tokens(path, tokenizer, [text for text in TEXTS if "<" not in text], " ")


@pytest.mark.parametrize(("strips", "name"), [(True, "tuned"), (False, "Phi-3-retokenized")])
def test_only_the_tokens_of_phi_3_swallow_spaces(path, strips, name):
    tokenizer = of_class("Gemma", mask_token="<unk>")
    texts = ("</s>", SEPARATOR, "<|im_start|>", "<|im_end|>")
    added = [tokenizers.AddedToken(text, rstrip=strips, special=True) for text in texts]
    tokenizer.backend_tokenizer.add_special_tokens(added)
    save(path, tokenizer, name=name)
    assert (tokenizer.encode("<|im_end|>\n a") == tokenizer.encode("<|im_end|>a")) == strips
    assert_same_tokens(path, tokenizer, ["<s> a<|im_start|>\n a </s>  a<|endoftext|> a"])


def test_chat_templates(path):
    tokenizer = by_pattern()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    save(path, tokenizer)
    assert key(path, "tokenizer.chat_template") == TEMPLATE
    assert gguf_tokenizer(Location(path)).chat_template == tokenizer.chat_template


def lowercasing():
    tokenizer = by_pattern()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (tiny_tokenizer, "needs a BPE tokenizer .* got WordLevel"),
        (lambda: by_pattern(r"\w+"), "none of llama.cpp's pre-tokenizers"),
        (lowercasing, "would not give this tokenizer's tokens"),
    ],
)
def test_refusals(path, make, expected):
    with pytest.raises(ValueError, match=expected):
        save(path, make())
    assert not path.exists()
