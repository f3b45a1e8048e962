import enum
import json

import numpy as np
import pools
import pytest
import tiny
from pools import World, answered, label, labelling_of

from outlines_mlx.engine.network import Network
from outlines_mlx.questions import Choice, Tags

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing is accepted")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


QUESTIONS = {"colour": Choice("Colour?", Colour), "about": Tags("About?", ["refund"])}
TRUTHS = [{"colour": Colour(n % 2 + 1), "about": ["refund"][: n % 3]} for n in range(90)]
TEXTS = [
    " ".join([it["colour"].name.lower(), *it["about"]] * 2 + [str(n)])
    for n, it in enumerate(TRUTHS)
]


def begin(model, count=1000, world=World(), seed=0, **settings):  # noqa: B008
    vectors, truths = world.draw(np.random.default_rng(seed), count)
    return labelling_of(model, world, vectors, **settings), truths


def test_it_certifies_within_the_labels_that_it_asks_for_and_keeps_the_promise(model):
    labelling, truths = begin(model, world=(world := World(distance=4)))
    assert "0 labels" in str(labelling) and "needs at least" in str(labelling)
    label(labelling, truths, 40)
    assert not answered(labelling.decider(), np.zeros((5, pools.WIDTH)) + 1)[1].any()
    label(labelling, truths, more := labelling.outlook.labels)
    assert 40 + more < 200 and labelling.accepted > 0.7
    vectors, truths = world.draw(np.random.default_rng(1), 5000)
    values, accepted = answered(labelling.decider(), vectors)
    assert accepted.mean() == pytest.approx(labelling.accepted, abs=0.1)
    assert np.mean((values != truths)[accepted]) < 0.1
    assert labelling.accuracy.low < np.mean(values == truths) < labelling.accuracy.high


def test_no_label_of_the_sample_reaches_the_head_and_no_other_certifies(model):
    (first, truths), (second, _) = (begin(model, world=World(distance=5)) for _ in range(2))
    sample = first._pool.sample
    spoilt = ["a" if row in sample else truth for row, truth in enumerate(truths)]
    for _ in range(3):
        assert label(first, truths, 45) == label(second, spoilt, 45)
    heads = [each.decider()._task.heads["it"] for each in (first, second)]
    assert np.array_equal(heads[0].weights, heads[1].weights)
    certifying = [each.row for each in first.decider().report._verdicts]
    assert certifying == sample[: len(certifying)] and first.accepted and not second.accepted
    assert not any(map(first.guess, sample[:50])) and first.guess(first._pool.teaching[-1])


def test_a_batch_that_spans_several_checks_is_picked_in_one_go(model):
    labelling, _ = begin(model)
    assert len(set(labelling.next(350))) == 350 and len(labelling._ledger.events) == 1


def test_rows_that_were_chosen_by_the_user_cannot_certify(model):
    labelling, truths = begin(model)
    labelling.add({row: truth for row, truth in enumerate(truths[:600]) if truth == "a"})
    assert labelling.accepted == 0 and labelling.decider().report.count < 10


def test_skipped_rows_count_as_wrong_until_they_are_labelled(model):
    labelling, truths = begin(model, world=World(distance=6))
    rows = labelling.next(labelling._to_next_check)
    labelling.add({row: truths[row] for row in rows[:-1]})
    skipped = labelling._pool.sample[:40:3]
    for row in skipped:
        labelling.skip(row)
    labelling.add({rows[-1]: truths[rows[-1]]})
    assert labelling.accepted == 0 and not {*skipped} & {*labelling.next(50)}
    assert "14 rows that were skipped" in str(labelling.decider().report)
    labelling.add({row: truths[row] for row in skipped})
    assert labelling.accepted > 0.8


def test_undo_asks_again_and_gives_no_other_head_a_try(model):
    labelling, truths = begin(model, world=World(distance=6))
    assert labelling.undo() is None
    rows = label(labelling, truths, labelling._to_next_check)
    head = labelling.decider()._task.heads["it"]
    undone = [labelling.undo() for _ in range(5)]
    assert undone == rows[:-6:-1] and {*labelling.next(5)} == {*undone}
    labelling.add({row: truths[row] for row in undone})
    labelling.add({labelling._pool.teaching[0]: "b", labelling._pool.teaching[1]: "c"})
    assert labelling.decider()._task.heads["it"] is head


def test_a_text_is_asked_about_once_and_counts_as_often_as_it_comes(model):
    rng, world = np.random.default_rng(0), World(distance=6)
    vectors, truths = world.draw(rng, 1000)
    text_of = np.where(rng.random(1000) < 0.4, 0, np.arange(1000))
    labelling = labelling_of(model, world, vectors, text_of)
    truths = [truths[each] for each in text_of]
    rows = label(labelling, truths, labelling._to_next_check)
    assert len({text_of[row] for row in rows}) == len(rows)
    certifying = [text_of[each.row] for each in labelling.decider().report._verdicts]
    assert certifying.count(0) > 0.3 * len(certifying) and labelling.accepted > 0.8
    share = labelling.shares()["it"][truths[0]]
    assert share.low < np.mean(np.array(truths) == truths[0]) < share.high


def test_a_rare_label_is_sought_out(model):
    labelling, truths = begin(model, 4000, World((0.6, 0.39, 0.01), 4))
    for _ in range(5):
        label(labelling, truths, 24)
    taught = [each["it"] for each in labelling._ledger.taught.values()]
    assert taught.count("c") >= 3 > 5 * 0.01 * len(taught)


def test_the_outlook_allows_for_the_rows_that_a_recall_needs(model):
    (plain, truths), (guarded, _) = (
        begin(model, 3000),
        begin(model, 3000, min_recall={"it": {"c": 0.9}}),
    )
    for each in plain, guarded:
        label(each, truths, 60)
    assert guarded.outlook.labels > max(plain.outlook.labels, 29 / 0.2)


@pytest.fixture(scope="module")
def labelling(model):
    with pytest.warns(UserWarning, match="leaving out 2 rows; the first is row 90: .* empty"):
        labelling = model.labelling([*TEXTS, " ", None], QUESTIONS, max_error=0.3, teacher="<big>")
    while label(labelling, TRUTHS, 60):
        pass
    return labelling


def test_with_every_row_labelled_the_shares_are_exact_and_the_decider_answers(model, labelling):
    shares = labelling.shares()
    assert (shares["colour"][Colour.RED].low, shares["colour"][Colour.RED].high) == (0.5, 0.5)
    assert shares["about"]["refund"] == pytest.approx(2 / 3)
    decider = labelling.decider()
    decisions = decider.decide_batch(TEXTS[:30])
    right = [
        {n: it.value for n, it in d.items()} == t for d, t in zip(decisions, TRUTHS, strict=False)
    ]
    assert np.mean(right) > 0.9 and np.mean([each.accepted for each in decisions]) > 0.7
    share = decider.shares(decisions)["about"]["refund"]
    assert share.low < 2 / 3 < share.high


def test_every_view_and_file_says_that_a_teachers_labels_are_a_models(model, labelling, tmp_path):
    labelling.decider().save(tmp_path / "decider.json")
    labelling.save(tmp_path / "it")
    decider = model.load_decider(tmp_path / "decider.json")
    report, files = decider.report, [tmp_path / "decider.json", tmp_path / "it"]
    views = [labelling, decider, decider.notes, report, repr(report), report["about"], report.rows]
    for view in *views, report.to_dict(), *(each.read_text() for each in files):
        assert "model-labelled by <big>" in str(view)
    assert "model-labelled by &lt;big&gt;" in report.to_html()


def test_a_saved_one_goes_on_without_reading_and_refuses_another_model(
    model, labelling, tmp_path, monkeypatch
):
    labelling.save(path := tmp_path / "it")
    with pytest.raises(ValueError, match="another model"):
        tiny.model(seed=1).load_labelling(path)
    rows, forward = [], Network.forward
    monkeypatch.setattr(
        Network, "forward", lambda *args: rows.append(len(args[1].rows)) or forward(*args)
    )
    loaded = model.load_labelling(path, QUESTIONS)
    assert loaded.labels == labelling.labels and str(loaded) == str(labelling) and sum(rows) < 5

    features = tmp_path / "it.features"
    features.write_bytes(features.read_bytes()[:-100])
    again = model.load_labelling(path)._pool.states
    assert all(np.allclose(it, again[key], atol=1e-2) for key, it in loaded._pool.states.items())
    path.write_text(json.dumps({"version": 2, "type": "labelling"}) + "\n")
    with pytest.raises(ValueError, match="has version 2"):
        model.load_labelling(path)


def test_bad_arguments_change_nothing(model):
    labelling, _ = begin(model, 100)
    for truths, message in [
        ({0: "a", 1: "pink"}, "row 1: the label 'pink' is none"),
        ({100: "a"}, "row 100: there is no such row"),
        (["a"], "a dict by row"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            labelling.add(truths)
    assert labelling.labels == {} and labelling.next(5) == labelling.next(5)
    with pytest.raises(ValueError, match="too few rows have taught"):
        labelling.decider()
    with pytest.raises(ValueError, match="too few distinct texts"):
        model.labelling(["same"] * 50, QUESTIONS)
