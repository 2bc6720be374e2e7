"""The calls of `convert` that release 0.1.0 made the datasets in `made/` with.

A rerun compares the bytecode of these functions, so do not change any. Each call runs in a copy of
the folder `inputs/`.
"""

import argparse
import functools
import re

import pyarrow as pa
import tokenizers

import shardfmt
from shardfmt import Pack, real_mask, versions

ARGUMENTS = argparse.Namespace(length=3, rank=0)
WORDS, SPACES = {"one", "two"}, re.compile(r"\s+")


def cut(record, length=9):
    return {"text": record["text"][:length]}


def cut_as_told(record, arguments):
    return cut(record, arguments.length)


def is_known(record):
    return SPACES.split(record["text"])[0] in WORDS


def names_shardfmt(record):
    ours = [shardfmt.open, shardfmt.InputError, Pack, real_mask, versions]
    return record | {"names": len(ours)}


class Suffix:
    def __init__(self, text):
        self.text = text

    def __call__(self, record):
        return {"text": record["text"] + self.text}


class Numbers(shardfmt.Builder):
    splits = ("train", "test")

    def units(self, split):
        return [0, 10] if split == "train" else [20]

    def generate(self, first):
        return ({"n": n} for n in range(first, first + 3))


class Lines(shardfmt.Builder):
    def __init__(self):
        self.folder = "mds"

    def units(self, split):
        return ["a.txt"]

    def generate(self, path):
        with open(path) as lines:
            yield from ({"line": line} for line in lines)


def _looking_up():
    other = shardfmt.open("../made/table")
    return lambda record: record | {"other": other[0]["n"]}


def _rows():
    import datasets

    return datasets.Dataset.from_dict({"n": [1, 2, 3]})


def _stream():
    return _rows().to_iterable_dataset(num_shards=2)


def _loaded():
    return {"tokenizer": tokenizers.Tokenizer.from_file("tokenizer.json"), "eos_token": "</s>"}


CHAT = {"chat_field": "messages", "chat_template": "chatml"}
FILES = ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.tsv", "a.txt", "a.parquet", "a.arrow"]
CSV = {"format": "csv", "delimiter": ";", "encoding": "cp1252", "header": False}

# Each gives the calls that make one dataset, as pairs of a source and its options.
CALLS = {
    **{name.replace(".", "-"): lambda name=name: [(name, {})] for name in [*FILES, "a.tar", "mds"]},
    "several": lambda: [(["a.jsonl", "a.parquet"], {"shard_size": "1MiB"})],
    "table": lambda: [(pa.table({"n": [1, 2]}), {})],
    "csv-options": lambda: [("latin.dat", CSV | {"column_names": ["n", "text"]})],
    "paragraphs": lambda: [("a.txt", {"text_unit": "paragraph"})],
    "bad-rows": lambda: [("bad.jsonl", {"skip_bad_rows": True})],
    "schema": lambda: [("a.jsonl", {"schema": {"n": "int16"}, "columns": ["n"]})],
    "dedupe": lambda: [("a.jsonl", {"deduplicate": True, "id_fields": ["text"]})],
    "splits": lambda: [({"train": "a.jsonl", "test": "a.csv"}, {})],
    "validation": lambda: [("a.jsonl", {"validation": 0.5})],
    "append": lambda: [("a.jsonl", {}), ("a.json", {"append": True})],
    "versions": lambda: [
        ("a.jsonl", {"version": "first"}),
        ("a.json", {"version": 2, "append": True}),
    ],
    "text-bytes": lambda: [("a.jsonl", {"tokenizer": "bytes", "keep_text": True, "pad_token": 0})],
    "text-file": lambda: [("a.jsonl", {"tokenizer": "tokenizer.json", "eos_token": "</s>"})],
    "text-loaded": lambda: [("a.jsonl", _loaded() | {"text_field": "text"})],
    "chat-bytes": lambda: [("chats.jsonl", CHAT | {"tokenizer": "bytes"})],
    "chat-loaded": lambda: [("chats.jsonl", CHAT | _loaded())],
    "chat-all": lambda: [
        ("chats.jsonl", CHAT | _loaded() | {"chat_template": "turns.jinja", "train_on": "all"})
    ],
    "code-functions": lambda: [("a.jsonl", {"filter": is_known, "map": cut})],
    "code-object": lambda: [("a.jsonl", {"map": Suffix("!")})],
    "code-partial": lambda: [("a.jsonl", {"map": functools.partial(cut, length=2)})],
    "code-argument": lambda: [("a.jsonl", {"map": lambda r: cut(r, ARGUMENTS.length)})],
    "code-ours": lambda: [("a.jsonl", {"map": names_shardfmt})],
    "code-script": lambda: [("a.jsonl", {"map": "script.py:upper"})],
    "code-builder": lambda: [(Numbers(), {})],
    "code-builder-files": lambda: [(Lines(), {})],
    "code-arguments": lambda: [("a.jsonl", {"map": lambda r: cut_as_told(r, ARGUMENTS)})],
    "code-wrapper": lambda: [
        ("a.jsonl", {"map": functools.update_wrapper(functools.partial(cut, length=7), cut)})
    ],
    "code-dataset": lambda: [("a.jsonl", {"map": _looking_up()})],
    "datasets-rows": lambda: [(_rows(), {})],
    "datasets-stream": lambda: [(_stream(), {})],
}
