"""Reusing a layout's count of rows, which takes every sample's length to make.

It is looked for in the cache, then beside the dataset, and else made and left in the cache. The
same inputs always give the same count, so where it came from cannot change a batch.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from shardfmt.errors import DeniedError, NotFoundError
from shardfmt.format.checksums import digest, is_sealed, sealed, unsealed
from shardfmt.plan.counts import Counts
from shardfmt.plan.planner import Order
from shardfmt.read.join import content_of, with_selection
from shardfmt.read.reader import Reader
from shardfmt.read.selection import Selection

# Fewer samples are counted in some hundredths of a second, which is not worth a file.
_WORTH_CACHING = 2**18
_VERSION = 1  # Of how rows are counted. A dataset's format is part of its fingerprint.


@dataclass(frozen=True)
class StoredPlan:
    """The place where one layout's count of rows is kept, for one dataset and selection."""

    reader: Reader
    layout: str
    order: Order
    selection: Selection | None

    @property
    def name(self) -> str:
        """The file's path within the dataset. It leaves out the seed, which changes no count."""
        key = f"{_VERSION} {self.layout} {self.order.shuffle} {self.order.window_size}"
        if self.selection:
            key += f" {self.selection.digest}"
        content = content_of(with_selection(self.reader, None))
        return f"plans/{content}-{digest(key.encode())}.plan"

    def reuse(self, count: Callable[[], Counts]) -> Counts:
        def find() -> bytes:
            return self._stored() or self._sealed(count())

        cache = self.reader.plan_cache
        if cache is None or len(self.reader) < _WORTH_CACHING:
            data = find()
        else:  # Of the ranks that share the cache, one counts and the others wait for it.
            data = cache._get(digest(self.name.encode()), partial(is_sealed, self.name), find)
        try:
            return msgspec.json.decode(unsealed(data), type=Counts)
        except msgspec.DecodeError as error:
            raise self.reader.store.damage(
                self.name, f"does not follow the format ({error})"
            ) from None

    def store(self, counts: Counts) -> str:
        """Put the counts beside the dataset, and say where."""
        self.reader.store.put(self.name, self._sealed(counts))
        return self.reader.store.locate(self.name)

    def _stored(self) -> bytes | None:
        with suppress(NotFoundError, DeniedError):
            if is_sealed(self.name, data := self.reader.store.read(self.name)):
                return data
            warnings.warn(
                f"{self.reader.store.locate(self.name)} is damaged, so the rows are being counted "
                "again. Run `shardfmt plan --store` to replace it.",
                stacklevel=2,
            )
        return None

    def _sealed(self, counts: Counts) -> bytes:
        return sealed(self.name, b"\n" + msgspec.json.encode(counts) + b"\n")
