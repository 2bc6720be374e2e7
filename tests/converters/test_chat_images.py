"""Chats with images, through the templates of real vision models."""

import base64
import functools
import warnings

import pyarrow as pa
import pytest

import shardfmt
from shardfmt.errors import RecordError
from shardfmt.format.from_python import from_records
from tests.converters.chatting import chat, load, reference, trained, turn
from tests.converters.test_real_templates import FOLDER, tokenizer_for
from tests.support import write_jsonl

BARE = {"type": "image"}
CAT, DOG = b"\x89PNG cat", b"\xff\xd8 dog"


@functools.cache
def real(name):
    return tokenizer_for((FOLDER / f"{name}.jinja").read_text("utf-8"))


def digits(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/png;base64,{digits(data)}"


def text(words):
    return {"type": "text", "text": words}


def looking_at(first, second):
    return chat([first, text("What?")], [text("A cat")], [text("And?"), second], [text("A dog")])


def held(*images):
    return [{"bytes": image, "path": None} for image in images]


def tokenise(template, records, **options):
    """The samples, and what was found."""
    loaded, found = load(tokenizer=real(template), **options or {"chat_field": "messages"}), set()
    samples = loaded.apply(from_records(records), records, lambda each, _: found.add(each.what))
    return samples.to_pylist(), found


SPELLINGS = [
    lambda data: {"type": "image_url", "image_url": {"url": url(data), "detail": "low"}},
    lambda data: {"type": "image_url", "image_url": url(data)},
    lambda data: {"type": "input_image", "image_url": url(data)},
    lambda data: {"type": "image", "url": url(data), "text": ""},
    lambda data: {"type": "image", "base64": digits(data)},
    lambda data: {"type": "image", "source": {"type": "base64", "data": digits(data)}},
    lambda data: {"image": url(data)},
]


@pytest.mark.parametrize("template", ["gemma3", "qwen2_5_vl", "llava_next", "idefics3"])
def test_every_spelling_gets_the_templates_placeholder_and_keeps_its_images_in_order(template):
    records = [{"messages": looking_at(spell(CAT), spell(DOG))} for spell in SPELLINGS]
    records.append({"messages": looking_at(BARE, BARE), "images": [url(CAT), url(DOG)]})
    samples, found = tokenise(template, records)
    assert not found
    for sample in samples:
        assert sample["input_ids"] == reference(real(template), looking_at(BARE, BARE))
        assert sample["images"] == held(CAT, DOG)
        first, second = trained(real(template), sample)
        assert "A cat" in first and "A dog" in second and "image" not in first + second


def test_images_beside_the_turns_stay_as_they_are_unless_their_parts_reorder_them():
    record = {"messages": looking_at(BARE, BARE), "images": ["cat.png", "dog.jpg"]}
    [sample], found = tokenise("gemma3", [record])
    assert sample["images"] == ["cat.png", "dog.jpg"] and not found
    swapped = looking_at(BARE | {"index": 1}, BARE | {"index": 0})
    [sample], found = tokenise("gemma3", [{"messages": swapped, "images": [DOG, CAT]}])
    assert sample["images"] == held(CAT, DOG) and not found
    mixed = looking_at(BARE | {"path": "cat.png"}, BARE)
    [sample], found = tokenise("gemma3", [{"messages": mixed, "image": DOG}])
    assert sample["images"] == [{"bytes": None, "path": "cat.png"}, *held(DOG)]
    assert found == {"with an image that is stored only as its path or URL"}


def test_a_null_image_in_a_text_part_gets_no_placeholder():
    turns = chat([BARE | {"image": url(CAT), "text": None}, text("What?") | {"image": None}], "So")
    [sample], _ = tokenise("qwen2_5_vl", [{"messages": turns}])
    assert real("qwen2_5_vl").decode(sample["input_ids"]).count("<|image_pad|>") == 1


@pytest.mark.parametrize(
    ("template", "turns", "images", "said"),
    [
        ("gemma3", looking_at(BARE, BARE), [CAT], "a part that is not text"),
        ("gemma3", chat([{"type": "audio", "audio": "a.wav"}], "Hm"), None, "that is not text"),
        ("gemma3", looking_at(BARE, BARE), [CAT, DOG, CAT], "no part of a turn stands for"),
        ("gemma3", chat("What?", "A cat"), [CAT], "no part of a turn stands for"),
        ("gemma3", chat("<image>\nWhat?", "A cat"), [CAT], None),
        ("glm4moe", looking_at(BARE, BARE), [CAT, DOG], "writes no placeholder"),
        ("glm5_3", looking_at(BARE, BARE), [CAT, DOG], "writes no placeholder"),
        ("llava_next", chat("Draw", [text("So"), BARE]), [CAT], "writes no placeholder"),
    ],
)
def test_an_image_without_a_placeholder_or_the_reverse_is_counted(template, turns, images, said):
    [sample], found = tokenise(template, [{"messages": turns, "images": images}])
    assert sample["images"] == images
    about_images = [what for what in found if "image" in what]
    assert [said in what for what in about_images] == ([True] if said else [])


def test_a_damaged_image_is_a_bad_row():
    records = [{"messages": chat([BARE | {"url": url(CAT) + end}], "So")} for end in ("", "?")]
    with pytest.raises(RecordError, match="'messages' has an image that is not valid") as caught:
        tokenise("gemma3", records)
    assert caught.value.row == 1


def test_completions_share_their_prompts_images_and_keep_their_own():
    record = {
        "prompt": chat([SPELLINGS[0](CAT), text("Draw")]),
        "chosen": [turn("assistant", [SPELLINGS[0](DOG)])],
        "rejected": "No",
    }
    fields = {"prompt_field": "prompt", "completion_field": ["chosen", "rejected"]}
    [sample], found = tokenise("gemma3", [record], **fields)
    assert (sample["images"], sample["chosen_images"]) == (held(CAT), held(DOG))
    assert "rejected_images" not in sample and not found


def test_a_conversion_stores_the_images_or_warns_that_columns_leaves_them_out(tmp_path):
    records = [
        {"messages": looking_at(SPELLINGS[0](CAT), SPELLINGS[0](DOG)), "n": 0},
        {"messages": chat([text("Hi")], [text("Hello")]), "n": 1},
    ]
    options = {"tokenizer": real("gemma3"), "chat_field": "messages", "workers": 1}
    sources = write_jsonl(tmp_path / "a.jsonl", records), pa.Table.from_pylist(records)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for number, source in enumerate(sources):
            data = shardfmt.convert(source, tmp_path / str(number), columns=["images"], **options)
            assert [sample["images"] for sample in data] == [held(CAT, DOG), None]
    with pytest.warns(UserWarning, match="1 sample with an image that --columns .* leaves out"):
        shardfmt.convert(sources[0], tmp_path / "without", columns=["n"], **options)
