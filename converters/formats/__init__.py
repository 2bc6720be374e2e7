"""The formats that can be converted. Each lies whole in one file or folder here.

To add one, define a `Format` in a new module, and give it a line in `REGISTRY`.
"""

import functools
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardfmt.converters.formats.format import Format

REGISTRY = {
    "jsonl": f"{__name__}.json.lines:JSONL",
    "json": f"{__name__}.json.document:JSON",
    "csv": f"{__name__}.csv.source:CSV",
    "tsv": f"{__name__}.csv.source:TSV",
    "text": f"{__name__}.text:TEXT",
    "parquet": f"{__name__}.arrow.parquet:PARQUET",
    "arrow": f"{__name__}.arrow.ipc:ARROW",
    "tar": f"{__name__}.tar.source:WEBDATASET",
    "mds": f"{__name__}.mds.source:MDS",
    "tokens": f"{__name__}.token_files.source:TOKENS",
    "media": f"{__name__}.media.source:MEDIA",
}
"""Where each format is defined, by its name for `--format`. Listing the names imports no reader."""

_defined_at = functools.cache(pkgutil.resolve_name)


def all_formats() -> dict[str, "Format"]:
    return {name: _defined_at(place) for name, place in REGISTRY.items()}
