"""A report reads a bounded part of a dataset."""

import numpy as np

import shardfmt
from tests.report.reporting import command, png
from tests.support import write


def bytes_read(s3, url, page, *options):
    s3.proxy.requests.clear()
    assert command(url, "--out", page, *options) == 0
    assert page.read_text("utf-8").count("data-index=") == 12
    return sum(request.reply_size for request in s3.proxy.requests)


def test_a_larger_dataset_costs_no_more_bytes(s3, tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**31, (10_000, 500), "i4")
    write(tmp_path / "small", ({"input_ids": ids} for ids in noise))
    shardfmt.merge([tmp_path / "small"] * 20, tmp_path / "large")  # It shares the one shard.
    small, large = (
        bytes_read(s3, s3.upload(tmp_path / name, name), tmp_path / "a.html")
        for name in ("small", "large")
    )
    assert shardfmt.open(tmp_path / "large")._reader.manifest.stored_size > 300e6
    assert 1e6 < small < 10e6 and large < 1.2 * small


def test_only_the_images_that_are_shown_are_read(s3, tmp_path):
    image = png(100, 100)
    write(tmp_path / "data", ({"image": image + bytes(n)} for n in range(200)))
    read = bytes_read(s3, s3.upload(tmp_path / "data", "data"), tmp_path / "a.html")
    assert 12 * len(image) < read < 14 * len(image)


def test_a_picture_of_batches_reads_only_its_rows(s3, tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**31, (1000, 500), "i4")
    write(tmp_path / "part", ({"input_ids": ids} for ids in noise))
    shardfmt.merge([tmp_path / "part"] * 50, tmp_path / "data")
    url, options = s3.upload(tmp_path / "data", "data"), ["--batch-size", 64, "--seq-len", 1000]
    assert bytes_read(s3, url, tmp_path / "a.html", *options) < 15e6  # Of 100 MB.
    assert (tmp_path / "a.html").read_text("utf-8").count('class="row ') == 3 * 8
