import json
import os
import uuid
from dataclasses import dataclass

import boto3
import numpy as np
import pytest

from tests.storage import server
from tests.storage.proxy import Proxy
from tests.support import contents, write_tokens


@dataclass
class Bucket:
    """A new bucket. shardfmt reaches it through the proxy, and these methods directly."""

    name: str
    client: object
    proxy: Proxy

    def url(self, path):
        return f"s3://{self.name}/{path}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, path):
        for name, data in contents(folder).items():
            self.put(f"{path}/{name}", data)
        return self.url(path)

    def names(self, path):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{path}/")
        return [entry["Key"] for entry in listed.get("Contents", [])]

    def contents(self, path):
        keys = self.names(path)
        return {
            key[len(path) + 1 :]: self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
            for key in keys
        }

    def make_public(self):
        """Anyone may then read it, but not list it."""
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        rule["Resource"] = f"arn:aws:s3:::{self.name}/*"
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.client.put_bucket_policy(Bucket=self.name, Policy=policy)


@pytest.fixture(autouse=True)
def own_cache_and_no_proxy(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDFMT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with server.running(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, tmp_path, monkeypatch):
    proxy = Proxy(s3_port)
    for name in [name for name in os.environ if name.startswith(("AWS_", "SHARDFMT_"))]:
        monkeypatch.delenv(name)
    settings = server.client_settings(proxy.url)
    settings |= {"SHARDFMT_CACHE_DIR": str(tmp_path / "cache"), "SHARDFMT_RETRY_SECONDS": "20"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{s3_port}")
    bucket = Bucket(uuid.uuid4().hex, client, proxy)
    client.create_bucket(Bucket=bucket.name)
    yield bucket
    proxy.close()


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    """A dataset of over 20 shards, each one run."""
    folder = tmp_path_factory.mktemp("local")
    write_tokens(folder, np.random.default_rng(0).integers(1, 200, 600), shard_size=6000)
    return folder


@pytest.fixture
def remote(s3, local):
    return s3.upload(local, "data")


@pytest.fixture
def impatient(s3, monkeypatch):
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "1.5")
