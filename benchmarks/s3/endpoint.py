"""MinIO behind the proxy, and an environment in which clients know of nothing else."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.httpsession import get_cert_path

from benchmarks.s3 import proxy
from tests.storage import server

BUCKET = "benchmark"
# With these, a client could find other endpoints or credentials, or leave its defaults.
_NOT_INHERITED = ("AWS_", "LIGHTNING_", "LITDATA_", "S3_", "SHARDFMT_", "SSL_CERT_")


@dataclass(frozen=True)
class Traffic:
    """Data is what lies under `shards/`, so all of a peer's traffic is "other"."""

    data_requests: int = 0
    data_bytes: int = 0
    other_requests: int = 0
    other_bytes: int = 0
    proxy_cpu_seconds: float = 0

    @property
    def requests(self) -> int:
        return self.data_requests + self.other_requests

    @property
    def bytes(self) -> int:
        return self.data_bytes + self.other_bytes

    def __sub__(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


@dataclass(frozen=True)
class Endpoint:
    environment: dict[str, str]
    _proxy: "subprocess.Popen[str]"

    def traffic(self) -> Traffic:
        """The totals so far."""
        assert self._proxy.stdin and self._proxy.stdout
        print(file=self._proxy.stdin, flush=True)
        return Traffic(**json.loads(self._proxy.stdout.readline()))


@contextmanager
def serving(folders: Iterable[Path], scratch: Path) -> Iterator[Endpoint]:
    """Serves each folder as `s3://BUCKET/its name`, beside those that `scratch` has from before."""
    certificate, key, bundle = _certify(scratch)
    with server.running(scratch) as port:
        _upload(folders, port)
        os.sync()  # Or the disk would be busy with the upload during the first timings.
        command = [sys.executable, "-I", proxy.__file__, str(port), str(certificate), str(key)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
            assert process.stdout
            try:
                url = f"https://127.0.0.1:{int(process.stdout.readline())}"
                yield Endpoint(_environment(url, bundle), process)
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
    with suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=BUCKET)
    for folder in folders:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as body:
                key = path.relative_to(folder.parent).as_posix()
                client.put_object(Bucket=BUCKET, Key=key, Body=body)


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
