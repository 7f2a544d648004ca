"""A GGUF file's tokenizer gives llama.cpp's tokens."""

import unicodedata

import pytest

from support import ROOT, llama_programs, real_model
from support.checkpoint_samples import transformers
from support.cli_runner import refusal, run_json
from support.gguf_samples import (
    CONTROL,
    NORMAL,
    letters,
    tokenizer_keys,
    wide_model,
    write,
    write_vocabulary,
)
from support.gguf_vocabularies import SEPARATOR, TEXTS, byte_level, published, sentencepiece
from tightbit.checkpoints._location import Location
from tightbit.checkpoints.conventions.gguf.pre_tokenizers import PRE_TOKENIZERS
from tightbit.checkpoints.conventions.gguf.tokenizer import gguf_tokenizer

pytestmark = pytest.mark.filterwarnings("error:tightbit")


def tokenizer_of(path, keys):
    return gguf_tokenizer(Location(write_vocabulary(path, keys)))


def split_at(separator, ids):
    rows = [[]]
    for index in ids:
        rows.append([]) if index == separator else rows[-1].append(index)
    return rows


def mismatches(tokenizer, path, texts=TEXTS):
    """Text between control tokens is tokenized alone, so one run of llama.cpp takes all strings."""
    separator = tokenizer.convert_tokens_to_ids(SEPARATOR)
    theirs = split_at(separator, llama_programs.tokenize(path, SEPARATOR.join(texts)))
    ours = [tokenizer.encode(texts[0]), *tokenizer(texts[1:], add_special_tokens=False).input_ids]
    return [text for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]


@pytest.mark.parametrize("pre", [None, *PRE_TOKENIZERS])
def test_each_pre_tokenizer(path, pre):
    assert mismatches(tokenizer_of(path, byte_level() | tokenizer_keys(pre=pre)), path) == []


def test_the_strings_tell_all_pre_tokenizers_apart(path):
    names = {(rules.patterns, rules.ignore_merges): name for name, rules in PRE_TOKENIZERS.items()}
    built = [tokenizer_of(path, byte_level() | tokenizer_keys(pre=name)) for name in names.values()]
    results = {str(each(TEXTS, add_special_tokens=False).input_ids) for each in built}
    assert len(results) == len(names)
    assert mismatches(built[0], path)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        tokenizer_keys(add_space_prefix=False, add_bos_token=False),
        tokenizer_keys(remove_extra_whitespaces=True, pre="default", bos_token_id=4),
    ],
)
def test_sentencepiece(path, changes):
    assert mismatches(tokenizer_of(path, sentencepiece() | changes), path) == []


@pytest.mark.parametrize(
    ("name", "pre", "count"),
    [(real_model.NAME, "smollm", 3), ("openai-community/gpt2", "gpt-2", 4)],
)
def test_published_vocabularies(path, name, pre, count):
    tokenizer = tokenizer_of(path, published(name, pre))
    assert len(tokenizer.encode("x\n\n1")) == count
    assert mismatches(tokenizer, path) == []


@pytest.mark.parametrize(
    ("vocabulary", "changes", "before", "after"),
    [
        (byte_level, {"pre": "llama-bpe"}, ["<s>"], []),
        (byte_level, {"pre": "llama-bpe", "add_bos_token": False}, [], []),
        (byte_level, {"pre": "qwen2"}, [], []),
        (byte_level, {"pre": "qwen2", "add_bos_token": True}, ["<s>"], []),
        (byte_level, {"pre": "tekken", "bos_token_id": None}, ["!"], []),
        (sentencepiece, {"add_eos_token": True}, ["<s>"], ["</s>"]),
        (sentencepiece, {"bos_token_id": 2**32 - 1}, ["<s>"], []),
    ],
)
def test_bos_and_eos(path, vocabulary, changes, before, after):
    tokenizer, text = tokenizer_of(path, vocabulary() | tokenizer_keys(**changes)), "Hello!!"
    ids = tokenizer.encode(text)
    assert tokenizer.convert_ids_to_tokens(ids) == before + tokenizer.tokenize(text) + after
    assert ids == llama_programs.tokenize(path, text)


def test_the_tokens_of_phi_3_swallow_spaces(path):
    keys = tokenizer_keys(tokens=[*sentencepiece()["tokenizer.ggml.tokens"][:-1], "<|endoftext|>"])
    tokenizer = tokenizer_of(path, sentencepiece() | keys | {"general.name": "Phi3 mini"})
    assert tokenizer.encode("<|im_end|>\n a") == tokenizer.encode("<|im_end|>a")
    text = "<s> a<|im_start|>\n a </s>  a<|endoftext|> a<think> \t"
    assert tokenizer.encode(text) == llama_programs.tokenize(path, text)


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_decoding(path, vocabulary):
    tokenizer = tokenizer_of(path, vocabulary())
    texts = [text for text in TEXTS if not {"<", "▁", "\x04"} & set(text)]
    assert tokenizer.batch_decode(tokenizer(texts).input_ids, skip_special_tokens=True) == texts
    ids = tokenizer.encode("<|im_start|><think><|channel|><|im_end|><|fim_prefix|>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think><|channel|>"


@pytest.mark.parametrize(
    ("family", "vocabulary", "changes"),
    [
        ("llama", sentencepiece, {"add_eos_token": True}),
        ("llama", byte_level, {"pre": "llama-bpe"}),
        ("llama", byte_level, {"pre": "deepseek-llm"}),
        ("qwen3", byte_level, {"pre": "qwen2"}),
        ("qwen2", byte_level, {"pre": "qwen2", "add_bos_token": True}),
    ],
)
def test_saving(path, family, vocabulary, changes):
    templates = {"tokenizer.chat_template": "{{ 'A' }}", "tokenizer.chat_template.rag": "{{ 'B' }}"}
    tokenizer = tokenizer_of(path, vocabulary() | tokenizer_keys(**changes) | templates)
    tokenizer.save_pretrained(folder := path.parent / "saved")
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    as_saved = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert as_saved(TEXTS).input_ids == tokenizer(TEXTS).input_ids
    # Beside a Qwen2 model, AutoTokenizer takes its own class, which composes accents first.
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS] if family == "qwen2" else TEXTS
    assert loaded(texts).input_ids == tokenizer(texts).input_ids
    assert len(loaded) == len(tokenizer) == len(vocabulary()["tokenizer.ggml.tokens"])
    assert (loaded.bos_token, loaded.eos_token) == ("<s>", "</s>")
    assert loaded.chat_template == {"default": "{{ 'A' }}", "rag": "{{ 'B' }}"}


@pytest.mark.parametrize(
    ("pre", "template", "options", "count"),
    [
        ("llama-bpe", None, [], 2),
        ("llama-bpe", "{{ 'AAA' }}", ["--raw"], 2),
        ("llama-bpe", "{{ 'AAA' }}", [], 4),
        ("llama-bpe", "{{ bos_token }}AAA", [], 4),
        ("qwen2", "{{ 'AAA' }}", ["--raw"], 1),
        ("qwen2", "{{ 'AAA' }}", [], 3),
    ],
)
def test_generate_has_one_bos_or_none(path, pre, template, options, count):
    keys = letters("<s>", "<end>", pre=pre, bos_token_id=62) | {"tokenizer.chat_template": template}
    write(path, wide_model(num_hidden_layers=1), ["f32"], keys=keys)
    assert run_json("generate", path, "ab", "--tokens", 1, *options)["prompt_tokens"] == count


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (tokenizer_keys(pre="superbpe"), "'tokenizer.ggml.pre' in 'model.gguf' is 'superbpe'"),
        (tokenizer_keys(model="t5"), "must be one of gpt2, llama, got 't5'"),
        (tokenizer_keys(merges=None), "merges' in 'model.gguf' must be an array of strings"),
        (tokenizer_keys(merges=["b a"]), "the tokenizer of 'model.gguf' is unusable"),
        (tokenizer_keys(tokens=["a"] * 64), "must be an array of distinct strings"),
        (tokenizer_keys(tokens=[1, 2]), "must be an array of strings, got an array of 2 numbers"),
        (tokenizer_keys(token_type=[NORMAL, CONTROL]), "must be an array of 64 whole numbers"),
        (tokenizer_keys(add_bos_token=1), "add_bos_token' in 'model.gguf' must be true or false"),
        ({"tokenizer.chat_template": "chatml"}, "is 'chatml', a template built into llama.cpp"),
    ],
)
def test_refusals(path, keys, expected):
    write(path, wide_model(num_hidden_layers=1), ["f32"], keys=keys)
    assert expected in refusal("generate", path, "ab")


def test_what_may_differ_is_named(path):
    with pytest.warns(
        UserWarning, match=r"'tokenizer\.ggml\.normalizer\.lowercase' in .* not appl"
    ):
        tokenizer_of(path, byte_level() | {"tokenizer.ggml.normalizer.lowercase": True})
    scored = tokenizer_of(path, sentencepiece())
    with pytest.warns(UserWarning, match=r"'tokenizer\.ggml\.scores' in 'model\.gguf' has ties"):
        tied = tokenizer_of(path, sentencepiece() | tokenizer_keys(scores=None))
    assert tied(TEXTS).input_ids == scored(TEXTS).input_ids


def test_the_manual_lists_every_pre_tokenizer():
    page = (ROOT / "docs/gguf.md").read_text()
    assert [name for name in PRE_TOKENIZERS if f"`{name}`" not in page] == []
