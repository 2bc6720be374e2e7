"""Writing, copying and removing files of large values on a real S3 server."""

import numpy as np

import shardfmt
from shardfmt.read.verify import find_damage
from tests.storage.proxy import MIXED
from tests.support import contents, user_columns, write


def test_large_values_are_written_merged_rewritten_and_collected_through_faults(s3, tmp_path):
    records = [{"image": np.random.RandomState(n).bytes(20_000)} for n in range(12)]
    write(tmp_path / "local", records, shard_size="100kB")
    s3.proxy.fail_a_fifth([fault for fault in MIXED if fault not in ("silence", "flip")])
    data = write(s3.url("data"), records, shard_size="100kB")
    assert s3.contents("data") == contents(tmp_path / "local")
    assert list(find_damage(data._reader, lambda done, total: None)) == []
    assert user_columns(shardfmt.merge(s3.url("data"), tmp_path / "copy")) == records

    shardfmt.convert(s3.url("data"), s3.url("data"), version="one shard", workers=1)
    shardfmt.gc(s3.url("data"), keep=1)
    assert sum(name.startswith("large/") for name in s3.contents("data")) == 1
    assert user_columns(shardfmt.open(s3.url("data"))) == records
