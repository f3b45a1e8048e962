"""`fit`: splitting the labelled rows, and finding for each question what answers it best."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..calibration import scaling
from ..calibration.calibrating import check_enough
from ..calibration.calibrator import Calibrator
from ..calibration.certifying import Split, certify
from ..calibration.extra import library
from ..calibration.guarantees import Promise
from ..calibration.items import stacked
from ..calibration.recall import MinRecall, recalls_of
from ..calibration.stored import PathLike
from ..calibration.truths import Labelled, Pairs, Row, targets, warn_of_rare_classes
from ..pictures import without_marks
from ..results import Decision
from ..tasks import Decide
from . import heads
from .decider import Decider
from .encoder import Encoder
from .examples import Example, split
from .familiarity import Familiarity
from .heads import Head, States
from .reading import Reader, ShowProgress, results, show_bar
from .task import FamiliarityTest, FittedDecide, item_with, narrowed

_LAYERS_TRIED = 10
# Label scores can cost many times what a head does, so they are computed for so many rows in turn,
# and given up for a question as soon as its head is clearly better.
_ROUNDS = (16, 32, 64, 128, 256)
_SIGNIFICANCE = 0.02  # The level of a paired t-test.
_SCORING_SHARE = 0.4  # The budget of the rounds, as a share of the rows' own tokens.


class Learnt(NamedTuple):
    head: Head
    held_out: np.ndarray


def fit(
    task: Decide,
    rows: Pairs,
    to_certify: Pairs | None,
    promise: Promise,
    show: ShowProgress = show_bar,
    min_recall: MinRecall | None = None,
    encoder: PathLike | None = None,
) -> Decider:
    library("sklearn.linear_model")  # Before any row is read.
    recalls = recalls_of(min_recall, {name: it.options for name, it in task.questions.items()})
    shared = promise.shared_by(len(task.questions))
    fitting, held_out, new = split(task, rows, to_certify, shared)
    check_enough(len(fitting) + len(new) if to_certify is None else len(fitting))
    for name in task.questions:
        warn_of_rare_classes(name, [_without_signals(task, name, each) for each in fitting])

    reader = Reader(task, None if encoder is None else Encoder(encoder), _LAYERS_TRIED)
    learnt, states = _train_heads(reader, fitting, show)
    # Scoring reads a text again. It is done for at most half of the rows, if there are heads.
    most = (len(fitting) + len(held_out)) // 2 if learnt else len(fitting)
    budget = _SCORING_SHARE * sum(len(each.tokens) for each in (*fitting, *held_out))
    decisions = _score_while_useful(task, fitting[: max(most, _ROUNDS[0])], learnt, budget, show)
    parts, fitted = {}, dict[int, list[Labelled]]()
    for name in task.questions:
        best = _best_signals(task, name, fitting, learnt.get(name), decisions)
        parts[name] = Calibrator.raw(best[0].item, best[0].item.options).fitted(best)
        for each in best:
            fitted.setdefault(each.row, []).append(each)
    kept = {name: each.head for name, each in learnt.items() if "head" in parts[name].signals}
    scored = [name for name, part in parts.items() if "scores" in part.signals]
    features, asked = reader.for_familiarity(kept, bool(scored))
    test = FamiliarityTest(Familiarity.fitted(features, states), asked) if features else None
    fitted_task = FittedDecide(task, kept, scored, test, reader.encoder)

    certifying = list(show(_predicted(fitted_task, held_out), "certifying", len(held_out), "row"))
    labelled = len(rows if to_certify is None else to_certify)
    both = Split([Row(*each) for each in fitted.items()], certifying, new, labelled)
    fitted_task.calibration = certify("decision", parts, both, promise, recalls, task.origin)
    texts = {each.row: without_marks(each.text, "[picture]") for each in held_out}
    return Decider(fitted_task, reader.asked, texts)


def _without_signals(task: Decide, name: str, example: Example) -> Labelled:
    item = item_with(name, task.questions[name], None, None)
    return Labelled(example.row, item, example.truths[name])


def _train_heads(
    reader: Reader, rows: Sequence[Example], show: ShowProgress
) -> tuple[dict[str, Learnt], States]:
    """A head for each question, and the features of the rows."""
    reader.check(rows[0], len(rows))
    if not reader.everything:
        return {}, {}
    states, learnt = reader.read(rows, show), {}
    for name in show(reader.features, "fitting", len(reader.features), "question"):
        own = {feature: states[feature] for feature in reader.features[name]}
        if hints := reader.hints(name):
            of_hints = reader.read(hints, features=own)
            own = {it: np.concatenate([of_hints[it], own[it]]) for it in own}
        learnt[name] = train_head(reader.task, name, hints, rows, own)
    return learnt, states


def train_head(
    task: Decide, name: str, hints: Sequence[Example], rows: Sequence[Example], states: States
) -> Learnt:
    """`states` are those of the hints, and then of the rows."""
    right = targets([_without_signals(task, name, each) for each in (*hints, *rows)])
    question = task.questions[name]
    classes = 2 if question.kind == "tags" else len(question.options)
    return Learnt(*heads.train(states, right, classes, len(hints)))


def _score_while_useful(
    task: Decide,
    rows: Sequence[Example],
    learnt: Mapping[str, Learnt],
    budget: float,
    show: ShowProgress,
) -> list[Decision]:
    """The decisions about the first rows, with the questions whose scores may be of use."""
    decisions: list[Decision] = []
    names = list(task.questions)
    for count in _ROUNDS if learnt else [len(rows)]:
        if not names or not (unscored := rows[len(decisions) : count]):
            break
        scoring = narrowed(task, names)
        found = results(scoring, scoring.policy, [each.tokens for each in unscored])
        decisions += show(found, "scoring labels", len(unscored), "row")
        # Once the next round would go past the budget, any lead of the head will do.
        level = (
            0.5 if 2 * sum(it.usage.prompt_tokens for it in decisions) > budget else _SIGNIFICANCE
        )
        names = [
            name
            for name in names
            if not (
                learnt
                and _is_beaten(with_signals(task, name, rows, learnt[name], decisions), level)
            )
        ]
    return [Decision({name: each[name] for name in names}, each.usage) for each in decisions]


def with_signals(
    task: Decide,
    name: str,
    rows: Sequence[Example],
    learnt: Learnt | None,
    decisions: Sequence[Decision] | None,
) -> list[Labelled]:
    """The fitting rows with the signals given. With `decisions`, only the rows that have one."""
    return [
        Labelled(
            each.row,
            item_with(
                name,
                task.questions[name],
                decisions[index][name] if decisions else None,
                learnt.held_out[index] if learnt else None,
            ),
            each.truths[name],
        )
        for index, each in enumerate(rows[: len(decisions or rows)])
    ]


def _is_beaten(rows: Sequence[Labelled], level: float) -> bool:
    """Whether the head predicts held-out rows better than the calibrated label scores do."""
    of_head, of_scores = _losses(rows, "head"), _losses(rows, "scores")
    test = library("scipy.stats").ttest_rel(of_head, of_scores, alternative="less")
    return bool(test.pvalue < level)


def _losses(rows: Sequence[Labelled], *names: str) -> np.ndarray:
    """Each row's log-loss under these signals, calibrated on the other rows."""
    signals, right = stacked([each.item for each in rows]), targets(rows)
    _, held_out = scaling.fit_options({name: signals[name] for name in names}, right)
    return scaling.losses(held_out, right)


def _best_signals(
    task: Decide,
    name: str,
    rows: Sequence[Example],
    learnt: Learnt | None,
    decisions: Sequence[Decision],
) -> list[Labelled]:
    """The fitting rows with the head, the label scores or both: whichever predicts them best."""
    scores_alone = name in decisions[0] and with_signals(task, name, rows, None, decisions)
    if not (learnt and scores_alone):
        return scores_alone or with_signals(task, name, rows, learnt, None)
    both = with_signals(task, name, rows, learnt, decisions)
    of_head, of_scores = _losses(both, "head"), _losses(both, "scores")
    # Both cost more than either, so they must gain more than a standard error.
    gains = min(of_head, of_scores, key=np.sum) - _losses(both, "head", "scores")
    if gains.mean() > gains.std() / len(gains) ** 0.5:
        return both
    is_head_better = of_head.sum() < of_scores.sum()
    return with_signals(task, name, rows, learnt, None) if is_head_better else scores_alone


def _predicted(task: FittedDecide, rows: Sequence[Example]) -> Iterator[Row]:
    encoded = task.encode_all([each.text for each in rows], [each.tokens for each in rows])
    for each, (items, _) in zip(rows, results(task, task.predict, encoded), strict=True):
        yield Row(each.row, [Labelled(each.row, it, each.truths[it.name]) for it in items])
