"""What S3's refusals mean, and when to look for credentials again."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import urllib3
from botocore import exceptions as aws
from botocore.parsers import ResponseParserError

from shardfmt.errors import DeniedError, NotFoundError, StorageError, UsageError
from shardfmt.storage import retry
from shardfmt.storage.aws import CONNECTION, PAYER_SETTING, Connection, payer_option
from shardfmt.storage.faults import Transient, connection_fault, status_fault, throttled
from shardfmt.storage.http import shown
from shardfmt.storage.remote import Contact

_Result = TypeVar("_Result")

_CREDENTIAL_FAULTS = {
    "ExpiredToken": "the credentials have expired",
    "InvalidAccessKeyId": "the access key id is unknown",
    "InvalidToken": "the session token is not valid",
    "InvalidTokenId": "the session token is not valid",
    "RequestTimeTooSkewed": "this machine's clock is wrong, so its signatures are refused",
    "SignatureDoesNotMatch": "the secret access key is wrong",
    "TokenRefreshRequired": "the credentials have expired",
}
# S3, STS, KMS and other servers have a dozen codes for it, and many come with the status 400.
_THROTTLING_CODE = re.compile(r"Throttl|SlowDown|TooManyRequests|(Limit|Throughput)Exceeded")
_PASSING_CODE = re.compile(
    r"BadDigest|IncompleteBody|RequestTimeout|ChecksumMismatch|SHA256Mismatch"
    r"|PriorRequestNotComplete|TransactionInProgress|IDPCommunicationError"
)
_NETWORK_FAULTS = (
    *(aws.ConnectionError, aws.HTTPClientError, aws.IncompleteReadError),
    *(ResponseParserError, urllib3.exceptions.HTTPError, OSError),
)
_CHECK_CREDENTIALS = "Check the AWS credentials and configuration."
_LOOK_UP_PAUSES = (0.2, 0.8, 2.0)


@dataclass
class S3Contact(Contact):
    """What has worked with one bucket so far, which decides what a refusal means.

    A metadata service or a credential helper can be slow when many ranks start at once. So if a
    helper fails, or an anonymous request is refused, credentials are looked up three more times.
    """

    bucket: str = ""
    was_signed: bool | None = None
    """Of the last request that succeeded; None before the first."""
    failed_look_ups: int = 0

    def explained(self, action: str, place: str, use: Callable[[Connection], _Result]) -> _Result:
        """Use the connection, and turn whatever botocore raises into one of our faults."""
        failure, connection = f"Cannot {action} {place}", None
        try:
            connection = CONNECTION.get()
            # Their source may be overloaded.
            if self.was_signed and not connection.is_signed:
                raise aws.NoCredentialsError
            return use(connection)
        except aws.ClientError as error:
            raise self._refusal(action, failure, error, connection) from None
        except _NETWORK_FAULTS as error:
            server = shown(connection.client.meta.endpoint_url) if connection else "AWS"
            raise connection_fault(failure, server, error) from None
        except (aws.CredentialRetrievalError, aws.MetadataRetrievalError) as error:
            # Its text would quote a helper's output, which may be the credentials themselves.
            cause = f"the look-up of credentials failed ({type(error).__name__})"
            again = self._look_up_again(connection, cause, StorageError, _CHECK_CREDENTIALS)
            raise again or self._credential_fault(failure, cause, connection) from None
        except aws.BotoCoreError as error:
            is_quoting = isinstance(error, aws.ParamValidationError)
            cause = type(error).__name__ if is_quoting else str(error).rstrip(".")
            raise self._credential_fault(failure, cause, connection) from None
        except UsageError:
            raise
        except ValueError:  # An endpoint that is no URL, or a helper's output that is no JSON.
            cause = "the endpoint or the source of credentials is malformed"
            raise self._credential_fault(failure, cause, connection) from None

    def _refusal(
        self, action: str, failure: str, error: Any, connection: Connection | None
    ) -> Exception:
        code, status = error.response.get("Error", {}).get("Code") or "", status_of(error)
        answer = f"the server answered {status} ({code})"
        headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        if code in _CREDENTIAL_FAULTS:
            return self._credential_fault(failure, _CREDENTIAL_FAULTS[code], connection)
        self.has_answered = True
        if _THROTTLING_CODE.search(code):
            return throttled(answer, headers.get("retry-after"))
        if _PASSING_CODE.search(code) or status == 409:  # Another conditional write is under way.
            return Transient(answer, StorageError)
        if error.operation_name.startswith("AssumeRole") and status < 500:
            cause = f"the role cannot be assumed ({code})"
            return self._credential_fault(failure, cause, connection)
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return StorageError(f"{failure}: there is no bucket {self.bucket!r}. Check its name.")
        if code == "InvalidObjectState":  # It has the status 403, but the object is there.
            return StorageError(f"{failure}: the object is archived.\nRestore it first.")
        if status == 403:
            return self._denial(action, failure, f"access is denied ({code})", connection)
        if status == 404:
            return NotFoundError(f"{failure}: there is no such object.")
        if action == "list" and status in (405, 501):
            return DeniedError(f"{failure}: {answer}.")
        return status_fault(failure, status, code, headers.get("retry-after"))

    def _denial(
        self, action: str, failure: str, cause: str, connection: Connection | None
    ) -> Exception:
        path = "and the path: without permission to list, S3 says the same of a missing object."
        if connection is None or connection.is_signed:
            advice = f"Check the credentials' permissions, {path}"
            if not payer_option():
                advice += f" To pay for a requester-pays bucket, set {PAYER_SETTING}=requester."
            return DeniedError(f"{failure}: {cause}.\n{advice}")
        advice = f"No AWS credentials were found, and it is not public. Check them, {path}"
        is_public = action == "read" and self.was_signed is False
        again = None if is_public else self._look_up_again(connection, cause, DeniedError, advice)
        return again or DeniedError(f"{failure}: {cause}.\n{advice}")

    def _look_up_again(
        self, connection: Connection | None, cause: str, kind: type[StorageError], advice: str
    ) -> Transient | None:
        """The fault with which to retry after a failed look-up of credentials; None to give up.

        botocore reports a slow or throttled metadata service just as it reports none at all.
        """
        failures = self.failed_look_ups
        if failures >= len(_LOOK_UP_PAUSES):
            return None
        if connection is None or CONNECTION.discard(connection):  # Threads share one look-up.
            self.failed_look_ups += 1
        return Transient(cause, kind, retry.jittered(_LOOK_UP_PAUSES[failures]), advice)

    def _credential_fault(
        self, failure: str, cause: str, connection: Connection | None
    ) -> Exception:
        if connection:
            CONNECTION.discard(connection)  # A new session looks for credentials afresh.
        if self.was_signed:
            return Transient(cause, StorageError, advice=_CHECK_CREDENTIALS)
        return StorageError(f"{failure}: {cause}.\n{_CHECK_CREDENTIALS}")


def status_of(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
