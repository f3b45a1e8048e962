import json
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import simulated
from sklearn import metrics

from outlines_mlx import Answer, Decision, Usage, evaluate


def test_the_figures_are_those_of_scikit_learn():
    results, truths = simulated.labelled(400)
    report, values = evaluate(results, truths), [each.value for each in results]
    assert report.accuracy == pytest.approx(metrics.accuracy_score(truths, values))
    assert list(report.f1.values()) == pytest.approx(metrics.f1_score(truths, values, average=None))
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
