"""The options of one call of `convert`, checked before any work starts."""

import codecs
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from typing import Any

import pyarrow as pa

from shardfmt import options as checks
from shardfmt.converters.formats import REGISTRY
from shardfmt.converters.run.schema import schema_of
from shardfmt.converters.user_code import function_of
from shardfmt.errors import UsageError
from shardfmt.storage import Location
from shardfmt.write.intent import Intent
from shardfmt.write.samples import id_field_names
from shardfmt.write.shards import SHARD_SIZE, compression_of, shard_size_of

TEXT_UNITS = ("line", "paragraph", "file")
TOKEN_TYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t"}

Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `convert`, whose docstring says what each means.

    It takes them as users give them, and holds each in the one form that its annotation shows.
    An option that changes the output must also be listed in `rerun/settings.py`.
    """

    # Tokenising.
    tokenizer: Any = None
    text_field: tuple[str, ...] | None = None
    keep_text: bool = False
    eos_token: str | int | None = None
    pad_token: str | int | None = None
    add_bos: bool | None = None
    add_eos: bool | None = None
    chat_field: tuple[str, ...] | None = None
    prompt_field: tuple[str, ...] | None = None
    completion_field: tuple[str, ...] | None = None
    chat_template: Location | None = None
    chat_template_kwargs: Mapping[str, Any] | str | None = None
    train_on: str = "assistant"

    # Reading files. None leaves the matter to be decided from each file.
    format: str | None = None
    header: bool | None = None
    column_names: tuple[str, ...] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    text_unit: str | None = None
    token_type: str | None = None
    skip_bad_rows: bool = False

    # What is done to the records, in this order.
    id_fields: tuple[str, ...] | None = None
    filter: Callable[[Record], object] | None = None
    map: Callable[[Record], Mapping[str, Any]] | None = None
    columns: tuple[str, ...] | None = None
    schema: pa.Schema | None = None
    validation: float | None = None
    deduplicate: bool = False

    # Where the work is done.
    workers: int | None = None
    executor: Executor | None = None
    progress: Callable[[int, int], None] | None = None

    # The output, and reruns.
    shard_size: int = shard_size_of(SHARD_SIZE)
    compression: str = "zstd"
    version: str | int | None = None
    append: bool = False
    overwrite: bool = False
    fingerprint: str | None = None

    def __post_init__(self) -> None:
        Intent.of(self.version, self.append, self.overwrite)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _PARSERS and value is not field.default:
                object.__setattr__(self, field.name, _PARSERS[field.name](field.name, value))

    @property
    def intent(self) -> Intent:
        """What is to become of the versions that the output folder has."""
        return Intent.of(self.version, self.append, self.overwrite)

    @functools.cached_property
    def declared_tokens(self) -> tuple[int | None, int | None]:
        """The ids of the end and the pad token, for data that is tokenised already."""
        if self.tokenizer is not None:
            return None, None
        return _declared("eos_token", self.eos_token), _declared("pad_token", self.pad_token)

    def __getstate__(self) -> dict[str, Any]:
        """Workers get no copy of what only the calling process uses."""
        state = vars(self) | {"declared_tokens": self.declared_tokens}  # It needs `tokenizer`.
        return state | dict.fromkeys(["tokenizer", "executor", "progress"])


def one_or_list(fields: tuple[str, ...] | None) -> str | list[str] | None:
    """The fields of an option as manifests hold them, where a single one is not in a list."""
    if fields is None:
        return None
    return fields[0] if len(fields) == 1 else list(fields)


def _declared(name: str, token: str | int | None) -> int | None:
    if isinstance(token, str):
        raise UsageError(
            f"{name} is the text {token!r:.60}, which can apply only when tokenising. Pass "
            "--tokenizer (tokenizer=) too, or the token's id if the data is tokenised already."
        )
    return None if token is None else checks.whole(name, token, 0)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value


def _fields(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, set | frozenset):  # Its order differs between processes.
        value = sorted(value)
    if not (fields := checks.names(name, value)):
        raise UsageError(f"{name} is empty. Pass a field's name, or a list of them.")
    return fields


def _column_names(name: str, value: Any) -> tuple[str, ...]:
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = checks.names(name, given)
    if not names or len(names) < len(given):
        raise UsageError(f"{name} must give each column a name of its own, not {given!r}.")
    return names


def _delimiter(name: str, value: Any) -> str:
    character = _DELIMITER_NAMES.get(value, value) if isinstance(value, str) else ""
    if len(character) != 1 or not character.isascii() or character in '"\r\n\0':
        raise UsageError(
            f'{name} must be "tab" or one ASCII character, such as ";", not {value!r}.'
        )
    return character


def _encoding(name: str, value: Any) -> str:
    try:
        "a".encode(value)  # Unlike a look-up, this refuses codecs such as base64.
        return codecs.lookup(value).name
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f'{name} must name a text encoding, such as "cp1252", not {value!r}.'
        ) from None


def _share(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise UsageError(f"{name} must be a share between 0 and 1, such as 0.01, not {value!r}.")
    return float(value)


def _executor(name: str, value: Any) -> Any:
    if hasattr(value, "get_executor"):  # A Dask client, whose own futures are not standard.
        value = value.get_executor()
    if not hasattr(value, "submit"):
        raise UsageError(f"{name} must be a concurrent.futures.Executor, not {value!r:.80}.")
    return value


def _fingerprint(name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise UsageError(f'{name} must be a text or a number, such as "v2", not {value!r:.80}.')
    return str(value)


# Each takes an option's name and the value that was given, and returns the value to hold.
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "text_field": _fields,
    "add_bos": _flag,
    "add_eos": _flag,
    "chat_field": _fields,
    "prompt_field": _fields,
    "completion_field": _fields,
    "train_on": functools.partial(checks.choice, allowed=["assistant", "all"]),
    "format": lambda name, value: checks.choice(name, value, list(REGISTRY)),
    "header": _flag,
    "column_names": _column_names,
    "delimiter": _delimiter,
    "encoding": _encoding,
    "text_unit": functools.partial(checks.choice, allowed=TEXT_UNITS),
    "token_type": functools.partial(checks.choice, allowed=TOKEN_TYPES),
    "skip_bad_rows": _flag,
    "id_fields": lambda _, value: id_field_names(value),
    "filter": function_of,
    "map": function_of,
    "columns": checks.names,
    "schema": lambda _, value: schema_of(value),
    "validation": _share,
    "deduplicate": lambda _, value: bool(value),
    "workers": checks.whole,
    "executor": _executor,
    "shard_size": lambda _, value: shard_size_of(value),
    "compression": lambda _, value: compression_of(value),
    "fingerprint": _fingerprint,
}
