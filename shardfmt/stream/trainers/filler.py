"""Making filler harmless under Trainer, which strips the `__index__` that marks it."""

import warnings

import numpy as np
from pyarrow import types as pt

from shardfmt.format.arrays import Flags
from shardfmt.plan.deal import Tail
from shardfmt.read.feed import Feed
from shardfmt.read.token_columns import TARGETS
from shardfmt.stream.trainers.sharing import Sharing


def harmless(filler: Flags, sharing: Sharing, feed: Feed, tail: Tail) -> tuple[Flags, Flags]:
    """Which of a batch's rows to keep, and which to build as filler and not as plain copies."""
    all_rows, has_layout = np.ones_like(filler), feed.blend.layout is not None
    targets = [
        source.reader.schema.field(name).type
        for source in feed.sources
        for name in (source.columns.others if source.columns else ())
        if name in TARGETS
    ]
    is_own_mean = any(map(pt.is_integer, targets)) and not sharing.has_own_loss
    if sharing.purpose == "evaluation" and has_layout and not is_own_mean:
        # Trainer cuts off the filler's predictions, and its share of the losses. Where a loss is
        # divided by all ranks' labels, blank rows would inflate the losses that stay. Only a
        # classifier is known to take the mean of its own batch.
        return all_rows, ~all_rows
    if sharing.purpose != "training":
        return all_rows, filler
    items = (getattr(kind, "value_type", kind) for kind in targets)
    is_marked = getattr(feed.blend.layout, "mark_filler", False)
    is_ignored = has_layout and (is_marked or all(map(pt.is_integer, items)))
    if not filler.all() and not (is_ignored and tail == "fill"):
        return ~filler, filler  # Nothing is gathered in training, so batches may differ in size.
    if not is_ignored:
        warnings.warn(
            "A rank has no sample left for a batch, and Trainer will train on a copy, as these "
            'rows have no label that a loss ignores. Pass tail="drop", or use batches of two or '
            'more with train_sampling_strategy="sequential".',
            stacklevel=2,
        )
    return all_rows, filler
