from typing import Annotated

from typer import Argument, Option

from shardfmt.cli.arguments import Append, NewVersion, Out, Overwrite
from shardfmt.cli.display import counted, progress_bar, say, size


def convert(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...", help="JSONL, Parquet or Arrow files, folders, globs or URLs."
        ),
    ],
    out: Out,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="A Hugging Face name or folder, or the built-in 'bytes'."),
    ] = None,
    text_field: Annotated[
        str | None, Option(metavar="FIELD", help="The field to tokenise.  [default: text]")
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
    id_field: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="Take ids from this field instead of all. Can be repeated."),
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Processes to use.  [default: one a core]")
    ] = None,
    shard_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The largest shard, before compression.  [default: 128MiB]"),
    ] = None,
    version: NewVersion = None,
    append: Append = False,
    overwrite: Overwrite = False,
) -> None:
    """Convert files to a dataset, tokenising them if asked."""
    from shardfmt.converters.convert import convert as run
    from shardfmt.write.shards import SHARD_SIZE

    with progress_bar("Converting") as progress:
        data = run(
            sources,
            out,
            tokenizer=tokenizer,
            text_field=text_field,
            keep_text=keep_text,
            eos_token=_token(eos_token),
            pad_token=_token(pad_token),
            id_fields=id_field or None,
            workers=workers,
            shard_size=shard_size or SHARD_SIZE,
            version=version,
            append=append,
            overwrite=overwrite,
            progress=progress,
        )
    manifest = data._reader.manifest
    parts = [counted(len(data), "sample")]
    if manifest.tokenizer and (tokens := manifest.lists.get(manifest.tokenizer.column)):
        parts.append(counted(tokens.tokens, "token"))
    stored = size(sum(shard.size for shard in manifest.shards))
    parts.append(f"{stored} in {counted(len(manifest.shards), 'shard')}")
    say(f"{data._reader.store.location}: {', '.join(parts)}")


def _token(text: str | None) -> str | int | None:
    return int(text) if text and text.isascii() and text.isdigit() else text
