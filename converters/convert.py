"""`convert`: a dataset from files, tables, builders and Hugging Face's datasets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import pyarrow as pa

from shardfmt.converters.files.inputs import WHOLE
from shardfmt.converters.options import Options
from shardfmt.converters.run.job import Job
from shardfmt.storage import Location
from shardfmt.write.shards import SHARD_SIZE


def convert(
    source: Any,
    out: Location,
    *,
    tokenizer: Any = None,
    text_field: str | Sequence[str] | None = None,
    keep_text: bool = False,
    eos_token: str | int | None = None,
    pad_token: str | int | None = None,
    add_bos: bool | None = None,
    add_eos: bool | None = None,
    chat_field: str | Sequence[str] | None = None,
    prompt_field: str | Sequence[str] | None = None,
    completion_field: str | Sequence[str] | None = None,
    chat_template: Location | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    train_on: str = "assistant",
    format: str | None = None,
    header: bool | None = None,
    column_names: Iterable[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    text_unit: str | None = None,
    token_type: str | None = None,
    skip_bad_rows: bool = False,
    id_fields: Iterable[str] | None = None,
    filter: Callable[[dict[str, Any]], object] | str | None = None,
    map: Callable[[dict[str, Any]], Mapping[str, Any]] | str | None = None,
    columns: Iterable[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    validation: float | None = None,
    deduplicate: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    shard_size: int | str = SHARD_SIZE,
    compression: str = "zstd",
    version: str | int | None = None,
    append: bool = False,
    overwrite: bool = False,
    fingerprint: str | int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Any:
    """Convert data to a dataset, and open it. With splits, give a dict of datasets by name.

    Any number of processes may make the same call. They share the work, and all return once it is
    committed. A rerun keeps what an earlier run has finished.

    It ends with an account of what will be trained on. What needs attention comes as a warning,
    and the whole goes to the logger "shardfmt.convert", at the level INFO.

    Args:
        source: A file, folder, glob, URL or Arrow table, or a list of these; a `Builder` or its
            file; a Hugging Face dataset or builder; a shardfmt dataset, a view of one, or its
            folder; or a dict of sources by split.
        out: The dataset's folder or URL. It must be empty, unless an option says what to do.
        tokenizer: "bytes", or a Hugging Face name, folder or tokeniser. It replaces the text with
            a column `input_ids`, which ends in the end token.
        text_field: The field to tokenise; "text" by default. Of several fields, each gets a column
            of its own, such as `question_ids`, and may hold a list of texts.
        keep_text: Store the text beside its tokens.
        eos_token: The end token's text or id, in place of the tokeniser's own. Without a tokeniser,
            the id that ends the samples of data that is tokenised already.
        pad_token: The pad token's text or id. By default the tokeniser's own, else the end token.
            Without a tokeniser, an id.
        add_bos: Start each sample with one start token, or add none. By default the tokeniser or
            the template decides.
        add_eos: End each text, and a last reply that has no stop token, with one trained end
            token, or add none. By default texts get one.
        chat_field: Tokenise this field's turns as a chat, in place of a text. Of several fields,
            each gets a column of its own, with its own mask.
        prompt_field: The text or turns that come before the completion, and are not trained on.
            Several fields make one prompt. "instruction" with "output" reads Alpaca records.
        completion_field: The text or turns to train on. Of several fields, such as "chosen" and
            "rejected", each gets a column of its own, which starts with the prompt.
        chat_template: A Jinja file, "chatml", or "tokenizer" for the tokeniser's own, which chats
            get by default. If it is given, a prompt and a completion that are plain texts become
            the user's turn and the assistant's.
        chat_template_kwargs: Variables for the template, as a dict or JSON. A record's own come
            first.
        train_on: The tokens of a chat or a completion that get labels: "assistant" or "all".
        format: Read the files as this, such as "csv", whatever they seem to be.
        header: Whether a CSV file's first row names its columns.
        column_names: Names for a CSV file's columns.
        delimiter: The character between a CSV file's cells.
        encoding: That of text files which are not UTF-8.
        text_unit: What makes a sample of a text file: a "line", a "paragraph" or the "file".
        token_type: The type of the numbers in token files that have no header, such as "uint16".
        skip_bad_rows: Set rows that cannot be converted aside in a file, and go on.
        id_fields: Take each record's id from these fields rather than from all of them.
        filter: Keep only the records for which this function is true.
        map: A function that returns a new record for each one that is kept.
        columns: Store only these, beside any tokens.
        schema: Types for some or all columns, as an Arrow schema or a dict.
        validation: Put this share of the samples, chosen by id, in a split of that name.
        deduplicate: Of samples with equal ids, keep only the first.
        workers: The number of processes; by default one a core. It does not change the output.
        executor: Run the work there instead, `workers` tasks at a time if that is given.
        shard_size: The largest size of a shard before compression.
        compression: "zstd", or "none" to spend disk space on faster reading.
        version: Add a version of this name, and keep the others.
        append: Put the newest version's samples before these.
        overwrite: Replace the dataset once the new one is whole; with `version`, only that name.
        fingerprint: A name for the version of your `filter`, `map` and builder. A rerun then
            compares it in place of their code and values, so change it whenever they change.
        progress: Called now and then with the bytes of input done and the bytes in all.
    """
    arguments = dict(locals())  # Every other parameter is an option of the same name.
    del arguments["source"], arguments["out"]
    opened = Job(source, out, Options(**arguments)).run()
    return opened.get(WHOLE, opened)
