"""One lost or refused file never makes anything act on a wrong history."""

import errno
import os
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

import shardfmt
from shardfmt import DamageError, ShardfmtError, StorageError, Writer
from shardfmt.errors import DeniedError
from shardfmt.format.manifest import manifest_file
from shardfmt.format.probing import Probes
from shardfmt.read.opening import open_reader
from shardfmt.read.verify import find_damage
from shardfmt.storage.local import LocalStore
from tests.storage import server
from tests.storage.support import serving
from tests.support import contents, write_jsonl

VERSIONS = 10
ALL = list(range(VERSIONS))


def put(place, values, **options):
    with Writer(place, **options) as writer:
        writer.write_batch({"n": values})


def numbers(place, **options):
    return shardfmt.open(place, cache=False, **options).column("n").tolist()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Each version appends one sample. Beside it lie two sources of the sample 99."""
    folder = tmp_path_factory.mktemp("history")
    for n in ALL:
        put(folder / "data", [n], append=True)
    put(folder / "more", [99])
    write_jsonl(folder / "more.jsonl", [{"n": 99}])
    return folder / "data"


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)


def name_of(file, history):
    """A manifest by its number, or the first file of a folder."""
    if isinstance(file, int):
        return manifest_file(file)
    return min(name for name in contents(history) if name.startswith(file))


def append_parts(place, _):
    for part, values in enumerate([[99], []]):
        put(place, values, append=True, part=part, parts=2, attempt="a")


def convert(place, history):
    shardfmt.convert(history.with_name("more.jsonl"), place, append=True, workers=1)


ACTIONS = {
    "append": (lambda place, _: put(place, [99], append=True), [*ALL, 99]),
    "name": (lambda place, _: put(place, [99], version="new"), [99]),
    "overwrite": (lambda place, _: put(place, [99], overwrite=True), [99]),
    "create": (lambda place, _: put(place, [99]), None),
    "parts": (append_parts, [*ALL, 99]),
    "merge": (lambda to, old: shardfmt.merge(old.with_name("more"), to, append=True), [*ALL, 99]),
    "convert": (convert, [*ALL, 99]),
    "gc": (lambda place, _: shardfmt.gc(place, grace_hours=0), ALL),
    "gc to one": (lambda place, _: shardfmt.gc(place, keep=1, grace_hours=0), ALL),
}
FAULTS = [
    (fault, file)
    for fault in ("removed", "denied")
    for file in (*range(1, VERSIONS + 1), "shards", "index")
    if (fault, file) != ("removed", VERSIONS)
]


def check_reading(place, name):
    """`open` gives the newest version unless that is the file at fault, and `verify` names it."""
    if name == manifest_file(VERSIONS):
        with pytest.raises(DeniedError, match=name):
            shardfmt.open(place)
        return
    assert len(shardfmt.open(place)) == VERSIONS
    with pytest.raises(ShardfmtError, match=name):
        for fault in find_damage(open_reader(place), lambda done, total: None):
            raise fault


def attempt(action, place, history, name):
    """The newest version's samples that `action` must leave. Any error must name the file."""
    act, result = ACTIONS[action]
    try:
        act(place, history)
    except ShardfmtError as error:
        assert name in str(error) or (result is None and "already holds" in str(error))
        return ALL
    return result


@contextmanager
def local_fault(fault, path):
    """The file is put right again afterwards, as from a copy."""
    data = path.read_bytes()

    def refusing(real_open):  # chmod would not stop root.
        def refuse(file, *arguments, **options):
            if str(file) == str(path):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return real_open(file, *arguments, **options)

        return refuse

    with pytest.MonkeyPatch.context() as patch:
        if fault == "removed":
            path.unlink()
        else:
            patch.setattr(os, "open", refusing(os.open))
            patch.setattr(Path, "open", refusing(Path.open))
        yield
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)


@pytest.mark.parametrize(("fault", "file"), FAULTS)
def test_on_disk(history, tmp_path, fault, file):
    name = name_of(file, history)
    for action in ACTIONS:
        place = shutil.copytree(history, tmp_path / action)
        with local_fault(fault, place / name):
            if action == "append":
                check_reading(place, name)
            expected = attempt(action, place, history, name)
        assert numbers(place) == expected, action
        if action not in ("overwrite", "gc to one"):
            assert contents(place).items() >= contents(history).items(), action


@pytest.mark.parametrize(("fault", "file"), [("removed", 8), ("denied", VERSIONS)])
def test_on_s3(s3, history, fault, file):
    name, files = name_of(file, history), contents(history)
    place = s3.upload(history, "data")
    for action in ACTIONS:
        if fault == "removed":
            s3.client.delete_object(Bucket=s3.name, Key=f"data/{name}")
        else:
            s3.proxy.fail((403, "AccessDenied"), lambda r: r.method == "GET" and name in r.path)
        if action == "append":
            check_reading(place, name)
        s3.proxy.requests.clear()
        expected = attempt(action, place, history, name)
        changes = {r.path.split("/", 3)[3] for r in s3.proxy.requests if r.method != "GET"}
        s3.proxy.fail(None)
        assert numbers(place) == expected, action
        assert action in ("overwrite", "gc to one") or not changes & files.keys(), action
        for changed in changes & files.keys():
            s3.put(f"data/{changed}", files[changed])
        s3.client.delete_object(Bucket=s3.name, Key=f"data/{manifest_file(VERSIONS + 1)}")


@pytest.mark.parametrize(("fault", "file"), [f for f in FAULTS if f[1] in (1, 4, 9, VERSIONS)])
def test_on_a_web_server(history, fault, file):
    name, status = name_of(file, history), 404 if fault == "removed" else 403
    with serving(history, answer=lambda path: name in path and (status, {})) as (host, _):
        check_reading(f"http://{host}", name)


@pytest.mark.parametrize("is_signed", [True, False])
def test_on_s3_without_permission_to_list(s3, history, monkeypatch, is_signed):
    place, files = s3.upload(history, "data"), contents(history)
    s3.make_public()
    if not is_signed:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("shardfmt.storage.s3_faults._LOOK_UP_PAUSES", ())
    for lost in map(manifest_file, (1, 4, 8)):
        readable = tuple(files.keys() - {lost})
        s3.proxy.fail((403, "AccessDenied"), lambda r, names=readable: not r.path.endswith(names))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            check_reading(place, lost)
    s3.proxy.requests.clear()
    for action in ("append", "overwrite", "gc to one"):
        with pytest.raises(DeniedError, match="Cannot list"):
            ACTIONS[action][0](place, history)
    assert {request.method for request in s3.proxy.requests} == {"GET"}


def test_a_reader_is_warned_if_s3_refuses_one_number_and_calls_others_missing(s3, history):
    place = s3.upload(history, "data")
    s3.proxy.fail((403, "AccessDenied"), lambda r: "000010.json" in r.path or "?" in r.path)
    with pytest.warns(UserWarning, match=r"@9 .* may not be the newest.*000010\.json"):
        shardfmt.open(place)


class Numbers:
    """A store that holds the manifests of these numbers."""

    is_remote = False

    def __init__(self, present):
        self.exists = set(map(manifest_file, present)).__contains__


def test_probes_see_past_any_two_lost_manifests():
    for newest in range(1, 20):
        for first in range(newest):
            for second in range(first, newest):
                store = Numbers(set(range(1, newest + 1)) - {first, second})
                assert Probes(store).newest_number() == newest


def test_a_server_that_answers_for_any_name_is_refused(tmp_path):
    refusal = pytest.raises(StorageError, match="answers for any name")
    with serving(tmp_path, answer=lambda path: (200, {})) as (host, _), refusal:
        shardfmt.open(f"http://{host}")


def test_opening_from_s3_takes_two_requests_for_any_number_of_versions(s3, history):
    place = s3.upload(history, "data")
    shardfmt.open(place)
    assert len(s3.proxy.requests) == 2


@pytest.mark.skipif(not server.MINIO, reason="moto does not check credentials")
def test_a_public_dataset_of_one_version_takes_three_round_trips(s3, remote, monkeypatch):
    s3.make_public()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    shardfmt.open(remote)
    first, *at_once, last = (int(request.path[-11:-5]) for request in s3.proxy.requests)
    assert (first, last) == (1, 1) and sorted(at_once) == [1, 2, 3, 4]


def test_all_old_manifests_may_expire_and_gc_closes_the_gap(history, tmp_path):
    place = shutil.copytree(history, tmp_path / "data")
    for number in range(1, 9):
        (place / manifest_file(number)).unlink()
    assert numbers(place) == ALL
    before = contents(place)
    for refused in (shardfmt.versions, shardfmt.gc, lambda place: shardfmt.gc(place, keep=3)):
        with pytest.raises(DamageError, match="is missing, so the history has a gap"):
            refused(place)
    assert contents(place) == before
    shardfmt.gc(place, keep=2)
    assert [each["samples"] for each in shardfmt.versions(place)] == [9, 10]
    assert not list(find_damage(open_reader(place), lambda done, total: None))


def test_a_writer_does_not_fill_a_gap_that_opened_while_it_wrote(tmp_path):
    put(tmp_path, [0])
    late = Writer(tmp_path, append=True)
    for n in (1, 2):
        put(tmp_path, [n], append=True)
    (tmp_path / manifest_file(2)).unlink()
    with pytest.raises(DamageError, match=r"000002\.json is missing"):
        late.close()
    assert numbers(tmp_path) == [0, 1, 2]


def test_an_append_does_not_start_afresh_after_a_removed_version(tmp_path):
    put(tmp_path, [0])
    late = Writer(tmp_path, append=True)
    put(tmp_path, [1], overwrite=True)
    (tmp_path / manifest_file(2)).unlink()
    with pytest.raises(DamageError, match=r"000002\.json is missing"):
        late.close()


def test_a_mount_with_stale_listings_still_gives_the_newest(history, monkeypatch):
    entries = LocalStore.entries
    monkeypatch.setattr(
        LocalStore, "entries", lambda store: (e for e in entries(store) if e.name < "000008")
    )
    assert numbers(history) == ALL


def test_a_numbered_version_opens_although_the_newest_is_damaged(history, tmp_path):
    place = shutil.copytree(history, tmp_path / "data")
    (place / manifest_file(VERSIONS)).write_bytes(b"")
    with pytest.raises(DamageError, match=r"000010\.json is empty.*delete it"):
        shardfmt.open(place)
    assert numbers(place, version="@9") == ALL[:9]


def test_a_users_own_numbered_file_is_not_taken_for_a_long_history(tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions/20240101.json").write_text("{}")
    with pytest.raises(DamageError, match="20240101"):
        put(tmp_path, [1], overwrite=True)
    assert len(contents(tmp_path)) == 1
