"""Standard input and other pipes, copied to a temporary file so that workers can share them."""

import os
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import BinaryIO

import xxhash

from shardfmt.converters.source import File
from shardfmt.errors import InputError, StorageError
from shardfmt.storage.local import LocalStore

_READ_SIZE = 2**20


def piped_file(path: str) -> File:
    """All that comes through the pipe at `path`, or through standard input for "-"."""
    if path != "-":
        with LocalStore(path).open("") as stream:
            return _copied(stream, path)
    if not hasattr(sys.stdin, "buffer") or sys.stdin.isatty():
        raise InputError("The source '-' is standard input, but nothing is piped into it.")
    return _copied(sys.stdin.buffer, "standard input")


def _copied(stream: BinaryIO, name: str) -> File:
    descriptor, path = tempfile.mkstemp(prefix="shardfmt-input-")
    store, digest, size = LocalStore(path), xxhash.xxh3_128(), 0
    store.location = name
    weakref.finalize(store, _remove, path, os.getpid())
    try:
        with open(descriptor, "wb") as copy:
            while data := stream.read(_READ_SIZE):
                size += copy.write(data)
                digest.update(data)
    except OSError as error:
        raise StorageError(
            f"Cannot copy {name} to {path}: {error.strerror or error}. "
            "Set TMPDIR to a folder with room for it."
        ) from None
    return File(store, size, f"piped {digest.hexdigest()}")


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.unlink(path)
