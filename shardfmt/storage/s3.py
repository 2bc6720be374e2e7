"""Amazon S3, and servers that speak its protocol."""

import base64
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import boto3
import botocore
import botocore.config
import urllib3
from botocore import exceptions as aws
from botocore.parsers import ResponseParserError

from shardfmt.errors import DeniedError, NotFoundError, StorageError, UsageError
from shardfmt.storage import retry
from shardfmt.storage.http import connection_fault, shown
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.remote import RemoteStore, Reply, range_header, read_reply
from shardfmt.storage.retry import Transient
from shardfmt.storage.store import Entry

_Result = TypeVar("_Result")

_CREDENTIAL_FAULTS = {
    "ExpiredToken": "the credentials have expired",
    "InvalidAccessKeyId": "the access key id is unknown",
    "InvalidToken": "the session token is not valid",
    "InvalidTokenId": "the session token is not valid",
    "SignatureDoesNotMatch": "the secret access key is wrong",
    "TokenRefreshRequired": "the credentials have expired",
}
_PASSING_STATUSES = (408, 409, 429)  # 409: another conditional write is under way.
_PASSING_CODES = ("BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch")
_NETWORK_FAULTS = (
    *(aws.ConnectionError, aws.HTTPClientError, aws.IncompleteReadError),
    *(ResponseParserError, urllib3.exceptions.HTTPError, OSError),
)


@dataclass(frozen=True)
class _Connection:
    client: Any
    is_signed: bool


def _connect() -> _Connection:
    session = boto3.Session()
    is_signed = session.get_credentials() is not None
    config = botocore.config.Config(
        signature_version=None if is_signed else botocore.UNSIGNED,
        retries={"total_max_attempts": 1},  # Ours also cover cut bodies and wrong bytes.
        connect_timeout=retry.silence(),
        read_timeout=retry.silence(),
        max_pool_connections=64,
        # Not every server knows the newer checksums. All know Content-MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.client("s3", config=config)
    _load_certificates_once(client)
    return _Connection(client, is_signed)


def _load_certificates_once(client: Any) -> None:
    """botocore parses its whole bundle again for each connection, which takes 45 ms of CPU."""
    with suppress(
        AttributeError, KeyError
    ):  # It offers no public way in; without, it is only slower.
        context = client._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
        load, lock = functools.cache(context.load_verify_locations), threading.Lock()

        def load_once(*places: Any, **named: Any) -> None:
            with lock:
                load(*places, **named)

        context.load_verify_locations = load_once


def _settings() -> tuple[object, ...]:
    return retry.silence(), *((name, os.environ[name]) for name in os.environ if name[:4] == "AWS_")


_CONNECTION = PerProcess(_connect, _settings)


class S3Store(RemoteStore):
    def __init__(self, url: str) -> None:
        # Not parsed as a URL: a key may hold "#", "?" and "%".
        self._bucket, _, path = url.partition("://")[2].partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise UsageError(
                "An S3 location is s3://BUCKET/PATH, with a plain bucket name. Credentials and "
                "endpoints belong in the AWS configuration, such as AWS_ENDPOINT_URL."
            )
        super().__init__(url, path)
        self._was_signed = False

    def entries(self) -> Iterator[Entry]:
        prefix = self._path and self._path + "/"
        page: dict[str, Any] = {"IsTruncated": True}
        while page.get("IsTruncated"):
            more = (
                {"ContinuationToken": token} if (token := page.get("NextContinuationToken")) else {}
            )
            page = self._retried("list", "", functools.partial(self._list, Prefix=prefix, **more))
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # That is a console's way to draw a folder.
                    name = item["Key"].removeprefix(prefix)
                    yield Entry(name, item["Size"], item["LastModified"].timestamp())

    def _list(self, **options: str) -> dict[str, Any]:
        return self._call(
            "list", "", lambda s3: dict(s3.list_objects_v2(Bucket=self._bucket, **options))
        )

    def _get(self, name: str, start: int, size: int | None) -> Reply:
        span = range_header(start, size)

        def get(s3: Any) -> Reply:
            try:
                reply = s3.get_object(**self._object(name), **({"Range": span} if span else {}))
            except aws.ClientError as error:
                if _status(error) != 416:
                    raise
                return Reply(b"", start and s3.head_object(**self._object(name))["ContentLength"])
            with reply["Body"] as body:
                return read_reply(body, reply["ResponseMetadata"]["HTTPHeaders"], start, size)

        return self._call("read", name, get)

    def _put(self, name: str, body: BinaryIO, only_new: bool) -> bool:
        md5 = hashlib.md5(usedforsecurity=False)
        while data := body.read(2**20):
            md5.update(data)
        body.seek(0)
        options = {"ContentMD5": base64.b64encode(md5.digest()).decode()}
        options |= {"IfNoneMatch": "*"} if only_new else {}

        def put(s3: Any) -> bool:
            try:
                s3.put_object(**self._object(name), Body=body, **options)
            except aws.ClientError as error:
                if _status(error) != 412:
                    raise
                return False
            return True

        return self._call("write", name, put)

    def _delete(self, name: str) -> None:
        self._call("delete", name, lambda s3: s3.delete_object(**self._object(name)))

    def _object(self, name: str) -> dict[str, str]:
        if not self._key(name):
            raise NotFoundError(f"{self.location} is a bucket, not an object.")
        return {"Bucket": self._bucket, "Key": self._key(name)}

    def _call(self, action: str, name: str, request: Callable[[Any], _Result]) -> _Result:
        """One attempt. The libraries' own errors are not chained, as they may quote secrets."""
        failure, connection = f"Cannot {action} {self.locate(name)}", None
        try:
            connection = _CONNECTION.get()
            if self._was_signed and not connection.is_signed:  # Their source may be overloaded.
                raise aws.NoCredentialsError
            result = request(connection.client)
        except aws.ClientError as error:
            raise self._refusal(failure, error, connection) from None
        except _NETWORK_FAULTS as error:
            server = shown(connection.client.meta.endpoint_url) if connection else "AWS"
            raise connection_fault(failure, server, error) from None
        except aws.BotoCoreError as error:
            # These two would quote a helper's output, which may be the credentials themselves.
            is_quoting = isinstance(error, aws.CredentialRetrievalError | aws.ParamValidationError)
            cause = type(error).__name__ if is_quoting else str(error).rstrip(".")
            raise self._credential_fault(failure, cause, connection) from None
        except UsageError:
            raise
        except ValueError:  # An endpoint that is no URL, or a helper's output that is no JSON.
            cause = "the endpoint or the source of credentials is malformed"
            raise self._credential_fault(failure, cause, connection) from None
        self._was_signed = connection.is_signed
        return result

    def _refusal(self, failure: str, error: Any, connection: _Connection | None) -> Exception:
        code, status = error.response.get("Error", {}).get("Code", ""), _status(error)
        if code in _CREDENTIAL_FAULTS:
            return self._credential_fault(failure, _CREDENTIAL_FAULTS[code], connection)
        if error.operation_name.startswith("AssumeRole") and status < 500:
            return self._credential_fault(
                failure, f"the role cannot be assumed ({code})", connection
            )
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return StorageError(f"{failure}: there is no bucket {self._bucket!r}. Check its name.")
        if status == 403:
            if connection and not connection.is_signed:
                advice = "No AWS credentials were found, and it is not public. Set some"
            else:
                advice = "Check the credentials' permissions"
            return DeniedError(
                f"{failure}: access is denied ({code}).\n{advice}, and the path: without "
                "permission to list, S3 says the same of a missing object."
            )
        self._has_answered = True
        if status == 404:
            return NotFoundError(f"{failure}: there is no such object.")
        if (
            (status >= 500 and status != 501)
            or status in _PASSING_STATUSES
            or code in _PASSING_CODES
        ):
            return Transient(f"the server answered {status} ({code})")
        return StorageError(f"{failure}: the server answered {status} ({code}).")

    def _credential_fault(
        self, failure: str, cause: str, connection: _Connection | None
    ) -> Exception:
        if connection:
            _CONNECTION.discard(connection)  # A new session looks for credentials afresh.
        if self._was_signed:
            return Transient(cause)
        return StorageError(f"{failure}: {cause}.\nCheck the AWS credentials and configuration.")


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
