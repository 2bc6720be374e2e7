"""A dataset, or a view of one, as the source of a conversion."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardfmt
from shardfmt import InputError, StorageError, UsageError
from tests.support import ROOT, cli, contents, plain, user_columns, write

GOLDEN = ROOT / "tests/golden"
OLD = ["format-1", "format-2", "streams/columns", "streams/large", "streams/labelled"]


def convert(source, out, **options):
    return shardfmt.convert(source, out, **{"workers": 1} | options)


def notes(data):
    manifest = data._reader.manifest
    made_with = {name: each for name, each in manifest.made_with.items() if name != "conversions"}
    return data.schema, manifest.tokenizer, manifest.declared, manifest.lists, made_with


@pytest.mark.parametrize("name", OLD)
def test_an_old_dataset_is_rewritten_with_its_ids_order_and_notes(tmp_path, name):
    old, new = shardfmt.open(GOLDEN / name), convert(GOLDEN / name, tmp_path)
    assert {shard.format for shard in new._reader.manifest.shards} == {3}
    assert plain(list(new)) == plain(list(old))
    assert notes(new) == notes(old)


def test_the_command_rewrites_in_place_as_a_new_version(tmp_path):
    folder = shutil.copytree(GOLDEN / "format-2", tmp_path / "data")
    cli("convert", folder, "--out", folder, "--version", "new", "--compression", "none")
    old, new = (shardfmt.open(folder, version=version) for version in ("@1", "new"))
    assert plain(list(new)) == plain(list(old))
    assert [shard.compression for shard in new._reader.manifest.shards] == ["none"]
    assert old.fingerprint == shardfmt.open(GOLDEN / "format-2").fingerprint


def test_the_command_counts_large_values_in_the_size_that_it_prints(tmp_path):
    random = np.random.default_rng(0)
    write(tmp_path / "data", ({"image": random.bytes(50_000)} for _ in range(40)))
    assert "2.0 MB in" in cli("convert", tmp_path / "data", "--out", tmp_path / "new").stdout


def test_a_rerun_knows_its_dataset_and_notices_another(tmp_path):
    source = write(tmp_path / "source", [{"n": n} for n in range(5)])
    convert(source, tmp_path / "out")
    files = contents(tmp_path / "out")
    convert(tmp_path / "source", tmp_path / "out")
    assert contents(tmp_path / "out") == files
    with pytest.raises(StorageError, match="this has changed: the input"):
        convert(source.select([1, 2]), tmp_path / "out")


def test_a_selection_of_a_join_is_written_alike_by_any_number_of_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 100_000)
    images = [{"image": np.random.RandomState(n).bytes(9000)} for n in range(60)]
    data = write(tmp_path / "images", images)
    with shardfmt.Writer(tmp_path / "scores") as writer:
        writer.write_batch({"__id__": data.column("__id__"), "score": np.arange(60) % 3})
    view = data.join(shardfmt.open(tmp_path / "scores")).select(pc.field("score") > 0)
    one, two = (convert(view, tmp_path / str(n), workers=n) for n in (1, 2))
    assert one.fingerprint == two.fingerprint and len(one._reader.manifest.shards) > 1
    assert user_columns(one) == [each | {"score": n % 3} for n, each in enumerate(images) if n % 3]
    assert one.column("__id__").tolist() == view.column("__id__").tolist()


def test_an_empty_dataset_keeps_its_columns(tmp_path):
    with shardfmt.Writer(tmp_path / "empty") as writer:
        writer.write_batch(pa.table({"text": pa.array([], pa.string())}))
    data = convert(tmp_path / "empty", tmp_path / "out")
    assert (len(data), data.schema.names) == (0, ["text"])


def test_the_tokeniser_goes_with_its_tokens(tmp_path):
    table = pa.table({"text": ["a", "b"]})
    texts = convert(table, tmp_path / "texts")
    tokens = convert(texts, tmp_path / "tokens", tokenizer="bytes", keep_text=True)
    assert tokens.column("__id__").tolist() == texts.column("__id__").tolist()
    assert convert(tokens, tmp_path / "a", columns=["text"])._reader.manifest.tokenizer is None
    manifest = convert(tokens, tmp_path / "b", pad_token=3)._reader.manifest
    assert (manifest.tokenizer.name, manifest.pad_id) == ("bytes", 3)
    assert manifest.eos_id == tokens._reader.manifest.eos_id


def test_declared_tokens_are_kept_and_must_agree(tmp_path):
    table = pa.table({"input_ids": [[1, 2], [3]]})
    first, second = (convert(table, tmp_path / str(end), eos_token=end) for end in (2, 3))
    assert convert(first, tmp_path / "a")._reader.manifest.eos_id == 2
    with pytest.raises(UsageError, match="has the end token 2, but"):
        convert([first, second], tmp_path / "b")


def test_tokens_cannot_be_kept_without_their_mask(tmp_path):
    with pytest.raises(UsageError, match="Add '__loss_mask__' to the columns"):
        convert(GOLDEN / "format-2", tmp_path, columns=["input_ids"])


def test_a_folder_of_datasets_is_refused_with_the_way_out(tmp_path):
    write(tmp_path / "data/train", [{"n": 1}])
    with pytest.raises(InputError, match="name its own folder"):
        convert(tmp_path / "data", tmp_path / "out")
