"""The account with which a conversion ends, and its warnings."""

import logging
import warnings

import pyarrow as pa
import pytest

import shardfmt
from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.tokenize import Tokenizing
from tests.support import cli, contents, write_jsonl


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 2000)


@pytest.fixture
def told(caplog):
    """Converts, and gives the account and the warnings."""

    def convert(source, out, **options):
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO):
            warnings.simplefilter("always")
            shardfmt.convert(source, out, **{"workers": 1} | options)
        ours = [each for each in caught if each.category is UserWarning]
        assert {each.filename for each in ours} <= {__file__}
        return caplog.messages, [str(each.message) for each in ours]

    return convert


def test_clean_data_gets_one_line_and_no_warning(tmp_path, told):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}] * 300)
    (line,), said = told(source, tmp_path / "out", tokenizer="bytes")
    assert "300 samples, 1,200 tokens, 1,200 of them trained on (100.0%)" in line and not said
    (line,), said = told(source, tmp_path / "plain")
    assert "token" not in line and not said


def test_all_that_is_left_out_has_a_place_also_in_a_rerun_from_elsewhere(tmp_path, told):
    records = [{"n": n, "text": "a"} for n in range(400)]
    records[250] = records[390] = records[7]
    records[300]["text"] = None
    options = {"filter": lambda r: r["n"] not in (201, 333), "tokenizer": "bytes"}
    options |= {"deduplicate": True, "skip_bad_rows": True}
    for name in ("a", "b"):
        source = write_jsonl(tmp_path / f"{name}.jsonl", records)
        lines, said = told(source, tmp_path / "out", **options)
        assert "395 samples, 790 tokens, 790 of them" in lines[-4] and len(said) == 1
        assert lines[-3:] == [
            f"  without 1 bad row, at {source}, line 301",
            f"  without 2 duplicates, such as {source}, line 251",
            f"  without 2 filtered records, such as {source}, line 202",
        ]


def test_a_manifest_with_an_account_does_not_depend_on_where_the_input_lay(tmp_path):
    for name in ("a", "longer"):
        source = write_jsonl(tmp_path / f"{name}.jsonl", [{"n": n} for n in range(400)])
        shardfmt.convert(source, tmp_path / name, filter=lambda r: r["n"] < 390, workers=1)
    assert contents(tmp_path / "a") == contents(tmp_path / "longer")


@pytest.mark.parametrize(
    ("column", "some", "none"),
    [
        ("labels", [-100, 6, 7], [-100] * 3),
        ("completion_mask", [0, 1, 1], [0] * 3),
        ("assistant_masks", [False, True, True], [False] * 3),
        ("attention_mask", [1, 1, 0], [0] * 3),
    ],
)
def test_stored_labels_give_the_trained_share_and_one_warning(tmp_path, told, column, some, none):
    records = [
        {"n": n, "input_ids": [5, 6, 7], column: none if n % 50 == 49 else some} for n in range(200)
    ]
    source = write_jsonl(tmp_path / "a.jsonl", records + records[:60])
    lines, (warning,) = told(source, tmp_path / "out", deduplicate=True)
    assert "200 samples, 600 tokens, 392 of them trained on (65.3%)" in lines[0]
    assert warning.startswith(f"4 samples without any label, such as {source}, line 50. ")
    _, (warning,) = told(source, tmp_path / "splits", validation=0.5)
    assert warning.startswith("5 samples without any label")


def test_a_null_mask_or_an_empty_sample_takes_no_label_away(tmp_path, told):
    table = pa.table({"input_ids": [[], [1, 2], [3, 4], []], "loss_mask": [[], None, [0, 1], []]})
    (line,), said = told(table, tmp_path / "some")
    assert "4 tokens, 3 of them" in line and not said
    assert not told(table[:1], tmp_path / "none")[1]


def test_labels_of_a_class_give_no_share(tmp_path, told):
    (line,), said = told(pa.table({"input_ids": [[1, 2]], "labels": [0]}), tmp_path)
    assert "2 tokens" in line and "trained" not in line and not said


def test_the_share_covers_all_that_was_appended(tmp_path, told):
    told(pa.table({"input_ids": [[1, 2]], "labels": [[-100, 2]]}), tmp_path)
    (line,), _ = told(pa.table({"input_ids": [[1, 2]], "labels": [[1, 2]]}), tmp_path, append=True)
    assert "4 tokens, 3 of them trained on" in line


def test_a_steps_finding_is_counted_once_for_each_sample_that_is_kept(tmp_path, told, monkeypatch):
    apply = Tokenizing.apply

    def noting(self, samples, originals, note):
        for row, n in enumerate(samples.field("n").to_pylist()):
            if n >= 100:
                note(Finding("with a large n", "Make it smaller."), row)
        return apply(self, samples, originals, note)

    monkeypatch.setattr(Tokenizing, "apply", noting)
    records = [{"n": n, "text": "a" if n % 10 else None} for n in range(300)]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    _, said = told(source, tmp_path / "out", tokenizer="bytes", skip_bad_rows=True)
    assert said[1:] == [f"180 samples with a large n, such as {source}, line 102. Make it smaller."]


def test_a_builders_duplicate_is_named_by_its_id(tmp_path, told):
    class Twice(shardfmt.Builder):
        def generate(self, unit):
            return [{"n": 1}, {"n": 2}, {"n": 2}]

    lines, _ = told(Twice(), tmp_path, deduplicate=True)
    assert lines[1].endswith(f"Twice, the id {shardfmt.open(tmp_path)[1]['__id__']}")


def test_the_command_prints_the_account_as_text(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    source = write_jsonl(tmp_path / "a\x1b%s.jsonl", [{"m": turns}] * 2)
    flags = ["--tokenizer=bytes", "--chat-field=m", "--chat-template=chatml", "--deduplicate"]
    result = cli("convert", source.name, "-o", "out", *flags, cwd=tmp_path)
    assert "1 sample, 66 tokens, 13 of them trained on (19.7%)" in result.stdout
    assert "without 1 duplicate, at a\\u001b%s.jsonl, line 2" in result.stdout and not result.stderr


def test_leaving_out_stored_labels_or_every_record_is_told(tmp_path, told):
    source = write_jsonl(tmp_path / "a.jsonl", [{"tokens": [5, 6], "labels": [-100, 6]}])
    (line,), said = told(source, tmp_path / "whole")
    assert "2 tokens, 1 of them trained on" in line and not said
    _, (said,) = told(source, tmp_path / "tokens", columns=["tokens"])
    assert "1 sample with 'labels', which --columns (columns=) leaves out" in said
    _, (said,) = told(source, tmp_path / "none", filter=lambda record: False)
    assert "is empty, as the filter has kept no record" in said


@pytest.mark.parametrize("fields", ["completion", ["completion", "other"]])
def test_a_map_that_loses_the_masks_is_told(tmp_path, told, fields):
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b", "other": "c"}])
    options = {"tokenizer": "bytes", "prompt_field": "prompt", "completion_field": fields}
    data = shardfmt.convert(source, tmp_path / "masked", **options)

    def tokens_alone(record):
        return {name: record[name] for name in record if name.endswith("_ids")}

    _, said = told(data, tmp_path / "lost", map=tokens_alone)
    assert said and all("loss_mask__', which --map (map=) leaves out" in each for each in said)
    assert not told(data, tmp_path / "kept", map=dict)[1]
    assert not told(data, tmp_path / "gone", map=lambda record: {"n": 1})[1]


def test_labels_may_take_the_place_of_a_mask_in_a_map(tmp_path, told):
    source = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6], "loss_mask": [0, 1]}])
    labelled = {"input_ids": [5, 6], "labels": [-100, 6]}
    assert not told(source, tmp_path / "out", map=lambda record: labelled)[1]


def test_samples_without_tokens_that_join_tokenised_ones_are_told(tmp_path, told):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    tokenised = shardfmt.convert(source, tmp_path / "tokens", tokenizer="bytes")
    with pytest.warns(UserWarning, match="no 'input_ids' in .*texts.*as there is in .*tokens"):
        shardfmt.merge([shardfmt.convert(source, tmp_path / "texts"), tokenised], tmp_path / "both")
    more = write_jsonl(tmp_path / "b.jsonl", [{"text": "b"}])
    with pytest.warns(UserWarning, match="no 'input_ids' in the data to append"):
        shardfmt.convert(more, tmp_path / "tokens", append=True)
