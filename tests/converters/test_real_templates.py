"""Chats through the real templates that TRL ships, against `apply_chat_template`.

A few templates run by default. `SHARDFMT_ALL_TEMPLATES=1` runs them all, and `-rP` shows what
became of each chat.
"""

import importlib.util
import json
import os
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

from shardfmt.errors import RecordError
from tests.converters.chat_styles import small_tokenizer
from tests.converters.chatting import MASK, tokenise, turn

QUICK = [
    *("deepseekv3", "deepseekv4_1_flash", "diffusion_gemma_training", "gemma3", "gemma4_v5"),
    *("glm4moe", "gptoss", "llama3_1", "llava_next", "mistral_v2", "qwen2_5", "qwen3"),
]
TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin if TRL else "").parent / "chat_templates"
ALL = sorted(file.stem for file in FOLDER.glob("*.jinja"))

SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</assistant>"
)
# Each text of a chat has a word of its own. Its letter says whose it is: Question, Result, Tool,
# Document or a reply that is switched Off, or else the Answer, Mind or Call to be trained on.
WORD = re.compile(r"[QRTDOAMC]x\d")


def user(content):
    return turn("user", content)


def reply(content=None, **more):
    return turn("assistant", content, **more)


def call(number, word):
    function = {"name": "tide", "arguments": {"port": f"{word} harbour", "day": 3}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, content):
    return turn("tool", content, name="tide", tool_call_id=f"call{number:05}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def respelled(record, content=None, arguments=None):
    turns = json.loads(json.dumps(record["messages"]))
    for each in turns:
        if content:
            each["content"] = content(each.get("content", ""))
        for made in each.get("tool_calls", []) if arguments else []:
            made["function"]["arguments"] = arguments(made["function"]["arguments"])
    return record | {"messages": turns}


def as_json(value):
    return value if isinstance(value, str) else json.dumps(value)


def as_object(value):
    return json.loads(as_json(value))


def joined(content):
    return "".join(p["text"] for p in content) if isinstance(content, list) else as_json(content)


def as_parts(content):
    return content if isinstance(content, list) else parts(as_json(content))


PORT = {
    "port": {"type": "string", "description": "A port"},
    "day": {"type": "integer", "description": "A day"},
}
SCHEMA = {"type": "object", "properties": PORT, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tx1", "parameters": SCHEMA}}
]
ONE_CALL = [user("Qx1?"), reply("", tool_calls=[call(1, "Cx1")]), result(1, "Rx1"), reply("Ax1.")]
CHATS = {
    "plain": [user('Qx1 "caf\u00e9"\n\n\u4e2d?'), reply("Ax1 a\\b."), user("Qx2?"), reply("Ax2.")],
    "system": [turn("system", "Qx1."), user("Qx2?"), reply("Ax1.")],
    "opening": [reply("Ax1."), user("Qx1?"), reply("Ax2.")],
    "two replies": [user("Qx1?"), reply("Ax1."), reply("Ax2.")],
    "last question": [user("Qx1?"), reply("Ax1."), user("Qx2?")],
    "parts": [user(parts("Qx1 ", "(Qx2)")), reply(parts("Ax1 ", "(Ax2)"))],
    "reasoning": [
        *(user("Qx1?"), reply("Ax1.", reasoning_content="Mx1.")),
        *(user("Qx2?"), reply("Ax2.", reasoning_content="Mx2.")),
    ],
    "inline reasoning": [user("Qx1?"), reply("<think>\nMx1.\n</think>\n\nAx1.")],
    "off": [user("Qx1?"), reply("Ox1.", weight=0), user("Qx2?"), reply("Ax1.", train=True)],
    "last off": [user("Qx1?"), reply("Ax1."), user("Qx2?"), reply("Ox1.", loss_mask=0)],
    "call": ONE_CALL,
    "last call": [user("Qx1?"), reply(tool_calls=[call(1, "Cx1")])],
    "text arguments": respelled({"messages": ONE_CALL}, arguments=as_json)["messages"],
    "object result": [*ONE_CALL[:2], result(1, {"height": "Rx1", "metres": 2}), reply("Ax1.")],
    "text beside call": [user("Qx1?"), reply("Ax2.", tool_calls=[call(1, "Cx1")]), *ONE_CALL[2:]],
    "parallel calls": [
        *(user("Qx1?"), reply("", tool_calls=[call(1, "Cx1"), call(2, "Cx2")])),
        *(result(1, "Rx1"), result(2, "Rx2"), reply("Ax1."), user("Qx2?"), reply("Ax2.")),
    ],
    "call off": [
        *(user("Qx1?"), reply("", tool_calls=[call(1, "Ox1")], weight=0), result(1, "Rx1")),
        reply("", tool_calls=[call(2, "Cx1")], reasoning_content="Mx1."),
        *(result(2, "Rx2"), reply("Ax1.")),
    ],
}
RECORDS = {
    name: {"messages": turns, "tools": TOOLS if any("tool_calls" in t for t in turns) else None}
    for name, turns in CHATS.items()
}
RECORDS["documents"] = RECORDS["system"] | {"documents": [{"title": "Tides", "text": "Dx1 now"}]}
RECORDS["kwargs"] = RECORDS["plain"] | {"chat_template_kwargs": {"enable_thinking": False}}


def tokenizer_for(source):
    backend = tokenizers.Tokenizer.from_str(small_tokenizer("byte-level").to_str())
    backend.add_special_tokens(sorted(set(SPECIAL.findall(source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token="<s>", eos_token="</s>"
    )


def reference(tokenizer, record):
    """What transformers makes of the record; None if it cannot render it."""
    try:
        return tokenizer.apply_chat_template(
            record["messages"],
            tools=record["tools"],
            documents=record.get("documents"),
            return_dict=True,
            return_assistant_tokens_mask=has_tags(tokenizer),
            **record.get("chat_template_kwargs", {}),
        )
    except Exception:
        return None


def has_tags(tokenizer):
    return "endgeneration" in tokenizer.chat_template


def words(text):
    return set(WORD.findall(text))


def is_garbled(text):
    """Whether it has a Python dict, JSON inside JSON, or parts or arguments taken for a value."""
    return bool(re.search(r"""\{'|\\"port|"type": "text"|(\{|"true">)\{"port""", text))


def runs(tokenizer, ids, mask):
    pairs = groupby(zip(mask, ids, strict=True), key=lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in run]) for is_on, run in pairs if is_on]


def outcome(tokenizer, record):
    """Check one chat, and say what became of it."""
    theirs, found = reference(tokenizer, record), []
    try:
        [sample] = tokenise(tokenizer, [record], originals=True, found=found)
    except RecordError as error:
        assert theirs is None, error
        return "refused, as by transformers"
    ids, said = sample["input_ids"], " ".join(finding.what for finding, _ in found)
    text, result = tokenizer.decode(ids), "equal"

    if theirs is None or ids != theirs["input_ids"]:
        if theirs is not None:
            their_text = tokenizer.decode(theirs["input_ids"])
            assert is_garbled(their_text) or words(their_text) < words(text), (their_text, text)
        spellings = (
            reference(tokenizer, respelled(record, content, arguments))
            for content in (None, joined, as_parts, lambda given: parts(joined(given)))
            for arguments in (None, as_object, as_json)
        )
        theirs = next((each for each in spellings if each and each["input_ids"] == ids), None)
        assert theirs is not None, text
        result = "mended"

    lost = words(json.dumps(record)) - words(text)
    assert bool(lost) == ("leaves out" in said), (lost, said, text)
    assert is_garbled(text) == ("as Python" in said), (said, text)

    trained = runs(tokenizer, ids, sample[MASK])
    wanted = {word for word in words(text) if word[0] in "AMC"}
    if "generation tags" in said:  # Some leave reasoning out, which the last check confirms.
        wanted -= {word for word in wanted if word[0] == "M"}
    assert words("".join(trained)) == wanted, (trained, text)
    assert not re.search(r"response:tide|<tool_response>|user\n", "".join(trained)), trained
    for each in trained:
        ending = each.rstrip()[-40:]
        has_end = any(ending.endswith(token) for token in [*SPECIAL.findall(ending), "</s>"])
        assert has_end or "stop token" in said, (trained, text)
    if has_tags(tokenizer) and "Ox1" not in json.dumps(record):
        tagged = runs(tokenizer, ids, theirs["assistant_masks"])
        only_ours = np.greater(sample[MASK], theirs["assistant_masks"]).tolist()
        extra = "".join(runs(tokenizer, ids, only_ours))
        assert all(each in "".join(trained) for each in tagged), (tagged, trained)
        assert not SPECIAL.sub("", extra).replace("</s>", "").strip(), (tagged, trained)
    return result + (", with a warning" if found else "")


@pytest.mark.parametrize("name", ALL if os.environ.get("SHARDFMT_ALL_TEMPLATES") else QUICK)
def test_a_real_template_gives_the_references_ids_and_trains_on_replies_alone(name):
    if name not in ALL:
        pytest.skip("TRL does not have this template")
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text("utf-8"))
    for kind, record in RECORDS.items():
        print(f"{kind}: ", end="")
        print(outcome(tokenizer, record))
