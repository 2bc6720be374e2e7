"""Whether a text is JSON Lines, a JSON document or neither, judged from its start."""

import json
import re

from shardfmt.converters.files.content import HEAD_SIZE, Content, without_mark


def json_layout(content: Content, suggested: str | None) -> str | None:
    """The format's name. `suggested` is the one that the file's ending suggests."""
    head = content.head()
    text = without_mark(head.lstrip()).lstrip().decode(errors="replace")
    if re.match(r"\[\s*(\{\s*[\"}]|\]\s*$)", text) or (suggested == "json" and text[:1] == "["):
        return "json"
    if not re.match(r'\{\s*["}]', text):
        return None
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):  # It is faulty, or longer than the head.
        first_line, is_whole, _ = text.partition("\n")
        if first_line.strip() == "{":
            return "json"
        if not is_whole and len(head) == HEAD_SIZE:
            return "jsonl"
        if suggested == "json" and first_line.rstrip().endswith((",", "[", "{")):
            return "json"
        return None if suggested in ("csv", "tsv", "text") else "jsonl"
    if "\n" in text[:end]:
        return "json"
    is_a_cell = suggested in ("csv", "tsv", "text") and text[end:].partition("\n")[0].strip()
    return None if is_a_cell else "jsonl"
