"""Media whose files lie on S3."""

import json

import numpy as np
import pytest

import shardfmt
from tests.support import loader, plain, user_columns, write

NAMES = ["cat/1 +é.jpg", "cat/2.jpg", "dog/3.jpg", *(f"fox/{n}.jpg" for n in range(6))]


@pytest.mark.parametrize("source", ["pets", "pets/metadata.jsonl"])
def test_remote_media_is_embedded_and_a_rerun_notices_a_changed_file(s3, tmp_path, source):
    for name in NAMES:
        s3.put(f"pets/{name}", name.encode())
    if source != "pets":
        s3.put(source, "".join(json.dumps({"file_name": name}) + "\n" for name in NAMES))

    def convert():
        return shardfmt.convert(s3.url(source), tmp_path / "out", format="media", workers=1)

    expected = [{"bytes": name.encode(), "path": name} for name in NAMES]
    for _ in range(2):
        assert [sample["image"] for sample in user_columns(convert())] == expected
    s3.put("pets/dog/3.jpg", b"dog/X.jpg")
    with pytest.raises(shardfmt.ShardfmtError, match="changed: the input"):
        convert()


@pytest.mark.parametrize(("size", "count"), [(200, 3000), (100_000, 24)])
def test_the_server_is_asked_for_each_byte_once_by_all_workers(s3, tmp_path, size, count):
    random = np.random.default_rng(0)
    local = write(tmp_path / "data", ({"value": random.bytes(size)} for _ in range(count)))
    options = {"batch_size": count // 12, "shuffle": True, "transform": dict}
    batches = loader(s3.upload(tmp_path / "data", "data"), cache=False, num_workers=3, **options)
    s3.proxy.requests.clear()
    assert plain(list(batches)) == plain(list(loader(local, **options)))
    spans = [each.headers["Range"].removeprefix("bytes=").split("-") for each in s3.proxy.requests]
    assert (
        size * count < sum(int(last) + 1 - int(first) for first, last in spans) < 1.2 * size * count
    )
