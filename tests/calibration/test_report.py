import json
import pickle
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
import simulated
from sklearn import metrics

from outlines_mlx import Answer, Decision, Usage, calibrate, evaluate


def test_the_figures_are_those_of_scikit_learn():
    results, truths = simulated.labelled(400)
    report, values = evaluate(results, truths), [each.value for each in results]
    assert report.accuracy == pytest.approx(metrics.accuracy_score(truths, values))
    assert list(report.f1.values()) == pytest.approx(metrics.f1_score(truths, values, average=None))
    for figure, score in (
        (report.precision, metrics.precision_score),
        (report.recall, metrics.recall_score),
    ):
        assert list(figure.values()) == pytest.approx(score(truths, values, average=None))
    counts = [[report.confusion[truth, value] for value in "abc"] for truth in "abc"]
    assert counts == metrics.confusion_matrix(truths, values).tolist()
    assert report.accepted is report.covered is None
    assert json.loads(json.dumps(report.to_dict()))["accuracy"]["low"] == report.accuracy.low
    assert pickle.loads(pickle.dumps(report.accuracy)).high == report.accuracy.high


def test_figures_worked_out_by_hand():
    sure = [0.99, 0.95, 0.95, 0.75, 0.55]
    report = evaluate(simulated.answers(np.c_[sure, 1 - np.array(sure)], "ab"), list("aabab"))
    assert report.calibration_error == pytest.approx((0.89 + 0.25 + 0.55) / 5)
    # No threshold takes one of the two answers at 0.95 without the other.
    assert (report.answerable[0.01], report.answerable[0.2]) == (0.2, 0.2)
    assert [(each.row, each.value, each.truth) for each in report.mistakes] == [
        (2, "a", "b"),
        (4, "a", "b"),
    ]
    assert (report.accuracy.low, report.accuracy.high) == pytest.approx((0.231, 0.882), abs=1e-3)


def test_intervals_hold_the_true_figures():
    whole = evaluate(*simulated.labelled(20_000))
    reports = [evaluate(*simulated.labelled(150, seed)) for seed in range(1, 61)]
    for figure in lambda it: it.accuracy, lambda it: it.f1["b"]:
        assert sum(figure(it).low <= figure(whole) <= figure(it).high for it in reports) >= 53


def test_answers_that_go_wrong_together_do_not_narrow_an_interval():
    results, truths = simulated.labelled(300)
    decisions = [Decision(dict.fromkeys("vwxyz", each), Usage(1, 0, 1, 1, 1)) for each in results]
    alone = evaluate(results, truths)
    report = evaluate(decisions, [dict.fromkeys("vwxyz", each) for each in truths])
    for name in "accuracy", "calibration_error":
        assert vars(getattr(report, name)) == pytest.approx(vars(getattr(alone, name)), abs=0.01)
    assert report["v"].f1 == alone.f1 and "f1" not in report.to_dict()
    for name in "f1", "confusion":
        with pytest.raises(ValueError, match=r"ask report\['v'\]"):
            getattr(report, name)


def test_a_row_may_lack_its_text():
    report = evaluate(simulated.answers(np.eye(3)), list("cab"), texts=[np.nan, "", "Third"])
    assert "Third" in str(report)


@pytest.mark.parametrize("count", [2, 40])
def test_users_text_stays_text_in_both_views(count):
    odd = "<script>\x1b[2J&"
    options = [odd, *map(str, range(count - 1))]
    answers = [Answer("choice", dict.fromkeys(options, 0.0) | {odd: 1.0}, 1.0)] * count
    report = evaluate(answers, options, texts=[f"<img src=x> {n}" for n in range(count)])
    assert "\x1b" not in str(report) and r"<script>\x1b[2J&" in str(report)
    assert "<img src=x> 1" in str(report)
    page = ElementTree.fromstring(f"<body>{report._repr_html_()}</body>".replace("\x1b", ""))
    assert [each.get("aria-label") for each in page.iter("svg")] == [
        "Reliability",
        "Error against share answered",
    ]
    assert not [*page.iter("script"), *page.iter("img")]
    assert "<img src=x> 1" in "".join(page.itertext())


def test_intervals_of_the_curve_and_the_calibration_error_hold_the_true_figures():
    """Confidences are calibrated and even from 0.5 to 1, so 40% are answerable at 10% wrong."""
    held = np.zeros(3)
    for rng in map(np.random.default_rng, range(60)):
        sure = rng.uniform(0.5, 1, 150)
        truths = np.where(rng.random(150) < sure, "a", "b")
        report = evaluate(simulated.says_a(sure), truths)
        figures = report.answerable[0.1], report.answerable[0.01], report.calibration_error
        held += [
            it.low <= true <= it.high for it, true in zip(figures, (0.4, 0.04, 0), strict=True)
        ]
        assert report.calibration_error.high < 0.2
    assert held.min() >= 56


def test_a_dozen_right_rows_prove_little():
    report = evaluate(simulated.says_a(np.linspace(0.9, 1, 12)), ["a"] * 12)
    assert report.accuracy.low < 0.8 and report.answerable[0.05].low == 0


def test_results_are_not_kept_and_figures_are_computed_once():
    alive = weakref.WeakValueDictionary()

    def results():
        for row in range(50):
            assert len(alive) <= 2
            alive[row] = result = simulated.completion({"id": row}, 0.9 + row / 1000)
            yield result

    truths = [{"id": row} for row in range(50)]
    calibrate(results(), truths, max_error=0.2)
    report = evaluate(results(), truths)
    assert report["/id"].answerable is report["/id"].answerable


def test_rows_without_a_result_are_left_out_and_counted():
    results = [*simulated.says_a([0.9, 0.2]), None, ValueError("too long"), None]
    report = evaluate(results, ["a", "a", "b", "b", None], texts=list("vwxyz"))
    assert report.left_out == {"rows without a result": 2, "rows that failed": 1}
    assert report.count == 2 and report.to_dict()["left_out"] == report.left_out
    assert all("2 rows without a result" in each for each in (str(report), report.to_html()))


def test_a_record_is_judged_by_a_cell_for_each_labelled_field():
    written = {"customer": {"name": "Dana", "age": 30}, "ids": [1, 2], "note": "Hi"}
    cells = {"/customer/name": "Dana", "/customer/age": "30", "/ids": "[1, 2, 3]"}
    report = evaluate([simulated.completion(written)], [cells])
    assert [(each.name, each.truth) for each in report.mistakes] == [("/ids/*", 3)]
    assert report.count == 5 and report.left_out == {"answers to '/note', which has no labels": 1}


def test_the_json_has_what_the_page_has():
    report = evaluate(simulated.says_a([0.9, 0.8, 0.3]), list("abb"), texts=["x", "Hello", "z"])
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["precision"]["a"]["value"], data["recall"]["b"]["value"]) == (0.5, 0.5)
    assert {"truth": "b", "answer": "a", "count": 1} in data["confusion"]
    assert data["mistakes"] == [
        {"row": 1, "confidence": 0.8, "answer": "a", "truth": "b", "text": "Hello"}
    ]
    assert [each["size"] for each in data["reliability"]] == [1, 1, 1]
    assert data["risk_curve"]["wrong"] == pytest.approx([0, 1 / 2, 1 / 3])
