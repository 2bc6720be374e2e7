import pyarrow as pa
import pytest
import transformers

import shardfmt
from shardfmt import InputError, UsageError
from tests.support import contents, plain, user_columns

TEXTS = ["Hello, world!", "", "caf\u00e9 \U0001f600\n\n  x", "word " * 2000]
TABLE = pa.table({"text": TEXTS, "n": range(4)})


def tokens(data):
    return [sample["input_ids"].tolist() for sample in data]


def download(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def test_bytes_replaces_the_text_and_adds_an_end_token(tmp_path):
    data = shardfmt.convert(TABLE, tmp_path / "tokens", tokenizer="bytes")
    assert tokens(data) == [[*text.encode(), 256] for text in TEXTS]
    assert data.schema.names == ["n", "input_ids"]
    untouched = shardfmt.convert(TABLE, tmp_path / "text")
    assert [s["__id__"] for s in data] == [s["__id__"] for s in untouched]


def test_the_field_and_the_special_tokens_can_be_chosen(tmp_path):
    options = {"text_field": "body", "keep_text": True, "eos_token": "\n", "pad_token": 7}
    data = shardfmt.convert(pa.table({"body": ["a"]}), tmp_path, tokenizer="bytes", **options)
    assert plain(user_columns(data)) == [{"body": "a", "input_ids": [97, 10]}]
    row = next(iter(shardfmt.StreamingDataset(data, batch_size=1, layout=shardfmt.Pack(4))))
    assert row["input_ids"].tolist() == [97, 10, 7, 7]


def test_gpt2_gives_the_reference_ids_by_name_folder_file_and_object(tmp_path):
    reference = download("openai-community/gpt2")
    expected = [[*reference(text)["input_ids"], 50256] for text in TEXTS]
    assert (
        tokens(shardfmt.convert(TABLE, tmp_path / "name", tokenizer="openai-community/gpt2"))
        == expected
    )

    reference.backend_tokenizer.enable_truncation(5)
    assert tokens(shardfmt.convert(TABLE, tmp_path / "object", tokenizer=reference)) == expected
    for place in ("a", "b"):
        reference.save_pretrained(tmp_path / place / "gpt2")
        data = shardfmt.convert(
            TABLE, tmp_path / place / "out", tokenizer=tmp_path / place / "gpt2"
        )
        assert tokens(data) == expected
    assert contents(tmp_path / "a/out") == contents(tmp_path / "b/out")

    file = tmp_path / "a/gpt2/tokenizer.json"
    with pytest.raises(UsageError, match="has no end token"):
        shardfmt.convert(TABLE, tmp_path / "file", tokenizer=file)
    data = shardfmt.convert(TABLE, tmp_path / "file", tokenizer=file, eos_token="<|endoftext|>")
    assert tokens(data) == expected


def test_a_tokeniser_that_ends_texts_itself_gets_no_second_end_token(tmp_path):
    reference = download("google-bert/bert-base-cased")
    data = shardfmt.convert(TABLE, tmp_path, tokenizer=reference)
    assert tokens(data) == reference(TEXTS)["input_ids"]
    facts = data._reader.manifest.tokenizer
    assert (facts.eos_id, facts.pad_id) == (reference.sep_token_id, reference.pad_token_id)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"text_field": "body"}, InputError, "'body' is missing.*one of 'text', 'n'"),
        ({"eos_token": "<end>"}, UsageError, "not a token of bytes"),
        ({"pad_token": 258}, UsageError, "an id below 258"),
        ({"tokenizer": None, "text_field": "text"}, UsageError, "Pass --tokenizer"),
        ({"tokenizer": "./no/such/folder"}, UsageError, "Cannot load the tokeniser"),
    ],
)
def test_bad_options_are_named(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        shardfmt.convert(TABLE, tmp_path, **{"tokenizer": "bytes", **options})


def test_tokens_that_are_there_already_are_not_replaced(tmp_path):
    with pytest.raises(InputError, match="a column 'input_ids' already"):
        shardfmt.convert(pa.table({"text": ["a"], "input_ids": [[1]]}), tmp_path, tokenizer="bytes")
