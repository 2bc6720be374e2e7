"""The parts of the benchmark suite that need no peers."""

import argparse
import gzip
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from benchmarks import arguments, jobs, packer, peers_venv, texts, verify
from benchmarks.columns import TOKENS, token_arrays
from benchmarks.contenders import OURS, ours
from benchmarks.harness import BenchmarkError
from benchmarks.sections.shuffle import shares
from benchmarks.suite import chart, probes, synthetic, trials
from benchmarks.suite.results import Bar, Result, markdown
from benchmarks.suite.sessions import Sessions
from benchmarks.task import Task


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    samples = [random.integers(1, 500, size, np.uint16) for size in [5000, *range(1, 700)]]
    table = pa.table({TOKENS: samples})
    pq.write_table(table, folder / "corpus.parquet")
    ours.write([table], str(folder / "ours"), compress=True)
    return table, Task(str(folder / "ours"), "uint16", 0), str(folder / "corpus.parquet")


@pytest.mark.parametrize("job", ["batches", "samples", "groups"])
def test_every_job_adds_up_to_the_corpus(corpus, job):
    table, task, _ = corpus
    found = trials.tally("ours", job, asdict(task))["tally"]
    assert found == asdict(verify.tally_samples(token_arrays(table)))


def test_the_peers_packer_adds_up_to_the_corpus_unless_a_sample_is_changed(corpus):
    table, task, _ = corpus
    samples = token_arrays(table)
    expected = verify.tally_samples(samples)
    assert verify.tally_batches(packer.pack(samples, task), task.pad_id)[0] == expected
    samples[9] = samples[9][::-1]
    assert verify.tally_batches(packer.pack(samples, task), task.pad_id)[0] != expected


def test_the_peers_batches_cross_from_a_worker_unchanged(corpus):
    table, task, _ = corpus
    peer = SimpleNamespace(samples=lambda _: iter(token_arrays(table)))
    batches = jobs.epoch(peer, "batches", replace(task, workers=1))
    assert verify.tally_batches(batches, 0)[0] == verify.tally_samples(token_arrays(table))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "mine.jsonl has no text"),
        (b'{"text": "a"}\n\n{"text":', "mine.jsonl, line 3 is no JSON"),
        (b'{"body": "a"}', 'mine.jsonl, line 1 needs a field "text"'),
        (b"[1]", 'mine.jsonl, line 1 needs a field "text"'),
        (gzip.compress(b'{"text": "a"}', mtime=0), "uncompressed"),
    ],
)
def test_a_bad_file_of_texts_is_refused_with_its_name_and_line(tmp_path, content, message):
    (tmp_path / "mine.jsonl").write_bytes(content)
    with pytest.raises(BenchmarkError, match=message):
        texts.check(tmp_path / "mine.jsonl")


def test_an_unwritable_output_and_a_python_without_the_peers_are_refused(tmp_path):
    assert arguments.output(str(tmp_path / "chart.svg")) == tmp_path / "chart.svg"
    for path in (tmp_path, tmp_path / "missing" / "chart.svg"):
        with pytest.raises(argparse.ArgumentTypeError, match="cannot write"):
            arguments.output(str(path))
    with pytest.raises(BenchmarkError, match="lacks some peers"):
        peers_venv.check(sys.executable)


def test_a_concat_epoch_that_lacks_tokens_is_refused(corpus):
    _, task, parquet = corpus
    trials.check_concat("ours", asdict(task), parquet)
    with pytest.raises(ValueError, match="missing"):
        trials.check_concat("ours", asdict(replace(task, ranks=2)), parquet)


def test_a_part_of_an_epoch_is_scaled_up_and_its_start_counts_once(monkeypatch):
    clock = [0.0]

    def epoch(library, job, task):
        clock[0] += 50
        for _ in range(1000):
            clock[0] += 1
            yield None

    monkeypatch.setattr(trials.jobs, "epoch", epoch)
    monkeypatch.setattr(trials, "cpu_seconds", lambda: clock[0])
    task = asdict(Task("", "uint16", 0))
    assert trials.epoch_seconds("ours", "samples", task, "cpu", 0, 0, items=1000) == 1050
    assert clock[0] < 100


def test_a_perfect_shuffle_scores_one_and_a_sorted_order_one_class_a_rank():
    samples = 256 * 400
    perfect = np.random.default_rng(0).permutation(samples).reshape(8, 1, -1)
    assert shares(perfect.tolist(), samples) == pytest.approx([1], abs=0.005)
    in_order = np.arange(samples).reshape(8, 1, -1)
    assert shares(in_order.tolist(), samples) == pytest.approx([8 / 92.37], abs=0.001)
    with pytest.raises(BenchmarkError, match="twice"):
        shares([in_order[0].tolist()] * 8, samples)


def test_synthetic_metadata_is_planned_by_the_real_loader_in_a_session(tmp_path):
    synthetic.write(tmp_path / "data", np.array([512]), samples=40_000, shard_size=2**23)
    assert len(shardfmt.open(tmp_path / "data")) == 40_000
    assert synthetic.shards_in(tmp_path / "data") == 5
    task = asdict(Task(str(tmp_path / "data"), "uint16", 0, ranks=10))
    assert probes.batches_by_rank(task) == [126] * 10  # A window may end in a part-filled row.
    with Sessions(sys.executable) as sessions:
        for layout, batches in [("best-fit", 126), ("plain", 125)]:
            with sessions.open(OURS) as session:
                found, megabytes = session.watch("probes.first_plan", task=task, layout=layout)
            assert found["batches"] == batches
            assert found["requests"] >= 2 and megabytes > 0
        with (
            pytest.raises(BenchmarkError, match="holds no dataset"),
            sessions.open(OURS) as session,
        ):
            session.call("probes.read_epochs", task=task | {"location": str(tmp_path)}, epochs=1)


def test_the_report_and_the_chart_show_a_loss():
    result = Result("Speed")
    result.compare(Bar.of("Fast <work>", "MDS", [30, 40, 20], [10, 10, 10], target=3))
    result.compare(Bar.of("Slow work", "LitData", [1, 1, 1], [2, 2, 4], target=1))
    report = markdown({"speed": result})
    assert "| Fast <work> | 3x (2x to 4x) over MDS | 3x | met |" in report
    assert "| Slow work | 0.500x (0.250x to 0.500x) over LitData | 1x | **missed** |" in report
    _, win, loss = ElementTree.fromstring(chart.svg(result.bars)).findall("{*}rect")
    assert float(loss.get("x")) + float(loss.get("width")) == pytest.approx(float(win.get("x")))
    assert win.get("fill") != loss.get("fill")
