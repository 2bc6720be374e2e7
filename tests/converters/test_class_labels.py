"""Class numbers keep their meaning when datasets are appended to, merged or mixed."""

import datasets
import pytest

import shardfmt
from shardfmt import InputError
from shardfmt.format import class_labels
from tests.converters.test_media import tree
from tests.support import contents, loader, write

pytestmark = pytest.mark.filterwarnings("error")
CLASH = r"'label' numbers its classes in two ways: 0 is 'cat' in .*, but 'dog' in"


def convert(tmp_path, name, classes, out="out", **options):
    folder = tree(tmp_path / name, [f"{each}/{name}.jpg" for each in classes])
    return shardfmt.convert(folder, tmp_path / out, workers=1, **options)


def names(data):
    return class_labels.of(data._reader.manifest).get("label")


@pytest.mark.parametrize("later", [["dog", "emu"], ["ant", "cat", "dog"], ["dog"]])
def test_an_append_that_would_number_classes_anew_is_refused(tmp_path, later):
    convert(tmp_path, "old", ["cat", "dog"])
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match="whose classes are 'cat', 'dog'"):
        convert(tmp_path, "new", later, append=True)
    assert contents(tmp_path / "out") == before


def test_an_append_may_add_classes_after_the_others(tmp_path):
    convert(tmp_path, "old", ["cat", "dog"])
    data = convert(tmp_path, "new", ["cat", "dog", "emu"], append=True)
    assert [names(data)[each["label"]] for each in data] == ["cat", "dog", "cat", "dog", "emu"]


def test_a_merge_a_rewrite_and_a_mix_warn_of_two_numberings(tmp_path):
    a = convert(tmp_path, "a", ["cat", "dog"], "first")
    b = convert(tmp_path, "b", ["dog", "emu"], "second")
    with pytest.warns(UserWarning, match=CLASH):
        assert names(shardfmt.merge([a, b], tmp_path / "merged")) is None
    with pytest.warns(UserWarning, match=CLASH):
        assert names(shardfmt.convert([a, b], tmp_path / "both", workers=1)) is None
    mix = shardfmt.Mix({a: 1, b: 1})
    with pytest.warns(UserWarning, match=CLASH):
        list(loader(mix, batch_size=2, collate_fn=list))
    assert len(list(loader(mix, batch_size=2, collate_fn=list, columns=["image"]))) == 2


def test_hugging_face_datasets_with_two_numberings_warn(tmp_path):
    sources = [
        datasets.Dataset.from_dict({"label": each}).class_encode_column("label")
        for each in (["cat", "dog"], ["dog", "emu"])
    ]
    with pytest.warns(UserWarning, match=CLASH):
        assert names(shardfmt.convert(sources, tmp_path, workers=1)) is None


def test_the_only_folder_of_an_unsorted_split_is_no_class(tmp_path):
    folder = tree(tmp_path / "in", ["train/n1/images/1.jpg", "train/n2/2.jpg", "val/images/3.jpg"])
    found = shardfmt.convert(folder, tmp_path / "out", workers=1)
    labels = {split: [sample.get("label") for sample in data] for split, data in found.items()}
    assert labels == {"train": [0, 1], "validation": [None]}
    assert names(found["train"]) == ["n1", "n2"]


def test_a_map_that_changes_the_numbers_drops_the_names_and_others_keep_them(tmp_path):
    kept = convert(tmp_path, "old", ["cat", "dog"], map=lambda r: {**r, "size": 1})
    assert names(kept) == ["cat", "dog"]
    moved = {"map": lambda r: {**r, "label": r["label"] + 1}, "append": True}
    data = convert(tmp_path, "new", ["dog", "emu"], **moved)
    assert data.column("label").tolist() == [0, 1, 1, 2] and names(data) is None
    with pytest.raises(InputError, match="whose classes are not named"):
        convert(tmp_path, "more", ["cat", "dog"], append=True)


def test_a_join_keeps_the_names_of_either_side(tmp_path):
    data = convert(tmp_path, "old", ["cat", "dog"])
    scores = write(tmp_path / "scores", [{"__id__": each["__id__"], "score": 1} for each in data])
    for number, view in enumerate([data.join(scores), scores.join(data)]):
        assert names(shardfmt.convert(view, tmp_path / str(number), workers=1)) == ["cat", "dog"]
