"""The parts of the benchmark suite that need no peers."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardfmt
from benchmarks.contenders import BASELINE, NUMPY, OURS, batching, decode, ours
from benchmarks.harness import BenchmarkError, chart, command, internals, peers, trials, verify
from benchmarks.harness.bench import in_turn
from benchmarks.harness.columns import TOKENS, token_arrays
from benchmarks.harness.corpus import Corpus, check
from benchmarks.harness.report import Ratio, Result, markdown
from benchmarks.harness.sessions import Sessions
from benchmarks.harness.task import Task
from benchmarks.sections import memory, planning
from benchmarks.sections.shuffle import shares


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    samples = [random.integers(1, 500, size, np.uint16) for size in [5000, *range(1, 700)]]
    table = pa.table({TOKENS: samples})
    pq.write_table(table, folder / "corpus.parquet")
    ours.write([table], str(folder / "ours"), compress=True)
    return Corpus(folder, len(samples), verify.tally_samples(samples), "uint16", 0)


@pytest.fixture
def task(corpus):
    return Task(str(corpus.folder / "ours"), corpus.dtype, corpus.pad_id)


def peer_of(samples):
    return SimpleNamespace(samples=lambda _: iter(samples))


@pytest.mark.parametrize("form", ["packed", "padded", "samples", "groups"])
def test_every_form_adds_up_to_the_corpus_unless_a_sample_is_changed(corpus, task, form):
    task, samples = replace(task, form=form), token_arrays(corpus.read())
    assert trials.tally(ours, task)[0] == corpus.tally
    assert trials.tally(peer_of(samples), task)[0] == corpus.tally
    samples[9] = samples[9][::-1]
    assert trials.tally(peer_of(samples), task)[0] != corpus.tally


def test_the_peers_batches_cross_from_a_worker_unchanged(corpus, task):
    peer = peer_of(token_arrays(corpus.read()))
    assert trials.tally(peer, replace(task, workers=1))[0] == corpus.tally


def test_the_peers_padder_gives_the_very_tensors_of_pad(task):
    task = replace(task, form="padded")
    theirs = batching.epoch(peer_of(ours.samples(replace(task, form="samples"))), task)
    for expected, found in zip(ours.padded(task), theirs, strict=True):
        torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ids", "mask", "dtype", "message"),
    [
        ([[5, 0], [6, 7]], [[1, 0], [1, 1]], torch.int32, "not int64"),
        ([[5, 0, 0], [6, 7, 0]], [[1, 0, 0], [1, 1, 0]], torch.int64, "to the longest"),
        ([[0, 5], [6, 7]], [[0, 1], [1, 1]], torch.int64, "on the right"),
        ([[5, 9], [6, 7]], [[1, 0], [1, 1]], torch.int64, "just the padding"),
    ],
)
def test_a_malformed_padded_batch_is_refused(ids, mask, dtype, message):
    batch = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask, dtype=dtype)}
    with pytest.raises(ValueError, match=message):
        verify.tally_padded([batch], pad_id=0, size=2)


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
        check(tmp_path / "mine.jsonl")


@pytest.mark.parametrize(
    ("section", "arguments", "message"),
    [
        (None, "a.jsonl a.jsonl --chart .", "cannot write"),
        (None, "a.jsonl a.jsonl --json missing/out.json", "cannot write"),
        (None, "a.jsonl a.jsonl --baseline .", "not a checkout"),
        (None, "a.jsonl a.jsonl --scale 2", "at most 1"),
        (None, "a.jsonl a.jsonl --repeats 0", "at least 1"),
        (None, "a.jsonl", "pass two files"),
        ("s3", "", "at least one"),
        ("convert", "b.jsonl", "b.jsonl is not a file"),
    ],
)
def test_bad_options_are_refused_at_once(
    tmp_path, monkeypatch, capsys, section, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text('{"text": "a"}')
    with pytest.raises(SystemExit):
        command.parse([*arguments.split(), "--work", "work"], section)
    assert message in capsys.readouterr().err


def test_a_given_python_needs_only_the_peers_that_are_used(tmp_path):
    python = Path(sys.executable)
    assert peers.python_with({"datasets"}, python, tmp_path) == python
    with pytest.raises(BenchmarkError, match="lacks some of datasets, litdata"):
        peers.python_with({"datasets", "litdata"}, python, tmp_path)


def test_a_section_without_peers_runs_from_its_command_to_its_report(tmp_path):
    options = ["--work", tmp_path, "--gigabytes=0.001", "--repeats=1", "--json", tmp_path / "out"]
    program = [sys.executable, "-m", "benchmarks.vectors", *options]
    report = subprocess.check_output(program, cwd=Path(__file__).parents[1], text=True)
    assert "| Speed of writing vectors |" in report and "- shardfmt " in report
    (figures,) = json.loads((tmp_path / "out").read_text())["vectors"]["figures"].values()
    assert len(figures) == 6 and all(each["seconds"][0] > 0 for each in figures.values())
    assert not (tmp_path / "peers").exists()


def test_each_contender_imports_its_own_checkout_with_its_own_settings(tmp_path):
    (tmp_path / "shardfmt").mkdir()
    (tmp_path / "shardfmt" / "__init__.py").write_text("")
    numpy, baseline = (replace(each, module="ours_convert") for each in (NUMPY, BASELINE))
    with Sessions(Path(sys.executable), baseline=tmp_path) as sessions:
        here = Path(__file__).resolve().parents[1]
        for each, checkout in {numpy: here, baseline: tmp_path}.items():
            imported = sessions.call(each, attrgetter("shardfmt.__file__"))
            assert imported == str(checkout / "shardfmt" / "__init__.py")
        with sessions.open(numpy) as session:
            environment = Path(f"/proc/{session.pid}/environ").read_text().split("\0")
        assert "SHARDFMT_KERNEL=numpy" in environment


def test_contenders_take_turns_and_another_goes_first_in_each_repeat():
    calls = []

    def measure(key, repeat):
        calls.append(key)
        return {"place": len(calls)}

    found = in_turn("abc", 2, measure)
    assert "".join(calls) == "abcbca"
    assert found == {"a": {"place": [1, 6]}, "b": {"place": [2, 4]}, "c": {"place": [3, 5]}}


def test_a_concat_epoch_that_lacks_tokens_is_refused(corpus, task):
    trials.check_concat(ours, replace(task, form="concat"), corpus)
    with pytest.raises(ValueError, match="missing"):
        trials.check_concat(ours, replace(task, form="concat", ranks=2), corpus)


def test_the_floor_decodes_every_token(corpus, task):
    assert sum(tokens for _, tokens in decode.packed(task)) == corpus.tally.tokens


def test_a_part_of_an_epoch_is_scaled_up_and_its_start_counts_once(monkeypatch):
    clock = [0.0]

    def epoch(task):
        clock[0] += 50
        for _ in range(1000):
            clock[0] += 1
            yield None

    monkeypatch.setattr(trials, "cpu_seconds", lambda: clock[0])
    library, task = SimpleNamespace(packed=epoch), Task("", "uint16", 0)
    assert trials.epoch_seconds(library, task, "cpu", 0, 0, items=1000) == 1050
    assert clock[0] < 100


def test_a_perfect_shuffle_scores_one_and_a_sorted_order_one_class_a_rank():
    samples = 256 * 400
    perfect = np.random.default_rng(0).permutation(samples).reshape(8, 1, -1)
    assert shares(perfect.tolist(), samples) == pytest.approx([1], abs=0.005)
    in_order = np.arange(samples).reshape(8, 1, -1)
    assert shares(in_order.tolist(), samples) == pytest.approx([8 / 92.37], abs=0.001)
    with pytest.raises(BenchmarkError, match="twice"):
        shares([in_order[0].tolist()] * 8, samples)


def test_a_dataset_without_shards_is_planned_by_the_real_loader_in_a_session(tmp_path):
    folder = tmp_path / "data"
    internals.write_without_shards(folder, np.array([512]), samples=40_000, shard_size=2**23)
    assert len(shardfmt.open(folder)) == 40_000
    assert internals.shards_in(folder) == 5
    task = Task(str(folder), "uint16", 0, ranks=10)
    assert planning.batches_by_rank(ours, task) == [126] * 10  # A window may end in a part row.
    with Sessions(Path(sys.executable)) as sessions:
        for form, batches in [("packed", 126), ("groups", 125)]:
            with sessions.open(OURS) as session:
                found, megabytes = session.watch(planning.first_plan, replace(task, form=form))
            assert found["batches"] == batches
            assert found["requests"] >= 2 and megabytes > 0
        with pytest.raises(BenchmarkError, match="holds no dataset"):
            sessions.call(OURS, memory.read_epochs, replace(task, location=str(tmp_path)), 1)


def test_the_report_and_the_chart_show_a_loss():
    result = Result("Speed")
    result.draw(Ratio.of("Fast <work>", "MDS", [30, 40, 20], [10, 10, 10], target=3))
    result.draw(Ratio.of("Slow", "LitData", [1, 1, 1], [2, 2, 4], target=1))
    result.at_most(Ratio.of("Memory", "before", [3], [2], target=1.2))
    report = markdown({"speed": result})
    assert "| Fast <work> | 3x (2x to 4x) over MDS | at least 3x | met |" in report
    assert "| Slow | 0.500x (0.250x to 0.500x) over LitData | at least 1x | **missed** |" in report
    assert "| Memory | 1.50x over before | at most 1.2x | **missed** |" in report
    _, win, loss = ElementTree.fromstring(chart.svg(result.bars)).findall("{*}rect")
    assert float(loss.get("x")) + float(loss.get("width")) == pytest.approx(float(win.get("x")))
    assert win.get("fill") != loss.get("fill")
