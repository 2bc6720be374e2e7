"""One manifest from several, for parts, appending and merging. No shard is read."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from shardfmt.errors import InputError, UsageError
from shardfmt.format import types
from shardfmt.format.manifest import (
    ListColumn,
    Manifest,
    Shard,
    Tokenizer,
    decode_schema,
    fingerprint,
    stored_type,
)


def combine(manifests: Mapping[str, Manifest]) -> Manifest:
    """Their samples end to end. The keys name them in errors."""
    pieces, kind = list(manifests.values()), pa.struct([])
    filled = {place: piece for place, piece in manifests.items() if piece.shards}
    for place, piece in (filled or manifests).items():  # An empty piece's types show nothing.
        kind = _unified(kind, pa.struct(decode_schema(piece.schema)), place)
    shards = [shard for piece in pieces for shard in piece.shards]
    schema = logical_schema(kind, shards)
    encoded = schema.serialize().to_pybytes()
    lists = [field.name for field in schema if types.is_number_list(field.type)]
    first = pieces[0].made_with
    return Manifest(
        fingerprint=fingerprint(encoded, shards),
        schema=encoded,
        tokenizer=common_tokenizer(manifests),
        made_with={k: v for k, v in first.items() if all(p.made_with.get(k) == v for p in pieces)},
        lists={name: _list_column(name, pieces) for name in lists},
        runs=[name for piece in pieces for name in piece.runs],
        lengths=[part for piece in pieces for part in piece.lengths],
        shards=shards,
    )


def logical_schema(kind: pa.StructType, shards: list[Shard]) -> pa.Schema:
    """The columns of samples that were given as `kind` and are stored in `shards`."""
    # The stored types show where integers are too large to be read as floats.
    joint = types.unify(kind, stored_type(shards), exact=False)
    return pa.schema(field for field in joint if field.name != types.ID)


def common_tokenizer(manifests: Mapping[str, Manifest]) -> Tokenizer | None:
    """Data that was tokenised elsewhere names no tokeniser, and is taken on trust."""
    known = [(place, each.tokenizer) for place, each in manifests.items() if each.tokenizer]
    for place, tokenizer in known[1:]:
        if tokenizer.fingerprint != known[0][1].fingerprint:
            raise UsageError(
                f"{known[0][0]} was tokenised with {known[0][1].name}, but {place} with "
                f"{tokenizer.name}, which has another vocabulary.\nConvert both with one tokeniser."
            )
    return known[0][1] if known else None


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
