import io
import json
import struct
import tracemalloc
from decimal import Decimal

import numpy as np
import pytest
import xxhash
import zstandard
from PIL import Image

import shardfmt
from shardfmt import InputError
from tests.converters.reading import mds_peer, needs_mds, read, saved, set_aside, sources
from tests.storage.conftest import s3, s3_port  # noqa: F401
from tests.support import plain, user_columns

RECORDS = [{"text": "one"}, {"text": "two"}]


def small_mds(folder, change=None, data=None):
    """Written here, so that damage can be tested without the real library."""
    samples = b"".join(struct.pack("<I", 3) + record["text"].encode() for record in RECORDS)
    raw = struct.pack("<4I", 2, 18, 25, 32) + b"{}" + samples
    stored = {"basename": "shard.00000.mds", "bytes": 32, "hashes": {}}
    shard = {"column_names": ["text"], "column_encodings": ["str"], "column_sizes": [None]}
    shard |= {"format": "mds", "samples": 2, "raw_data": stored, "zip_data": None}
    if change:
        change(shard, raw)
    saved(folder / "shard.00000.mds", data(raw) if data else raw)
    saved(folder / "index.json", json.dumps({"shards": [shard], "version": 2}, sort_keys=True))
    return folder


def check_every_encoding(data):
    assert len(data) == 3
    for n, sample in enumerate(user_columns(data)):
        pixels = {"mode": "RGB", "width": 2, "height": 1, "data": bytes([n, 2, 3] * 2)}
        for form in ("jpeg", "png"):
            files = [sample.pop(form), *sample.pop(f"list[{form}]")]
            images = [Image.open(io.BytesIO(file)) for file in files]
            assert [(i.format.lower(), i.size) for i in images] == [(form, (2, 1))] * (n + 1)
        integers = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
        assert plain(sample) == {
            **{name: np.iinfo(name).max - n for name in integers},
            **dict.fromkeys(["float16", "float32", "float64", "str_float"], n + 0.5),
            **{name: [b"one", b"two" * n] for name in ("jpeg_array", "jpegarray")},
            "pil": pixels,
            "list[pil]": [pixels] * n,
            "bytes": b"\xff" * n,
            "str": "caf\u00e9" * n,
            "int": -n,
            "str_int": 10**30 + n,
            "str_decimal": Decimal(n) / 8,
            "json": ["NaN", {"a": "b"}, None][n],
            "ndarray": [[n, n]] * (n + 1),
            "ndarray:int32": list(range(n * 300 + 1)),
            "ndarray:float32:2": [n, n],
            "ndarray:uint8:1,2": [[n, n]],
        }
    arrays = [value.dtype.name for name, value in data[1].items() if name.startswith("ndarray")]
    assert arrays == ["uint16", "float32", "int32", "uint8"]
    assert [str(data.schema.field(name).type) for name in ("int8", "float32")] == ["int8", "float"]


@needs_mds
def test_what_the_real_writer_writes_reads_back(tmp_path):
    mds_peer("write", tmp_path)
    folders = sorted(tmp_path.glob("all-*"))
    assert len(folders) == 6
    for folder in folders:
        check_every_encoding(shardfmt.convert(folder, tmp_path / "out" / folder.name, workers=1))
    assert read(tmp_path / "merged") == [{"n": 0}, {"n": 1}]
    assert len(shardfmt.convert(tmp_path / "empty", tmp_path / "out/empty", workers=1)) == 0
    with pytest.raises(InputError, match="the column 'object' is pickled"):
        sources(tmp_path / "pickled")
    with pytest.raises(InputError, match="sample 2: 'meta' does not follow its encoding"):
        read(tmp_path / "bypassed")
    assert [place for place, _ in set_aside(tmp_path / "bypassed")] == ["sample 2"]


def test_a_dataset_is_found_by_its_folder_its_index_or_its_parent(tmp_path, recwarn):
    for name in "ab":
        small_mds(tmp_path / name)
    assert read(tmp_path / "a") == read(tmp_path / "a/index.json") == RECORDS
    assert read(tmp_path / "a", format="mds") == RECORDS
    assert read(tmp_path) == read(f"{tmp_path}/*/index.json") == RECORDS * 2
    assert not recwarn


def test_a_dataset_on_s3_is_read(s3, tmp_path):  # noqa: F811
    url = s3.upload(small_mds(tmp_path / "a"), "mds")
    assert read(url) == read(f"{url}/index.json") == read(url, format="mds") == RECORDS
    before = sources(url)[0].identity
    s3.put("mds/shard.00000.mds", (tmp_path / "a/shard.00000.mds").read_bytes()[:-1] + b"!")
    assert before not in (None, sources(url)[0].identity)


@pytest.mark.parametrize(
    "name", ["../b/shard.00000.mds", "x/../../b", "/b", "~/b", "..\\b", "s3://b/c", "%2E%2e/b", ""]
)
@pytest.mark.parametrize("key", ["raw_data", "zip_data"])
def test_an_index_cannot_point_outside_its_dataset(tmp_path, name, key):
    small_mds(tmp_path / "b")
    small_mds(tmp_path / "a", lambda shard, _: shard.update({key: {"basename": name, "bytes": 32}}))
    with pytest.raises(InputError, match=r"index\.json, shard 1: .* lies outside"):
        sources(tmp_path / "a")


def compressed(codec, data, size):
    def change(shard, raw):
        shard["raw_data"].update(bytes=size, basename="absent")
        shard.update(
            compression=codec, zip_data={"basename": "shard.00000.mds", "bytes": len(data)}
        )

    return change, lambda raw: data


def with_hash(shard, raw):
    shard["raw_data"]["hashes"] = {"xxh64": xxhash.xxh64_hexdigest(raw)}


HUGE_SAMPLE = zstandard.compress(struct.pack("<4I", 2, 16, 2**32 - 2, 2**32 - 1))


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        (lambda s, _: s.update(samples=2**40), None, "is not an MDS index"),
        (lambda s, _: s.update(samples=2**20), None, "samples cannot fit"),
        (lambda s, _: s.update(samples=1), None, "as many samples as its index says"),
        (lambda s, _: s.update(column_sizes=[2**40]), None, "does not fit 'str'"),
        (lambda s, _: s.update(column_names=["a", "b"]), None, "do not match"),
        (lambda s, _: s.update(column_encodings=["pkl"]), None, "is pickled"),
        (lambda s, _: s.update(column_encodings=["ndarray:object"]), None, "unknown encoding"),
        (lambda s, _: s.update(column_encodings=["list[png]"]), None, "not follow its encoding"),
        (lambda s, _: s.update(compression="rar"), None, "is unknown"),
        (lambda s, _: s["raw_data"].update(basename="absent"), None, "absent is in its index"),
        (None, lambda raw: raw[:-1], "has 31 bytes, but its index says 32"),
        (None, lambda raw: raw[:8] + b"\xff" * 4 + raw[12:], "offsets do not fit"),
        (None, lambda raw: raw[:18] + b"\xff" * 4 + raw[22:], "sample 1: .*do not add up"),
        (with_hash, lambda raw: raw[:-1] + b"!", "does not match the hash"),
        (*compressed("snappy", b"\xff" * 9, 2**31), "too small for the size"),
        (*compressed("zstd", HUGE_SAMPLE, 2**32 - 1), "sample 1: the record is larger"),
    ],
)
def test_damage_and_false_sizes_are_refused_in_little_memory(tmp_path, change, data, message):
    small_mds(tmp_path, change, data)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
