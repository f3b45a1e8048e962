"""Calibrations and deciders of earlier formats, with what the release that saved them answered."""

import json
from pathlib import Path

import pytest
import simulated

from outlines_mlx import Answer, from_dict, load_calibration

FOLDER = Path(__file__).parents[1] / "fixtures" / "learnt_v1"
ANSWERED = json.loads((FOLDER / "answered.json").read_text())


def assert_as_then(learnt, answer_to, then):
    """Except that nothing is accepted below the least confidence that certified."""
    assert (learnt.report.count, learnt.report.accuracy) == (then["count"], then["accuracy"])
    for row in then["rows"]:
        answers = answer_to(row["given"])
        answers = {"": answers} if isinstance(answers, Answer) else answers
        assert list(answers) == list(row["answers"])
        for name, expected in row["answers"].items():
            now = answers[name].to_dict()
            close = pytest.approx(expected["confidence"], abs=1e-3)
            certified = learnt.report[answers[name]._part or name]._confidences
            accepted = expected["accepted"] and expected["confidence"] >= certified.min()
            assert {key: now.get(key) for key in expected} == expected | {
                "confidence": close,
                "accepted": accepted,
            }


@pytest.mark.parametrize("name", ["rankings", "decisions", "records"])
def test_a_calibration_answers_as_it_did(name):
    calibration = load_calibration(FOLDER / f"{name}.json")
    assert_as_then(calibration, lambda given: calibration.apply(from_dict(given)), ANSWERED[name])


def test_a_decider_answers_as_it_did(model):
    decider = model.load_decider(FOLDER / "decider.json")
    assert_as_then(decider, decider.decide, ANSWERED["decider"])


def test_a_decider_of_version_2_answers_as_it_did_and_again_once_saved(model, tmp_path):
    folder = FOLDER.with_name("learnt_v2")
    model.load_decider(folder / "decider.json").save(tmp_path / "it.json")
    for decider in map(model.load_decider, [folder / "decider.json", tmp_path / "it.json"]):
        for text, then in json.loads((folder / "answered.json").read_text()).items():
            answer = decider.decide(text)["colour"]
            assert answer.probabilities == pytest.approx(then["probabilities"], abs=1e-3)
            assert answer.reason == then["reason"]


def test_a_threshold_of_zero_is_raised_to_what_was_certified():
    calibration = load_calibration(FOLDER / "all_sure.json")
    sure, unsure = map(calibration.apply, simulated.says_a([0.999, 0.72]))
    assert sure.accepted and (unsure.accepted, unsure.reason) == (False, "unsure")


def test_whole_rows_are_certified_for_questions_but_cannot_be_for_records(model):
    decider = model.load_decider(FOLDER / "decider.json")
    decisions = decider.decide_batch(row["given"] for row in ANSWERED["decider"]["rows"])
    assert not decider.notes and {each.reason for each in decisions} == {None, "unsure"}
    calibration = load_calibration(FOLDER / "records.json")
    record = calibration.apply(from_dict(ANSWERED["records"]["rows"][0]["given"]))
    assert record.reason == "uncertified" and "calibrate again" in calibration.notes[0]


def test_saved_again_it_is_the_same_without_the_rows_own_choices(tmp_path):
    old = load_calibration(FOLDER / "own_choices.json")
    old.save(path := tmp_path / "it.json")
    assert json.loads(path.read_text())["version"] == 2 and "Ann" not in path.read_text()
    assert load_calibration(path).thresholds == old.thresholds
