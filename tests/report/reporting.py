"""What the report's tests share."""

import io
import sys
import wave

import numpy as np
import pytest
from PIL import Image

import shardfmt
from shardfmt.cli import main
from shardfmt.read.opening import open_reader
from shardfmt.report.page import DatasetPart
from tests.support import write_jsonl


def command(*arguments):
    """Run `shardfmt report` in this process, and return its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["shardfmt", "report", *map(str, arguments)])
        main()
    return ended.value.code or 0


def part(path, shown=12, seed=0, tokenizer=None, version=None):
    return DatasetPart.of(open_reader(path, version=version), shown, seed, tokenizer)


def chart(dataset, name):
    return next(each for each in dataset.charts if each.name == name)


def fields(card):
    return dict(card.fields.parts)


def png(width, height):
    """Of noise, so that it is large enough to be stored apart."""
    pixels, file = np.random.default_rng(0).integers(0, 256, (height, width, 3), "u1"), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(np.random.default_rng(0).bytes(int(16000 * seconds)))
    return file.getvalue()


def convert(path, records, **options):
    source = write_jsonl(path.with_suffix(".jsonl"), records)
    shardfmt.convert(source, path, **{"tokenizer": "bytes", "workers": 1} | options)
    return path


def chats(path, pairs, **options):
    records = (
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
        for a, b in pairs
    )
    return convert(path, records, chat_field="messages", chat_template="chatml", **options)
