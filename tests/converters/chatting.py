"""Making chats, tokenising them, and reading the result."""

from itertools import groupby

import transformers

from shardfmt.converters.options import Options
from shardfmt.converters.tokens.tokenize import check_token_options, load_tokenizing
from shardfmt.format.from_python import from_records
from tests.converters.chat_styles import small_tokenizer

MASK = "__loss_mask__"


def turn(role, content=None, **more):
    return {"role": role, **({} if content is None else {"content": content}), **more}


def chat(*texts):
    return [turn(["user", "assistant"][n % 2], text) for n, text in enumerate(texts)]


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [turn("user", "Sum?"), turn("assistant", tool_calls=[call]), turn("tool", "3")]


def tokenizer_with(template, kind="byte-level", **settings):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=small_tokenizer(kind),
        chat_template=template,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        **settings,
    )


def load(**given):
    check_token_options(options := Options(**given))
    return load_tokenizing(options)


def tokenise(tokenizer, records, *, originals=False, field="messages", found=None, **options):
    """`found` is a list to which each finding is added, with its row."""
    records = [record if isinstance(record, dict) else {field: record} for record in records]
    loaded = load(tokenizer=tokenizer, chat_field=field, **options)
    note = None if found is None else lambda *finding: found.append(finding)
    samples = loaded.apply(from_records(records), records if originals else None, note)
    return samples.to_pylist()


def reference(tokenizer, turns, tools=None, **more):
    return tokenizer.apply_chat_template(turns, tools=tools, return_dict=True, **more)["input_ids"]


def trained(tokenizer, sample):
    """The text of each run of trained tokens."""
    runs = groupby(zip(sample[MASK], sample["input_ids"], strict=True), key=lambda pair: pair[0])
    decode = (lambda ids: bytes(ids).decode()) if tokenizer == "bytes" else tokenizer.decode
    return [decode([token for _, token in run]) for is_trained, run in runs if is_trained]
