"""Calibrations and a decider of format 1, with what the release that saved them answered."""

import json
from pathlib import Path

import pytest

from outlines_mlx import Answer, from_dict, load_calibration

FOLDER = Path(__file__).parents[1] / "fixtures" / "learnt_v1"
ANSWERED = json.loads((FOLDER / "answered.json").read_text())


def assert_as_then(learnt, answer_to, then):
    assert (learnt.report.count, learnt.report.accuracy) == (then["count"], then["accuracy"])
    for row in then["rows"]:
        answers = answer_to(row["given"])
        answers = {"": answers} if isinstance(answers, Answer) else answers
        assert list(answers) == list(row["answers"])
        for name, expected in row["answers"].items():
            now = answers[name].to_dict()
            close = pytest.approx(expected["confidence"], abs=1e-3)
            assert {key: now.get(key) for key in expected} == expected | {"confidence": close}


@pytest.mark.parametrize("name", ["rankings", "decisions", "records"])
def test_a_calibration_answers_as_it_did(name):
    calibration = load_calibration(FOLDER / f"{name}.json")
    assert_as_then(calibration, lambda given: calibration.apply(from_dict(given)), ANSWERED[name])


def test_a_decider_answers_as_it_did(model):
    decider = model.load_decider(FOLDER / "decider.json")
    assert_as_then(decider, decider.decide, ANSWERED["decider"])
