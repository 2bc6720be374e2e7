"""Kinds of bucket, and telling S3's faults apart."""

import base64
import json
import sys
import zlib
from functools import partial

import boto3
import pytest

import shardfmt
from shardfmt import StorageError, UsageError
from shardfmt.errors import DeniedError, NotFoundError, ThrottledError, UnreachableError
from shardfmt.storage import aws, open_store
from tests.storage import server
from tests.support import write


@pytest.fixture
def file(s3):
    """The store of one object, from a server that has answered."""
    s3.put("file", b"data")
    store = open_store(s3.url("file"))
    store.read("")
    s3.proxy.requests.clear()
    return store


def test_faults_are_told_apart_and_only_passing_ones_are_retried(s3, file, monkeypatch):
    lasting = {
        (404, "NoSuchKey"): NotFoundError,
        (403, "AccessDenied"): DeniedError,
        (401, "Unauthorized"): DeniedError,
        (403, "InvalidObjectState"): StorageError,
        (400, "InvalidArgument"): StorageError,
    }
    codes = "Throttling ThrottlingException KMS.ThrottlingException SlowDown RequestLimitExceeded"
    passing = {(400, code): ThrottledError for code in codes.split()} | {
        (403, "RequestThrottled"): ThrottledError,
        (429, "Other"): ThrottledError,
        (503, "SlowDown"): ThrottledError,
        (500, "InternalError"): StorageError,
        (400, "RequestTimeout"): StorageError,
        "reset": UnreachableError,
    }
    for fault in passing:
        s3.proxy.fail(fault, times=1)
        assert file.read("") == b"data", fault
    for fault, kind in (lasting | passing).items():
        if fault in passing:
            monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "0")
        s3.proxy.fail(fault, times=1)
        with pytest.raises(StorageError, match=file.location) as error:
            file.read("")
        assert error.type is kind, fault


def test_one_time_out_at_first_contact_is_retried(s3, monkeypatch):
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "10")
    s3.put("file", b"data")
    s3.proxy.fail("silence", times=1)
    assert open_store(s3.url("file")).read("") == b"data"


def test_a_listing_that_trickles_is_given_up(s3, file, monkeypatch):
    monkeypatch.setattr("shardfmt.storage.retry.transfer_seconds", lambda size: 0.3)
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "0")
    s3.proxy.fail("trickle")
    with pytest.raises(UnreachableError, match="no whole answer"):
        list(file.entries())


def test_a_server_that_refuses_md5_gets_another_checksum(s3):
    s3.proxy.fail((501, "NotImplemented"), lambda request: "Content-MD5" in request.headers)
    assert write(s3.url("data"), [{"n": 1}])[0]["n"] == 1
    refused, *uploads = (request for request in s3.proxy.requests if request.method == "PUT")
    assert refused.fault and all("x-amz-checksum-crc32" in each.headers for each in uploads)


def test_an_express_bucket_is_never_sent_md5(s3, monkeypatch):
    monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")
    s3.proxy.fail((404, "NoSuchBucket"))
    with pytest.raises(StorageError, match="no bucket"):
        open_store("s3://data--use1-az4--x-s3").put("file", b"data")
    (headers,) = (request.headers for request in s3.proxy.requests)
    assert "Content-MD5" not in headers
    assert base64.b64decode(headers["x-amz-checksum-crc32"]).hex() == f"{zlib.crc32(b'data'):08x}"


def test_a_requester_pays_bucket_works_once_the_user_agrees_to_pay(s3, monkeypatch):
    s3.proxy.fail((403, "AccessDenied"), lambda r: r.headers["x-amz-request-payer"] != "requester")
    with pytest.raises(DeniedError, match="set AWS_REQUEST_PAYER=requester"):
        shardfmt.open(s3.url("data"))
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    s3.proxy.requests.clear()
    for n in (1, 2):
        assert write(s3.url("data"), [{"n": n}], overwrite=True)[0]["n"] == n
    assert {(r.method, r.fault) for r in s3.proxy.requests} == {
        (method, None) for method in ("GET", "PUT", "DELETE")
    }
    monkeypatch.setenv("AWS_REQUEST_PAYER", "perhaps")
    with pytest.raises(UsageError, match="AWS_REQUEST_PAYER"):
        shardfmt.open(s3.url("data"))


@pytest.fixture
def failing_look_ups(s3, monkeypatch):
    """How many more look-ups find nothing, which is all that botocore says of a slow one."""
    left, look_up = [0], boto3.Session.get_credentials

    def sometimes(session):
        left[0] -= 1
        return None if left[0] >= 0 else look_up(session)

    monkeypatch.setattr(boto3.Session, "get_credentials", sometimes)
    monkeypatch.setattr("shardfmt.storage.s3_faults._LOOK_UP_PAUSES", (0, 0))
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "600")
    s3.proxy.fail((403, "AccessDenied"), lambda request: "Authorization" not in request.headers)
    aws.CONNECTION.discard(aws.CONNECTION.get())
    return left


def test_a_look_up_of_credentials_that_finds_none_is_retried(s3, failing_look_ups):
    failing_look_ups[0] = 1
    assert write(s3.url("data"), [{"n": 1}])[0]["n"] == 1


def test_look_ups_that_all_fail_do_not_leave_the_process_anonymous(s3, failing_look_ups):
    s3.put("file", b"data")
    failing_look_ups[0] = 3
    with pytest.raises(DeniedError, match="No AWS credentials were found"):
        open_store(s3.url("file")).read("")
    assert open_store(s3.url("file")).read("") == b"data"


def test_a_credential_helper_that_fails_once_is_retried(s3, tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": server.KEY, "SecretAccessKey": server.SECRET}
    (tmp_path / "helper.py").write_text(
        f"import os\nif not os.path.exists({str(tmp_path / 'ran')!r}):\n"
        f"    open({str(tmp_path / 'ran')!r}, 'w')\n    raise SystemExit(1)\n"
        f"print({json.dumps(keys)!r})"
    )
    command = f"{sys.executable} -S {tmp_path}/helper.py"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "600")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3.put("file", b"data")
    assert open_store(s3.url("file")).read("") == b"data" and (tmp_path / "ran").exists()


def test_a_throttled_request_for_a_role_is_retried(s3, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[profile reader]\ncredential_source = Environment\n"
        "role_arn = arn:aws:iam::123456789012:role/reader\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(boto3, "Session", partial(boto3.Session, profile_name="reader"))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    s3.put("file", b"data")
    s3.proxy.fail((400, "Throttling"), lambda request: request.method == "POST", times=1)
    assert open_store(s3.url("file")).read("") == b"data"
    assert [request.method for request in s3.proxy.requests] == ["POST", "POST", "GET"]
