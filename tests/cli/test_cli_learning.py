"""`fit`, `evaluate`, what they save, and deciding stored results anew."""

import csv
import json
import random
from pathlib import Path

import pytest
import tiny
from cli_support import CHOICES, COLOURS, SCHEMA, assert_same, files, read_output

import outlines_mlx
from outlines_mlx.cli.learning.labels import truth_in

QUESTIONS = """
colour: {question: "Colour?", options: [red, green, blue]}
dog: A dog?
about: {question: "About?", tags: [refund, exchange]}
"""
FIT = ["fit", "--input", "rows.csv", "--questions", "q.yaml", "--output", "decider.json"]
RANK = ["choice", *CHOICES, "--by", "byte_mean"]
EVALUATE = ["evaluate", "out.jsonl", "--label-column"]


def write_rows(rows, path="rows.csv"):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def rows(folder):
    rng, rows = random.Random(0), []
    for number in range(90):
        colour, is_dog = rng.choice(COLOURS), rng.random() < 0.5
        tags = rng.sample(["refund", "exchange"], rng.randrange(3))
        text = " ".join([colour, "dog" if is_dog else "fox", *tags] * 2 + [str(number)])
        labels = {"colour": colour, "dog": "Yes" if is_dog else "0", "about": "; ".join(tags)}
        rows.append({"text": text, **labels})
    write_rows(rows)
    Path("q.yaml").write_text(QUESTIONS)
    return rows


@pytest.fixture
def no_model(monkeypatch):
    def forbid():
        monkeypatch.setattr("outlines_mlx.loading.load", lambda *_, **__: pytest.fail("loaded"))

    return forbid


def test_fit_and_decide_as_the_library_does(cli, rows, library, tmp_path):
    rows[5]["colour"] = ""
    write_rows(rows)
    done = cli(*FIT, "--max-error", 0.3, "--json", "--html", "page.html")
    assert "leaving out 1 of 90 rows; the first is row 5: it has nothing in 'colour'" in done.err
    assert done.json["parts"]["colour"]["accuracy"]["value"] > 0.8
    assert "Reliability" in Path("page.html").read_text()

    decide, text = ["decide", "--decider", "decider.json"], rows[0]["text"]
    expected = library.load_decider("decider.json").decide(text)
    assert_same(cli(*decide, text, "--json").json["answers"], expected.to_dict()["answers"])
    assert cli(*decide, text).out.splitlines()[0].endswith("\taccepted")
    summary = cli(*decide, *files("rows.csv", "out.csv"), "--json").json
    written = read_output("out.csv")
    assert summary["colour_accepted"] == sum(it["colour_accepted"] == "true" for it in written) > 45
    assert all(it["colour"] in json.loads(it["colour_plausible"]) for it in written)

    other = tiny.save_checkpoint(tmp_path / "other", seed=1)
    assert cli(*decide, text, "--model", other).refused("fitted with another model")
    assert cli(*decide, *files("rows.csv"), "--template", "A {text}").refused("another --template")
    assert cli(*decide, text, "--system", "Hi").refused("--decider cannot", status=2)


def test_fit_refuses_before_it_loads_the_model(cli, rows, no_model):
    no_model()
    assert cli(*FIT, "--label-column", "text").refused("say whose labels", status=2)
    assert cli(*FIT, "--label-column", "dog").refused("'colour' has no labels", status=2)
    assert cli(*FIT, "--max-error", "5").refused("above 0 and below 1", status=2)
    assert cli(*FIT[:-1], "q.yaml").refused("--questions", status=2)
    Path("notes.txt").write_text("mine")
    assert cli(*FIT[:-1], "notes.txt").refused("exists and is no decider")
    rows[7]["about"] = "refund, refnud"
    write_rows(rows)
    assert cli(*FIT).refused("rows.csv, row 7", "did you mean 'refund'")


def test_empty_cells_of_tags_alone_are_not_taken_for_labels(cli, rows, no_model):
    Path("q.yaml").write_text(QUESTIONS.splitlines()[-1])
    cli("decide", "--questions", "q.yaml", *files("rows.csv"))
    no_model()
    for command in FIT, [*EVALUATE, "about"]:
        assert cli(*command).refused("its tags are empty", "write [] where none applies")


def test_evaluate_and_calibrate_rankings(cli, rows, library, no_model):
    rankings = library.rank_batch([it["text"] for it in rows], COLOURS, by="byte_mean")
    # Labels that the calibrated model gets right.
    typical = library.estimate_prior([it["text"] for it in rows], COLOURS, by="byte_mean")
    for row, ranking in zip(rows, rankings, strict=True):
        row["colour"] = max(ranking, key=lambda it: it.score - typical[it.text]).text
    write_rows(rows)
    truths = [it["colour"] for it in rows]
    cli(*RANK, *files("rows.csv"))
    cli(*EVALUATE, "colour", "--max-error", 0.2, "--save", "it.json")
    calibrated = [*RANK, "--calibration", "it.json"]
    expected = list(map(outlines_mlx.calibrate(rankings, truths, max_error=0.2).apply, rankings))
    assert sum(it.accepted for it in expected) > 30
    assert outlines_mlx.load_calibration("it.json").apply(rankings[0]).value == expected[0].value

    cli(*calibrated, *files("rows.csv", "out.csv"))
    assert [(it["label"], it["label"] + it["guess"]) for it in read_output("out.csv")] == [
        (it.value * it.accepted, it.value) for it in expected
    ]
    assert cli(*calibrated, rows[0]["text"], "--json").json["accepted"] == expected[0].accepted
    assert cli(*calibrated, "Hi", "--choice", "pink").refused("other options", "pink")
    assert cli(*calibrated, "Hi", "--system", "Be kind").refused("another --system")
    assert cli(*calibrated, "Hi", "--no-chat").refused("another --chat")
    assert cli(*calibrated, "Hi", "--chat").status == 0
    assert cli(*calibrated, *files("rows.csv", "new.csv"), "--prior", "batch").refused("--prior")

    no_model()
    report = outlines_mlx.evaluate(rankings, truths)
    assert cli(*EVALUATE, "colour", "--json").json["accuracy"]["value"] == report.accuracy
    assert rows[report.mistakes[0].row]["text"][:40] in cli(*EVALUATE, "colour").out
    measured = cli(*EVALUATE, "colour", "--calibration", "it.json", "--json").json
    assert "decided the stored results anew" in cli(*calibrated, *files("rows.csv")).err
    assert [it["accepted"] for it in read_output()] == [it.accepted for it in expected]
    assert cli(*EVALUATE, "colour", "--json").json == measured


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_another_threshold_needs_no_model(cli, reviews, output, no_model):
    job = [*RANK, "--label-column", "label", "--prior", "batch", "--json"]
    fresh = {
        least: (
            cli(*job, *files(output=f"{least}{output}"), "--min-probability", least).json,
            read_output(f"{least}{output}"),
        )
        for least in (0.37, 0.0)
    }
    assert 0 < fresh[0.37][0]["abstained"] < len(reviews)
    cli(*job, *files(output=output), "--min-probability", 0.9)
    no_model()
    for least, (summary, written) in fresh.items():
        again = cli(*job, *files(output=output), "--min-probability", least)
        assert again.json == summary | {"output": output}
        assert_same(read_output(output), written)
    assert cli(*job, *files(output=output), "--top", 2).refused("another --top")


def test_decisions_and_records_are_calibrated(cli, rows):
    for row in rows:
        row["record"] = json.dumps({"kind": "billing", "customer": {"paid": row["dog"] == "Yes"}})
    write_rows(rows[:30])
    Path("schema.json").write_text(json.dumps(SCHEMA))
    ask = ["decide", "--questions", "q.yaml", *files("rows.csv")]
    cli(*ask)
    assert set(cli(*EVALUATE, "dog", "--label-column", "about", "--json").json["parts"]) == {
        *("dog", "about")
    }
    assert cli(*EVALUATE, "dog", "--save", "it.json").refused("has no labels", status=2)
    columns = ["colour", "--label-column", "dog=dog", "--label-column", "about"]
    assert "nothing is accepted" in cli(*EVALUATE, *columns, "--save", "it.json").err
    raw = read_output()
    cli(*ask, "--calibration", "it.json")
    assert [it["uncalibrated"] for it in read_output()] == [it["result"] for it in raw]
    assert read_output()[0]["result"]["answers"]["dog"]["accepted"] is False

    extract = ["generate", "--schema", "schema.json", "--rank-fields"]
    assert cli(*extract, "Hi", "--calibration", "it.json").refused("made for questions")
    Path("it.json").rename("decisions.json")
    cli(*extract, *files("rows.csv"), "--overwrite")
    assert cli(*EVALUATE, "colour").refused("error: row 0: the truth of a JSON result")
    mistaken = cli(*extract, *files("rows.csv"), "--calibration", "decisions.json")
    assert mistaken.refused("decisions.json", "made for questions")
    cli(*EVALUATE, "record", "--max-error", 0.9, "--save", "it.json")
    cli(*extract, *files("rows.csv", "out.csv"), "--calibration", "it.json")
    cli(*extract, *files("rows.csv"), "--calibration", "it.json")
    for line, cells in zip(read_output(), read_output("out.csv"), strict=True):
        paid = line["calibrated"]["/customer/paid"]
        assert cells["customer.paid_accepted"] == json.dumps(paid["accepted"])
        assert float(cells["customer.paid_probability"]) == pytest.approx(paid["confidence"], 1e-2)
    assert set(cli(*EVALUATE, "record", "--json").json["parts"]) == {"/kind", "/customer/paid"}


@pytest.mark.parametrize(
    "cell", ['["it\'s", "a"]', "['a', \"it's\"]", "a; it's", "[a, it's]", " A | it's,"]
)
def test_tags_as_people_and_programs_write_them(cell):
    assert truth_in({"tags": cell}, "tags", "tags", ["a", "b", "it's"]) == ["a", "it's"]


def test_a_calibration_without_ranked_fields_keeps_its_command_line(cli, rows, monkeypatch):
    record = json.dumps({"kind": "billing", "customer": {"paid": True}})
    write_rows([row | {"record": record} for row in rows[:12]])
    Path("schema.json").write_text(json.dumps(SCHEMA))
    extract = ["generate", "--schema", "schema.json"]
    cli(*extract, *files("rows.csv"), "--no-rank-fields")
    cli(*EVALUATE, "record", "--max-error", 0.9, "--save", "it.json")

    calibrated = [*extract, "Hi", "--calibration", "it.json", "--json"]
    unranked = cli(*extract, "Hi", "--no-rank-fields", "--json").json
    assert_same(cli(*calibrated).json["tokens"], unranked["tokens"])
    assert cli(*calibrated, "--no-rank-fields").status == 0
    assert cli(*calibrated, "--rank-fields").refused("another --rank-fields")
    served = {}
    monkeypatch.setattr("outlines_mlx.server.serve", lambda _, **flags: served.update(flags))
    cli("serve", "--calibration", "it.json")
    assert served["rank_fields"] is False


def test_a_row_repeats_only_if_its_source_does_too(cli):
    rows = [{"text": "Who?", "page": f"Dana {n}", "name": "Dana"} for n in range(12)]
    write_rows([*rows, rows[0] | {"text": "WHO? "}])
    cli("generate", "--quote", "--source-column", "page", *files("rows.csv"))
    assert "there are 12;" in cli(*EVALUATE, "name", "--max-error", 0.1).err


def test_what_evaluate_refuses(cli, reviews):
    cli(*RANK, *files())
    assert cli(*EVALUATE, "lable").refused("no column 'lable'")
    assert cli(*EVALUATE, "id").refused("out.jsonl, row 0", "'000' is none of the options")
    assert cli("evaluate", "reviews.csv", "--label-column", "label").refused("no column 'row'")
    assert cli(*EVALUATE, "label", "--html", "out.jsonl").refused("it is the results", status=2)
    assert cli(*EVALUATE, "label", "--confidence", 0.9).refused("needs --max-error", status=2)
    cli(*RANK, *files(), "--top", 1, "--overwrite")
    assert cli(*EVALUATE, "label", "--json").json["count"] == 12
    assert cli(*EVALUATE, "label", "--max-error", 0.1).refused("only the best choices")
    Path("out.jsonl").write_text('{"text": "Hi"}\n')
    assert cli(*EVALUATE, "label").refused("is not the output of")
