"""Adding a manifest to a dataset's history, while other writers may be doing the same."""

import msgspec

from shardfmt.errors import DamageError, StorageError
from shardfmt.format import history
from shardfmt.format.combine import combine, with_earlier
from shardfmt.format.manifest import Manifest, encode_manifest, manifest_file
from shardfmt.format.versions import (
    missing_manifest,
    newest_manifest,
    newest_number,
    read_manifest,
    version_label,
)
from shardfmt.storage.store import Store
from shardfmt.write.index import with_few_index_files
from shardfmt.write.intent import Intent
from shardfmt.write.target import Target


class Publisher:
    """Commits a manifest as a dataset's next version, without any lock.

    It notes the newest version when the writer begins, and later creates the next number only if
    that is free. If another writer got there first, one that adds a version tries the number after
    it, and one that would replace the dataset gives up.
    """

    newest: int
    """The number of the newest version at the last look; 0 if there was none."""
    followed: int
    """The version that had the new one's name then, or for one without a name the newest."""

    def __init__(self, store: Store, intent: Intent) -> None:
        self.store, self.intent = store, intent
        self.look()

    def look(self) -> None:
        store, version = self.store, self.intent.version
        # A dataset that is to be replaced need not be readable.
        self.newest, base = (
            newest_manifest(store) if self.intent.adds else (newest_number(store), None)
        )
        self._check_name(base)
        names = base.names if base else {}
        self.followed = names.get(version, 0) if version else self.newest

    def publish(self, ours: Manifest, target: Target) -> int:
        """Commit under the next free number, which is returned."""
        intent, number = self.intent, self.newest
        base = read_manifest(self.store, number) if number and intent.adds else None
        taken = newest_number(self.store)  # A free number below this one is a gap.
        while True:
            number += 1
            if number > taken and self._create(number, base, ours, target):
                return number
            base = read_manifest(self.store, number)
            # Another part got there first, or the reply to our own attempt was lost.
            if base and self._is_ours(base, number, ours):
                return number
            if not intent.adds:
                raise StorageError(
                    f"Another writer published a different dataset in {self.store.location} "
                    "first, and that one stands.\nGive each writer a folder or version of its own."
                )

    def _create(self, number: int, base: Manifest | None, ours: Manifest, target: Target) -> bool:
        name = manifest_file(number)
        if self.store.exists(name):
            return False
        if self.intent.adds and number > 1 and base is None:  # `gc` never removes the newest.
            raise missing_manifest(self.store, number)
        self._check_name(base)
        try:
            following = self._following(base, ours, number, target)
            return self.store.create(name, encode_manifest(following))
        except DamageError:
            if self.store.exists(name):  # Its writer has cleared away the parts' own index files.
                return False
            raise

    def _following(
        self, base: Manifest | None, ours: Manifest, number: int, target: Target
    ) -> Manifest:
        names = dict(base.names) if base else {}
        if self.intent.version is not None:
            names[self.intent.version] = number
        if base and self.intent.append:
            appended = history.appended(base, ours)
            ours = combine({self.store.location: base, "the data to append": ours})
            ours.made_with.update(appended)
            ours = with_earlier(ours, base)
        return msgspec.structs.replace(with_few_index_files(ours, target), names=names)

    def _is_ours(self, found: Manifest, number: int, ours: Manifest) -> bool:
        if version_label(number, found) != (self.intent.version or f"@{number}"):
            return False
        if self.intent.append:
            return found.shards[len(found.shards) - len(ours.shards) :] == ours.shards
        return (found.fingerprint, found.tokenizer) == (ours.fingerprint, ours.tokenizer)

    def _check_name(self, base: Manifest | None) -> None:
        version = self.intent.version
        number = base.names.get(version or "") if base else None
        if number and not self.intent.overwrite and read_manifest(self.store, number):
            raise StorageError(
                f"{self.store.location} already has a version {version!r}.\nChoose another "
                "name, or pass --overwrite (overwrite=True) to give the name to the new one."
            )
