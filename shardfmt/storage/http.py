"""A folder on a web server, for reading."""

from typing import BinaryIO, NoReturn
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from shardfmt.errors import DeniedError, NotFoundError, StorageError, UsageError
from shardfmt.storage import retry
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.remote import RemoteStore, Reply, range_header, read_reply
from shardfmt.storage.retry import Transient

_POOLS: PerProcess[dict[str | None, urllib3.PoolManager]] = PerProcess(dict)
_ONLY_REDIRECTS = urllib3.Retry(
    None, connect=False, read=False, other=0, redirect=10, respect_retry_after_header=False
)


class HttpStore(RemoteStore):
    """A user name, password or query in the URL goes with every request, and into no message."""

    def __init__(self, url: str) -> None:
        try:
            self._url = urlsplit(url)
            urllib3.util.parse_url(url)
        except ValueError:
            raise UsageError("The URL is malformed. Check its host and port.") from None
        super().__init__(shown(url), self._url.path)

    def entries(self) -> NoReturn:
        raise DeniedError(
            f"{self.location} cannot be listed or written to, as it is a web address."
        )

    def _key(self, name: str) -> str:
        return super()._key(quote(name))

    def _get(self, name: str, start: int, size: int | None) -> Reply:
        url, failure = self._url, f"Cannot read {self.locate(name)}"
        host = url.netloc.rpartition("@")[2]
        target = url._replace(netloc=host, path=self._key(name), fragment="").geturl()
        headers = {
            "Accept-Encoding": "identity",
            **_login(url.username, url.password, "basic_auth"),
        }
        if span := range_header(start, size):
            headers["Range"] = span
        try:
            with _pool(url.scheme, host).request(
                "GET",
                target,
                headers=headers,
                preload_content=False,
                decode_content=False,
                retries=_ONLY_REDIRECTS,
                timeout=retry.silence(),
            ) as reply:
                self._has_answered, status = True, reply.status
                if status in (200, 206):
                    return read_reply(reply, reply.headers, start, size)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise connection_fault(failure, host, error) from None
        if status == 416:
            return Reply(b"", start and self._get(name, 0, 1).total)
        if status >= 500 or status in (408, 429):
            raise Transient(f"the server answered {status}")
        kind = {401: DeniedError, 403: DeniedError, 404: NotFoundError, 410: NotFoundError}
        raise kind.get(status, StorageError)(
            f"{failure}: the server answered {status}. Check the URL."
        )

    def _put(self, name: str, body: BinaryIO, only_new: bool) -> NoReturn:
        raise StorageError(f"{self.location} cannot be written to, as it is a web address.")

    def _delete(self, name: str) -> NoReturn:
        raise StorageError(f"{self.location} cannot be written to, as it is a web address.")


def shown(url: str) -> str:
    """`url` without the parts that may hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def connection_fault(failure: str, server: str, error: Exception) -> Exception:
    """Names only the kind of `error`, since its text may quote a whole URL."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return StorageError(
            f"{failure}: the certificate of {server} is not trusted.\n"
            "Name its authority's file in AWS_CA_BUNDLE for S3, or in SSL_CERT_FILE."
        )
    return Transient(f"the connection to {server} failed ({type(error).__name__})")


def _pool(scheme: str, host: str) -> urllib3.PoolManager:
    proxy, pools = None if proxy_bypass(host) else getproxies().get(scheme), _POOLS.get()
    if proxy not in pools and proxy:
        login = _login(urlsplit(proxy).username, urlsplit(proxy).password, "proxy_basic_auth")
        pools[proxy] = urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=64)
    elif proxy not in pools:
        pools[proxy] = urllib3.PoolManager(maxsize=64)
    return pools[proxy]


def _login(user: str | None, password: str | None, kind: str) -> dict[str, str]:
    if not user:
        return {}
    return urllib3.make_headers(**{kind: f"{unquote(user)}:{unquote(password or '')}"})  # type: ignore[arg-type]
