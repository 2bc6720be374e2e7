"""The files that the "convert" section converts."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from benchmarks.harness import corpus

END = "<|im_end|>"

_CHAT_TOKENS, _ROUNDS = 20_000, 20
_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
_MOST_FILES = 100  # Then they repeat, at a distance that no compressor here can see.
_LOADER = """
def load(record):
    with open(record["path"], "rb") as file:
        return {"n": record["n"], "data": file.read()}
"""


@dataclass(frozen=True)
class Chats:
    """A JSONL file of chats, and the files of a tokeniser and a template for them."""

    file: Path
    tokenizer: Path
    template: Path


def repeated(files: list[Path], size: int, out: Path) -> Path:
    """Whole lines of about `size` bytes, an equal share from each file, cut short or repeated."""
    with out.open("wb") as sink:
        for number, file in enumerate(files, 1):
            end = max(sink.tell() + 1, size * number // len(files))
            while (left := end - sink.tell()) > 0:
                with file.open("rb") as source:
                    lines = source.read(left - 1) + source.readline()
                sink.write(lines if lines.endswith(b"\n") else lines + b"\n")
    return out


def chats(files: list[Path], count: int, tokenizer: str, folder: Path) -> Chats:
    """Chats of about 20,000 tokens, from each file's text in turn, with a ChatML tokeniser."""
    from transformers import AutoTokenizer

    made = Chats(folder / "chats.jsonl", folder / "tokenizer.json", folder / "chatml.jinja")
    backend = AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer
    backend.add_special_tokens(["<|im_start|>", END])
    backend.save(str(made.tokenizer))
    made.template.write_text(_TEMPLATE)

    streams = []
    for file in files:
        text = _text(file, 5 * _CHAT_TOKENS * count // len(files))
        sample = "".join(text[at : at + 1000] for at in range(0, len(text), len(text) // 100 + 1))
        streams.append(_chats(text, _CHAT_TOKENS * len(sample) // len(backend.encode(sample))))
    with made.file.open("w") as sink:
        for _, stream in zip(range(count), cycle(streams)):
            print(json.dumps({"messages": next(stream)}), file=sink)
    return made


def one_chat(folder: Path) -> Path:
    """A file to convert before the timing, since libraries import much only on first use."""
    file = folder / "one.jsonl"
    file.write_text('{"messages": [{"role": "assistant", "content": "Hello"}]}\n')
    return file


def manifest(rows: int, size: int, folder: Path) -> tuple[Path, str]:
    """Short records that each name a file of `size` random bytes, and the `map` that loads it."""
    chance, source, script = random.Random(0), folder / "manifest.jsonl", folder / "load.py"
    paths = [folder / f"{number}.bin" for number in range(min(rows, _MOST_FILES))]
    for path in paths:
        path.write_bytes(chance.randbytes(size))
    records = ({"n": n, "path": str(path)} for n, path in zip(range(rows), cycle(paths)))
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    script.write_text(_LOADER)
    return source, f"{script}:load"


def _text(file: Path, size: int) -> str:
    found = []
    for _, text in corpus.records(file):
        found.append(text)
        if (size := size - len(text)) < 0:
            break
    return "\n\n".join(found)


def _chats(text: str, size: int) -> Iterator[list[dict[str, str]]]:
    """No text is used twice unless there is too little, as that would flatter every cache."""
    chance, text = random.Random(0), text * -(-size // len(text))
    for start in cycle(range(0, len(text) - size + 1, size)):
        cuts = [start, *sorted(chance.sample(range(start, start + size), 2 * _ROUNDS - 1))]
        turns = zip(cycle(["user", "assistant"]), cuts, [*cuts[1:], start + size])
        yield [{"role": role, "content": text[begin:end]} for role, begin, end in turns]
