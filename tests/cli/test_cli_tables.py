"""Files as people save them give the rows of a clean file, or a message that names the cause."""

import csv
import datetime
import decimal
import io
import json
import re
import sys
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from outlines_mlx.cli.errors import CommandError
from outlines_mlx.cli.readers import json_records, open_table
from outlines_mlx.cli.readers.records import text_in
from outlines_mlx.cli.readers.small_files import read_choices, read_prior, read_schema

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32", "cp1252"]
CELL = st.lists(
    st.sampled_from(["007", "café ", "€ ", "a", " ", ",", ";", "\t", '"', "\n", "=", "{", "\\"]),
    max_size=6,
).map("".join)
ROWS = st.lists(st.tuples(CELL, CELL.filter(str.strip)), min_size=1, max_size=5)


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def read(path, wanted=("text",), **how):
    """The wanted values of each row, or its problem."""
    rows = open_table(Path(path), wanted, **how)()
    return [row.problem or tuple(text_in(row.values, name) for name in wanted) for row in rows]


@given(
    rows=ROWS,
    encoding=st.sampled_from(ENCODINGS + UNMARKED),
    separator=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Text"]], [["Report, 2024; final", ""], []], [["sep=;"]]]),
    header=st.sampled_from([["id", "text"], [" ID", "Text "], ["Id", "TEXT", ""]]),
    blank=st.sampled_from([[], [[]], [["", ""]]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    rows, encoding, separator, newline, title, header, blank, quoting
):
    # These can look like several rows of a TSV without quoting, and are then refused.
    assume(separator != "\t" or not any({"\n", "\t"} <= set("".join(row)) for row in rows))
    text = io.StringIO()
    body = [line for row in rows for line in (row, *blank)]
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting)
    writer.writerows([*title, header, *body])
    path = saved("in.csv", text.getvalue().replace("\n", newline).encode(encoding))
    named = encoding if encoding in UNMARKED else None
    assert read(path, ["id", "text"], encoding=named) == rows
    assert read(path, ["text"], encoding=named) == [row[1:] for row in rows]


@given(
    rows=ROWS,
    encoding=st.sampled_from(ENCODINGS),
    name=st.sampled_from(["in.json", "in.jsonl"]),
    as_list=st.booleans(),
    indent=st.sampled_from([None, 2]),
    block=st.integers(1, 200),
)
def test_json_reads_the_same_in_either_layout_and_any_blocks(
    rows, encoding, name, as_list, indent, block
):
    objects = [{"id": first, " Text": second} for first, second in rows]
    parts = [objects] if as_list else objects
    text = "\n\n".join(
        json.dumps(part, indent=indent if as_list else None, ensure_ascii=False) for part in parts
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("outlines_mlx.cli.readers.text._BLOCK_BYTES", block)
        assert read(saved(name, text.encode(encoding)), ["id", "text"]) == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", '007\r\n\r\n a, "b"\ttext \r\n', ["007", ' a, "b"\ttext ']),
        ("a.csv", "```csv\ntext\nhi\n```\n", ["hi"]),
        ("a.txt", "id\ttext\r\n1\thi\r\n".encode("utf-16"), ["hi"]),
        ("a.csv", 'text\nhello, world\n"a, b"\n', ["hello, world", "a, b"]),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "id,text\n1,a\n\ufeffid,text\n2,b\n\x1a", ["a", "b"]),
        ("a.csv", "text\n" + "a" * 200_000, ["a" * 200_000]),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n3\tx', ['"Hi" she said', '"open', "x"]),
        ("a.json", '["a", {"text": 1.50}, {"text": 1e3}, {"text": NaN}]', ["a", "1.50", "1e3", ""]),
        ("a.jsonl", '{"text": ["é", true, {"a": 1.50}]}', ['["é", true, {"a": 1.50}]']),
        ("a.jsonl", '["a", "b"]\n', ["a", "b"]),
        ("a.csv", "id,text\n1,a|text|b\n2,c\n", ["a|text|b", "c"]),
        ("a.csv", "id;Good, bad, or neither?;text\n1;a;b, c\n", ["b, c"]),
        ("a.csv", 'id,"Two\nlines; or more",text\n1,a,b\n', ["b"]),
        ("a.csv", 'Text\n\n"Two\nlines";text\na;b\n', ["b"]),
        ("a.csv", "Export; final\nid|text\n1|a\n2|text\n", ["a", "text"]),
        ("a.csv", "'tis,text,'twas'\n1,'a',b\n", ["'a'"]),
        ("a.csv", 'id,text\n0,"naïve café €5"\n', ["naïve café €5"]),
        ("a.txt", "50°C\n", ["50°C"]),
        ("a.txt", "\x1b[31mred\x1b[0m\n", ["\x1b[31mred\x1b[0m"]),
        ("a.txt", "é" * 40_000 + "a" + "é" * 40_000, ["é" * 40_000 + "a" + "é" * 40_000]),
        ("a.txt", "padded\0\0\n", ["padded\0\0"]),
        ("a.csv", "Made by,Ann\n\nid,text\n1,a\n", ["a"]),
        ("a.csv", "# Made by,Ann\nid,text\n1,a\n", ["a"]),
        ("a.csv", "id,text,label,note\n1,a,red\n2,b,red\n3,c,red,x\n4,d\n", [*"abcd"]),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_values_are_read_as_typed(name, content, expected):
    assert read(saved(name, content)) == [(text,) for text in expected]


def test_a_bad_line_spoils_only_its_own_row():
    first, second, third = read(saved("a.csv", 'id,text\n1,a, b\n2,"a" b\n3,c\n'))
    assert "line 2 has 3 cells" in first
    assert "line 3 has a stray quote" in second
    assert third == ("c",)
    assert read(saved("a.jsonl", '{"text": 1, "text": 2}')) == [
        "line 1: the key 'text' appears twice"
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "holds no rows"),
        ("a.csv", "Title\nid;body\n1;a", "no column 'text', only 'id', 'body'"),
        ("a.csv", "Text,TEXT\na,b", "2 columns named 'text'"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote opens and is not closed"),
        (
            "a.csv",
            b"text\n" + "café au lait\n".encode() * 9000 + b"\xe9\n",
            "line 9002: this is not UTF-8",
        ),
        ("a.csv", "text\nпривет".encode("cp1251"), "--encoding"),
        ("a.csv", "text\nこんにちは".encode("shift_jis"), "--encoding"),
        (
            "a.csv",
            "id;text\r\n1;a\r\n2;przesyłka\r\n".encode("cp1250"),
            "line 3: this is not UTF-8 text; name its encoding with --encoding",
        ),
        ("a.csv", "id,text\r1,a\r2,b\r3,été\r".encode("mac_roman"), "line 4: this is not UTF-8"),
        ("a.jsonl", '"a"\n"café"'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "hi\nthere".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", "hi\nthere".encode("utf-32"), "--encoding"),
        ("a.csv", "body,kind\na,text\nb,image\n", "line 2 names the columns but may be a row"),
        ("a.csv", "body\na\ntext\nb\n", "line 3 names the columns but may be a row"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\t5"\n', "line 2: quotes make one row"),
        ("a.json", '[\n"a",\n"b" "c"]', "line 3, column 5: not valid JSON"),
        ("a.json", '["a", "b', "unterminated string"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.json", '{"id": [1, 2], "text": ["a", "b"]}', "not a list of rows"),
        ("a.csv", "id,body,kind\n1,a,image\n2,b,text\n", "line 3 names the columns but may"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", "workbook without a password"),
        ("a.xlsx", "text", "cannot be read as an .xlsx workbook"),
        ("a.csv.gz", b"\x1f\x8b", "unpack or convert it"),
        ("a.jsonl", '{\n  "text": "a"\n}\n{\n  "text": "b"\n}', "not a row a line"),
        ("a.jsonl", '["text", "label"]\n["hi", "red"]\n', "line 2, column 1: not valid JSON"),
        ("a.json", '[{"text": 1, "text": 2}]', "the key 'text' appears twice"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.dat", "text", "--input-format"),
        (
            "a.json",
            '[\n"a",\n' + "[" * 100_000,
            "nested too deeply",
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_read_names_its_cause(name, content, cause):
    with pytest.raises(CommandError, match=re.escape(cause)):
        read(saved(name, content))


def test_a_json_list_past_the_limit_points_to_json_lines(monkeypatch):
    monkeypatch.setattr(json_records, "LIST_BYTES", 10)
    assert read(saved("a.json", '["a", "b"]')) == read(saved("b.json", '"a"\n"b"' + "\n" * 9))
    with pytest.raises(CommandError, match=r"over 10 bytes.*save it as JSON Lines"):
        read(saved("a.json", '["a", "bb"]'))


def test_a_repeated_column_does_not_take_the_name_of_another():
    assert read(saved("a.csv", "a,a,a_2\n1,2,3\n"), ["a_2"]) == [("3",)]


@pytest.mark.parametrize(
    ("name", "content", "expected", "notice"),
    [
        ("a.csv", "Title\nid,text\n1,a\n", ["a"], "line 2: taking this for the header"),
        ("a.tsv", 'id\ttext\n1\t"a"\n2\t"b" c\n', ['"a"', '"b" c'], "line 3: a quote does not"),
        ("a.tsv", '\nid\ttext\t\n1\t"a\nb"\n', ["a\nb"], ""),
    ],
)
def test_a_doubtful_reading_is_pointed_out_once(capsys, name, content, expected, notice):
    table = open_table(saved(name, content), ["text"])
    for _ in range(2):
        assert [row.values["text"] for row in table()] == expected
    said = capsys.readouterr().err
    assert notice in said
    assert said.count("\n") == bool(notice)


@pytest.mark.parametrize(
    "broken", ["2,first\nsecond,red", "2,b,first\nsecond", "2,first\n\nsecond,red"]
)
def test_the_halves_of_a_row_with_an_unquoted_line_break_both_fail(broken):
    first, *halves, last = read(saved("a.csv", f"id,text,label\n1,a,red\n{broken}\n3,c,red\n"))
    assert ["may be one row" in half for half in halves] == [True, True]
    assert first == ("a",)
    assert last == ("c",) or broken.endswith("\nsecond")  # That line may start the last row too.


@pytest.mark.parametrize("encoding", ["windows-1250", "cp852", "mac_latin2", "utf-16-be"])
def test_a_named_encoding_holds_unless_a_mark_says_otherwise(encoding):
    for written in (encoding, "utf-8-sig", "utf-16"):
        path = saved("a.csv", "text\nprzesyłka".encode(written))
        assert read(path, encoding=encoding) == [("przesyłka",)]


def test_encoding_and_format_can_be_stated():
    path = saved("a.dat", "text\nпривет".encode("cp1251"))
    assert read(path, kind="csv", encoding="cp1251") == [("привет",)]


def test_a_workbook_is_read_as_it_is_shown():
    cells = [("007", "@"), (7, "000"), (1.5, "0.00"), (3.0, "General"), (0.1 + 0.2, "General")]
    cells += [(0.125, "0%"), (datetime.date(2024, 3, 1), "d/m/yy"), ("a_x000D_\nb", "@")]
    book = openpyxl.Workbook()
    book.active.append(["Notes on the next sheet"])
    sheet = book.create_sheet("Data")
    for line in (["Tickets"], [], [None, "Text "]):
        sheet.append(line)
    for row, (value, number_format) in enumerate(cells, 5):
        sheet.cell(row, 2, value).number_format = number_format
    book.save("a.xlsx")
    expected = ["007", "007", "1.50", "3", "0.3", "12.5%", "2024-03-01", "a\nb"]
    assert read("a.xlsx") == [(text,) for text in expected]

    book.create_sheet("More").append(["text"])
    book.save("a.xlsx")
    with pytest.raises(CommandError, match="'Data', 'More' all fit; choose one with --sheet"):
        read("a.xlsx")
    assert len(read("a.xlsx", sheet="data")) == len(cells)


def test_parquet_values_become_plain_data():
    columns = {
        "Text": ["007"],
        "share": pa.array([0.1], pa.float32()),
        "none": [float("nan")],
        "price": [decimal.Decimal("1.50")],
        "day": [datetime.date(2024, 3, 1)],
        "tags": [[b"a"]],
    }
    pq.write_table(pa.table(columns), "a.parquet")
    (row,) = open_table(Path("a.parquet"), ["text"])()
    assert list(row.values.values()) == ["007", 0.1, None, "1.50", "2024-03-01", ["a"]]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    monkeypatch.delitem(sys.modules, "outlines_mlx.cli.readers.workbook", raising=False)
    monkeypatch.delattr("outlines_mlx.cli.readers.workbook", raising=False)
    with pytest.raises(CommandError, match=re.escape("outlines-mlx[tables]")):
        read(saved("a.xlsx", ""))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', '"a"'),
        ("a.csv", "id,text\n", "1,%s\n", "1,a"),
    ],
)
def test_a_file_is_never_held_whole(name, start, row, end):
    path = saved(name, start + row % ("word " * 60) * 8000 + end)
    tracemalloc.start()
    count = sum(1 for _ in open_table(path, ["text"])())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 8001
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_small_files_read_the_same_in_any_unicode_encoding(encoding):
    def file(name, text):
        return saved(name, text.replace("\n", "\r\n").encode(encoding))

    for name, text in [
        ("a.txt", "# Exported\n007 \n\ncafé, bar\n"),
        ("a.csv", 'Label;\n007;\n"café, bar";\n'),
        ("a.json", '["007",\n"café, bar"]'),
    ]:
        assert read_choices(file(name, text)) == ["007", "café, bar"]
    assert read_schema(file("s.json", '```json\n{"const": "café"}\n```\n')) == {"const": "café"}
    assert read_prior(file("p.json", '{"café": -1.5}'), ["café"]) == ({"café": -1.5}, {})


@pytest.mark.parametrize(
    ("reader", "name", "content", "cause"),
    [
        (read_choices, "a.txt", "a\nb\na ", "'a' is listed twice"),
        (read_choices, "a.txt", b"a\ncaf\xe9", "line 2: this is not UTF-8 text; save it as UTF-8"),
        (read_choices, "a.txt", "My labels\n\na\nb\nc", "like a title"),
        (read_choices, "a.csv", "1,a\n2,b", "line 1: a choices file has one column"),
        (read_choices, "a.json", '{"a": 1}', "expected a list"),
        (read_schema, "a.json", '{\n"type": "object"\n]', "line 3, column 1"),
        (read_schema, "a.json", '{"type": "object", "type": "array"}', "'type' appears twice"),
        (read_schema, "a.json", "[]", "a JSON Schema is an object"),
        (lambda path: read_prior(path, ["a"]), "a.json", '{"b": 1}', "no score for the choice 'a'"),
        (lambda path: read_prior(path, ["a"]), "a.json", '{"a": NaN}', "not a number"),
    ],
)
def test_a_bad_small_file_names_its_cause(reader, name, content, cause):
    with pytest.raises(CommandError, match=re.escape(cause)):
        reader(saved(name, content))
