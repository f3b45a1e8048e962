"""What a calibration promises reaches every output, and `evaluate` says what it left out."""

import csv
import json
import random
import weakref
from pathlib import Path

import pytest
from cli_support import CHOICES, COLOURS, SCHEMA, assert_same, files, read_output

import outlines_mlx
from outlines_mlx.calibration import Calibration
from outlines_mlx.cli.learning import outputs

QUESTIONS = """
colour: {question: "Colour?", options: [red, green, blue]}
dog: A dog?
about: {question: "About?", tags: [refund, exchange, other]}
"""
LABELS = [word for name in ("colour", "dog", "about") for word in ("--label-column", name)]
RANK = ["choice", *CHOICES, "--by", "byte_mean"]
ASK = ["decide", "--questions", "q.yaml"]
EXTRACT = ["generate", "--schema", "schema.json"]
FIT = ["fit", "--input", "rows.csv", "--questions", "q.yaml", "--output", "it.json"]
SAVE = ["--max-error", 0.9, "--save", "it.json"]


def write(rows, path="rows.csv"):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def edit(path, change):
    change(stored := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(stored))


@pytest.fixture(autouse=True)
def rows(folder):
    rng, rows = random.Random(0), []
    for number in range(24):
        colour, dog = rng.choice(COLOURS), rng.choice(["yes", "no"])
        about = rng.choice(["refund", "refund; exchange", "[]"])
        record = json.dumps({"kind": "billing", "customer": {"paid": dog == "yes"}})
        labels = {"label": colour, "colour": colour, "dog": dog, "about": about, "record": record}
        rows.append({"text": f"{colour} {dog} {about} {number}", "kind": "billing", **labels})
    write(rows)
    Path("q.yaml").write_text(QUESTIONS)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    return rows


def accept_every_answer(stored):
    for part in stored["parts"].values():
        part |= {"threshold": 0.0, "guards": {}}


@pytest.mark.parametrize(
    ("command", "labels"), [(ASK, LABELS), (EXTRACT, ["--label-column", "record"])]
)
def test_a_row_is_held_back_though_each_answer_is_accepted(cli, command, labels):
    cli(*command, *files("rows.csv"))
    cli("evaluate", "out.jsonl", *labels, *SAVE)
    edit("it.json", accept_every_answer)
    edit("it.json", lambda stored: stored["rows"].update(threshold=1.0))
    calibrated = [*command, "--calibration", "it.json"]
    for output, no in ("out.jsonl", False), ("out.csv", "false"):
        cli(*calibrated, *files("rows.csv", output))
        assert {(it["accepted"], it["reason"]) for it in read_output(output)} == {(no, "unsure")}
        report = cli("evaluate", output, *labels, "--json").json
        assert (report["accepted"]["value"], report["rows"]["accepted"]["value"]) == (1, 0)
    assert "the whole row is not accepted: unsure" in cli(*calibrated, "Hi").err


def test_a_record_that_was_closed_at_the_limit_is_not_accepted(cli):
    cli(*EXTRACT, *files("rows.csv"))
    cli("evaluate", "out.jsonl", "--label-column", "record", *SAVE)
    edit("it.json", accept_every_answer)
    schema = {**SCHEMA, "properties": SCHEMA["properties"] | {"note": {"type": "string"}}}
    Path("schema.json").write_text(json.dumps(schema | {"required": [*schema["properties"]]}))
    edit("it.json", lambda stored: stored.update(made_with={}))
    short = ["--calibration", "it.json", "--max-tokens", 60, "--on-limit", "close"]
    cli(*EXTRACT, *files("rows.csv", "out.csv"), *short)
    cut = [row for row in read_output("out.csv") if row["finish_reason"] == "length"]
    assert {(it["accepted"], it["reason"], it["kind_reason"]) for it in cut} == {
        ("false", "cut short", "cut short")
    }


def test_a_calibration_brings_its_options_and_refuses_others(cli):
    cli(*RANK, *files("rows.csv"), "--prior", "batch")
    cli("evaluate", "out.jsonl", "--label-column", "label", *SAVE)
    calibrated = ["choice", *CHOICES, "--calibration", "it.json"]
    cli(*calibrated, *files("rows.csv", "new.jsonl"))
    assert_same(*([it["result"] for it in read_output(f)] for f in ("new.jsonl", "out.jsonl")))
    assert cli(*calibrated, "Hi", "--by", "sum").refused("another --by")


def test_a_row_that_the_calibration_refuses_fails_alone_and_keeps_its_result(cli, monkeypatch):
    job = [*RANK, *files("rows.csv"), "--json"]
    cli(*job)
    cli("evaluate", "out.jsonl", "--label-column", "label", *SAVE)
    raw, apply = read_output(), Calibration.apply
    odd = pytest.approx(raw[3]["result"]["coverage"], rel=1e-4)

    def refusing_one(self, result):
        if result.coverage == odd:
            raise ValueError("another prompt")
        return apply(self, result)

    monkeypatch.setattr(Calibration, "apply", refusing_one)
    for output in "out.jsonl", "new.csv":
        assert cli(*job, "--output", output, "--calibration", "it.json").json["failed"] == 1
        assert "another prompt" in read_output(output)[3]["error"]
    assert cli(*job).json["failed"] == 0
    assert read_output() == raw


@pytest.mark.parametrize("output", ["new.jsonl", "new.csv"])
def test_a_job_notices_drift_also_after_a_resume(cli, rows, output):
    Path("q.yaml").write_text(QUESTIONS.splitlines()[1])
    write([row | {"text": f"{row['colour']} " * 3 + str(n)} for n, row in enumerate(rows * 4)])
    cli(*FIT, "--max-error", 0.3)
    job = ["decide", "--decider", "it.json", *files("rows.csv", output), "--overwrite"]
    assert cli(*job, "--json").json["drift"] is None
    write([{"text": f"Ж{n} quite unlike {'?!' * n}"} for n in range(30)])
    notice = cli(*job, "--json").json["drift"]
    assert "no longer look like the labelled ones" in notice
    Path(output).write_bytes(Path(output).read_bytes()[:-700])
    assert f"drift\t{notice}" in cli(*job[:-1]).out
    assert json.loads(Path(output + ".job.json").read_text())["summary"]["drift"] == notice
    assert "unfamiliar" in {row["reason"] for row in read_output(output)}


@pytest.mark.parametrize("has_job_file", [True, False])
@pytest.mark.parametrize(
    ("command", "labels"),
    [
        (RANK, ["--label-column", "label"]),
        (ASK, LABELS),
        (ASK, LABELS[:2]),
        (EXTRACT, ["--label-column", "kind", "--label-column", "customer.paid=paid"]),
    ],
)
def test_a_table_is_measured_as_json_lines_are(cli, rows, command, labels, has_job_file):
    write([row | {"paid": str(row["dog"] == "yes").upper()} for row in rows[:12]])
    reports = []
    for output in "out.jsonl", "out.csv":
        cli(*command, *files("rows.csv", output))
        if not has_job_file:
            Path(output + ".job.json").unlink()
        reports.append(cli("evaluate", output, *labels, "--json").json)
    assert 0 < reports[0]["accuracy"]["value"] < 1
    assert_same(*(json.loads(json.dumps(each, sort_keys=True)) for each in reports))
    assert cli("evaluate", "out.csv", *labels, *SAVE).refused(".jsonl --output")


def test_a_column_for_each_field_is_the_right_record(cli, rows):
    write([row | {"paid": row["dog"] == "yes"} for row in rows[:12]])
    cli(*EXTRACT, *files("rows.csv"))
    measure = ["evaluate", "out.jsonl", "--json", "--label-column"]
    whole = cli(*measure, "record").json
    assert cli(*measure, "kind", "--label-column", "/customer/paid=paid").json == whole
    assert cli(*measure, "kind").json["left_out"] == {
        "answers to '/customer/paid', which has no labels": 12
    }
    assert cli(*measure, "knid=kind").refused("the fields are kind, customer.paid", status=2)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_the_report_of_an_unfinished_job_counts_what_it_left_out(cli, rows, output):
    rows[1]["text"] = rows[2]["label"] = ""
    write(rows)
    cli(*RANK, *files("rows.csv", output))
    Path(output).write_bytes(b"".join(Path(output).read_bytes().splitlines(True)[:-4])[:-30])
    edit(output + ".job.json", lambda job: job.update(finished=False))
    measure = ["evaluate", output, "--label-column", "label"]
    report = cli(*measure, "--json").json
    left_out = {"rows that failed": 1, "rows without a label": 1, "rows not yet run": 5}
    assert (report["count"], report["left_out"]) == (17, left_out)
    assert "5 rows not yet run" in cli(*measure).out


def test_repeats_are_known_without_a_job_file(cli, rows):
    twelve = enumerate(rows[:12] * 5)
    write([{"id": f"T-{n}", "body": it["text"], "label": it["label"]} for n, it in twelve])
    cli(*RANK, *files("rows.csv"), "--column", "body")
    measure = ["evaluate", "out.jsonl", "--label-column", "label", "--max-error", 0.1, "--json"]
    expected = cli(*measure).json
    assert "distinct new texts" in expected["notes"][0]
    Path("out.jsonl.job.json").unlink()
    done = cli(*measure)
    assert done.json == expected and "taking 'body' for the text" in done.err


def test_results_are_not_kept_in_memory(cli, monkeypatch):
    cli(*RANK, *files("rows.csv"))
    made, alive = [], []

    def watched(stored):
        made.append(weakref.ref(result := outlines_mlx.from_dict(stored)))
        alive.append(sum(each() is not None for each in made))
        return result

    monkeypatch.setattr(outputs, "from_dict", watched)
    for flags in [], SAVE:
        assert cli("evaluate", "out.jsonl", "--label-column", "label", *flags).status == 0
    assert len(made) == 48 and max(alive) < 8


def test_min_recall_reaches_the_library(cli, rows):
    cli(*ASK, *files("rows.csv"))
    measure = ["evaluate", "out.jsonl", *LABELS, *SAVE, "--json", "--min-recall"]
    decisions = [outlines_mlx.from_dict(line["result"]) for line in read_output()]
    truths = [it | {"about": it["about"].strip("[]").replace(";", "").split()} for it in rows]
    with pytest.warns(UserWarning):
        expected = outlines_mlx.calibrate(decisions, truths, max_error=0.9, min_recall={"red": 0.9})
    for spelling in "red=0.9", "colour=red=0.9":
        assert cli(*measure, spelling).json["notes"] == expected.notes
    assert any("'red'" in note for note in expected.notes)
    Path("it.json").unlink()
    assert cli(*FIT, "--min-recall", "rde=0.9").refused("--min-recall", "'rde'", status=2)
    assert cli(*FIT, "--min-recall", "red").refused("spam=0.95", status=2)
    fitted = cli(*FIT, "--max-error", 0.9, "--min-recall", "red=0.9", "--json").json
    assert any("'red'" in note for note in fitted["notes"])


def test_unclear_tags_are_refused(cli, rows):
    write([row | {"about": ""} if n > 4 else row for n, row in enumerate(rows)])
    cli(*ASK, *files("rows.csv"))
    for command in FIT, ["evaluate", "out.jsonl", *LABELS]:
        assert cli(*command).refused("in 19 of 24 rows 'about' is empty", "write []")
    write([row | {"about": "0, 0, 1"} for row in rows])
    assert cli(*FIT).refused("a flag for each tag")


def test_rows_that_were_retried_under_a_penalty_are_left_out_of_a_calibration(cli):
    job = [*EXTRACT, *files("rows.csv")]
    cli(*job)
    first, *others = read_output()
    failed = {"row": 0, "input": first["input"], "error": "the output was cut short"}
    Path("out.jsonl").write_text("".join(json.dumps(it) + "\n" for it in (failed, *others)))
    cli(*job, "--retry-failed", "--repetition-penalty", 1.2)
    report = cli("evaluate", "out.jsonl", "--label-column", "record", *SAVE, "--json").json
    assert report["left_out"] == {"rows retried under a penalty": 1}
    assert cli(*EXTRACT, "--calibration", "it.json", "dog").status == 0
