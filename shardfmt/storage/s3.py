"""Amazon S3, and servers that speak its protocol."""

import base64
import functools
import hashlib
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

from botocore import exceptions as aws

from shardfmt.errors import DeniedError, NotFoundError, StorageError, UsageError
from shardfmt.storage import retry
from shardfmt.storage.aws import Connection, payer_option
from shardfmt.storage.deadline import within
from shardfmt.storage.remote import RemoteStore, Reply, range_header, read_reply
from shardfmt.storage.s3_faults import S3Contact, status_of
from shardfmt.storage.store import Entry

_Result = TypeVar("_Result")

_EXPRESS_ENDINGS = ("--x-s3", "--xa-s3")
_PAGE_SIZE = 2**18  # About the bytes in a full page of a listing.


class S3Store(RemoteStore):
    """A prefix in an S3 bucket. `create` is a conditional write, with `If-None-Match`."""

    hides_missing_files = True
    _contact: S3Contact

    def __init__(self, url: str) -> None:
        # Not parsed as a URL: a key may hold "#", "?" and "%".
        self._bucket, _, path = url.partition("://")[2].partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise UsageError(
                "An S3 location is s3://BUCKET/PATH, with a plain bucket name. Credentials and "
                "endpoints belong in the AWS configuration, such as AWS_ENDPOINT_URL."
            )
        super().__init__(url, path)
        self._contact = S3Contact(bucket=self._bucket)

    def is_public(self, name: str) -> bool:
        def is_signed() -> bool:
            return self._contact.explained("read", self.locate(name), lambda c: c.is_signed)

        if self._patiently("read", name, is_signed):
            return False
        with suppress(DeniedError):
            return self.exists(name) and not self._contact.was_signed
        return False

    def entries(self) -> Iterator[Entry]:
        prefix = self._path and self._path + "/"
        page: dict[str, Any] = {"IsTruncated": True}
        while page.get("IsTruncated"):
            more = (
                {"ContinuationToken": token} if (token := page.get("NextContinuationToken")) else {}
            )
            page = self._retried("list", "", functools.partial(self._list, Prefix=prefix, **more))
            if page.get("IsTruncated") and page.get("NextContinuationToken") in (None, "", token):
                raise StorageError(f"Cannot list {self.location}: the server gives only one page.")
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # That is a console's way to draw a folder.
                    name = item["Key"].removeprefix(prefix)
                    yield Entry(name, item["Size"], item["LastModified"].timestamp())

    def _list(self, **options: str) -> dict[str, Any]:
        def list_page(connection: Connection) -> dict[str, Any]:
            request = functools.partial(
                connection.client.list_objects_v2, Bucket=self._bucket, **payer_option(), **options
            )
            return dict(within(retry.transfer_seconds(_PAGE_SIZE), request))

        return self._call("list", "", list_page)

    def _get(self, name: str, start: int, size: int | None) -> Reply:
        span = range_header(start, size)

        def get(connection: Connection) -> Reply:
            s3 = connection.client
            try:
                reply = s3.get_object(**self._object(name), **({"Range": span} if span else {}))
            except aws.ClientError as error:
                if status_of(error) != 416:
                    raise
                return Reply(b"", start and s3.head_object(**self._object(name))["ContentLength"])
            with reply["Body"] as body:
                return read_reply(body, reply["ResponseMetadata"]["HTTPHeaders"], start, size)

        return self._call("read", name, get)

    def _put(self, name: str, body: BinaryIO, only_new: bool) -> bool:
        def put(connection: Connection) -> bool:
            # S3 Express refuses MD5, and older servers would not check the newer checksums.
            has_md5 = not (
                self._bucket.endswith(_EXPRESS_ENDINGS)
                or self._bucket in connection.buckets_without_md5
            )
            options = _md5(body) if has_md5 else _crc32(body)
            options |= {"IfNoneMatch": "*"} if only_new else {}
            body.seek(0)
            try:
                connection.client.put_object(**self._object(name), Body=body, **options)
            except aws.ClientError as error:
                if has_md5 and status_of(error) == 501:
                    connection.buckets_without_md5.add(self._bucket)
                    return put(connection)
                if status_of(error) != 412:
                    raise
                return False
            return True

        return self._call("write", name, put)

    def _delete(self, name: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", name, lambda c: c.client.delete_object(**self._object(name)))

    def _object(self, name: str) -> dict[str, str]:
        if not self._key(name):
            raise NotFoundError(f"{self.location} is a bucket, not an object.")
        return {"Bucket": self._bucket, "Key": self._key(name), **payer_option()}

    def _call(self, action: str, name: str, request: Callable[[Connection], _Result]) -> _Result:
        """One attempt at a request."""

        def call(connection: Connection) -> _Result:
            result = request(connection)
            self._contact.was_signed = connection.is_signed
            return result

        return self._contact.explained(action, self.locate(name), call)


def _md5(body: BinaryIO) -> dict[str, str]:
    md5 = hashlib.md5(usedforsecurity=False)
    for data in _pieces(body):
        md5.update(data)
    return {"ContentMD5": base64.b64encode(md5.digest()).decode()}


def _crc32(body: BinaryIO) -> dict[str, str]:
    crc = 0
    for data in _pieces(body):
        crc = zlib.crc32(data, crc)
    return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4, "big")).decode()}


def _pieces(body: BinaryIO) -> Iterator[bytes]:
    body.seek(0)
    return iter(lambda: body.read(2**20), b"")
