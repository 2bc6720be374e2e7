import errno
import fcntl
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict

import pytest

import shardfmt
from shardfmt import Cache, UsageError
from shardfmt.format.checksums import digest
from tests.storage.support import cached_bytes, cached_files, epoch, packed
from tests.support import cli, contents, plain, write, write_tokens


def fingerprint_of_samples(url):
    return digest(repr([plain(list(shardfmt.open(url))) for _ in range(20)][-1]).encode())


def test_processes_that_share_a_cache_download_each_range_once(s3, local, remote):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        results = pool.map(fingerprint_of_samples, [remote] * 4, 1)
    assert set(results) == {fingerprint_of_samples(local)}
    assert set(Counter(request.path for request in s3.proxy.data_requests()).values()) == {1}


def test_the_cache_is_on_by_default_in_the_users_folder_and_private(remote, tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDFMT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    list(shardfmt.open(remote))
    folder = Cache().directory
    assert folder.is_relative_to(tmp_path) and cached_files(folder)
    assert folder.stat().st_mode & 0o077 == 0


def test_it_holds_the_compressed_bytes(local, remote, tmp_path):
    epoch(remote)
    stored = [data for name, data in contents(local).items() if not name.startswith("versions")]
    cached = [path.read_bytes() for path in cached_files(tmp_path / "cache")]
    assert len(cached) == len(stored)
    assert all(any(data.lstrip(b"\0") in file for file in stored) for data in cached)


def test_a_dataset_rewritten_at_the_same_size_gives_its_new_data(s3, tmp_path):
    by_size = defaultdict(list)
    for n in range(1000, 1020):
        by_size[write(tmp_path / str(n), [{"n": n}])._reader.manifest.shards[0].size].append(n)
    old, other, new, *_ = max(by_size.values(), key=len)

    first = write(s3.url("a"), [{"n": old}])
    assert [first[0]["n"], write(s3.url("b"), [{"n": other}])[0]["n"]] == [old, other]
    state = packed(first, layout=None).state_dict()
    write(s3.url("a"), [{"n": new}], overwrite=True)
    assert [shardfmt.open(s3.url(path))[0]["n"] for path in "ab"] == [new, other]
    with pytest.raises(UsageError, match="other data"):
        packed(s3.url("a"), layout=None).load_state_dict(state)


@pytest.mark.parametrize("limit", [1, 5000, 50_000])
def test_a_small_limit_is_kept_and_reading_goes_on(s3, local, remote, tmp_path, limit):
    cache, sizes = Cache(tmp_path / "small", limit=limit), []
    s3.proxy.choose = lambda request: sizes.append(_size_now(cache))
    before = contents(local)
    pairs = zip(packed(remote, cache=cache, num_workers=2), packed(local, cache=cache), strict=True)
    assert all(plain(ours) == plain(reference) for ours, reference in pairs)
    assert max(sizes) <= limit and (limit < 50_000 or max(sizes) > limit / 3)
    assert contents(local) == before


def _size_now(cache):
    """Entries grow only under the ledger's lock, so this is the size at one moment."""
    if not cache._folder.exists():
        return 0
    with cache._ledger():
        return cached_bytes(cache.directory)


def test_a_local_dataset_never_enters_the_cache(local, tmp_path):
    epoch(local, cache=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def get(cache, number, downloads=None):
    data = random.Random(number).randbytes(4096)

    def download():
        if downloads is not None:
            downloads.append(number)
        return data

    assert cache._get(digest(data), data.__eq__, download) == data


def test_the_entries_used_longest_ago_go_first(tmp_path):
    cache, downloads = Cache(tmp_path, limit=14 * 4096), []
    for number in range(1, 30):
        get(cache, 0, downloads)
        get(cache, number)
        time.sleep(0.012)  # File times are coarse.
    assert downloads == [0]


def churn(cache, seed):
    dice = random.Random(seed)
    while True:
        get(cache, dice.randrange(60))


def test_kills_at_any_point_leave_it_right_and_within_its_limit(tmp_path):
    cache, dice = Cache(tmp_path, limit=20 * 4096), random.Random(0)
    for round_number in range(25):
        start = multiprocessing.get_context("fork").Process
        processes = [start(target=churn, args=(cache, 3 * round_number + n)) for n in range(3)]
        for process in processes:
            process.start()
        for process in processes:
            time.sleep(dice.uniform(0, 0.03))
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL
        assert cached_bytes(tmp_path) <= cache.limit
    downloads = []
    for number in [*range(60), 59]:
        get(cache, number, downloads)
    assert downloads.count(59) <= 1 and 0 < cached_bytes(tmp_path) <= cache.limit


def test_a_reader_killed_mid_download_needs_no_clean_up(s3, local, remote, tmp_path):
    s3.proxy.fail("stall", lambda request: request.is_data)
    code = "import sys, shardfmt; list(shardfmt.open(sys.argv[1]))"
    with subprocess.Popen([sys.executable, "-c", code, remote]) as process:
        while not s3.proxy.data_requests():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    s3.proxy.fail(None)
    assert epoch(remote) == epoch(local)

    for number, path in enumerate(cached_files(tmp_path / "cache")):
        data = path.read_bytes()
        path.write_bytes([data[:-9], bytes(len(data)), data + b"more"][number % 3])
    next(tmp_path.glob("cache/*/ledger")).write_text("nonsense")
    assert epoch(remote) == epoch(local)
    s3.proxy.requests.clear()
    assert epoch(remote) == epoch(local) and s3.proxy.data_requests() == []


def test_a_stopped_process_that_holds_a_lock_only_delays_the_others(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("shardfmt.storage.cache._LONGEST_WAIT", 0.1)
    cache, downloads = Cache(tmp_path), []
    get(cache, 1)
    (entry,) = cached_files(tmp_path)
    entry.unlink()
    with entry.with_name(f"{entry.stem}-0.lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        get(cache, 1, downloads)
    assert downloads == [1] and "another process holds its lock" in caplog.text


@pytest.mark.parametrize(
    ("call", "code"),
    [("pwrite", errno.ENOSPC), ("pwrite", errno.EDQUOT), ("mkdir", errno.EROFS)],
)
def test_a_full_or_read_only_disk_does_not_stop_reading(
    local, remote, monkeypatch, caplog, call, code
):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    expected = epoch(local)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        assert epoch(remote) == expected
    assert caplog.text.count("Cannot write to the cache") == 1


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_it_leaves_no_files_and_can_be_cleared(tmp_path, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    cache, downloads = Cache(tmp_path), []
    get(cache, 0)
    monkeypatch.setattr(fcntl, "flock", refuse)
    for number in range(5):
        get(cache, number, downloads)
    assert downloads == [1, 2, 3, 4] and len(cached_files(tmp_path)) == 1
    assert caplog.text.count("its files cannot be locked") == 1
    cache._clear()
    assert cached_files(tmp_path) == []


def test_a_file_in_place_of_the_folder_does_not_stop_reading(local, remote, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert epoch(remote, cache=tmp_path / "file") == epoch(local)
    assert (tmp_path / "file").read_text() == "mine"


def test_it_leaves_room_on_the_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=200 * 4096)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=15 * 4096 - cached_bytes(tmp_path))
    )
    for number in range(20):
        get(Cache(tmp_path), number)
    assert 0 < cached_bytes(tmp_path) <= 5 * 4096


def test_the_command_shows_it_and_clears_only_its_own_files(tmp_path):
    write_tokens(tmp_path, [1, 2])
    get(Cache(tmp_path), 1)
    folder = cached_files(tmp_path)[0].parent
    (folder / "notes.range").write_text("mine")
    (folder / f"{'0' * 32}.range").symlink_to(folder / "notes.range")
    assert json.loads(cli("cache", "--dir", tmp_path, "--json").stdout) == {
        "directory": str(tmp_path),
        "bytes": 4096,
        "files": 1,
    }
    assert "Cleared 4.1 kB" in cli("cache", "--dir", tmp_path, "--clear").stdout
    assert [path.read_text() for path in cached_files(tmp_path)] == ["mine", "mine"]
    assert len(list(shardfmt.open(tmp_path))) == 2


def test_a_mix_of_local_and_remote_under_a_small_limit_leaves_local_files_alone(local, remote):
    before, cache = contents(local), Cache(local.with_name("small-cache"), limit=40_000)
    mixed = epoch(shardfmt.Mix({remote: 2, local: 1}), cache=cache)
    assert mixed == epoch(shardfmt.Mix({str(local): 2, local: 1}))
    assert contents(local) == before and 0 < cached_bytes(cache.directory) <= cache.limit
