import base64
import json
import random

import pyarrow as pa
import pytest

import shardfmt
from tests.fuzz.targets import TARGETS, run


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_reads_or_refuses_its_seeds_with_a_byte_changed(tmp_path, name):
    choose = random.Random(0)
    seeds = list(TARGETS[name][1](tmp_path))
    for seed in seeds:
        run(name, seed, tmp_path)
    for seed in choose.choices(seeds, k=30):
        place = choose.randrange(len(seed))
        run(name, seed[:place] + choose.randbytes(1) + seed[place + 1 :], tmp_path)


def schema_bytes(**columns):
    return pa.schema(columns).serialize().to_pybytes()


TOKENS = pa.list_(pa.int64())


@pytest.mark.parametrize(
    "schema",
    [
        schema_bytes(input_ids=TOKENS, t=pa.string(), image=pa.binary()).replace(
            b"\1\x40\0\0\0", b"\1\x80\0\0\0"
        ),
        schema_bytes(input_ids=TOKENS, t=TOKENS, image=pa.binary()),
        schema_bytes(input_ids=TOKENS, t=pa.string(), image=pa.binary(), more=TOKENS),
    ],
    ids=["an unknown type", "another type", "a list without lengths"],
)
def test_a_manifest_whose_schema_does_not_fit_its_dataset_is_called_damaged(tmp_path, schema):
    (body,) = TARGETS["manifest"][1](tmp_path)
    sound = json.loads(b"{" + body)["schema"].encode()
    run("manifest", body.replace(sound, base64.b64encode(schema)), tmp_path)
    with pytest.raises(shardfmt.DamageError, match="does not follow the format"):
        shardfmt.open(tmp_path / "changed")
