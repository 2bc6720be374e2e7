"""The keys of the batches of a `Pad` with several token columns, the same for all sources."""

from collections.abc import Sequence
from dataclasses import replace

from shardfmt import options
from shardfmt.batch.column_checks import check_no_nulls
from shardfmt.batch.columns import Names, TokenColumns, pad_and_filler_ids
from shardfmt.batch.fields import Field
from shardfmt.batch.schema import BatchSchema
from shardfmt.errors import UsageError
from shardfmt.format.label_columns import LABELS, PADDING, TARGETS
from shardfmt.format.token_columns import INPUT_IDS, is_mask
from shardfmt.format.trained import prefix_of


def in_one_order(found: list[list[Field]]) -> list[list[Field]]:
    """Each source's fields in the order of the first source's, which they must match."""

    def kind(field: Field) -> tuple[str, bool, bool, int | None]:
        return field.prefix, field.is_target, field.holds_documents, field.layout._limit

    kinds = list(map(kind, found[0]))
    for fields in found:
        names = options.quoted(field.column for field in fields)
        where = fields[0].reader.store.location
        if len({kind(field)[:2] for field in fields}) < len(fields):
            raise UsageError(f"{names} in {where} would get the same keys. Choose with column=.")
        if set(map(kind, fields)) != set(kinds):
            raise UsageError(
                f"{where} has the tokens {names}, but {found[0][0].reader.store.location} has "
                f"{options.quoted(field.column for field in found[0])}.\n"
                "Mix sources with fields of the same names and kinds, or choose with Pad(column=)."
            )
    return [sorted(fields, key=lambda field: kinds.index(kind(field))) for fields in found]


def roles_of(same: Sequence[Field], has_target: bool) -> Names:
    """Which keys to build of a field, given what it is in each source."""
    field = same[0]
    if field.is_target:
        return (LABELS,)
    roles = tuple(field.layout.keys or (INPUT_IDS, PADDING))
    if not field.layout.keys and any(each.states_labels for each in same):
        roles += (LABELS,)
    return tuple(role for role in roles if role != LABELS or not has_target)


def keys_of(field: Field, roles: Names) -> dict[str, str]:
    """The key in a batch for each of a field's per-token arrays."""
    return {role: field.prefix + role for role in roles} | {name: name for name in field.alongside}


def documents_key(field: Field) -> str:
    """The key of the flags that tell a row's documents from the places that only pad its list."""
    return f"{prefix_of(field.column) or 'documents_'}mask"


def schema_of_fields(
    fields: list[list[Field]], roles: list[Names], chosen: list[Names], is_named: bool
) -> BatchSchema:
    """`fields` and `chosen` have an entry for each source, and `roles` one for each field."""
    sources, keys = [], []
    for own, names in zip(fields, chosen, strict=True):
        reader, layout = own[0].reader, own[0].layout
        built = [key for pair in zip(own, roles, strict=True) for key in keys_of(*pair).values()]
        built += [documents_key(field) for field in own if field.holds_documents]
        of_fields = tuple(dict.fromkeys(name for field in own for name in field.columns))
        others = [name for name in names if name not in of_fields and not is_mask(name)]
        others = [n for n in others if (is_named or n in TARGETS) and n not in layout.ignore]
        if clashing := [name for name in others if name in built]:
            raise UsageError(
                f"Pad builds {clashing[0]!r} itself, but {reader.store.location} has a column of "
                f"that name.\nPass ignore=[{clashing[0]!r}] to Pad."
            )
        check_no_nulls(reader, others)
        ids = pad_and_filler_ids(reader, layout)
        source = TokenColumns(reader, own[0].column, names, is_named, *ids, of_fields=of_fields)
        sources.append(replace(source, others=tuple(others)))
        keys.append((tuple(built), tuple(others)))
    return BatchSchema(sources, keys)
