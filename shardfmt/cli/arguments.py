"""Arguments that several commands share."""

from typing import Annotated

import typer

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder or URL.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Read this subfolder of DIR.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Version = Annotated[
    str | None, typer.Option(metavar="NAME", help="Read this version.  [default: the newest]")
]

Out = Annotated[
    str, typer.Option("--out", "-o", metavar="DIR", help="The new dataset's folder or URL.")
]
NewVersion = Annotated[
    str | None, typer.Option(metavar="NAME", help="Add a version of this name; keep the others.")
]
Append = Annotated[bool, typer.Option("--append", help="Add to the newest version's samples.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the dataset in DIR, once the new one is whole.")
]
