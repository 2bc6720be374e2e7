"""The account with which `convert` ends: what will be trained on, and what will not.

It is read from the manifests, so every rank and every rerun gives the same one.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from shardfmt.converters.run.tally import DROPS
from shardfmt.format.history import Conversion, Counted, conversions
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.manifest import Manifest
from shardfmt.storage.store import Store
from shardfmt.wording import counted, size

LOG = logging.getLogger("shardfmt.convert")


class Made(NamedTuple):
    """A dataset that a call has made, or has found made."""

    store: Store
    manifest: Manifest
    conversion: Conversion


def give_account(datasets: Sequence[Made], sources: Sequence[str]) -> list[str]:
    """Log a few lines on the datasets that a call made, and return the warnings to give."""
    found: dict[tuple[str, str, str], Counted] = {}
    cautions = []
    for store, manifest, made in datasets:
        LOG.info("%s: %s", store.location, ", ".join(_totals(manifest)))
        drops = {each.noun: each for each in made.findings if not each.what}
        for reason, count in made.dropped.items():
            noun = DROPS[reason].noun if reason in DROPS else reason
            LOG.info("  without %s", _described(drops.get(noun, Counted(noun, count)), sources))
        if not manifest.samples and made.dropped.get("filtered"):
            cautions.append(f"{store.location} is empty, as the filter has kept no record.")
        if made.bad_rows:
            count = made.dropped["bad_rows"]
            rows = "1 bad row was" if count == 1 else f"{count:,} bad rows were"
            cautions.append(f"{rows} set aside in {store.locate(made.bad_rows)}.")
        for each in (each for each in made.findings if each.what):
            if first := found.get(key := (each.noun, each.what, each.advice)):
                each = msgspec.structs.replace(first, count=first.count + each.count)
            found[key] = each
    for each in found.values():
        LOG.info("%s", text := _described(each, sources))
        if each.advice:
            cautions.append(f"{text}. {each.advice}")
    return cautions


def _totals(manifest: Manifest) -> Iterator[str]:
    yield counted(manifest.samples, "sample")
    names = [manifest.tokenizer.column] if manifest.tokenizer else USUAL_TOKENS
    if column := next((name for name in names if name in manifest.lists), None):
        tokens = manifest.lists[column].tokens
        yield counted(tokens, "token")
        parts = [made.trained if made else None for made in conversions(manifest)]
        if tokens and None not in parts:
            trained = sum(filter(None, parts))
            yield f"{trained:,} of them trained on ({trained / tokens:.1%})"
    stored = size(sum(shard.size for shard in manifest.shards))
    yield f"{stored} in {counted(len(manifest.shards), 'shard')}"


def _described(found: Counted, sources: Sequence[str]) -> str:
    text = f"{counted(found.count, found.noun)} {found.what}".rstrip()
    place = found.place
    if found.source is not None and 0 <= found.source < len(sources):
        place = sources[found.source] + place
    return f"{text}, {'at' if found.count == 1 else 'such as'} {place}" if place else text
