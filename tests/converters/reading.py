"""Reading sources as a conversion's workers do, without writing anything."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import subprocess
import tarfile
import warnings
from pathlib import Path

import pytest
import zstandard

from shardfmt.converters.files.discover import find_sources
from shardfmt.converters.options import Options
from shardfmt.format.to_python import to_python
from shardfmt.storage import open_store

COMPRESS = {
    "gz": gzip.compress,
    "zst": zstandard.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


MDS_PYTHON = os.environ.get("SHARDFMT_MDS_PYTHON")
needs_mds = pytest.mark.skipif(
    not MDS_PYTHON, reason="set SHARDFMT_MDS_PYTHON to a Python that has mosaicml-streaming"
)


def mds_peer(*arguments):
    command = [MDS_PYTHON, "-E", Path(__file__).with_name("mds_peer.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def sources(source, **options):
    return find_sources(source, open_store("/nowhere"), Options(**options))


def chunks(source, pieces=1, **options):
    for each in sources(source, **options):
        for piece in each.split(pieces):
            for chunk in pickle.loads(pickle.dumps(piece)).read():
                for finding, place, _ in chunk.findings:  # As `convert` does when it ends.
                    warnings.warn(f"{place}: {finding.what}. {finding.advice}", stacklevel=2)
                yield chunk


def read(source, pieces=1, **options):
    return [r for chunk in chunks(source, pieces, **options) for r in to_python(chunk.records)]


def places(source, pieces=1, **options):
    """Of each record, without the file's name."""
    found = chunks(source, pieces, **options)
    return [c.place(row).partition(", ")[2] for c in found for row in range(len(c.records))]


def set_aside(source, pieces=1, **options):
    found = chunks(source, pieces, skip_bad_rows=True, **options)
    return [(row.place.partition(", ")[2], row.text) for chunk in found for row in chunk.bad]


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def tar_of(files, format=tarfile.PAX_FORMAT):
    """`files` are pairs of a name and bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
