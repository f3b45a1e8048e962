"""`label` on a pseudo-terminal, through a spreadsheet, and by a teacher."""

import csv
import json
import os
import re
import signal
import sys
from pathlib import Path

import pexpect
import pytest
from cli_support import COLOURS, files, read_output

from outlines_mlx.cli.learning.label_menu import Menu
from outlines_mlx.questions import Choice, Score, Tags

LABEL = ["label", "--input", "rows.csv", "--questions", "q.yaml", "--output", "decider.json"]
LABEL += ["--max-error", "0.3"]
JOURNAL = Path("decider.json.labelling")
TRUTHS = [COLOURS[n % 3] for n in range(80)]
TEXTS = [f"{'=' if n % 2 else ''}{it} {it} {it}\n{n}" for n, it in enumerate(TRUTHS)]


def write_rows(rows, path="rows.csv", encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)


@pytest.fixture(autouse=True)
def rows(folder):
    write_rows([["text"], *([text] for text in TEXTS)])
    Path("q.yaml").write_text('colour: {question: "Colour?", options: [red, green, blue]}')


def answers():
    events = map(json.loads, JOURNAL.read_text().splitlines()[1:])
    return [answer for event in events for answer in event.get("answers", ())]


def test_a_person_answers_skips_and_undoes_and_goes_on_after_a_kill(checkpoint):
    write_rows([["text"], *([f"{text} \x1b]0;title\x07 [red]"] for text in TEXTS)])
    with open("q.yaml", "a") as file:
        file.write("\ndog: A dog?")

    def start():
        command = ["-m", "outlines_mlx", *LABEL, "--model", str(checkpoint)]
        env = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
        return pexpect.spawn(sys.executable, command, env=env, encoding="utf-8", timeout=300)

    def shown(question, keys=""):
        child.expect(rf"(\d+) labels.*?row (\d+)(.*?){question}")
        count, row, text = child.match.groups()
        assert r"\x1b]0;title\x07 [red]" in text and TRUTHS[int(row)] in text
        child.send(keys)
        return int(count), int(row)

    child = start()
    _, first = shown("Colour", "1")
    shown("A dog", "y")
    _, second = shown("Colour", "u")
    assert shown("Colour", "2") == (0, first)
    shown("A dog", "n")
    assert shown("Colour", "s") == (1, second)
    _, third = shown("Colour", "3")
    shown("A dog")
    child.kill(signal.SIGKILL)
    child.wait()
    assert answers()[1:] == [[first, {"colour": "green", "dog": False}], [second, None]]

    with JOURNAL.open("a") as file:
        file.write('{"answers": [[')  # As a kill within a write would leave it.
    features = Path(f"{JOURNAL}.features")
    written = features.stat().st_mtime_ns
    child = start()
    assert shown("A dog", "y") == (1, third)
    shown("Colour", "q")
    child.expect("2 labels; 1 skipped")
    child.expect(pexpect.EOF)
    assert child.wait() == 0 and features.stat().st_mtime_ns == written
    assert answers()[-1] == [third, {"colour": "blue", "dog": True}]


@pytest.mark.parametrize(
    ("question", "keys", "expected"),
    [
        (Choice("?", [f"card {n}" for n in range(77)]), [*"7 car", "enter"], "card 7"),
        (Choice("?", [f"card {n}" for n in range(77)]), ["enter", "up", "up", "enter"], "card 75"),
        (Choice("?", list("abcdefghijk")), ["z", "enter", "backspace", "k", "enter"], "k"),
        (Score("?", [0, 1, 2]), ["3", "0"], 0),
        (Tags("?", ["a", "b", "c"]), [*"1321", "enter"], ["c", "b"]),
        (Tags("?", list("abcdefghijk")), ["k", "enter", "enter"], ["k"]),
        (Tags("?", ["a"]), ["enter"], []),
    ],
)
def test_keys_answer_every_kind_of_question_on_a_small_screen(question, keys, expected):
    menu = Menu(question)
    for key in keys:
        lines = menu.lines(40, 6)
        assert menu.answer is None and len(lines) <= 6 and max(map(len, lines)) <= 40
        menu.press(key)
    assert menu.answer == expected


def test_batches_come_back_as_a_spreadsheet_saves_them_and_a_job_reports_shares(cli):
    assert cli(*LABEL, "--export", "batch.csv", "--batch-size", 50).status == 0
    batch = [[it["row"], it["text"], TRUTHS[int(it["row"])]] for it in read_output("batch.csv")]
    assert len(batch) == 50 and {text[0] for _, text, _ in batch} == {*"'rgb"}
    batch[0][2], batch[1][2], batch[2][2] = "", "?", "pink"
    left, skipped, wrong = (int(each[0]) for each in batch[:3])
    saved = [[f" {truth.upper()}", text.replace("\n", "\r\n"), row] for row, text, truth in batch]
    write_rows(
        [["Colour", "text", "row"], *sorted(saved), [""] * 3], "batch.csv", "utf-16", delimiter=";"
    )
    assert "has answers that would be lost" in cli(*LABEL, "--export", "batch.csv").err

    both = [*LABEL, "--import", "batch.csv", "--export", "batch.csv"]
    assert f"row {wrong}: the label 'PINK' is none" in cli(*both).err
    assert len(answers()) == 48 and [skipped, None] in answers()
    write_rows([["row", "text", "colour"], [wrong, TEXTS[wrong + 1], "red"]], "batch.csv")
    assert "its text is not that of this row" in cli(*both).err
    write_rows([["row", "text", "colour"], [wrong, TEXTS[wrong], TRUTHS[wrong]]], "batch.csv")
    assert cli(*both).status == 0
    rest = [int(each["row"]) for each in read_output("batch.csv")]
    assert left in rest and len(rest) == 31
    write_rows([["row", "text", "colour"], *([it, "", TRUTHS[it]] for it in rest)], "batch.csv")
    done = cli(*LABEL, "--import", "batch.csv", "--json").json
    assert done["labelled"] == 79 and done["accepted"]["value"] > 0.7 and "labels" not in done

    job = ["decide", "--decider", "decider.json", *files("rows.csv", "out.csv")]
    for shares in done["shares"], cli(*job, "--json").json["shares"]:
        assert (
            0.1
            < shares["colour"]["blue"]["low"]
            <= 26 / 80
            <= shares["colour"]["blue"]["high"]
            < 0.6
        )
    assert re.search(r"share colour=red\t[\d.]+% \([\d.]+% to", cli(*job).out)
    assert cli(*both, "--seed", 1).refused("was begun with another --seed")


def test_all_that_comes_of_a_teachers_labels_says_so(cli, checkpoint):
    taught = [*LABEL, "--teacher", checkpoint, "--max-labels", 30]
    done = cli(*taught, "--html", "page.html")
    job = cli("decide", "--decider", "decider.json", *files("rows.csv"))
    written = [Path(it).read_text() for it in ("page.html", "decider.json", "out.jsonl.job.json")]
    for view in done.out, done.err, job.out, job.err, JOURNAL.read_text(), *written:
        assert f"model-labelled by {checkpoint}" in view
    assert len(answers()) == 30
    assert cli(*LABEL, "--export", "batch.csv").refused("was begun with another --teacher")


def test_a_misspelt_teacher_binds_nobody(cli, checkpoint):
    Path("empty").mkdir()
    assert cli(*LABEL, "--teacher", "./empty").status
    done = cli(*LABEL, "--teacher", checkpoint, "--max-labels", 2, "--json").json
    assert done["labelled"] == 2 and "model-labelled" in done["labels"]


def test_labels_are_kept_under_a_promise_that_is_in_reach(cli):
    write_rows(
        [["row", "text", "colour"], *([n, "", it] for n, it in enumerate(TRUTHS))], "all.csv"
    )
    strict = cli(*LABEL[:-1], 0.01, "--import", "all.csv")
    assert "0% accepted, with at most 1% wrong" in strict.err
    loose = cli(*LABEL, "--export", "batch.csv", "--json")
    assert "kept, under another --max-error" in loose.err and "at most 30% wrong" in loose.err
    assert loose.json["labelled"] == 80 and loose.json["accepted"]["value"] > 0.7


def test_flags_that_would_have_no_effect_are_refused(cli):
    for flags, message in [
        ([], "needs a terminal"),
        (["--max-labels", 5], "--max-labels needs --teacher"),
        (["--teacher", "big", "--export", "a.csv"], "cannot be used with --export"),
        (["--export", "rows.csv"], "given to --input"),
    ]:
        assert cli(*LABEL, *flags).refused(message, status=2)
    assert not JOURNAL.exists()
