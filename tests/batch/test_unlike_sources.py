"""Mixes whose sources lack some columns or all samples, and fields that are named in a budget."""

import pyarrow as pa
import pytest

import shardfmt
from shardfmt import Budget, Mix, Pack, Pad, UsageError
from tests.support import loader, plain, write


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [{"q": "a" * n, "d": ["b", "cc"][:n], "r": "x" * 9, "score": n / 2} for n in (1, 2, 3)]
    options = {"tokenizer": "bytes", "text_field": ["q", "d", "r"], "workers": 1}
    return shardfmt.convert(pa.Table.from_pylist(rows), tmp_path_factory.mktemp("data"), **options)


def rows_of(source, **options):
    return [plain(batch) for batch in loader(source, **{"batch_size": 1} | options)]


@pytest.mark.parametrize("layout", [Pad(), Pad(column="q"), Pack(4, column="q")])
@pytest.mark.parametrize("batch_size", [1, Budget(16)])
def test_an_empty_source_decides_no_keys(data, tmp_path, layout, batch_size):
    batch_size = 2 if isinstance(layout, Pack) and batch_size != 1 else batch_size
    empty = write(tmp_path, [])
    options = {"layout": layout, "columns": ["score"], "batch_size": batch_size}
    expected = rows_of(Mix({data: 1}), **options)
    assert rows_of(Mix({data: 1, empty: 0}), **options) == expected != []
    assert rows_of(Mix({empty: 0, data: 1}), **options) == expected
    assert loader(Mix({empty: 0, data: 1}), **options).dataset.plan()["sources"][0]["rows"] == 0
    with pytest.raises(UsageError, match="has a weight, but gives no rows"):
        loader(Mix({data: 1, empty: 1}), **options)


@pytest.mark.parametrize("layout", [Pad(), Pad(column=["input_ids", "other_ids"])])
@pytest.mark.parametrize("order", [1, -1])
def test_a_padded_source_without_images_gives_none(tmp_path, layout, order):
    image = {"bytes": bytes(200_000), "path": "a.jpg"}
    tokens = {"input_ids": [1], "other_ids": [3, 4]}
    seen = write(tmp_path / "seen", [tokens | {"images": [image], "score": 1}])
    text = write(tmp_path / "text", [tokens | {"input_ids": [2]}])
    mix = Mix(dict.fromkeys([seen, text][::order], 1))
    (batch,) = rows_of(mix, layout=layout, columns=["images"], batch_size=2)
    found = sorted(zip(batch["input_ids"], batch["images"], strict=True))
    assert found == [([1], [image]), ([2], None)]
    with pytest.raises(UsageError, match="Make them agree"):  # A tensor cannot hold None.
        loader(mix, layout=layout, columns=["score"], batch_size=2)


def test_a_budget_takes_a_fields_name_and_messages_name_the_right_option(data):
    (batch,) = rows_of(data, layout=Pad(), batch_size=Budget(12, column="q"))
    assert len(batch["r_input_ids"]) == 3
    with pytest.raises(UsageError, match="has several columns of tokens"):
        loader(data, batch_size=Budget(99))
    with pytest.raises(
        UsageError, match="As a target or in a dict of lengths, name one of 'q_ids'"
    ):
        loader(data, batch_size=1, layout=Pad(target="answer"))
