import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyarrow as pa
import pytest

import shardfmt
from shardfmt import InputError, StorageError, UsageError
from tests.support import cli, contents, plain, user_columns, write_jsonl

SCRIPT = """
import random, shardfmt
from helper import label

class Questions(shardfmt.Builder):
    splits = ["train", "validation"]

    def units(self, split):
        return [(split, n) for n in range(3 if split == "train" else 1)]

    def generate(self, unit):
        for n, count in enumerate([2, 0, 3]):
            yield {"key": label(*unit, n), "labels": list(range(count)), "noise": random.random()}
"""


class Lines(shardfmt.Builder):
    def __init__(self, *paths):
        self.paths = paths

    def units(self, split):
        return self.paths

    def generate(self, path):
        self.last = path
        for line in path.read_text().split():
            yield {"n": int(line), "vector": np.full(2, int(line), np.float16)}


def test_a_script_gives_its_splits_with_stable_ids_and_a_changed_helper_is_noticed(tmp_path):
    script = tmp_path / "questions.py"
    script.write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("def label(*parts): return '-'.join(map(str, parts))")
    arguments = ["convert", script, "--id-field=key", "--out"]
    for out, workers in [("a", 2), ("b", 1), ("a", 1)]:
        is_rerun = (tmp_path / out).exists()
        said = cli(*arguments, tmp_path / out, "--workers", workers).stdout
        assert "train: 9 samples" in said and ("pass --overwrite" in said) == is_rerun
    a, b = (list(shardfmt.open(tmp_path / out, split="train")) for out in "ab")
    assert [s["key"] for s in a] == [f"train-{unit}-{n}" for unit in range(3) for n in range(3)]
    assert plain([s["labels"] for s in a]) == [[0, 1], [], [0, 1, 2]] * 3
    assert [s["__id__"] for s in a] == [s["__id__"] for s in b] and a[0]["noise"] != b[0]["noise"]
    assert len(shardfmt.open(tmp_path / "a", split="validation")) == 3

    (tmp_path / "helper.py").write_text("def label(*parts): return '+'.join(map(repr, parts))\n")
    assert "the builder's code" in cli(*arguments, tmp_path / "a", check=False).stderr


def test_a_builder_without_splits_is_one_dataset_and_its_files_are_input(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path, text in zip(paths, ["1 2", "3"], strict=True):
        path.write_text(text)
    builder = Lines(*paths)
    for _ in range(2):
        data = shardfmt.convert(builder, tmp_path / "out", workers=1)
        assert data.column("n").tolist() == [1, 2, 3] and data[0]["vector"].dtype == np.float16
    paths[0].write_text("7 2")
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(builder, tmp_path / "out", workers=1)
    assert len(shardfmt.convert(Lines(), tmp_path / "empty")) == 0


def test_a_builders_faults_name_the_unit_the_record_and_the_line(tmp_path):
    (tmp_path / "a").write_text("1 x")
    with pytest.raises(InputError, match=r"Lines, unit .*record 2: ValueError.*builders\.py, line"):
        shardfmt.convert(Lines(tmp_path / "a"), tmp_path / "out")

    class Odd(shardfmt.Builder):
        def generate(self, unit):
            yield from [{"n": 1}, {"n": object()}, 3, {"n": 4}]

    with pytest.raises(InputError, match="record 2: 'n' holds a value of type object"):
        shardfmt.convert(Odd, tmp_path / "out")
    with pytest.warns(UserWarning, match="2 bad rows"):
        data = shardfmt.convert(Odd, tmp_path / "out", skip_bad_rows=True)
    assert data.column("n").tolist() == [1, 4]

    locked = Lines(tmp_path / "a", tmp_path / "a")
    locked.lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to another process"):
        shardfmt.convert(locked, tmp_path / "other", workers=2)
    Odd.splits = ["../up"]
    with pytest.raises(UsageError, match="cannot name a split"):
        shardfmt.convert(Odd, tmp_path / "other")


def test_a_dict_of_sources_gives_splits(tmp_path):
    source = {"train": write_jsonl(tmp_path / "a.jsonl", [{"n": 1}]), "test": pa.table({"m": [2]})}
    made = shardfmt.convert(source, tmp_path / "out")
    assert {k: user_columns(v) for k, v in made.items()} == {
        "train": [{"n": 1}],
        "test": [{"m": 2}],
    }
    assert {name.split("/")[0] for name in contents(tmp_path / "out")} == {"train", "test"}


HF_SCRIPT = """
import json, os, random, datasets

class Pairs(datasets.GeneratorBasedBuilder):
    def _info(self):
        return datasets.DatasetInfo(features=datasets.Features({
            "id": datasets.Value("string"),
            "count": datasets.Value("int16"),
            "label": datasets.ClassLabel(names=["no", "yes"]),
            "docs": datasets.Sequence({"title": datasets.Value("string")}),
        }))

    def _split_generators(self, downloads):
        files = downloads.download_and_extract([os.path.join(FOLDER, f"{n}.jsonl") for n in "ab"])
        return [
            datasets.SplitGenerator(datasets.Split.TRAIN, {"files": files}),
            datasets.SplitGenerator(datasets.Split.VALIDATION, {"files": files[:1]}),
        ]

    def _generate_examples(self, files):
        count = 0
        for file in files:
            with open(os.path.join(file)) as lines:
                for row in map(json.loads, lines):
                    count += 1
                    docs = {"title": ["t"] * row["n"]}
                    yield count, {"id": row["n"], "count": count, "label": "yes", "docs": docs}
"""


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    module = pytest.importorskip("datasets")
    with pytest.MonkeyPatch.context() as patch:
        cache = tmp_path_factory.mktemp("datasets")
        patch.setattr(module.config, "HF_DATASETS_CACHE", cache)
        patch.setattr(module.config, "DOWNLOADED_DATASETS_PATH", cache / "downloads")
        patch.setattr(module.config, "HF_HUB_OFFLINE", True)
        patch.setattr(module.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield module


def rows(data):
    return plain(user_columns(data))


def test_a_hugging_face_script_gives_what_hugging_face_does(datasets, tmp_path):
    from shardfmt.converters.user_code import named_in

    for name, numbers in [("a", range(40)), ("b", [0, 3])]:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"n": n} for n in numbers])
    script = tmp_path / "pairs.py"
    script.write_text(f"FOLDER = {str(tmp_path)!r}\n{HF_SCRIPT}")
    builder = named_in(str(script), "Pairs")()
    with ProcessPoolExecutor(1, get_context("spawn")) as elsewhere:
        made = shardfmt.convert(script, tmp_path / "out", executor=elsewhere)
        stream = builder.as_streaming_dataset("train")
        streamed = shardfmt.convert(stream, tmp_path / "streamed", executor=elsewhere)
    before = contents(tmp_path / "out")
    shardfmt.convert(builder, tmp_path / "out")
    assert contents(tmp_path / "out") == before
    assert streamed.column("count").tolist() == [*range(1, 41), 1, 2]  # Each file by itself.
    builder.download_and_prepare()
    expected = builder.as_dataset()
    assert {k: rows(v) for k, v in made.items()} == {k: v.to_list() for k, v in expected.items()}
    assert made["train"].schema.field("count").type == pa.int16()
    assert made["train"]._reader.manifest.made_with["class_labels"] == {"label": ["no", "yes"]}


def test_a_sequence_of_dicts_takes_the_lists_of_dicts_that_older_scripts_yield(datasets, tmp_path):
    spans = datasets.Sequence({"start": datasets.Value("int8")})
    features = {"docs": datasets.Sequence({"title": datasets.Value("string"), "spans": spans})}

    class Old(datasets.GeneratorBasedBuilder):
        def _info(self):
            return datasets.DatasetInfo(features=datasets.Features(features))

        def _split_generators(self, downloads):
            return [datasets.SplitGenerator(datasets.Split.TRAIN)]

        def _generate_examples(self):
            yield 0, {"docs": [{"title": "a", "spans": [{"start": 1}, {"start": 2}]}]}
            yield 1, {"docs": []}

    assert rows(shardfmt.convert(Old, tmp_path, workers=1)["train"]) == [
        {"docs": {"title": ["a"], "spans": [{"start": [1, 2]}]}},
        {"docs": {"title": [], "spans": []}},
    ]


def test_datasets_and_their_dicts_convert_as_they_read(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 500)
    whole = datasets.Dataset.from_dict({"n": range(100), "text": [f"row {n}" for n in range(100)]})
    splits = whole.shuffle(seed=1).filter(lambda row: row["n"] % 3).train_test_split(0.2, seed=0)
    splits.save_to_disk(tmp_path / "saved")
    expected = {name: split.to_list() for name, split in splits.items()}
    streams = datasets.IterableDatasetDict(
        {name: split.to_iterable_dataset(num_shards=3) for name, split in splits.items()}
    )
    sources = [splits, tmp_path / "saved", datasets.load_from_disk(tmp_path / "saved"), streams]
    for number, source in enumerate(sources * 2):
        made = shardfmt.convert(source, tmp_path / str(number % 4), workers=1)
        assert {name: rows(data) for name, data in made.items()} == expected
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(splits.shuffle(seed=2), tmp_path / "0")
    assert rows(shardfmt.convert(whole.select([]), tmp_path / "none")) == []


def test_the_pieces_of_a_dataset_survive_pickling_without_the_rest(datasets):
    from shardfmt.converters.formats.huggingface.inputs import dataset_source

    whole = datasets.Dataset.from_dict({"n": range(50_000)})
    sent = pickle.dumps(dataset_source(whole, False).split(50)[1])
    numbers = [row["n"] for chunk in pickle.loads(sent).read() for row in chunk.records.to_pylist()]
    assert numbers == list(range(1000, 2000)) and len(sent) < 20_000


def test_a_stream_is_cut_only_where_that_changes_nothing(datasets, tmp_path):
    def generate(starts):
        yield from ({"n": n} for start in starts for n in range(start, start + 5))

    stream = datasets.IterableDataset.from_generator(generate, gen_kwargs={"starts": [0, 5, 10]})
    for number, (source, shards) in enumerate(
        [
            (stream.map(lambda row: {"m": -row["n"]}), 3),
            (stream.map(lambda row, at: {"at": at}, with_indices=True), 1),
            (stream.shuffle(seed=1, buffer_size=4).take(7), 1),
        ]
    ):
        for _ in range(2):
            data = shardfmt.convert(source, tmp_path / str(number), workers=1)
        assert rows(data) == list(source)
        assert len(list(tmp_path.glob(f"{number}/shards/*"))) == shards


def test_images_keep_their_files_bytes(datasets, tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.new("RGB", (4, 4), "red").save(tmp_path / "a.jpg")
    data = datasets.Dataset.from_dict({"image": [str(tmp_path / "a.jpg"), None]})
    data = data.cast_column("image", datasets.Image())
    expected = {"bytes": (tmp_path / "a.jpg").read_bytes(), "path": "a.jpg"}
    for name, source in [("rows", data), ("stream", data.to_iterable_dataset())]:
        assert rows(shardfmt.convert(source, tmp_path / name)) == [
            {"image": expected},
            {"image": None},
        ]


def test_a_builder_of_tables_converts(datasets, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"n": 1}, {"n": 2}])
    from datasets.packaged_modules.json.json import Json

    made = shardfmt.convert(Json(data_files={"train": [str(file)]}), tmp_path / "out")
    assert rows(made["train"]) == [{"n": 1}, {"n": 2}]


def test_a_stream_converts_to_what_iterating_it_gives(datasets, tmp_path):
    from datasets.distributed import split_dataset_by_node

    stream = datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(num_shards=4)
    shuffled, later = (stream.shuffle(seed=1, buffer_size=5) for _ in range(2))
    later.set_epoch(3)
    nodes = [split_dataset_by_node(stream, rank, 2) for rank in range(2)]
    for name, (first, second) in {"node": nodes, "epoch": (shuffled, later)}.items():
        assert rows(shardfmt.convert(second, tmp_path / name)) == list(second)
        with pytest.raises(StorageError, match="has changed"):
            shardfmt.convert(first, tmp_path / name)

    seen = set()
    firsts = stream.filter(lambda row: row["n"] % 5 not in seen and not seen.add(row["n"] % 5))
    assert shardfmt.convert(firsts, tmp_path / "a", workers=2).column("n").tolist() == [*range(5)]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("named", ["unit", "folder", "file"])
def test_folders_and_attributes_are_input(tmp_path, monkeypatch, named, is_large):
    class Names(shardfmt.Builder):
        def units(self, split):
            return ["raw" if named == "unit" else 0]

        def generate(self, unit):
            yield {"n": 1}

    monkeypatch.setattr(
        "shardfmt.converters.rerun.builder_inputs._MOST_HASHED_FILES", 0 if is_large else 9
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw").mkdir()
    (file := tmp_path / "raw/a").write_text("1")
    builder, out = Names(), "raw/out" if named == "unit" else "out"
    builder.path = {"unit": "/", "folder": "raw", "file": file}[named]
    for _ in range(2):
        shardfmt.convert(builder, out)
    file.write_text("22" if is_large else "2")
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(builder, out)


def test_an_exit_or_a_stop_in_a_users_code_is_an_error(tmp_path):
    class Stops(shardfmt.Builder):
        def generate(self, unit):
            return map(lambda items: {"n": next(iter(items))}, [[1], [], [2]])  # noqa: C417

    with pytest.raises(InputError, match=r"record 2: .*StopIteration"):
        shardfmt.convert(Stops, tmp_path / "out")
    with pytest.raises(InputError, match="map raised SystemExit"):
        shardfmt.convert(pa.table({"n": [1]}), tmp_path / "out", map=sys.exit, skip_bad_rows=True)
    (script := tmp_path / "exits.py").write_text(
        "import shardfmt\nclass B(shardfmt.Builder):\n def units(self, split): return [0, 1]\n"
        " def generate(self, unit): raise SystemExit(0)"
    )
    with pytest.raises(InputError, match=r"SystemExit: 0 \(exits\.py, line 4\)"):
        shardfmt.convert(script, tmp_path / "out", workers=2)


def test_images_stay_encoded_through_a_mapped_stream_and_are_missed_in_a_parquet_file(
    tmp_path, datasets
):
    pytest.importorskip("PIL.Image").new("L", (2, 2)).save(picture := tmp_path / "a.png")
    features = datasets.Features(image=datasets.Image())
    data = datasets.Dataset.from_dict({"image": [str(picture)]}, features)
    stream = data.to_iterable_dataset().map(dict, features=features)
    (sample,) = shardfmt.convert(stream, tmp_path / "stream", workers=1)
    assert sample["image"]["bytes"] == picture.read_bytes()
    data.to_parquet(tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="1 sample with a file's path but not its bytes"):
        shardfmt.convert(tmp_path / "a.parquet", tmp_path / "table", workers=1)
