"""`shardfmt convert`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Argument, Option

from shardfmt.cli.arguments import Append, NewVersion, Out, Overwrite
from shardfmt.cli.display import progress_bar, say
from shardfmt.converters.formats import REGISTRY
from shardfmt.errors import StorageError, UsageError


def convert(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Files, folders, globs, URLs, - for input, or a builder's .py.",
        ),
    ],
    out: Out,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="A Hugging Face name or folder, or the built-in 'bytes'."),
    ] = None,
    text_field: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="The field to tokenise. Can be repeated.  [default: text]"),
    ] = None,
    keep_text: Annotated[
        bool, Option("--keep-text", help="Store the text beside its tokens.")
    ] = False,
    eos_token: Annotated[
        str | None, Option(metavar="TOKEN", help="The token that ends each document: text or id.")
    ] = None,
    pad_token: Annotated[
        str | None, Option(metavar="TOKEN", help="The token to pad with: text or id.")
    ] = None,
    add_bos: Annotated[
        bool | None,
        Option(
            "--add-bos/--no-add-bos",
            help="Start each sample with one start token, or add none.  "
            "[default: as the tokeniser or template does]",
        ),
    ] = None,
    add_eos: Annotated[
        bool | None,
        Option(
            "--add-eos/--no-add-eos",
            help="End each text, or a last reply that has no stop token, with one trained end "
            "token; or add none.  [default: texts get one]",
        ),
    ] = None,
    chat_field: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="Tokenise this field's turns as a chat. Can be repeated."),
    ] = None,
    prompt_field: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="The text or turns before the completion. Can be repeated."),
    ] = None,
    completion_field: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="The text or turns to train on. Can be repeated."),
    ] = None,
    chat_template: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A Jinja file, 'chatml', or 'tokenizer' for its own, which chats get by default. "
            "If given, it also writes plain prompts and completions.",
        ),
    ] = None,
    chat_template_kwargs: Annotated[
        str | None,
        Option(
            metavar="JSON",
            help="""Variables for the chat template, such as '{"enable_thinking": false}'. """
            "A record's own come first.",
        ),
    ] = None,
    train_on: Annotated[
        str, Option(metavar="WHAT", help="The tokens of a chat that get labels: assistant or all.")
    ] = "assistant",
    format: Annotated[
        str | None,
        Option(metavar="NAME", help=f"One of {', '.join(REGISTRY)}."),
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a CSV file's first row is names.")
    ] = None,
    column_names: Annotated[
        str | None, Option(metavar="A,B,...", help="Names for the columns of a CSV file.")
    ] = None,
    delimiter: Annotated[
        str | None, Option(metavar="CHAR", help="What separates a CSV file's cells, or 'tab'.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of text files.  [default: utf-8]")
    ] = None,
    text_unit: Annotated[
        str | None,
        Option(metavar="UNIT", help="A text file's sample: line (default), paragraph or file."),
    ] = None,
    token_type: Annotated[
        str | None,
        Option(metavar="TYPE", help="The numbers in a token file with no header, such as uint16."),
    ] = None,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Set bad rows aside in a file, and go on.")
    ] = False,
    id_field: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="Take ids from this field instead of all. Can be repeated."),
    ] = None,
    filter: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Keep the records for which this is true.")
    ] = None,
    map: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="A function that returns each new record.")
    ] = None,
    columns: Annotated[
        str | None, Option(metavar="A,B,...", help="Store only these, beside any tokens.")
    ] = None,
    schema: Annotated[
        str | None, Option(metavar="A=TYPE,...", help="Types for columns, such as n=int32.")
    ] = None,
    validation: Annotated[
        float | None, Option(metavar="SHARE", help="Hold out this share of the samples, by id.")
    ] = None,
    deduplicate: Annotated[
        bool, Option("--deduplicate", help="Of samples with equal ids, keep only the first.")
    ] = False,
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the cluster of this Dask scheduler.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Processes to use.  [default: one a core]")
    ] = None,
    shard_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The largest shard, before compression.  [default: 128MiB]"),
    ] = None,
    compression: Annotated[
        str | None,
        Option(metavar="NAME", help="zstd, or none for faster reading.  [default: zstd]"),
    ] = None,
    version: NewVersion = None,
    append: Append = False,
    overwrite: Overwrite = False,
    fingerprint: Annotated[
        str | None,
        Option(metavar="NAME", help="Your code's version, which a rerun compares in its place."),
    ] = None,
) -> None:
    """Convert files to a dataset, tokenising them if asked."""
    options = _as_arguments(locals())
    from shardfmt.converters.convert import convert as run
    from shardfmt.converters.run.account import LOG
    from shardfmt.converters.user_code import parse_reference

    in_bytes = not any(parse_reference(source) for source in sources)
    with (
        _executor(dask) as executor,
        progress_bar("Converting", in_bytes) as show,
        _kept_messages(LOG) as account,
    ):
        run(sources, out, **options, executor=executor, progress=show)
    for line in account:
        say(line)


def _as_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the function's arguments. Most are the same in both."""
    parsers: dict[str, Callable[[str], Any]] = {
        "eos_token": _token,
        "pad_token": _token,
        "column_names": lambda text: text.split(","),
        "columns": lambda text: text.split(","),
        "schema": _types,
    }
    return {
        "id_fields" if name == "id_field" else name: parsers[name](value)
        if name in parsers
        else value
        for name, value in flags.items()
        if value not in (None, []) and name not in ("sources", "out", "dask")
    }


@contextmanager
def _kept_messages(log: logging.Logger) -> Iterator[list[str]]:
    """What is logged meanwhile, to be printed once the progress bar has gone."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    log.setLevel(logging.INFO)
    log.addFilter(keep)
    try:
        yield messages
    finally:
        log.removeFilter(keep)


@contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--dask needs Dask.\nRun `pip install 'dask[distributed]'`.") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield client.get_executor()


def _types(text: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in text.split(",")]
    if not all(name for name, _, _ in pairs):
        raise UsageError(
            f"--schema takes NAME=TYPE,..., such as n=int32,v=list<float32>, not {text!r}."
        )
    return {name: kind.strip() for name, _, kind in pairs}


def _token(text: str) -> str | int:
    return int(text) if text.isascii() and text.isdigit() else text
