"""One manifest from several, for parts, appending and merging. No shard is read."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import msgspec
import pyarrow as pa

from shardfmt.errors import InputError, UsageError
from shardfmt.format import class_labels, types
from shardfmt.format.manifest import (
    Declared,
    Earlier,
    ListColumn,
    Manifest,
    Shard,
    Tokenizer,
    decode_schema,
    fingerprint,
    stored_type,
)


def combine(manifests: Mapping[str, Manifest]) -> Manifest:
    """One manifest with the samples of all these, end to end. Errors call them by their keys."""
    pieces, kind = list(manifests.values()), pa.struct([])
    filled = {place: piece for place, piece in manifests.items() if piece.shards}
    for place, piece in (filled or manifests).items():  # An empty piece's types show nothing.
        kind = _unified(kind, pa.struct(decode_schema(piece.schema)), place)
    _warn_of_missing_tokens(filled)
    shards = [shard for piece in pieces for shard in piece.shards]
    schema = logical_schema(kind, shards)
    encoded = schema.serialize().to_pybytes()
    lists = [field.name for field in schema if types.is_number_list(field.type)]
    return Manifest(
        # Old shards alone keep their format, and so the batches that go with their fingerprint.
        format=max(piece.format for piece in (filled or manifests).values()),
        fingerprint=fingerprint(encoded, shards),
        schema=encoded,
        tokenizer=common_tokenizer(manifests),
        declared=common_declared(manifests),
        made_with=common_made_with(pieces) | _note_of_classes(filled or manifests),
        lists={name: _list_column(name, pieces) for name in lists},
        runs=[name for piece in pieces for name in piece.runs],
        blocks=[file for piece in pieces for file in piece.blocks],
        lengths=[part for piece in pieces for part in piece.lengths],
        earlier=pieces[0].earlier if len(pieces) == 1 else [],
        shards=shards,
    )


def with_earlier(whole: Manifest, base: Manifest) -> Manifest:
    """`whole`, with a note that it is `base` and then further shards."""
    schema = None if base.schema == whole.schema else base.schema
    note = Earlier(base.format, base.fingerprint, len(base.shards), base.lists, schema)
    return msgspec.structs.replace(whole, earlier=[*base.earlier, note])


def earlier_manifest(manifest: Manifest, wanted: str) -> Manifest | None:
    """The version of this fingerprint that `manifest` grew from, if it has a note of one.

    Its files of runs and of block tables are still those of `manifest`, which begin with its own.
    """
    schema = manifest.schema
    for number, note in reversed(list(enumerate(manifest.earlier))):
        schema, shards = note.schema or schema, manifest.shards[: note.shards]
        if note.fingerprint == wanted == fingerprint(schema, shards):
            samples = sum(shard.samples for shard in shards)
            ends = accumulate(part.samples for part in manifest.lengths)
            return msgspec.structs.replace(
                manifest,
                format=note.format,
                fingerprint=wanted,
                schema=schema,
                lists=note.lists,
                lengths=manifest.lengths[: sum(end <= samples for end in ends)],
                earlier=manifest.earlier[:number],
                shards=shards,
            )
    return None


def logical_schema(kind: pa.StructType, shards: list[Shard]) -> pa.Schema:
    """The columns of samples that were given as `kind` and are stored in `shards`."""
    # The stored types show where integers are too large to be read as floats.
    joint = types.unify(kind, stored_type(shards), exact=False)
    return pa.schema(field for field in joint if field.name != types.ID)


def common_made_with(pieces: list[Manifest]) -> dict[str, Any]:
    """The notes on which they all agree, but for the names of classes."""
    first = pieces[0].made_with if pieces else {}
    agreed = {k: v for k, v in first.items() if all(p.made_with.get(k) == v for p in pieces)}
    return {key: value for key, value in agreed.items() if key != class_labels.KEY}


def _note_of_classes(manifests: Mapping[str, Manifest]) -> dict[str, Any]:
    labels = {place: class_labels.of(each) for place, each in manifests.items()}
    unnamed = {
        name
        for place, each in manifests.items()
        for name in decode_schema(each.schema).names
        if name not in labels[place]
    }
    return class_labels.note(labels, unnamed)


def _warn_of_missing_tokens(manifests: Mapping[str, Manifest]) -> None:
    tokenised = {
        name: place
        for place, each in manifests.items()
        for name in (each.tokenizer.token_columns if each.tokenizer else ())
    }
    for place, each in manifests.items():
        columns = decode_schema(each.schema).names if tokenised else []
        if missing := [name for name in tokenised if name not in columns]:
            warnings.warn(
                f"There is no {missing[0]!r} in {place}, as there is in {tokenised[missing[0]]}. "
                "Samples without tokens are not trained on. Convert both with the same "
                "--tokenizer (tokenizer=) and fields.",
                stacklevel=2,
            )


def common_tokenizer(manifests: Mapping[str, Manifest]) -> Tokenizer | None:
    """The tokeniser that these manifests share.

    Data that was tokenised elsewhere names no tokeniser, and is taken on trust.
    """
    known = [(place, each.tokenizer) for place, each in manifests.items() if each.tokenizer]
    for place, tokenizer in known[1:]:
        if tokenizer.fingerprint != known[0][1].fingerprint:
            raise UsageError(
                f"{known[0][0]} was tokenised with {known[0][1].name}, but {place} with "
                f"{tokenizer.name}, which has another vocabulary.\nConvert both with one tokeniser."
            )
    if not known:
        return None
    columns = tuple(dict.fromkeys(name for _, each in known for name in each.token_columns))
    return msgspec.structs.replace(known[0][1], columns=columns if len(columns) > 1 else ())


def common_declared(manifests: Mapping[str, Manifest]) -> Declared | None:
    """The declared end and pad tokens that these manifests share.

    A manifest that declares no end token is taken on trust, and any pad token will do.
    """
    declared = [each.declared for each in manifests.values() if each.declared]
    if not declared:
        return None
    ends = [(place, each.eos_id) for place, each in manifests.items() if each.eos_id is not None]
    for place, end in ends[1:]:
        if end != ends[0][1]:
            raise UsageError(
                f"{ends[0][0]} has the end token {ends[0][1]}, but {place} has {end}.\n"
                "If both come from one tokeniser, convert them with the same --eos-token."
            )
    pads = (each.pad_id for each in declared if each.pad_id is not None)
    return Declared(ends[0][1] if ends else None, next(pads, None))


def _unified(before: pa.StructType, kind: pa.StructType, place: str) -> pa.StructType:
    """Unlike within one source, types that clash are taken for a mistake and not kept as JSON."""
    try:
        joint = types.unify(before, kind, exact=False)
    except InputError as error:
        raise InputError(f"{place} does not fit what comes before it: {error}") from None
    clashes = set(_json_paths(joint)).difference(_json_paths(before), _json_paths(kind))
    resized = _vectors(before) & _vectors(kind) - _vectors(joint)
    for name in sorted(resized.union(path[0] for path in clashes)):
        raise InputError(
            f"{place} does not fit what comes before it: {name!r} is "
            f"{types.describe(kind[name].type)} there, but {types.describe(before[name].type)} "
            "before. Give it one type everywhere."
        )
    return joint


def _vectors(kind: pa.StructType) -> set[str]:
    lists = (field for field in kind if pa.types.is_fixed_size_list(field.type))
    return {field.name for field in lists if pa.types.is_floating(field.type.value_type)}


def _json_paths(kind: pa.DataType) -> Iterator[tuple[str, ...]]:
    if types.is_json(kind):
        yield ()
    for child in map(kind.field, range(kind.num_fields)):
        yield from ((child.name, *path) for path in _json_paths(child.type))


def _list_column(name: str, pieces: list[Manifest]) -> ListColumn:
    known = [piece.lists[name] for piece in pieces if name in piece.lists]
    # A piece that has lengths for the column, but no number in it, has only null items.
    untyped = (part for piece in pieces if name not in piece.lists for part in piece.lengths)
    return ListColumn(
        tokens=sum(column.tokens for column in known),
        longest=max((column.longest for column in known), default=0),
        null_items=any(f.null_items for f in known)
        or any(name in part.columns for part in untyped),
    )
