"""`extract`, on a random network: where a text has one number, that is the sum."""

import csv
import json
from pathlib import Path

import pytest
from cli_support import files, read_output
from pdfs import pdf, scan

from outlines_mlx import from_dict

SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
SCHEMA = ["--schema", "sum.json", "--wording", "short.json"]
PROMISE = ["--max-error", "0.4", "--confidence", "0.7"]


@pytest.fixture(autouse=True)
def bills(folder):
    Path("sum.json").write_text(json.dumps(SUM))
    Path("short.json").write_text('{"question": "?"}')
    Path("bills/more").mkdir(parents=True)
    Path("bills/b.pdf").write_bytes(pdf("Ann", "owes 12"))
    Path("bills/c.pdf").write_bytes(b"%PDF-1.7")
    Path("bills/more/d.md").write_text("owes 7")
    Path("bills/.DS_Store").write_bytes(b"\0")


def sums(path):
    if path.endswith(".csv"):
        return [(it["file"], int(it["sum"]) if it["sum"] else None) for it in read_output(path)]
    rows = read_output(path)
    return [(it["input"]["file"], it.get("result", {}).get("value", {}).get("sum")) for it in rows]


def test_one_file_prints_its_record_and_writes_its_page(cli):
    assert cli("extract", "bills/b.pdf", *SCHEMA, "--html", "b.html") == (0, '{"sum": 12}\n', "")
    assert Path("b.html").read_text().count("<img") == 2
    result = from_dict(cli("extract", *SCHEMA, "--json", stdin=pdf("owes 5")).json)
    assert (result.value, result.fields["/sum"].places[0].page) == ({"sum": 5}, 1)
    assert "owes 7" in cli("extract", "bills/more/d.md", *SCHEMA, "--show-prompt").out


def test_of_several_files_a_bad_one_fails_alone(cli):
    status, out, err = cli("extract", "bills/c.pdf", "bills/b.pdf", "none.txt", *SCHEMA)
    assert (status, out) == (3, 'bills/b.pdf\t{"sum": 12}\n')
    assert "c.pdf is damaged" in err and "none.txt cannot be read" in err


@pytest.mark.parametrize("output", ["out.jsonl", "bills/out.csv"])
def test_a_job_follows_its_folder_and_reads_only_what_is_new(cli, output, monkeypatch):
    from outlines_mlx.cli.commands import extract

    job = "extract", *SCHEMA, *files("bills", output)
    assert cli(*job).status == 3
    assert sums(output) == [("b.pdf", 12), ("c.pdf", None), ("more/d.md", 7)]

    Path("bills/a.txt").write_text("owes 1")
    Path("bills/c.pdf").write_bytes(pdf("owes 3"))
    Path("bills/more/d.md").write_text("owes 8")
    Path("bills/b.pdf").unlink()
    read, opened = extract.read_document, []
    monkeypatch.setattr(
        extract, "read_document", lambda path, **it: opened.append(path.name) or read(path, **it)
    )
    expected = [("b.pdf", 12), ("c.pdf", 3), ("more/d.md", 8), ("a.txt", 1)]
    assert (cli(*job).status, sums(output), opened) == (0, expected, ["c.pdf", "d.md", "a.txt"])

    Path(output).write_bytes(Path(output).read_bytes()[:-9])  # As a kill leaves it.
    assert (cli(*job).status, sums(output), opened[3:]) == (0, expected, ["a.txt"])
    other = "extract", *SCHEMA, *files("bills/more", output)
    assert cli(*other).refused("another --input")


def test_scans_can_be_skipped_on_a_retry_and_a_job_has_a_page(cli):
    Path("e.pdf").write_bytes(pdf("owes 9", scan()))
    job = "extract", "e.pdf", "bills/more/d.md", *SCHEMA, "--output", "out.jsonl"
    assert "--skip-scans" in cli(*job).err
    assert cli(*job, "--retry-failed", "--skip-scans", "--html", "all.html").status == 0
    assert sums("out.jsonl") == [("e.pdf", 9), ("bills/more/d.md", 7)]
    page = Path("all.html").read_text()
    assert (page.count("<img"), page.count("<mark"), "2 of 2 documents" in page) == (2, 1, True)


def labelled_files():
    with open("bills/all.csv", "w", newline="") as table:
        csv.writer(table).writerows([("path", "sum"), *((f"{n}.txt", n) for n in range(12))])
    for number in range(12):
        Path(f"bills/{number}.txt").write_text(f"is {number}")
    return "--input", "bills/all.csv", "--file-column", "path"


def test_a_table_of_files_is_evaluated_and_calibrated(cli):
    table = labelled_files()
    cli("extract", *SCHEMA, *table, "--output", "out.jsonl")
    assert (
        cli("evaluate", "out.jsonl", "--label-column", "sum", *PROMISE, "--save", "c.json")[0] == 0
    )
    Path("bills/3.txt").write_text("is 33")
    calibrated = "extract", *SCHEMA, *table, "--calibration", "c.json", "--json", "--output"
    for output in "out.jsonl", "out.csv":
        assert cli(*calibrated, output).json["accepted"] >= 11
        report = cli("evaluate", output, "--label-column", "sum", "--json").json
        assert report["accuracy"]["value"] == pytest.approx(11 / 12)


def test_fit_saves_an_extractor(cli):
    assert cli("fit", *SCHEMA, *labelled_files(), *PROMISE, "--output", "bills.json").status == 0
    result = cli("extract", "bills/5.txt", "--extractor", "bills.json", "--json").json
    assert result["value"] == {"sum": 5} and result["accepted"]
    Path("texts.csv").write_text("text\nis 5\n")
    cli("extract", "--extractor", "bills.json", *files("texts.csv", "out.csv"))
    (row,) = read_output("out.csv")
    assert (row["sum"], row["sum_spans"], row["accepted"]) == ("5", "[[3, 4]]", "true")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["a.txt", *files("bills")], "not both"),
        (["bills"], "pass it as --input"),
        (["--input", "bills"], "--input needs --output"),
        ([*files("bills"), "--column", "text"], "--column is for a table"),
        ([*files("bills", "out.csv"), "--html", "a.html"], "use .jsonl"),
        (["bills/b.pdf", "--html", "bills/b.pdf", "--overwrite"], "one of the documents"),
    ],
)
def test_flags_that_make_no_sense_are_refused(cli, flags, complaint):
    assert cli("extract", *SCHEMA, *flags).refused(complaint, status=2)
