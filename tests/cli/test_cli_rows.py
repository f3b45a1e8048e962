"""No single row stops, slows or spoils a job, and those that failed can be run again."""

import datetime
import json
import re
import signal
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_support import CHOICES, COLOURS, assert_same, files, read_output

from outlines_mlx.cli.jobs import input as job_input
from outlines_mlx.cli.jobs.output import OutputFile
from outlines_mlx.cli.readers import open_table
from outlines_mlx.tasks import Rank

CHAT = [
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "red"},
    {"role": "user", "content": "Another."},
]


def save(name, rows):
    """`rows`, which all have the same keys, in the format that `name` implies."""
    suffix, grid = Path(name).suffix, [list(rows[0]), *(list(row.values()) for row in rows)]
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), name, compression="zstd")
    elif suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in grid:
            book.active.append(line)
        book.save(name)
    elif suffix == ".csv":
        Path(name).write_text("".join(",".join(line) + "\n" for line in grid))
    else:
        lines = [json.dumps(row) for row in rows]
        Path(name).write_text(f"[{','.join(lines)}]" if suffix == ".json" else "\n".join(lines))
    return name


def edit_workbook(name, old, new):
    """For what spreadsheets save and openpyxl does not."""
    with zipfile.ZipFile(name) as book:
        parts = {part: book.read(part) for part in book.namelist()}
    assert any(re.search(old, data) for data in parts.values())
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as book:
        for part, data in parts.items():
            book.writestr(part, re.sub(old, new, data))


def errors(output="out.jsonl"):
    return [row.get("error") or None for row in read_output(output)]


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the library to be ranked."""
    prompts, encode = [], Rank.encode

    def watched(self, prompt):
        prompts.append(prompt)
        return encode(self, prompt)

    monkeypatch.setattr(Rank, "encode", watched)
    return prompts


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json", "in.xlsx", "in.parquet"])
def test_an_oversized_row_fails_alone_and_is_never_tokenised(cli, asked, name, output):
    huge = "word " * 800_000
    texts = ["a", "HUGE" if name == "in.xlsx" else huge, "b"]
    save(name, [{"id": str(n), "text": text} for n, text in enumerate(texts)])
    if name == "in.xlsx":
        edit_workbook(name, b"HUGE", huge.encode())
    assert cli("choice", *files(name, output), *CHOICES).status == 3
    too_long = "the row has 4,000,001 characters, past the limit of 4,000,000"
    assert (errors(output), asked) == ([None, too_long, None], ["a", "b"])
    failed = read_output(output)[1]
    kept = failed.get("input", failed)
    assert (kept["id"], kept["text"]) == ("1", "word " * 40 + "…")


def test_the_limit_counts_every_cell_and_admits_a_row_of_its_size(cli, monkeypatch):
    monkeypatch.setattr(job_input, "ROW_CHARACTERS", 10)
    save("in.jsonl", [{"text": "a", "more": more} for more in ("b" * 9, "b" * 10, ["b" * 6])])
    cli("choice", *files("in.jsonl"), *CHOICES)
    assert errors() == [None, *["the row has 11 characters, past the limit of 10"] * 2]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 600 + "]" * 600, "the row is nested more than 100 deep"),
        ('{"a":' * 100 + "1" + "}" * 100, "the row is nested more than 100 deep"),
        (
            "9" * 5000,
            "Exceeds the limit (4300 digits) for integer string conversion: value has 5000 digits",
        ),
        ('[{"a": 1, "a": 2}]', "the key 'a' appears twice"),
        ("[" * 99 + "-" + "9" * 4300 + "]" * 99, None),
    ],
    ids=["deep lists", "deep objects", "long integer", "repeated key", "at the limits"],
)
def test_json_that_python_cannot_hold_fails_its_own_row(cli, value, cause):
    lines = ['{"text": "a"}', f'{{"text": "b", "more": {value}}}', '{"text": "c"}']
    Path(name := "in.jsonl").write_text("\n".join(lines))
    for _ in ("the first run", "one that reads the output back"):
        assert cli("choice", *files(name), *CHOICES, "--json").json["failed"] == bool(cause)
    assert errors() == [None, cause and f"line 2: {cause}", None]


def test_a_json_line_of_any_depth_fails_alone(cli):
    Path("in.jsonl").write_text('"a"\n{"text": ' + "[" * 100_000 + '\n"b"')
    cli("choice", *files("in.jsonl"), *CHOICES)
    assert errors() == [None, "line 2: it is nested too deeply", None]


@pytest.mark.parametrize(("size", "failed"), [(8_000_000, 60), (2_000_000, 0)])
def test_memory_is_bounded_when_parquet_rows_share_a_huge_value(cli, size, failed):
    shared = pa.DictionaryArray.from_arrays([0] * 60, ["x" * size])
    table = pa.table({"text": ["a"] * 60, "more": shared})
    pq.write_table(table, "in.parquet", compression="zstd", store_schema=False)
    cli("choice", "load the model first", *CHOICES)
    before = pa.default_memory_pool().max_memory()
    tracemalloc.start()
    summary = cli("choice", *files("in.parquet", "out.csv"), *CHOICES, "--json").json
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert summary["failed"] == failed
    assert peak < 60e6
    assert pa.default_memory_pool().max_memory() <= max(before, 200e6)


def test_parquet_keeps_nanoseconds_and_refuses_what_python_cannot_hold(cli):
    columns = {
        "text": ["a", "b"],
        "at": pa.array([1, None], pa.timestamp("ns")),
        "counts": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    assert cli("choice", *files("in.parquet"), *CHOICES).status == 0
    assert [list(row["input"].values()) for row in read_output()] == [
        ["a", "1970-01-01 00:00:00.000000001", [["k", 1]]],
        ["b", None, []],
    ]
    pq.write_table(pa.table(columns | {"day": pa.array([4_000_000, 1], pa.date32())}), "in.parquet")
    assert cli("choice", *files("in.parquet"), *CHOICES).refused("in.parquet cannot be read as")


def test_a_formula_without_a_saved_value_fails_the_row_that_needs_it(cli, asked):
    rows = [("=A9&B9", None), ("a", "=1+1"), ("=SAVED()", None), ("=EMPTY()", None), ("b", None)]
    save("in.xlsx", [{"text": text, "sum": other} for text, other in rows])
    edit_workbook("in.xlsx", rb"><f>SAVED\(\)</f><v ?/>", b' t="str"><f>SAVED()</f><v>c</v>')
    edit_workbook("in.xlsx", rb"><f>EMPTY", b' t="str"><f>EMPTY')
    assert cli("choice", *files("in.xlsx", "out.csv"), *CHOICES).status == 3
    first, second, *_ = written = read_output("out.csv")
    assert first["error"].startswith("the cell in 'text' is a formula with no saved value; open")
    assert (first["text"], second["sum"], len(written)) == ("'=A9&B9", "'=1+1", 4)
    assert asked == ["a", "c", "b"]


def test_a_workbook_is_read_whatever_size_it_states():
    book = openpyxl.Workbook()
    for line in (["id", "text"], [1, "a"], [2, "b"]):
        book.active.append(line)
    book.active.cell(2, 50).number_format = "0.00"
    book.save("in.xlsx")
    edit_workbook("in.xlsx", rb'<dimension ref="[^"]*"', b'<dimension ref="A1:A1"')
    rows = [record.values for record in open_table(Path("in.xlsx"), ["text"])()]
    assert rows == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


def test_a_workbook_keeps_dates_and_a_title_apart_from_its_header():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["B1"] = "Made by", "Ann"
    book.active["A3"], book.active["B3"] = "2024", "text"
    book.active["B4"] = datetime.datetime(2024, 3, 1, 9, 30)
    book.save("in.xlsx")
    (record,) = open_table(Path("in.xlsx"), ["text"])()
    assert record.values == {"2024": "", "text": "2024-03-01 09:30:00"}


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_column_of_messages_is_a_chat(cli, library, asked, name):
    named = [CHAT[0] | {"name": "Ann"}]  # In Parquet, all the other messages get a null name.
    save(name, [{"messages": CHAT}, {"messages": named}, {"messages": []}])
    cli("choice", *files(name), *CHOICES, "--column", "messages")
    assert asked == [CHAT, named]
    assert errors() == [None, None, "the row has nothing in 'messages'"]
    assert_same(read_output()[0]["result"], library.rank(CHAT, COLOURS).to_dict())


def test_a_chat_takes_one_system_message(cli, asked):
    system = {"role": "system", "content": "Be brief."}
    save("in.jsonl", [{"text": CHAT}, {"text": [system, *CHAT]}, {"text": [*CHAT, "hi"]}])
    cli("choice", *files("in.jsonl"), *CHOICES, "--system", "Be brief.")
    assert asked == [[system, *CHAT]]
    assert errors()[1:] == [
        "the chat has a system message of its own, so it excludes --system",
        "the chat in 'text' has an item that is not a message",
    ]


def test_score_takes_a_chat_as_the_prompt_or_with_its_answer(cli, library):
    answered = [*CHAT, {"role": "assistant", "content": "blue"}]
    save("in.jsonl", [{"chat": chat, "text": "blue"} for chat in (answered, CHAT)])
    expected = library.score("blue", prompt=CHAT).to_dict()
    cli("score", *files("in.jsonl"), "--column", "chat")
    assert_same(read_output()[0]["result"], expected)
    assert "end in the answer" in errors()[1]
    cli("score", *files("in.jsonl"), "--prompt-column", "chat", "--overwrite")
    assert_same(read_output()[1]["result"], expected)


def test_messages_in_a_template_or_in_quotes_stay_text(cli, asked):
    save("in.jsonl", [{"chat": CHAT, "text": json.dumps(CHAT)}])
    assert cli("choice", *files("in.jsonl"), *CHOICES, "--template", "Rate: {chat}").err == ""
    assert "stays text" in cli("choice", *files("in.jsonl"), *CHOICES, "--overwrite").err
    assert asked == [f"Rate: {json.dumps(CHAT)}", json.dumps(CHAT)]


def when_row_two_is_written(patch, mishap):
    append = OutputFile.append

    def append_and_then(self, encoded):
        append(self, encoded)
        if encoded.startswith(b'{"row": 2,'):
            mishap()

    patch.setattr(OutputFile, "append", append_and_then)


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (lambda text: text, None),
        (lambda text: text + "012,one more,red\n", "--retry-failed"),
        (lambda text: text.replace("000,", "999,"), "--overwrite"),
    ],
    ids=["saved again", "a later row", "a finished row"],
)
def test_the_advice_after_the_input_changes_works(cli, reviews, monkeypatch, change, flag):
    path, command = Path("reviews.csv"), ["choice", *files(), *CHOICES]
    with monkeypatch.context() as patch:
        when_row_two_is_written(
            patch, lambda: path.write_bytes(change(path.read_bytes().decode()).encode())
        )
        stopped = cli(*command)
    assert stopped.refused("changed while", "3 of 12 rows", "the same command resumes")
    if flag:
        assert cli(*command).refused("another --input", flag)
    if flag == "--overwrite":
        assert cli(*command, "--retry-failed").refused("row 0 has a result, but its input has")
    assert cli(*command, *filter(None, [flag])).status == 0
    cli(*command, "--output", "calm.jsonl")
    assert_same(read_output(), read_output("calm.jsonl"))


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_only_failed_rows_are_run_again_once_they_are_mended(cli, asked, monkeypatch, output):
    monkeypatch.setattr(job_input, "_CHUNK_ROWS", 2)
    command = ["choice", *files("in.jsonl", output), *CHOICES, "--json"]
    save("in.jsonl", [{"text": text} for text in ["", "a\n,", "", "", "b", ""]])
    assert "--retry-failed runs them again" in cli(*command).err
    Path(output).chmod(0o600)
    save("in.jsonl", [{"text": text} for text in ["c", "a\n,", "d", "", "b", "e", "f"]])
    assert cli(*command).refused("another --input")
    asked.clear()
    summary = cli(*command, "--retry-failed").json
    assert (summary["rows"], summary["failed"], asked) == (7, 1, ["c", "d", "e", "f"])
    assert Path(output).stat().st_mode & 0o777 == 0o600
    assert cli(*command).json == summary
    cli(*command, "--output", "calm-" + output)
    assert_same(read_output(output), read_output("calm-" + output))


def test_a_retry_may_raise_limits_and_change_nothing_else(cli, reviews):
    command = ["generate", *files(), "--regex", "[a-z]{9}", "--json"]
    assert cli(*command, "--max-tokens", 1).json["failed"] == 12
    assert cli(*command).refused("another --max-tokens")
    assert cli(*command, "--retry-failed", "--regex", "a").refused("another --regex")
    assert cli(*command, "--retry-failed", "--overwrite").refused("cannot be used with", status=2)
    assert cli(*command, "--retry-failed").json["failed"] == 0
    assert [len(row["result"]["text"]) for row in read_output()] == [9] * 12


def test_a_retry_that_is_stopped_loses_no_row(cli, reviews, folder, monkeypatch):
    command = ["choice", *files(), *CHOICES, "--json"]
    failed = cli(*command, "--context-length", 2).json["failed"]
    before = Path("out.jsonl").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "sync", lambda _: signal.raise_signal(signal.SIGINT))
        stopped = cli(*command, "--retry-failed")
    assert (failed, stopped.status, Path("out.jsonl").read_bytes()) == (12, 130, before)
    assert not list(folder.glob("*.tmp"))
    assert cli(*command, "--retry-failed").json["failed"] == 0
