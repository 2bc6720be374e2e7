"""MinIO behind the proxy, and an environment in which clients know of nothing else."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import boto3
from botocore.config import Config
from botocore.httpsession import get_cert_path

from benchmarks.contenders import Contender
from benchmarks.harness import BenchmarkError, proxy, trials
from benchmarks.harness.bench import Bench, files_in, once
from benchmarks.harness.data import Data
from benchmarks.harness.sessions import Trial
from benchmarks.harness.task import Task
from tests.storage import server

_BUCKET = "benchmark"
# With these, a client could find other endpoints or credentials, or leave its defaults.
_NOT_INHERITED = ("AWS_", "LIGHTNING_", "LITDATA_", "S3_", "SHARDFMT_", "SSL_CERT_")


@dataclass(frozen=True)
class Endpoint:
    """A running store that holds some contenders' copies of one dataset."""

    _bench: Bench
    data: Data
    _environment: dict[str, str]
    _proxy: "subprocess.Popen[str]"

    def task(self, each: Contender, **fields: Any) -> Task:
        """The task of reading that contender's copy from the store."""
        url = f"s3://{_BUCKET}/{self._bench.folder(self.data, each).name}"
        return self._bench.task(self.data, each, **{"location": url} | fields)

    def call(self, each: Contender, trial: Trial, task: Task, **options: Any) -> dict[str, Any]:
        """A trial's figures, with the proxy's counts. Its cache is empty if the task names none."""
        before = self._totals()
        with (
            TemporaryDirectory(dir=self._bench.home) as empty,
            self._bench.sessions.open(each, self._environment) as session,
        ):
            session.call(trials.import_boto3)
            figures = session.call(trial, replace(task, cache=task.cache or empty), **options)
        after = self._totals()  # Once the process has ended, so that what it fetched ahead counts.
        return figures | {name: after[name] - before[name] for name in proxy.TOTALS}

    def _totals(self) -> Counter[str]:
        assert self._proxy.stdin and self._proxy.stdout
        print(file=self._proxy.stdin, flush=True)
        return Counter(json.loads(self._proxy.stdout.readline()))


def store(bench: Bench, data: Data, contenders: Sequence[Contender]) -> Path:
    """MinIO's folder with the contenders' copies of a dataset, written and uploaded once."""
    for program in ("minio", "openssl"):
        if not shutil.which(program):
            raise BenchmarkError(f"{program} is not on the PATH. The sections on S3 need it.")

    def upload(out: Path) -> None:
        bench.write(data, contenders)
        out.mkdir()
        with server.running(out) as port:
            _upload([bench.folder(data, each) for each in contenders], port)

    # It is named "ours", since it too must be deleted after a change to shardfmt's writer.
    return once(bench.home / f"minio-{data.name}" / "ours", upload)


@contextmanager
def serving(bench: Bench, data: Data, contenders: Sequence[Contender]) -> Iterator[Endpoint]:
    folder = store(bench, data, contenders)
    certificate, key, bundle = _certify(folder)
    with server.running(folder) as port:
        command = [sys.executable, "-I", proxy.__file__, str(port), str(certificate), str(key)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
            assert process.stdout
            try:
                url = f"https://127.0.0.1:{int(process.stdout.readline())}"
                yield Endpoint(bench, data, _environment(url, bundle), process)
            finally:
                process.kill()


def _certify(folder: Path) -> tuple[Path, Path, Path]:
    certificate, key, bundle = (folder / f"{name}.pem" for name in ("proxy", "key", "bundle"))
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    command += ["-config", os.devnull, "-out", str(certificate), "-keyout", str(key)]
    subprocess.run(command, check=True, capture_output=True)
    # Loading the usual authorities is much of what a new connection to real S3 costs a client.
    bundle.write_bytes(certificate.read_bytes() + Path(get_cert_path(True)).read_bytes())
    return certificate, key, bundle


def _upload(folders: Iterable[Path], port: int) -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=server.KEY,
        aws_secret_access_key=server.SECRET,
        config=Config(proxies={}, s3={"payload_signing_enabled": False}),
    )
    client.create_bucket(Bucket=_BUCKET)
    for folder in folders:
        for path in files_in(folder):
            with path.open("rb") as body:
                key = path.relative_to(folder.parent).as_posix()
                client.put_object(Bucket=_BUCKET, Key=key, Body=body)


def _environment(url: str, bundle: Path) -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_NOT_INHERITED) and not name.lower().endswith("_proxy")
    }
    return {
        **kept,
        **server.client_settings(url),
        "AWS_CA_BUNDLE": str(bundle),
        "S3_ENDPOINT_URL": url,  # For MDS.
        "SSL_CERT_FILE": str(bundle),  # For obstore, with which LitData downloads chunks.
    }
