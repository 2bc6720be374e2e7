"""Manifests that only imply their files, and advice for fields that were named wrongly."""

import pytest

import shardfmt
from shardfmt import InputError
from tests.converters.reading import read, saved
from tests.converters.test_media import convert, file, tree, wav
from tests.support import user_columns, write_jsonl

pytestmark = pytest.mark.filterwarnings("error")

TRANSCRIPTS = ['Printing, in "the only sense', '"in being modern.', '"Yes"', 'he said."']


def test_ljspeech_converts_once_its_columns_are_named_as_the_message_says(tmp_path):
    rows = [(f"LJ001-{n}", text, text) for n, text in enumerate(TRANSCRIPTS)]
    for name, *_ in rows:
        saved(tmp_path / f"lj/wavs/{name}.wav", wav(0.5))
    saved(tmp_path / "lj/metadata.csv", "".join("|".join(row) + "\n" for row in rows))
    with pytest.raises(InputError, match="If that row is data, pass --column-names alone"):
        convert(tmp_path / "lj", tmp_path, format="media")
    data = convert(tmp_path / "lj", tmp_path, format="media", column_names=["id", "text", "said"])
    assert user_columns(data) == [
        {"id": name, "text": text, "said": text, "duration": 0.5}
        | {"audio": {"bytes": wav(0.5), "path": f"{name}.wav"}}
        for name, text, _ in rows
    ]


def test_ids_name_images_and_none_is_lost_as_a_header_or_leaves_the_folder(tmp_path):
    tree(tmp_path, ["train/a.png", "train/b.png", "private.png"])
    table = saved(tmp_path / "train.csv", "breed,id\npug,a\ncollie,b\n")
    assert read(table, format="media") == [
        {"breed": "pug", "id": "a", "image": file("a.png", "train/a.png")},
        {"breed": "collie", "id": "b", "image": file("b.png", "train/b.png")},
    ]
    with pytest.raises(InputError, match=r"no header.*'a\.png'.*--column-names"):
        read(saved(table, "pug,a\ncollie,b\n"), format="media")
    for wrong, reason in {"gone": "there is no file", "../private": "lies outside"}.items():
        with pytest.raises(InputError, match=f"line 4: .*{reason}"):
            read(saved(table, f"file_name\na\nb\n{wrong}\n"), format="media")


def test_only_the_rows_without_a_duration_get_their_files(tmp_path):
    saved(tmp_path / "a.wav", wav(0.5))
    rows = [{"audio_filepath": "a.wav", "duration": 0.25}, {"audio_filepath": "a.wav"}]
    found = read(write_jsonl(tmp_path / "a.jsonl", rows), format="media")
    assert [row["duration"] for row in found] == [0.25, 0.5]


def test_images_that_the_parts_of_a_chat_name_are_embedded_in_order(tmp_path):
    tree(tmp_path, ["images/1.jpg", "images/2.jpg"])
    template = saved(
        tmp_path / "chat.jinja",
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endif %}{% endfor %}",
    )
    parts = [
        {"type": "image", "image": "2.jpg"},
        {"type": "text", "text": "1.jpg"},
        {"type": "image_url", "image_url": {"url": "1.jpg"}},
    ]
    reply = {"role": "assistant", "content": "Cats."}
    chats = [{"messages": [{"role": "user", "content": each}, reply]} for each in (parts, "Hi")]
    options = {"tokenizer": "bytes", "chat_field": "messages", "train_on": "all", "add_eos": True}
    path = write_jsonl(tmp_path / "chats.jsonl", chats)
    data = convert(path, tmp_path, format="media", chat_template=template, **options)
    images = [file(name, f"images/{name}") for name in ("2.jpg", "1.jpg")]
    assert [sample["images"] for sample in data] == [images, None]
    assert bytes(data[0]["input_ids"].tolist()[:-1]) == b"[user]<image>1.jpg<image>[assistant]Cats."


@pytest.mark.parametrize(
    ("record", "options", "advice"),
    [
        ({"instruction": "a", "output": "b"}, {}, "field instruction --completion-field output"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, "chosen --completion-field rejected"),
        ({"a": "a", "b": "b"}, {"text_field": "a,b"}, "repeat the flag"),
        ({"pair": {"en": "a"}}, {"text_field": "en"}, "inside 'pair'.*--map"),
        ({"pair": {"en": "a"}}, {"text_field": "pair.en"}, "inside 'pair'.*--map"),
        ({"pair": {"en": "a"}}, {"text_field": "pair"}, "its texts with --map"),
        ({"a": "Human: Hi"}, {"chat_field": "a", "chat_template": "chatml"}, "as --text-field"),
    ],
)
def test_a_wrongly_named_field_gets_the_advice_that_fits(tmp_path, record, options, advice):
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    with pytest.raises(InputError, match=advice):
        shardfmt.convert(path, tmp_path / "out", tokenizer="bytes", workers=1, **options)


def paths_of(table):
    return [row["image"]["path"] for row in read(table, format="media")]


@pytest.mark.parametrize(
    "text",
    [
        ",image_id,text\n0,1,one\n1,0,zero\n",
        "label,imageId\n0,1\n1,0\n",
        "label,picture\n0,1\n1,0\n",
        "id,file_name\n0,1\n1,0\n",
        "id,image_id\n1,1\n0,0\n",
        '{"label": "0", "id": 1}\n{"label": "1", "id": 0}\n',
        '{"id": "0", "file_name": 1}\n{"id": "1", "file_name": 0}\n',
    ],
)
def test_labels_and_row_numbers_are_not_taken_for_ids(tmp_path, text):
    tree(tmp_path, ["images/0.png", "images/1.png"])
    table = saved(tmp_path / ("rows.jsonl" if text.startswith("{") else "rows.csv"), text)
    assert paths_of(table) == ["1.png", "0.png"]


@pytest.mark.parametrize(
    "text",
    [
        "id,image_id\n0,1\n1,0\n",
        "label,id\n0,1.0\n1,0.0\n",
        ",id\n0,0001\n1,0000\n",
        "class_id,image_id\n0,1.0\n1,0.0\n",
        "label,shown\n0,1\n1,0\n",
        "id,photo\n0,1\n1,0\n",
    ],
)
def test_numbers_that_may_fit_the_files_by_chance_are_refused(tmp_path, text):
    tree(tmp_path, ["images/0.png", "images/1.png"])
    with pytest.raises(InputError, match=r"not clear which of the fields.*'file_name'"):
        paths_of(saved(tmp_path / "rows.csv", text))


def test_a_manifest_of_paths_does_not_lose_its_first_row_as_a_header(tmp_path):
    tree(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    table = saved(tmp_path / "rows.csv", "a.jpg,a photo\nb.jpg,another one\nc.jpg,a third\n")
    with pytest.raises(InputError, match="header"):
        read(table, format="media")


def test_durations_in_a_csv_file_become_numbers_and_blank_ones_are_measured(tmp_path):
    saved(tmp_path / "a.wav", wav(0.5))
    for cell, seconds in {"": 0.5, "2": 2.0}.items():
        table = saved(tmp_path / "a.csv", f"file_name,duration\na.wav,0.25\na.wav,{cell}\n")
        assert [row["duration"] for row in read(table, format="media")] == [0.25, seconds]


@pytest.mark.parametrize(
    ("table", "header", "folders"),
    [
        ("rows.csv", "image,mask", ["images", "masks"]),
        ("rows.csv", "Image,MASK", ["images", "masks"]),
        ("rows.csv", "file_name,mask_file_name", ["images", "mask"]),
        ("noisy.csv", "noisy_path,clean_path", ["noisy", "clean"]),
    ],
)
def test_fields_with_the_same_names_get_the_files_of_their_own_folders(
    tmp_path, table, header, folders
):
    names = [f"{folder}/1.png" for folder in folders]
    tree(tmp_path, names)
    (row,) = read(saved(tmp_path / table, f"{header}\n1.png,1.png\n"), format="media")
    assert list(row.values()) == [file("1.png", name) for name in names]


def test_two_fields_may_share_a_folder_but_the_same_files_get_a_warning(tmp_path):
    tree(tmp_path, ["images/1.png", "images/2.png", "truth/1.png"])
    (row,) = read(saved(tmp_path / "a.csv", "image,other\n1.png,2.png\n"), format="media")
    assert row["other"] == file("2.png", "images/2.png")
    with pytest.warns(UserWarning, match="'image' and 'gt' name the same files"):
        read(saved(tmp_path / "a.csv", "image,gt\n2.png,\n1.png,1.png\n"), format="media")


def test_a_missing_mask_is_a_bad_row_and_files_that_are_all_missing_are_told(tmp_path):
    tree(tmp_path, ["images/1.png", "images/2.png", "Masks/1.png"])
    with pytest.raises(InputError, match=r"line 3: there is no file .*Masks/2\.png"):
        read(saved(tmp_path / "a.csv", "image,mask\n1.png,1.png\n2.png,2.png\n"), format="media")
    with pytest.warns(UserWarning, match=r"'depth' stays text, as its files, such as 'd/1\.png'"):
        (row,) = read(saved(tmp_path / "a.csv", "image,depth\n1.png,d/1.png\n"), format="media")
    assert row["depth"] == "d/1.png"


@pytest.mark.parametrize("ending", [".png", ""])
def test_names_that_fit_two_subfolders_are_refused_unless_one_fits_better(tmp_path, ending):
    tree(tmp_path, ["images/a.png", "images/b.png", "train/a.png", "a.png"])
    table = saved(tmp_path / "train.csv", f"n,file_name\n1,a{ending}\n2,b{ending}\n")
    assert read(table, format="media")[0]["image"] == file("a.png", "images/a.png")
    tree(tmp_path, ["train/b.png"])
    with pytest.raises(InputError, match="several folders, 'train', 'images'"):
        read(table, format="media")
    tree(tmp_path, ["b.png"])
    assert read(table, format="media")[0]["image"] == file("a.png", "a.png")


def test_of_several_clips_the_one_called_audio_is_timed_or_the_choice_is_told(tmp_path):
    saved(tmp_path / "short.wav", wav(0.5))
    saved(tmp_path / "long.wav", wav(2))

    def duration(name):
        table = write_jsonl(tmp_path / "a.jsonl", [{"voice": "short.wav", name: "long.wav"}])
        return read(table, format="media")[0]["duration"]

    assert duration("audio") == duration("audio_path") == 2
    with pytest.warns(UserWarning, match="'duration' is that of 'voice'"):
        assert duration("speech") == 0.5
