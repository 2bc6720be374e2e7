"""The picture of the batches and the chart of a mix show what a loader gives."""

import numpy as np
import pytest

from shardfmt import Budget, Pack, Pad
from shardfmt.cli.stream_options import StreamOptions
from shardfmt.report.page import RunPart
from tests.report.reporting import chats, convert
from tests.support import loader, write, write_tokens


def run_of(*folders, **options):
    stream = StreamOptions(list(map(str, folders)), **options)
    return RunPart.of(*stream.open(), [], stream.by)


def flags(stretches, width):
    found = np.zeros(width, bool)
    for start, length in stretches:
        found[start : start + length] = True
    return found.tolist()


def drawn_and_loaded(run, data, **options):
    """Each tensor of the picture, with the batch that a loader gives that rank in that step."""
    for rank in range(run.ranks):
        batches = list(loader(data, rank=rank, world_size=run.ranks, shuffle=True, **options))
        assert [step.number for step in run.steps] == [0, 1, len(batches) - 1]
        for step in run.steps:
            yield from ((tensor, batches[step.number]) for tensor in step.batches[rank])


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    sizes = np.random.default_rng(0).integers(1, 60, (230, 2))
    return chats(tmp_path_factory.mktemp("talks") / "data", [("q" * a, "a" * b) for a, b in sizes])


@pytest.mark.parametrize("balance", [False, True])
def test_packed_rows_are_the_loaders(talks, balance):
    run = run_of(talks, world_size=3, batch_size=10, seq_len=300, tail="fill", balance=balance)
    layout, filler = Pack(300, with_index=True, balance=balance), 0
    for tensor, batch in drawn_and_loaded(run, talks, batch_size=10, layout=layout, tail="fill"):
        assert tensor.shape == batch["input_ids"].shape
        assert [row.number for row in tensor.rows] == [0, 1, 2, 3, 4, 5, 8, 9]
        for row in tensor.rows:
            samples = np.full(300, -1)
            for piece in row.pieces:
                samples[piece.start :][: piece.length] = int(piece.title.split()[1].strip(":"))
            assert samples.tolist() == batch["__index__"][row.number].tolist()
            assert flags(row.labelled, 300) == (batch["labels"][row.number] != -100).tolist()
            assert row.is_filler == (samples == -1).all()
            filler += row.is_filler
    assert filler


@pytest.mark.parametrize("size", [{"batch_size": 11}, {"budget": 1200}], ids=str)
def test_padded_rows_are_the_loaders(talks, size):
    run = run_of(talks, world_size=2, pad=True, **size)
    batch_size = size.get("batch_size") or Budget(1200)
    for tensor, batch in drawn_and_loaded(run, talks, batch_size=batch_size, layout=Pad()):
        assert tensor.shape == batch["input_ids"].shape
        for row in (row for row in tensor.rows if not row.is_filler):
            tokens = flags([(each.start, each.length) for each in row.pieces], tensor.width)
            assert tokens == (batch["attention_mask"][row.number] == 1).tolist()
            labelled = (batch["labels"][row.number] != -100).tolist()
            assert flags(row.labelled, tensor.width) == labelled


def test_whole_samples_are_the_loaders(tmp_path):
    write(tmp_path, ({"n": n} for n in range(23)))
    run = run_of(tmp_path, world_size=2, batch_size=3)
    for tensor, batch in drawn_and_loaded(run, tmp_path, batch_size=3):
        names = ["Sample -1" if row.is_filler else row.pieces[0].title for row in tensor.rows]
        assert names == [f"Sample {index}" for index in batch["__index__"]]


@pytest.mark.parametrize(("samples", "steps"), [(37, [0, 1, 8, 9]), (39, [0, 1, 9])])
def test_the_picture_has_the_step_with_the_filler(tmp_path, samples, steps):
    write(tmp_path, ({"n": n} for n in range(samples)))
    run = run_of(tmp_path, world_size=2, batch_size=2)
    assert [step.number for step in run.steps] == steps
    rows = [row for step in run.steps for [tensor] in step.batches for row in tensor.rows]
    assert sum(row.is_filler for row in rows) == 1


def lengths(tensor):
    (row,) = tensor.rows
    return [piece.length for piece in row.pieces], sum(length for _, length in row.labelled)


def test_each_column_of_tokens_is_drawn_by_itself(tmp_path):
    record = {"query": "abc", "target": "d", "documents": ["e", "fghi"]}

    def tensors(*names):
        data = convert(tmp_path / names[1], [record], text_field=list(names))
        run = run_of(data, batch_size=1, pad=True, seq_len=8)
        return {tensor.key: lengths(tensor) for tensor in run.steps[0].batches[0]}

    assert tensors("query", "target") == {"input_ids": ([4], 0), "labels": ([2], 2)}
    assert tensors("query", "documents") == {
        "query_input_ids": ([4], 0),
        "documents_input_ids": ([2, 5], 0),
    }


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([-100, 5, 6], [([3], 2)]), ([5, 6], [([3], 0), ([2], 2)]), (1, [([3], 0)])],
)
def test_stored_labels_lie_on_the_tokens_only_if_they_pair(tmp_path, labels, expected):
    write(tmp_path, [{"input_ids": [1, 2, 3], "labels": labels}])
    run = run_of(tmp_path, batch_size=1, pad=True, seq_len=4)
    assert list(map(lengths, run.steps[0].batches[0])) == expected


def test_the_picture_stays_small_however_fine_the_rows_and_large_the_cluster(tmp_path):
    write(tmp_path, [{"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 0, 1]}] * 2048)
    run = run_of(tmp_path, world_size=512, batch_size=1, seq_len=8192)
    assert len(run.steps[0].batches) == 8
    (row,) = run.steps[0].batches[0][0].rows
    assert len(row.pieces) <= 128 and sum(piece.length for piece in row.pieces) == 8192
    assert len(row.labelled) <= 128 and sum(length for _, length in row.labelled) == 2048


def test_fewer_rows_are_read_where_each_holds_many_samples(tmp_path):
    write(tmp_path, [{"input_ids": [1]}] * 3000)
    run = run_of(tmp_path, batch_size=10, seq_len=100)
    assert [row.number for row in run.steps[0].batches[0][0].rows] == [0, 1, 9]


@pytest.fixture
def sources(tmp_path):
    for name in "ab":
        write_tokens(tmp_path / name, [8] * 1000)
    return tmp_path / "a", tmp_path / "b"


def test_a_mixs_shares_follow_its_schedule_and_its_caps(sources):
    mix = {"weight": [3, 1], "schedule": ["2000=1,1"], "max_repeats": [2, float("inf")]}
    shares = run_of(*sources, world_size=2, batch_size=5, seq_len=8, steps=400, **mix).shares
    assert shares.stage_starts == [200]
    by_step = np.repeat(
        *zip(*((each.shares[0], each.steps) for each in shares.periods), strict=True)
    )
    assert by_step == pytest.approx([0.75] * 200 + [0.5] * 100 + [0] * 100, abs=0.02)


def test_an_epoch_of_a_mix_has_its_weights_throughout(sources):
    run = run_of(*sources, batch_size=8, weight=[1, 4])
    assert [each.shares for each in run.shares.periods] == [pytest.approx([0.2, 0.8])]
    rows = [row for step in run.steps for row in step.batches[0][0].rows]
    assert {row.source for row in rows} == {0, 1}
    assert all(row.pieces[0].title.endswith(str(sources[row.source])) for row in rows)
