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
from shardfmt.format.trained import stating_columns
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
    yield from _tokens(manifest)
    yield f"{size(manifest.stored_size)} in {counted(len(manifest.shards), 'shard')}"


def _tokens(manifest: Manifest) -> Iterator[str]:
    """How many tokens there are, in which columns if in several, and how many are trained on."""
    usual = [name for name in USUAL_TOKENS if name in manifest.lists][:1]
    names = manifest.tokenizer.token_columns if manifest.tokenizer else usual
    counts = {name: manifest.lists[name].tokens for name in names if name in manifest.lists}
    parts = [made.trained if made else None for made in conversions(manifest)]
    trained = None if None in parts else sum(filter(None, parts))
    has_masks = any(not manifest.lists.keys().isdisjoint(stating_columns(name)) for name in names)
    if len(names) > 1 and not has_masks:
        # The manifest does not count the tokens in lists of texts, but `trained` has every token.
        of_lists = " and ".join(name for name in names if name not in counts)
        if of_lists and trained is not None:
            counts[of_lists] = trained - sum(counts.values())
        trained = None  # Which of the columns a model learns from is for its layout to say.
    if not counts or (len(names) > 1 and not manifest.samples):
        return
    tokens = sum(counts.values())
    by_column = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
    yield counted(tokens, "token") + (f" ({by_column})" if len(names) > 1 else "")
    if tokens and trained is not None:
        yield f"{trained:,} of them trained on ({trained / tokens:.1%})"


def _described(found: Counted, sources: Sequence[str]) -> str:
    text = f"{counted(found.count, found.noun)} {found.what}".rstrip()
    place = found.place
    if found.source is not None and 0 <= found.source < len(sources):
        place = sources[found.source] + place
    return f"{text}, {'at' if found.count == 1 else 'such as'} {place}" if place else text
