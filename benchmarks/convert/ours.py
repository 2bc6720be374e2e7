"""shardfmt, at its defaults."""

import importlib
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import shardfmt

PACKAGES = ["shardfmt", "tokenizers", "fastokens", "pyarrow", "numpy"]


def records(source: str, out: str, workers: int) -> Callable[[], object]:
    _import_all(out)
    return partial(shardfmt.convert, source, out, workers=workers)


def chats(
    source: str, out: str, tokenizer: str, template: str, end: str, fast: bool
) -> Callable[[], object]:
    importlib.import_module("tokenizers")
    if fast:
        importlib.import_module("fastokens")
    else:
        sys.modules["fastokens"] = None
    _import_all(out, tokenizer="bytes", chat_field="messages", chat_template="chatml")
    options = {"chat_field": "messages", "chat_template": template, "eos_token": end}
    return partial(shardfmt.convert, source, out, tokenizer=tokenizer, workers=1, **options)


def count_records(out: str) -> int:
    return len(shardfmt.open(out))


def chat_ids(out: str) -> Iterator[Any]:
    return (sample["input_ids"] for sample in shardfmt.open(out))


def _import_all(out: str, **options: Any) -> None:
    """shardfmt imports much only when it is first used, so this converts one record."""
    source = Path(out).with_name("one.jsonl")
    source.write_text('{"messages": [{"role": "assistant", "content": "Hello"}]}\n')
    shardfmt.convert(source, out, workers=1, **options)
    shutil.rmtree(out)
