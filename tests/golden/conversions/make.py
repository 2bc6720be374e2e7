"""Makes `inputs/` and `made/`. Run it only with release 0.1.0 (commit c52b23f) installed.

It keeps what is there, so it can add a call to the others.
"""

import gzip
import io
import json
import os
import platform
import struct
import sys
import tarfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from calls import CALLS

import shardfmt

HERE = Path(__file__).resolve().parent
TEXTS = ["one two", "two three", "three", "one two", "two"]
RECORDS = [{"n": n, "text": text} for n, text in enumerate(TEXTS)]


def write_texts():
    lines = "".join(json.dumps(record) + "\n" for record in RECORDS)
    turns = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two three"}]
    for name, text in {
        "a.jsonl": lines,
        "bad.jsonl": lines + "{\n",
        "a.json": json.dumps(RECORDS[:2]),
        "a.csv": "n,text\n1,one\n2,two\n",
        "a.tsv": "n\ttext\n1\tone\n2\ttwo\n",
        "a.txt": "one\ntwo\n\nthree\n",
        "chats.jsonl": json.dumps({"messages": turns}) + "\n",
        "turns.jinja": "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}",
        "script.py": 'def upper(record):\n    return {"text": record["text"].upper()}\n',
    }.items():
        Path(name).write_text(text)
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    Path("latin.dat").write_text("1;café\n2;thé\n", "cp1252")


def write_tables():
    table = pa.Table.from_pylist(RECORDS)
    pq.write_table(table, "a.parquet")
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write_table(table)


def write_tar():
    with tarfile.open("a.tar", "w") as archive:
        for name, data in {"0.txt": b"one", "0.cls": b"1", "1.txt": b"two", "1.cls": b"2"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_mds():
    samples = b"".join(struct.pack("<I", 3) + text for text in (b"one", b"two"))
    stored = {"basename": "shard.00000.mds", "bytes": 32, "hashes": {}}
    shard = {"column_names": ["text"], "column_encodings": ["str"], "column_sizes": [None]}
    shard |= {"format": "mds", "samples": 2, "raw_data": stored, "zip_data": None}
    Path("mds").mkdir()
    Path("mds/shard.00000.mds").write_bytes(struct.pack("<4I", 2, 18, 25, 32) + b"{}" + samples)
    Path("mds/index.json").write_text(json.dumps({"shards": [shard], "version": 2}))


def write_tokenizer():
    words = ["?", "one", "two", "three", "user", "assistant"]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save("tokenizer.json", pretty=False)


def main():
    if not find_spec("shardfmt.converters.code_digest"):  # No later release has that module.
        sys.exit("This is not release 0.1.0.")
    (HERE / "inputs").mkdir(exist_ok=True)
    os.chdir(HERE / "inputs")
    if not os.listdir():
        for write in (write_texts, write_tables, write_tar, write_mds, write_tokenizer):
            write()
    for name, calls in CALLS.items():
        if not (out := HERE / "made" / name).exists():
            for source, options in calls():
                shardfmt.convert(source, out, workers=1, **options)
    used = {name: version(name) for name in ("datasets", "pyarrow", "tokenizers")}
    used["python"] = ".".join(platform.python_version_tuple()[:2])
    (HERE / "versions.json").write_text(json.dumps(used) + "\n")


if __name__ == "__main__":
    main()
