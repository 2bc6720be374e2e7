"""`StreamingDataset.as_trl()`: a map view as the `datasets.Dataset` that TRL insists on."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import datasets
import pyarrow as pa
import torch

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect.view import MapView
from shardfmt.plan.layouts import Pack


class TrlDataset(datasets.Dataset):  # type: ignore[misc]
    """Its table only names the columns. The view gives the rows, cut to suit TRL's collator."""

    def __init__(self, view: MapView) -> None:
        layout, keys = view._pipeline.layout, view._pipeline.keys
        self._view, self._is_packed = view, isinstance(layout, Pack)
        needed = ["position_ids", "labels"] if self._is_packed else ["attention_mask"]
        if layout is None or not {"input_ids", *needed} <= set(keys):
            raise UsageError(
                "as_trl() needs rows of tokens. Pass layout=Pack(...) or Pad(), without keys."
            )
        if isinstance(layout, Pack) and layout.attention:
            raise UsageError("TRL marks the bounds of packed samples itself. Leave out attention.")
        names = ["input_ids", "labels", "seq_lengths"][: 2 + self._is_packed]
        table = pa.table(dict.fromkeys(names, pa.nulls(len(view))))
        super().__init__(table, fingerprint=uuid.uuid4().hex)
        # From this, SFTTrainer sees that it cannot prepare the rows, and says how to skip that.
        self.set_transform(_refuse)

    def set_epoch(self, epoch: int) -> None:
        self._view.set_epoch(epoch)

    @property
    def total_dataset_length(self) -> int:
        return self._view.total_dataset_length

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        return [self._example(row) for row in self._view.__getitems__(indices)]

    def _example(self, row: dict[str, torch.Tensor]) -> dict[str, Any]:
        tokens = row["input_ids"].numpy()
        labels = row["labels"].numpy() if "labels" in row else tokens
        if self._is_packed:
            starts = (row["position_ids"] == 0).nonzero().flatten()
            lengths = starts.diff(append=torch.tensor([len(tokens)])).tolist()
            return {"input_ids": tokens, "labels": labels, "seq_lengths": lengths}
        # TRL's collator ignores a mask, and pads by itself.
        end = max(row["attention_mask"].nonzero().flatten().tolist(), default=0) + 1
        return {"input_ids": tokens[:end], "labels": labels[:end]}


def _refuse(batch: dict[str, Any]) -> NoReturn:
    raise UsageError(
        "What as_trl() returns can only be given to a trainer. To change its rows, use the "
        "StreamingDataset's transform."
    )
