"""What the tests do with the real mosaicml-streaming. It runs in that library's own Python."""

import json
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image
from streaming import LocalDataset, MDSWriter
from streaming.base.format.mds.encodings import get_mds_encodings
from streaming.base.util import merge_index


def sample(n):
    """A value for each encoding, under the encoding's name."""
    image = Image.new("RGB", (2, 1), (n, 2, 3))
    integers = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    return {
        **{name: np.iinfo(name).max - n for name in integers},
        **dict.fromkeys(["float16", "float32", "float64", "str_float"], n + 0.5),
        **dict.fromkeys(["pil", "jpeg", "png"], image),
        **dict.fromkeys(["list[pil]", "list[jpeg]", "list[png]"], [image] * n),
        **dict.fromkeys(["jpeg_array", "jpegarray"], (b"one", b"two" * n)),
        "bytes": b"\xff" * n,
        "str": "caf\u00e9" * n,
        "int": -n,
        "str_int": 10**30 + n,
        "str_decimal": Decimal(n) / 8,
        "json": [float("nan"), {"a": "b"}, None][n],
        "ndarray": np.full((n + 1, 2), n, np.uint16),
        "ndarray:int32": np.arange(n * 300 + 1, dtype=np.int32),
        "ndarray:float32:2": np.full(2, n, np.float32),
        "ndarray:uint8:1,2": np.full((1, 2), n, np.uint8),
    }


def write(folder, columns, samples, **options):
    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for each in samples:
            writer.write(each)


def write_all(root):
    assert {name.split(":")[0] for name in sample(0)} == get_mds_encodings() - {"pkl"}
    columns, samples = {name: name for name in sample(0)}, list(map(sample, range(3)))
    for compression in (None, "br", "bz2", "gz:1", "snappy", "zstd:7"):
        options = {"compression": compression, "hashes": ["sha1"] if compression else ["xxh64"]}
        # The limit is below a sample's size, which makes the first shard empty.
        write(root / f"all-{compression}".split(":")[0], columns, samples, size_limit=1, **options)
    for part in range(2):
        write(root / f"merged/{part}", {"n": "int"}, [{"n": part}])
    merge_index(str(root / "merged"), keep_local=True)
    write(root / "pickled", {"object": "pkl"}, [{"object": {1}}])
    write(root / "bypassed", {"meta": "json"}, [{"meta": 1}, {"meta": b"\xff"}, {"meta": 3}])
    write(root / "empty", {"n": "int"}, [])


def show(folder):
    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    data = LocalDataset(str(folder))
    print(json.dumps([data[n] for n in range(len(data))], default=plain))


if __name__ == "__main__":
    {"write": write_all, "show": show}[sys.argv[1]](Path(sys.argv[2]))
