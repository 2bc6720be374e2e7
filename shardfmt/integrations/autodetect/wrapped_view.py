"""Warning of a view that Trainer reads through another dataset, or through a loader of the user's.

Such a view must not take Trainer's epoch unasked: a `Subset` would hold other samples in each
epoch, and a split made with it would train on its own validation samples.
"""

import warnings
from dataclasses import dataclass, field

from shardfmt.batch.cursor import Cursor
from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.sharing import trainers_purpose

_CAUSE = "Trainer reads this view inside another dataset, or in a loader that it has not prepared"
_INSTEAD = (
    "Give Trainer the view itself. To join datasets, use shardfmt.Mix, and to split one, "
    "convert(..., validation=)."
)


@dataclass
class WrappedUse:
    varies: bool
    """Whether the rows depend on the epoch."""
    _said: set[str] = field(default_factory=set)

    def warn(self, cursor: Cursor, has_filler: bool) -> None:
        is_stuck = self.varies and not cursor.was_set
        purpose = trainers_purpose()[0] if is_stuck or has_filler else "unknown"
        if purpose == "training" and is_stuck and callers.trainer().state.num_train_epochs > 1:
            self._say("every epoch gets the rows, the order and the seeds of epoch 0")
        if purpose != "unknown" and has_filler:
            self._say("its filler rows count as samples, and may move a loss or a metric")

    def _say(self, effect: str) -> None:
        if effect not in self._said:
            self._said.add(effect)
            warnings.warn(f"{_CAUSE}, so {effect}. {_INSTEAD}", stacklevel=5)
