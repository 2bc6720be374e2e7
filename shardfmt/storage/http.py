"""A folder on a web server, for reading."""

from dataclasses import dataclass, field
from typing import BinaryIO, NoReturn
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from shardfmt.errors import DeniedError, StorageError, ThrottledError, UsageError
from shardfmt.storage import retry
from shardfmt.storage.faults import Transient, connection_fault, status_fault
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.remote import Contact, RemoteStore, Reply, range_header, read_reply

_POOLS: PerProcess[dict[str | None, urllib3.PoolManager]] = PerProcess(dict)
_MOST_REDIRECTS = 10
_MOST_REMEMBERED = 2**14


@dataclass
class _WebContact(Contact):
    redirects: dict[str, str] = field(default_factory=dict)
    """Where the last range of each file came from, if that was not its own address."""


class HttpStore(RemoteStore):
    """A folder on a web server, which can be read but neither listed nor written.

    A user name, password or query in the URL goes with every request, and into no message. A
    redirect is followed once for each file, and again when its target expires. `http_proxy`,
    `https_proxy`, `all_proxy` and `no_proxy` apply.
    """

    _contact: _WebContact

    def __init__(self, url: str) -> None:
        try:
            self._url = urlsplit(url)
            urllib3.util.parse_url(url)
        except ValueError:
            raise UsageError("The URL is malformed. Check its host and port.") from None
        super().__init__(shown(url), self._url.path)
        self._contact = _WebContact()

    def entries(self) -> NoReturn:
        raise DeniedError(
            f"{self.location} cannot be listed or written to, as it is a web address."
        )

    def _key(self, name: str) -> str:
        return super()._key(quote(name))

    def _get(self, name: str, start: int, size: int | None) -> Reply:
        url = self._url._replace(
            netloc=_host(self._url.geturl()), path=self._key(name), fragment=""
        )
        address, redirects = url.geturl(), self._contact.redirects
        # A file that is read whole may be a manifest, which can change, so it is asked for afresh.
        if size is not None and (known := redirects.get(address)):
            try:
                return self._follow(name, known, start, size)[0]
            except (StorageError, Transient) as error:  # Signed addresses expire.
                if isinstance(error, Transient) and error.kind is ThrottledError:
                    raise
                redirects.pop(address, None)
        reply, last = self._follow(name, address, start, size)
        if last != address:
            if len(redirects) >= _MOST_REMEMBERED:
                redirects.clear()
            redirects[address] = last
        return reply

    def _follow(self, name: str, address: str, start: int, size: int | None) -> tuple[Reply, str]:
        """The reply at the end of any redirects, and the address that gave it."""
        failure = f"Cannot read {self.locate(name)}"
        for _ in range(_MOST_REDIRECTS + 1):
            try:
                with self._request(address, range_header(start, size)) as reply:
                    self._contact.has_answered = True
                    if reply.status in (200, 206):
                        return read_reply(reply, reply.headers, start, size), address
                if location := reply.get_redirect_location():
                    address = urljoin(address, location)
                    continue
            except UsageError:
                raise
            except ValueError:
                raise StorageError(f"{failure}: the reply or its redirect is malformed.") from None
            except (urllib3.exceptions.HTTPError, OSError) as error:
                raise connection_fault(failure, _host(address), error) from None
            if reply.status == 416:
                return Reply(b"", start and self._get(name, 0, 1).total), address
            raise status_fault(failure, reply.status, "", reply.headers.get("retry-after"))
        raise StorageError(f"{failure}: it redirects more than {_MOST_REDIRECTS} times.")

    def _request(self, address: str, span: str | None) -> urllib3.BaseHTTPResponse:
        ours, scheme, host = self._url, urlsplit(address).scheme, _host(address)
        headers = {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = span
        # The login is for this server alone, and must not leave TLS.
        if host == _host(ours.geturl()) and scheme in (ours.scheme, "https"):
            headers |= _login(ours.username, ours.password, "basic_auth")
        return _pool(scheme, host).request(
            "GET",
            address,
            headers=headers,
            preload_content=False,
            decode_content=False,
            redirect=False,
            retries=False,
            timeout=retry.silence(),
        )

    def _put(self, name: str, body: BinaryIO, only_new: bool) -> NoReturn:
        raise StorageError(f"{self.location} cannot be written to, as it is a web address.")

    def _delete(self, name: str) -> NoReturn:
        raise StorageError(f"{self.location} cannot be written to, as it is a web address.")


def shown(url: str) -> str:
    """`url` without the parts that may hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{_host(url)}{parts.path}"


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _pool(scheme: str, host: str) -> urllib3.PoolManager:
    proxies, pools = {} if proxy_bypass(host) else getproxies(), _POOLS.get()
    proxy = proxies.get(scheme)
    # That one often names a SOCKS proxy for other programs, which urllib3 alone cannot use.
    if not proxy and not proxies.get("all", "socks").startswith("socks"):
        proxy = proxies["all"]
    if proxy not in pools:
        pools[proxy] = _proxy_pool(proxy) if proxy else urllib3.PoolManager(maxsize=64)
    return pools[proxy]


def _proxy_pool(proxy: str) -> urllib3.ProxyManager:
    url = proxy if "://" in proxy else f"http://{proxy}"  # As curl and requests take it.
    try:
        login = _login(urlsplit(url).username, urlsplit(url).password, "proxy_basic_auth")
        return urllib3.ProxyManager(url, proxy_headers=login, maxsize=64)
    except ValueError:
        raise UsageError(
            "The proxy in http_proxy, https_proxy or all_proxy is not an http:// or https:// "
            "address. Correct it, or name the server in no_proxy."
        ) from None


def _login(user: str | None, password: str | None, kind: str) -> dict[str, str]:
    if not user:
        return {}
    return urllib3.make_headers(**{kind: f"{unquote(user)}:{unquote(password or '')}"})  # type: ignore[arg-type]
