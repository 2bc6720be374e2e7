"""What a dataset's manifests say: its sizes, its versions and how it was made."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardfmt.errors import DamageError
from shardfmt.format import class_labels, history
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.manifest import Manifest
from shardfmt.format.versions import (
    newest_manifest,
    newest_number_for_reading,
    read_manifest,
    version_label,
)
from shardfmt.read.reader import Reader
from shardfmt.read.trained_share import trained_shares
from shardfmt.storage.ahead import map_ahead
from shardfmt.wording import counted, size

Facts = list[tuple[str, str]]
"""The lines of a table: a heading, and its text."""

_MOST_VERSIONS = _MOST_CONVERSIONS = 8
_LONGEST_VALUE = 300


@dataclass(frozen=True)
class Version:
    label: str
    contents: str
    is_shown: bool
    """Whether it is the one that the report is about."""


def token_columns(manifest: Manifest) -> tuple[str, ...]:
    """The columns that were tokenised, or else the one with a usual name for tokens."""
    if manifest.tokenizer:
        return manifest.tokenizer.token_columns
    return tuple(name for name in USUAL_TOKENS if name in manifest.lists)[:1]


def class_names(manifest: Manifest) -> dict[str, dict[int, str]]:
    """For each column of class numbers, their names."""
    return {name: dict(enumerate(names)) for name, names in class_labels.of(manifest).items()}


def headline(reader: Reader) -> Facts:
    """The few figures that say how large a dataset is."""
    manifest, facts = reader.manifest, [("Samples", f"{len(reader):,}")]
    columns = token_columns(manifest)
    trained = trained_shares(reader)
    for name in (name for name in columns if name in manifest.lists):
        where = f" in {name}" if len(columns) > 1 else ""
        facts.append((f"Tokens{where}", f"{manifest.lists[name].tokens:,}"))
        if found := trained.get(name):
            about = "" if found["exact"] else "about "
            facts.append(("Trained on", f"{about}{found['share']:.1%}"))
    return [*facts, ("Stored", size(manifest.stored_size))]


def storage(reader: Reader) -> Facts:
    manifest = reader.manifest
    large = {name: int(reader.run_large(name).sum()) for name in sorted(reader.large_columns)}
    raw_size = int(reader.runs.raw_size.sum()) + sum(large.values())
    compressions = " and ".join(sorted({shard.compression for shard in manifest.shards}))
    return [
        ("Format", f"{manifest.format}, compression {compressions or 'none'}"),
        ("Shards", f"{len(manifest.shards):,}"),
        ("Size", f"{size(manifest.stored_size)} ({size(raw_size)} uncompressed)"),
        *(("Stored apart", f"{size(held)} of {name}") for name, held in large.items()),
        ("Fingerprint", manifest.fingerprint),
    ]


def versions(reader: Reader) -> tuple[list[Version], int]:
    """The newest few and the reader's own, newest first, and how many others there have been."""
    store = reader.store
    newest, manifest = newest_manifest(store, newest_number_for_reading)
    numbers = {reader.number, *range(newest, max(0, newest - _MOST_VERSIONS), -1)}

    def described(number: int) -> Version:
        label = version_label(number, manifest or reader.manifest)
        try:
            found = read_manifest(store, number)
        except DamageError:  # The version that is shown does not need the others.
            return Version(label, "missing or damaged", False)
        if found is None:
            return Version(label, "removed", False)
        contents = f"{counted(found.samples, 'sample')}, {size(found.stored_size)}"
        return Version(label, contents, number == reader.number)

    listed = list(map_ahead(described, sorted(numbers, reverse=True), store.is_remote))
    return listed, newest - len(listed)


def making(manifest: Manifest) -> Facts:
    """The tokeniser, the options, and what each of the last few conversions found."""
    facts: Facts = []
    if tokenizer := manifest.tokenizer:
        facts.append(("Tokeniser", f"{tokenizer.name} ({counted(tokenizer.vocab_size, 'id')})"))
    for heading, token in ("End token", manifest.eos_id), ("Pad token", manifest.pad_id):
        if token is not None:
            facts.append((heading, str(token)))
    facts += _options({k: v for k, v in manifest.made_with.items() if k != history.KEY})
    conversions = history.conversions(manifest)
    for number, made in list(enumerate(conversions))[-_MOST_CONVERSIONS:]:
        writer = "convert" if made else "Writer or merge"
        facts.append((f"Append {number:,}" if number else "Written by", writer))
        facts += _of_conversion(made) if made else []
    return facts


def _of_conversion(made: history.Conversion) -> Iterator[tuple[str, str]]:
    settings = {name: value for name, value in made.settings.items() if name != "input"}
    if isinstance(settings.get("shard_size"), int):
        settings["shard_size"] = size(settings["shard_size"])
    yield from _options(settings)
    for reason, count in made.dropped.items():
        yield "Left out", f"{counted(count, 'record')} ({reason.replace('_', ' ')})"
    for found in made.findings:
        if found.what:
            yield "Found", f"{counted(found.count, found.noun)} {found.what}"


def _options(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield name, text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
