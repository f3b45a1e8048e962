"""Answers as values: what they derive, show and store."""

import json

import pandas
import pytest

import outlines_mlx
from outlines_mlx import Answer, Decision, Usage

DECISION = Decision(
    {
        "team": Answer("choice", {"<b>billing</b>": 0.3, 7: 0.7}, 0.9),
        "urgent": Answer("predicate", {True: 0.2, False: 0.8}, 1e-9),
        "anger": Answer("score", {"calm": 0.1, "annoyed": 0.3, "furious": 0.6}, 0.5),
        "about": Answer("tags", {"refund": 0.9, "delay": 0.2, "damage": 0.6}, 0.5),
    },
    Usage(10, 0, 0, 1, 1),
)


def test_decisions_make_a_data_frame():
    frame = pandas.DataFrame(each.to_row() for each in [DECISION, DECISION])
    assert frame.iloc[1].to_dict() == {
        "team": 7,
        "team_confidence": 0.7,
        "urgent": False,
        "urgent_confidence": 0.8,
        "anger": "furious",
        "anger_confidence": 0.6,
        "anger_expected": 1.5,
        "about": ["refund", "damage"],
        "about_confidence": pytest.approx(0.9 * 0.8 * 0.6),
    }


def test_a_column_never_replaces_a_question():
    answer = DECISION["team"]
    row = Decision({"a": answer, "a_confidence": answer}, DECISION.usage).to_row()
    assert (row["a_confidence"], row["a_confidence_"]) == (7, 0.7)


@pytest.mark.parametrize("result", [DECISION, *DECISION.values()], ids=repr)
def test_it_reloads_as_it_was(result):
    assert outlines_mlx.from_dict(json.loads(json.dumps(result.to_dict()))) == result


def test_the_views_show_every_answer_as_text():
    assert repr(DECISION) == (
        "Decision('team': 7 70.0%; 'urgent': False 80.0%, low coverage 1e-09; "
        "'anger': 'furious' 60.0%, expected 1.50; 'about': ['refund', 'damage'] 43.2%)"
    )
    page = DECISION.to_html()
    assert "&lt;b&gt;billing" in page
    assert all(word in page for word in [*DECISION, "low coverage", "expected level 1.50"])


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(KeyError, match="urgent"):
        DECISION["urgency"]


def test_a_ranking_has_probabilities_by_value(model):
    ranking = model.rank("Which?", ["red", "green", "blue"])
    assert ranking.probabilities == {each.value: each.probability for each in ranking}
