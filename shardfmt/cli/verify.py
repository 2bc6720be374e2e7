import typer

from shardfmt.cli.arguments import Folder, Split, Version
from shardfmt.cli.display import counted, progress_bar, say, size


def verify(folder: Folder, split: Split = None, version: Version = None) -> None:
    """Check every byte of a dataset, and name each damaged file."""
    from shardfmt.read.opening import open_reader
    from shardfmt.read.verify import find_damage

    reader = open_reader(folder, split, version=version)
    with progress_bar("Verifying") as progress:
        faults = list(find_damage(reader, progress))
    for fault in faults:
        say(f"Error: {fault}", error=True)
    if faults:
        raise typer.Exit(1)
    shards = reader.manifest.shards
    stored = f"{size(reader.manifest.stored_size)} in {counted(len(shards), 'shard')}"
    say(f"{reader.store.location} is intact: {counted(len(reader), 'sample')}, {stored}")
