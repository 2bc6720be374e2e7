"""Credentials, configuration, and mistakes in them."""

import json
import logging
import pickle
import sys
import traceback
from pathlib import Path

import boto3
import pytest

import shardfmt
from shardfmt import ShardfmtError, StorageError, UsageError
from tests.storage import server
from tests.storage.support import epoch, packed
from tests.support import plain, write

needs_minio = pytest.mark.skipif(not server.MINIO, reason="moto does not check credentials")


@pytest.fixture
def no_keys(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def configure(no_keys, tmp_path, monkeypatch):
    def configure(text):
        (tmp_path / "config").write_text(text)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "training")

    return configure


KEYS = f"aws_access_key_id = {server.KEY}\naws_secret_access_key = {server.SECRET}\n"
ROLE = "arn:aws:iam::123456789012:role/reader"


def failure(action):
    """All that a user would see of an error."""
    with pytest.raises(ShardfmtError) as error:
        action()
    return "".join(traceback.format_exception(error.value))


def test_a_profile_can_give_the_keys_and_the_endpoint(s3, remote, configure, monkeypatch):
    configure(f"[profile training]\n{KEYS}endpoint_url = {s3.proxy.url}\n")
    assert boto3.Session().profile_name == "training"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert boto3.Session().client("s3").meta.endpoint_url == s3.proxy.url
    assert len(shardfmt.open(remote)) == 600


def test_a_role_is_assumed(s3, remote, configure):
    configure(
        f"[profile base]\n{KEYS}[profile training]\nsource_profile = base\nrole_arn = {ROLE}\n"
    )
    assert shardfmt.open(remote)[0]["__index__"] == 0
    assert all("X-Amz-Security-Token" in request.headers for request in s3.proxy.data_requests())


def test_credentials_that_expire_are_refreshed_and_reading_goes_on(
    s3, local, remote, configure, tmp_path
):
    def issue():
        sts = boto3.Session(server.KEY, server.SECRET, profile_name=None).client("sts")
        keys = sts.assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"]
        return keys | {"Version": 1, "Expiration": keys["Expiration"].isoformat()}

    old, new, file = issue(), issue(), tmp_path / "keys.json"
    file.write_text(json.dumps(old))
    configure(f"[profile training]\ncredential_process = cat {file}\n")
    ours = packed(remote, cache=False)
    batches = iter(ours)
    first = next(batches)
    file.write_text(json.dumps(new))
    s3.proxy.fail((400, "ExpiredToken"), lambda r: old["AccessKeyId"] in r.headers["Authorization"])
    assert plain([first, *batches]) == epoch(local)
    assert len(list(ours)) == len(ours) and ours.stats()["retries"] > 0


def test_a_public_bucket_needs_no_credentials_and_no_listing(s3, local, remote, no_keys):
    s3.make_public()
    assert epoch(remote) == epoch(local)
    assert not any("Authorization" in r.headers or "?" in r.path for r in s3.proxy.requests)


def test_a_reader_that_gets_403_for_missing_keys_finds_the_newest_version(s3):
    for n in range(3):
        write(s3.url("data"), [{"n": n}], overwrite=True)
    s3.proxy.fail((403, "AccessDenied"), lambda r: "000004.json" in r.path or "?" in r.path)
    assert shardfmt.open(s3.url("data"))[0]["n"] == 2


@pytest.mark.parametrize("action", [shardfmt.open, shardfmt.Writer])
def test_a_wrong_bucket_fails_at_once(s3, action):
    assert "there is no bucket 'absent'" in failure(lambda: action("s3://absent/data"))
    assert len(s3.proxy.requests) == 1


def test_a_wrong_path_fails_at_once(s3, remote, tmp_path):
    assert f"{remote}x holds no dataset" in failure(lambda: shardfmt.open(remote + "x"))
    assert "with one of 'data'" in failure(lambda: shardfmt.open(f"s3://{s3.name}"))
    assert "no such file or folder" in failure(
        lambda: shardfmt.convert(remote + "y", tmp_path / "out")
    )
    assert len({request.path for request in s3.proxy.requests}) >= len(s3.proxy.requests) - 1


@needs_minio
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("AWS_ACCESS_KEY_ID", "access key id is unknown"),
        ("AWS_SECRET_ACCESS_KEY", "secret access key is wrong"),
    ],
)
def test_a_wrong_credential_fails_at_once_and_is_not_shown(s3, remote, monkeypatch, name, message):
    monkeypatch.setenv(name, "hunter2-hunter2")
    shown = failure(lambda: shardfmt.open(remote))
    assert message in shown and "hunter2" not in shown
    assert len(s3.proxy.requests) == 1


@needs_minio
def test_missing_credentials_are_named(remote, no_keys):
    assert "No AWS credentials were found" in failure(lambda: shardfmt.open(remote))


def test_a_missing_profile_and_an_sso_login_that_is_due_are_named(
    remote, configure, tmp_path, monkeypatch
):
    configure("")
    assert "(training) could not be found" in failure(lambda: shardfmt.open(remote))
    monkeypatch.setenv("HOME", str(tmp_path))
    configure(
        "[profile training]\nsso_start_url = http://127.0.0.1/start\nsso_region = us-east-1\n"
        "sso_account_id = 123456789012\nsso_role_name = reader\n"
    )
    assert "SSO" in failure(lambda: shardfmt.open(remote))


@pytest.mark.parametrize("script", ["print(SECRET)", "import sys; sys.exit(SECRET)"])
def test_a_failing_credential_helper_is_not_quoted(remote, configure, tmp_path, script):
    (tmp_path / "helper.py").write_text(f"SECRET = 'hunter2'\n{script}")
    configure(f"[profile training]\ncredential_process = {sys.executable} {tmp_path}/helper.py\n")
    shown = failure(lambda: shardfmt.open(remote))
    assert "credentials" in shown and "hunter2" not in shown


def test_an_endpoint_that_never_answers_is_named_without_its_password(s3, monkeypatch, caplog):
    address = f"127.0.0.1:{server.free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@{address}")
    monkeypatch.setattr("shardfmt.storage.retry._QUIET_SECONDS", 0)
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "10")
    with caplog.at_level(logging.WARNING):
        # Twice, since on a busy machine making the client can use up the time for retries.
        shown = "".join(failure(lambda: shardfmt.open(s3.url("data"))) for _ in range(2))
    assert f"connection to http://{address} failed" in shown and "Retrying" in caplog.text
    assert "hunter2" not in shown + caplog.text


def test_malformed_locations_are_refused_without_being_shown(s3):
    url = "s3://key:hunter2@bucket/data"
    shown = failure(lambda: shardfmt.open(url))
    assert "plain bucket name" in shown and "hunter2" not in shown
    with pytest.raises(UsageError, match="pass it as a str"):
        shardfmt.Writer(Path("s3://bucket/data"))


def test_no_secret_enters_a_dataset_a_state_or_a_pickle(s3):
    s3.put("in.jsonl", b'{"text": "a"}')
    data = shardfmt.convert(s3.url("in.jsonl"), s3.url("out"), tokenizer="bytes")
    ours = packed(data)
    list(ours)
    saved = b"".join(
        [*s3.contents("out").values(), pickle.dumps(ours), repr(ours.state_dict()).encode()]
    )
    assert server.SECRET.encode() not in saved and server.KEY.encode() not in saved


def test_a_denied_write_fails_at_once(s3):
    s3.proxy.fail((403, "AccessDenied"), lambda request: request.method == "PUT")
    with pytest.raises(StorageError, match=r"Cannot write s3://.*/shards/.*access is denied"):
        write(s3.url("data"), [{"n": 1}])
    assert sum(request.method == "PUT" for request in s3.proxy.requests) == 1


@pytest.mark.parametrize("name", ["SHARDFMT_RETRY_SECONDS", "SHARDFMT_CACHE_LIMIT"])
def test_a_bad_setting_is_named(remote, monkeypatch, name):
    monkeypatch.setenv(name, "lots")
    with pytest.raises(UsageError, match=name):
        shardfmt.open(remote)
