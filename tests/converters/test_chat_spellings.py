"""Records that say the same in other words give the same text, and odd ones get a warning."""

import json

import pyarrow as pa
import pytest

import shardfmt
from tests.support import write_jsonl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CHATML = {"tokenizer": "bytes", "chat_template": "chatml", "workers": 1}
ASK = {"role": "user", "content": "Tide?"}
PORT = {"port": "Zürich"}


def reply(content="", **more):
    return {"role": "assistant", "content": content, **more}


def calling(**function):
    return reply(tool_calls=[{"type": "function", "function": {"name": "tide", **function}}])


def texts(source, out, chat_field="messages", **options):
    data = shardfmt.convert(source, out, chat_field=chat_field, **CHATML, **options)
    return [bytes(ids[ids < 256].tolist()).decode() for ids in data.column("input_ids")]


def texts_of(tmp_path, *chats):
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns} for turns in chats])
    return texts(source, tmp_path / "out")


RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "High"}
SAME = {
    "escapes": (calling(arguments=json.dumps(PORT)), calling(arguments=PORT)),
    "encoded twice": (calling(arguments=json.dumps(json.dumps(PORT))), calling(arguments=PORT)),
    "parameters": (calling(parameters=PORT), calling(arguments=PORT)),
    "args": (calling(args=PORT), calling(arguments=PORT)),
    "empty content": ({"from": "gpt", "value": "Low", "content": ""}, reply("Low")),
    "empty reasoning": (
        reply("Low", reasoning_content="", reasoning="Moon"),
        reply("Low", reasoning_content="Moon"),
    ),
    "result as a part": (
        {"role": "user", "content": [RESULT]},
        {"role": "tool", "content": "High"},
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_another_spelling_gives_the_same_text(tmp_path, name):
    other, usual = texts_of(tmp_path, *([ASK, turn, reply("So.")] for turn in SAME[name]))
    assert other == usual


def test_a_tools_results_keep_what_lies_beside_their_text(tmp_path):
    found = [{"type": "article", "title": "Tides", "text": "High"}]
    turns = [ASK, calling(arguments=PORT), {"role": "tool", "content": found}, reply("So.")]
    assert "Tides" in texts_of(tmp_path, turns)[0]


def test_a_map_over_a_table_trains_on_no_invented_arguments(tmp_path):
    chats = [[ASK, calling(arguments=each)] for each in ({"port": "X"}, {"city": "Y"})]
    table = pa.Table.from_pylist([{"messages": turns} for turns in chats])
    mapped = texts(table, tmp_path / "mapped", map=lambda record: record)
    assert mapped == texts(table, tmp_path / "plain") and "null" not in mapped[0]


@pytest.mark.parametrize(
    ("record", "field", "said"),
    [
        ({"messages": [ASK, reply(), ASK, reply("So.")]}, "messages", "an empty reply"),
        ({"messages": [ASK, calling(arguments='{"port": ')]}, "messages", "not valid JSON"),
        ({"messages": [ASK, reply("No.", label=False)]}, "messages", "'label' in a reply"),
        ({"prompt": [ASK], "completion": [reply("So.")]}, "completion", "turns in 'prompt' or"),
    ],
)
def test_what_nobody_would_want_to_train_on_is_counted(tmp_path, record, field, said):
    with pytest.warns(UserWarning) as caught:
        texts(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out", field)
    assert any(said in str(each.message) for each in caught)
