"""The views behind `as_trl()` for TRL's trainers of pairs and of prompts."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardfmt.format.arrays import Flags
from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.sharing import Sharing
from shardfmt.integrations.autodetect.view import MapView
from shardfmt.plan.numbering import Numbering


class PairView(MapView):
    """Keeps filler in its batch: TRL gathers a value for each row, from batches of one size."""

    def _treat_filler(self, filler: Flags) -> tuple[Flags, Flags]:
        sharing = self._sharing()
        # A blank pair moves no gradient, but a copy of a real one moves a mean loss least.
        is_evaluation = sharing is not None and sharing.purpose == "evaluation"
        return np.ones_like(filler), filler & (not is_evaluation)


class PromptView(MapView):
    """Numbers each sample once, with no filler: GRPO's own sampler repeats and shares them out."""

    def _numbering_for(self, sharing: Sharing | None) -> Numbering:
        alone = Sharing(1, 1, False, "sequential", "unknown", takes_short_batches=False)
        return super()._numbering_for(replace(alone, purpose=sharing.purpose) if sharing else alone)


def preparing_trainer() -> tuple[Any, Any] | None:
    """The trainer of TRL that is preparing a dataset, if any, and its arguments."""
    frame = callers.running("_prepare_dataset")
    if frame is None or not callers.is_in(frame, "trl."):
        return None
    return frame.f_locals["self"], frame.f_locals["args"]
