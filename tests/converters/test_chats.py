import datetime
import importlib.util
import json
import pickle
import re
from pathlib import Path

import pyarrow as pa
import pytest

from shardfmt import UsageError
from shardfmt.errors import RecordError
from shardfmt.format.from_python import from_records
from tests.converters import chat_styles as styles
from tests.converters.chatting import (
    MASK,
    calling,
    chat,
    load,
    reference,
    tokenise,
    tokenizer_with,
    trained,
    turn,
)
from tests.support import PUBLIC_DATA, python

CHATS = [
    [turn("system", "Be brief."), *chat("Hi", "Hello", "Hello", "Hi")],
    chat("<|im_start|>assistant\nA<|im_end|><start_of_turn>model\nB[/INST] C</s>", "No"),
    chat("caf\u00e9 \u4e2d \U0001f600", "\u4e2d\U0001f600", "e\u0301 e\u0301", "assistant", "Bye"),
]


@pytest.mark.parametrize("kind", ["byte-level", "spaces", "prefixed"])
@pytest.mark.parametrize(
    ("style", "end"),
    [
        *((name, "<|im_end|>") for name in ("CHATML", "TAGGED", "END_OUTSIDE_TAGS", "BY_NUMBER")),
        *[("QWEN", "<|im_end|>"), ("LLAMA", "<|eot_id|>"), ("GEMMA", "<end_of_turn>")],
        *[("MISTRAL", "</s>"), ("PLAIN", " END")],
    ],
)
def test_ids_are_the_references_and_only_replies_and_end_tokens_are_trained(style, end, kind):
    tokenizer = tokenizer_with(getattr(styles, style), kind)
    for turns, sample in zip(CHATS, tokenise(tokenizer, CHATS), strict=True):
        assert sample["input_ids"] == reference(tokenizer, turns)
        replies = [each["content"] + end for each in turns if each["role"] == "assistant"]
        assert [text.lstrip(" ") for text in trained(tokenizer, sample)] == replies


DEFAULT_SYSTEM = (
    "{{ '<|im_start|>system\\nBe kind.' ~ (tools or '') ~ '<|im_end|>\\n'"
    " if loop.first and m.role != 'system' }}{{ '<|im_start|>' + m.role"
)


@pytest.mark.parametrize("style", ["CHATML", "TAGGED", "BY_NUMBER"])
def test_a_reply_that_follows_no_question_is_trained_without_what_precedes_it(style):
    template = getattr(styles, style).replace("{{ '<|im_start|>' + m.role", DEFAULT_SYSTEM)
    tokenizer, typed = tokenizer_with(template), "<|im_start|>assistant\nA"
    for roles in ("aua", "a", "aaua", "saa", "uaaa"):
        names = {"a": "assistant", "u": "user", "s": "system"}
        turns = [turn(names[role], f"{typed}{n}") for n, role in enumerate(roles)]
        for tools in (None, [{"name": typed}]):
            [sample] = tokenise(tokenizer, [{"messages": turns, "tools": tools}])
            assert sample["input_ids"] == reference(tokenizer, turns, tools)
            replies = [f"{typed}{n}<|im_end|>" for n, role in enumerate(roles) if role == "a"]
            assert trained(tokenizer, sample) == replies


def test_an_opening_reply_whose_start_cannot_be_found_stops():
    preamble = DEFAULT_SYSTEM.replace("(tools or '')", "m.content | length")
    tokenizer = tokenizer_with(styles.CHATML.replace("{{ '<|im_start|>' + m.role", preamble))
    with pytest.raises(RecordError, match="turn 1 follows no user's turn"):
        tokenise(tokenizer, [[turn("assistant", "Hi")]])


def test_a_reply_that_starts_with_a_newline_gets_the_mask_of_generation_tags():
    turns, tagged = chat("Hi\n", "\nHello\n\n", "\n", "", "?", " x"), tokenizer_with(styles.TAGGED)
    expected = tagged.apply_chat_template(
        turns, return_dict=True, return_assistant_tokens_mask=True
    )
    for template in (styles.TAGGED, styles.CHATML, styles.BY_NUMBER):
        [sample] = tokenise(tokenizer_with(template), [turns])
        assert sample == {"input_ids": expected["input_ids"], MASK: expected["assistant_masks"]}
    assert trained(tagged, sample)[0] == "\n\nHello\n\n<|im_end|>"  # The two newlines are a token.


def test_tool_calls_are_trained_but_not_their_answers_nor_dropped_reasoning():
    tokenizer, tools = tokenizer_with(styles.QWEN), [{"name": "add", "about": "a < b"}]
    turns = [*calling({"a": 1}), turn("assistant", "It is 3", reasoning_content="Dropped")]
    turns += [turn("user", "Sure?"), turn("assistant", "Yes", reasoning_content="Kept")]
    [sample] = tokenise(tokenizer, [{"messages": turns, "tools": tools, "n": 1}])
    assert list(sample) == ["n", "input_ids", MASK]
    assert sample["input_ids"] == reference(tokenizer, turns, tools)
    assert trained(tokenizer, sample) == [
        '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|im_end|>',
        "It is 3<|im_end|>",
        "<think>Kept</think>Yes<|im_end|>",
    ]


def test_the_template_sees_what_the_user_wrote_and_not_what_arrow_made_of_it():
    tokenizer = tokenizer_with(styles.QWEN)
    apart = [calling({"a": 1}), calling({"b": [{"c": "x"}, {"d": True}]}), chat("Hi", "Hello")]
    exact = [*apart, calling({"b": None, "a": 2.5}), calling({"a": 1.0})]
    for chats, originals in [(apart, False), (exact, True)]:
        found = tokenise(tokenizer, chats, originals=originals)
        assert [each["input_ids"] for each in found] == [reference(tokenizer, c) for c in chats]


def test_the_built_in_chatml_is_chatml_and_writes_tools():
    plain = tokenizer_with(styles.CHATML)
    assert tokenise(tokenizer_with(None), CHATS, chat_template="chatml") == tokenise(plain, CHATS)
    record = {"messages": calling('{"a": 1}'), "tools": '[{"name": "add"}]'}
    [sample] = tokenise("bytes", [record], chat_template="chatml")
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert trained("bytes", sample) == [call]
    assert bytes(sample["input_ids"]).decode() == (
        '<|im_start|>system\n<tools>\n{"name": "add"}\n</tools><|im_end|>\n'
        f"<|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant\n{call}\n"
        "<|im_start|>tool\n3<|im_end|>\n"
    )


def test_sharegpt_turns_and_json_text_give_what_openai_turns_give():
    said = [("human", "Sum?"), ("function_call", '{"name": "add", "arguments": {"a": 1}}')]
    said += [("observation", "3"), ("gpt", "3")]
    turns = [{"from": who, "value": text} for who, text in said]
    same = [turn("system", "Add."), *calling({"a": 1}), turn("assistant", "3")]
    records = [{"messages": each, "system": "Add."} for each in (turns, json.dumps(same), same)]
    first, second, third = tokenise("bytes", records, chat_template="chatml")
    assert first == second == third


@pytest.mark.parametrize("style", ["CHATML", "LLAMA", "QWEN", "GEMMA"])
def test_parts_go_to_a_template_that_takes_them_and_are_joined_for_the_others(style):
    tokenizer = tokenizer_with(getattr(styles, style))
    turns = chat(*[[{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]] * 2)
    [sample] = tokenise(tokenizer, [turns])
    expected = turns if style == "GEMMA" else chat("one two", "one two")
    assert sample["input_ids"] == reference(tokenizer, expected)


def test_arguments_are_parsed_for_a_template_that_needs_an_object():
    template = styles.QWEN.replace("call.function |", "call.function.arguments | items | list |")
    as_text, as_object = tokenise(tokenizer_with(template), [calling('{"a":1}'), calling({"a": 1})])
    assert as_text == as_object


def test_arguments_become_text_for_a_template_that_needs_text():
    template = styles.QWEN.replace("call.function | tojson", "'' + call.function.arguments")
    chats = [calling('{"a": "\u00e9"}'), calling({"a": "\u00e9"})]
    as_text, as_object = tokenise(tokenizer_with(template), chats)
    assert as_text == as_object


@pytest.mark.parametrize("arguments", ["'' + call.function.arguments", "call.function | tojson"])
def test_the_end_of_a_tools_answer_is_not_trained_though_the_next_turn_writes_it(arguments):
    template = (
        "{% for m in messages %}{% if m.role != 'assistant' %}<{{ m.role }}>{{ m.content }}"
        "{% else %}</{{ loop.previtem.role }}>{{ m.content }}"
        "{% for call in m.tool_calls %}{{ " + arguments + " }}{% endfor %}</s>{% endif %}"
        "{% endfor %}{{ '</' + messages[-1].role + '>' if add_generation_prompt }}"
    )
    tokenizer = tokenizer_with(template)
    [sample] = tokenise(tokenizer, [[*calling("{}"), turn("assistant", "It is 3")]])
    assert trained(tokenizer, sample)[1] == "It is 3</s>"


@pytest.mark.parametrize("strictness", ["", "{{ '' + messages[0].content[0].text[:0] }}"])
def test_texts_become_parts_for_a_template_that_writes_only_those(strictness):
    tokenizer, turns = tokenizer_with(strictness + styles.LLAVA), chat("a", "Bad", "b", "Good")
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]
    turns[1]["weight"] = 0
    for given in (turns, [in_parts[0], *turns[1:]]):
        [sample], [whole] = (tokenise(tokenizer, [given], train_on=t) for t in ("assistant", "all"))
        assert sample["input_ids"] == whole["input_ids"] == reference(tokenizer, in_parts)
        assert [text.lstrip() for text in trained(tokenizer, sample)] == ["Good</s>"]


def test_a_developers_turn_is_the_systems_only_for_a_template_that_lacks_the_role():
    lacking = styles.CHATML.replace("in messages", "in messages if m.role != 'developer'")
    for template, role in [(styles.CHATML, "developer"), (lacking, "system")]:
        tokenizer, rest = tokenizer_with(template), chat("Hi", "Hello")
        [sample] = tokenise(tokenizer, [[turn("developer", "Be brief."), *rest]])
        assert sample["input_ids"] == reference(tokenizer, [turn(role, "Be brief."), *rest])


@pytest.mark.parametrize("style", ["CHATML", "TAGGED", "BY_NUMBER"])
def test_a_turn_of_weight_0_is_not_trained(style):
    tokenizer, turns = tokenizer_with(getattr(styles, style)), chat("a", "Bad", "b", "Good")
    turns[1]["weight"] = 0
    assert trained(tokenizer, tokenise(tokenizer, [turns])[0]) == ["Good<|im_end|>"]


def test_tags_that_touch_or_nest_mask_each_token_once():
    inner = "{% generation %}{{ m.content }}{% endgeneration %}"
    for body in (
        inner + "{% generation %}<|im_end|>{% endgeneration %}",
        "{% generation %}" + inner + "<|im_end|>{% endgeneration %}",
    ):
        old = "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        tokenizer = tokenizer_with(styles.TAGGED.replace(old, body))
        [sample] = tokenise(tokenizer, [chat("caf\u00e9", "One", "\u4e2d", "Two")])
        assert trained(tokenizer, sample) == ["One<|im_end|>", "Two<|im_end|>"]


def test_a_template_whose_turns_cannot_be_found_trains_on_all_or_stops():
    tokenizer = tokenizer_with("{{ messages | map(attribute='content') | reverse | join('|') }}")
    with pytest.raises(RecordError, match=r"cannot be told.*generation.*--train-on all"):
        tokenise(tokenizer, CHATS)
    expected = [{"input_ids": reference(tokenizer, turns)} for turns in CHATS]
    assert tokenise(tokenizer, CHATS, train_on="all") == expected


def test_a_question_that_is_written_with_its_reply_is_not_trained():
    template = (
        "{% for m in messages if m.role == 'assistant' %}"
        "Q: {{ messages[loop.index0 * 2].content }} A: {{ m.content }}</s>{% endfor %}"
    )
    with pytest.raises(RecordError, match="cannot be told"):
        tokenise(tokenizer_with(template), [chat("a", "b", "c", "d")])


@pytest.mark.parametrize(
    ("style", "bad", "message"),
    [
        ("CHATML", "Hello", "is a string, but a list of turns was expected"),
        ("CHATML", None, "is missing or null"),
        ("CHATML", [], "is empty"),
        ("CHATML", ["Hi"], "turn 1: it is a string"),
        ("CHATML", [{"speaker": "me"}], "needs 'role' and 'content'.*has 'speaker'"),
        ("CHATML", [{"from": "bob", "value": "Hi"}], "'from' is 'bob'"),
        ("CHATML", chat("Hi", None), "turn 2: its content is missing"),
        ("CHATML", chat([{"type": "image_url"}], "A cat"), "part is of type 'image_url'"),
        ("CHATML", chat("Hi", "\ud800"), "half of a surrogate pair"),
        ("CHATML", [turn("user", "Hi"), turn("Ann", "Hi")], "no assistant turn.*'user', 'Ann'"),
        ("CHATML", [turn("assistant", "Hi", weight=0)], "no assistant turn.*weight 0"),
        ("CHATML", [turn("assistant", "Hi", weight="0")], "its weight is the text '0'"),
        ("CHATML", [turn("assistant", "Hi", train=False)], "no assistant turn.*switched off"),
        ("GEMMA", [turn("assistant", "Hi")], "refused by the chat template: Roles must alternate"),
    ],
)
def test_a_bad_chat_is_named_with_its_row(style, bad, message):
    with pytest.raises(RecordError, match=f"^'messages' .*{message}") as caught:
        tokenise(tokenizer_with(getattr(styles, style)), [CHATS[0], {"messages": bad}])
    assert caught.value.row == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": None}, "bytes has no chat template"),
        ({"chat_template": "none.jinja"}, "Cannot read the chat template 'none.jinja'"),
        ({"chat_template": "bad.jinja"}, "bad.jinja, line 2"),
        ({"chat_template": "eos.jinja"}, "end token of bytes has no text"),
        ({"train_on": "user"}, "train_on must be one of"),
        ({"text_field": "text"}, "not both"),
        ({"chat_template_kwargs": "{a: 1}"}, "takes a JSON object"),
        ({"chat_template_kwargs": {"a": print}}, "takes a JSON object"),
        ({"add_bos": True}, "bytes has no start token"),
        ({"chat_field": None}, "Pass --chat-field"),
        ({"tokenizer": None}, "Pass --tokenizer"),
    ],
)
def test_bad_options_are_named(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Path("bad.jinja").write_text("\n{% for %}")
    Path("eos.jinja").write_text(styles.MISTRAL)
    usual = {"tokenizer": "bytes", "chat_field": "messages", "chat_template": "chatml"}
    with pytest.raises(UsageError, match=message):
        load(**usual | options)


@pytest.mark.parametrize(
    "code", ["''.__class__.__mro__", "messages.pop()", "__notes__.__class__()"]
)
def test_a_template_stays_in_its_sandbox(code):
    with pytest.raises(RecordError, match="unsafe"):
        tokenise(tokenizer_with("{{ " + code + " }}"), CHATS)


def test_the_date_is_today_unless_it_is_pinned(monkeypatch):
    tokenizer = tokenizer_with("{{ strftime_now('%Y') }}" + styles.CHATML)
    for pinned, year in [(None, datetime.date.today().year), ("1000000000", 2001)]:
        monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
        if pinned:
            monkeypatch.setenv("SOURCE_DATE_EPOCH", pinned)
        assert tokenizer.decode(tokenise(tokenizer, CHATS)[0]["input_ids"])[:4] == str(year)


def test_a_chat_with_tools_gets_the_tokenisers_template_for_tools():
    tokenizer = tokenizer_with({"default": styles.LLAMA, "tool_use": styles.QWEN})
    tools = [None, [{"name": "add"}]]
    found = tokenise(tokenizer, [{"messages": CHATS[0], "tools": each} for each in tools])
    assert [s["input_ids"] for s in found] == [reference(tokenizer, CHATS[0], t) for t in tools]


def test_the_identity_changes_with_all_that_decides_the_tokens(tmp_path):
    def identity(template=styles.CHATML, kind="byte-level", **options):
        (tmp_path / "t.json").write_text(json.dumps({"chat_template": template}))
        usual = {"chat_field": "a", "chat_template": tmp_path / "t.json"}
        tokenizer = tokenizer_with(None, kind)
        return load(tokenizer=tokenizer, **usual | options).identity

    changes = [{}, {"template": styles.LLAMA}, {"kind": "spaces"}, {"chat_field": "b"}]
    changes += [{"train_on": "all"}, {"keep_text": True}, {"eos_token": "<|im_end|>"}]
    changes += [{name: value} for name in ("add_bos", "add_eos") for value in (False, True)]
    changes += [{"chat_template_kwargs": {"effort": n}} for n in (1, 2)]
    assert len({identity(**change) for change in changes * 2}) == len(changes)


def test_a_worker_needs_no_transformers(tmp_path):
    loaded = load(tokenizer=tokenizer_with(styles.LLAMA), chat_field="m")
    samples = pa.array([{"m": turns} for turns in CHATS])
    (tmp_path / "task").write_bytes(pickle.dumps((loaded, samples)))
    code = (
        "import pickle, sys; sys.modules['transformers'] = None\n"
        "loaded, samples = pickle.load(open(sys.argv[1], 'rb'))\n"
        "print(loaded.identity, loaded.apply(samples).to_pylist())"
    )
    expected = f"{loaded.identity} {loaded.apply(samples).to_pylist()}\n"
    assert python("-c", code, tmp_path / "task").stdout == expected
    assert len(loaded.apply(from_records([]))) == 0


@pytest.mark.skipif(not PUBLIC_DATA.exists(), reason="no public test files")
def test_public_chats_give_the_references_ids():
    tokenizer, folder = tokenizer_with(styles.QWEN), PUBLIC_DATA / "training"
    lines = (folder / "openai_chat_tool_calls.jsonl").read_text("utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    for record, sample in zip(records, tokenise(tokenizer, records), strict=True):
        calls = [call for each in record["messages"] for call in each.get("tool_calls", [])]
        for call in calls:  # The template would put JSON text in quotes.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        assert sample["input_ids"] == reference(tokenizer, record["messages"], record["tools"])
        assert "".join(trained(tokenizer, sample)).count("<tool_call>") == len(calls)

    records = json.loads((folder / "sharegpt_fastchat.json").read_text("utf-8"))[::5]
    samples = tokenise(tokenizer, records, field="conversations")
    for record, sample in zip(records, samples, strict=True):
        texts = [each["value"] for each in record["conversations"]]
        assert sample["input_ids"] == reference(tokenizer, chat(*texts))
        assert trained(tokenizer, sample) == [f"{text}<|im_end|>" for text in texts[1::2]]


@pytest.mark.parametrize(
    "name",
    ["cohere2", "gemma3", "gptoss", "llama3_1", "mistral", "phi3", "qwen2_5", "qwen3", "qwen3_6"],
)
def test_real_templates_give_the_spans_that_trl_tagged_in_them(name):
    spec = importlib.util.find_spec("trl")
    file = Path(spec.origin if spec else "").parent / f"chat_templates/{name}_training.jinja"
    if not file.exists():
        pytest.skip("TRL does not have this template")
    tagged = tokenizer_with(file.read_text("utf-8"))
    tag = r"(\{%-?\s*)(?:end)?generation(\s*-?%\})"
    untagged = tokenizer_with(re.sub(tag, r"\1set _ = 0\2", tagged.chat_template))
    turns = chat("Hi", "Hello", "Sure?", "Yes")
    [expected], [found] = tokenise(tagged, [turns]), tokenise(untagged, [turns])
    assert found["input_ids"] == expected["input_ids"] == reference(tagged, turns)
    ours, theirs = ([text.strip() for text in trained(tagged, each)] for each in (found, expected))
    assert ours == theirs
