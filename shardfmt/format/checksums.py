"""The two hashes of the format."""

import xxhash

_SEAL_SIZE = 32


def checksum(data: bytes) -> int:
    """The 64-bit hash that guards a range of a file."""
    return xxhash.xxh3_64_intdigest(data)


def digest(data: bytes) -> str:
    """The 128-bit hash that names a whole file, and guards it."""
    return xxhash.xxh3_128_hexdigest(data)


def sealed(name: str, body: bytes) -> bytes:
    """`body` behind a digest of it and its name, so that no result passes for another."""
    return digest(name.encode() + body).encode() + body


def is_sealed(name: str, data: bytes) -> bool:
    """Whether `data` is what `sealed` gives under this name."""
    return data[:_SEAL_SIZE] == digest(name.encode() + unsealed(data)).encode()


def unsealed(data: bytes) -> bytes:
    return data[_SEAL_SIZE:]
