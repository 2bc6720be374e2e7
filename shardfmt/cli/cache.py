import json
from typing import Annotated

from typer import Option

from shardfmt.cli.arguments import AsJson
from shardfmt.cli.display import counted, say, say_table, size


def cache(
    directory: Annotated[
        str | None, Option("--dir", metavar="DIR", help="A cache other than the default one.")
    ] = None,
    clear: Annotated[
        bool, Option("--clear", help="Delete what it holds, and no other file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear the cache of downloaded data.

    It may be cleared while jobs are running.
    """
    from shardfmt.storage.cache import Cache

    chosen = Cache(directory)
    if clear:
        before = sum(taken for _, taken, _ in chosen._entries())
        chosen._clear()
        if not as_json:
            say(f"Cleared {size(before)}.")
    sizes = [taken for _, taken, _ in chosen._entries()]
    if as_json:
        print(
            json.dumps(
                {"directory": str(chosen.directory), "bytes": sum(sizes), "files": len(sizes)}
            )
        )
    else:
        say_table(
            [
                ("Folder", str(chosen.directory)),
                ("Holds", f"{size(sum(sizes))} in {counted(len(sizes), 'file')}"),
            ]
        )
