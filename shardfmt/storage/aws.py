"""This process's S3 client, made from the standard AWS configuration."""

import functools
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import boto3
import botocore
import botocore.config
import botocore.session
import botocore.utils

from shardfmt.errors import UsageError
from shardfmt.storage import retry
from shardfmt.storage.per_process import PerProcess

PAYER_SETTING = "AWS_REQUEST_PAYER"


@dataclass(frozen=True)
class Connection:
    """An S3 client, and what has been learnt about its credentials and buckets."""

    client: Any
    is_signed: bool
    buckets_without_md5: set[str] = field(default_factory=set)


def payer_option() -> dict[str, str]:
    """The argument with which a request agrees to pay, if the user has agreed to that."""
    payer = os.environ.get(PAYER_SETTING, "").lower()
    if payer not in ("", "false", "requester", "true"):
        raise UsageError(f"{PAYER_SETTING} is {payer!r}, but must be 'requester' or unset.")
    return {"RequestPayer": "requester"} if payer in ("requester", "true") else {}


def _connect() -> Connection:
    core = botocore.session.get_session()
    # Parsing a reply's date takes a tenth of its time, and it is the same for a whole file.
    parse_date = functools.lru_cache(1024)(botocore.utils.parse_timestamp)
    core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=parse_date)
    session = boto3.Session(botocore_session=core)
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
    return Connection(client, is_signed)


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


CONNECTION = PerProcess(_connect, _settings)
