import random
import sys

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

import shardfmt
from shardfmt.converters.tokens import encoder, word_cache
from shardfmt.converters.tokens.encoder import Encoder
from shardfmt.converters.tokens.flat import text_array

BITS = [
    *" " * 6,
    *"\n\n\r\t'.,/<|_aabsSAB12\u00e9\u0301\u00a0\u0085\u2028\u3000\u0414\u0663\u4e2d\x1c\x00",
    *("'s", "'LL", "\U0001f600", "<|im_end|>", "[x 1]", "left", "\u05d0"),
]
RANDOM = random.Random(0)
TEXTS = ["".join(RANDOM.choices(BITS, k=RANDOM.randrange(24))) for _ in range(1200)]


def trained(*steps, added=(), **byte_level):
    """Its merges span whatever the pattern keeps together, so that a wrong cut shows."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    last = pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | byte_level)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last]) if steps else last
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    backend.add_tokens(["<|im_end|>", "[x 1]", AddedToken("left", lstrip=True), *added])
    return backend


def split_by(pattern):
    return trained(pre_tokenizers.Split(Regex(pattern), "isolated"), use_regex=False)


def assert_same_ids(backend, ours=None, texts=TEXTS):
    ours = ours or Encoder(backend.to_str())
    for part in (texts[:600], texts[300:], []):
        lengths, ids = ours.encode(text_array(["unused", *part])[1:])
        found = [each.tolist() for each in np.split(ids, lengths.cumsum())[:-1]]
        assert found == [each.ids for each in backend.encode_batch_fast(part)]
    return ours


@pytest.fixture(autouse=True)
def shortcuts_at_once(monkeypatch):
    monkeypatch.setattr(encoder, "_WORTH_SHORTCUTS", 0)


@pytest.fixture
def no_fastokens(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)


@pytest.mark.parametrize("pattern", [None, "digits", *sorted(word_cache._PATTERNS)])
def test_cached_words_give_the_references_ids(pattern, no_fastokens, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 2500)
    steps = [pre_tokenizers.Digits(individual_digits=True)] if pattern else []
    backend = trained(*steps) if pattern in (None, "digits") else split_by(pattern)
    assert isinstance(assert_same_ids(backend)._shortcut.__self__, word_cache.WordCache)


def test_words_are_not_cached_where_cuts_could_change_the_ids(no_fastokens, monkeypatch):
    monkeypatch.setattr(Encoder, "_agrees", lambda *_: True)
    for backend in (
        split_by(r"\w+ ?|."),
        trained(use_regex=False),
        trained(add_prefix_space=True),
        trained(added=[AddedToken("b", rstrip=True)]),
        trained(added=[AddedToken("b", single_word=True)]),
    ):
        assert_same_ids(backend)


def test_fastokens_gives_the_references_ids():
    pytest.importorskip("fastokens")
    for backend in (trained(), split_by(max(word_cache._PATTERNS))):
        assert assert_same_ids(backend)._shortcut.func.__name__ == "_by_fastokens"
    assert_same_ids(trained(pre_tokenizers.Digits(individual_digits=True)))


@pytest.mark.parametrize("pattern", [r"^\S+|\d", r"\s+$|[^\d]", r"[[:alpha:]]+"])
def test_a_pattern_that_regex_engines_read_differently_stays_with_the_reference(
    pattern, monkeypatch
):
    monkeypatch.setattr(Encoder, "_agrees", lambda *_: True)
    assert_same_ids(split_by(pattern))


class Faulty:
    """fastokens, but for the texts that hold `trigger`."""

    def __init__(self, definition, trigger, error=None):
        self.real = pytest.importorskip("fastokens").Tokenizer.from_json_str(definition)
        self.trigger, self.error, self.done = trigger, error, 0

    def encode_batch_flat(self, texts):
        if self.error and any(self.trigger in text for text in texts):
            raise self.error
        self.done += len(texts)
        return self.real.encode_batch_flat([text.replace(self.trigger, "?") for text in texts])


def faulty(monkeypatch, *fault):
    backend = trained()
    fast = Faulty(backend.to_str(), *fault)
    monkeypatch.setattr(encoder, "_fastokens", lambda _: fast)
    return backend, fast


@pytest.mark.parametrize("error", [ValueError(), BaseException("a panic")])
def test_only_a_text_that_fastokens_refuses_goes_to_the_reference(monkeypatch, error):
    backend, fast = faulty(monkeypatch, "\0", error)
    assert_same_ids(backend)
    assert fast.done >= sum("\0" not in text for text in TEXTS[:600] + TEXTS[300:])


def test_a_back_end_that_is_wrong_from_the_start_is_never_used(monkeypatch):
    assert_same_ids(faulty(monkeypatch, "'s")[0])


def test_a_back_end_that_goes_wrong_later_is_caught_by_a_sample(monkeypatch):
    backend, _ = faulty(monkeypatch, "zebra")
    ours = assert_same_ids(backend)
    assert not ours.has_misled
    assert_same_ids(backend, ours, ["a zebra " * 70] * 600)
    assert ours.has_misled


def test_a_conversion_warns_of_a_back_end_that_went_wrong(monkeypatch, tmp_path):
    backend, _ = faulty(monkeypatch, "zebra")
    options = {"tokenizer": backend, "eos_token": "<|im_end|>", "add_eos": True, "workers": 1}
    encoder.encoder_of.cache_clear()
    shardfmt.convert(pa.table({"text": TEXTS}), tmp_path / "right", **options)
    with pytest.warns(UserWarning, match="gave other ids"):
        shardfmt.convert(pa.table({"text": ["a zebra " * 70] * 600}), tmp_path / "out", **options)
    encoder.encoder_of.cache_clear()
