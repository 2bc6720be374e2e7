import base64
import json
import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zstandard

import shardfmt
from shardfmt import DamageError, Pack, ShardfmtError, StorageError
from shardfmt.format import manifest
from shardfmt.format.block_table import record_type
from shardfmt.format.checksums import checksum, digest
from shardfmt.format.large import LargeEncoder
from shardfmt.format.tables import decode_table, encode_table
from shardfmt.read.opening import open_reader
from shardfmt.read.verify import find_damage
from tests.support import ROOT, contents, loader, plain, write, write_tokens


@pytest.fixture
def folder(tmp_path):
    write_tokens(tmp_path, [3, 9, 4, 20, 1, 7], shard_size=100)
    return tmp_path


def epoch(folder, **options):
    return plain(list(loader(folder, batch_size=2, layout=Pack(8), shuffle=True, **options)))


def verify(folder):
    for fault in find_damage(open_reader(folder), lambda done, total: None):
        raise fault


def flips(folder, name, step=1):
    """Damages one file, another bit each time, and mends it at the end."""
    data = (folder / name).read_bytes()
    for place in range(0, len(data), step):
        flipped = bytes([data[place] ^ (1 << place % 8)])
        (folder / name).write_bytes(data[:place] + flipped + data[place + 1 :])
        yield
    (folder / name).write_bytes(data)


def noticing(folder, name, reads, step=1):
    """Those of `reads` that notice some flip. The rest of the time they must be right.

    Only `verify` reads every byte: nothing else needs a stream's start or end.
    """
    expected, found = [read(folder) for read in reads], set()
    for _ in flips(folder, name, step):
        with pytest.raises(ShardfmtError, match=name):
            verify(folder)
        for read, right in zip(reads, expected, strict=True):
            try:
                assert read(folder) == right
            except ShardfmtError as error:
                assert name in str(error)
                found.add(read)
    return found


def taken(folder):
    return plain(shardfmt.open(folder)[:])


def scanned(folder):
    return plain(list(shardfmt.open(folder)))


def streamed(folder):
    return plain(list(loader(folder, batch_size=2, shuffle=True, collate_fn=list)))


def test_a_flipped_byte_anywhere_raises_an_error_that_names_the_file(folder):
    files = contents(folder)
    assert {name.rpartition(".")[2] for name in files} == {"zst", "index", "blocks", "json"}
    for name in files:
        found = noticing(folder, name, [epoch, taken], step=1 if name.endswith(".blocks") else 5)
        assert found >= ({epoch} if name.endswith(".index") else {epoch, taken})


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_a_flipped_byte_of_large_values_or_their_shard_raises_too(
    tmp_path, monkeypatch, compression
):
    monkeypatch.setattr("shardfmt.write.shaping._LARGE_VALUE", 200)
    records = [{"image": np.random.RandomState(n).bytes(300), "text": f"{n}" * 900} for n in (1, 2)]
    write(tmp_path, records, compression=compression)
    files = [name for name in contents(tmp_path) if ".arrows" in name]
    assert sorted(name.split("/")[0] for name in files) == ["large", "large", "shards"]
    reads = [streamed, taken, scanned]
    for name in files:
        assert noticing(tmp_path, name, reads, step=61) == set(reads)
        data = (tmp_path / name).read_bytes()
        for cut in (lambda path: path.write_bytes(data[:-40]), Path.unlink):  # noqa: B023
            cut(tmp_path / name)
            for read in (*reads, verify, lambda folder: shardfmt.merge(folder, folder / "copy")):
                with pytest.raises(DamageError, match=name):
                    read(tmp_path)
        (tmp_path / name).write_bytes(data)


def test_a_flipped_byte_of_an_old_shard_still_raises(tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/format-2", tmp_path / "data")
    (name,) = (name for name in contents(folder) if name.startswith("shards/"))
    assert noticing(folder, name, [streamed, taken], step=37) == {streamed, taken}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", [None, 0, 0.5, 0.9])
def test_a_cut_or_missing_file_raises_an_error_that_names_it(folder, keep, workers):
    for name, data in contents(folder).items():
        (folder / name).unlink()
        if keep is not None:
            (folder / name).write_bytes(data[: int(len(data) * keep)])
        for read in (verify, lambda folder: epoch(folder, num_workers=workers)):
            with pytest.raises(ShardfmtError, match=name):
                read(folder)
        (folder / name).write_bytes(data)


def test_every_way_to_read_notices_swapped_shards(folder):
    first, second = sorted(folder.glob("shards/*"))[:2]
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    opened = shardfmt.open(folder)
    for read in (list, lambda data: data[:], lambda data: data.to_arrow(), epoch):
        with pytest.raises(DamageError, match=f"{first.name}|{second.name}"):
            read(opened)


def test_verify_names_every_damaged_file(folder):
    damaged = [*sorted(folder.glob("shards/*"))[:2], *folder.glob("index/*")]
    for path in damaged:
        path.write_bytes(path.read_bytes() + b"!")
    faults = [str(fault) for fault in find_damage(open_reader(folder), lambda done, total: None)]
    assert sorted(fault.split()[0] for fault in faults) == sorted(map(str, damaged))


def reseal(folder, change):
    path = folder / "versions/000001.json"
    fields = json.loads(path.read_text())
    del fields["checksum"]
    change(fields)
    path.write_bytes(manifest._sealed(fields))


def test_an_unknown_format_version_is_refused(folder):
    reseal(folder, lambda fields: fields.update(format=4))
    with pytest.raises(StorageError, match=r"000001\.json has format version 4.*\nUpgrade"):
        shardfmt.open(folder)


def test_unknown_keys_are_left_for_later_releases(folder):
    expected = epoch(folder)
    reseal(folder, lambda fields: fields.update(later=1) or fields["shards"][0].update(part=3))
    assert epoch(folder) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["shards"][0].update(name="../../../etc/passwd"),
        lambda fields: fields.update(runs=["../" + fields["runs"][0]]),
        lambda fields: fields["shards"][0].update(samples=99),
        lambda fields: fields["shards"][0].update(runs=2**40),
        lambda fields: fields["shards"].pop(),
        lambda fields: fields["lengths"][0].update(samples=2**40, columns={}),
        lambda fields: fields.update(schema="AAAA"),
        lambda fields: fields.pop("lists"),
        lambda fields: fields.pop("blocks"),
        lambda fields: fields.update(format=2),
        lambda fields: fields["blocks"][0].update(name="../" + fields["blocks"][0]["name"]),
        lambda fields: fields["shards"][0].update(compression="lz4"),
        lambda fields: fields["shards"][0].update(large={"input_ids": fields["blocks"][0]}),
    ],
)
def test_a_manifest_that_contradicts_itself_or_points_outside_is_refused(folder, change):
    reseal(folder, change)
    with pytest.raises(DamageError, match=r"000001\.json"):
        epoch(folder)


def forge_index(folder, name, change):
    """Replace an index file, and keep every checksum right. Returns the new name."""
    data = change((folder / manifest.index_file(name)).read_bytes())
    (folder / manifest.index_file(digest(data))).write_bytes(data)
    return digest(data)


def claiming(**first_values):
    def change(data):
        table = {name: values.astype(np.uint64) for name, values in decode_table(data).items()}
        for name, value in first_values.items():
            table[name][0] = value
        return encode_table(table)

    return change


def claiming_a_size(size):
    return lambda data: struct.pack("<IBBQ", 0xFD2FB528, 0xC0, 0x38, size) + b"\x01\x00\x00"


def forged_runs(change):
    def forge(folder, fields):
        fields["runs"][0] = forge_index(folder, fields["runs"][0], change)

    return forge


def forged_lengths(change):
    def forge(folder, fields):
        columns = fields["lengths"][0]["columns"]
        columns["input_ids"] = forge_index(folder, columns["input_ids"], change)

    return forge


def forged_old_blocks(change):
    def forge(folder, fields):
        shard = fields["shards"][0]
        path = folder / manifest.shard_file(shard["name"])
        data = path.read_bytes()
        index = change(data[-shard["index_size"] :])
        size = path.write_bytes(data[: -shard["index_size"]] + index)
        shard.update(size=size, index_size=len(index), index_checksum=f"{checksum(index):016x}")

    return forge


def forged_blocks(**first_values):
    def forge(folder, fields):
        shard, file = fields["shards"][0], fields["blocks"][0]
        data = bytearray((folder / manifest.blocks_file(file["name"])).read_bytes())
        schema = base64.b64decode(fields["shard_schemas"][shard["schema"]])
        record = np.frombuffer(data, record_type(schema), 1)
        for name, value in first_values.items():
            record[name] = value
        file["name"] = digest(data)
        (folder / manifest.blocks_file(file["name"])).write_bytes(data)
        shard["index_checksum"] = f"{checksum(record.tobytes()):016x}"
        forged_runs(claiming(blocks_checksum=checksum(record.tobytes())))(folder, fields)

    return forge


def forged_sample_count(folder, fields):
    first = decode_table((folder / manifest.index_file(fields["runs"][0])).read_bytes())["samples"]
    forged_runs(claiming(samples=int(first[0]) + 2**34))(folder, fields)
    fields["shards"][0]["samples"] += 2**34
    fields["lengths"][0].update(samples=fields["lengths"][0]["samples"] + 2**34, columns={})


def forged_entry(**values):
    return lambda folder, fields: fields["shards"][0].update(values)


def first_sample(folder):
    return shardfmt.open(folder)[0]


def first_batch(folder):
    return next(iter(loader(folder, batch_size=2, layout=Pack(8), shuffle=True)))


FALSE_SIZES = {
    "a run's raw size": (forged_runs(claiming(raw_size=2**40)), scanned),
    "a run's raw size, within the limit": (forged_runs(claiming(raw_size=2**31)), scanned),
    "a run's size": (forged_runs(claiming(size=2**60)), epoch),
    "a run's size, with the sign bit": (forged_runs(claiming(size=2**63 + 5)), epoch),
    "the run table's size": (forged_runs(claiming_a_size(2**40)), epoch),
    "a run table with no content": (forged_runs(lambda data: zstandard.compress(b"")), epoch),
    "the lengths' size": (forged_lengths(claiming_a_size(2**40)), epoch),
    "a sample's length": (forged_lengths(claiming(length=2**29)), first_batch),
    "the samples": (forged_sample_count, first_batch),
    "the size of a shard's index": (forged_entry(index_size=2**60), first_sample),
    "a run's blocks": (forged_runs(claiming(blocks=2**40)), epoch),
    "a block's raw size": (forged_blocks(raw_size=2**31), first_sample),
    "a block's size": (forged_blocks(size=2**31), first_sample),
    "a block's offset": (forged_blocks(offset=2**63 + 5), first_sample),
    "a block's samples": (forged_blocks(samples=2**31), first_sample),
    "a block's samples, in a stream": (forged_blocks(samples=2**31), epoch),
    "a block's tokens": (forged_blocks(**{"tokens:input_ids": 2**31}), epoch),
}
FALSE_OLD_SIZES = {
    "a run's raw size": (forged_runs(claiming(raw_size=2**31)), streamed),
    "a shard index's own size": (forged_old_blocks(claiming_a_size(2**40)), first_sample),
    "a block's raw size": (forged_old_blocks(claiming(raw_size=2**40)), first_sample),
    "a block's size": (forged_old_blocks(claiming(size=2**60)), first_sample),
    "a block's offset": (forged_old_blocks(claiming(offset=2**63 + 5)), first_sample),
    "a block's samples": (forged_old_blocks(claiming(samples=2**40)), first_sample),
    "a shard's size": (forged_entry(size=2**60), first_sample),
    "the size of a shard's index": (forged_entry(index_size=2**60), first_sample),
}


def refused_in_little_memory(folder, read):
    tracemalloc.start()
    try:
        with pytest.raises(DamageError):
            read(folder)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("is_old", "claim"),
    [*((False, claim) for claim in FALSE_SIZES), *((True, claim) for claim in FALSE_OLD_SIZES)],
)
def test_a_false_size_with_right_checksums_is_refused_in_little_memory(folder, is_old, claim):
    forge, read = (FALSE_OLD_SIZES if is_old else FALSE_SIZES)[claim]
    if is_old:
        folder = shutil.copytree(ROOT / "tests/golden/format-2", folder / "old")
    read(folder)
    reseal(folder, lambda fields: forge(folder, fields))
    refused_in_little_memory(folder, read)


@pytest.mark.parametrize(
    ("offset", "size"), [(0, 2**30), (0, 2**60), (0, 2**63 + 5), (2**63 + 5, 9), (2**62, 9)]
)
def test_a_false_reference_is_refused_in_little_memory(tmp_path, monkeypatch, offset, size):
    monkeypatch.setattr(LargeEncoder, "_add_group", lambda *_: [(offset, size, 0, True)])
    write(tmp_path, [{"image": np.random.RandomState(0).bytes(9000)}])
    for read in (first_sample, scanned, streamed):
        refused_in_little_memory(tmp_path, read)
