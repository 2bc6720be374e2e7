"""Saying why a dataset or a version that a user asked for is not there."""

from collections import defaultdict
from contextlib import suppress
from itertools import islice

from shardfmt import options
from shardfmt.errors import DeniedError, NotFoundError
from shardfmt.format import pending
from shardfmt.format.manifest import manifest_file
from shardfmt.format.versions import manifest_number, newest_number_for_reading, read_sealed
from shardfmt.storage.store import Store


def explain_absence(root: Store, store: Store, name: str | None, waited: float) -> str:
    """The message for a version `name` that `store`, which is `root` or a split of it, lacks."""
    has_dataset = name is not None and newest_number_for_reading(store) > 0
    after = f" after {waited:g} s" if waited else ""
    if name is None:
        first = store.locate(manifest_file(1))
        fault = f"{store.location} holds no dataset{after}: {first} is missing."
    else:
        fault = f"{store.location} has no version {name!r}{after}."
    with suppress(DeniedError, NotFoundError):
        if lines := _missing_parts(store, name):
            return "\n".join(
                [fault, *lines, "Wait longer (timeout=), or run those parts with that attempt."]
            )
        if not has_dataset:
            return _with_advice(fault, root, store)
    if not has_dataset:
        return f"{fault}\nCheck the path."
    return f"{fault}\n`shardfmt versions` lists the ones that it has."


def _missing_parts(store: Store, version: str | None) -> list[str]:
    closed = defaultdict(set)
    for name in store.child(pending.PARTS).files():
        folder, _, file = name.partition("/")
        closed[folder].add(file)
    lines = []
    for folder, files in sorted(closed.items()):
        if count := pending.parts_of(folder, version):
            record = read_sealed(store, f"{pending.PARTS}/{folder}/{min(files)}")
            attempt = record.made_with.get("attempt") if record else None
            missing = [str(part) for part in range(count) if f"{part}.json" not in files]
            state = (
                f"missing parts {options.first_few(missing, 20)}"
                if missing
                else "not committed: see the error of its last part, or run any part again"
            )
            lines.append(f"Attempt {attempt!r}, of {count} parts, is {state}.")
    return lines


def _with_advice(fault: str, root: Store, store: Store) -> str:
    names = list(islice(root.files(), 10_000))
    paths = [name.split("/") for name in names]
    folders = {"/".join(path[:-2]) for path in paths if manifest_number("/".join(path[-2:]))}
    if splits := sorted(folders - {""}):
        if store.location == root.location:
            fault = f"{root.location} holds no dataset itself, but its subfolders do."
        return f"{fault}\nPass --split (split=) with one of {options.quoted(splits)}."
    if any(name.startswith("shards/") for name in names):
        advice = "Its conversion has not finished, or the file was lost. Run the conversion again."
    else:
        advice = "Check the path, or make a dataset there with `shardfmt convert`."
    return f"{fault}\n{advice}"
