"""Making filler harmless under Trainer, which strips the `__index__` that marks it."""

import warnings

import numpy as np

from shardfmt.batch.pipeline import Pipeline
from shardfmt.format.arrays import Flags
from shardfmt.integrations.autodetect.sharing import Sharing
from shardfmt.plan.deal import Tail


def treat_filler(
    filler: Flags, sharing: Sharing, pipeline: Pipeline, tail: Tail
) -> tuple[Flags, Flags]:
    """Which of a batch's rows to keep, and which to build as filler and not as plain copies."""
    all_rows, layout = np.ones_like(filler), pipeline.layout
    if sharing.purpose == "unknown":
        return all_rows, filler
    is_ignored = pipeline.filler_is_ignored
    if sharing.takes_short_batches and not filler.all() and not (is_ignored and tail == "fill"):
        return ~filler, filler
    if sharing.purpose == "evaluation":
        # Its outputs are cut off. Where it may still move a loss, a copy moves it least.
        is_blank = layout is None or (is_ignored and sharing.takes_short_batches)
        return all_rows, filler & is_blank
    if not is_ignored:
        warnings.warn(
            "A rank has no sample left for a batch, and Trainer will train on a copy, as these "
            'rows have no label that a loss ignores. Pass tail="drop", or use batches of two or '
            "more with shardfmt.TrainerMixin.",
            stacklevel=2,
        )
    return all_rows, filler
