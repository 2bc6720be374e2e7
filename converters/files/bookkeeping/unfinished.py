"""The signs that a folder's writer or download has not finished."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import count
from posixpath import basename, dirname

from shardfmt.converters.files.recognise import format_by_ending
from shardfmt.converters.formats.media.kinds import kind_of
from shardfmt.errors import InputError
from shardfmt.storage.store import Store

_SCRATCH_FOLDER = re.compile(
    r"((?:[^/._][^/]*/)*?)(?:"
    r"_temporary/|\.spark-staging-|\.hive-staging|beam-temp-|[^/]+\.incomplete/"
    r"|\.cache/huggingface/download/.*\.incomplete\Z)"
)
_PARTIAL_FILE = re.compile(
    r"(.+?)(?:"
    r"\.(?:part|(?:\w{8}\.)?partial|crdownload|download|filepart|incomplete|aria2|tmp|temp|!qB)"
    r"|_\.gstmp|\._COPYING_|\.inprogress(?:\.[\w-]+)?|\.(?=\d*[a-fA-F])[0-9a-fA-F]{8})"
)
_RSYNC_FILE = re.compile(r"\.(.+)\.[0-9A-Za-z]{6}")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})(?:-[0-9a-f]{16})?(\.[^/]*)?")
_WAY_OUT = "\nTo convert the files that are there, name them with a glob."


def check_finished(folder: Store, names: Collection[str], data: Collection[str]) -> None:
    """Raises `InputError` if `names`, the folder's files, show that `data` is not all there is."""
    present, kinds = set(names), set(map(_kind, data)) - {None}
    for name in sorted(names):
        scratch = _SCRATCH_FOLDER.match(name)
        is_near = scratch and any(each.startswith(scratch[1]) for each in data)
        whole = _finished_name(name)
        # aria2 writes under the final name from the start.
        is_awaited = whole and (whole not in present or name.endswith(".aria2"))
        if is_near or (is_awaited and _kind(whole) in kinds):
            raise InputError(
                f"{folder.locate(name)} shows that a writer or a download has not finished. "
                f"Let it finish, or delete what it left.{_WAY_OUT}"
            )


def _kind(name: str) -> str | None:
    return format_by_ending(name) or kind_of(name)


def _finished_name(name: str) -> str:
    """What a file will be called, if its name is a temporary one."""
    match = _PARTIAL_FILE.fullmatch(basename(name)) or _RSYNC_FILE.fullmatch(basename(name))
    if not match or _kind(name):
        return ""
    return f"{dirname(name)}/{match[1].lstrip('.')}".removeprefix("/")


def check_series(folder: Store, names: Collection[str], data: Collection[str]) -> None:
    """Raise `InputError` if names such as `train-00003-of-00008` show a gap or several saves."""
    series = defaultdict(list)
    for name in sorted(names):
        if match := _NUMBERED.fullmatch(name):
            series[match[1], match[4]].append((int(match[2]), int(match[3]), name))
    chosen = set(data)
    for files in series.values():
        taken = [(number, total) for number, total, name in files if name in chosen]
        # Alone, a name such as best-1-of-16.jsonl is taken for a title, unless zeros pad it.
        is_padded = any(re.search(r"(?<!\d)0\d+[-_]of[-_]", name) for _, _, name in files)
        if not taken or not (is_padded or len(files) > 1):
            continue
        first, total = files[0][2], taken[0][1]
        if len(set(taken)) < len(taken) or any(each != total for _, each in taken):
            raise InputError(
                f"{folder.locate(first)} and the files numbered like it come from more than one "
                f"save, so they may repeat each other. Delete the older ones.{_WAY_OUT}"
            )
        numbers = {number for number, each, _ in files if each == total}
        if len(numbers) < total:
            missing = next(n for n in count(total in numbers) if n not in numbers)
            raise InputError(
                f"{folder.locate(first)} is one of {total:,} files, but {total - len(numbers):,} "
                f"of them, such as number {missing:d}, cannot be found. Get a whole copy.{_WAY_OUT}"
            )
