import csv
import io
import json
import random

import pyarrow as pa
import pytest

import shardfmt
from shardfmt import InputError, UsageError
from shardfmt.converters.options import Options
from tests.converters.reading import places, read, saved, set_aside, sources
from tests.support import public_files, user_columns

ROWS = [
    ["zip", "price", "text"],
    ["08123", "1.50", "Zo\u00eb, and; more"],
    ["1e5", "", 'say "hi"\nagain'],
    ["NA", " 7 ", "true"],
]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


TEXT = written(ROWS)
SAVED_AS = {
    "plain": TEXT,
    "crlf": written(ROWS, lineterminator="\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "no last newline": TEXT[:-1],
    "utf-8 mark": "\ufeff" + written(ROWS, quoting=csv.QUOTE_ALL),
    "excel's unicode text": written(ROWS, delimiter="\t").encode("utf-16"),
    "semicolons": written(ROWS, delimiter=";"),
    "bars": written(ROWS, delimiter="|"),
    "sep line": "\ufeffsep=^\r\n" + written(ROWS, delimiter="^"),
    "blank rows": "\n" + TEXT.replace("\n1e5", "\n\n  \n,,\n1e5") + ",,\n\n",
    "last column empty": written([*row, ""] for row in ROWS),
    "delimiter after each row": written([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "spaces in the header": TEXT.replace("zip,price", "zip ,price ", 1),
    "spaced": "".join(", ".join(json.dumps(c) for c in row) + "\n" for row in ROWS)
    .replace('\\"', '""')
    .replace("\\n", "\n")
    .replace("\\u00eb", "\u00eb"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_however_a_table_was_saved_its_cells_stay_as_typed(tmp_path, form):
    assert read(saved(tmp_path / "a.CSV", SAVED_AS[form])) == RECORDS


TITLES = [
    "Sales\n\n",
    "Sales,,\n,,\n",
    "Sales, 2024\n\n",
    "Sales by town\n",
    "Sales by town,,\n",
    '"Best" towns; all of them\nMade on 2024-01-02\n\n\n',
    "# made by: export, version 2\n# rows: 3\n",
]


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize(
    ("delimiter", "end", "encoding"),
    [(",", "\n", "utf-8"), (";", "\r\n", "utf-8-sig"), ("\t", "\r\n", "utf-16")],
)
def test_a_title_above_the_header_is_left_out_with_a_note(
    tmp_path, title, delimiter, end, encoding
):
    title = title.replace(",,", delimiter * 2).replace("\n", end)
    text = title + written(ROWS, delimiter=delimiter, lineterminator=end)
    path = saved(tmp_path / "a.csv", text.encode(encoding))
    with pytest.warns(UserWarning, match="with a title above the table"):
        assert read(path) == read(path, header=True) == RECORDS
        assert places(path)[0] == f"line {title.count(end) + 2}"


@pytest.mark.filterwarnings("ignore:.*with a title")
def test_a_title_is_left_out_whatever_says_how_to_read_the_rest(tmp_path):
    path = saved(tmp_path / "a.csv", "sep=^\nSales\n\nland^2020\nuk^5\n")
    assert read(path, header=True) == [{"land": "uk", "2020": "5"}]
    assert read(path, header=True, column_names=["a", "b"]) == [{"a": "uk", "b": "5"}]
    assert [record["column_1"] for record in read(path, header=False)] == ["land", "uk"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        ("a,b\n\nc,d\ne,f\n", {}, {"a": "c", "b": "d"}),
        ("a,b\r\r\nc;x,d\r\r\ne;y,f\r\r\n", {}, {"a": "c;x", "b": "d"}),
        ("id,\n\n1,x\n2,y\n", {"header": True}, {"id": "1", "column_2": "x"}),
        ("x,\n\na,b\nc,d\n", {"header": False}, {"column_1": "x", "column_2": ""}),
        ("text\na\nb\n\nc; d\ne; f\n", {}, {"text": "a"}),
        ("text,,\nOne,,\n\nTwo,,\n", {}, {"text": "One"}),
    ],
)
def test_a_first_row_that_fits_the_table_is_no_title(tmp_path, text, options, first):
    assert read(saved(tmp_path / "a.csv", text), **options)[0] == first


@pytest.mark.parametrize("path", public_files("csv/*.csv"))
def test_public_files_read_back(tmp_path, path):
    expected = json.loads(path.with_suffix(".json").read_bytes())
    assert user_columns(shardfmt.convert(path, tmp_path, workers=1)) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1,a\n", {"header": False}, [{"column_1": "1", "column_2": "a"}]),
        ("1,a\n", {"column_names": ["n", "t"]}, [{"n": "1", "t": "a"}]),
        ("x,x\n1,a\n", {"column_names": ["n", "t"], "header": True}, [{"n": "1", "t": "a"}]),
        ("land,2020\nuk,5\n", {"header": True}, [{"land": "uk", "2020": "5"}]),
        ("\n,,\n\n", {"header": False}, []),
        (",t\n0,a\n", {}, [{"column_1": "0", "t": "a"}]),
        ('text\na b\n""\n\nc; d\n', {}, [{"text": "a b"}, {"text": ""}, {"text": "c; d"}]),
        ("a;b\n1,5;2,5\n", {}, [{"a": "1,5", "b": "2,5"}]),
        ("a:b\n1:2,3\n", {"delimiter": ":"}, [{"a": "1", "b": "2,3"}]),
        ('size,t\n5" disk,a\n', {}, [{"size": '5" disk', "t": "a"}]),
        ("caf\u00e9\n\u20ac\n".encode("cp1252"), {"encoding": "cp1252"}, [{"caf\u00e9": "\u20ac"}]),
    ],
)
def test_headers_delimiters_and_encodings(tmp_path, text, options, expected):
    assert read(saved(tmp_path / "a.csv", text), **options) == expected


def test_a_header_that_repeats_the_given_names_does_not_become_a_sample_unasked(tmp_path):
    path = saved(tmp_path / "a.csv", TEXT)
    with pytest.raises(InputError, match=r"holds the names that were given.*--header"):
        read(path, column_names=ROWS[0])
    assert read(path, column_names=ROWS[0], header=True) == RECORDS


def test_a_schema_gives_cells_other_types(tmp_path):
    path = saved(tmp_path / "a.csv", "zip,n,x\n08123,7,1.50\n")
    data = shardfmt.convert(
        path, tmp_path / "out", schema={"n": "int32", "x": "float64"}, workers=1
    )
    assert user_columns(data) == [{"zip": "08123", "n": 7, "x": 1.5}]


def test_a_schema_reads_lists_and_objects_from_cells_of_json(tmp_path):
    rows = [["v", "o"], ["[1, 2]", '{"a": "x"}'], ["", "{}"], ["[]", "null"]]
    schema = {"v": "list<int8>", "o": pa.struct({"a": pa.string()})}
    path = saved(tmp_path / "a.csv", written(rows))
    data = shardfmt.convert(path, tmp_path / "out", schema=schema, workers=1)
    assert data.to_arrow().to_pydict() == {
        "v": [[1, 2], None, []],
        "o": [{"a": "x"}, {"a": None}, None],
    }
    for bad in ("[300]", "[1 2]", "7", "[" * 10_000):
        saved(path, written([*rows, [bad, "{}"]]))
        with pytest.raises(InputError, match=r"line 5: 'v' holds .* does not fit list<int8>"):
            shardfmt.convert(path, tmp_path / "bad", schema=schema, workers=1)


def test_a_header_alone_gives_its_columns(tmp_path):
    data = shardfmt.convert(saved(tmp_path / "a.csv", "a,b\n"), tmp_path / "out", workers=1)
    assert (len(data), data.schema.names) == (0, ["a", "b"])


def test_a_huge_cell_is_read_even_in_the_first_row(tmp_path):
    path = saved(tmp_path / "a.csv", "x" * 5_000_000 + ",b\nc,d\n")
    assert [len(record["column_1"]) for record in read(path, header=False)] == [5_000_000, 1]


def test_the_csv_modules_limit_is_neither_used_nor_changed(tmp_path):
    usual = csv.field_size_limit(3)
    try:
        assert read(saved(tmp_path / "a.csv", TEXT)) == RECORDS
        assert csv.field_size_limit() == 3
    finally:
        csv.field_size_limit(usual)


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello" he said', "plain", 'a 5" disk'],
        ['"opens here', "plain", 'closes here"'],
        ['"never closed', "plain", "plain"],
    ],
)
def test_stray_quotes_in_a_tsv_are_characters(tmp_path, cells):
    path = saved(tmp_path / "a.tsv", "n\tt\n" + "".join(f"1\t{cell}\n" for cell in cells) + "\n")
    assert read(path) == [{"n": "1", "t": cell} for cell in cells]


def test_quotes_that_come_late_in_a_tsv_are_taken_off_or_explained(tmp_path):
    rows = [["n", "t"], *[["1", "plain" * 20]] * 1000, ["2", 'say "hi"'], ["3", "a\tb"]]
    path = saved(tmp_path / "a.tsv", written(rows, delimiter="\t"))
    assert [record["t"] for record in read(path, 3)] == [row[1] for row in rows[1:]]
    saved(path, written([*rows, ["4", "two\nlines"]], delimiter="\t"))
    with pytest.raises(InputError, match=r"line 1005: .*--format csv --delimiter tab"):
        read(path)
    assert read(path, format="csv", delimiter="tab")[-1] == {"n": "4", "t": "two\nlines"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,a\n2,b\n", ": the first row may not be a header, as it holds '1'"),
        ("ham,hi\nspam,buy\nham,bye\nham,so\n", ": the first row may not be a header"),
        ("text\nHi,you\nOh,no\nSo,what\n", ": most rows have 2 cells.*title"),
        ("My notes\nHi, you\nOh, no\nSo, what\n", ": most rows have 2 cells.*title"),
        ("a,b\nx,1,2\ny,3,4\nz,5,6\n", ": most rows have 3 cells.*title"),
        ("id,,\na,b,c\nd,e,f\n", ": the first row leaves 2 of 3 columns without a name"),
        ("About,,Values\nid,text,n\n1,a,2\n3,b,4\n", ": the first row leaves 1 of 3 .*two header"),
        ("a;;b\rc;1\r;d\r\ne;6\r\n", ", line 2: the row has 2 cells"),
        ('a,b\r\r\n"c\nd",e,f\r\r\ng,h,i\r\r\n', ", line 3: the row has 3 cells"),
        ("Sales\n\n1,a\n2,b\n", ": the first row may not be a header"),
        ("Sales\n\n\na,b\n" + "1,2\n" * 20 + "3\n", ", line 25: the row has 1 cell"),
        ("a,a\nx,y\n", ": two columns are named 'a'"),
        ("a,b;c\nd,e;f\n", ": its cells may be separated by any of ',', ';'"),
        ('a,b\n"x\ny",2\n3\n', ", line 4: the row has 1 cell separated by ','"),
        ("a,b\n1,2,3\n", ", line 2: the row has 3 cells"),
        ('a,b\n1,"open\n2,x\n', ", line 2: a quote is never closed"),
        ('a,b\n1,"x"y\n', ", line 2: this is not CSV"),
        (b"a,b\n1,caf\xe9\n", ", line 2: byte 6 is not UTF-8.*--encoding"),
        (b"caf\xe9,b\n1,2\n", ": the header is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16-le"), " is binary, or text that lacks a byte order mark"),
        (b"PK\x03\x04", " is a zip archive or an Excel workbook"),
    ],
)
def test_an_ambiguous_or_faulty_table_gets_a_message_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"a\.csv{message}"):
        read(saved(tmp_path / "a.csv", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,mass\n,kg\na,1\nb,2\n", "first row below the header seems to hold units"),
        ("item,mass\na,1\nb,2\nTotal,3\n", "last row seems to hold totals"),
        ("Our reviews\n\ntext\ngood\nbad\n", "first row may be a title"),
    ],
)
def test_a_row_that_may_be_no_sample_is_kept_with_a_warning(tmp_path, text, message):
    with pytest.warns(UserWarning, match=message):
        assert len(read(saved(tmp_path / "a.csv", text))) == 3


def test_a_bad_row_takes_no_good_one_with_it(tmp_path):
    text = b'n,t\n1,a\n2\n3,"open\n4,b\n5,"c\nc"\n6,\xff\n7,d,e\n8,"open\n9,f\n'
    path = saved(tmp_path / "a.csv", text)
    assert [record["n"] for record in read(path, skip_bad_rows=True)] == ["1", "4", "5", "9"]
    assert set_aside(path) == [
        *[("line 3", "2"), ("line 4", '3,"open'), ("line 8", "6,\\xff")],
        *[("line 9", "7,d,e"), ("line 10", '8,"open')],
    ]


@pytest.mark.parametrize("letters", ['ab,"\n', '"\n', ",\n", "abcdefgh" * 9 + '"', "ab"])
@pytest.mark.parametrize(("block", "mark"), [(16, ""), (1000, ""), (1000, "\ufeffsep=,\n")])
def test_a_table_cut_anywhere_gives_each_row_once(tmp_path, monkeypatch, letters, block, mark):
    for name, value in [("_SMALLEST_QUOTED_PIECE", 1), ("HEAD_SIZE", 64)]:
        monkeypatch.setattr(f"shardfmt.converters.formats.csv.source.{name}", value)
    monkeypatch.setattr("shardfmt.converters.formats.csv.quoting._BLOCK", block)
    monkeypatch.setattr("shardfmt.converters.formats.csv.quoting.MAX_ROW_SIZE", 400)
    choose = random.Random(block)
    cells = ["".join(choose.choices(letters, k=choose.choice([0, 2, 9, 90]))) for _ in range(300)]
    rows = [cells[n : n + 2] for n in range(0, 300, 2) if "".join(cells[n : n + 2]).strip()]
    path = saved(tmp_path / "a.csv", mark + written([["a", "b"], *rows]))
    assert len(sources(path, header=True)[0].split(50)) == 50
    for pieces in (7, 50):
        assert [list(r.values()) for r in read(path, pieces, header=True)] == rows
    assert places(path, 50, header=True) == places(path, header=True)


@pytest.mark.parametrize(
    "options",
    [
        *[{"format": "xlsx"}, {"header": "yes"}, {"column_names": ["a", "a"]}],
        *[{"column_names": []}, {"delimiter": "::"}, {"delimiter": '"'}, {"encoding": "base64"}],
        *[{"encoding": 5}, {"text_unit": "word"}, {"skip_bad_rows": "no"}],
    ],
    ids=str,
)
def test_a_senseless_option_is_refused_by_name(options):
    with pytest.raises(UsageError, match=f"^{next(iter(options))} must"):
        Options(**options)
