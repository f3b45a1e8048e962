import datetime
import decimal
import enum
import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pandas
import pytest
import simulated
import tiny
from pydantic import BaseModel

import outlines_mlx
from outlines_mlx import Answer, Completion, Decision, Token, Usage, calibrate, evaluate

USAGE = Usage(1, 0, 1, 1, 1)
quietly = pytest.mark.filterwarnings("ignore:.*(nothing is accepted|one row or none)")


@pytest.fixture(scope="module")
def calibration():
    return calibrate(*simulated.labelled(3000), max_error=0.1)


def test_it_recovers_the_true_probabilities(calibration):
    true, raw, _ = simulated.draw(np.random.default_rng(1), 200)
    fitted = [list(calibration.apply(it).probabilities.values()) for it in simulated.answers(raw)]
    assert np.abs(raw - true).mean() > 0.08
    assert np.abs(fitted - true).mean() < 0.015


def test_the_order_of_the_options_makes_no_difference(calibration):
    answer = calibration.apply(Answer("choice", {"a": 0.2, "b": 0.5, "c": 0.3}, 1.0))
    turned = calibration.apply(Answer("choice", {"c": 0.3, "a": 0.2, "b": 0.5}, 1.0))
    assert list(turned.probabilities) == ["c", "a", "b"]
    assert turned.probabilities == answer.probabilities


def decisions(count, seed):
    rng = np.random.default_rng(seed)
    _, raw, levels = simulated.draw(rng, count)
    logits = rng.normal(0, 5, (count, 3))
    present = rng.random((count, 3)) < 1 / (1 + np.exp(-logits))
    shares = 1 / (1 + np.exp(-(0.3 * logits + [1, -1, 2])))
    answers = {
        "level": simulated.answers(raw, [1, 2, 3], "score"),
        "is": simulated.answers(np.c_[shares[:, 0], 1 - shares[:, 0]], [True, False], "predicate"),
        "tags": simulated.answers(shares[:, 1:], ["y", "x"], "tags"),
    }
    results = [Decision({n: it[i] for n, it in answers.items()}, USAGE) for i in range(count)]
    tags = [[tag for tag, is_it in zip("yx", row[1:], strict=True) if is_it] for row in present]
    return results, pandas.DataFrame({"level": levels + 1, "is": present[:, 0], "tags": tags})


def test_every_kind_of_question():
    calibration = calibrate(*decisions(2000, 0), max_error=0.1)
    results, truths = decisions(2000, 1)
    raw, report = evaluate(results, truths), evaluate(map(calibration.apply, results), truths)
    assert report.names == ["level", "is", "tags"]
    for name in report.names:
        own = report[name]
        assert own.accepted > 0.3 and own.accepted_error < 0.11 and own.covered > 0.88
        assert own.calibration_error < 0.04 < raw[name].calibration_error
    assert "tags_accepted" in calibration.apply(results[0]).to_row()


def test_rows_with_choices_of_their_own_get_a_temperature():
    true, raw, truths = simulated.draw(np.random.default_rng(0), 1500, biases=0)
    results = [
        Answer("choice", {f"{i}{j}": p for j, p in enumerate([*row, *[0.0] * (i % 2)])}, 1.0)
        for i, row in enumerate(raw.tolist())
    ]
    calibration = calibrate(results, [f"{i}{j}" for i, j in enumerate(truths)], max_error=0.1)
    assert [calibration.apply(it).confidence for it in results[:50]] == pytest.approx(
        true[:50].max(axis=1), abs=0.05
    )


def record(rng):
    """The model is always as sure of a name. Only its allowed mass gives a wrong one away."""
    is_wrong, count = rng.random() < 0.3, rng.integers(3)
    odds = rng.uniform(0.6, 1, count) ** 0.3
    pieces = [('{"name": ', 1, 1), ('"Dana"', 0.9, 0.05 if is_wrong else 0.9), (', "ids": [', 1, 1)]
    for place, share in enumerate(odds):
        pieces += [(", ", 1, 1)] * bool(place) + [(f'"{place}"', share, 1)]
    tokens, text = [], ""
    for piece, share, mass in [*pieces, ("]}", 1, 1)]:
        logs = np.log(share * mass), np.log(share)
        tokens.append(Token(0, piece.encode(), piece, len(text), *logs, mass, 1, False, ()))
        text += piece
    ids = [str(place) if rng.random() < share else "?" for place, share in enumerate(odds)]
    result = Completion(text, tuple(tokens), None, "stop", USAGE, _is_json=True)
    return result, {"name": "Ann" if is_wrong else "Dana", "ids": ids}


def test_a_field_combines_its_signals_and_list_items_share_a_threshold(tmp_path):
    rng = np.random.default_rng(0)
    rows = [record(rng) for _ in range(2000)]
    calibrate(*zip(*rows[:1500], strict=True), max_error=0.1).save(tmp_path / "it.json")
    assert "Dana" not in (tmp_path / "it.json").read_text()
    calibration = outlines_mlx.load_calibration(tmp_path / "it.json")
    assert set(calibration.thresholds) == {"/name", "/ids", "/ids/*"}

    results, truths = zip(*rows[1500:], strict=True)
    applied = [calibration.apply(each) for each in results]
    assert evaluate(results, truths)["/name"].auroc == 0.5
    report = evaluate(applied, truths)
    assert report["/name"].auroc == 1 and report["/name"].accepted > 0.6
    assert report["/ids/*"].accepted > 0.5 and report.accepted_error < 0.1 and report.covered > 0.88
    for result, answers in zip(results, applied, strict=True):
        assert {at: it.value for at, it in answers.items()}.items() <= {
            at: it.value for at, it in result.fields.items()
        }.items()
    for answer in (each for answers in applied for each in answers.values()):
        assert outlines_mlx.from_dict(json.loads(json.dumps(answer.to_dict()))) == answer
    doubtful = next(each["/name"] for each in applied if not each["/name"].accepted)
    assert (doubtful.value, doubtful.plausible) == ("Dana", None) and doubtful.confidence < 0.1


@quietly
def test_real_results_live_and_stored(model):
    class Ticket(BaseModel):
        team: Literal["red", "green", "blue"]
        paid: bool

    prompts = [f"Order {number}" for number in range(14)]
    records = model.complete_batch(prompts, Ticket, rank_fields=True)
    truths = [Ticket(team=("red", "blue")[n % 2], paid=n % 3 == 0) for n in range(14)]
    rankings = model.rank_batch(prompts, [1, 2, 30])
    for results, right in (records, truths), (rankings, [1, 2] * 7):
        stored = [outlines_mlx.from_dict(json.loads(json.dumps(it.to_dict()))) for it in results]
        assert calibrate(stored, right).apply(results[0]) == calibrate(results, right).apply(
            stored[0]
        )
    team = calibrate(records, truths).apply(records[0])["/team"]
    assert team.value == records[0].value.team
    assert sum(team.probabilities.values()) == pytest.approx(1)
    assert set(team.plausible) == {"red", "green", "blue"}


@quietly
def test_another_model_or_question_is_refused(model):
    from outlines_mlx.questions import Predicate, Wording

    texts, asked = [f"Order {number}" for number in range(12)], {"it": Predicate("Late?")}
    calibration = calibrate(model.decide_batch(texts, asked), [True, False] * 6)
    for result, cause in [
        (tiny.model(seed=1).decide("Hi", asked), "another model"),
        (model.decide("Hi", {"it": Predicate("Early?")}), "another question 'it'"),
        (model.decide("Hi", asked, wording=Wording(yes="ja")), "another wording"),
        (model.decide("Hi", {"other": Predicate("Late?")}), "not for 'other'"),
        (model.rank("Hi", ["a", "b"]), "made for Decisions"),
        (calibration.apply(model.decide("Hi", asked)), "calibrated already"),
    ]:
        with pytest.raises(ValueError, match=cause):
            calibration.apply(result)


@quietly
def test_stored_rankings_of_another_model_are_refused(model):
    def stored(ranking):
        return outlines_mlx.from_dict(json.loads(json.dumps(ranking.to_dict())))

    rankings = [stored(each) for each in model.rank_batch(map(str, range(12)), ["a", "b"])]
    other = stored(tiny.model(seed=1).rank("Hi", ["a", "b"]))
    with pytest.raises(ValueError, match="made with another model"):
        calibrate(rankings, ["a", "b"] * 6).apply(other)
    with pytest.raises(ValueError, match="row 11 was made with another model"):
        calibrate([*rankings[1:], other], ["a", "b"] * 6)


def test_other_options_are_refused(calibration):
    with pytest.raises(ValueError, match=r"other options: they differ in \['c', 'd'\]"):
        calibration.apply(Answer("choice", {"a": 0.2, "b": 0.5, "d": 0.3}, 1.0))


@pytest.mark.parametrize(
    ("truth", "message"),
    [("z", "row 7: the label 'z' is none of the options"), (None, "row 7: the label is missing")]
    + [(empty, "the label is missing") for empty in (float("nan"), " ", pandas.NA, pandas.NaT)],
)
def test_a_bad_label_is_refused_with_its_row(truth, message):
    results, truths = simulated.labelled(20)
    with pytest.raises(ValueError, match=message):
        calibrate(results, [*truths[:7], truth, *truths[8:]])


@pytest.mark.parametrize(
    ("options", "truths"),
    [([1, 2], ["1.0", 2.0]), ([1.0, 1.5], [1, "1.5"]), ([True, False], ["1.0", "No"])],
)
def test_a_label_is_known_however_a_table_spells_it(options, truths):
    assert evaluate(simulated.answers(np.eye(2), options), truths).accuracy == 1


class Bill(BaseModel):
    number: str
    total: decimal.Decimal
    day: datetime.date
    paid: bool
    note: str | None
    items: list[int]


def test_a_record_is_right_however_a_table_holds_it(model):
    right = {"number": "1.10", "total": 12.5, "day": "2024-03-01", "paid": True, "note": None}
    right["items"] = [1, 2]

    def mistakes(truth, written=right):
        result = model.score(json.dumps(written), prompt="Bill:", output_type=Bill)
        return [each.name for each in evaluate([result], [truth]).mistakes]

    for truth in [
        Bill(**right),
        pandas.Series(right | {"note": pandas.NA, "day": pandas.Timestamp("2024-03-01")}),
        right | {"paid": np.True_, "items": np.array([1, 2]), "note": np.nan, "number": 1.1},
        right | {"total": "12.50", "paid": "True", "note": ""},
    ]:
        assert mistakes(truth) == []
    assert sorted(mistakes(right | {"number": "1.1", "paid": 1})) == ["/number", "/paid"]
    assert mistakes(right, right | {"note": "null"}) == ["/note"]
    with pytest.warns(UserWarning, match="no truth has 'total', so null counts as right"):
        assert mistakes({key.replace("to", "To"): right[key] for key in right}) == [
            "/total",
            "/Total",
        ]


def test_other_bad_input(model):
    results, truths = simulated.labelled(20)
    for arguments, message in [
        ((results[:5], truths[:5]), "too few rows"),
        ((results, truths[1:]), "differ in number: 20 and 19"),
        (([ValueError("empty"), *results[1:]], truths), "row 0: it failed"),
        ((simulated.answers(np.full((20, 3), np.nan)), truths), "row 0: .* NaN"),
        (([it.to_dict() for it in results], truths), "from_dict"),
        (([model.rank("Hi", ["a", "b", "c"], k=2)] * 20, truths), "without k"),
        (([model.complete("Hi", max_tokens=1)] * 20, truths), "must be JSON"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            calibrate(*arguments)
    with pytest.raises(ValueError, match="max_error must be above 0 and below 1, not 5"):
        calibrate(results, truths, max_error=5)


def test_without_a_promise_nothing_is_accepted_and_a_warning_says_why():
    results, truths = simulated.labelled(50, spread=30, biases=0)
    with pytest.warns(UserWarning, match="takes 59 rows to certify on .* there are 50; label more"):
        calibration = calibrate(results, truths)
    assert not any(calibration.apply(each).accepted for each in results)
    with pytest.warns(UserWarning, match=r"most confident answers, \d+ were wrong; improve"):
        assert calibrate(*simulated.labelled(500, spread=0.3)).thresholds == {"": None}


def test_a_rare_label_is_named():
    results, truths = simulated.labelled(300)
    with pytest.warns(UserWarning, match="one row or none has the label 'c'"):
        calibrate(results, [each.replace("c", "A ") for each in truths], max_error=0.5)


def test_a_file_is_applied_without_mlx_or_the_extra(calibration, tmp_path):
    calibration.save(path := tmp_path / "it.json")
    raw = Answer("choice", {"a": 0.2, "b": 0.5, "c": 0.3}, 1.0)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["mlx", "scipy", "sklearn"]))
from outlines_mlx import calibrate, from_dict, load_calibration
load_calibration({str(Path(__file__).parents[1] / "fixtures/learnt_v1/decisions.json")!r})
raw = from_dict({raw.to_dict()})
print(load_calibration({str(path)!r}).apply(raw).to_dict())
calibrate([raw] * 21, list("abc") * 7)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{calibration.apply(raw).to_dict()}\n"
    assert "install the extra outlines-mlx[fit]" in done.stderr


def test_a_file_that_cannot_be_used_says_why(calibration, tmp_path):
    calibration.save(path := tmp_path / "it.json")
    assert outlines_mlx.load_calibration(path).report.to_dict() == calibration.report.to_dict()
    stored = json.loads(path.read_text())
    for content, message in [
        (stored | {"version": 3}, "has version 3"),
        (stored | {"type": "decider"}, "is a decider, not a calibration"),
        (stored | {"parts": {"": {}}}, "is damaged"),
        ([1], "is no saved calibration"),
    ]:
        path.write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            outlines_mlx.load_calibration(path)


@quietly
def test_a_file_holds_no_text_of_any_row(tmp_path):
    sure = np.linspace(0.9, 1, 40)
    choices = [Answer("choice", {f"Ann {it}": it, f"Bob {it}": 1 - it}, 1.0) for it in sure]
    records = [{"total": 1, "by": {f"Ann {it}": "Bob"}} for it in sure]
    for results, truths in [
        (choices, [each.value for each in choices]),
        (map(simulated.completion, records, sure), [it | {"by": {"Bob": 2}} for it in records]),
    ]:
        texts = [f"Ann wrote {it}" for it in sure]
        calibration = calibrate(results, truths, texts=texts, max_error=0.2)
        calibration.save(path := tmp_path / "it.json")
        assert "Ann" not in path.read_text() and "Bob" not in path.read_text()
        assert outlines_mlx.load_calibration(path).report.accuracy == calibration.report.accuracy


def test_an_enum_that_was_renumbered_is_refused(tmp_path):
    before, after = (enum.Enum("Level", names) for names in ("LOW HIGH", "HIGH LOW"))
    shares = np.linspace([0.1, 0.9], [0.9, 0.1], 40)
    results = simulated.answers(shares, list(before))
    calibrate(results, [each.value for each in results], max_error=0.2).save(tmp_path / "it.json")
    calibration = outlines_mlx.load_calibration(tmp_path / "it.json")
    assert calibration.apply(results[0]).value is before.HIGH
    with pytest.raises(ValueError, match="made when the Enum's HIGH was 2, and not 1"):
        calibration.apply(simulated.answers(shares, list(after))[0])


def test_tags_that_could_mean_two_things_are_refused():
    results = [Answer("tags", {0: 0.1, 1: 0.2, 2: 0.9}, 1.0)]
    for flags in [0, 0, 1], np.array([False, False, True]):
        with pytest.raises(ValueError, match=r"a flag for each tag; .* as in \[2\]"):
            evaluate(results, [flags])
    with pytest.raises(ValueError, match=r"with \[\] if no tag applies"):
        evaluate(results, [""])
    assert evaluate(results * 3, [[2], [0, 1], [0, 1, 2]]).accuracy == 1 / 3


def test_a_default_of_the_right_record_may_be_left_out():
    class Order(BaseModel):
        id: int
        count: int = 1

    results = [simulated.completion(each) for each in ({"id": 7}, {"id": 7}, {"id": 7, "count": 1})]
    report = evaluate(results, [Order(id=7), Order(id=7, count=2), Order(id=7)])
    assert [(each.row, each.name) for each in report.mistakes] == [(1, "/count")]
