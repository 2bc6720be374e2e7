"""Reusing a layout's count of rows, which takes every sample's length to make.

It is looked for in the cache, then beside the dataset, and else made and left in the cache. The
same inputs always give the same count, so where it came from cannot change a batch.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from shardfmt.errors import DeniedError, NotFoundError
from shardfmt.format.checksums import digest
from shardfmt.plan.planner import Counts, Order
from shardfmt.plan.state import PLAN_VERSION
from shardfmt.read.reader import Reader

# Fewer samples are counted in some hundredths of a second, which is not worth a file.
_WORTH_CACHING = 2**18
_DIGEST_SIZE = 32


@dataclass(frozen=True)
class StoredPlan:
    reader: Reader
    layout: str
    order: Order

    @property
    def name(self) -> str:
        """The seed plays no part in the count."""
        key = f"{PLAN_VERSION} {self.layout} {self.order.shuffle} {self.order.window_size}"
        return f"plans/{self.reader.manifest.fingerprint}-{digest(key.encode())}.plan"

    def reuse(self, count: Callable[[], Counts]) -> Counts:
        def find() -> bytes:
            return self._stored() or self._sealed(count())

        cache = self.reader.plan_cache
        if cache is None or len(self.reader) < _WORTH_CACHING:
            data = find()
        else:  # Of the ranks that share the cache, one counts and the others wait for it.
            data = cache._get(digest(self.name.encode()), self._is_whole, find)
        try:
            return msgspec.json.decode(data[_DIGEST_SIZE:], type=Counts)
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
            if self._is_whole(data := self.reader.store.read(self.name)):
                return data
            warnings.warn(
                f"{self.reader.store.locate(self.name)} is damaged, so the rows are being counted "
                "again. Run `shardfmt plan --store` to replace it.",
                stacklevel=2,
            )
        return None

    def _sealed(self, counts: Counts) -> bytes:
        body = b"\n" + msgspec.json.encode(counts) + b"\n"
        return self._seal(body) + body

    def _is_whole(self, data: bytes) -> bool:
        return data[:_DIGEST_SIZE] == self._seal(data[_DIGEST_SIZE:])

    def _seal(self, body: bytes) -> bytes:
        """It covers the name too, so that no plan passes for another."""
        return digest(self.name.encode() + body).encode()
