"""shardfmt's `convert`, at its defaults. This too uses only the public API."""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import shardfmt
from benchmarks.harness.inputs import END, Chats, one_chat


def records(source: Path, out: Path, workers: int = 1, **options: Any) -> Callable[[], object]:
    _import_all(out)
    return partial(shardfmt.convert, source, out, workers=workers, **options)


def chats(source: Chats, out: Path, fast: bool) -> Callable[[], object]:
    importlib.import_module("tokenizers")
    if fast:
        importlib.import_module("fastokens")
    else:
        sys.modules["fastokens"] = None
    _import_all(out, tokenizer="bytes", chat_field="messages", chat_template="chatml")
    options = {"chat_field": "messages", "chat_template": source.template, "eos_token": END}
    tokenizer = str(source.tokenizer)
    return partial(shardfmt.convert, source.file, out, tokenizer=tokenizer, workers=1, **options)


def count_records(out: Path) -> int:
    return len(shardfmt.open(out))


def chat_ids(out: Path) -> Iterator[Any]:
    return (sample["input_ids"] for sample in shardfmt.open(out))


def _import_all(out: Path, **options: Any) -> None:
    shardfmt.convert(one_chat(out.parent), out.with_name("one"), workers=1, **options)
