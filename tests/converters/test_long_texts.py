import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from shardfmt.converters.tokens import long_texts
from shardfmt.converters.tokens.encoder import ByteEncoder, Encoder
from shardfmt.converters.tokens.flat import text_array
from shardfmt.errors import RecordError
from shardfmt.format import shard
from tests.converters import chat_styles as styles
from tests.converters.chatting import chat, tokenise, tokenizer_with
from tests.support import ROOT

WORDS = (ROOT / "examples/sample.jsonl").read_text("utf-8").split(" ")
BITS = [*WORDS, *[" ", "  ", "\n\n", "\u4e2d", "\U0001f600", "e\u0301", "1234567", "</s>"] * 99]
RANDOM = random.Random(0)
TEXTS = [
    *("Short", "".join(RANDOM.choices(BITS, k=4000)), "", " ".join(RANDOM.choices(WORDS, k=3000))),
    *("x" + "e" * 9000, "\n" * 9001, "\u4e2d\u00e9" * 3000, "Last"),
]


def backend_of(kind):
    if kind in ("byte-level", "prefixed"):
        return styles.small_tokenizer(kind)
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    backend.train_from_iterator(WORDS, trainer)
    return backend


def cut_small(monkeypatch):
    monkeypatch.setattr(long_texts, "_PIECE_SIZE", 1001)
    monkeypatch.setattr(long_texts, "_CONTEXT", 200)


def watched(encoder, monkeypatch):
    """The size of each batch that the encoder is given."""
    sizes, encode = [], encoder.encode
    monkeypatch.setattr(
        encoder,
        "encode",
        lambda texts: sizes.append(len("".join(texts.to_pylist()))) or encode(texts),
    )
    return sizes


@pytest.mark.parametrize("kind", ["byte-level", "prefixed", "word pieces"])
def test_texts_are_encoded_in_small_pieces_that_keep_their_ids(kind, monkeypatch):
    cut_small(monkeypatch)
    backend = backend_of(kind)
    encoder = Encoder(backend.to_str())
    sizes = watched(encoder, monkeypatch)
    lengths, ids = long_texts.encode_in_pieces(encoder, text_array(TEXTS))
    expected = [each.ids for each in backend.encode_batch(TEXTS)]
    assert lengths.tolist() == list(map(len, expected))
    assert ids.tolist() == [token for each in expected for token in each]
    assert max(sizes) < 3000


@pytest.mark.parametrize("kind", ["byte-level", "prefixed"])
def test_a_long_chat_keeps_its_mask(kind, monkeypatch):
    tokenizer, chats = tokenizer_with(styles.PLAIN, kind), [chat(*TEXTS[:4])]
    whole = tokenise(tokenizer, chats)
    cut_small(monkeypatch)
    assert tokenise(tokenizer, chats) == whole


@pytest.mark.parametrize("kind", ["bytes", "byte-level"])
def test_a_text_with_too_many_tokens_is_refused_before_most_of_it_is_encoded(kind, monkeypatch):
    cut_small(monkeypatch)
    monkeypatch.setattr(shard, "MAX_SAMPLE_SIZE", 8000)
    encoder = ByteEncoder() if kind == "bytes" else Encoder(backend_of(kind).to_str())
    sizes = watched(encoder, monkeypatch)
    with pytest.raises(RecordError, match="has 1,000 tokens or more") as caught:
        long_texts.encode_in_pieces(encoder, text_array(["Short", TEXTS[3] * 50]))
    assert caught.value.row == 1 and sum(sizes) < 10_000
