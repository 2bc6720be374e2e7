"""Our rows as the `datasets.Dataset` that TRL insists on."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import get_worker_info

from shardfmt.batch.columns import BUILT
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array
from shardfmt.integrations.autodetect.releases import warn_if_untested
from shardfmt.integrations.autodetect.trl import PairView, PromptView, preparing_trainer
from shardfmt.integrations.autodetect.view import MapView
from shardfmt.integrations.trl_pairs import PairExamples, refuse_precomputing
from shardfmt.integrations.trl_trainers import (
    check_suits,
    holds_pairs,
    kind_of,
    warn_of_unused_labels,
)
from shardfmt.models.releases import release_of, spelled
from shardfmt.plan.layouts import Pack
from shardfmt.torch.dataset import RankDataset

_KEEPS_BOUNDS = (1, 20)
"""From this release on, TRL's collator gives packed rows their bounds, and no mask of ones."""


class TrlStandIn(datasets.Dataset):  # type: ignore[misc]
    """Takes a stream past the checks of TRL's constructors, for `TrainerMixin`."""

    def __init__(self, stream: RankDataset, trainer: Any) -> None:
        check_suits(trainer, stream._pipeline)
        super().__init__(_empty_table(["input_ids", "labels"], 1), fingerprint=uuid.uuid4().hex)
        self._shardfmt_stream, self._shows_prompts = stream, kind_of(trainer) == "prompts"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """GRPO looks at the first prompt, to see whether the prompts are chats."""
        if self._shows_prompts:
            return iter(_Prompts(PromptView(self._shardfmt_stream)))
        rows: Iterator[dict[str, Any]] = super().__iter__()
        return rows

    def _get_cache_file_path(self, fingerprint: str) -> NoReturn:
        """Only `precompute_ref_log_probs` asks for this, while `DPOTrainer` is being made."""
        refuse_precomputing()


def trl_dataset(dataset: RankDataset) -> "TrlDataset":
    """What `as_trl()` returns. The dataset's keys show which trainers it is meant for."""
    if dataset._pipeline.layout is None:
        return _Prompts(PromptView(dataset))
    if holds_pairs(dataset._pipeline):
        return _Pairs(PairView(dataset))
    return _Tokens(MapView(dataset))


class TrlDataset(datasets.Dataset):  # type: ignore[misc]
    """A view's rows as the examples that one kind of trainer takes."""

    def __init__(self, view: MapView, columns: list[str]) -> None:
        self._view = view
        super().__init__(_empty_table(columns, len(view)), fingerprint=uuid.uuid4().hex)
        warn_if_untested("trl")
        # From this, SFTTrainer sees that it cannot prepare the rows, and says how to skip that.
        self.set_transform(_refuse)

    def set_epoch(self, epoch: int) -> None:
        self._view.set_epoch(epoch)

    @property
    def total_dataset_length(self) -> int:
        return self._view.total_dataset_length

    def map(self, *args: Any, **kwargs: Any) -> "TrlDataset":
        """The trainers of pairs always tokenise or filter a dataset, but ours is past that."""
        if (preparing := preparing_trainer()) is None:
            _refuse()
        check_suits(preparing[0], self._view._pipeline)
        return self._prepared_for(*preparing)

    filter = map

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        return self._examples(self._view.__getitems__(indices))

    def _examples(self, rows: list[Any]) -> list[dict[str, Any]]:
        return rows

    def _prepared_for(self, trainer: Any, args: Any) -> "TrlDataset":
        _refuse()


class _Prompts(TrlDataset):
    """Plain samples, for `GRPOTrainer`."""

    def __init__(self, view: MapView) -> None:
        if "prompt" not in view._pipeline.keys and view._dataset._transform.function is None:
            raise UsageError(
                "TRL needs rows of tokens, or for GRPO a column 'prompt'. Pass layout=Pack(...) or "
                "Pad(), or a transform that adds the prompt."
            )
        super().__init__(view, ["prompt"])


class _Pairs(TrlDataset):
    """Examples for `RewardTrainer`, until a `DPOTrainer` prepares them."""

    def __init__(self, view: MapView) -> None:
        super().__init__(view, ["chosen_ids", "rejected_ids"])
        self._example = PairExamples()

    def _examples(self, rows: list[Any]) -> list[dict[str, Any]]:
        return list(map(self._example, rows))

    def _prepared_for(self, trainer: Any, args: Any) -> TrlDataset:
        prepared = _Pairs(self._view)
        prepared._example = PairExamples.for_trainer(trainer, args, self._view._pipeline)
        return prepared


class _Tokens(TrlDataset):
    """Rows of one column of tokens, cut to suit the collator of `SFTTrainer`."""

    def __init__(self, view: MapView) -> None:
        layout, keys = view._pipeline.layout, view._pipeline.keys
        self._is_packed = isinstance(layout, Pack)
        needed = ["position_ids", "labels"] if self._is_packed else ["attention_mask"]
        if not {"input_ids", *needed} <= set(keys):
            raise UsageError(
                "as_trl() needs rows of one column of tokens, or of 'chosen' and 'rejected'. Pass "
                "layout=Pack(...) or Pad(), without keys."
            )
        if isinstance(layout, Pack) and layout.attention:
            raise UsageError("TRL marks the bounds of packed samples itself. Leave out attention.")
        _check_release(self._is_packed)
        warn_of_unused_labels(view._pipeline)
        super().__init__(view, ["input_ids", "labels", "seq_lengths"][: 2 + self._is_packed])

    def _examples(self, rows: list[Any]) -> list[dict[str, Any]]:
        rows = list(map(_unpadded, rows))
        lengths = [_sample_lengths(row) for row in rows]
        # A row of Pad may have been packed before it was stored.
        is_packed = self._is_packed or any(len(each) > 1 for each in lengths)
        _check_release(is_packed)  # The program may have imported TRL since it made this dataset.
        return [
            {"input_ids": row["input_ids"], "labels": row.get("labels", row["input_ids"])}
            | ({"seq_lengths": own} if is_packed else {})
            for row, own in zip(rows, lengths, strict=True)
        ]


def _unpadded(row: dict[str, torch.Tensor]) -> dict[str, Array]:
    """TRL's collator ignores a mask, and pads by itself."""
    end = len(row["input_ids"])
    if "attention_mask" in row:
        end = max(row["attention_mask"].nonzero().flatten().tolist(), default=0) + 1
    return {key: row[key][:end].numpy() for key in BUILT if key in row}


def _sample_lengths(row: dict[str, Array]) -> list[int]:
    """The lengths from which TRL's collator builds the row's very positions again."""
    places = np.arange(len(row["input_ids"]))
    positions = row.get("position_ids", places)
    is_start = positions == 0
    if not np.array_equal(positions, places - np.maximum.accumulate(places * is_start)):
        raise UsageError(
            "The dataset stores position_ids that do not simply count from 0 in each sample, and "
            "TRL's collator would number them anew. Give the dataset itself to an SFTTrainer with "
            "shardfmt.TrainerMixin, which keeps them."
        )
    lengths: list[int] = np.diff(places[is_start], append=len(places)).tolist()
    return lengths


def _check_release(is_packed: bool) -> None:
    if is_packed and (found := release_of("trl")) and found < _KEEPS_BOUNDS:
        raise UsageError(
            f"TRL {spelled(found)} lets the samples of a packed row attend to each other. Upgrade "
            f"it to {spelled(_KEEPS_BOUNDS)} or later, or use Pad, or use shardfmt.TrainerMixin, "
            "which does without TRL's collator."
        )
    if get_worker_info() is None:
        warn_if_untested("trl")


def _empty_table(columns: list[str], rows: int) -> pa.Table:
    """A table that only names its columns."""
    return pa.table(dict.fromkeys(columns, pa.nulls(rows)))


def _refuse(*_: Any) -> NoReturn:
    raise UsageError(
        "What as_trl() returns can only be given to a trainer. To change its rows, use the "
        "StreamingDataset's transform."
    )
