"""A user's `pyarrow.compute` expression, as a test of samples."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import acero

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Flags, Ints
from shardfmt.format.checksums import digest
from shardfmt.read.reader import Reader
from shardfmt.read.samples import with_text_ids


class Condition:
    """An expression that has been checked against a dataset's columns."""

    def __init__(self, expression: pc.Expression, reader: Reader) -> None:
        self._expression, self._location = expression, reader.store.location
        self._shown = f"{expression!s:.200}"
        own = [pa.field(types.ID, pa.string()), pa.field(types.INDEX, pa.int64())]
        fields = [*reader.schema, *own]
        self._check(fields)
        try:
            _, (self._serialised,) = expression.__reduce__()
        except pa.ArrowException as error:
            raise UsageError(
                f"{self._shown} cannot select samples ({_first_line(error)}). Give its columns by "
                "name, as pc.field('score') does."
            ) from None
        # Arrow does not say which columns an expression names, only whether it lacks any.
        self.columns = [
            field.name
            for field in fields
            if field.name in str(expression)
            and self._fault(other for other in fields if other is not field)
        ]

    @property
    def key(self) -> str | None:
        """A name for what it computes; None if it calls a function that the user registered."""
        text = str(self._expression)  # It abbreviates long sets of values, so it cannot be the key.
        if any(f"{name}(" in text for name in pc.list_functions() if not hasattr(pc, name)):
            return None
        return digest(self._serialised)

    def holds(self, indices: Ints, samples: pa.Table) -> Flags:
        """A flag for each sample that passes. A null does not, as in Arrow's own filters."""
        if types.ID in self.columns:
            samples = with_text_ids(samples)
        samples = samples.append_column(types.INDEX, arrays.from_numpy(indices))
        try:
            return arrays.to_numpy(self._values(samples).combine_chunks())
        except pa.ArrowException as error:
            raise UsageError(
                f"{self._shown} fails on one of the samples {indices[0]:,} to {indices[-1]:,} of "
                f"{self._location}: {_first_line(error)}\nLeave such samples out with an earlier "
                "select()."
            ) from None

    def _check(self, fields: list[pa.Field]) -> None:
        if fault := self._fault(fields):
            if missing := re.match(r"No match for FieldRef\.Name\((.*?)\) in ", fault):
                fault = f"it has no column {missing[1]!r}"
            columns = [f"{field.name!r} ({types.describe(field.type)})" for field in fields[:-2]]
            raise UsageError(
                f"{self._shown} does not fit {self._location}: {fault}.\n"
                f"Its columns are {options.first_few(columns, 12) or 'none'}."
            )
        if (kind := self._values(_empty(fields)).type) != pa.bool_():
            raise UsageError(
                f"{self._shown} gives {types.describe(kind)} values, but select() needs true or "
                "false. Compare it with something, as in pc.field('score') > 0.5."
            )

    def _fault(self, fields: Iterable[pa.Field]) -> str | None:
        """Why it cannot be computed from these columns."""
        try:
            self._values(_empty(fields))
        except pa.ArrowException as error:
            return _first_line(error)
        return None

    def _values(self, samples: pa.Table) -> pa.ChunkedArray:
        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(samples)),
            acero.Declaration("project", acero.ProjectNodeOptions([self._expression])),
        ]
        # Without threads the samples keep their order.
        return acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)


def _empty(fields: Iterable[pa.Field]) -> pa.Table:
    return pa.Table.from_batches([], pa.schema(fields))


def _first_line(error: Exception) -> str:
    return f"{error!s:.300}".partition("\n")[0]
