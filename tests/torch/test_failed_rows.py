"""A row on which `transform` raises is named, or becomes filler."""

import traceback
from functools import partial

import numpy as np
import pytest
from torch.utils.data import DataLoader

from shardfmt import Mix, Pack, Pad, StreamingDataset, UsageError
from tests.support import loader, plain, write, write_tokens

pytestmark = pytest.mark.usefixtures("no_leaked_threads")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = ({"n": n, "image": {"bytes": b"x", "path": f"cat/{n}.jpg"}} for n in range(48))
    return write(tmp_path_factory.mktemp("data"), records)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """The tokens count up from 1, so sample 2 has 5 to 12."""
    return write_tokens(tmp_path_factory.mktemp("tokens"), [2, 2, 8, 3, 3, 2, 4, 4])


def failing_on(damaged, row):
    row.pop("image").clear()  # Filler must not be made from what a transform has left of a row.
    if row["n"] in damaged:
        raise ValueError("damaged")
    return row


def forgiving(data, damaged, **options):
    return loader(data, transform=partial(failing_on, damaged), on_error="filler", **options)


def marks(batches):
    pairs = (zip(batch["n"], batch["__index__"], strict=True) for batch in plain(list(batches)))
    return [pair for batch in pairs for pair in batch]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("k"), OSError(5, "bad"), OSError()])
def test_an_error_keeps_its_type_and_names_the_sample(data, workers, error):
    def transform(row):
        if row["n"] == 7:
            raise type(error)(*error.args)
        return row

    with pytest.raises(type(error)) as caught:
        list(loader(data, batch_size=4, shuffle=True, transform=transform, num_workers=workers))
    shown = "".join(traceback.format_exception(caught.value))
    assert f"transform failed on sample 7 of {data._reader.store.location} ('cat/7.jpg')" in shown
    if isinstance(error, ValueError):
        assert "sample 7" in str(caught.value)
    elif error.args and not workers:
        assert caught.value.args == error.args


def refusing_token_9(row):
    if 9 in row["input_ids"]:
        raise ValueError
    return row


@pytest.mark.parametrize(("layout", "named"), [(Pad(), "sample 2 "), (Pack(28), "samples .*2")])
def test_a_row_of_tokens_is_named_without_an_index(tokens, layout, named):
    dataset = StreamingDataset(tokens, batch_size=4, layout=layout, transform=refusing_token_9)
    for rows in (dataset, dataset.as_map()):
        with pytest.raises(ValueError, match=f"transform failed on {named}"):
            list(DataLoader(rows, batch_size=4))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_failed_row_becomes_logged_and_counted_filler_on_any_workers(data, caplog, batch_size):
    damaged, found = {0, 8, 9, 10, 11, 47}, []
    for workers in (0, 2):
        caplog.clear()
        batches = forgiving(data, damaged, batch_size=batch_size, num_workers=workers)
        found.append(marks(batches))
        assert batches.stats()["transform_errors"] == len(caplog.messages) == 6
        assert "sample 8 of" in caplog.messages[1] and "ValueError('damaged')" in caplog.text
    assert [index for _, index in found[0]] == [-1 if n in damaged else n for n in range(48)]
    assert damaged.isdisjoint(n for n, _ in found[0])
    dataset = batches.dataset
    found += [marks(DataLoader(rows, batch_size)) for rows in (dataset, dataset.as_map())]
    assert found[1:] == found[:1] * 3


@pytest.mark.parametrize("batch_size", [1, 8, 48])
def test_a_run_of_errors_raises_whatever_the_batch_size(data, batch_size):
    assert len(marks(forgiving(data, range(8, 23), batch_size=batch_size))) == 48
    for damaged in (range(8, 24), range(48)):
        with pytest.raises(ValueError, match=r"damaged\n.* sample \d+ .* too many for on_error"):
            list(forgiving(data, damaged, batch_size=batch_size))


def test_filler_that_copies_a_damaged_sample_is_neither_counted_nor_a_run(data):
    batches = forgiving(data, {47}, batch_size=47, tail="fill")
    assert [index for _, index in marks(batches)] == [*range(47)] + [-1] * 47
    assert batches.stats()["transform_errors"] == 1


def test_a_mix_marks_the_source_too(data):
    mix = Mix({data: 1, data._reader.store.location: 1})
    batches = plain(list(forgiving(mix, {5}, batch_size=8)))
    assert sum(batch["__source__"].count(-1) for batch in batches) == 2


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", [Pad, partial(Pack, 8)])
def test_a_failed_row_of_tokens_is_the_layouts_own_filler(tokens, kind, batch_size):
    layout = kind(keys=["input_ids", "labels"], pad_id=99, with_index=True)
    options = {"batch_size": batch_size, "layout": layout}
    whole = loader(tokens, **options)
    mended = loader(tokens, transform=refusing_token_9, on_error="filler", **options)
    for expected, batch in zip(whole, mended, strict=True):
        failed = (expected["input_ids"] == 9).any(1)
        assert (batch["labels"][failed] == -100).all() and (batch["__index__"][failed] == -1).all()
        assert (batch["input_ids"][failed] == 99).all()
        if not failed.all():
            assert all(np.array_equal(batch[k][~failed], expected[k][~failed]) for k in expected)
    assert mended.stats()["transform_errors"] == 1


def test_mistakes_are_not_forgiven(data):
    with pytest.raises(UsageError, match="on_error must be one of 'raise', 'filler'"):
        loader(data, batch_size=4, on_error="skip")
    with pytest.raises(UsageError, match="returned None"):
        list(loader(data, batch_size=4, transform=lambda row: None, on_error="filler"))


@pytest.mark.parametrize("keeps_index", [False, True])
def test_the_log_says_if_the_transform_leaves_filler_unmarked(data, caplog, keeps_index):
    def transform(row):
        row = failing_on({3}, row)
        return row if keeps_index else (row["n"], 0)

    list(loader(data, batch_size=48, transform=transform, on_error="filler"))
    assert "sample 3" in caplog.text
    assert ("keeps '__index__'" in caplog.text) != keeps_index
