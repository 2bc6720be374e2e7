"""The drawn samples, with their tokens decoded and as many large values as a page can hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.tokens.decode import Decoder, Sequence, sequences_of
from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags
from shardfmt.format.token_columns import is_mask
from shardfmt.read import large
from shardfmt.read.reader import Reader
from shardfmt.read.samples import sample_type, to_samples
from shardfmt.report.columns import MOST_COLUMNS
from shardfmt.report.facts import class_names, token_columns
from shardfmt.report.survey import Survey
from shardfmt.report.values import Allowance, Group, Presenter, Shown, Text, Tokens
from shardfmt.storage.ahead import map_ahead
from shardfmt.wording import counted, size

# A chat's last reply is what it trains on, so the end of a long sample is shown too.
_FIRST_TOKENS, _LAST_TOKENS = 600, 400
_MOST_SEQUENCES = 12


@dataclass(frozen=True)
class Card:
    """One sample."""

    index: int
    id: str
    fields: Group


def decoder_for(reader: Reader, tokenizer: str | None) -> tuple[Decoder | None, list[str]]:
    """The decoder of a dataset's tokens. If its own tokeniser is not at hand: none, and why."""
    if not token_columns(reader.manifest):
        return None, []
    try:
        return Decoder(reader.manifest.tokenizer, tokenizer), []
    except UsageError as error:
        if tokenizer is not None:
            raise
        reason = str(error).replace("\n", " ")
        return None, [f"The tokens of {reader.store.location} are shown as numbers. {reason}"]


def cards_of(reader: Reader, survey: Survey, decoder: Decoder | None) -> list[Card]:
    kind = sample_type(reader, reader.schema.names)
    tables = list(map(survey.stored_sample, survey.drawn))
    samples = [next(to_samples(t, [n], kind)) for t, n in zip(tables, survey.drawn, strict=True)]
    _read_large_values(reader, tables, samples)
    for column, names in class_names(reader.manifest).items():
        for sample in samples:
            if isinstance(number := sample.get(column), int) and number in names:
                sample[column] = f"{number} ({names[number]})"
    columns, embedded = token_columns(reader.manifest), Allowance()
    return [_card(sample, columns, decoder, Presenter(embedded)) for sample in samples]


def _read_large_values(
    reader: Reader, tables: list[pa.Table], samples: list[dict[str, Any]]
) -> None:
    """Put each into its sample, or once the allowance is spent, a `Text` that says so."""
    allowance, wanted = Allowance(), []
    for table, sample in zip(tables, samples, strict=True):
        for name in (field.name for field in table.schema if types.is_references(field.type)):
            reference = arrays.concat(table[name].chunks)
            stored = int(large.sizes(reference).sum())
            if allowance.spend(stored):
                wanted.append((sample, name, reference))
            else:
                sample[name] = Text("", f"{size(stored)}, left out to keep the page small")

    def read(each: tuple[dict[str, Any], str, pa.Array]) -> Any:
        return next(large.each_value(reader, *each[1:]))

    values = map_ahead(read, wanted, reader.store.is_remote)
    for (sample, name, _), value in zip(wanted, values, strict=True):
        sample[name] = value


def _card(
    sample: dict[str, Any], columns: tuple[str, ...], decoder: Decoder | None, presenter: Presenter
) -> Card:
    index, sample_id = sample.pop(types.INDEX), sample.pop(types.ID)
    columns = tuple(name for name in columns if _holds_tokens(sample.get(name), len(columns)))
    sequences = list(sequences_of(sample, columns))
    others = [name for name in sample if name not in columns and not is_mask(name)]
    parts: list[tuple[str, Shown]] = [
        (each.name, _tokens(each, decoder)) for each in sequences[:_MOST_SEQUENCES]
    ]
    for name in others[:MOST_COLUMNS]:
        value = sample[name]
        parts.append((name, value if isinstance(value, Text) else presenter.shown(value)))
    return Card(index, sample_id, Group(parts, len(sequences) + len(others) - len(parts)))


def _holds_tokens(value: Any, columns: int) -> bool:
    """Whether it is an array of ids, or among several columns, a list of documents' ids."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iu"
    is_list = isinstance(value, list) and columns > 1
    return is_list and all(isinstance(each, list) and None not in each for each in value)


def _tokens(sequence: Sequence, decoder: Decoder | None) -> Tokens:
    ids, trained = sequence.ids, sequence.trained
    note = counted(len(ids), "token")
    if trained is None:
        trained = np.zeros(len(ids), bool)
    else:
        note += f", {np.count_nonzero(trained):,} trained on"
    if (left_out := len(ids) - _FIRST_TOKENS - _LAST_TOKENS) <= 0:
        return Tokens(_stretches(ids, trained, decoder), note)
    first, last = (
        _stretches(ids[part], trained[part], decoder)
        for part in (slice(_FIRST_TOKENS), slice(-_LAST_TOKENS, None))
    )
    return Tokens([*first, (f"{counted(left_out, 'token')} left out", "gap"), *last], note)


def _stretches(ids: Array, trained: Flags, decoder: Decoder | None) -> list[tuple[str, str]]:
    if decoder:
        found = list(decoder.stretches(ids, trained))
    else:
        cuts = np.flatnonzero(np.diff(trained)) + 1
        pairs = zip(np.split(ids, cuts), np.split(trained, cuts), strict=True)
        found = [("".join(f"{n} " for n in some.tolist()), True in flags) for some, flags in pairs]
    return [(text, "trained" if is_trained else "plain") for text, is_trained in found]
