"""The choices of compression, and when zstd is worth its time."""

import struct

ZSTD, NONE = COMPRESSIONS = ("zstd", "none")

WORTHWHILE = 0.88
"""Float vectors shrink by about 8%, at several times the cost of writing them."""

RAW_BLOCK_SIZE = 2**17
"""The most bytes that a zstd frame can hold unchanged and in one piece."""

_TRIAL_SIZE, _PAUSE_SIZE = 2**18, 2**24


class Trials:
    """Decides whether compressing is worth its time.

    If some data hardly shrinks, the next 16 MiB are stored as they are, without a try.
    """

    def __init__(self) -> None:
        self._raw_size = self._size = self._pause = 0

    def should_try(self, raw_size: int) -> bool:
        """Whether to compress the next bytes. If so, `note` what came of it."""
        is_paused = self._pause > 0
        self._pause -= raw_size
        return not is_paused

    def note(self, raw_size: int, size: int) -> None:
        self._raw_size += raw_size
        self._size += size
        if self._raw_size >= _TRIAL_SIZE:
            self._pause = _PAUSE_SIZE if self._size > WORTHWHILE * self._raw_size else 0
            self._raw_size = self._size = 0


def raw_frame(raw: bytes | memoryview) -> list[bytes | memoryview]:
    """The parts of a zstd frame that holds `raw` unchanged (RFC 8878)."""
    view = memoryview(raw)
    # A 128 KiB window, and the content size in 8 bytes.
    parts: list[bytes | memoryview] = [struct.pack("<IBBQ", 0xFD2FB528, 0xC0, 0x38, len(view))]
    for start in range(0, len(view), RAW_BLOCK_SIZE):
        block, is_last = view[start : start + RAW_BLOCK_SIZE], start + RAW_BLOCK_SIZE >= len(view)
        parts += (len(block) << 3 | is_last).to_bytes(3, "little"), block
    return parts
