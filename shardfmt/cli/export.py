from typing import Annotated

from typer import Option

from shardfmt.cli.arguments import Folder, Split, Version
from shardfmt.cli.display import counted, progress_bar, say


def export(
    folder: Folder,
    out: Annotated[
        str, Option("--out", "-o", metavar="PATH", help="The file, or MDS folder, or its URL.")
    ],
    format: Annotated[
        str | None,
        Option(metavar="NAME", help="jsonl, parquet or mds.  [default: by the ending of PATH]"),
    ] = None,
    split: Split = None,
    version: Version = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Export this column instead of all. Can be repeated."),
    ] = None,
    ids: Annotated[bool, Option("--ids", help="Add each sample's __id__.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace PATH, once the export is whole.")
    ] = False,
    mds_python: Annotated[
        str | None,
        Option(
            metavar="PYTHON",
            envvar="SHARDFMT_MDS_PYTHON",
            help="A Python that has mosaicml-streaming.  [default: this one]",
        ),
    ] = None,
) -> None:
    """Write a dataset as JSONL, Parquet or MDS."""
    from shardfmt.converters.export.export import export as run
    from shardfmt.read.dataset import open as open_dataset
    from shardfmt.storage import open_store

    data = open_dataset(folder, split=split, version=version)
    with progress_bar("Exporting") as progress:
        run(
            data._reader,
            out,
            format=format,
            columns=column or None,
            ids=ids,
            overwrite=overwrite,
            mds_python=mds_python,
            progress=progress,
        )
    say(f"{open_store(out).location}: {counted(len(data), 'sample')}")
