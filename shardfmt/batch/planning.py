"""Making a dataset's plan from what its reader knows."""

from functools import partial

import numpy as np

from shardfmt.batch.measure import Measure
from shardfmt.batch.stored_plan import StoredPlan
from shardfmt.format.arrays import Ints
from shardfmt.plan.planner import Metadata, Order, Plan
from shardfmt.plan.rules import Rules
from shardfmt.plan.windows import Blocks
from shardfmt.read.reader import Reader
from shardfmt.read.spans import Spans

_FIRST_WITH_BLOCKS = 3  # Older formats keep their batches, which were shuffled by runs.


def plan_of(
    reader: Reader, measure: Measure, rules: Rules, order: Order
) -> tuple[Plan, StoredPlan]:
    """The plan, and the place where its count of rows may be kept."""
    stored = StoredPlan(reader, rules.describe(measure.name), order, measure.selection)
    return Plan(metadata_of(reader, measure), rules, order, measure.lengths, stored.reuse), stored


def metadata_of(reader: Reader, measure: Measure) -> Metadata:
    has_blocks = reader.manifest.format >= _FIRST_WITH_BLOCKS
    return Metadata(
        fingerprint=reader.manifest.fingerprint,
        runs=_for_plan(reader.runs, measure),
        longest=measure.longest,
        blocks_of=partial(_blocks_of, reader, measure) if has_blocks else None,
        block_counts=reader.run_blocks if has_blocks else None,
        selected=None if measure.selection is None else measure.selection.contains,
        losses=measure.losses,
    )


def _blocks_of(reader: Reader, measure: Measure, runs: Ints) -> Blocks:
    return _for_plan(reader.blocks_of(runs), measure)


def _for_plan(spans: Spans, measure: Measure) -> Blocks:
    return Blocks(
        stored=spans,
        numbers=np.arange(len(spans)),
        runs=spans.run,
        sizes=spans.size,
        raw_sizes=spans.raw_size,
        first_samples=spans.first_sample,
        samples=spans.samples,
        tokens=measure.tokens_in(spans),
    )
