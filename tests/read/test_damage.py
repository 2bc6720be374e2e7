import json

import pytest

import shardfmt
from shardfmt import DamageError, Pack, ShardfmtError, StorageError
from shardfmt.format import manifest
from shardfmt.read.opening import open_reader
from shardfmt.read.verify import find_damage
from tests.support import contents, loader, plain, write_tokens


@pytest.fixture
def folder(tmp_path):
    write_tokens(tmp_path, [3, 9, 4, 20, 1, 7], shard_size=100)
    return tmp_path


def epoch(folder, **options):
    return plain(list(loader(folder, batch_size=2, layout=Pack(8), shuffle=True, **options)))


def verify(folder):
    for fault in find_damage(open_reader(folder), lambda done, total: None):
        raise fault


def test_a_flipped_byte_anywhere_raises_an_error_that_names_the_file(folder):
    files = contents(folder)
    assert {name.split("/")[0] for name in files} == {"shards", "index", "versions"}
    samples = plain(list(shardfmt.open(folder)))
    for name, data in files.items():
        for place in range(len(data)):
            flipped = bytes([data[place] ^ (1 << place % 8)])
            (folder / name).write_bytes(data[:place] + flipped + data[place + 1 :])
            for read in (epoch, verify):
                with pytest.raises(ShardfmtError, match=name):
                    read(folder)
            try:  # Random access reads only some bytes, and is right if they are.
                assert plain(shardfmt.open(folder)[:]) == samples
            except ShardfmtError as error:
                assert name in str(error)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", [None, 0, 0.5, 0.999])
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
    reseal(folder, lambda fields: fields.update(format=2))
    with pytest.raises(StorageError, match=r"000001\.json has format version 2.*\nUpgrade"):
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
    ],
)
def test_a_manifest_that_contradicts_itself_or_points_outside_is_refused(folder, change):
    reseal(folder, change)
    with pytest.raises(DamageError, match=r"000001\.json"):
        epoch(folder)
