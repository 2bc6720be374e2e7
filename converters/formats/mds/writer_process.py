"""Driving the real MDSWriter, here or in another Python that has it.

That Python runs this file's text, so it may import only NumPy and mosaicml-streaming. Samples
reach it on standard input: a line of JSON each, then the bytes and arrays that the line sizes.
"""

import decimal
import json
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

Sample = dict[str, Any]


def write(folder: str, encodings: dict[str, str], samples: Iterable[Sample]) -> None:
    from streaming import MDSWriter

    with MDSWriter(out=folder, columns=encodings, hashes=["xxh64"]) as writer:
        for sample in samples:
            writer.write(sample)


def send(stream: IO[bytes], encodings: dict[str, str], samples: Iterable[Sample]) -> None:
    stream.write(json.dumps(encodings).encode() + b"\n")
    for sample in samples:
        line, data = dict(sample), []
        for name, encoding in encodings.items():
            value = sample[name]
            if encoding == "bytes" or encoding.startswith("ndarray"):
                data.append(value if encoding == "bytes" else value.tobytes())
                line[name] = len(data[-1]), getattr(value, "shape", None)
        stream.writelines([json.dumps(line, default=str).encode(), b"\n", *data])


def _received(stream: IO[bytes], encodings: dict[str, str]) -> Iterator[Sample]:
    while line := stream.readline():
        sample = json.loads(line)
        for name, encoding in encodings.items():
            if encoding == "bytes":
                sample[name] = stream.read(sample[name][0])
            elif encoding.startswith("ndarray"):
                size, shape = sample[name]
                items = np.frombuffer(stream.read(size), encoding.split(":")[1])
                sample[name] = items.reshape(shape)
            elif encoding == "str_decimal":
                sample[name] = decimal.Decimal(sample[name])
        yield sample


if __name__ == "__main__":
    _encodings = json.loads(sys.stdin.buffer.readline())
    write(sys.argv[1], _encodings, _received(sys.stdin.buffer, _encodings))
