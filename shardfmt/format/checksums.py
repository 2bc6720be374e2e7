"""The two hashes of the format."""

import xxhash


def checksum(data: bytes) -> int:
    """Guards a range of a shard."""
    return xxhash.xxh3_64_intdigest(data)


def digest(data: bytes) -> str:
    """Names a whole file, and guards it."""
    return xxhash.xxh3_128_hexdigest(data)
