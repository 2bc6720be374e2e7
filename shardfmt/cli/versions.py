"""The commands that list, join and remove versions."""

import json
from typing import Annotated

from typer import Argument, Option

from shardfmt.cli.arguments import Append, AsJson, Folder, NewVersion, Out, Overwrite, Split
from shardfmt.cli.display import counted, say, say_table, size


def versions(folder: Folder, split: Split = None, as_json: AsJson = False) -> None:
    """List a dataset's versions, oldest first."""
    from shardfmt.read.opening import versions as list_versions

    found = list_versions(folder, split=split)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    say_table(
        [
            (
                v["version"],
                f"{v['fingerprint']}  {counted(v['samples'], 'sample')}, {size(v['bytes'])}",
            )
            for v in found
        ]
    )


def merge(
    sources: Annotated[list[str], Argument(metavar="DIR...", help="The datasets, in order.")],
    out: Out,
    version: NewVersion = None,
    append: Append = False,
    overwrite: Overwrite = False,
) -> None:
    """Join datasets by copying their shards, without decoding them."""
    from shardfmt.write.merge import merge as run

    data = run(sources, out, version=version, append=append, overwrite=overwrite)
    say(f"{data._reader.store.location}: {counted(len(data), 'sample')}")


def gc(
    folder: Folder,
    keep: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep the N newest versions.  [default: all]")
    ] = None,
    pin: Annotated[
        list[str] | None, Option(metavar="VERSION", help="Keep this one too. Can be repeated.")
    ] = None,
    grace_hours: Annotated[
        float, Option(min=0, metavar="HOURS", help="A writer silent for this long counts as dead.")
    ] = 24,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would go.")] = False,
    split: Split = None,
    as_json: AsJson = False,
) -> None:
    """Delete old versions, and files that nothing needs."""
    from shardfmt.write.gc import gc as run

    gone = run(
        folder, split=split, keep=keep, pin=pin or (), grace_hours=grace_hours, dry_run=dry_run
    )
    if as_json:
        print(json.dumps(gone, indent=2))
        return
    named = f" ({', '.join(gone['versions'])})" if gone["versions"] else ""
    say(
        f"{'Would remove' if dry_run else 'Removed'} {counted(len(gone['versions']), 'version')}"
        f"{named} and {counted(len(gone['files']), 'file')} of {size(gone['bytes'])}."
    )
