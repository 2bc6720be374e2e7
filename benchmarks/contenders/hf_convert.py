"""`datasets.map` with `apply_chat_template`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from transformers import PreTrainedTokenizerFast

from benchmarks.harness.inputs import END, Chats, one_chat

# Batches save calls. The default of 1,000 such chats would take gigabytes, and is no faster.
_BATCH_SIZE = 16


def chats(source: Chats, out: Path) -> Callable[[], object]:
    datasets.disable_progress_bars()
    loaded = PreTrainedTokenizerFast(
        tokenizer_file=str(source.tokenizer),
        eos_token=END,
        chat_template=source.template.read_text(),
    )

    def tokenise(batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": loaded.apply_chat_template(batch["messages"], return_dict=False)}

    def convert(file: Path, folder: Path) -> object:
        return datasets.Dataset.from_json(str(file), cache_dir=str(folder)).map(
            tokenise,
            batched=True,
            batch_size=_BATCH_SIZE,
            remove_columns="messages",
            cache_file_name=f"{folder}/tokens.arrow",
            new_fingerprint="tokens",  # Or it would hash the tokeniser.
        )

    convert(one_chat(out.parent), out.with_name("one"))
    return partial(convert, source.file, out)


def chat_ids(out: Path) -> Iterator[Any]:
    column = datasets.Dataset.from_file(f"{out}/tokens.arrow").data.column("input_ids")
    return (ids.values.to_numpy() for ids in column)
