"""Data and states stored by a release, which every later one must open. Never make them anew."""

import base64
import io
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash
import zstandard

import shardfmt
from tests.support import ROOT, cli, loader, plain

FOLDER, NEWEST = FOLDERS = ROOT / "tests/golden/format-1", ROOT / "tests/golden/format-3"
RECORDED = {folder: json.loads(folder.with_suffix(".json").read_text()) for folder in FOLDERS}
EXPECTED = RECORDED[FOLDER]


def as_recorded(samples):
    return json.loads(json.dumps(plain(samples), default=repr))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_golden_dataset_opens_whole(folder):
    data = shardfmt.open(folder)
    assert data.fingerprint == RECORDED[folder]["fingerprint"]
    for samples in (list(data), data[:]):
        assert as_recorded(samples) == RECORDED[folder]["samples"]
    assert "is intact" in cli("verify", folder).stdout


@pytest.mark.parametrize(
    ("folder", "stream"),
    [
        pytest.param(folder, stream, id=f"{folder.name} {stream['layout']} {stream['options']}")
        for folder in FOLDERS
        for stream in RECORDED[folder]["streams"]
    ],
)
def test_a_golden_state_resumes_with_the_same_rows(folder, stream):
    kind, state = stream["layout"], stream["state"]
    layout = kind and getattr(shardfmt, kind)(**stream["options"], with_index=True)
    options = {"shuffle": (state | stream)["shuffle"], "seed": 7, "window_size": 7000}
    resumed = loader(folder, layout=layout, batch_size=3, rank=1, world_size=2, **options)
    resumed.load_state_dict(state)
    rest = [[np.unique(row).tolist() for row in batch["__index__"].numpy()] for batch in resumed]
    assert rest == stream["rest"]


def table(data):
    return pa.ipc.open_stream(zstandard.decompress(data)).read_all().to_pylist()


def index(name, folder=FOLDER):
    data = (folder / f"index/{name}.index").read_bytes()
    assert xxhash.xxh3_128_hexdigest(data) == name
    return table(data)


def decompressed(data, row):
    assert (len(data), xxhash.xxh3_64_intdigest(data)) == (row["size"], row["checksum"])
    raw = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    assert len(raw) == row["raw_size"]
    return raw


def test_a_reader_written_from_the_spec_agrees():
    assert json.loads((FOLDER / "versions/000001.json").read_text())["removed"] is True
    text = (FOLDER / "versions/000002.json").read_bytes()
    manifest = json.loads(text)
    assert xxhash.xxh3_128_hexdigest(text.partition(b"\n")[2]) == manifest["checksum"]

    runs = [run for name in manifest["runs"] for run in index(name)]
    tokens = sum(run["tokens:input_ids"] for run in runs)
    samples, fingerprint = [], xxhash.xxh3_128(base64.b64decode(manifest["schema"]))
    for shard in manifest["shards"]:
        data = (FOLDER / f"shards/{shard['name']}.arrows.zst").read_bytes()
        assert (len(data), xxhash.xxh3_128_hexdigest(data)) == (shard["size"], shard["name"])
        content, start = xxhash.xxh3_128(), 0
        for run in [runs.pop(0) for _ in range(shard["runs"])]:
            content.update(decompressed(data[start : start + run["size"]], run))
            content.update(struct.pack("<q", run["raw_size"]))
            start += run["size"]
        assert (start, content.hexdigest()) == (len(data), shard["content"])
        fingerprint.update(content.digest())

        blocks = data[-shard["index_size"] :]
        assert xxhash.xxh3_64_hexdigest(blocks) == shard["index_checksum"]
        schema = base64.b64decode(manifest["shard_schemas"][shard["schema"]])
        for block in table(blocks):
            raw = decompressed(data[block["offset"] : block["offset"] + block["size"]], block)
            samples += pa.ipc.open_stream(schema + raw).read_all().to_pylist()

    assert fingerprint.hexdigest() == EXPECTED["fingerprint"]
    assert [(s["__id__"].hex(), s["input_ids"]) for s in samples] == [
        (s["__id__"], s["input_ids"]) for s in EXPECTED["samples"]
    ]
    lengths = [
        row["length"] for part in manifest["lengths"] for row in index(part["columns"]["input_ids"])
    ]
    assert lengths == [len(sample["input_ids"]) for sample in samples]
    assert tokens == sum(lengths) == manifest["lists"]["input_ids"]["tokens"]


def checked(data, start, size, checksum):
    assert xxhash.xxh3_64_intdigest(data[start : start + size]) == checksum
    return data[start : start + size]


def large_value(reference, file):
    if reference["inline"]:
        return reference["inline"][0]
    data = checked(file, reference["offset"], reference["size"], reference["checksum"])
    if reference["bare"]:
        return data
    return pa.ipc.read_record_batch(pa.py_buffer(data), pa.ipc.open_stream(file).schema)[0][
        0
    ].as_py()


def block_records(data, schema):
    wide, narrow = ["offset", "checksum", "ids_checksum"], ["size", "raw_size", "samples", "run"]
    narrow += [name for name in schema.names if name in ("input_ids", "vector")]
    rows = struct.iter_unpack(f"<{len(wide)}Q{len(narrow)}I", data)
    return [dict(zip(wide + narrow, row, strict=True)) for row in rows]


def test_a_reader_of_format_3_written_from_the_spec_agrees():
    manifest = json.loads((NEWEST / "versions/000003.json").read_text())
    runs = [run for name in manifest["runs"] for run in index(name, NEWEST)]
    files = (NEWEST / f"index/{file['name']}.blocks" for file in manifest["blocks"])
    tables, samples, forms = io.BytesIO(b"".join(map(Path.read_bytes, files))), [], set()
    for shard in manifest["shards"]:
        is_zstd = "compression" not in shard
        data = (NEWEST / f"shards/{shard['name']}.arrows{'.zst' * is_zstd}").read_bytes()
        schema = pa.ipc.read_schema(
            pa.py_buffer(base64.b64decode(manifest["shard_schemas"][shard["schema"]]))
        )
        own = tables.read(shard["index_size"])
        assert xxhash.xxh3_64_hexdigest(own) == shard["index_checksum"]
        blocks, start = block_records(own, schema), 0
        for run in [runs.pop(0) for _ in range(shard["runs"])]:
            size = run["blocks"] * len(own) // len(blocks)
            start += len(checked(own, start, size, run["blocks_checksum"]))
        for block in blocks:
            stored = checked(data, block["offset"], block["size"], block["checksum"])
            raw = decompressed(stored, block) if is_zstd else stored
            rows = pa.ipc.read_record_batch(pa.py_buffer(raw), schema).to_pylist()
            ids = checked(
                stored, len(stored) - 16 * len(rows), 16 * len(rows), block["ids_checksum"]
            )
            assert ids == b"".join(row["__id__"] for row in rows)
            assert block["input_ids"] == sum(len(row["input_ids"]) for row in rows)
            for name, file in shard.get("large", {}).items():
                values = (NEWEST / f"large/{file['name']}.arrows").read_bytes()
                for row in rows:
                    forms.add("inline" if row[name]["inline"] else row[name]["bare"])
                    row[name] = large_value(row[name], values)
            samples += rows

    assert forms == {"inline", True, False}
    names = ["n", "input_ids", "image", "page"]
    assert as_recorded([[sample.get(name) for name in names] for sample in samples]) == [
        [sample[name] for name in names] for sample in RECORDED[NEWEST]["samples"]
    ]


def test_the_golden_chats_keep_their_mask_and_their_stored_plan(monkeypatch):
    monkeypatch.delattr("shardfmt.plan.planner.Plan._count")
    [batch] = loader(
        FOLDER.with_name("format-2"), layout=shardfmt.Pack(256), batch_size=1, shuffle=True
    )
    trained = batch["labels"][batch["labels"] != -100].tolist()
    assert bytes(trained) == b"Right.<|im_end|>Down.<|im_end|>"
