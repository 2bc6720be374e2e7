import datetime as dt
import decimal
import json
import re
import struct

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import shardfmt
from shardfmt.format.ids import content_ids
from tests.support import ROOT, write

SPEC = (ROOT / "docs/format.md").read_text(encoding="utf-8")
VECTORS = re.findall(r"^\| `(\{.*\})` \| `([0-9a-f]{32})` \|$", SPEC, re.MULTILINE)


def test_the_specs_vectors_hold_in_typed_and_in_mixed_columns(tmp_path):
    records, ids = [json.loads(text) for text, _ in VECTORS], [name for _, name in VECTORS]
    assert len(VECTORS) == 10 and len(set(ids)) == 8
    assert [sample["__id__"] for sample in write(tmp_path / "all", records)] == ids
    assert [write(tmp_path / str(n), [r])[0]["__id__"] for n, r in enumerate(records)] == ids


def n(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


MOMENT = dt.datetime(1969, 12, 31, 23, 59, 59, 500_000)


@pytest.mark.parametrize(
    ("value", "kinds", "encoding"),
    [
        (False, [pa.bool_()], b"F"),
        (-3, [pa.int8(), pa.int64(), pa.float16(), pa.float64()], b"i" + n(-3)),
        (2**63, [pa.uint64()], b"I" + n(19) + b"9223372036854775808"),
        (2.0**63, [pa.float32()], b"f" + struct.pack("<d", 2**63)),
        (0.5, [pa.float16(), pa.float64()], b"f" + struct.pack("<d", 0.5)),
        (-float("nan"), [pa.float32(), pa.float64()], b"f" + n(0x7FF8000000000000)),
        (
            decimal.Decimal("-10.50"),
            [pa.decimal128(4, 2), pa.decimal256(50, 9)],
            b"d" + n(5) + b"-10.5",
        ),
        ("\u00e9", [pa.string(), pa.large_string(), pa.string_view()], b"s" + n(2) + b"\xc3\xa9"),
        (b"ab", [pa.binary(), pa.binary(2)], b"b" + n(2) + b"ab"),
        (
            [1, None],
            [pa.list_(pa.int8()), pa.list_(pa.int64(), 2)],
            b"l" + n(2) + b"i" + n(1) + b"n",
        ),
        ([(True, None)], [pa.map_(pa.bool_(), pa.int8())], b"l" + n(1) + b"l" + n(2) + b"Tn"),
        ({"b": True, "c": None, "B": False}, [None], b"{s" + n(1) + b"BFs" + n(1) + b"bT}"),
        (dt.date(1969, 12, 30), [pa.date32(), pa.date64()], b"D" + n(-2)),
        (MOMENT, [pa.timestamp("ms"), pa.timestamp("ns")], b"L" + n(-1, 5 * 10**8)),
        (
            MOMENT,
            [pa.timestamp("ms", "UTC"), pa.timestamp("us", "+02:00")],
            b"Z" + n(-1, 5 * 10**8),
        ),
        (dt.time(0, 1), [pa.time32("s"), pa.time64("ns")], b"H" + n(60, 0)),
        (dt.timedelta(seconds=2), [pa.duration("s"), pa.duration("us")], b"P" + n(2, 0)),
        ((1, 2, 3), [pa.month_day_nano_interval()], b"v" + struct.pack("<iiq", 1, 2, 3)),
    ],
    ids=lambda value: "" if isinstance(value, list) else ascii(value)[:20],
)
def test_each_type_is_encoded_as_the_spec_says(tmp_path, value, kinds, encoding):
    for number, kind in enumerate(kinds):
        data = shardfmt.convert(pa.table({"v": pa.array([value], kind)}), tmp_path / str(number))
        assert data[0]["__id__"] == xxhash.xxh3_128_hexdigest(b"{s" + n(1) + b"v" + encoding + b"}")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_lists_of_any_floats_are_encoded_as_the_spec_says(dtype):
    def encoding(value):
        if value != value:
            return b"f" + n(0x7FF8_0000_0000_0000)
        is_whole = value.is_integer() and -(2**63) <= value < 2**63 and str(value) != "-0.0"
        return b"i" + n(int(value)) if is_whole else b"f" + struct.pack("<d", value)

    drawn = np.frombuffer(np.random.default_rng(0).bytes(2**15), dtype)
    with np.errstate(over="ignore"):
        edges = np.array(
            [0.0, -0.0, 1, -1, 0.5, 2.0**63, -(2.0**63), np.inf, -np.inf, -np.nan], dtype
        )
    values = np.concatenate([edges, drawn])
    records = pa.StructArray.from_arrays([pa.array([values])], ["v"])
    items = b"".join(map(encoding, values.tolist()))
    expected = b"{s" + n(1) + b"vl" + n(len(values)) + items + b"}"
    assert content_ids(records).to_pylist() == [xxhash.xxh3_128_digest(expected)]


def test_a_tensor_is_encoded_as_the_spec_says(tmp_path):
    flat, shape = b"l" + n(1) + b"i" + n(7), b"xl" + n(2) + (b"i" + n(1)) * 2
    data = write(tmp_path, [{"v": np.array([7])}, {"v": np.array([[7]])}])
    assert [sample["__id__"] for sample in data] == [
        xxhash.xxh3_128_hexdigest(b"{s" + n(1) + b"v" + value + b"}")
        for value in (flat, shape + flat)
    ]
