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
        bool, Option("--duplicates", help="Count repeated ids. This reads every id.")
    ] = False,
) -> None:
    """Show a dataset's columns, sizes and lengths."""
    from shardfmt.read.dataset import open as open_dataset
    from shardfmt.read.description import describe_dataset

    data = open_dataset(folder, split=split, version=version)
    found = describe_dataset(data._reader)
    if duplicates:
        found["duplicates"] = data._ids.duplicates()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    rows = [
        ("Version", found["version"]),
        (
            "Format",
            f"{found['format']}, compression {' and '.join(found['compression']) or 'none'}",
        ),
        ("Samples", f"{found['samples']:,}"),
        ("Shards", f"{found['shards']:,}"),
        ("Stored", f"{size(found['stored_bytes'])} ({size(found['raw_bytes'])} uncompressed)"),
        ("Fingerprint", found["fingerprint"]),
    ]
    if tokenizer := found["tokenizer"]:
        text = "{name} ({vocab_size:,} ids, end token {eos_id}, pad token {pad_id})"
        rows.append(("Tokeniser", text.format(**tokenizer)))
    elif (manifest := data._reader.manifest).declared:
        tokens = {"End token": manifest.eos_id, "Pad token": manifest.pad_id}
        rows += [(name, str(token)) for name, token in tokens.items() if token is not None]
    for name, held in found["large_bytes"].items():
        rows.append(("Large values", f"{size(held)} of {name}, stored apart"))
    if trained := found.get("trained"):
        rows.append(("Trained", f"{_share(trained)} of the tokens"))
    for name, trained in found.get("trained_by_column", {}).items():
        rows.append(("Trained", f"{_share(trained)} of {name}"))
    if repeats := found.get("duplicates"):
        text = f"{counted(repeats['samples'], 'sample')}, repeating {counted(repeats['ids'], 'id')}"
        rows.append(("Duplicates", text if repeats["samples"] else "none"))
    say_table(rows)
    say("\nColumns")
    say_table(list(found["columns"].items()), "  ")
    for name, lengths in found["lengths"].items():
        _show_lengths(name, lengths)


def _share(trained: dict[str, Any]) -> str:
    return f"{'' if trained['exact'] else 'about '}{trained['share']:.1%}"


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
