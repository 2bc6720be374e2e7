"""`convert`: a dataset from files."""

import multiprocessing
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import pyarrow as pa

from shardfmt import options
from shardfmt.converters import pool
from shardfmt.converters.discover import find_sources
from shardfmt.converters.tokenize import load_tokenizer
from shardfmt.converters.units import Converted, Task, cut_units
from shardfmt.errors import InputError, UsageError
from shardfmt.format.types import unify
from shardfmt.read.dataset import Dataset
from shardfmt.read.dataset import open as open_dataset
from shardfmt.storage import Location, open_store
from shardfmt.write.output import Intent, Output
from shardfmt.write.samples import id_field_names
from shardfmt.write.shards import SHARD_SIZE, shard_size_of


def convert(
    source: Any,
    out: Location,
    *,
    tokenizer: Any = None,
    text_field: str | None = None,
    keep_text: bool = False,
    eos_token: str | int | None = None,
    pad_token: str | int | None = None,
    id_fields: Iterable[str] | None = None,
    workers: int | None = None,
    shard_size: int | str = SHARD_SIZE,
    version: str | int | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Dataset:
    """Convert JSONL, Parquet or Arrow data to a dataset, and open it.

    Args:
        source: A file, folder, glob, URL or Arrow table, or a list of these.
        out: The dataset's folder or URL. It must be empty, unless an option says what to do.
        tokenizer: "bytes", or a Hugging Face name, folder or tokeniser. It replaces the text with
            a column `input_ids`, which ends in the end token.
        text_field: The field to tokenise; "text" by default.
        keep_text: Store the text beside its tokens.
        eos_token: The end token's text or id, in place of the tokeniser's own.
        pad_token: The pad token's text or id. By default the tokeniser's own, else the end token.
        id_fields: Take each record's id from these fields rather than from all of them.
        workers: The number of processes; by default one a core. It does not change the output.
        shard_size: The largest size of a shard before compression.
        version: Add a version of this name, and keep the others.
        append: Put the newest version's samples before these.
        overwrite: Replace the dataset once the new one is whole; with `version`, only that name.
        progress: Called now and then with the bytes of input done and the bytes in all.
    """
    if tokenizer is None and (keep_text or {text_field, eos_token, pad_token} != {None}):
        raise UsageError(
            "The text field, keep_text and the end and pad tokens apply only when tokenising. "
            "Pass --tokenizer (tokenizer=) too, or leave them out."
        )
    workers = pool.cores() if workers is None else options.whole("workers", workers)
    if multiprocessing.current_process().daemon:  # Such a process may not have children.
        workers = 1
    store = open_store(out)
    sources = find_sources(source, store)
    output = Output(store, Intent.of(version, append, overwrite))
    tokenizing = None
    if tokenizer is not None:
        text_field = "text" if text_field is None else text_field
        tokenizing = load_tokenizer(tokenizer, eos_token, pad_token, text_field, keep_text)
    size = shard_size_of(shard_size)
    task = Task(output.target, size, id_field_names(id_fields), tokenizing)

    advance = _meter(sum(each.size for each in sources), progress)
    made_with = {"text_field": text_field, "id_fields": task.id_fields}
    results = pool.run_units(task, list(cut_units(sources)), workers, advance)
    with output.aborting_on_error(), closing(results):
        output.finish(
            _collect(results, output), made_with, tokenizing.facts if tokenizing else None
        )
    return open_dataset(out, version=version)


def _collect(results: Iterable[Converted], output: Output) -> pa.StructType:
    """Hand the units' shards to `output`, and return the type of all their samples."""
    kind = pa.struct([])
    for converted in results:
        try:
            kind = unify(kind, converted.kind, exact=False)
        except InputError as error:
            raise InputError(f"{converted.source} or a file after it: {error}") from None
        for shard in converted.shards:
            output.add(shard)
    return kind


def _meter(total: int, progress: Callable[[int, int], None] | None) -> Callable[[float], None]:
    done = 0.0

    def advance(size: float) -> None:
        nonlocal done
        done += size
        if progress:
            progress(min(total, round(done)), total)

    advance(0)
    return advance
