"""Shards, indexes, manifests and ids: bytes in, values out. `docs/format.md` is the spec."""
