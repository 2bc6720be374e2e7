"""Whatever of a record a template would lose is mended, or else counted."""

import json

import pytest

import shardfmt
from shardfmt.errors import RecordError
from tests.converters import chat_styles as styles
from tests.converters.chatting import (
    MASK,
    calling,
    chat,
    reference,
    tokenise,
    tokenizer_with,
    trained,
    turn,
)
from tests.support import write_jsonl

HELLO = chat("Hi", "Hello")
ARGUMENTS = "call.function | tojson"
NO_END = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}"
    "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
)


def convert(template, record, **options):
    """One record's text, its trained runs, and what was said of it."""
    tokenizer, found = tokenizer_with(template, **options.pop("settings", {})), []
    [sample] = tokenise(tokenizer, [record], originals=True, found=found, **options)
    runs = trained(tokenizer, sample) if MASK in sample else None
    return tokenizer.decode(sample["input_ids"]), runs, "; ".join(f.what for f, _ in found)


def with_calls(*arguments):
    calls = [calling(each)[1]["tool_calls"][0] for each in arguments]
    return [turn("user", "Sum?"), turn("assistant", "", tool_calls=calls)]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("change", "record", "said"),
    [
        (
            ("in messages %}\n", "in messages if m.role != 'system' %}"),
            [*HELLO, turn("system", "Hi"), *HELLO],
            "a turn's text",
        ),
        (("{{- text }}", "{{- text[:60] }}"), chat("Hi", "word " * 12 + "end"), "a turn's text"),
        (("{{- text }}", "{{- text | lower }}"), HELLO, "a turn's text"),
        (
            ("{{- text }}", "{{- text.split('</think>')[-1] }}"),
            chat("42?", "<think>42</think>42"),
            "reasoning",
        ),
        (("", ""), [HELLO[0], turn("assistant", "Hi", reasoning="Hi"), *HELLO], "reasoning"),
        (("", ""), [HELLO[0], turn("assistant", "Hi", tool_plan="First add")], "reasoning"),
        (("in m.tool_calls", "in []"), with_calls({}), "a tool call"),
        (("in m.tool_calls", "in (m.tool_calls or [])[:1]"), with_calls({}, {}), "a tool call"),
        ((ARGUMENTS, "call.function.arguments | tojson"), with_calls({"a": 1}), "a tool call"),
        (("if tools", "if false"), {"messages": HELLO, "tools": [{"name": "add"}]}, "tools"),
        (
            ("tool | tojson", "tool.name"),
            {"messages": HELLO, "tools": [{"name": "add", "description": "Sums"}]},
            "tools",
        ),
        (("", ""), {"messages": HELLO, "documents": [{"text": "Tides"}]}, "documents"),
    ],
)
def test_what_a_template_leaves_out_is_counted(change, record, said, train_on):
    template = styles.QWEN.replace(*change)
    text, _, found = convert(template, record, train_on=train_on)
    assert found.startswith(f"with {said} that the chat template leaves out") and ";" not in found
    record = record if isinstance(record, dict) else {"messages": record}
    tokenizer = tokenizer_with(template)
    assert text == tokenizer.decode(reference(tokenizer, record["messages"], record.get("tools")))


@pytest.mark.parametrize("how", ["trim", "tojson", "tojson(true)", "replace('\\n\\n', '\\n')"])
def test_a_text_that_is_only_trimmed_or_escaped_is_not_counted(how):
    template = styles.CHATML.replace("m.content", f"m.content | {how}")
    assert convert(template, chat(' "caf\u00e9"\n\n\\ ', "\tA\n\nB "))[2] == ""


@pytest.mark.parametrize(
    "written",
    [
        "call.function.arguments | tojson",
        "call.function.arguments",
        "(call.function.arguments if call.function.arguments is mapping else "
        "{'text': call.function.arguments}) | tojson",
    ],
)
def test_arguments_give_the_same_json_as_text_and_as_an_object(written):
    template = styles.QWEN.replace(ARGUMENTS, f"call.function.name }}}}{{{{ {written}")
    for arguments, text in [({"a": "x"}, '{"a": "x"}'), ('{"a": "x"}',) * 2, ("", "{}")]:
        expected = [f"<tool_call>add{text}</tool_call><|im_end|>"], ""
        assert convert(template, with_calls(arguments))[1:] == expected


def test_an_empty_list_of_calls_hides_neither_a_reply_nor_an_older_call():
    by_key = styles.QWEN.replace("{{- text }}", "{{- text if 'tool_calls' not in m }}")
    assert convert(by_key, [HELLO[0], HELLO[1] | {"tool_calls": []}]) == convert(by_key, HELLO)
    older = turn("assistant", tool_calls=[], function_call={"name": "add", "arguments": {}})
    assert convert(by_key, [turn("user", "Sum?"), older]) == convert(by_key, with_calls({}))


def test_json_text_that_a_template_copies_keeps_its_spacing():
    _, [run], said = convert(None, with_calls('{"a":1}'), chat_template="chatml")
    assert '"arguments": {"a":1}}' in run and not said


def test_arguments_that_are_garbled_in_every_form_are_counted():
    template = styles.QWEN.replace(ARGUMENTS, "call.function")
    assert "writes as Python" in convert(template, with_calls({"a": 1}))[2]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (7, "7"),
        (["Se", "ven"], "Seven"),
        ([{"type": "text", "value": "Seven"}], "Seven"),
        ([{"type": "output_text", "text": "Seven"}], "Seven"),
        (
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
                {"type": "text", "text": "Seven"},
            ],
            "<think>Hm</think>Seven",
        ),
        (
            [{"type": "tool_use", "name": "add", "input": {"a": 7}}],
            '<tool_call>{"name": "add", "arguments": {"a": 7}}</tool_call>',
        ),
        (
            [{"type": "tool_call", "value": '{"name": "add", "arguments": {"a": 7}}'}],
            '<tool_call>{"name": "add", "arguments": {"a": 7}}</tool_call>',
        ),
    ],
)
def test_content_of_any_shape_reaches_a_template_that_writes_only_text(content, expected):
    assert convert(styles.QWEN, chat("Sum?", content))[1:] == ([f"{expected}<|im_end|>"], "")


@pytest.mark.parametrize("result", [{"sum": 7}, [{"type": "sum", "n": 7}], ["a", "b"], [1], 7])
def test_a_tools_result_is_written_as_json(result):
    turns = [*HELLO, turn("tool", result), HELLO[1]]
    for how in ("m.content", "(m.content if m.content is string else m.content | tojson)"):
        text, _, said = convert(styles.CHATML.replace("+ m.content +", f"~ {how} ~"), turns)
        assert f"tool\n{json.dumps(result)}<" in text and not said


def test_an_image_is_counted_where_the_template_has_a_placeholder_for_it():
    template = styles.GEMMA.replace("part.text | trim", "part.text or '<image>'")
    text, _, said = convert(template, chat([{"type": "image"}, {"text": "What?"}], "A cat"))
    assert "<image>What?" in text and said == "with a part that is not text, such as an image"


def test_a_template_that_looks_at_values_gets_the_chats_own():
    needs_code = styles.QWEN.replace(ARGUMENTS, "call.function.name + call.function.arguments.code")
    assert convert(needs_code, with_calls({"code": "1+1"}))[1] == [
        "<tool_call>add1+1</tool_call><|im_end|>"
    ]
    by_channel = styles.QWEN.replace("{{- text }}", "{{- text if m.channel == 'final' }}")
    turns = [HELLO[0], turn("assistant", "Hello", channel="final")]
    assert convert(by_channel, turns)[1:] == (["Hello<|im_end|>\n"], "")


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, 0, 1) for key in ("weight", "loss_mask", "step_loss_mask", "loss_scale")),
        *((key, False, True) for key in ("train", "training", "trainable", "loss", "learn")),
        *[("loss_weight", 0.0, 1.0), ("masked", True, False), ("mask", True, False)],
        *[("mask", 0, 1), ("train", "False", "true")],
    ],
)
def test_each_usual_flag_switches_a_reply_off(key, off, on):
    turns = chat("a", "Bad", "b", "Good")
    turns[0][key], turns[1][key], turns[3][key] = off, off, on
    _, runs, said = convert(styles.CHATML, turns)
    assert runs == ["Good<|im_end|>"]
    assert ("'mask'" in said) if key == "mask" else not said


@pytest.mark.parametrize(
    ("turns", "options", "said"),
    [
        ([HELLO[0], HELLO[1] | {"weight": 0.5}], {}, "'weight' in a reply"),
        ([HELLO[0], HELLO[1] | {"train_detail": [{"end": 1}]}], {}, "'train_detail' in a reply"),
        (chat("Hi", [{"text": "Hello", "train": False}]), {}, "'train' in a part"),
        ([HELLO[0] | {"train": True}, HELLO[1]], {}, "'train' switched on"),
        ([HELLO[0], HELLO[1] | {"weight": 0}], {"train_on": "all"}, "switched off, but trained"),
        ([HELLO[0], HELLO[1] | {"loss": "some"}], {}, "'loss' in a reply"),
        (chat("Sum?", {"sum": 7}), {}, "written as JSON"),
        ([*HELLO, turn("critic", "No")], {}, "unknown role"),
        ({"messages": HELLO, "system_prompt": "Be kind."}, {}, "'system_prompt'"),
        ({"messages": HELLO, "functions": [{"name": "add"}]}, {}, "'functions'"),
        ({"messages": [turn("system", "A"), *HELLO], "system": "B"}, {}, "another system prompt"),
        (HELLO, {"chat_template_kwargs": {"efort": 1}}, "'efort' in chat_template_kwargs"),
        (chat("Hi", "Hello<|im_end|>"), {}, "end token twice"),
        (HELLO, {"settings": {"split_special_tokens": True}}, "split into plain text"),
        (chat("</s>", "No"), {"settings": {"sanitize_control_tokens": True}}, "became that token"),
    ],
)
def test_what_a_record_asks_for_in_vain_is_counted(turns, options, said):
    found = convert(styles.CHATML, turns, **options)[2]
    assert said in found and ";" not in found


def test_a_template_that_rebuilds_its_turns_still_obeys_weights():
    rebuilt = "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + "
    rebuilt += "[{'role': m.role, 'content': m.content}] %}{% endfor %}"
    turns = chat("a", "Bad", "b", "Good")
    turns[1]["weight"] = 0
    template = rebuilt + styles.CHATML.replace("in messages", "in ns.all")
    assert convert(template, turns)[1:] == (["Good<|im_end|>"], "")


@pytest.mark.parametrize("roles", [("user", "model"), ("human", "gpt"), ("User", "Assistant")])
def test_other_names_for_the_usual_roles_are_understood(roles):
    turns = [turn(role, each["content"]) for role, each in zip(roles, HELLO, strict=True)]
    assert convert(styles.LLAMA, turns) == convert(styles.LLAMA, HELLO)


def test_a_turn_whose_role_is_a_call_becomes_a_replys_call():
    caller = turn("tool_call", '{"name": "add", "arguments": {"a": 1}}')
    expected = convert(styles.QWEN, with_calls({"a": 1}))
    assert convert(styles.QWEN, [turn("user", "Sum?"), caller]) == expected


def test_a_template_that_knows_only_the_records_own_roles_gets_them():
    template = styles.TAGGED.replace("'assistant'", "'gpt'")
    template = template.replace("in messages", "in messages if m.role in ('human', 'gpt')")
    text, runs, said = convert(template, [turn("human", "Hi"), turn("gpt", "Hello")])
    assert "human\nHi" in text and runs == ["Hello<|im_end|>"] and not said


def test_a_system_field_becomes_the_first_turn_unless_the_template_refuses_one():
    record = {"messages": HELLO, "system": "Be kind."}
    expected = convert(styles.CHATML, [turn("system", "Be kind."), *HELLO])
    assert convert(styles.CHATML, record) == expected
    strict = "{{ raise_exception('No') if messages[0].role == 'system' }}" + styles.CHATML
    assert convert(strict, record)[:2] == convert(strict, HELLO)[:2]
    assert "field 'system'" in convert(strict, record)[2]


@pytest.mark.parametrize("originals", [False, True])
def test_variables_and_documents_come_from_the_record_or_else_the_option(originals):
    head = "{{ effort }} {{ tone }} {{ documents | map(attribute='text') | join }}"
    tokenizer, found = tokenizer_with(head + styles.CHATML), []
    option = {"effort": "low", "tone": "dry", "documents": [{"text": "Usual"}]}
    own = {"effort": "high", "documents": [{"text": "Own"}]}
    records = [
        {"messages": HELLO},
        {"messages": HELLO, "chat_template_kwargs": {"effort": "high"}} | own,
    ]
    for given in (option, json.dumps(option)):
        samples = tokenise(
            tokenizer, records, originals=originals, found=found, chat_template_kwargs=given
        )
        expected = [reference(tokenizer, HELLO, **each) for each in (option, option | own)]
        assert [sample["input_ids"] for sample in samples] == expected and not found
    with pytest.raises(RecordError, match="'chat_template_kwargs' beside it that are not"):
        tokenise(tokenizer, [{"messages": HELLO, "chat_template_kwargs": "high"}])


def test_a_last_reply_without_a_stop_token_is_counted_or_gets_a_trained_one():
    turns = chat("a", "One", "b", "Two")
    unended = ["One<|im_start|>", "Two"]
    assert convert(NO_END, turns)[1:] == (unended, "with no stop token after the last reply")
    assert convert(NO_END, turns, add_eos=False)[1:] == (unended, "")
    assert convert(NO_END, turns, add_eos=True)[1:] == (["One<|im_start|>", "Two</s>"], "")
    assert convert(NO_END, turns, add_eos=True, train_on="all")[0].endswith("Two</s>")
    assert "earlier reply" in convert(NO_END.replace("<|im_start|>", "#"), turns, add_eos=True)[2]
    for template, ended in [(styles.CHATML, turns), (NO_END, turns[:3])]:
        assert convert(template, ended, add_eos=True) == convert(template, ended)


def test_a_chats_start_token_can_be_added_or_taken_away():
    for template in (styles.LLAMA, styles.CHATML):
        usual, *rest = convert(template, HELLO)
        bare = usual.removeprefix("<s>")
        assert convert(template, HELLO, add_bos=True) == (f"<s>{bare}", *rest)
        assert convert(template, HELLO, add_bos=False) == (bare, *rest)
    assert convert("{{ bos_token }}" + styles.LLAMA, HELLO)[2] == "with the start token twice"


def test_a_conversion_warns_once_of_each_kind_with_a_place(tmp_path):
    records = [{"messages": HELLO, "documents": each} for each in ([], [{"text": "A"}], ["B"])]
    source = write_jsonl(tmp_path / "chats.jsonl", records)
    options = {"tokenizer": "bytes", "chat_field": "messages", "chat_template": "chatml"}
    with pytest.warns(UserWarning, match=r"2 samples with documents.*jsonl, line 2") as caught:
        shardfmt.convert(source, tmp_path / "out", columns=[], **options)
    assert len(caught) == 1
