"""Web servers and fsspec's stores."""

import subprocess
import traceback

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import shardfmt
from shardfmt import StorageError, UsageError
from tests.storage.support import epoch, serving
from tests.support import contents, user_columns, write, write_jsonl


@pytest.mark.parametrize("workers", [0, 2])
def test_a_web_server_with_ranges_gives_the_same_batches_through_faults(s3, local, remote, workers):
    s3.make_public()
    s3.proxy.fail_a_fifth()
    assert epoch(f"{s3.proxy.url}/{s3.name}/data", num_workers=workers) == epoch(local)
    assert all("Range" in request.headers for request in s3.proxy.data_requests())


def test_https_is_read_only_from_a_server_that_is_trusted(local, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run(
        [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    with serving(local, tmp_path / "cert.pem") as (host, _):
        with pytest.raises(StorageError, match="is not trusted"):
            shardfmt.open(f"https://{host}")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert epoch(f"https://{host}/") == epoch(local)
        assert (
            shardfmt.open(f"https://{host}")[599]["__id__"] == shardfmt.open(local)[599]["__id__"]
        )


def test_a_urls_secrets_go_with_each_request_and_into_no_message(tmp_path):
    (tmp_path / "a b").mkdir()
    write_jsonl(tmp_path / "a b/in.jsonl", [{"n": 1}])
    secret = "hunter2"
    with serving(tmp_path) as (host, seen):

        def url(path):
            return f"http://me:{secret}@{host}/a%20b/{path}?token={secret}"

        shardfmt.convert(url("in.jsonl"), tmp_path / "a b/out/c#d")
        data = shardfmt.open(url("out"), split="c#d")
        assert user_columns(data) == [{"n": 1}] and secret not in repr(data)
        assert all(path.endswith(f"?token={secret}") and login for path, login in seen)
        for action in (
            shardfmt.open,
            shardfmt.Writer,
            lambda u: shardfmt.convert(u, tmp_path / "x"),
        ):
            with pytest.raises(StorageError, match=f"http://{host}/a%20b/none") as error:
                action(url("none"))
            assert secret not in "".join(traceback.format_exception(error.value))


class Flaky(LocalFileSystem):
    """A store that only fsspec knows, whose every fifth read fails."""

    protocol = "flaky"
    reads = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def cat_file(self, *arguments, **options):
        Flaky.reads += 1
        if Flaky.reads % 5 == 0:
            raise ConnectionResetError
        return super().cat_file(*arguments, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)


def test_an_fsspec_store_is_read_with_retries(local):
    assert epoch(f"flaky://{local}", num_workers=2) == epoch(f"flaky://{local}") == epoch(local)


def test_an_fsspec_store_is_a_source_and_an_output(tmp_path):
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in/a.jsonl", [{"n": 1}])
    shardfmt.convert(f"flaky://{tmp_path}/in", f"flaky://{tmp_path}/a")
    shardfmt.convert(f"file://{tmp_path}/in", tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_of_two_writers_to_an_fsspec_store_the_first_stands(tmp_path):
    url = f"memory://{tmp_path.name}"
    late = shardfmt.Writer(url)
    write(url, [{"n": 1}])
    with pytest.raises(StorageError, match="Another writer"):
        late.close()
    assert user_columns(write(url, [{"n": 2}], overwrite=True)) == [{"n": 2}]


def test_an_unknown_scheme_says_what_it_needs():
    with pytest.raises(UsageError, match="needs fsspec and that store's own package"):
        shardfmt.open("nosuch://bucket/data")
