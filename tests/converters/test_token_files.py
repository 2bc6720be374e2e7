"""Corpora that were tokenised elsewhere: Megatron's pairs, NumPy files and bare numbers."""

import gzip
import struct

import numpy as np
import pytest

import shardfmt
from shardfmt.converters.formats.token_files import megatron, samples
from tests.converters.reading import chunks, places, read, saved

EOS = 99
CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(samples, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(megatron, "_DOCUMENTS_AT_ONCE", 7)


def documents(count=40, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.choice([0, 1, 3, 15, 16, 70], count)
    return [[*random.integers(10, EOS, length).tolist(), EOS] for length in lengths]


def joined(lists, kind="u2"):
    return np.array([token for each in lists for token in each], kind)


def save_megatron(prefix, sequences, kind="u2", bounds=None, modes=(), code=None):
    lengths = np.array([len(each) for each in sequences], "<i4")
    bounds = np.array(range(len(sequences) + 1) if bounds is None else bounds, "<i8")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(kind).itemsize
    header = b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ", 1, code or CODES[kind], len(lengths), len(bounds)
    )
    tables = [each.tobytes() for each in (lengths, offsets, bounds, np.array(modes, "i1"))]
    saved(prefix.with_suffix(".idx"), b"".join([header, *tables]))
    return saved(prefix.with_suffix(".bin"), joined(sequences, kind).tobytes())


def tokens(source, pieces=1, **options):
    return [list(record["input_ids"]) for record in read(source, pieces, **options)]


def column(records, name):
    return [None if each.get(name) is None else list(each[name]) for each in records]


@pytest.mark.parametrize("kind", CODES)
def test_megatron_files_of_every_type_give_their_documents(tmp_path, kind):
    path = save_megatron(tmp_path / "a", documents(), kind)
    assert all(tokens(path, pieces) == documents() for pieces in (1, 3, 100))


def test_megatron_floats_are_read_whichever_code_a_release_gave_them(tmp_path):
    assert tokens(save_megatron(tmp_path / "a", documents(), "f4", code=6)) == documents()
    assert tokens(save_megatron(tmp_path / "b", documents(), "f8", code=7)) == documents()


def test_a_megatron_corpus_is_read_once_however_it_is_named(tmp_path):
    data = save_megatron(tmp_path / "a", documents())
    index = data.with_suffix(".idx")
    for source in (index, tmp_path / "a", tmp_path, tmp_path / "a.*", [data, index], [index, data]):
        assert tokens(source) == documents()
    assert places(data, 3)[-1] == "document 39"


def test_a_document_joins_its_sequences_and_keeps_their_lengths(tmp_path):
    sequences = [[1, 2], [3], [4, 5], [6], [7, 8]]
    path = save_megatron(tmp_path / "a", sequences, bounds=[0, 2, 2, 3])
    for pieces in range(1, 6):
        records = read(path, pieces)
        assert column(records, "input_ids") == [[1, 2, 3], [], [4, 5], [6], [7, 8]]
        assert column(records, "sequence_lengths") == [[2, 1], None, None, None, None]
    assert tokens(save_megatron(tmp_path / "b", sequences, bounds=[0]), 2) == sequences
    assert tokens(save_megatron(tmp_path / "c", [])) == []


def test_multimodal_documents_keep_their_modes_and_are_warned_of(tmp_path):
    path = save_megatron(tmp_path / "a", [[1], [2, 3], [-(2**31)]], "i4", [0, 1, 3], [0, 0, 1])
    with pytest.warns(UserWarning, match="document 1: with a sequence that is not text"):
        records = read(path)
    assert column(records, "input_ids") == [[1], [2, 3, -(2**31)]]
    assert column(records, "sequence_modes") == [[0], [0, 1]]
    assert column(records, "sequence_lengths") == [[1], [2, 1]]


def test_documents_that_lack_the_declared_end_token_are_warned_of(tmp_path):
    path = save_megatron(tmp_path / "a", [[], [5, 1], [], [1, 7], [1]])
    with pytest.warns(UserWarning, match="1 sample without the declared end token.*document 3"):
        shardfmt.convert(path, tmp_path / "out", eos_token=1, workers=1)


def test_damage_to_a_megatron_index_never_changes_the_tokens_unnoticed(tmp_path):
    sequences = documents(6)
    index = save_megatron(tmp_path / "a", sequences).with_suffix(".idx")
    whole = index.read_bytes()
    damaged = [whole[:size] for size in range(len(whole))]
    damaged += [whole[:n] + bytes([whole[n] ^ 0x81]) + whole[n + 1 :] for n in range(len(whole))]
    for content in damaged:
        index.write_bytes(content)
        with pytest.raises(shardfmt.InputError, match=r"a\.idx"):
            tokens(tmp_path / "a.bin", 2)


def test_a_megatron_corpus_that_is_not_whole_is_refused(tmp_path):
    data = save_megatron(tmp_path / "a", documents())
    for content in (data.read_bytes()[:-2], data.read_bytes() + b"\0\0"):
        with pytest.raises(shardfmt.InputError, match=r"a\.bin has \S+ bytes, but \S+a\.idx lists"):
            tokens(saved(data, content))
    data.unlink()
    with pytest.raises(shardfmt.InputError, match="only an index"):
        tokens(tmp_path / "a.idx")
    with pytest.raises(shardfmt.InputError, match="document 1: -5 is not the id of a token"):
        tokens(save_megatron(tmp_path / "b", [[1], [2, -5]], "i2"))


@pytest.mark.parametrize("seed", range(3))
def test_bare_tokens_are_cut_at_the_end_token_wherever_the_pieces_meet(tmp_path, seed):
    expected = documents(12, seed)
    path = saved(tmp_path / "a.bin", joined(expected).tobytes())
    for pieces in (1, 2, 5, 17, 1000):
        assert tokens(path, pieces, token_type="uint16", eos_token=EOS) == expected


def test_tokens_after_the_last_end_token_are_kept_and_counted(tmp_path):
    path = saved(tmp_path / "a.bin", joined([[1, EOS], range(40)]).tobytes())
    for pieces in (1, 4):
        with pytest.warns(UserWarning, match="token 2: that ends with its file") as caught:
            found = tokens(path, pieces, token_type="uint16", eos_token=EOS)
        assert found == [[1, EOS], list(range(40))]
        assert len(caught) == 1
    with pytest.warns(UserWarning, match="1 token file with no end token"):
        shardfmt.convert(path, tmp_path / "out", token_type="uint16", eos_token=98, workers=1)


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"\xff\xff\xff\xff", b'{"', b"PAR1", b"\xff\xfe"])
def test_tokens_that_spell_another_formats_signature_are_tokens(tmp_path, start):
    expected = [[*np.frombuffer(start, "<u2").tolist(), EOS], *documents()]
    assert tokens(save_megatron(tmp_path / "a", expected)) == expected
    bare = saved(tmp_path / "b.dat", joined(expected).tobytes())
    assert tokens(bare, token_type="uint16", eos_token=EOS) == expected


def test_headers_say_the_type(tmp_path):
    expected = documents()
    for kind in ("u1", "<u2", ">i4", "i8"):
        np.save(tmp_path / "a.npy", joined(expected, kind))
        assert tokens(tmp_path / "a.npy", 3, eos_token=EOS) == expected
    packed = saved(tmp_path / "b.npy.gz", gzip.compress((tmp_path / "a.npy").read_bytes()))
    assert tokens(packed, 3, eos_token=EOS) == expected
    header = struct.pack("<3i", 20240520, 1, len(joined(expected))).ljust(1024, b"\0")
    llm_c = saved(tmp_path / "c.bin", header + joined(expected).tobytes())
    assert tokens(llm_c, 3, eos_token=EOS, token_type="uint16") == expected
    headless = saved(tmp_path / "d.npy", joined(expected, "u4").tobytes())
    assert tokens(headless, 3, eos_token=EOS, token_type="uint32") == expected


def test_the_end_of_a_matrixs_row_ends_a_sample(tmp_path):
    np.save(tmp_path / "a.npy", rows := np.arange(90, 120).reshape(6, 5))
    assert tokens(tmp_path / "a.npy", 4) == rows.tolist()
    assert tokens(tmp_path / "a.npy", 4, eos_token=91)[:3] == [[90, 91], [92, 93, 94], [*rows[1]]]


def test_padding_that_becomes_samples_gets_a_warning(tmp_path):
    rows = [[1, 2, EOS, EOS, EOS], [3, 4, EOS, 0, 0], [EOS, 5, EOS, 0, 6]]
    np.save(tmp_path / "a.npy", np.array(rows))
    with pytest.warns(UserWarning, match=r"3 samples of nothing but a row's padding.*token 3\b"):
        shardfmt.convert(tmp_path / "a.npy", tmp_path / "out", eos_token=EOS, pad_token=0)


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("An array was unpickled.",)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([Explosive()]), "holds object"),
        (np.ones(4, "f4"), "holds float32"),
        (np.ones((2, 2, 2), "i4"), r"shape \(2, 2, 2\)"),
        (np.ones((2, 3), "i4", order="F"), "column by column"),
        (np.array([1, -100, EOS]), "token 1: -100 is not the id of a token"),
    ],
)
def test_arrays_that_are_not_tokens_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(shardfmt.InputError, match=message):
        tokens(tmp_path / "a.npy", eos_token=EOS)


def test_a_numpy_file_that_is_cut_or_joined_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", joined(documents()))
    whole = (tmp_path / "a.npy").read_bytes()
    for content in (whole[:20], whole[:-2], whole + whole):
        for name, data in (("b.npy", content), ("b.npy.gz", gzip.compress(content))):
            with pytest.raises(shardfmt.InputError, match="Get a whole copy"):
                tokens(saved(tmp_path / name, data), eos_token=EOS)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("u2", {"eos_token": EOS}, "name their type"),
        ("u2", {"token_type": "uint16"}, "does not say where its samples end"),
        ("u2", {"token_type": "uint16", "eos_token": 128001}, "no token in it is 128001"),
        ("u4", {"token_type": "uint16", "eos_token": EOS}, "holds a wider type than uint16"),
        ("u2", {"token_type": "uint32", "eos_token": EOS}, "may not hold uint32"),
        ("u2", {"token_type": "uint16", "tokenizer": "bytes"}, "holds tokens already"),
    ],
)
def test_a_wrong_or_missing_option_is_named(tmp_path, kind, options, message):
    path = saved(tmp_path / "a.bin", (joined(documents() * 2, kind) * 9).tobytes())
    with pytest.raises(shardfmt.InputError, match=message):
        list(chunks(path, **options))


def test_other_data_keeps_its_format_under_the_ending_bin_and_beside_token_files(tmp_path):
    assert read(saved(tmp_path / "a.bin", '{"a": 1}\n')) == [{"a": 1}]
    save_megatron(tmp_path / "in/a", documents())
    saved(tmp_path / "in/a.jsonl", '{"a": 1}\n')
    with pytest.warns(UserWarning, match="Skipped"):
        assert read(tmp_path / "in") == [{"a": 1}]
    with pytest.warns(UserWarning, match="Skipped"):
        assert tokens(tmp_path / "in", format="tokens") == documents()


def test_every_kind_of_file_and_any_workers_make_the_same_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "CHUNK_TOKENS", 2**20)
    monkeypatch.setattr(megatron, "_DOCUMENTS_AT_ONCE", 2**16)
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 500)
    expected = documents()
    np.save(tmp_path / "a.npy", joined(expected))
    made = [
        shardfmt.convert(source, tmp_path / f"out{number}", eos_token=EOS, workers=workers)
        for number, (source, workers) in enumerate(
            [
                (tmp_path / "a.npy", 1),
                (tmp_path / "a.npy", 2),
                (save_megatron(tmp_path / "b", expected), 1),
            ]
        )
    ]
    with shardfmt.Writer(tmp_path / "written") as writer:
        for each in expected:
            writer.write({"input_ids": each})
    ids = [sample["__id__"] for sample in shardfmt.open(tmp_path / "written")]
    for data in made:
        assert [sample["input_ids"].tolist() for sample in data] == expected
        assert [sample["__id__"] for sample in data] == ids
    assert len(made[0]._reader.manifest.shards) > 1
    assert made[0]._reader.manifest == made[1]._reader.manifest
