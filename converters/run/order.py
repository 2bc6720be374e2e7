"""What a user wants made of the input."""

import numbers
from dataclasses import asdict, dataclass
from typing import Any

from shardfmt.converters.reading import Reading
from shardfmt.converters.rerun.code_hash import code_digest
from shardfmt.converters.run.steps import Steps
from shardfmt.errors import UsageError
from shardfmt.write.output import Intent
from shardfmt.write.shards import shard_size_of


@dataclass(frozen=True)
class Order:
    intent: Intent
    steps: Steps
    shard_size: int
    validation: float | None
    deduplicate: bool

    @classmethod
    def of(
        cls, intent: Intent, steps: Steps, shard_size: int | str, validation: Any, deduplicate: bool
    ) -> "Order":
        """From users' arguments."""
        if validation is not None:
            if not (isinstance(validation, numbers.Real) and 0 < float(validation) < 1):
                raise UsageError(
                    f"validation must be a share between 0 and 1, such as 0.01, not {validation!r}."
                )
            validation = float(validation)
        return cls(intent, steps, shard_size_of(shard_size), validation, bool(deduplicate))

    def settings(self, reading: Reading) -> dict[str, Any]:
        """All but the tokeniser that decides the output, as JSON. None stands for a default."""
        steps = self.steps
        return asdict(reading) | {
            "skip_bad_rows": steps.skip_bad_rows or None,
            "id_fields": steps.id_fields,
            "filter": steps.filter and code_digest(steps.filter),
            "map": steps.map and code_digest(steps.map),
            "columns": steps.columns,
            "schema": [f"{f.name}: {f.type}{'' if f.nullable else '!'}" for f in steps.schema]
            or None,
            "validation": self.validation,
            "deduplicate": self.deduplicate or None,
            "shard_size": self.shard_size,
            "append": (self.intent.version or True) if self.intent.append else None,
        }
