"""The datasets that a call of `convert` makes: finding out whether they are there."""

from contextlib import suppress

from shardfmt.converters.files.inputs import WHOLE
from shardfmt.converters.rerun.recipe import Recipe
from shardfmt.converters.run.launcher import is_one_of_many
from shardfmt.errors import DamageError, StorageError
from shardfmt.format import history
from shardfmt.format.history import Conversion
from shardfmt.format.manifest import Manifest, manifest_file
from shardfmt.format.versions import manifest_number, newest_manifest, newest_number, read_manifest
from shardfmt.options import quoted
from shardfmt.storage.store import Store
from shardfmt.write.intent import Intent
from shardfmt.write.output import Output
from shardfmt.write.target import Target


class Destination:
    """One dataset: the output folder, or a split in it."""

    def __init__(self, store: Store, intent: Intent, recipe: Recipe, repeat: int) -> None:
        """`repeat` is how often this process has made the same unnamed append before."""
        self.store, self._intent, self._recipe, self._repeat = store, intent, recipe, repeat
        self.made: Conversion | None = None
        """What the manifest says of this conversion, once it is committed."""
        self._changes: list[str] = []
        self._newest = -1
        self._committed_at: float | None = None
        self.passed_over: int | None = None
        """The version that is to be replaced, even if the same call made it."""

    @property
    def conversion(self) -> Conversion:
        """The manifest's note of this call. It may be asked for only once the call is done."""
        assert self.made is not None
        return self.made

    def is_older_than(self, time: float) -> bool:
        """Whether the conversion that was found here is known to be from before then."""
        return self._committed_at is not None and self._committed_at < time

    def is_done(self) -> bool:
        """Whether this call has been committed here. Until a commit, asking costs one request."""
        if self.made is None and (self._newest < 0 or self._has_news()):
            is_first_look, self._newest = self._newest < 0, newest_number(self.store)
            with suppress(DamageError):  # Whoever then writes here meets it again, if it matters.
                self.made = self._find(is_first_look)
        return self.made is not None

    def open(self, target: Target) -> Output | None:
        """Check that the folder may be written to. None if there turns out to be no need."""
        try:
            output = Output(self.store, self._intent, target=target)
        except StorageError as error:
            if self.is_done():
                return None
            if not self._changes:
                raise
            first, _, rest = str(error).partition("\n")
            raise StorageError(f"{first} {self._recipe.explained(self._changes)}\n{rest}") from None
        # Only now, so that whatever is committed later is something that `output` will look at.
        return None if self.is_done() else output

    def _has_news(self) -> bool:
        return self.store.exists(manifest_file(self._newest + 1))

    def _find(self, is_first_look: bool) -> Conversion | None:
        intent, (number, manifest) = self._intent, newest_manifest(self.store)
        if manifest and intent.version is not None:
            number = manifest.names.get(intent.version, 0)
            manifest = read_manifest(self.store, number) if number else None
        # Under a launcher, the dataset may be the work of ranks that were quicker.
        if intent.overwrite and is_first_look and not is_one_of_many():
            self.passed_over = number
        if manifest is None or number == self.passed_over:
            self._repeat = 0
            return None
        # A later append would make an input look older than its own conversion.
        is_plain = len(history.conversions(manifest)) == 1 or intent.version is not None
        when = self.store.modified(manifest_file(number)) if is_plain else None
        self._committed_at = when
        alike = []
        for made in filter(None, self._candidates(manifest)):
            self._changes = self._recipe.differences(made, when)
            alike += [] if self._changes else [made]
        if is_first_look:  # The dataset may have been replaced since those appends.
            self._repeat = min(self._repeat, len(alike))
        return alike[-1] if len(alike) > self._repeat else None

    def _candidates(self, manifest: Manifest) -> list[Conversion | None]:
        """A rank may be so late that the others have gone on to their next call."""
        intent, made = self._intent, history.conversions(manifest)
        if intent.version is not None:
            return made[-1:]
        if intent.append:
            return [each for each in made if each and each.settings.get("append") is True]
        return made[:1]


def refuse_old_splits(root: Store, splits: list[str]) -> None:
    """Refuse to overwrite only some of an earlier call's splits.

    An old `validation` that stayed behind could hold samples of the new `train`.
    """
    replaced = splits
    if WHOLE in splits:
        paths = (name.partition("/") for name in root.files())
        replaced = [folder for folder, _, rest in paths if manifest_number(rest)]
    old = {
        name
        for together in {_made_together(root, split) for split in set(replaced)}
        for name in together
        if name not in splits and _made_together(root, name) == together
    }
    if old:
        raise StorageError(
            f"An earlier conversion to {root.location} made splits that this one would leave "
            f"behind: {quoted(sorted(old))}.\nDelete them, or choose another folder."
        )


def _made_together(root: Store, split: str) -> tuple[str, ...]:
    """The splits of the call that made this one."""
    with suppress(DamageError):
        manifest = newest_manifest(root.child(split))[1]
        if manifest and (made := history.conversions(manifest)[0]) and split in made.splits:
            return made.splits
    return ()
