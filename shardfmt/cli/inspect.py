import json
import sys
from typing import Annotated, Any

from typer import Option

from shardfmt.cli.arguments import AsJson, Folder, Split, Version
from shardfmt.cli.display import counted, say, say_table, size

_BAR_WIDTH = 40


def inspect(
    folder: Folder,
    split: Split = None,
    version: Version = None,
    as_json: AsJson = False,
    duplicates: Annotated[
        bool, Option("--duplicates", help="Count repeated ids. This reads the whole dataset.")
    ] = False,
) -> None:
    """Show a dataset's columns, sizes and lengths."""
    from shardfmt.read.dataset import open as open_dataset
    from shardfmt.read.description import facts_of

    data = open_dataset(folder, split=split, version=version)
    facts = facts_of(data._reader)
    if duplicates:
        facts["duplicates"] = data._ids.duplicates()
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    rows = [
        ("Version", facts["version"]),
        ("Samples", f"{facts['samples']:,}"),
        ("Shards", f"{facts['shards']:,}"),
        ("Stored", f"{size(facts['stored_bytes'])} ({size(facts['raw_bytes'])} uncompressed)"),
        ("Fingerprint", facts["fingerprint"]),
    ]
    if tokenizer := facts["tokenizer"]:
        text = "{name} ({vocab_size:,} ids, end token {eos_id}, pad token {pad_id})"
        rows.append(("Tokeniser", text.format(**tokenizer)))
    if trained := facts.get("trained"):
        about = "" if trained["exact"] else "about "
        rows.append(("Trained", f"{about}{trained['share']:.1%} of the chats' tokens"))
    if repeats := facts.get("duplicates"):
        text = f"{counted(repeats['samples'], 'sample')}, repeating {counted(repeats['ids'], 'id')}"
        rows.append(("Duplicates", text if repeats["samples"] else "none"))
    say_table(rows)
    say("\nColumns")
    say_table(list(facts["columns"].items()), "  ")
    for name, lengths in facts["lengths"].items():
        _show_lengths(name, lengths)


def _show_lengths(name: str, lengths: dict[str, Any]) -> None:
    say(
        f"\nLengths of {name!r}: {lengths['min']:,} to {lengths['max']:,}, "
        f"mean {lengths['mean']:,.1f}, {counted(lengths['total'], 'value')} in all"
    )
    bins = lengths["histogram"]
    if len(bins) < 2:
        return
    most = max(each["samples"] for each in bins)
    mark = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    labels = [f"{b['min']:,}" + (f" - {b['max']:,}" if b["max"] > b["min"] else "") for b in bins]
    for label, each in zip(labels, bins, strict=True):
        bar = mark * -(-each["samples"] * _BAR_WIDTH // most)
        say(f"  {label:>{len(labels[-1])}}  {each['samples']:>{len(f'{most:,}')},}  {bar}".rstrip())
