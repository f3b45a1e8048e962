"""`decide`: its files of questions, and its answers beside the library's."""

import json
import sys
from pathlib import Path

import pytest
from cli_support import assert_same, files, read_output

from outlines_mlx.cli.readers.questions import read_questions
from outlines_mlx.questions import Choice, Predicate, Score, Tags, Wording

YAML = """\
colour:
  question: Which colour?
  options: {red: Like a fox, "no": ~, 007: A code}
  examples:
    - {input: A fox, value: red}
urgent: Is it urgent?
anger:
  question: How angry?
  levels: [calm, furious]
about:
  type: tags
  question: What is it about?
  options: [refund, delay]
"""
QUESTIONS = {
    "colour": Choice(
        "Which colour?",
        {"red": "Like a fox", "no": "", "007": "A code"},
        examples=[("A fox", "red")],
    ),
    "urgent": Predicate("Is it urgent?"),
    "anger": Score("How angry?", ["calm", "furious"]),
    "about": Tags("What is it about?", ["refund", "delay"]),
}
ASK = ["decide", "--questions", "questions.yaml"]


@pytest.fixture(autouse=True)
def questions(folder):
    Path("questions.yaml").write_text(YAML)


def test_yaml_and_json_give_the_questions_as_typed():
    assert read_questions(Path("questions.yaml")) == QUESTIONS
    rude = {"question": "Rude?", "descriptions": {"yes": "Insults"}, "examples": [["Hi", False]]}
    Path("q.json").write_text(json.dumps({"rude": rude, "n": {"question": "N?", "levels": [1, 2]}}))
    assert read_questions(Path("q.json")) == {
        "rude": Predicate("Rude?", {True: "Insults"}, examples=[("Hi", False)]),
        "n": Score("N?", [1, 2]),
    }


def test_one_text_as_json_in_a_pipe_and_on_a_terminal(cli, library, monkeypatch):
    expected = library.decide("A dog.", QUESTIONS)
    assert_same(cli(*ASK, "A dog.", "--json").json, expected.to_dict())

    lines = [line.split("\t") for line in cli(*ASK, stdin=b"A dog.\n").out.splitlines()]
    shares = {name: float(share) for name, _, share in lines}
    assert_same(shares, {name: answer.confidence for name, answer in expected.items()})
    assert lines[0][1] == expected["colour"].value

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = cli(*ASK, "A dog.", "--html", "page.html").out
    for word in [*QUESTIONS, "007", "furious", f"{expected['urgent'].confidence:.1%}"]:
        assert word in shown
        assert word in Path("page.html").read_text("utf-8")
    assert "█" in shown


def test_the_wording_and_the_system_message_reach_the_prompt(cli, library):
    Path("wording.yaml").write_text("answer: 'Verdict:'\nyes: ja\ncontent_free_prior: false\n")
    flags = ["A dog.", "--wording", "wording.yaml", "--system", "Be fair."]
    wording = Wording("Be fair.", answer="Verdict:", yes="ja", content_free_prior=False)
    expected = library.decide("A dog.", QUESTIONS, wording=wording)
    assert_same(cli(*ASK, *flags, "--json").json, expected.to_dict())
    shown = cli(*ASK, *flags, "--show-prompt").out
    for prompts in library.render_questions("A dog.", QUESTIONS, wording=wording).values():
        assert all(prompt in shown for prompt in prompts)


def test_a_file_gets_columns_for_each_question_and_resumes(cli, library, reviews):
    job = [*ASK, *files(output="out.csv"), "--json"]
    assert cli(*job).json["rows"] == len(reviews)
    whole = read_output("out.csv")
    assert list(whole[0]) == [
        *("row", "id", "text", "label", "colour", "colour_confidence", "urgent"),
        *("urgent_confidence", "anger", "anger_confidence", "anger_expected", "about"),
        *("about_confidence", "warning", "error"),
    ]
    decisions = library.decide_batch([row["text"] for row in reviews], QUESTIONS)
    for row, decision in zip(whole, decisions, strict=True):
        row = row | {name: json.loads(row[name]) for name in ("urgent", "about")}
        assert_same({name: row[name] for name in decision.to_row()}, decision.to_row())

    written = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(written[: len(written) // 2])
    Path("questions.yaml").write_text(YAML.replace("calm", "quiet"))
    assert cli(*job).refused("questions")
    Path("questions.yaml").write_text(YAML)
    assert cli(*job).status == 0
    assert_same(read_output("out.csv"), whole)


def test_a_question_keeps_clear_of_other_columns(cli, reviews):
    Path("questions.yaml").write_text("error: Is it a bug?\nlabel: Is it red?\n")
    assert cli(*ASK, *files(output="out.csv")).status == 0
    first = read_output("out.csv")[0]
    assert (first["error"], first["input_label"]) == ("", "red")
    assert sum(cell in ("true", "false") for cell in first.values()) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- Is it?", ["questions by name"]),
        ("a: Is it?\nb:\n  question: Which?\n  option: [x, y]", ["line 2", "'b'", "'option'"]),
        ("a: Is it?\na: Is it not?", ["line 2", "twice"]),
        ("a: Say: is it?", ["line 1, column 7", "quotes"]),
        ("a: {type: pick, question: Which}", ["line 1", "choice, score"]),
        ("a: {options: [x, y]}", ["'question' is missing"]),
        ("a: {question: Which, options: [x, x]}", ["'a'", "duplicate"]),
        ("a: {question: Which, options: [x, y], examples: [[A, z]]}", ["'z'", "not among"]),
    ],
)
def test_a_mistake_is_named_with_its_place(cli, text, words):
    Path("questions.yaml").write_text(text)
    assert cli(*ASK, "A dog.").refused("questions.yaml", *words)
