"""Several fields tokenised in one call."""

import logging
import warnings

import pyarrow as pa
import pytest
import transformers

import shardfmt
from shardfmt.errors import InputError, StorageError
from tests.converters.chatting import MASK, chat
from tests.converters.test_tokenize import download
from tests.support import cli, write_jsonl

RETRIEVAL = {"tokenizer": "bytes", "text_field": ["question", "documents"], "workers": 1}
CHATS = {"tokenizer": "bytes", "chat_template": "chatml", "workers": 1}
QUESTIONS = [
    {"question": "a?", "documents": ["bc", ""], "n": 0},
    {"question": "d", "documents": [], "n": 1},
]
PREFERENCES = [{"chosen": chat("Q", "Yes"), "rejected": chat("Q", "No", "R", "So")}]


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def lists(values):
    return [list(map(int, each)) for each in values]


def test_each_field_gets_a_column_and_a_list_of_texts_stays_a_list(tmp_path):
    data = shardfmt.convert(pa.Table.from_pylist(QUESTIONS), tmp_path, **RETRIEVAL)
    assert data.schema.names == ["n", "question_ids", "documents_ids"]
    assert lists(sample["question_ids"] for sample in data) == [[97, 63, 256], [100, 256]]
    assert [lists(sample["documents_ids"]) for sample in data] == [[[98, 99, 256], [256]], []]
    assert data._reader.manifest.tokenizer.columns == ("question_ids", "documents_ids")


def test_a_question_and_its_documents_get_berts_own_ids(tmp_path):
    bert = download("google-bert/bert-base-uncased")
    record = {"question": "Who is Zoë?", "documents": ["An engineer.", "", "Unbelievable!"]}
    [sample] = shardfmt.convert(
        pa.Table.from_pylist([record]), tmp_path, **RETRIEVAL | {"tokenizer": bert}
    )
    assert sample["question_ids"].tolist() == bert(record["question"])["input_ids"]
    assert lists(sample["documents_ids"]) == bert(record["documents"])["input_ids"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("MBart50Tokenizer", ["source", "translated"]),
        ("MBartTokenizer", ["target", "source"]),
    ],
)
def test_a_translation_gets_the_special_tokens_of_its_language(tmp_path, kind, fields):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "a", "b"]
    english, french, german = "en_XX", "fr_XX", "de_DE"
    tokenizer = getattr(transformers, kind)(
        vocab=[(piece, 0.0) for piece in pieces], src_lang=english, tgt_lang=french
    )
    [target] = set(fields) - {"source"}
    table = pa.table({"source": ["a b"], target: ["ba"]})
    options = {"tokenizer": tokenizer, "text_field": fields, "workers": 1}
    [sample] = shardfmt.convert(table, tmp_path, **options)
    theirs = tokenizer("a b", text_target="ba")
    assert tokenizer.convert_tokens_to_ids(french) in set(theirs["labels"]) - {*theirs["input_ids"]}
    assert sample["source_ids"].tolist() == theirs["input_ids"]
    assert sample[f"{target}_ids"].tolist() == theirs["labels"]
    tokenizer.tgt_lang = german
    with pytest.raises(StorageError, match="the tokeniser or its options"):
        shardfmt.convert(table, tmp_path, **options)


def test_each_chat_gets_what_it_gets_alone_with_its_own_mask(tmp_path):
    source, fields = write_jsonl(tmp_path / "a.jsonl", PREFERENCES), ["chosen", "rejected"]
    [both] = shardfmt.convert(source, tmp_path / "both", chat_field=fields, **CHATS)
    for field in fields:
        [alone] = shardfmt.convert(source, tmp_path / field, chat_field=[field], **CHATS)
        assert both[f"{field}_ids"].tolist() == alone["input_ids"].tolist()
        assert both[f"__{field}_loss_mask__"].tolist() == alone[MASK].tolist()
    assert not both.keys() & {*fields, "input_ids", MASK}


def test_columns_schema_and_keep_text_know_the_new_columns(tmp_path):
    options = {"columns": ["question_ids"], "schema": {"question_ids": "list<int32>"}}
    table = pa.Table.from_pylist(QUESTIONS)
    data = shardfmt.convert(table, tmp_path, keep_text=True, **options, **RETRIEVAL)
    assert set(data.schema.names) == {"question", "documents", "question_ids", "documents_ids"}
    assert data[0]["question_ids"].dtype == "int32"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"documents": None}, "line 3: 'documents' is missing or null"),
        ({"documents": "text"}, "line 3: 'documents' is not a list"),
        ({"documents": ["a", None]}, "line 3: an item of 'documents' is missing or null"),
        ({"documents": ["a", 1]}, "line 3: an item of 'documents' is of type int"),
        ({"documents": [{"text": "a"}]}, "line 3: an item .* Take out its 'text' with --map"),
        ({"question": ["a"]}, "line 3: 'question' is of type list.* in every record"),
        ({"question_ids": [1]}, "there is a column 'question_ids' already"),
    ],
)
def test_a_bad_record_is_named(tmp_path, bad, message):
    source = write_jsonl(tmp_path / "a.jsonl", [*QUESTIONS, QUESTIONS[0] | bad])
    with pytest.raises(InputError, match=message):
        shardfmt.convert(source, tmp_path / "out", **RETRIEVAL)


@pytest.mark.parametrize("unit_size", [1, 2**20])
def test_a_field_that_is_a_list_in_only_some_files_is_refused(tmp_path, monkeypatch, unit_size):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", unit_size)
    sources = [
        write_jsonl(tmp_path / "a.jsonl", QUESTIONS[:1]),
        write_jsonl(tmp_path / "b.jsonl", [{"question": "a", "documents": "b"}]),
    ]
    with pytest.raises(InputError, match="'documents' is a text in some records and a list in"):
        shardfmt.convert(sources, tmp_path / "out", **RETRIEVAL)


def test_a_rerun_knows_its_fields_and_an_append_keeps_the_columns(tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", QUESTIONS), tmp_path / "out"
    first = shardfmt.convert(source, out, **RETRIEVAL)
    assert shardfmt.convert(source, out, **RETRIEVAL).fingerprint == first.fingerprint
    for other in ({"text_field": "question"}, {"text_field": ["documents", "question"]}):
        with pytest.raises(StorageError, match="the tokeniser or its options"):
            shardfmt.convert(source, out, **RETRIEVAL | other)
    more = write_jsonl(tmp_path / "b.jsonl", [{"question": "e", "documents": []}])
    data = shardfmt.convert(more, out, append=True, **RETRIEVAL)
    assert [len(sample["documents_ids"]) for sample in data] == [2, 0, 0]
    assert data._reader.manifest.tokenizer == first._reader.manifest.tokenizer


def test_the_account_counts_each_column_without_the_duplicates(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    table = pa.Table.from_pylist(QUESTIONS * 2)
    shardfmt.convert(table, tmp_path / "texts", deduplicate=True, **RETRIEVAL)
    assert "2 samples, 9 tokens (5 in question_ids, 4 in documents_ids), " in caplog.text
    assert "trained" not in caplog.text
    table = pa.table({"prompt": ["Q?"] * 2, "chosen": ["Yes"] * 2, "rejected": ["No"] * 2})
    fields = {"prompt_field": "prompt", "completion_field": ["chosen", "rejected"]}
    shardfmt.convert(table, tmp_path / "pairs", tokenizer="bytes", deduplicate=True, **fields)
    assert "11 tokens (6 in chosen_ids, 5 in rejected_ids), 7 of them trained on" in caplog.text


def test_the_commands_convert_and_decode_several_fields(tmp_path):
    records = [{"prompt": "Q?", "chosen": "Yes", "rejected": "No"}]
    source, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "pairs"
    fields = ["--prompt-field=prompt", "--completion-field=chosen", "--completion-field=rejected"]
    cli("convert", source, "--out", out, "--tokenizer=bytes", "--workers=1", *fields)
    assert cli("cat", out, "--decode").stdout.splitlines()[1:] == [
        "-- chosen_ids: 6 tokens, 4 trained",
        "Q?\u27e6Yes<eos>\u27e7",
        "-- rejected_ids: 5 tokens, 3 trained",
        "Q?\u27e6No<eos>\u27e7",
    ]
    shardfmt.convert(pa.Table.from_pylist(QUESTIONS), tmp_path / "texts", **RETRIEVAL)
    assert cli("cat", tmp_path / "texts", "--decode", "-n", "1").stdout.splitlines()[1:] == [
        *("-- question_ids: 3 tokens", "a?<eos>"),
        *("-- documents_ids[0]: 3 tokens", "bc<eos>", "-- documents_ids[1]: 1 token", "<eos>"),
    ]
