"""What the errors of fsspec's stores mean. Their packages are optional, so none is imported."""

import errno
from typing import Any

from shardfmt.errors import DeniedError, NotFoundError, StorageError
from shardfmt.storage.faults import connection_fault, status_fault

# Azure's and Google's errors for credentials that are missing or refused. They have no status.
_CREDENTIAL_ERRORS = {"ClientAuthenticationError", "DefaultCredentialsError", "RefreshError"}
_LASTING_NUMBERS = (errno.EDQUOT, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOSPC, errno.EROFS)


def fault_of(error: Exception, action: str, place: str) -> Exception:
    """Our error, or a `Transient`, for one that a store raised."""
    failure, kinds = f"Cannot {action} {place}", {kind.__name__ for kind in type(error).__mro__}
    # hf:// raises FileNotFoundError for a gated or private repository, with the refusal as cause.
    for each in (error, error.__cause__):
        if status := status_of(each):
            headers = getattr(getattr(each, "response", each), "headers", None) or {}
            return status_fault(failure, status, "", headers.get("Retry-After"))
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{failure}: there is no such file.")
    is_refused = kinds & _CREDENTIAL_ERRORS and not getattr(error, "retryable", False)
    if is_refused or isinstance(error, PermissionError):
        return DeniedError(f"{failure}: access is denied.\nCheck the credentials.")
    if isinstance(error, NotImplementedError) and action == "list":
        return DeniedError(f"{failure}: its store has no listings.")
    if isinstance(error, OSError) and error.errno in _LASTING_NUMBERS:
        return StorageError(f"{failure}: {error.strerror}.")
    if isinstance(error, NotImplementedError | TypeError | ValueError):
        return StorageError(f"{failure}: its store raised {type(error).__name__}.")
    return connection_fault(failure, "its store", error)


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if there is one."""
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    places: list[tuple[Any, str]] = [
        (error, "status_code"),  # adlfs, through azure-core
        (getattr(error, "response", None), "status_code"),  # huggingface_hub, requests
        (error, "status"),  # aiohttp
        (error, "code"),  # gcsfs, google-api-core
    ]
    for holder, name in places:
        value = getattr(holder, name, None)
        if isinstance(value, str) and value.isdecimal():
            value = int(value)
        if isinstance(value, int) and 400 <= value < 600:
            return int(value)
    return None
