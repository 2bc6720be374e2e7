"""What a report says of a dataset: its facts, charts and samples."""

import base64
import datetime
import decimal
import re
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfmt
from shardfmt.report import survey, values
from shardfmt.report.histograms import histogram
from tests.converters.chat_styles import small_tokenizer
from tests.report.reporting import chart, chats, command, convert, fields, part, png, wav
from tests.support import ROOT, write, write_tokens

GOLDEN = ROOT / "tests/golden"


def test_a_small_datasets_figures_are_exact(tmp_path):
    records = [
        {"n": n, "text": "é" * n, "lang": "en" if n % 4 else "de", "meta": {"x": n / 2}}
        | {"rare": None if n % 5 else 7}
        for n in range(1, 101)
    ]
    write(tmp_path, records)
    found = part(tmp_path)
    assert found.surveyed == 100
    assert {c.name: c.null_share for c in found.columns if c.null_share} == {"rare": 0.8}
    for name in "n", "text":
        figures = chart(found, name).histogram.figures
        assert (figures["min"], figures["mean"], figures["max"]) == ("1", "50.5", "100")
    assert chart(found, "meta.x").histogram.figures["max"] == "50"
    assert [(b.label, b.share) for b in chart(found, "lang").classes] == [
        ("en", 0.75),
        ("de", 0.25),
    ]
    assert chart(found, "rare").constant == "7"


def test_estimates_do_not_lean_towards_small_samples(tmp_path, monkeypatch):
    """The short half of the samples fills a few blocks, and the long half fills many."""
    monkeypatch.setattr(survey, "_READ_WHOLE", 0)
    records = ({"text": "x" * n, "long": n > 50} for n in [50] * 3000 + [6000] * 3000)
    write(tmp_path, records)
    found = part(tmp_path)
    assert found.surveyed < 5000
    assert [bar.share for bar in chart(found, "long").classes] == pytest.approx([0.5] * 2, abs=0.03)


def test_the_lengths_of_tokens_come_from_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_READ_WHOLE", 0)
    monkeypatch.setattr(survey, "_DRAWS", 2)
    write_tokens(tmp_path, [500] * 700 + [1, 9000] + [500] * 700)
    found = part(tmp_path, shown=0)
    figures = chart(found, "input_ids").histogram.figures
    assert found.surveyed < 200 and (figures["min"], figures["max"]) == ("1", "9000")


@given(
    st.one_of(
        st.lists(st.floats(), min_size=1),
        st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
        st.lists(st.integers(0, 5000), min_size=1),
    )
)
@pytest.mark.filterwarnings("error")
def test_every_finite_number_is_in_a_bar(numbers):
    numbers = np.array(numbers)
    found = histogram(numbers, np.ones(len(numbers)))
    assert found.not_finite == pytest.approx(1 - np.isfinite(numbers).mean())
    varies = len(set(numbers[np.isfinite(numbers)].astype(float))) > 1
    assert sum(bar.share for bar in found.bars) == pytest.approx(float(varies))


@given(st.lists(st.integers(0, 5000), min_size=2, unique=True))
def test_a_bar_holds_the_whole_numbers_that_its_label_names(numbers):
    for bar in histogram(np.array(numbers), np.ones(len(numbers))).bars:
        ends = [int(each) for each in bar.label.split(" to ")]
        inside = sum(ends[0] <= number <= ends[-1] for number in numbers)
        assert bar.share == pytest.approx(inside / len(numbers))


def test_the_seed_decides_the_draw_and_so_every_byte(tmp_path):
    data = write(tmp_path / "data", ({"n": n} for n in range(500)))
    pages = []
    for seed in 1, 1, 2:
        assert command(tmp_path / "data", "-o", tmp_path / "new/a.html", "--seed", seed) == 0
        pages.append((tmp_path / "new/a.html").read_text("utf-8"))
    drawn = [set(re.findall(r'data-index="(\d+)"', page)) for page in pages]
    assert pages[0] == pages[1] and drawn[0] != drawn[2] and len(drawn[0]) == 12
    for card in part(tmp_path / "data").cards:
        assert (fields(card)["n"].text, card.id) == (str(card.index), data[card.index]["__id__"])


def test_a_chat_is_decoded_and_a_long_one_keeps_its_end(tmp_path):
    found = part(chats(tmp_path / "chats", [("Hi", "Grüße"), ("x" * 5000, "The end")]))
    short, long = (fields(card)["input_ids"] for card in found.cards)
    assert [text for text, role in short.stretches if role == "trained"] == ["Grüße<|im_end|>"]
    assert "".join(text for text, _ in short.stretches).startswith("<|im_start|>user\nHi")
    assert [role for _, role in long.stretches][:4] == ["plain", "gap", "plain", "trained"]
    assert list(fields(found.cards[0])) == ["input_ids"]
    assert {("Tokeniser", "bytes (258 ids)"), ("Written by", "convert")} <= set(found.making)


def test_tokens_are_numbers_until_their_tokeniser_is_found(tmp_path, capsys):
    small_tokenizer("byte-level").save(file := str(tmp_path / "moved.json"))
    data = convert(tmp_path / "data", [{"text": "hello"}], tokenizer=file, eos_token=0)
    ids = shardfmt.open(data)[0]["input_ids"].tolist()
    (tmp_path / "moved.json").rename(tmp_path / "found.json")
    with pytest.MonkeyPatch.context() as patch:  # Or the name would be looked up on the hub.
        patch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: 1 / 0)
        lost = part(data)
    assert "Pass --tokenizer" in lost.warnings[0]
    assert fields(lost.cards[0])["input_ids"].stretches[0][0].split() == list(map(str, ids))
    found = part(data, tokenizer=str(tmp_path / "found.json"))
    assert "hello" in fields(found.cards[0])["input_ids"].stretches[0][0] and not found.warnings
    assert command(data, "-o", tmp_path / "a.html", "--tokenizer", "bytes") == 1
    assert "another vocabulary" in capsys.readouterr().err


@pytest.mark.parametrize("side", [8, 100], ids=["in the blocks", "stored apart"])
def test_media_are_embedded_until_the_page_is_full(tmp_path, monkeypatch, side):
    image = png(side, side)
    monkeypatch.setattr(values, "_BYTES_IN_ALL", int(3.5 * len(image)))
    data = write(tmp_path, [{"image": image}] * 5 + [{"image": None}])
    assert bool(data._reader.large_columns) == (side == 100)
    found = part(tmp_path)
    shown = [fields(card)["image"] for card in found.cards]
    assert [base64.b64decode(each.url.partition(",")[2]) for each in shown[:3]] == [image] * 3
    assert ["left out" in each.note for each in shown[3:]] == [True, True, False]
    assert found.columns[0].null_share == pytest.approx(1 / 6)


def test_classes_are_shown_by_their_names(tmp_path):
    for number, name in enumerate(["cat", "dog", "dog", "dog"]):
        (folder := tmp_path / "pets" / name).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(png(2, 2 + number))
    shardfmt.convert(tmp_path / "pets", tmp_path / "out", workers=1)
    dataset = part(tmp_path / "out")
    assert [*map(astuple, chart(dataset, "label").classes)] == [("dog", 0.75), ("cat", 0.25)]
    assert {fields(card)["label"].text for card in dataset.cards} == {"0 (cat)", "1 (dog)"}


def test_versions_are_listed_also_if_one_is_lost(tmp_path):
    for number in range(10):
        write(tmp_path, [{"n": number}], append=number > 0, version=f"v{number}")
    (tmp_path / "versions/000005.json").write_text("")
    found = part(tmp_path, version="v0")
    assert [each.label for each in found.versions] == [f"v{n}" for n in (9, 8, 7, 6, 5, 4, 3, 2, 0)]
    assert found.versions[0].contents.startswith("10 samples")
    assert found.versions[5].contents == "missing or damaged"
    assert [each.label for each in found.versions if each.is_shown] == ["v0"]
    assert (found.samples, found.other_versions) == (1, 1)


@pytest.mark.parametrize("whole", [2**23, 0], ids=["read whole", "surveyed"])
@pytest.mark.parametrize("name", ["format-1", "format-2", "streams/large", "streams/chats"])
def test_older_formats_are_reported(tmp_path, monkeypatch, name, whole):
    monkeypatch.setattr(survey, "_READ_WHOLE", whole)
    options = "--batch-size", 2, "--world-size", 2
    assert command(GOLDEN / name, "-o", tmp_path / "a.html", *options) == 0
    data, cards = shardfmt.open(GOLDEN / name), part(GOLDEN / name).cards
    assert len(cards) == min(12, len(data))
    assert [card.id for card in cards] == [data[card.index]["__id__"] for card in cards]


def test_any_value_is_shown_and_columns_may_come_late(tmp_path):
    first = {
        "when": datetime.datetime(2020, 1, 2),
        "price": decimal.Decimal("1.50"),
        "matrix": np.eye(3, dtype="f2"),
        "half": np.float16(0.5),
        "input_ids": [1, None],
        "nothing": None,
        "nan": float("nan"),
        "deep": {"a": {"b": {"c": {"d": {"e": {"f": {"g": 1}}}}}}},
        "many": [{"n": n} for n in range(1000)],
        "blob": b"\x00\xff",
    }
    write(tmp_path / "data", [first])
    write(tmp_path / "data", [{"late": wav(1)}] * 3, append=True)
    assert command(tmp_path / "data", "-o", tmp_path / "a.html") == 0
    found = part(tmp_path / "data")
    old, new = map(fields, found.cards[:2])
    texts = [old[name].text for name in ("when", "price", "input_ids", "blob")]
    assert texts == ["2020-01-02 00:00:00", "1.50", "1, None", r"\x00\xff"]
    assert (old["many"].left_out, old["late"].note, new["late"].element) == (950, "null", "audio")
    assert chart(found, "nan").histogram.not_finite == 1


def test_an_empty_dataset_has_a_page(tmp_path):
    write(tmp_path / "data", [])
    assert command(tmp_path / "data", "-o", tmp_path / "a.html", "--batch-size", 2) == 0
    assert "The dataset has no samples" in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "data.jsonl"], "ends in .html"),
        (["-o", "memory://a.html"], "a local file"),
        (["-o", "a.html", "--seq-len", 8], "--batch-size"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(
    tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.chdir(tmp_path)
    write_tokens("data", [3])
    assert command("data", *options) == 1 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
