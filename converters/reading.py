"""The former name of `Options`, for the readers that still import it."""

from shardfmt.converters.options import FORMATS, TEXT_UNITS, Options

Reading = Options
Reading.of = Options  # type: ignore[attr-defined]

__all__ = ["FORMATS", "TEXT_UNITS", "Reading"]
