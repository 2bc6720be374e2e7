"""Finding the files that a manifest names. A path there is text that anybody may have written."""

import os
import posixpath
import re
import stat
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from shardfmt.converters.formats.media.kinds import kind_of
from shardfmt.converters.source import File, probe
from shardfmt.errors import DeniedError, NotFoundError, RecordError, UsageError
from shardfmt.storage import open_store
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Entry, Store

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


class Located(NamedTuple):
    """Where a file is to be found."""

    folder: Store
    name: str

    @property
    def shown(self) -> str:
        """The file's full name for messages, with its control characters escaped."""
        return repr(self.folder.locate(self.name))


@dataclass(frozen=True)
class Paths:
    """What the paths in one field of a manifest mean, and which of them may be followed.

    Any file in `folder` may be named. Elsewhere only media may, so that a manifest from a stranger
    cannot copy keys or passwords into a dataset. A remote manifest cannot name a local file, and
    no manifest can send a request to a web server other than its own.
    """

    folder: Store
    may_leave: bool
    """Whether media outside the folder may be named."""

    def locate(self, text: str) -> Located:
        """Where a manifest's path leads. Raises `RecordError` if it may not be followed."""
        place = self._as_written(text)
        # macOS writes an accent in a file's name as a character of its own, and editors do not.
        spellings = [unicodedata.normalize(form, text.strip()) for form in ("NFC", "NFD")]
        if place.folder.is_remote or spellings == [text, text] or local_file(place):
            return place
        return next(filter(local_file, map(self._as_written, spellings)), place)

    def _as_written(self, text: str) -> Located:
        path, own = text.replace("\\", "/"), self.folder.location.rstrip("/") + "/"
        if "\0" in path:
            raise RecordError(f"{text!r:.200} is no path, as it holds a null character.")
        if self.folder.is_remote:
            path = path.removeprefix(own)
        if URL.match(path):
            return self._at_url(path, text)
        path = posixpath.normpath(path)
        if not self.folder.is_remote:
            path = path.removeprefix(os.path.join(os.path.abspath(os.path.expanduser(own)), ""))
        if not path.startswith(("/", "../")) and path != "..":
            return Located(self.folder, path)
        self._check_outside(path, text)
        if not self.folder.is_remote:
            outside = os.path.join(os.path.expanduser(self.folder.location), path)
            return Located(LocalStore(os.path.dirname(outside)), os.path.basename(outside))
        bucket = re.match(r"s3a?://[^/]+", self.folder.location)
        if not bucket or path.startswith("/"):
            raise RecordError(
                f"{text!r:.200} lies outside {self.folder.location}. Give paths from that folder."
            )
        key = posixpath.normpath(f"{self.folder.location[bucket.end() :]}/{path}")
        return self._at_url(bucket[0] + key, text)

    def _at_url(self, url: str, text: str) -> Located:
        if not url.startswith(("s3://", "s3a://")):
            raise RecordError(
                f"{text!r:.200} is a URL, and only those on S3 are fetched. Download the files, "
                "and give their paths."
            )
        self._check_outside(url, text)
        folder, _, name = url.rpartition("/")
        try:
            return Located(open_store(folder), name)
        except UsageError as error:
            raise RecordError(f"{text!r:.200} names no file: {error}") from None

    def _check_outside(self, path: str, text: str) -> None:
        if not (self.may_leave and kind_of(path)):
            why = ", and is no image, audio or video" if self.may_leave else ""
            raise RecordError(
                f"{text!r:.200} lies outside {self.folder.location}{why}. Move the file into that "
                "folder, and give its path from there."
            )


def as_text(name: str) -> str:
    """A file's name as it can be stored: with escapes for bytes that are not UTF-8."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 255:02x}", name)


def local_file(place: Located) -> File | None:
    """The ordinary file at `place`, or None. Reading a pipe or a device might never end."""
    path = os.path.join(os.path.expanduser(place.folder.location), place.name)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    identity = f"{os.path.abspath(path)} {status.st_size} {status.st_mtime_ns}"
    modified = max(status.st_mtime, status.st_ctime)
    return File(place.folder, status.st_size, identity, place.name, modified=modified)


class Finder:
    """Tells whether files exist, and their sizes. A remote folder is listed, once."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, str], dict[str, Entry] | None] = {}

    def find(self, place: Located) -> File | None:
        folder, name = place
        if not folder.is_remote:
            return local_file(place)
        top, _, rest = name.partition("/") if "/" in name else ("", "", name)
        if (entries := self._entries(folder, top)) is None:
            try:
                file = probe(folder.child(name), 1)[0]
            except NotFoundError:
                return None
            return File(folder, file.size, file.identity, name, file.version)
        if (entry := entries.get(rest)) is None:
            return None
        identity = f"{folder.locate(name)} {entry.size} {entry.modified}"
        return File(folder, entry.size, identity, name, modified=entry.modified)

    def _entries(self, folder: Store, top: str) -> dict[str, Entry] | None:
        """The files in a subfolder; None if it may not be listed."""
        if (key := (folder.location, top)) not in self._listed:
            try:
                entries = (folder.child(top) if top else folder).entries()
                self._listed[key] = {entry.name: entry for entry in entries}
            except DeniedError:
                self._listed[key] = None
        return self._listed[key]
