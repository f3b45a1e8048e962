"""The promise on traffic as it comes: repeats, whole rows, lists, rare labels and few labels."""

import re

import numpy as np
import pytest
from simulated import completion, decision, is_within_chance, mostly_right, says_a

from outlines_mlx import Answer, calibrate, evaluate, from_dict, load_calibration

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(is accepted|one row or none|would be accepted|seem to repeat)"
)


def runs(count):
    return map(np.random.default_rng, range(count))


def share_accepted(calibration, results):
    return np.mean([calibration.apply(each).accepted for each in results])


@pytest.mark.parametrize(("sure", "least_accepted"), [(0.99, 0), (0.6, 0.8)])
def test_one_common_text_that_is_wrong_does_not_break_the_promise(sure, least_accepted):
    (common,) = says_a([sure])
    for rng in runs(6):
        results, truths = mostly_right(rng, 400, 0.005)
        texts = list(map(str, range(400)))
        for row in np.flatnonzero(rng.random(400) < 0.15):
            results[row], truths[row], texts[row] = common, "b", "Thanks!"
        calibration = calibrate(results, truths, texts=texts)
        answer = calibration.apply(common)
        assert answer.value == "b" or not answer.accepted
        assert share_accepted(calibration, mostly_right(rng, 50, 0)[0]) >= least_accepted


def test_one_common_text_that_is_right_does_not_hide_the_others():
    certified = 0
    for rng in runs(20):
        results, truths = mostly_right(rng, 80, 0.12)
        texts = [*map(str, range(80)), *["Hi", " hi"] * 60]
        calibration = calibrate(
            results + says_a([0.75] * 120), truths + ["a"] * 120, texts=texts, max_error=0.1
        )
        certified += calibration.thresholds[""] is not None
    assert is_within_chance(certified, 20, 0.05)


def test_a_few_texts_prove_little_however_often_they_come():
    results, truths = mostly_right(np.random.default_rng(0), 12, 0)
    texts = list(map(str, range(12)))
    with pytest.warns(UserWarning, match="59 distinct new texts .* there are 12"):
        calibration = calibrate(results * 30, truths * 30, texts=texts * 30)
    assert share_accepted(calibration, results) == 0
    with pytest.warns(UserWarning, match="only 12 distinct results.* pass texts="):
        calibrate(results * 30, truths * 30)
    with pytest.raises(ValueError, match="texts and truths differ in number: 12 and 360"):
        calibrate(results * 30, truths * 30, texts=texts)


def test_nothing_is_accepted_below_the_confidences_that_certified():
    of_a = np.tile([0.995, 0.002], 40)
    calibration = calibrate(says_a(of_a), ["a", "b"] * 40)
    low, same = map(calibration.apply, says_a([0.72, 0.995 - 1e-6]))
    assert (low.accepted, low.reason, same.accepted, same.reason) == (False, "unsure", True, None)
    assert from_dict(low.to_dict()) == low and "not accepted (unsure)" in repr(low)


def test_a_hundred_labels_mostly_certify_a_good_model():
    found = [calibrate(*mostly_right(rng, 100, 0.01)).thresholds[""] for rng in runs(100)]
    assert found.count(None) <= 35


def test_a_hundred_labels_certify_the_sure_part_of_a_model_that_knows_it():
    of_a = np.r_[np.tile([0.999, 0.001], 35), np.full(30, 0.6)]
    calibration = calibrate(says_a(of_a), ["a", "b"] * 50)
    assert calibration.report.accepted == 0.7


def test_rows_that_may_either_fit_or_certify_keep_the_promise():
    """Just too many errors, so that the pilot sends some runs one way and some the other."""
    settings = {"max_error": 0.2, "confidence": 0.8}
    found = [calibrate(*mostly_right(rng, 30, 0.21), **settings) for rng in runs(150)]
    assert 10 < sum(bool(each._parts[""].scaling) for each in found) < 75
    assert is_within_chance(sum(each.thresholds[""] is not None for each in found), 150, 0.2)


def test_few_labels_are_still_spent_on_a_bias_that_pays():
    rng = np.random.default_rng(0)
    is_b = rng.random(100) < 0.5
    results = says_a(np.where(is_b, 0.7, 0.99) - rng.random(100) / 100)
    calibration = calibrate(results, ["ab"[each] for each in is_b.tolist()])
    answer = calibration.apply(says_a([0.695])[0])
    assert (answer.value, answer.accepted) == ("b", True)


def test_as_many_more_labels_as_the_note_asks_for_mostly_certify():
    certified = []
    for rng in runs(20):
        results, truths = mostly_right(rng, 600, 0.02)
        (note,) = calibrate(results[:25], truths[:25], max_error=0.1).notes
        if more := re.search(r"label more rows \(about (\d+)\)", note):
            count = 25 + int(more[1])
            certified.append(not calibrate(results[:count], truths[:count], max_error=0.1).notes)
    assert len(certified) > 15 and np.mean(certified) > 0.7


def questions(rng, count, doubt):
    """Decisions on four questions, their truths, and the chance that each row has an error."""
    doubts = doubt(rng, (count, 4))
    said, wrong = rng.integers(2, size=doubts.shape), rng.random(doubts.shape) < doubts
    results = [
        decision(**dict(zip("wxyz", says_a(row), strict=True)))
        for row in np.where(said, doubts, 1 - doubts)
    ]
    truths = [dict(zip("wxyz", ["ab"[it] for it in row], strict=True)) for row in said ^ wrong]
    return results, truths, 1 - np.prod(1 - doubts, axis=1)


@pytest.mark.parametrize(
    ("doubt", "least_accepted"),
    [
        (lambda rng, shape: rng.uniform(0.06, 0.08, shape), 0),
        (lambda rng, shape: rng.random(shape) ** 6 / 2, 0.3),
    ],
    ids=["evenly wrong", "knows when"],
)
def test_accepted_rows_seldom_hold_an_error(doubt, least_accepted):
    broken, of_rows, of_answers = 0, [], []
    for rng in runs(10):
        calibration = calibrate(*questions(rng, 200, doubt)[:2], max_error=0.2)
        results, _, risks = questions(rng, 100, doubt)
        decided = list(map(calibration.apply, results))
        accepted = np.array([each.accepted for each in decided])
        broken += accepted.any() and risks[accepted].mean() > 0.2
        of_rows.append(accepted.mean())
        of_answers += [each["w"].accepted for each in decided]
        assert all(it.accepted for each in decided if each.accepted for it in each.values())
    assert is_within_chance(broken, 10, 0.05)
    assert np.mean(of_rows) >= least_accepted and np.mean(of_answers) > 0.7


def test_the_verdict_on_a_row_is_stored_and_needs_all_its_questions(tmp_path):
    results, truths, _ = questions(np.random.default_rng(0), 60, lambda _, it: np.full(it, 1e-3))
    calibrate(results, truths, max_error=0.2).save(tmp_path / "it.json")
    calibration = load_calibration(tmp_path / "it.json")
    whole = calibration.apply(results[0])
    assert (whole.accepted, whole.reason, whole.to_row()["accepted"]) == (True, None, True)
    assert whole.to_row()["reason"] is None
    assert from_dict(whole.to_dict()) == whole and results[0].accepted is None
    part = calibration.apply(decision(w=results[0]["w"]))
    assert (part["w"].accepted, part.accepted, part.reason) == (True, False, "uncertified")


def test_a_key_or_an_item_that_was_left_out_is_wrong():
    truth = {"name": "Dana", "allergy": "nuts", "ids": [1, 2], "note": None}
    written = [truth, {"name": "Dana", "ids": [1, 2]}, truth | {"ids": [1]}, {}]
    report = evaluate(map(completion, written), [truth] * 4)
    assert [(each.row, each.name, each.truth) for each in report.mistakes] == [
        (1, "/allergy", "nuts"),
        (2, "/ids/*", 2),
        *[(3, "/name", "Dana"), (3, "/allergy", "nuts"), (3, "/ids/*", 1), (3, "/ids/*", 2)],
    ]
    assert (report["/allergy"].accuracy, report.rows.accuracy) == (0.5, 0.25)


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_record_without_a_key_is_accepted_only_where_that_is_right(is_needed):
    rng, full, short = (
        np.random.default_rng(0),
        {"name": "Dana", "allergy": "nuts"},
        {"name": "Dana"},
    )
    written = [short if rng.random() < 0.4 else full for _ in range(400)]
    results = [completion(each, rng.uniform(0.9, 1)) for each in written]
    calibration = calibrate(results, [full] * 400 if is_needed else written, max_error=0.1)
    assert calibration.apply(completion(full)).accepted
    lacking = calibration.apply(completion(short))
    assert lacking == {"/name": lacking["/name"]} and lacking["/name"].accepted
    assert lacking.accepted != is_needed


def test_output_that_was_cut_short_is_never_accepted():
    record = {"name": "Dana", "ids": [1, 2]}
    calibration = calibrate([completion(record)] * 80, [record] * 80, max_error=0.2)
    assert calibration.apply(completion(record)).accepted
    for cut in [
        completion(None, text='{"name": "Dana", "ids": [1, ', truncated=True),
        completion(None, text='{"na', truncated=True),
        completion(record, finish_reason="length"),
    ]:
        answers = calibration.apply(cut)
        assert {(it.accepted, it.reason) for it in (answers, *answers.values())} == {
            (False, "cut short")
        }


@pytest.mark.parametrize("loops", [0, 1])
def test_items_past_the_usual_lengths_are_not_accepted(loops):
    truths = [{"ids": list(range(1 + row % 3))} for row in range(150)]
    looping = completion({"ids": [0] * 100})
    results = [*[looping] * loops, *map(completion, truths[loops:])]
    answers = calibrate(results, truths, max_error=0.2).apply(looping)
    assert [each.reason for each in answers.values()] == [None] * 3 + ["too long"] * 97
    assert not answers.accepted


def test_a_list_that_was_never_empty_is_held_back_and_another_schema_refused():
    calibration = calibrate([completion({"ids": [1]})] * 40, [{"ids": [1]}] * 40, max_error=0.2)
    assert calibration.apply(completion({"ids": []})).reason == "uncertified"
    with pytest.raises(ValueError, match="not for '/name'"):
        calibration.apply(completion({"name": "Dana"}))


def spam(rng, count, share, gap):
    """True probabilities of `b`, whose rows score `gap` deviations higher."""
    is_b = rng.random(count) < share
    log_odds = gap * (rng.normal(size=count) + gap * is_b - gap / 2) + np.log(share / (1 - share))
    return says_a(1 / (1 + np.exp(log_odds))), ["ab"[each] for each in is_b.tolist()]


def test_a_rare_label_that_the_model_cannot_tell_is_not_lost():
    lost = []
    for rng in runs(8):
        calibration = calibrate(*spam(rng, 400, 0.04, 0.1), max_error=0.1)
        rare = list(map(calibration.apply, spam(rng, 100, 0.04, 0.1)[0]))
        lost.append(np.mean([each.accepted for each in rare]))
        assert np.mean(["b" in each.plausible for each in rare]) > 0.4
        assert "with the label 'b' would be accepted as something else" in calibration.notes[0]
    assert max(lost) < 0.5
    results, truths = spam(rng, 400, 0.04, 0.1)
    hopeless = calibrate(results, truths, max_error=0.045)
    assert hopeless.thresholds[""] is None
    assert np.mean(["b" in hopeless.apply(each).plausible for each in results]) > 0.4
    allowed = calibrate(results, truths, max_error=0.1, min_recall={"b": 0})
    assert share_accepted(allowed, results) > 0.9


def test_min_recall_holds_while_most_other_rows_are_accepted():
    broken, others = 0, []
    new, right = spam(np.random.default_rng(99), 2000, 0.15, 2.5)
    rare = [each for each, truth in zip(new, right, strict=True) if truth == "b"]
    for rng in runs(15):
        settings = {"max_error": 0.1, "confidence": 0.9, "min_recall": {"B": 0.9}}
        calibration = calibrate(*spam(rng, 400, 0.15, 2.5), **settings)
        report = evaluate(map(calibration.apply, rare), ["b"] * len(rare))
        broken += report.caught["b"] < 0.9
        others.append(share_accepted(calibration, new[:100]))
        assert report.recall["b"] < 0.85 and "may miss a label" in report.reasons
    assert is_within_chance(broken, 15, 0.1) and np.mean(others) > 0.6


def test_min_recall_without_enough_rows_of_the_label_accepts_no_other_answer():
    results, truths = spam(np.random.default_rng(0), 150, 0.1, 6)
    with pytest.warns(UserWarning, match=r"recall of 95% takes \d+ such rows .* \(about \d+\)"):
        calibration = calibrate(results, truths, min_recall={"b": 0.95})
    assert not any(it.accepted and it.value == "a" for it in map(calibration.apply, results))


def test_min_recall_of_a_tag_or_a_field():
    rng = np.random.default_rng(0)
    shares = rng.random(300) ** 8
    has = (rng.random(300) < shares).tolist()
    tags = [decision(about=Answer("tags", {"x": it}, 1.0)) for it in shares]
    truths = [["x"] if it else [] for it in has]
    calibration = calibrate(tags, truths, max_error=0.2, min_recall={"about": {"x": 0.8}})
    report = evaluate(map(calibration.apply, tags), truths)
    assert report.caught["x"] > 0.8 > report.recall["x"] and report.accepted > 0.5

    records = [completion({"fraud": False})] * 300
    truths = [{"fraud": row % 30 == 0} for row in range(300)]
    assert not calibrate(records, truths, max_error=0.1).apply(records[0]).accepted
    allowed = calibrate(records, truths, max_error=0.1, min_recall={"/fraud": {True: 0}})
    assert allowed.apply(records[0]).accepted


@pytest.mark.parametrize(
    ("min_recall", "message"),
    [
        (0.9, "is a dict"),
        ({"w": {"a": 95}}, "below 1, not 95"),
        ({"w": {"c": 0.9}}, "'c' is none of the options"),
        ({"v": {"a": 0.9}}, "'v' is none of"),
        ({"a": 0.9}, "say of which, as in {'w': {'a': 0.9}}"),
    ],
)
def test_a_min_recall_that_means_nothing_is_refused(min_recall, message):
    with pytest.raises((ValueError, TypeError), match=message):
        calibrate(
            [decision(w=each, x=each) for each in says_a(np.linspace(0, 1, 20))],
            [{"w": "a", "x": "b"}] * 20,
            min_recall=min_recall,
        )


def test_the_error_that_its_own_report_gives_is_not_too_low():
    figures = [calibrate(*mostly_right(rng, 70, 0.023)).report.accepted_error for rng in runs(40)]
    figures = [each for each in figures if each is not None]
    assert figures and all(it.low <= 0.023 <= it.high and 0.012 < it < 0.05 for it in figures)
