"""Telling a remote store's faults apart: missing, forbidden, throttled, unreachable or failing.

Libraries' own errors are neither quoted nor chained, since their text may hold a secret.
"""

from shardfmt.errors import (
    DeniedError,
    NotFoundError,
    StorageError,
    ThrottledError,
    UnreachableError,
)

_LONGER = "set SHARDFMT_RETRY_SECONDS to wait longer."
_ADVICE = {
    UnreachableError: f"Check the address and the network, or {_LONGER}",
    ThrottledError: f"Use fewer processes at once, or {_LONGER}",
    StorageError: f"Try again later, or {_LONGER}",
}


class Transient(Exception):
    """A fault that may pass.

    Args:
        cause: What went wrong, without any secret.
        kind: The error that it becomes if it lasts.
        pause: The seconds to wait at least before the next attempt.
        advice: What to do if it lasts; by default the usual advice for its kind.
    """

    def __init__(
        self,
        cause: str,
        kind: type[StorageError] = UnreachableError,
        pause: float = 0,
        advice: str = "",
    ) -> None:
        super().__init__(cause)
        self.pause, self.kind, self._advice = pause, kind, advice or _ADVICE[kind]

    def given_up(self, failure: str, seconds: float) -> StorageError:
        return self.kind(f"{failure}: {self}. Gave up after {seconds:.0f} s.\n{self._advice}")


def status_fault(
    failure: str, status: int, code: str = "", retry_after: str | None = None
) -> Exception:
    """What an HTTP status means. `failure` begins the message, and `code` is the server's own."""
    answer = f"the server answered {status}" + (f" ({code})" if code else "")
    pause = _seconds(retry_after)
    if status == 429 or (pause and status in (403, 503)):
        return throttled(answer, retry_after)
    if status == 408 or (status >= 500 and status != 501):
        return Transient(answer, StorageError, pause)
    if status in (401, 403):
        return DeniedError(
            f"{failure}: access is denied, as {answer}.\nCheck the credentials and the path."
        )
    if status in (404, 410):
        return NotFoundError(f"{failure}: there is no such file, as {answer}.\nCheck the path.")
    if status == 407:
        return StorageError(f"{failure}: the proxy wants a login.\nPut one in its URL.")
    return StorageError(f"{failure}: {answer}.")


def throttled(answer: str, retry_after: str | None) -> Transient:
    pause = _seconds(retry_after)
    wish = f", and asks for a pause of {pause:.0f} s" if pause else ""
    return Transient(f"{answer}: it is throttling requests{wish}", ThrottledError, pause)


def connection_fault(failure: str, server: str, error: Exception) -> Exception:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return StorageError(
            f"{failure}: the certificate of {server} is not trusted.\n"
            "Name its authority's file in AWS_CA_BUNDLE for S3, or in SSL_CERT_FILE."
        )
    return Transient(f"the connection to {server} failed ({type(error).__name__})")


def _seconds(retry_after: str | None) -> float:
    """From a Retry-After header, which holds seconds or a date."""
    import urllib3  # Here, so that local work does not wait for it to load.

    try:
        return urllib3.Retry().parse_retry_after(retry_after) if retry_after else 0
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0
