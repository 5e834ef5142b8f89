"""Tokenizing word by word gives what the tokenizer gives for the whole text."""

from array import array
from functools import cache
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

from distrl.runtime.data import words
from distrl.runtime.data.words import WordCache

PARTS = [*" " * 6, *"\n\n\r\t\xa0\x85\x1c\u2000\u180e\u3000", *"ab17.'_(二e\u0301🙂éя…\u0958\u0338"]
PARTS += ["'s", "<s>", "<s>a b", "x" * 70]
BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = ByteLevel(add_prefix_space=False)


def split(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), BYTES])


WORD_BY_WORD = {
    "gpt2": (GPT2,),
    "smollm2": (Sequence([Digits(individual_digits=True), GPT2]),),
    "llama3": (split(TikTokenConverter().pattern),),
    "qwen": (split(QWEN), normalizers.NFC()),
    "qwen3.5": (split(QWEN3_5), normalizers.NFC()),
}
WHOLE = {
    "no splitting": (BYTES,),
    "tokens of several words": (split(r"[^\n]+|\n"),),
    "a space in front": (ByteLevel(add_prefix_space=True),),
    "sentencepiece": (Metaspace(split=False),),
    "stripping": (GPT2, normalizers.Strip()),
    "a token that takes the space before it": (GPT2, None, AddedToken("b", lstrip=True, normalized=False)),
    "a token that is found after the others": (GPT2, None, AddedToken("a<s", normalized=True)),
    "a token that takes the next space": (GPT2, None, AddedToken("b", rstrip=True, normalized=False)),
}


@cache
def trained(name):
    def build(splitter, normalizer=None, *added):
        backend, draw = Tokenizer(models.BPE()), Random(0)
        backend.pre_tokenizer, backend.normalizer = splitter, normalizer
        trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
        backend.train_from_iterator(("".join(draw.choices(PARTS, k=30)) for _ in range(2000)), trainer)
        backend.add_tokens([*(AddedToken(it, normalized=False) for it in ("<s>", "<s>a b")), *added])
        return backend, WordCache(backend)

    return build(*(WORD_BY_WORD | WHOLE)[name])


@pytest.mark.parametrize("name", [*WORD_BY_WORD, *WHOLE])
@settings(max_examples=60, deadline=None)
@given(texts=st.lists(st.lists(st.sampled_from(PARTS), max_size=60).map("".join), max_size=8))
def test_the_tokens_are_those_of_the_whole_text(name, texts):
    backend, by_words = trained(name)
    assert by_words.is_used == (name in WORD_BY_WORD)
    assert [array("i", row).tolist() for row in by_words.encode(texts)] == [backend.encode(it).ids for it in texts]


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 10)
    by_words = WordCache(trained("gpt2")[0])
    for number in range(100):
        by_words.encode([f"a {number} {'x' * 70}"])
        assert len(by_words._known) <= 11
        assert max(map(len, by_words._known)) < 70
