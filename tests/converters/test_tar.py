import io
import tarfile

import numpy as np
import pytest

import shardfmt
from shardfmt import InputError
from tests.converters.reading import read, saved, set_aside, tar_of
from tests.support import plain, user_columns


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_files_with_one_stem_make_one_sample(tmp_path, form):
    key = "v1.0/" + "long" * 20 + "/" + "caf\u00e9" * 15
    files = [
        *[("README", b"no ending"), ("__meta__/a.json", b"{}"), (f"{key}.JPG", b"\xff\xd8")],
        *[("._b.jpg", b"macOS"), (f"{key}.cls", b"7\n"), (f"{key}.seg.png", b"")],
        *[("b.txt", b"08123\n"), ("b.json", b'{"w": 3}')],
        ("b.npy", npy(np.array([[1, 2]], ">i2"))),
    ]
    data = shardfmt.convert(saved(tmp_path / "a", tar_of(files, form)), tmp_path / "out", workers=1)
    absent = dict.fromkeys(data.schema.names)
    assert plain(user_columns(data)) == [
        absent | {"__key__": key, "jpg": b"\xff\xd8", "cls": 7, "seg.png": b""},
        absent | {"__key__": "b", "txt": "08123\n", "json": {"w": 3}, "npy": [[1, 2]]},
    ]
    assert data[1]["npy"].dtype == np.int16


def test_joined_archives_and_ranges_of_names_are_read_whole(tmp_path):
    archives = [tar_of([(f"{n}.txt", b"%d" % n)]) for n in range(3)]
    for number, archive in enumerate(archives):
        saved(tmp_path / f"part-{number + 9:03}.tar", archive)
    expected = [{"__key__": str(n), "txt": str(n)} for n in range(3)]
    assert read(f"{tmp_path}/part-{{009..011}}.tar") == expected
    assert read(saved(tmp_path / "joined.tar", b"".join(archives))) == expected
    with pytest.raises(InputError, match=r"part-012\.tar: no such file"):
        read(f"{tmp_path}/part-{{009..012}}.tar")


@pytest.mark.parametrize("size", [0, 100, 512, 700, 1024, 1300, 2048, None])
def test_a_cut_or_damaged_archive_is_refused_rather_than_half_read(tmp_path, size):
    data = tar_of([("a.txt", b"a" * 300), ("b.txt", b"b")])
    data = data[:1030] + b"!" + data[1031:] if size is None else data[:size]
    with pytest.raises(InputError, match=r"a\.tar cannot be read to its end"):
        read(saved(tmp_path / "a.tar", data))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("b.json", b"{oops")], "in its 'json' file, this is not JSON"),
        ([("b.txt", b"\xff")], "its 'txt' file is not UTF-8"),
        ([("b.npy", npy(np.array([{}], object)))], "in its 'npy' file, .*allow_pickle"),
        ([("b.txt", b"1"), ("b.TXT", b"2")], "it has two files that end in 'txt'"),
    ],
)
def test_a_bad_sample_is_named_or_set_aside(tmp_path, files, message):
    path = saved(tmp_path / "a.tar", tar_of([("a.txt", b"a"), *files, ("c.txt", b"c")]))
    with pytest.raises(InputError, match=rf"a\.tar, sample 'b': {message}"):
        read(path)
    assert [record["txt"] for record in read(path, skip_bad_rows=True)] == ["a", "c"]
    assert [place for place, _ in set_aside(path)] == ["sample 'b'"]


def test_a_link_is_not_followed(tmp_path):
    link = tarfile.TarInfo("a.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(saved(tmp_path / "private", "private"))
    with pytest.raises(InputError, match="is a link"):
        read(saved(tmp_path / "a.tar", link.tobuf() + bytes(1024)))


def test_archives_that_are_no_webdataset_do_not_pass_without_a_word(tmp_path):
    unsorted = tar_of((name, b"1") for name in ["a.jpg", "b.jpg", "a.cls", "b.cls"])
    with pytest.raises(InputError, match="sample 'a': its files do not lie next to each other"):
        read(saved(tmp_path / "a.tar", unsorted))
    with pytest.warns(UserWarning, match="unpack it first"):
        read(saved(tmp_path / "a.tar", tar_of([("train.jsonl", b"{}")])))
