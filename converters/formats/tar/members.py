"""The members of a tar archive.

`tarfile` parses each header, but does not walk the archive: it takes a cut or a damaged header
for the end, and reads a long name of whatever size is claimed.
"""

import tarfile
from collections.abc import Iterator
from typing import BinaryIO

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_EXTENSION = 2**20
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


def is_tar(head: bytes) -> bool:
    try:
        _header(head[:_BLOCK])
    except EOFError:
        return False
    return True


def members(stream: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """The caller must take or pass over each one's data. Raises `EOFError` for damage."""
    has_ended = False
    extra: dict[bytes, bytes] = {}
    # Archives may have been joined, and a compressed file's checksum comes last: read it all.
    while block := stream.read(_BLOCK):
        if has_ended := not block.strip(b"\0"):
            continue
        member = _header(block)
        if member.type not in _EXTENSIONS:
            yield _extended(member, extra)
            extra = {}
        elif member.size > _LONGEST_EXTENSION or len(extra) > 1000:
            raise EOFError("a header claims more than 1 MiB for a name or attributes")
        elif member.type == tarfile.GNUTYPE_LONGNAME:
            extra[b"path"] = data_of(stream, member).rstrip(b"\0")
        elif member.type == tarfile.XHDTYPE:
            extra = _attributes(data_of(stream, member))
        else:
            pass_over(stream, member)
    if not has_ended:
        raise EOFError("the archive lacks its end marker")


def data_of(stream: BinaryIO, member: tarfile.TarInfo) -> bytes:
    data = _exactly(stream, member.size)
    _exactly(stream, -member.size % _BLOCK)
    return data


def pass_over(stream: BinaryIO, member: tarfile.TarInfo) -> None:
    size = 0 if member.isdir() or member.islnk() or member.issym() else member.size
    size += -size % _BLOCK
    for start in range(0, size, _LONGEST_EXTENSION):
        _exactly(stream, min(_LONGEST_EXTENSION, size - start))


def _exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError("it ends inside a member")
    return data


def _header(block: bytes) -> tarfile.TarInfo:
    try:
        member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        raise EOFError(f"a tar header is unreadable ({error})") from None
    if member.size < 0:
        raise EOFError("a tar header claims a negative size")
    return member


def _attributes(data: bytes) -> dict[bytes, bytes]:
    """Those of a pax header: lines of the form "LENGTH key=value"."""
    found, start = {}, 0
    while start < len(data) and data[start]:
        digits = data[start : start + 10].partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits):
            raise EOFError("an extended tar header is unreadable")
        key, _, value = data[start + len(digits) + 1 : start + int(digits) - 1].partition(b"=")
        found[key] = value
        start += int(digits)
    return found


def _extended(member: tarfile.TarInfo, extra: dict[bytes, bytes]) -> tarfile.TarInfo:
    if b"path" in extra:
        member.name = extra[b"path"].decode(errors="surrogateescape")
    if (size := extra.get(b"size", b"")[:20]).isdigit():
        member.size = int(size)
    if member.type == tarfile.GNUTYPE_SPARSE or any(b"GNU.sparse" in key for key in extra):
        raise EOFError(f"{member.name!r} is stored as a sparse file, which is not supported")
    return member
