"""Arguments that several commands share."""

from typing import Annotated

import typer

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder or URL.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Read this subfolder of DIR.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
