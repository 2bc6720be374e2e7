"""Exporting MDS: choosing each column's encoding, and the Python that has MDSWriter."""

import importlib.metadata
import inspect
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.converters.formats.format import Export, cannot_keep
from shardfmt.converters.formats.mds import writer_process
from shardfmt.converters.formats.mds.writer_process import Sample
from shardfmt.errors import ShardfmtError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.to_python import column_values, records, to_python

_INSTALL = (
    "Install it in a venv of its own, since it pins old NumPy and transformers, and name that "
    "venv's Python with --mds-python or SHARDFMT_MDS_PYTHON."
)


def write(export: Export) -> None:
    """Export a dataset as MDS.

    It reads the samples twice, since a null anywhere decides a column's encoding.
    """
    program = _program(export.python)
    encodings = _encodings(export.kind, export.blocks())
    samples = (sample for block in export.blocks() for sample in _samples(block, encodings))
    if program is None:
        writer_process.write(str(export.path), encodings, samples)
    else:
        _write_elsewhere(program, export.path, encodings, samples)


def _program(python: str | None) -> str | None:
    if python:
        if not (found := shutil.which(os.path.expanduser(python))):
            raise UsageError(f"{python} is not a program. Name a Python, such as venv/bin/python.")
        return os.path.abspath(found)
    try:
        importlib.metadata.version("mosaicml-streaming")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"Exporting MDS needs mosaicml-streaming. {_INSTALL}") from None
    return None


def _encodings(kind: pa.StructType, blocks: Iterator[pa.StructArray]) -> dict[str, str]:
    encodings = {field.name: _encoding(field, has_gaps=False) for field in kind}
    for block in blocks if set(encodings.values()) != {"json"} else ():
        for name, values in arrays.split_struct(block).items():
            if encodings[name] != "json" and _has_gaps(values):
                encodings[name] = _encoding(kind[name], has_gaps=True)
    return encodings


def _encoding(field: pa.Field, *, has_gaps: bool) -> str:
    if (own := _own_encoding(field.type)) and not has_gaps:
        return own
    if types.writes_as_json(field.type):
        return "json"
    nulls = " and nulls" if has_gaps else ""
    raise cannot_keep(field, f"{nulls}, which MDS can keep only as a pickle")


def _own_encoding(kind: pa.DataType) -> str | None:
    if types.is_text(kind) or types.is_bytes(kind) or pt.is_decimal(kind):
        return "str" if types.is_text(kind) else "bytes" if types.is_bytes(kind) else "str_decimal"
    is_array = types.is_tensor(kind) or types.is_list(kind) or _is_fixed_tensor(kind)
    item = types.tensor_item(kind) if types.is_tensor(kind) else kind
    item = kind.value_type if is_array and item is kind else item
    if not (pt.is_integer(item) or pt.is_floating(item)):
        return None
    name = types.numpy_type(item).name
    if pt.is_fixed_size_list(kind) and kind.list_size:
        return f"ndarray:{name}:{kind.list_size}"
    return f"ndarray:{name}" if is_array else "int" if name == "int64" else name


def _is_fixed_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def _has_gaps(values: pa.Array) -> bool:
    """Nulls, or empty arrays. MDS has those only in JSON."""
    if values.null_count:
        return True
    if types.is_tensor(values.type):
        return any(map(_has_gaps, values.storage.flatten()))
    if _is_fixed_tensor(values.type):
        return _has_gaps(values.storage)
    if types.is_list(values.type):
        lengths, items = arrays.split_list(values)
        return bool(items.null_count) or not lengths.all()
    return False


def _samples(block: pa.StructArray, encodings: dict[str, str]) -> list[Sample]:
    fields = {}
    for name, values in arrays.split_struct(block).items():
        if encodings[name] != "json":
            fields[name] = column_values(values)
        elif "tensor" in str(values.type):
            fields[name] = _without_arrays(to_python(values))
        else:
            fields[name] = to_python(values)
    return list(records(fields, len(block)))


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def _write_elsewhere(
    program: str, folder: Path, encodings: dict[str, str], samples: Iterator[Sample]
) -> None:
    # -E and the folder keep this process's modules from hiding that Python's own.
    command = [program, "-E", "-c", inspect.getsource(writer_process), str(folder)]
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=folder.parent
        )
        assert child.stdin
        try:
            with suppress(BrokenPipeError), child.stdin:  # Its log will say why.
                writer_process.send(child.stdin, encodings, samples)
            child.wait()
        finally:
            child.kill()
            child.wait()
        if child.returncode or not (folder / "index.json").exists():
            log.seek(max(0, log.tell() - 1000))
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            advice = f"\nIt needs mosaicml-streaming. {_INSTALL}" * ("No module named" in said)
            said = said or f"exit status {child.returncode}"
            raise ShardfmtError(f"MDSWriter failed in {program}: {said}{advice}")
