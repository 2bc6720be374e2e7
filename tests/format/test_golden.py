"""Data and states stored by a release, which every later one must open. Never make them anew."""

import base64
import json
import struct

import numpy as np
import pyarrow as pa
import pytest
import xxhash
import zstandard

import shardfmt
from tests.support import ROOT, cli, loader, plain

FOLDER = ROOT / "tests/golden/format-1"
EXPECTED = json.loads(FOLDER.with_suffix(".json").read_text())


def test_the_golden_dataset_opens_whole():
    data = shardfmt.open(FOLDER)
    assert data.fingerprint == EXPECTED["fingerprint"]
    for samples in (list(data), data[:]):
        assert json.loads(json.dumps(plain(samples), default=repr)) == EXPECTED["samples"]
    assert "is intact" in cli("verify", FOLDER).stdout


@pytest.mark.parametrize(
    "stream", EXPECTED["streams"], ids=lambda stream: stream["state"]["layout"]
)
def test_a_golden_state_resumes_with_the_same_rows(stream):
    kind, state = stream["layout"], stream["state"]
    layout = kind and getattr(shardfmt, kind)(**stream["options"], with_index=True)
    options = {"shuffle": state["shuffle"], "seed": 7, "window_size": 7000}
    resumed = loader(FOLDER, layout=layout, batch_size=3, rank=1, world_size=2, **options)
    resumed.load_state_dict(state)
    rest = [[np.unique(row).tolist() for row in batch["__index__"].numpy()] for batch in resumed]
    assert rest == stream["rest"]


def table(data):
    return pa.ipc.open_stream(zstandard.decompress(data)).read_all().to_pylist()


def index(name):
    data = (FOLDER / f"index/{name}.index").read_bytes()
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


def test_the_golden_chats_keep_their_mask_and_their_stored_plan(monkeypatch):
    monkeypatch.delattr("shardfmt.plan.planner.Plan._count")
    [batch] = loader(
        FOLDER.with_name("format-2"), layout=shardfmt.Pack(256), batch_size=1, shuffle=True
    )
    trained = batch["labels"][batch["labels"] != -100].tolist()
    assert bytes(trained) == b"Right.<|im_end|>Down.<|im_end|>"
