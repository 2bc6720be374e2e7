"""Converting on S3 with several ranks, and on a real Dask cluster."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardfmt
from tests.converters.ranks import Watched, wait_until
from tests.storage.proxy import MIXED, Proxy
from tests.support import contents, write_jsonl


def test_ranks_share_a_conversion_on_s3_through_faults_and_a_death(s3, tmp_path):
    builder, options = Watched(tmp_path, 4), {"workers": 1, "deduplicate": True}
    builder.mark("hold", 1)
    with builder.rank(s3.url("out"), **options) as rank, ThreadPoolExecutor(2) as threads:
        wait_until(lambda: 1 in builder.started())
        wait_until(lambda: any(name.endswith("unit-0.done") for name in s3.names("out")))
        s3.proxy.fail_a_fifth([fault for fault in MIXED if fault not in ("silence", "flip")])
        calls = [threads.submit(shardfmt.convert, builder, s3.url("out"), **options) for _ in "ab"]
        wait_until(lambda: 3 in builder.started())
        rank.kill()
        builder.unmark("hold")
        assert [len(call.result()) for call in calls] == [20, 20]
    assert builder.started() == [0, 1, 1, 2, 3]
    shardfmt.convert(builder, tmp_path / "local", **options)
    assert s3.contents("out") == contents(tmp_path / "local")


HOLD = """
import os, pathlib, time
def hold(record):
    mark = pathlib.Path({folder!r}, "held")
    if record["n"] == 9000 and not mark.exists():
        mark.write_text(str(os.getpid()))
        time.sleep(200)
    return True
"""


def test_dask_converts_from_s3_to_s3_though_a_worker_is_killed(s3, s3_port, tmp_path):
    distributed = pytest.importorskip("distributed")
    records = ({"n": n, "text": f"{n:07} " * 130} for n in range(17_000))
    source = write_jsonl(tmp_path / "a.jsonl", records)
    s3.put("a.jsonl", source.read_bytes())
    (tmp_path / "f.py").write_text(HOLD.format(folder=str(tmp_path)))
    keep, mark, drivers_way = f"{tmp_path}/f.py:hold", tmp_path / "held", Proxy(s3_port)
    with distributed.LocalCluster(
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        processes=True,
        n_workers=2,
        threads_per_worker=1,
        local_directory=tmp_path / "dask",
    ) as cluster:
        command = [sys.executable, "-m", "shardfmt", "convert", s3.url("a.jsonl"), "--filter", keep]
        command += ["--out", s3.url("out"), "--dask", cluster.scheduler_address]
        settings = os.environ | {"AWS_ENDPOINT_URL": drivers_way.url}
        with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True) as driver:
            wait_until(lambda: driver.poll() is not None or (mark.exists() and mark.read_text()))
            os.kill(int(mark.read_text()), signal.SIGKILL)
            assert "17,000 samples" in driver.communicate()[0]
    drivers_way.close()
    shardfmt.convert(source, tmp_path / "local", filter=keep, workers=1)
    assert s3.contents("out") == contents(tmp_path / "local")
    assert not [r for r in drivers_way.requests if "/shards/" in r.path]
    spans = [r.headers["Range"][6:].split("-") for r in drivers_way.requests if "a.jsonl" in r.path]
    assert 0 < sum(int(last) - int(first) for first, last in spans) < 2**20
