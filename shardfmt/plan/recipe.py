"""`Recipe`: what a run is asked to deliver today, in the numbers that a leg records."""

import math
from collections.abc import Sequence
from fractions import Fraction

import msgspec

from shardfmt.errors import UsageError
from shardfmt.format.checksums import digest
from shardfmt.plan.balance import Balance
from shardfmt.plan.history import ENDLESS, Leg, Setup, Source, Stage
from shardfmt.plan.mix import Mix
from shardfmt.plan.planned import Planned


class Recipe:
    """The sources, their plans and their shares, by epochs or by steps.

    Attributes:
        quotas: Each source's rows in an epoch. Empty by steps.
        schedule: By steps, each stage's start in samples or tokens, and its shares of the rows.
        first_leg: The leg of a run that starts with this recipe, before it has a cluster.
    """

    def __init__(
        self, setup: Setup, sources: Sequence[Planned], mix: Mix | None, by_steps: bool
    ) -> None:
        self.setup, self.sources, self.is_mix = setup, list(sources), mix is not None
        mix = mix or Mix({0: 1}, by="repeats")
        self.by, self.per_batch, self._most_repeats = mix._by, mix._per_batch, mix._most_repeats
        plans, names = [each.plan for each in sources], [each.location for each in sources]
        self.quotas, self.schedule = list[int](), list[tuple[int, tuple[int, ...]]]()
        if mix._has_schedule and not by_steps:
            raise UsageError(
                "A schedule needs a run by steps. Pass steps=N to StreamingDataset, where N is the "
                "number of batches that each rank takes in the whole run."
            )
        self._refuse_second_keys(len(mix._stages[0][1]) - mix._added)
        if by_steps and not self.is_mix and not plans[0].rows:
            raise UsageError(f"{names[0]} gives no rows, so it cannot fill any steps.")
        if by_steps:
            self.schedule = mix._row_shares(plans, names)
        else:
            self.quotas = mix._quotas(plans, names) if self.is_mix else [plans[0].rows]
        balance = Balance.of(plans, (), self.per_batch)
        self._balance = (balance.group, balance.typical) if balance else None
        self.first_leg = self.leg([self.source(place, place) for place in range(len(plans))], 0, 0)

    def describe(self) -> str:
        """The data and its shares, as a state holds them and errors show them."""
        data = [str(each.data) for each in self.sources]
        if not self.is_mix:
            return f"steps through {data[0]}" if self.schedule else data[0]
        if self.schedule:
            weights = self.schedule[0][1]
            amounts = [f"{weight / sum(weights):.2%} of the rows" for weight in weights]
        else:
            amounts = [f"{quota} rows" for quota in self.quotas]
        text = ", ".join(f"{amount} of {each}" for amount, each in zip(amounts, data, strict=True))
        if self.schedule:
            by = self.by if len(self.schedule) > 1 else None
            rest = msgspec.json.encode([self.schedule, by, list(map(str, self._most_repeats))])
            text = f"steps through {text}, with the schedule and caps {digest(rest)[:12]}"
        return text + (", one source a step" if self.per_batch else "")

    def source(
        self,
        place: int,
        key: int,
        carried: tuple[tuple[int, int], ...] = (),
        first_pass: int = 0,
        begun: int = 0,
    ) -> Source:
        """The record of one of today's sources, which earlier legs may have begun."""
        planned, most, cap = self.sources[place], self._most_repeats[place], None
        plan = planned.plan
        if most is not None and self.schedule:
            left = sum(rows for _, rows in carried) + (most - begun) * plan.rows
            cap = min(max(0, math.floor(left)), ENDLESS)
        elif most is not None:
            cap = min(math.floor(most * plan.rows), ENDLESS)
        sizes = plan.rows, plan.kept_samples, plan.kept_tokens
        return Source(key, planned.data, *sizes, carried, first_pass, begun, cap)

    def leg(self, sources: Sequence[Source], samples: int, tokens: int) -> Leg:
        """A leg that starts at an epoch's start, after this many samples and tokens."""
        stages, turn = list[Stage](), 0
        done = Fraction(tokens if self.by == "tokens" else samples)
        for start, weights in self.schedule:
            if stages and start > done:
                means = mean_row(sources, stages[-1].weights)
                mean = means[1] if self.by == "tokens" else means[0]
                rows = math.ceil((start - done) / mean)
                turn, done = min(turn + rows, ENDLESS), done + rows * mean
            stages.append(Stage(turn, turn, weights))
        quotas = tuple(self.quotas)
        return Leg(
            self.setup,
            tuple(sources),
            quotas,
            quotas,
            tuple(stages),
            self.per_batch,
            self._balance,
            samples=samples,
            tokens=tokens,
        )

    def _refuse_second_keys(self, first_added: int) -> None:
        """A second key would be a second source, which starts the dataset all over again."""
        data = [each.data for each in self.sources]
        for place in range(first_added, len(data)):
            if data[place] in data[:place]:
                raise UsageError(
                    f"The schedule names {self.sources[place].location} by another key than "
                    "before, so its samples would come twice. Use the same path, or the same "
                    "open Dataset, in every stage."
                )


def mean_row(sources: Sequence[Source], weights: Sequence[int]) -> tuple[Fraction, Fraction]:
    """The samples and the tokens in a mean row, if the sources give rows in these proportions."""
    samples = tokens = Fraction(0)
    for source, weight in zip(sources, weights, strict=True):
        if weight and source.rows:
            passes = Fraction(weight, sum(weights) * source.rows)
            samples, tokens = samples + passes * source.samples, tokens + passes * source.tokens
    return samples, tokens
