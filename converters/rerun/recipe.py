"""Telling whether a version was made from the same input, with the same options and code."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from shardfmt.converters.formats.dataset import Inherited
from shardfmt.converters.formats.generators import Generated
from shardfmt.converters.options import Options
from shardfmt.converters.rerun.code_hash import Code, code_digest, code_of
from shardfmt.converters.rerun.input_hash import InputHash
from shardfmt.converters.rerun.settings import settings_of, tokens_asked
from shardfmt.converters.source import Inputs
from shardfmt.converters.tokens.tokenize import Tokenizing, load_tokenizing
from shardfmt.format import class_labels
from shardfmt.format.history import REVISION, Conversion
from shardfmt.format.manifest import Manifest
from shardfmt.options import quoted

_CODE = {"filter": "the filter function", "map": "the map function", "builder": "the builder"}
_NOUNS = _CODE | {
    "input": "the input",
    "builder": "the builder's code or units",
    "tokenizer": "the tokeniser or its options",
    "fingerprint": "the fingerprint",
}
_FINGERPRINT = "name your code's version with --fingerprint (fingerprint=)"


class Recipe:
    """All that decides what a call of `convert` makes, in a form that a manifest can hold.

    Options are compared by value, the input by its bytes, and a user's code by digests of what it
    does. The last is a guess, which leans towards "changed"; `fingerprint=` takes its place.
    """

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self._inputs, self._options = inputs, options
        self._sources = [source for each in inputs.values() for source in each]
        self._generated = [source for source in self._sources if isinstance(source, Generated)]
        self.source_names = [source.name for source in self._sources]
        self.input = InputHash(inputs)
        self.declared_tokens = options.declared_tokens
        self.inherited = Inherited.of(self._sources)
        self._code = self._users_code()
        given = settings_of(options, {name: code.digest for name, code in self._code.items()})
        given["input"] = self.input.outline
        kept = {name: value for name, value in given.items() if value is not None}
        self._settings: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(kept))
        self._further = {name: code.further for name, code in self._code.items()}

    def __repr__(self) -> str:
        return f"Recipe({self._settings}, {self._further})"

    @functools.cached_property
    def tokenizing(self) -> Tokenizing | None:
        """The loaded tokeniser. It is lazy, as a call that finds its work done seldom needs it."""
        return load_tokenizing(self._options)

    @functools.cached_property
    def tokens(self) -> str | None:
        return self.tokenizing.identity if self.tokenizing else None

    @functools.cached_property
    def _tokens_asked(self) -> str | None:
        return tokens_asked(self._options)

    def name(self, *more: Any) -> str:
        """The conversion's name, which calls share if they can use each other's units."""
        stamps = [file.identity or self.input.content for file in self.input.files]
        return code_digest(REVISION, self._settings, self._further, stamps, more)[:16]

    def conversion(self, content: str, splits: tuple[str, ...]) -> Conversion:
        """What a manifest notes of this call, once its units have run and hashed the input."""
        own_paths = {key for source in self._generated for key in source.files.own_paths()}
        return Conversion(
            self._settings,
            content,
            self.tokens,
            self._tokens_asked,
            splits=splits,
            revision=REVISION,
            code=self._further,
            own_paths=tuple(sorted(own_paths)),
        )

    def made_with(self, mapped: set[str]) -> dict[str, Any]:
        """What a manifest notes for its readers. `map` has changed the `mapped` columns."""
        tokenizing = self.tokenizing.made_with if self.tokenizing else {}
        labels = {
            f"{source.name} (source {number})": getattr(source, "class_labels", {})
            for number, source in enumerate(self._sources, 1)
        }
        ids = {"id_fields": self._settings.get("id_fields")}
        return tokenizing | ids | class_labels.note(labels, mapped)

    def differences(self, made: Conversion, when: float | None) -> list[str]:
        """The settings that differ from those of a conversion committed at the time `when`."""
        input = self.input
        if self._generated and (made.own_paths or not made.revision):
            input = InputHash(self._inputs, set(made.own_paths), made.revision)
        ours, theirs = self._settings | {"input": input.outline}, made.settings
        changed = [
            name
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
            or (made.revision and self._further.get(name) != made.code.get(name))
        ]
        changed = [name for name in changed if name not in self._incomparable(made)]
        is_as_asked = self._tokens_asked is not None and self._tokens_asked == made.tokens_asked
        if not is_as_asked and self.tokens != made.tokens:
            changed.append("tokenizer")
        if not changed and not input.has_content(made.content, when):
            changed.append("input")
        return changed

    def explained(self, differences: list[str]) -> str:
        """Sentences on what has changed, for the error that refuses a folder."""
        if "fingerprint" in differences:  # It takes the place of the code's digests.
            differences = [name for name in differences if name not in _CODE]
        nouns = ", ".join(_NOUNS.get(name, name) for name in differences)
        text = f"Since it was made, this has changed: {nouns}."
        if _CODE.keys() >= set(differences) and self._options.fingerprint is None:
            text += f" If only values that do not matter differ, {_FINGERPRINT} from now on."
        return text

    def doubts(self, made: Conversion, manifest: Manifest, location: str) -> Iterator[str]:
        """The warnings for a call that takes the conversion `made` for its own."""
        if not made.revision and (corrected := list(self._corrected_since_release(made, manifest))):
            yield (
                f"{location} was made by an earlier release, which {', and '.join(corrected)}. It "
                "is kept as it is. Pass --overwrite (overwrite=True) to convert it again."
            )
        if opaque := sorted({kind for code in self._code.values() for kind in code.opaque}):
            yield (
                f"{location} is kept as it is, but your code uses objects whose content cannot be "
                f"compared, of the type {quoted(opaque)}. If that content has changed, pass "
                f"--overwrite (overwrite=True). To be sure in future, {_FINGERPRINT}."
            )

    def _users_code(self) -> dict[str, Code]:
        options, is_named = self._options, self._options.fingerprint is not None
        functions = {"filter": options.filter, "map": options.map}
        found = {
            name: code_of(name if is_named else function)
            for name, function in functions.items()
            if function is not None
        }
        if self._generated:
            found["builder"] = Code.joined(
                [code_of(None if is_named else each.code, each.units) for each in self._generated]
            )
        return found

    def _incomparable(self, made: Conversion) -> list[str]:
        """The code that holds an open dataset, which revision 0 hashed by its private parts."""
        return [
            name
            for name, code in self._code.items()
            if code.holds_dataset
            and not made.revision
            and made.settings.get(name) not in (None, code.digest)
        ]

    def _corrected_since_release(self, made: Conversion, manifest: Manifest) -> Iterator[str]:
        """What revision 0 could get wrong in this call."""
        if self._options.chat_field is not None:
            yield "could drop or mislabel parts of a chat under its chat template"
        elif _splits_special_tokens(self._options.tokenizer):
            yield "ignored the tokeniser's split_special_tokens"
        if b"arrow.json" in manifest.schema:
            yield "stored a JSON column as text"
        for name, code in self._code.items():
            if name in self._incomparable(made):
                yield f"noted {_CODE[name]} in a way that can no longer be compared"
            elif code.has_further_values:
                yield f"would have missed a change in some values that {_CODE[name]} uses"


def _splits_special_tokens(tokenizer: Any) -> bool:
    """Judged without loading the tokeniser. One that is loaded counts as changed anyway."""
    if isinstance(tokenizer, str | os.PathLike):
        with suppress(OSError, ValueError, AttributeError):
            config = Path(tokenizer, "tokenizer_config.json").expanduser().read_bytes()
            return bool(json.loads(config).get("split_special_tokens"))
    return False
