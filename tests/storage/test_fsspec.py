"""fsspec's stores: stand-ins for the errors of gcsfs and adlfs, and hf:// with a local Hub."""

import errno
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from huggingface_hub import constants

import shardfmt
from shardfmt import StorageError
from shardfmt.errors import DeniedError, NotFoundError, ThrottledError, UnreachableError
from shardfmt.storage import open_store
from tests.support import contents, write


class Faulty(LocalFileSystem):
    """The local disk, with `fault(operation, path)` called before each operation."""

    protocol = "faulty"
    fault = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))

    def cat_file(self, path, start=None, end=None):
        Faulty.fault("read", path)
        return super().cat_file(path, start, end)

    def ls(self, path, detail=False):
        Faulty.fault("list", path)
        return super().ls(path, detail)


fsspec.register_implementation("faulty", Faulty, clobber=True)


@pytest.fixture
def fail(monkeypatch):
    def fail(error, when=lambda operation, path: True):
        def fault(*call):
            if when(*call):
                raise error

        monkeypatch.setattr(Faulty, "fault", fault)

    return fail


def error(name, **attributes):
    return type(name, (Exception,), attributes)("a text with the secret hunter2")


def azure(status, **headers):
    response = SimpleNamespace(status_code=status, headers=headers)
    return error("HttpResponseError", status_code=status, response=response)


LASTING = {
    "gcsfs 403": (OSError("Forbidden: b/bucket/o\nhunter2"), DeniedError),
    "gcsfs 401": (error("HttpError", code=401), DeniedError),
    "gcsfs 400": (ValueError("Bad Request: hunter2"), StorageError),
    "gcsfs 404": (FileNotFoundError("hunter2"), NotFoundError),
    "Google's login": (error("RefreshError", retryable=False), DeniedError),
    "adlfs 403": (azure(403), DeniedError),
    "adlfs 400": (azure(400), StorageError),
    "Azure's login": (error("ClientAuthenticationError", status_code=None), DeniedError),
    "a full disk": (OSError(errno.ENOSPC, "No space"), StorageError),
}
PASSING = {
    "gcsfs 429": (error("HttpError", code="429"), ThrottledError),
    "gcsfs 500": (error("HttpError", code=500), StorageError),
    "adlfs 503": (azure(503, **{"Retry-After": "1"}), ThrottledError),
    "adlfs's network": (error("ServiceRequestError"), UnreachableError),
    "Google's token server": (error("RefreshError", retryable=True), UnreachableError),
    "a reset": (ConnectionResetError(), UnreachableError),
}


@pytest.mark.parametrize("name", LASTING | PASSING)
def test_faults_are_told_apart_and_only_passing_ones_are_retried(tmp_path, fail, monkeypatch, name):
    raised, kind = (LASTING | PASSING)[name]
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "0")
    fail(raised)
    with pytest.raises(StorageError, match=f"faulty://{tmp_path}/file") as caught:
        open_store(f"faulty://{tmp_path}").read("file")
    assert caught.type is kind and "hunter2" not in str(caught.value)
    assert ("Gave up after" in str(caught.value)) == (name in PASSING)


def test_a_range_past_the_end_is_a_file_cut_short(tmp_path, fail, monkeypatch):
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "0")
    fail(azure(416))
    with pytest.raises(shardfmt.DamageError, match="is cut short"):
        open_store(f"faulty://{tmp_path}").read_checked("file", bool, 10, 5)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path, fail):
    for n in range(2):
        write(tmp_path, [{"n": n}], append=True)
    running = shardfmt.Writer(tmp_path, version="v", part=0, parts=2, attempt="a")
    running.write({"n": 9})
    running.close()
    before = contents(tmp_path)
    fail(OSError("Forbidden"), lambda operation, path: re.search(r"parts/[^/]+$", path))
    with pytest.raises(DeniedError):
        shardfmt.gc(f"faulty://{tmp_path}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("refusal", [OSError("Forbidden"), NotImplementedError()], ids=repr)
def test_a_store_that_cannot_list_is_read(tmp_path, fail, refusal):
    for n in range(3):
        write(tmp_path, [{"n": n}], append=True)
    (tmp_path / "versions/000002.json").unlink()
    fail(refusal, lambda operation, path: operation == "list")
    assert len(shardfmt.open(f"faulty://{tmp_path}")) == 3


def test_a_call_that_never_returns_is_given_up(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Faulty, "fault", lambda *call: released.wait())
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "0")
    monkeypatch.setattr("shardfmt.storage.retry.transfer_seconds", lambda size: 0.1)
    with pytest.raises(UnreachableError, match="no whole answer"):
        open_store(f"faulty://{tmp_path}").read("file")
    released.set()


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub's API as reading a dataset repository takes."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), contents(self.server.folder)
        if self.server.is_gated:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/main/" in path:
            data = files[path.partition("/resolve/main/")[2]]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                data = data[int(span[1]) : int(span[2]) + 1]
            self.server.sent += len(data)
            self.reply(206 if span else 200, data)
        elif "/tree/main" in path:
            folder = path.partition("/tree/main/")[2]
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": name}
                for name, data in files.items()
                if name.startswith(f"{folder}/")
            ]
            missing = {} if listed else {"X-Error-Code": "EntryNotFound"}
            self.reply(200 if listed else 404, json.dumps(listed).encode(), missing)
        else:
            self.reply(200, b'{"id": "me/data"}')

    def reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def only_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
    """The library has several settings for its address, and none may lead past the local Hub."""
    if host != "127.0.0.1":
        pytest.fail(f"A request was about to go to {host}.")
    return look_up(host, *arguments, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.sent, server.is_gated = tmp_path / "repository", 0, False
    server.url = f"hf://datasets/me/{tmp_path.name}"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": endpoint, "token": False})
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_hub_sends_only_the_bytes_asked_for(hub):
    random = np.random.default_rng(0)
    local = write(hub.folder, ({"v": random.bytes(20_000)} for _ in range(150)))
    assert shardfmt.open(hub.url, cache=False)[20] == local[20]
    assert 0 < hub.sent < 400_000


def test_a_new_version_on_the_hub_is_seen(hub):
    for count in (1, 2):
        write(hub.folder, [{"n": count}], append=True)
        assert shardfmt.open(hub.url).column("n").tolist() == [1, 2][:count]


def test_a_gated_repository_is_forbidden_and_not_missing(hub):
    hub.is_gated = True
    with pytest.raises(DeniedError, match="access is denied"):
        shardfmt.open(hub.url)
