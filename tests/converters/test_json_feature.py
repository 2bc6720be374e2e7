import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from tests.converters.reading import read
from tests.support import user_columns, write_jsonl

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork", "day": 3}}}
ASKED = {"role": "user", "content": "Tide?"}
ROWS = [
    {
        "messages": [ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}],
        "meta": {"any": [1, "a"], "n": 1},
    },
    {"messages": [ASKED, {"role": "assistant", "content": "High"}], "meta": {"any": "a", "n": 2}},
    {"messages": None, "meta": None},
]


@pytest.fixture(scope="module")
def datasets():
    datasets = pytest.importorskip("datasets")
    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no Json feature")
    return datasets


@pytest.fixture(scope="module")
def dataset(datasets):
    json = datasets.Json()
    features = {"messages": datasets.List(json), "meta": {"any": json, "n": datasets.Value("int8")}}
    return datasets.Dataset.from_list(ROWS, features=datasets.Features(features))


@pytest.mark.parametrize("form", ["dataset", "stream", "parquet", "saved"])
def test_the_json_feature_gives_the_values_ids_and_tokens_of_jsonl(dataset, tmp_path, form):
    source = dataset.to_iterable_dataset() if form == "stream" else dataset
    if form in ("parquet", "saved"):
        source = tmp_path / form
        (dataset.to_parquet if form == "parquet" else dataset.save_to_disk)(source)
    data = shardfmt.convert(source, tmp_path / "plain", workers=1)
    assert repr(user_columns(data)) == repr(list(dataset)) == repr(ROWS)
    options = {"tokenizer": "bytes", "chat_field": "messages", "chat_template": "chatml"}
    options |= {"filter": lambda row: row["messages"], "columns": [], "workers": 1}
    ours = shardfmt.convert(source, tmp_path / "ours", **options)
    clean = shardfmt.convert(write_jsonl(tmp_path / "a.jsonl", ROWS), tmp_path / "clean", **options)
    assert len(ours) == 2 and ours.to_arrow(ids=True).equals(clean.to_arrow(ids=True))


def test_json_that_is_not_to_be_decoded_or_does_not_parse_stays_text(datasets, tmp_path):
    features = datasets.Features({"raw": datasets.Json(decode=False), "any": datasets.Json()})
    texts = pa.array(['{"a": 1}', "{oops"], pa.json_())
    pq.write_table(pa.table([texts, texts], schema=features.arrow_schema), tmp_path / "a")
    assert read(tmp_path / "a") == [
        {"raw": '{"a": 1}', "any": {"a": 1}},
        {"raw": "{oops", "any": "{oops"},
    ]
