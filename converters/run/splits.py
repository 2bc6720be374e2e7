"""The splits of an earlier conversion that overwriting would leave beside the new data."""

from contextlib import suppress

from shardfmt import options
from shardfmt.converters.files.inputs import WHOLE
from shardfmt.errors import DamageError, StorageError
from shardfmt.format import history
from shardfmt.format.manifest import manifest_file
from shardfmt.format.versions import newest_manifest
from shardfmt.storage.store import Store


def refuse_old_splits(root: Store, splits: list[str]) -> None:
    """An old `validation` may hold samples of the new `train`."""
    replaced = splits
    if WHOLE in splits:
        paths = (name.partition("/") for name in root.files())
        replaced = [folder for folder, _, rest in paths if rest == manifest_file(1)]
    old = {
        name
        for together in {_made_with(root, split) for split in replaced}
        for name in together
        if name not in splits and _made_with(root, name) == together
    }
    if old:
        raise StorageError(
            f"An earlier conversion to {root.location} made splits that this one would leave "
            f"behind: {options.quoted(sorted(old))}.\nDelete them, or choose another folder."
        )


def _made_with(root: Store, split: str) -> tuple[str, ...]:
    with suppress(DamageError):
        manifest = newest_manifest(root.child(split))[1]
        if manifest and (made := history.conversions(manifest)[0]) and split in made.splits:
            return made.splits
    return ()
