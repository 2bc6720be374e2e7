"""`Recent`: a small cache in memory."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """The values used last, up to a total size. It has no lock, which a fork could leave held."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return len(self._held)

    def get(self, key: Hashable) -> _Value | None:
        if (entry := self._held.get(key)) is None:
            return None
        with suppress(KeyError):  # Another thread has just pushed it out.
            self._held.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: _Value, size: int) -> None:
        """The newest value stays even if it is larger than the limit."""
        entry = value, size
        if self._held.setdefault(key, entry) is entry:
            self._size += size
        with suppress(KeyError):
            while self._size > self.limit and len(self._held) > 1:
                _, (_, freed) = self._held.popitem(last=False)
                self._size -= freed
