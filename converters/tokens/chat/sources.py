"""Finding a chat template's text: in a file, in the tokeniser, or built in."""

import json
import os
from pathlib import Path
from typing import Any

from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.errors import UsageError

# Manifests hold a digest of this text, so any change to it makes finished conversions stale.
_CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if messages[0]['role'] == 'system' %}
        {{- messages[0]['content'] + '\n\n' }}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {{- '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
    {{- '<|im_start|>' + turn['role'] + '\n' }}
    {%- if turn['role'] == 'assistant' %}
        {%- generation %}
        {%- if 'reasoning_content' in turn and turn['reasoning_content'] %}
            {{- '<think>\n' + turn['reasoning_content'] + '\n</think>\n\n' }}
        {%- endif %}
        {{- '' + turn['content'] if 'content' in turn }}
        {%- if 'tool_calls' in turn %}
            {%- for call in turn['tool_calls'] %}
                {%- set function = call['function'] or call %}
                {%- set given = function['arguments'] or {} %}
                {{- '\n' if turn['content'] or not loop.first }}
                {{- '<tool_call>\n{"name": ' + function['name'] | tojson + ', "arguments": ' }}
                {{- (given if given is string else given | tojson) + '}\n</tool_call>' }}
            {%- endfor %}
        {%- endif %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
        {{- '\n' }}
    {%- else %}
        {{- turn['content'] + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""


def find_sources(given: Any, vocabulary: Vocabulary) -> tuple[str, dict[str, str]]:
    """What messages call the template, and its sources by name: "default", perhaps "tool_use"."""
    if given == "chatml":
        return "chatml", {"default": _CHATML}
    place, found = vocabulary.name, vocabulary.chat_template
    if given not in (None, "tokenizer"):
        place, found = os.fspath(given), _read(os.fspath(given))
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if type(each) is dict}
    sources = found if isinstance(found, dict) else {"default": found}
    sources = {k: v for k, v in sources.items() if k in ("default", "tool_use") and v}
    if "default" not in sources:
        raise UsageError(
            f"{place} has no chat template. Pass --chat-template (chat_template=) with a Jinja "
            "file, or chatml."
        )
    return place, sources


def _read(path: str) -> Any:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.endswith(".json") else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else repr(error)
        raise UsageError(
            f"Cannot read the chat template {path!r:.200}: {cause}.\n"
            "Pass a Jinja file, a JSON file with a 'chat_template', chatml, or tokenizer for the "
            "tokeniser's own."
        ) from None
