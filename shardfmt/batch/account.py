"""What a layout leaves to train on, of samples that state their labels.

Only the labels themselves can tell, so a bounded part of the data is read. A small dataset is
counted exactly, and the counts of a large one are scaled up from that part.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Flags, Ints, offsets_of
from shardfmt.plan.blend import Blend
from shardfmt.plan.rules import Rules
from shardfmt.read.blocks import Blocks
from shardfmt.read.reader import Reader
from shardfmt.read.trained_share import SpreadRuns, is_selected, spread


class Labelled(NamedTuple):
    """Some samples' lengths, which of their tokens have a label, and which are prompts."""

    lengths: Ints
    trained: Flags
    prompts: Flags


Trained = Callable[[list[pa.Table], int, Ints], Labelled]
"""Reads some samples, given their tokens in all and their indices."""


@dataclass(frozen=True)
class Effort:
    """The most that is read: files of lengths, overlong samples, and runs for all other samples."""

    files: int
    overlong: int
    runs: int


FOR_A_PLAN = Effort(files=16, overlong=1024, runs=16)
FOR_A_WARNING = Effort(files=1, overlong=16, runs=1)


@dataclass
class SampleCount:
    """How many samples something is true of, and the position of one."""

    count: float = 0
    example: int | None = None

    def __bool__(self) -> bool:
        return self.example is not None

    def add(self, indices: Ints, scale: float) -> None:
        self.count += len(indices) * scale
        if len(indices) and self.example is None:
            self.example = int(indices[0])


@dataclass
class LabelAccount:
    """What a layout does to one source's labels: the samples that it spoils, and what is left."""

    unlabelled: SampleCount = field(default_factory=SampleCount)
    """Samples that have no label of their own."""
    cut_short: SampleCount = field(default_factory=SampleCount)
    """Samples whose labels are all truncated away."""
    parted: SampleCount = field(default_factory=SampleCount)
    """Samples with labels in another row than some of the prompt before them."""
    tokens: float = 0
    trained: float = 0
    """The tokens with a label, among the `tokens` delivered. Both are 0 if no labels are stated."""
    is_exact: bool = True
    limit: int | None = None
    """The length to which those that are `cut_short` are truncated."""


def account_of(
    reader: Reader, column: str, rules: Rules, trained: Trained, effort: Effort
) -> LabelAccount:
    """Count what a layout does to the labels, reading no more than `effort` allows.

    Overlong samples may be rare, so they are sought out, and counted apart from the others.
    """
    account = LabelAccount(limit=rules.limit)

    def count(tables: Iterable[pa.Table], indices: Ints, scale: float, of_overlong: bool) -> None:
        held = list(tables)
        blocks = (block for t in held if column in t.schema.names for block in t[column].chunks)
        tokens = sum(len(arrays.split_list(block)[1]) for block in blocks)
        samples = trained(held, tokens, indices)
        lengths = samples.lengths
        is_overlong = lengths > (rules.limit or np.inf)
        counted = (lengths > 0) & (is_overlong == of_overlong) & is_selected(reader, indices)
        _count(account, rules, samples, indices, counted, scale)

    runs = SpreadRuns.of(reader, effort.runs)
    account.is_exact = runs.scale == 1
    for indices, table in runs:
        count([table], indices, runs.scale, False)
    if rules.limit and reader.longest(column) > rules.limit and rules.overlong != "drop":
        overlong, scale = _find_overlong(reader, column, rules.limit, effort)
        some = spread(overlong, effort.overlong)
        account.is_exact &= scale == 1 and len(some) == len(overlong)
        for places, table in Blocks(reader, 0).pick(some):
            count([table], np.array(some)[places], scale * len(overlong) / len(some), True)
    return account


def combined(accounts: list[LabelAccount]) -> LabelAccount:
    """One account for several token columns. Their samples overlap, so the worst column counts."""
    worst = max(accounts, key=lambda each: each.cut_short.count)
    return LabelAccount(
        unlabelled=max((each.unlabelled for each in accounts), key=lambda tally: tally.count),
        cut_short=worst.cut_short,
        tokens=sum(each.tokens for each in accounts),
        trained=sum(each.trained for each in accounts),
        is_exact=all(each.is_exact for each in accounts),
        limit=worst.limit,
    )


def summarise(accounts: list[LabelAccount], blend: Blend, names: list[str]) -> dict[str, Any]:
    """The accounts of a blend's sources as keys of its plan, with counts for an epoch."""
    examples: dict[str, list[int | None]] = {
        "overlong_samples": [p.counts.first_overlong if p.counts else None for p in blend.plans],
        "unlabelled_samples": [(each.cut_short or each.unlabelled).example for each in accounts],
        "parted_samples": [each.parted.example for each in accounts],
    }
    # A source that states no labels is trained on whole.
    kept = [plan.kept_tokens for plan in blend.plans]
    shares = [each.trained / each.tokens if each.tokens else 1 for each in accounts]
    trained = blend.total([share * tokens for share, tokens in zip(shares, kept, strict=True)])
    states_labels = any(each.tokens for each in accounts)
    return {
        "trained_share": trained / max(1, blend.total(kept)) if states_labels else None,
        "unlabelled_samples": blend.total(
            [a.unlabelled.count + a.cut_short.count for a in accounts]
        ),
        "parted_samples": blend.total([each.parted.count for each in accounts]),
        "labels_are_estimated": not all(each.is_exact for each in accounts),
        "examples": {
            key: {"source": name, "sample": sample}
            for key, samples in examples.items()
            for name, sample in reversed(list(zip(names, samples, strict=True)))
            if sample is not None
        },
    }


def warnings_of(account: LabelAccount, rules: Rules, where: str) -> list[str]:
    """What a user must be told before training."""

    def samples(tally: SampleCount) -> str:
        count = max(1, round(tally.count))
        amount = f"{'' if account.is_exact else 'About '}{count:,} sample{'s' * (count > 1)}"
        return f"{amount} of {where}, such as sample {tally.example},"

    found = []
    if account.unlabelled:
        found.append(f"{samples(account.unlabelled)} will have no label to train on.")
    if account.cut_short:
        found.append(
            f"{samples(account.cut_short)} will be truncated before the first label, and so not "
            f"be trained on. Make the rows longer than {account.limit:,} tokens."
        )
    if account.parted:
        fix = 'Make the rows longer, or pass overlong="drop" or "truncate"'
        if rules.cuts_anywhere:
            fix = 'strategy="concat" cuts anywhere; "best-fit" keeps samples whole'
        found.append(
            f"{samples(account.parted)} will be split between rows, so that replies are trained "
            f"on without all of their prompts. {fix}."
        )
    return found


def _find_overlong(
    reader: Reader, column: str, limit: int, effort: Effort
) -> tuple[list[int], float]:
    """The positions of overlong samples, and how many samples each of them stands for."""
    files = reader.manifest.lengths
    firsts = offsets_of(np.array([each.samples for each in files]))
    chosen = spread(range(len(files)), effort.files)
    found = np.concatenate(
        [
            firsts[number] + np.flatnonzero(reader.lengths_in(files[number], column) > limit)
            for number in chosen
        ]
    )
    found = found[is_selected(reader, found)]
    return found.tolist(), len(reader) / sum(files[number].samples for number in chosen)


def _count(
    account: LabelAccount,
    rules: Rules,
    samples: Labelled,
    indices: Ints,
    counted: Flags,
    scale: float,
) -> None:
    """Add the `counted` samples to the account, each standing for `scale` samples."""
    starts = offsets_of(samples.lengths)[:-1][counted]
    lengths, indices, trained = samples.lengths[counted], indices[counted], samples.trained
    if rules.shares_rows:  # The first token of a packed piece gets no label.
        step = rules.limit if rules.limit and rules.overlong == "split" else 2**62
        pieces = -(-lengths // step)
        trained[starts.repeat(pieces) + arrays.ranges(0 * pieces, pieces) * step] = False
    before, prompts_before = offsets_of(trained), offsets_of(samples.prompts)
    has_labels = before[starts + lengths] > before[starts]
    if rules.overlong == "truncate" and rules.limit:
        lengths = np.minimum(lengths, rules.limit)
    labels = before[starts + lengths] - before[starts]
    account.tokens += int(lengths.sum()) * scale
    account.trained += int(labels.sum()) * scale
    account.unlabelled.add(indices[~has_labels], scale)
    account.cut_short.add(indices[has_labels & (labels == 0)], scale)

    # Nothing predicts a sample's first token, so it does not count as a prompt.
    ends = before.searchsorted(before[starts + lengths]) - starts  # Of each one's last label.
    if rules.limit and not rules.cuts_anywhere:
        last_cut = np.maximum((ends - 1) // rules.limit * rules.limit, 1)
        has_prompt = prompts_before[starts + last_cut] > prompts_before[starts + 1]
        account.parted.add(indices[(labels > 0) & has_prompt], scale)
    elif rules.cuts_anywhere and rules.width and account.tokens > rules.width:
        # "concat" cuts elsewhere in each epoch, so this is the number to expect.
        has_prompt = (labels > 0) & (
            prompts_before[starts + ends.clip(1)] > prompts_before[starts + 1]
        )
        if has_prompt.any():
            chance = float(np.minimum(1, (ends[has_prompt] - 1) / rules.width).mean())
            account.parted.add(indices[has_prompt], scale * chance)
            account.is_exact = False
