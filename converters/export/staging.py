"""An export is written out of sight, and takes its name only once it is whole."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardfmt import options
from shardfmt.converters.formats.format import Folder
from shardfmt.errors import StorageError
from shardfmt.storage.store import Store


@contextmanager
def staged(out: Store, folder: Folder | None, overwrite: bool) -> Iterator[Path]:
    """Give a local path to write the export to, and move the result into place afterwards.

    `folder` is None for an export of one file.
    """
    target = None if out.is_remote else Path(os.path.realpath(os.path.expanduser(out.location)))
    _check_free(out, target, folder, overwrite)
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(None, ".shardfmt-export-", target and target.parent) as stage:
        path = Path(stage, "new")
        yield path
        old = _check_free(out, target, folder, overwrite)  # Writing may have taken hours.
        if target is None:
            _upload(path, out, folder, old)
        else:
            _move(path, target, overwrite)


def _check_free(
    out: Store, target: Path | None, folder: Folder | None, overwrite: bool
) -> list[str]:
    """The files that are in the way and may be replaced."""
    if target and target.exists() and not (target.is_dir() if folder else target.is_file()):
        wanted = "folder" if folder else "file"
        raise StorageError(f"{out.location} exists and is not a {wanted}. Choose another --out.")
    old = sorted(out.files()) if folder else [""] * out.exists("")
    if folder and (others := [name for name in old if not folder.exported.fullmatch(name)]):
        raise StorageError(
            f"{out.location} holds files that are no part of {folder.called}: "
            f"{options.quoted(others, 5)}. Choose an empty folder."
        )
    if old and not overwrite:
        raise StorageError(f"{out.location} exists already. Pass --overwrite to replace it.")
    return old


def _move(path: Path, target: Path, overwrite: bool) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    if path.is_dir() and target.exists() and overwrite:
        # Beside the stage, not in it, so that it outlives a failure of the second move.
        old = target.rename(target.with_name(f".{target.name}-{secrets.token_hex(4)}.old"))
        path.rename(target)
        shutil.rmtree(old)
    elif path.is_dir() or overwrite:
        path.replace(target)  # A folder that is not empty is never replaced.
    else:
        try:
            os.link(path, target)  # Unlike a move, it fails if the name has just been taken.
        except FileExistsError:
            raise
        except OSError:
            path.replace(target)


def _upload(path: Path, out: Store, folder: Folder | None, old: list[str]) -> None:
    if folder is None:
        _upload_file(path, out, "")
        return
    # Without its index, a folder is not a dataset to any reader.
    shards = sorted(file.name for file in path.iterdir() if file.name != folder.index)
    out.delete_all([name for name in old if name == folder.index])
    for name in [*shards, folder.index]:
        _upload_file(path / name, out, name)
    out.delete_all(sorted(set(old).difference(shards, [folder.index])))


def _upload_file(path: Path, out: Store, name: str) -> None:
    draft = out.draft()
    try:
        with path.open("rb") as stream:
            while data := stream.read(2**22):
                draft.write(data)
        if upload := draft.publish(name):
            upload.result()
    finally:
        draft.discard()
