"""Redirects, proxies and requests to slow down."""

import email.utils
import os
import time

import pytest

from shardfmt import StorageError, UsageError
from shardfmt.errors import DeniedError, NotFoundError, ThrottledError, UnreachableError
from shardfmt.storage import open_store
from tests.storage.server import free_port
from tests.storage.support import serving


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    return tmp_path


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("shardfmt.storage.activity.Activity.pause", lambda _, s: taken.append(s))
    return taken


def in_turn(*answers):
    left = iter(answers)
    return lambda path: next(left, None)


def test_a_redirect_is_followed_once_and_again_when_its_address_has_expired(folder):
    token = ["first"]

    def check_token(path):
        return not path.endswith(token[0]) and (403, {})

    def redirect(path):
        return 302, {"Location": f"http://{mirror}{path}?{token[0]}"}

    with (
        serving(folder, answer=check_token) as (mirror, mirrored),
        serving(folder, answer=redirect) as (host, asked),
    ):
        store = open_store(f"http://me:secret@{host}")
        assert [store.read("file", n, 1) for n in range(3)] == [b"0", b"1", b"2"]
        assert len(asked) == 1
        token[0] = "second"
        assert [store.read("file", n, 1) for n in range(3, 6)] == [b"3", b"4", b"5"]
        assert len(asked) == 2
    assert all(login for _, login in asked) and not any(login for _, login in mirrored)


def test_a_relative_redirect_keeps_the_login(folder):
    with serving(folder, answer=in_turn((301, {"Location": "../file"}))) as (host, seen):
        assert open_store(f"http://me:secret@{host}/old").read("name") == b"0123456789"
    assert seen[1] == ("/file", seen[0][1])


@pytest.mark.parametrize(
    ("location", "message"), [("/file", "more than 10 times"), ("ftp://127.0.0.1/", "malformed")]
)
def test_a_redirect_that_leads_nowhere_fails_at_once(folder, pauses, location, message):
    refusal = pytest.raises(StorageError, match=message)
    with serving(folder, answer=lambda path: (302, {"Location": location})) as (host, _), refusal:
        open_store(f"http://{host}").read("file")
    assert not pauses


@pytest.mark.parametrize("status", [403, 429, 503])
def test_retry_after_is_obeyed_in_seconds_and_as_a_date(folder, pauses, status):
    date = email.utils.formatdate(time.time() + 200, usegmt=True)
    answers = [(status, {"Retry-After": value}) for value in ("40", date)]
    with serving(folder, answer=in_turn(*answers, (429, {"Retry-After": "soon"}))) as (host, _):
        assert open_store(f"http://{host}").read("file", 0, 1) == b"0"
    assert 40 <= pauses[0] < 41 and 150 < pauses[1] < 201 and pauses[2] < 1


def test_a_pause_longer_than_our_patience_fails_at_once(folder, pauses):
    refusal = pytest.raises(ThrottledError, match="asks for a pause of 3600 s")
    with serving(folder, answer=in_turn((429, {"Retry-After": 3600}))) as (host, _), refusal:
        open_store(f"http://{host}").read("file")
    assert not pauses


def test_faults_are_told_apart(folder, monkeypatch):
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "0")
    kinds = {401: DeniedError, 403: DeniedError, 404: NotFoundError, 410: NotFoundError}
    kinds |= {429: ThrottledError, 400: StorageError, 407: StorageError, 502: StorageError}
    with serving(folder, answer=lambda path: (int(path[1:]), {})) as (host, _):
        for status, kind in kinds.items():
            with pytest.raises(StorageError, match=f"{host}/{status}") as error:
                open_store(f"http://{host}").read(str(status))
            assert error.type is kind
    with pytest.raises(UnreachableError):
        open_store(f"http://{host}").read("file")


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("setting", ["http_proxy", "all_proxy"])
@pytest.mark.parametrize("form", ["{}", "me:secret@{}", "http://{}"])
def test_a_proxy_needs_no_scheme(folder, no_proxies, monkeypatch, setting, form):
    url = f"http://127.0.0.1:{free_port()}/file"
    with serving(folder) as (proxy, seen):
        monkeypatch.setenv(setting, form.format(proxy))
        assert open_store(url).read("", 2, 1) == b"2"
    assert seen == [(url, None)]


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(no_proxies, monkeypatch):
    monkeypatch.setenv("http_proxy", f"socks5://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(UsageError, match="http_proxy") as error:
        open_store(f"http://127.0.0.1:{free_port()}").read("file")
    assert "hunter2" not in str(error.value)
