import json
import sys

import pyarrow as pa
import pytest
import tokenizers
import transformers

import shardfmt
from shardfmt import InputError, UsageError
from shardfmt.converters.tokens import encoder
from shardfmt.format.from_python import from_records
from tests.converters.chat_styles import small_tokenizer
from tests.converters.chatting import load, tokenizer_with
from tests.support import ROOT, contents, plain, user_columns, write_jsonl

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
    with pytest.warns(UserWarning, match="unknown token.*row 3"):  # It has no emoji.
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


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_bytes_do_not_depend_on_the_fast_back_end(tmp_path, monkeypatch, name):
    reference = download(name)
    texts = [*(page.read_text("utf-8")[:3000] for page in ROOT.glob("docs/*.md")), "\x04\x06 \x1d"]
    chats = [[{"role": r, "content": text} for r in ("user", "assistant")] for text in texts]
    table = pa.table({"messages": chats})
    options = {"tokenizer": reference, "chat_field": "messages"}
    if reference.chat_template is None:
        table, options = pa.table({"text": texts}), {"tokenizer": reference}
        expected = [[*ids, 50256] for ids in reference(texts)["input_ids"]]
    else:
        expected = reference.apply_chat_template(chats, return_dict=True)["input_ids"]
    monkeypatch.setattr(encoder, "_WORTH_SHORTCUTS", 0)
    for folder in ("with", "without"):
        encoder.encoder_of.cache_clear()
        assert tokens(shardfmt.convert(table, tmp_path / folder, **options)) == expected
        monkeypatch.setitem(sys.modules, "fastokens", None)
    assert contents(tmp_path / "with") == contents(tmp_path / "without")


def test_special_tokens_go_around_every_text_even_an_empty_one(tmp_path):
    backend = tokenizers.Tokenizer.from_str(small_tokenizer("byte-level").to_str())
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    texts = ["", "", *TEXTS[:3], ""]
    data = shardfmt.convert(pa.table({"text": texts}), tmp_path, tokenizer=backend)
    assert tokens(data) == [each.ids for each in backend.encode_batch(texts)]


@pytest.mark.parametrize("layout", [shardfmt.Pack(128), shardfmt.Pad(128)])
def test_a_chats_labels_hold_its_replies_though_eos_is_pad(tmp_path, layout):
    backend = small_tokenizer("byte-level")
    turns = [{"from": who, "value": f"I am {who}"} for who in ("human", "gpt", "human", "gpt")]
    source = write_jsonl(tmp_path / "chats.jsonl", [{"conversations": turns}])
    options = {"chat_field": "conversations", "chat_template": "chatml", "eos_token": "<|im_end|>"}
    data = shardfmt.convert(source, tmp_path / "out", tokenizer=backend, **options)
    assert data.schema.field("__loss_mask__").type == pa.list_(pa.bool_())
    [row] = shardfmt.StreamingDataset(data, batch_size=1, layout=layout)
    assert row["input_ids"][-1] == backend.token_to_id("<|im_end|>")
    labels = [label for label in row["labels"].tolist() if label != -100]
    assert backend.decode(labels, skip_special_tokens=False) == "I am gpt<|im_end|>" * 2


def test_a_bad_chat_is_named_by_its_file_and_line(tmp_path):
    good = {"messages": [{"role": "assistant", "content": "Hi"}]}
    source = write_jsonl(tmp_path / "chats.jsonl", [good, good, {"messages": "Hi"}])
    options = {"tokenizer": "bytes", "chat_field": "messages", "chat_template": "chatml"}
    with pytest.raises(InputError, match=r"chats\.jsonl, line 3: 'messages' is a string"):
        shardfmt.convert(source, tmp_path / "out", **options)


@pytest.mark.parametrize("last_line", ["", "not JSON\n"])
def test_a_template_sees_a_files_own_key_order_nulls_and_numbers(tmp_path, last_line):
    tools = [{"a": 1, "b": None}, {"b": "x", "a": 2.5}, {"a": 1.0}]
    turns = [{"role": "assistant", "content": "Hi"}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns, "tools": [t]} for t in tools])
    source.write_text(source.read_text() + last_line)
    options = {"tokenizer": "bytes", "chat_field": "messages", "chat_template": "chatml"}
    data = shardfmt.convert(source, tmp_path / "out", skip_bad_rows=True, **options)
    assert [bytes(ids).decode().split("\n")[2] for ids in tokens(data)] == [*map(json.dumps, tools)]


def framed(template="<s> $A", **settings):
    """A tokeniser of whole words that puts special tokens around a text."""
    words = {word: n for n, word in enumerate(["<s>", "</s>", "?", "rain", "</", "s", ">"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **settings
    )


def encoded(tokenizer, texts, **options):
    """Each text's ids, and what was said of each row."""
    found, samples = [], from_records([{"text": text} for text in texts])
    samples = load(tokenizer=tokenizer, **options).apply(
        samples, None, lambda finding, row: found.append((row, finding.what))
    )
    return samples.field("input_ids").to_pylist(), found


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_start_and_end_tokens_are_added_once_or_never_or_counted_when_doubled(template):
    tokenizer, texts = framed(template), ["", "rain", "<s>rain</s>"]
    assert encoded(tokenizer, texts) == (
        [[0, 1], [0, 3, 1], [0, 0, 3, 1, 1]],
        [(2, "with the start token twice"), (2, "with the end token twice")],
    )
    once = [[0, 1], [0, 3, 1], [0, 3, 1]], []
    assert encoded(tokenizer, texts, add_bos=True, add_eos=True) == once
    assert encoded(framed("$A"), texts, add_bos=True, add_eos=True) == once
    assert encoded(tokenizer, texts, add_bos=False, add_eos=False) == ([[], [3], [0, 3, 1]], [])


def test_a_tokeniser_that_splits_special_tokens_gives_its_own_ids(monkeypatch):
    monkeypatch.setattr(encoder, "_WORTH_SHORTCUTS", 0)
    text, identities = "rain </s> rain", set()
    for splits in (True, False):
        in_bytes = tokenizer_with(None, split_special_tokens=splits)
        for tokenizer in (framed(split_special_tokens=splits), in_bytes):
            assert encoded(tokenizer, [text]) == ([[*tokenizer(text)["input_ids"], 1]], [])
            identities.add(load(tokenizer=tokenizer).identity)
    assert len(identities) == 4


def test_text_that_the_tokeniser_cannot_spell_is_counted():
    found = encoded(framed(), ["rain", "", "snow snow"])[1]
    assert found == [(2, "with text that became the tokeniser's unknown token")]


@pytest.mark.parametrize(
    ("options", "identity"),
    [
        ({}, "4b25f274db20bb643d4ea52c5787408d"),
        ({"chat_field": "m", "chat_template": "chatml"}, "08b8b3fe46fa8e16fdc096086aea6328"),
    ],
)
def test_the_identity_that_manifests_hold_stays_the_same(options, identity):
    assert load(tokenizer="bytes", **options).identity == identity
