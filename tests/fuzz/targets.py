"""What the fuzzer calls: a function for each parser of ours, with some sound inputs to start from.

A target takes any bytes. It passes if they are read correctly or refused with one of our errors.
"""

import io
import json
import struct
import tarfile
import warnings
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import zstandard

import shardfmt
from shardfmt import InputError, ShardfmtError
from shardfmt.format.checksums import checksum, digest
from shardfmt.format.manifest import blocks_file, index_file, manifest_file
from shardfmt.format.tables import decode_table, encode_table
from tests.converters.reading import chunks, places, read, saved, tar_of
from tests.support import contents, write

TARGETS = {}


def target(seeds):
    """`seeds` takes a scratch folder. So does the target, after the bytes."""

    def register(function):
        TARGETS[function.__name__] = function, seeds
        return function

    return register


@contextmanager
def small_reads(size):
    """So that a few bytes cross the boundaries that only large files do otherwise."""
    with (
        patch("shardfmt.converters.files.lines.READ_SIZE", size),
        patch("shardfmt.converters.formats.csv.quoting._BLOCK", size),
        patch("shardfmt.converters.formats.csv.source._SMALLEST_QUOTED_PIECE", 1),
        patch("shardfmt.converters.formats.csv.source.HEAD_SIZE", 16),
    ):
        yield


def run(name, data, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        TARGETS[name][0](data, folder)


@target(lambda _: [b'[{"a": "x\\\\", "b": [1, {"c": "],\\""}]},\n {}]', b'{\n"a": 1}\n{"a": null}'])
def json_array(data, folder):
    """Gives what Python's parser gives, in blocks of any size."""
    try:
        expected = json.loads(data.decode())
    except (ValueError, RecursionError):
        expected = None
    is_records = isinstance(expected, list) and all(isinstance(each, dict) for each in expected)
    try:
        with small_reads(1 + len(data) % 13):
            found = list(chunks(saved(folder / "a.json", data), format="json"))
    except InputError as error:
        assert not is_records or "nests" in str(error) or "valid Unicode" in str(error)
        return
    if data.lstrip().startswith(b"[") and (is_records or b"," not in data):
        assert repr([record for chunk in found for record in chunk.originals]) == repr(expected)


@target(
    lambda _: [
        b'a,b\n"x\ny",2\n"say ""hi""",\n\nc,"d,\n"\ne,f\ng,h\ni,j\nk,"l\n"\n',
        b"\xef\xbb\xbfsep=;\r\nOur sales;\r\n;\r\na;b\r\nx;1\r\ny;2\r\nz;3\r\nTotal;6\r\n",
        b'a\tb\n5" disk\t"x"\nc\td\ne\tf\ng\th\ni\tj\nk\tl\nm\tn\no\tp\n',
    ]
)
def csv(data, folder):
    """Gives the same rows, on the same lines, in one piece as in several."""
    path = saved(folder / "a.csv", data)

    def outcome(pieces):
        with suppress(InputError):
            return read(path, pieces)

    with small_reads(4 + len(data) % 13):
        whole = outcome(1)
        assert outcome(5) == whole
        if whole and b"\r" not in data.replace(b"\r\n", b""):
            assert places(path, 5) == places(path)
        with suppress(InputError):
            read(path, 3, skip_bad_rows=True)


def _tar_seeds(_):
    array = io.BytesIO()
    np.save(array, np.ones(2))
    files = [("a.json", b'{"n": 1}'), ("a.npy", array.getvalue()), ("b" * 101 + ".cls", b"7")]
    formats = (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)
    return [tar_of(files, format).rstrip(b"\0") for format in formats]


@target(_tar_seeds)
def tar(data, folder):
    """Headers get their checksums here, which a fuzzer could not find."""
    blocks = bytearray(data + bytes(-len(data) % 512 + 1024))
    for start in range(0, len(blocks), 512):
        if blocks[start + 257 : start + 262] == b"ustar":
            blocks[start + 148 : start + 156] = b" " * 8
            blocks[start + 148 : start + 155] = b"%06o\0" % sum(blocks[start : start + 512])
    with suppress(InputError):
        read(saved(folder / "a.tar", bytes(blocks)), format="tar", skip_bad_rows=len(data) % 2 == 0)


def _mds_seeds(_):
    values = {
        "str": b"text",
        "json": b'{"a": [1]}',
        "str_decimal": b"1.5",
        "str_int": b"12",
        "ndarray": bytes([8, 8, 1, 2, 5, 6]),
        "ndarray:int16": bytes([4, 1, 5, 6]),
        "list[png]": struct.pack("<3I", 0, 1, 2) + b"ab",
        "pil": struct.pack("<3I", 1, 1, 1) + b"L!",
    }
    for encoding, value in values.items():
        sample = struct.pack("<I", len(value)) + value
        raw = struct.pack("<4I", 2, 16, 16 + len(sample), 16 + 2 * len(sample)) + sample * 2
        shard = {"column_names": ["v"], "column_encodings": [encoding], "column_sizes": [None]}
        shard |= {"format": "mds", "samples": 2, "raw_data": {"basename": "a", "bytes": len(raw)}}
        yield json.dumps({"shards": [shard], "version": 2}).encode() + b"\n" + raw


@target(_mds_seeds)
def mds(data, folder):
    """The first line is the index, and the rest is its shard."""
    index, _, shard = data.partition(b"\n")
    saved(folder / "a", shard)
    with suppress(ShardfmtError):
        read(saved(folder / "index.json", index), format="mds")


def _arrow_seeds(_):
    table = pa.table({"t": pa.array(["a", None]).dictionary_encode(), "l": [[1], []]})
    for new in (pa.ipc.new_stream, pa.ipc.new_file):
        sink, options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression="lz4")
        with new(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        yield sink.getvalue()


@target(_arrow_seeds)
def arrow_sizes(data, folder):
    with suppress(InputError):
        list(chunks(saved(folder / "a.arrow", data), format="arrow"))


def _dataset(folder):
    """The files of a small dataset in `folder`, as they were before a target changed them."""
    if not (folder / "sound").exists():
        image = np.random.RandomState(0).bytes(9000)
        records = [{"input_ids": [1, 2, n], "t": "a", "image": image} for n in range(4)]
        write(folder / "sound", records)
    files = contents(folder / "sound")
    if not (folder / "changed").exists():
        for name, data in files.items():
            saved(folder / "changed" / name, data)
    return files


def _open_with(folder, manifest_body):
    """The manifest gets its checksum here, as one would that a faulty writer made."""
    head = b'{"checksum":"%s",\n' % digest(manifest_body).encode()
    saved(folder / "changed" / manifest_file(1), head + manifest_body)
    with suppress(ShardfmtError):
        data = shardfmt.open(folder / "changed")
        assert len(list(data)) == len(data.to_arrow()) == len(data)
        data.take(range(min(len(data), 9)))
        assert len(data.column("__id__")) == len(data)


def _manifest_body(folder):
    return _dataset(folder)[manifest_file(1)].partition(b"\n")[2]


@target(lambda folder: [_manifest_body(folder)])
def manifest(data, folder):
    _dataset(folder)
    _open_with(folder, data)


def _run_table(folder):
    return json.loads(b"{" + _manifest_body(folder))["runs"][0]


@target(lambda f: [zstandard.decompress(_dataset(f)[f"index/{_run_table(f)}.index"])])
def index(data, folder):
    """The bytes are a table of runs, before compression."""
    packed = zstandard.compress(data)
    body = _manifest_body(folder).replace(_run_table(folder).encode(), digest(packed).encode())
    path = saved(folder / f"changed/index/{digest(packed)}.index", packed)
    _open_with(folder, body)
    if digest(packed) != _run_table(folder):
        path.unlink()


def _block_tables(folder):
    return json.loads(b"{" + _manifest_body(folder))["blocks"][0]["name"]


@target(lambda f: [_dataset(f)[blocks_file(_block_tables(f))]])
def block_table(data, folder):
    """The bytes are the records of the only run of the only shard, whatever their size."""
    fields = json.loads(b"{" + _manifest_body(folder))
    runs = decode_table(_dataset(folder)[index_file(_run_table(folder))])
    packed = encode_table(runs | {"blocks_checksum": np.array([checksum(data)], np.uint64)})
    fields.update(runs=[digest(packed)], blocks=[{"name": digest(data), "size": len(data)}])
    fields["shards"][0].update(index_size=len(data), index_checksum=f"{checksum(data):016x}")
    files = {index_file(digest(packed)): packed, blocks_file(digest(data)): data}
    for name, content in files.items():
        saved(folder / "changed" / name, content)
    _open_with(folder, json.dumps(fields).encode()[1:])
    for name in files.keys() - _dataset(folder).keys():
        (folder / "changed" / name).unlink()
