"""What `convert` is given, as sources by split."""

import inspect
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from shardfmt.converters import user_code
from shardfmt.converters.builder import Builder
from shardfmt.converters.files.discover import find_sources
from shardfmt.converters.formats.dataset import stored_source
from shardfmt.converters.formats.generators import builder_splits
from shardfmt.converters.formats.media.classes import with_labels
from shardfmt.converters.options import Options
from shardfmt.converters.source import Inputs, Source
from shardfmt.errors import InputError, StorageError, UsageError
from shardfmt.format.manifest import manifest_file
from shardfmt.options import quoted
from shardfmt.read.dataset import Dataset
from shardfmt.read.dataset import open as open_dataset
from shardfmt.storage import open_store
from shardfmt.storage.store import Store

WHOLE = ""
"""In place of a split's name, where there are no splits."""

_SPLIT = re.compile(r"(?!(pending|versions)\Z)\w[\w.-]{0,199}")


class _SavedSplits(msgspec.Struct):
    splits: list[str]


def find_inputs(source: Any, out: Store, options: Options) -> Inputs:
    return with_labels(_inputs(_resolved(source, options), out, options))


def _inputs(source: Any, out: Store, options: Options) -> Inputs:
    if isinstance(source, Dataset):
        return {WHOLE: [stored_source(source._reader, options)]}
    if isinstance(source, list | tuple) and source and _may_be_source(source):
        items = [_resolved(item, options) for item in source]
        if all(isinstance(item, str) for item in items):
            return _by_split(find_sources(items, out, options))
        each = [_inputs(item, out, options) for item in items]
        if len(each) == 1:
            return each[0]
        return {WHOLE: [found for inputs in each for found in _whole(inputs, "A list's item")]}
    if isinstance(source, type) and issubclass(source, _builder_kinds()):
        source = _instance(source)
    if isinstance(source, Mapping) and source and all(map(_may_be_source, source.values())):
        return {
            _split_name(name): _whole(
                _inputs(_resolved(item, options), out, options), f"The split {name!r}"
            )
            for name, item in source.items()
        }
    if isinstance(source, _builder_kinds()):
        find: Any = (
            builder_splits if isinstance(source, Builder) else _hugging_face().builder_splits
        )
        found = find(source, options.skip_bad_rows, out)
        return {WHOLE if s is None else _split_name(s): [each] for s, each in found.items()}
    if isinstance(source, _of_datasets("Dataset", "IterableDataset")):
        return {WHOLE: [_hugging_face().dataset_source(source, options.skip_bad_rows, out)]}
    return _by_split(find_sources(source, out, options))


def _by_split(sources: list[Source]) -> Inputs:
    inputs: Inputs = {}
    for source in sources:
        split = getattr(source, "in_split", None)
        inputs.setdefault(WHOLE if split is None else _split_name(split), []).append(source)
    if WHOLE in inputs and len(inputs) > 1:
        raise UsageError(
            f"{inputs[WHOLE][0].name} belongs to none of the splits "
            f"{quoted(filter(None, inputs))} that the other sources have. Convert it by itself."
        )
    return inputs or {WHOLE: []}


def _resolved(source: Any, options: Options) -> Any:
    """What a script defines, one of our datasets, the splits of a `save_to_disk`, or the source."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.fspath(source)
    if not options.format and (reference := user_code.parse_reference(path)):
        file, name = reference
        return user_code.named_in(file, name) if name else _only_builder(file)
    # A remote path with an ending is a file or a glob, and is spared the request.
    if os.path.isdir(os.path.expanduser(path)) or re.fullmatch(r"(?!http)\w+://.*/[^./]*", path):
        is_dataset = False
        with suppress(StorageError):
            is_dataset = not options.format and open_store(path).exists(manifest_file(1))
        if is_dataset:
            return open_dataset(path)
        with suppress(StorageError, msgspec.DecodeError, UnicodeDecodeError):
            saved = msgspec.json.decode(
                open_store(path).read("dataset_dict.json"), type=_SavedSplits
            )
            return {name: f"{path.rstrip('/')}/{name}" for name in saved.splits} or path
    return path


def _only_builder(file: str) -> type:
    module = user_code.load_script(file)
    defined = [
        kind
        for kind in dict.fromkeys(v for v in vars(module).values() if isinstance(v, type))
        if kind.__module__ == module.__name__ and issubclass(kind, _builder_kinds())
    ]
    leaves = [kind for kind in defined if sum(issubclass(other, kind) for other in defined) == 1]
    if not leaves:
        raise UsageError(
            f"{file} defines no subclass of shardfmt.Builder or of Hugging Face's "
            "GeneratorBasedBuilder. To convert its text, pass --format text."
        )
    if len(leaves) > 1:
        names = quoted(kind.__name__ for kind in leaves)
        raise UsageError(f"{file} defines the builders {names}. Choose one, as in {file}:NAME.")
    return leaves[0]


def _instance(kind: type) -> Any:
    if issubclass(kind, Builder) and inspect.isabstract(kind):
        raise UsageError(f"{kind.__name__} needs a method generate(self, unit) that yields dicts.")
    try:
        return kind()
    except user_code.FAULTS as error:
        raise InputError(
            f"{kind.__name__}() failed: {user_code.explained(error)}\nIf it needs arguments, make "
            "an instance, and pass that or FILE.py:NAME."
        ) from error


def _whole(inputs: Inputs, what: str) -> list[Source]:
    if WHOLE not in inputs:
        raise UsageError(f"{what} has the splits {quoted(inputs)}. Convert it by itself.")
    return inputs[WHOLE]


def _split_name(name: Any) -> str:
    text = str(name) if isinstance(name, (str, *_of_datasets("NamedSplit"))) else ""
    if not _SPLIT.fullmatch(text):
        raise UsageError(
            f"{name!r:.80} cannot name a split, which is a subfolder. Use letters, digits, _, - "
            "and dots, and neither 'pending' nor 'versions'."
        )
    return text


def _may_be_source(value: Any) -> bool:
    """Tells a dict of splits from a record, for which `find_sources` has advice."""
    if isinstance(value, list | tuple):
        return all(map(_may_be_source, value))
    return not isinstance(value, int | float | bytes | Mapping | type(None))


def _builder_kinds() -> tuple[type, ...]:
    return Builder, *_of_datasets("GeneratorBasedBuilder", "ArrowBasedBuilder")


def _of_datasets(*names: str) -> tuple[type, ...]:
    """Some of Hugging Face's classes, if anything can be of them. The import takes seconds."""
    module = sys.modules.get("datasets")
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


def _hugging_face() -> Any:
    from shardfmt.converters.formats.huggingface import inputs

    return inputs
