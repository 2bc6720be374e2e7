"""Folders of images and audio, manifests that name files, and tars beside their metadata."""

import io
import json
import os
import warnings
import wave

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from shardfmt import InputError
from shardfmt.converters.formats.media.kinds import duration_of
from tests.converters.reading import read, saved, set_aside, sources, tar_of
from tests.support import contents, user_columns, write_jsonl

pytestmark = pytest.mark.filterwarnings("error")


def tree(folder, names):
    """Each file holds its own name."""
    for name in names:
        saved(folder / name, name)
    return folder


def file(path, holding=None):
    return {"bytes": (holding or path).encode(), "path": path}


def wav(seconds):
    with wave.open(data := io.BytesIO(), "wb") as clip:
        clip.setparams((2, 2, 8000, 0, "NONE", ""))
        clip.writeframes(bytes(round(seconds * 8000) * 4))
    return data.getvalue()


def convert(source, tmp_path, **options):
    return shardfmt.convert(source, tmp_path / "out", **{"workers": 1} | options)


def classes(data):
    names = data._reader.manifest.made_with["class_labels"]["label"]
    return {sample["image"]["path"]: names[sample["label"]] for sample in data}


def test_a_folder_of_images_is_recognised_with_its_classes_and_without_its_litter(tmp_path):
    litter = [".DS_Store", "cat/._1.jpg", "cat/Thumbs.db", "__MACOSX/cat/1.jpg", "README.md"]
    litter += ["dog/.ipynb_checkpoints/2.jpg", "dog/@eaDir/2.JPG/thumb.jpg"]
    folder = tree(tmp_path / "in", ["dog/2.JPG", "dog/_DSC3.jpeg", "cat/1.png", *litter])
    assert user_columns(convert(folder, tmp_path)) == [
        {"image": file("cat/1.png"), "label": 0},
        {"image": file("dog/2.JPG"), "label": 1},
        {"image": file("dog/_DSC3.jpeg"), "label": 1},
    ]


@pytest.mark.parametrize(
    "expected",
    [
        {"all/pets/cat/1.jpg": "cat", "all/wild/fox/2.jpg": "fox"},
        {"cat/in/1.jpg": "cat/in", "cat/out/2.jpg": "cat/out", "dog/in/3.jpg": "dog/in"},
        {"n01/images/1.jpg": "n01", "n02/images/2.jpg": "n02"},
        {"cat/1.jpg": "cat", "cat/more/2.jpg": "cat", "dog/3.jpg": "dog"},
        {"bus/1.jpg": "bus", "train/2.jpg": "train"},
    ],
)
def test_nested_folders_give_the_classes_that_tell_them_apart(tmp_path, expected):
    assert classes(convert(tree(tmp_path / "in", expected), tmp_path)) == expected


def test_splits_share_one_numbering_of_classes(tmp_path):
    names = ["Train/cat/1.jpg", "Train/dog/2.jpg", "val/dog/3.jpg", "test/4.jpg"]
    folder = tree(tmp_path / "in/pets", names)
    found = convert(tmp_path / "in", tmp_path)
    labels = {split: [sample.get("label") for sample in data] for split, data in found.items()}
    assert labels == {"train": [0, 1], "validation": [1], "test": [None]}
    named = shardfmt.convert({"a": folder / "val", "b": folder / "Train"}, tmp_path / "named")
    assert [sample["label"] for sample in named["a"]] == [1]


@pytest.mark.parametrize("pattern", ["*", "*/*.jpg"])
@pytest.mark.parametrize("by_shell", [False, True])
def test_globs_of_classes_or_of_images_keep_the_labels(tmp_path, pattern, by_shell):
    folder = tree(tmp_path / "in", ["cat/1.jpg", "dog/[2].jpg"])
    source = sorted(folder.glob(pattern)) if by_shell else folder / pattern
    found = [(s["image"]["bytes"], s["label"]) for s in convert(source, tmp_path)]
    assert found == [(b"cat/1.jpg", 0), (b"dog/[2].jpg", 1)]


def test_what_a_folder_loses_or_lacks_is_told(tmp_path):
    folder = tree(tmp_path / "in", ["a/1.jpg", "b/2.jpg", "cover.jpg", "a/sound.wav", "a/x.xml"])
    saved(folder / "b/3.jpg", b"")
    saved(folder / "b/4.jpg", "version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(UserWarning) as caught:
        assert [sample["label"] for sample in convert(folder, tmp_path)] == [0, 1, 1, 1, None]
    expected = ["'a/sound.wav', 'a/x.xml'", "'cover.jpg'", "empty, at", "git lfs pull"]
    assert [a in str(b.message) for a, b in zip(expected, caught, strict=True)] == [True] * 4
    saved(folder / "b/5.jpg.part", "half")
    with pytest.raises(InputError, match="has not finished"):
        read(folder)


def test_names_in_another_encoding_or_spelling_are_found(tmp_path):
    saved(tmp_path / "latin" / os.fsdecode(b"caf\xe9/1.jpg"), "1")
    data = convert(tree(tmp_path / "latin", ["dog/2.jpg"]), tmp_path)
    assert classes(data) == {"caf\\xe9/1.jpg": "caf\\xe9", "dog/2.jpg": "dog"}

    names = ["train_images/cafe\u0301.jpg", "train_images/th\u00e9.jpg", "train_images/3.jpg"]
    paths = ["caf\u00e9.jpg", "the\u0301.jpg", "3.jpg "]
    write_jsonl(tree(tmp_path / "mac", names) / "train.jsonl", [{"image": p} for p in paths])
    expected = [{"image": file(*pair)} for pair in zip(paths, names, strict=True)]
    assert read(tmp_path / "mac", format="media") == expected


def test_audio_gets_its_duration(tmp_path):
    saved(tmp_path / "in/a.wav", wav(1.5))
    saved(tmp_path / "in/b.WAV", wav(0.25))
    saved(tmp_path / "in/c.wav", "damaged")
    with pytest.warns(UserWarning, match=r"1 clip of unknown length.*'c\.wav'"):
        data = convert(tmp_path / "in", tmp_path)
    assert [sample["duration"] for sample in data] == [1.5, 0.25, None]
    assert data[0]["audio"] == {"bytes": wav(1.5), "path": "a.wav"}
    from_a_pipe = wav(2)[:40] + b"\xff" * 4 + wav(2)[44:]
    assert duration_of(from_a_pipe) == pytest.approx(2, abs=0.01)


def test_captions_beside_images_stay_text_unless_media_is_asked_for(tmp_path):
    folder = tree(tmp_path / "in", ["1.png", "2.png"])
    saved(folder / "1.txt", "a\r\nhot\rcafé \r\n".encode("utf-16"))
    saved(folder / "2.json", '{"size": 3}')
    assert read(folder, format="media") == [
        {"image": file("1.png"), "text": "a\nhot\ncafé", "json": None},
        {"image": file("2.png"), "text": None, "json": {"size": 3}},
    ]
    (folder / "2.json").unlink()
    saved(folder / "1.txt", "a café")
    with pytest.warns(UserWarning, match="pass --format media"):
        assert read(folder) == [{"text": "a café"}]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_a_metadata_file_keeps_its_result_and_media_embeds_its_files(tmp_path, ending):
    folder = tree(tmp_path / "in", ["a/1.jpg", "b/2.jpg"])
    rows = [{"file_name": "b\\2.jpg", "text": "two"}, {"file_name": "./a/1.jpg", "text": "one"}]
    path = folder / f"metadata.{ending}"
    if ending == "csv":
        saved(path, "\ufefffile_name;text\r\nb\\2.jpg;two\r\n./a/1.jpg;one\r\n")
    elif ending == "jsonl":
        write_jsonl(path, rows)
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    with pytest.warns(UserWarning, match="pass --format media"):
        assert read(folder) == rows
    expected = [
        {"image": file("b\\2.jpg", "b/2.jpg"), "text": "two"},
        {"image": file("./a/1.jpg", "a/1.jpg"), "text": "one"},
    ]
    assert user_columns(convert(folder, tmp_path, format="media")) == expected
    assert read(path, format="media") == expected
    saved(folder / "3.jpg", "unlisted")
    with pytest.warns(UserWarning, match=r"1 file of media that no manifest names.*'3\.jpg'"):
        assert read(folder, format="media") == expected


def test_metadata_gives_splits_several_files_a_row_and_keeps_its_types(tmp_path):
    for split in ("train", "test"):
        folder = tree(tmp_path / "in" / split, ["1.png", "2.png", "mask.npy"])
        columns = {"file_names": [["1.png", "2.png"], []], "mask_file_name": ["mask.npy", None]}
        scores = {"score": pa.array([0.5, 1], pa.float32())}
        pq.write_table(pa.table(columns | scores), folder / "metadata.parquet")
    found = convert(tmp_path / "in", tmp_path, format="media")
    assert set(found) == {"train", "test"}
    assert user_columns(found["test"]) == [
        {"images": [file("1.png"), file("2.png")], "mask": file("mask.npy"), "score": 0.5},
        {"images": [], "mask": None, "score": 1},
    ]
    assert found["test"].schema.field("score").type == pa.float32()


def test_nemos_common_voices_and_llavas_manifests(tmp_path):
    clip = saved(tmp_path / "clips/a.wav", wav(0.5))
    rows = [{"audio_filepath": path, "duration": 0.4} for path in (str(clip), "../clips/a.wav")]
    (tmp_path / "lists").mkdir()
    nemo = read(write_jsonl(tmp_path / "lists/manifest.json", rows), format="media")
    assert [(r["audio"]["bytes"], r["duration"]) for r in nemo] == [(wav(0.5), 0.4)] * 2

    table = saved(tmp_path / "train.tsv", "path\tsentence\twas\na.wav\tHello.\told.wav\n")
    audio = {"bytes": wav(0.5), "path": "a.wav"}
    expected = {"audio": audio, "sentence": "Hello.", "was": "old.wav", "duration": 0.5}
    with pytest.warns(UserWarning, match="'was' stays text"):
        assert read(table, format="media") == [expected]

    tree(tmp_path, ["1.jpg"])
    chats = [{"url": "http://127.0.0.1:9/1.jpg"}, {"image": "1.jpg"}, {"image": ["1.jpg"] * 2}]
    path = saved(tmp_path / "chats.json", json.dumps(chats, indent=1))
    llava = convert(path, tmp_path, format="media")
    assert [row["image"] for row in llava] == [None, [file("1.jpg")], [file("1.jpg")] * 2]
    with pytest.raises(InputError, match="names no files: none of its fields, 'text'"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"text": "b"}]), format="media")


@pytest.mark.parametrize(
    ("field", "path", "reason"),
    [
        ("file_name", "gone.jpg", r"there is no file '.*in/gone\.jpg'"),
        ("file_name", "C:\\data\\1.jpg", "there is no file"),
        ("file_name", "*.jpg", "there is no file"),
        ("file_name", "pipe.jpg", "there is no file"),
        ("file_name", ".", "there is no file"),
        ("file_name", "\x1b[2J.jpg", r"there is no file '.*\\x1b"),
        ("file_name", "a\0.jpg", "null character"),
        ("file_name", 7, "must be a path"),
        ("file_name", "../outside.jpg", "lies outside"),
        ("file_name", "a/../../outside.jpg", "lies outside"),
        ("audio_filepath", "..\\private.txt", "is no image, audio or video"),
        ("audio_filepath", "{tmp}/private.txt", "is no image, audio or video"),
        ("audio_filepath", "file://{tmp}/outside.jpg", "is a URL"),
        ("audio_filepath", "http://127.0.0.1:9/a.wav", "is a URL"),
    ],
)
def test_a_path_that_gives_no_file_is_a_bad_row(tmp_path, field, path, reason):
    tree(tmp_path, ["in/1.jpg", "outside.jpg", "private.txt"])
    os.mkfifo(tmp_path / "in/pipe.jpg")
    path = path.replace("{tmp}", str(tmp_path)) if isinstance(path, str) else path
    manifest = write_jsonl(tmp_path / "in/a.jsonl", [{field: "1.jpg"}, {field: path}])
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{reason}"):
        read(manifest, format="media")
    assert set_aside(manifest, format="media") == [("line 2", json.dumps({field: path}))]


@pytest.mark.parametrize("pieces", [1, 3, 50])
def test_a_manifest_is_cut_by_the_sizes_of_its_files(tmp_path, pieces):
    lines = ["not JSON"]
    for n in range(12):
        saved(tmp_path / f"{n}.jpg", bytes([n]) * 10_000)
        lines += [json.dumps({"file_name": f"{n}.jpg"})] + ['{"file_name": "gone.jpg"}'] * (n == 6)
    path = saved(tmp_path / "a.jsonl", "\n".join([*lines, "nor this"]))
    options = {"format": "media", "skip_bad_rows": True}
    (source,) = sources(path, **options)
    assert source.size > 120_000 and len(source.split(pieces)) == min(pieces, 12)
    assert [row["image"]["bytes"][0] for row in read(path, pieces, **options)] == [*range(12)]
    bad = sorted(int(place.split()[1]) for place, _ in set_aside(path, pieces, format="media"))
    assert bad == [1, 9, 15]


def test_workers_embed_the_same_bytes_and_set_missing_files_aside(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 40)
    names = [f"pictures/{n}.jpg" for n in range(12)]
    rows = [{"file_name": name} for name in ["gone.jpg", *names]]
    manifest = write_jsonl(tree(tmp_path / "in", names) / "metadata.jsonl", rows)
    for workers in (1, 2):
        with pytest.warns(UserWarning, match="1 bad row"):
            data = shardfmt.convert(
                manifest,
                tmp_path / str(workers),
                format="media",
                workers=workers,
                skip_bad_rows=True,
            )
    assert user_columns(data) == [{"image": file(name)} for name in names]
    assert len(data._reader.manifest.shards) > 2
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


CHANGES = {
    "content": lambda folder: saved(folder / "dog/3.jpg", "dog/X.jpg"),
    "name": lambda folder: (folder / "dog/3.jpg").rename(folder / "dog/4.jpg"),
    "class": lambda folder: (folder / "dog/2.jpg").rename(folder / "cat/2.jpg"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_rerun_notices_a_changed_file_but_not_a_moved_folder(tmp_path, change, has_manifest):
    names = ["cat/1.jpg", "dog/2.jpg", "dog/3.jpg"] + [f"fox/{n}.jpg" for n in range(9)]
    folder = tree(tmp_path / "first", names)
    if has_manifest:
        write_jsonl(folder / "metadata.jsonl", [{"file_name": name} for name in names])
    convert(folder, tmp_path, format="media")
    folder = folder.rename(tmp_path / "second")
    assert len(convert(folder, tmp_path, format="media")) == 12
    CHANGES[change](folder)
    with warnings.catch_warnings(), pytest.raises(shardfmt.ShardfmtError, match="changed: the inp"):
        warnings.simplefilter("ignore")
        convert(folder, tmp_path, format="media")


def img2dataset(folder, statuses, packed):
    rows = [{"key": f"00{n}", "status": each, "width": n} for n, each in enumerate(statuses)]
    saved(folder / "00000.tar", tar_of((f"00{n}.jpg", bytes([n])) for n in packed))
    saved(folder / "00000_stats.json", '{\n  "count": 3\n}')
    pq.write_table(pa.Table.from_pylist(rows), folder / "00000.parquet")
    return rows


def test_tars_get_the_columns_of_the_parquet_files_beside_them(tmp_path):
    rows = img2dataset(tmp_path / "in", ["success", "failed_to_download", "success"], [2, 0])
    with pytest.warns(UserWarning, match="pass --format media"):
        assert read(tmp_path / "in") == rows
    assert user_columns(convert(tmp_path / "in", tmp_path, format="media")) == [
        {"__key__": f"00{n}", "jpg": bytes([n])} | rows[n] for n in (2, 0)
    ]


def test_a_tar_and_its_metadata_that_do_not_match_are_told(tmp_path):
    img2dataset(folder := tmp_path / "in", ["success"] * 2, [0, 5])
    with pytest.raises(InputError, match=r"00000\.parquet, row 2: .*has no sample with its key"):
        convert(folder, tmp_path, format="media")
    with pytest.warns(UserWarning) as caught:
        data = convert(folder, tmp_path, format="media", skip_bad_rows=True)
    assert [sample["width"] for sample in data] == [0, None]
    assert "1 bad row" in str(caught[0].message) and "does not list" in str(caught[1].message)
    (folder / "00000.tar").rename(folder / "00001.tar")
    with pytest.raises(InputError, match="has no tar for '00000'"):
        read(folder, format="media")
