"""The parts of a report, and the page that the templates make of them."""

from dataclasses import dataclass
from typing import Any

import jinja2

from shardfmt import __version__
from shardfmt.batch.pipeline import Pipeline
from shardfmt.format.versions import version_label
from shardfmt.plan.cluster import Share
from shardfmt.read.reader import Reader
from shardfmt.report import facts
from shardfmt.report.batches import Step, steps_of
from shardfmt.report.columns import Chart, Column, charts_of, columns_of
from shardfmt.report.facts import Facts, Version
from shardfmt.report.samples import Card, cards_of, decoder_for
from shardfmt.report.shares import Shares, shares_of
from shardfmt.report.survey import Survey
from shardfmt.wording import counted, harmless


@dataclass(frozen=True)
class DatasetPart:
    """All that the page says of one dataset."""

    location: str
    version: str
    samples: int
    headline: Facts
    storage: Facts
    making: Facts
    versions: list[Version]
    other_versions: int
    columns: list[Column]
    other_columns: int
    surveyed: int
    """The samples that were read for the charts."""
    charts: list[Chart]
    seed: int
    cards: list[Card]
    warnings: list[str]

    @classmethod
    def of(cls, reader: Reader, shown: int, seed: int, tokenizer: str | None) -> "DatasetPart":
        survey = Survey.of(reader, shown, seed)
        decoder, warnings = decoder_for(reader, tokenizer) if survey.drawn else (None, [])
        if len(survey.drawn) < min(shown, len(reader)):
            drawn = counted(len(survey.drawn), "sample")
            warnings.append(f"Only {drawn} of {reader.store.location} were read, as they are huge.")
        versions, other_versions = facts.versions(reader)
        columns = columns_of(reader, survey)
        return cls(
            location=reader.store.location,
            version=version_label(reader.number, reader.manifest),
            samples=len(reader),
            headline=facts.headline(reader),
            storage=facts.storage(reader),
            making=facts.making(reader.manifest),
            versions=versions,
            other_versions=other_versions,
            columns=columns,
            other_columns=len(reader.schema) - len(columns),
            surveyed=survey.samples,
            charts=charts_of(reader, survey),
            seed=seed,
            cards=cards_of(reader, survey, decoder),
            warnings=warnings,
        )


@dataclass(frozen=True)
class RunPart:
    """All that the page says of an epoch, or of a run by steps."""

    facts: Facts
    ranks: int
    steps: list[Step]
    shares: Shares | None
    warnings: list[str]

    @classmethod
    def of(cls, pipeline: Pipeline, share: Share, facts: Facts, by: str) -> "RunPart":
        """`facts` are the lines of `plan`, and `by` is the unit of a mix's weights."""
        steps, shares = steps_of(pipeline, share), shares_of(pipeline, share, by)
        return cls(facts, share.deal.ranks, steps, shares, pipeline.warnings(share))


def warnings_of(datasets: list[DatasetPart], run: RunPart | None) -> list[str]:
    of_datasets = [message for each in datasets for message in each.warnings]
    return of_datasets + (run.warnings if run else [])


def render(datasets: list[DatasetPart], run: RunPart | None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shardfmt.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"counted": counted, "number": "{:,}".format, "percent": _percent}
    page = templates.get_template("page.html")
    names = _short_names([each.location for each in datasets])
    warnings = warnings_of(datasets, run)
    return page.render(
        datasets=datasets, names=names, run=run, warnings=warnings, release=__version__
    )


def _short_names(locations: list[str]) -> list[str]:
    """As few of the paths' last parts as tell them apart, such as `web/train` and `code/train`."""
    paths = [each.replace("\\", "/").rstrip("/").split("/") for each in locations]
    for count in range(1, max(map(len, paths))):
        names = ["/".join(path[-count:]) for path in paths]
        if len(set(names)) == len(set(locations)):
            return names
    return locations


def _visible(value: Any) -> Any:
    """Control characters are spelt out, as they would vanish or turn the text around."""
    if type(value) is not str:  # What a macro has made is of a subclass.
        return value
    return "\t".join(map(harmless, value.replace("\r\n", "\n").split("\t")))


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
