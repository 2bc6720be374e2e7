"""Finding the columns of tokens that a layout means, from its options and a dataset's metadata."""

from collections.abc import Mapping

import pyarrow as pa
from pyarrow import types as pt

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import types
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.token_columns import ids_of
from shardfmt.plan.layouts import PACKS_ONE_COLUMN, Pack, Pad
from shardfmt.read.reader import Reader


def token_column_names(reader: Reader, layout: Pack | Pad) -> tuple[str, ...]:
    """The layout's `column`, or else the dataset's own tokens, and any that other options name."""
    if asked := options.names("column", layout.column):
        own = [column_named(reader, layout, name) for name in asked]
    else:
        usual = [name for name in USUAL_TOKENS if _holds_tokens(reader, name)]
        usual.sort(key=lambda name: holds_documents(reader, name))
        own = list(tokenised_columns(reader)) or usual[:1]
    further = [column_named(reader, layout, name) for name in _named_elsewhere(layout)]
    if not own and not further:
        raise _no_tokens(reader, layout, USUAL_TOKENS)
    return tuple(dict.fromkeys([*own, *further]))


def one_token_column(reader: Reader, layout: Pack | Pad) -> str:
    """The same for `Pack`, and for a `Pad` that is known to take only one."""
    names, where = token_column_names(reader, layout), reader.store.location
    if len(names) > 1:
        raise UsageError(f"{where} has the tokens {options.quoted(names)}. {PACKS_ONE_COLUMN}")
    if holds_documents(reader, names[0]):
        raise UsageError(
            f"{names[0]!r} in {where} holds a list of documents for each sample, which Pack cannot "
            "keep together.\nUse Pad, or convert each document as a sample of its own."
        )
    return names[0]


def column_named(reader: Reader, layout: Pack | Pad, name: str) -> str:
    """The column of tokens that has this name, or that was tokenised from such a field."""
    for column in (name, ids_of(name), ids_of(f"{name}_input")):
        if _holds_tokens(reader, column):
            return column
    raise _no_tokens(reader, layout, (name,))


def tokenised_columns(reader: Reader) -> tuple[str, ...]:
    """The columns of tokens of a dataset that was converted from several fields."""
    tokenizer = reader.manifest.tokenizer
    return tuple(n for n in tokenizer.columns if n in reader.schema.names) if tokenizer else ()


def holds_documents(reader: Reader, column: str) -> bool:
    """Whether each sample has a list of sequences in this column, and not just one."""
    kind = _type_of(reader, column)
    return types.is_list(kind) and _is_list_of_integers(kind.value_type)


def _named_elsewhere(layout: Pack | Pad) -> list[str]:
    if isinstance(layout, Pack):
        return []
    limits = layout.length or layout.max_length
    names = list(limits) if isinstance(limits, Mapping) else []
    return [*names, layout.target] if layout.target else names


def _holds_tokens(reader: Reader, column: str) -> bool:
    kind = _type_of(reader, column)
    if not len(reader) or _is_list_of_integers(kind) or holds_documents(reader, column):
        return True
    # Where all of a column's lists are empty, no value gave it a type.
    no_items = not any(column in part.columns for part in reader.manifest.lengths)
    return bool(pt.is_list(kind) and pt.is_null(kind.value_type) and no_items)


def _type_of(reader: Reader, column: str) -> pa.DataType:
    return reader.schema.field(column).type if column in reader.schema.names else pa.null()


def _is_list_of_integers(kind: pa.DataType) -> bool:
    return types.is_list(kind) and pt.is_integer(kind.value_type)


def _no_tokens(reader: Reader, layout: Pack | Pad, wanted: tuple[str, ...]) -> UsageError:
    name = type(layout).__name__
    if found := [column for column in reader.schema.names if _holds_tokens(reader, column)]:
        amount = "one or more" if isinstance(layout, Pad) and len(found) > 1 else "one"
        fix = f"Pass {name}(..., column=) with {amount} of {options.quoted(found)}"
        if wanted[0] in _named_elsewhere(layout):
            fix = f"As a target or in a dict of lengths, name one of {options.quoted(found)}"
    else:
        fix = "Convert the text with --tokenizer (tokenizer=), or pass layout=None for samples"
    return UsageError(
        f"{name} needs a column of token ids, but {reader.store.location} has no lists of "
        f"integers named {' or '.join(map(repr, wanted))}. Its columns are "
        f"{options.quoted(reader.schema.names)}.\n{fix}."
    )
