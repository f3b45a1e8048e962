"""`fit`: splitting the labelled rows, and finding for each question what answers it best."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from ..batches import only
from ..calibration import scaling
from ..calibration.calibrating import check_enough
from ..calibration.calibrator import Calibrator
from ..calibration.certifying import Split, certify
from ..calibration.extra import library
from ..calibration.guarantees import Promise
from ..calibration.items import stacked
from ..calibration.recall import MinRecall, recalls_of
from ..calibration.truths import Labelled, Pairs, Row, targets, warn_of_rare_classes
from ..compat import host
from ..engine.protocol import Feature, HiddenResult, Policy, Progress
from ..errors import OutlinesMLXError, OutOfMemoryError, warn
from ..pictures import without_marks
from ..policies.features import FeatureExtractor
from ..questions import label_of
from ..results import Decision
from ..running import run_requests
from ..tasks import Decide, Task
from . import heads
from .decider import Decider
from .examples import Example, split
from .familiarity import Familiarity
from .heads import Head
from .task import FamiliarityTest, FittedDecide, asked_for_head, item_with, narrowed

T = TypeVar("T")
# Wraps the steps of a stage, given its title, their number and what each step is.
ShowProgress = Callable[[Iterable[T], str, int, str], Iterable[T]]

_LAYERS_TRIED = 10
# Label scores can cost many times what a head does, so they are computed for so many rows in turn,
# and given up for a question as soon as its head is clearly better.
_ROUNDS = (16, 32, 64, 128, 256)
_SIGNIFICANCE = 0.02  # The level of a paired t-test.
_SCORING_SHARE = 0.4  # The budget of the rounds, as a share of the rows' own tokens.


class _Learnt(NamedTuple):
    head: Head
    held_out: np.ndarray


class _Extract(Task[HiddenResult]):
    def __init__(self, task: Decide, features: Iterable[Feature]) -> None:
        super().__init__(task.model)
        self._extractor = FeatureExtractor(features, task.prompts.prefix())

    def policy(self, context: list[int], progress: Progress, /) -> Policy[HiddenResult]:
        return self._extractor.extract(context)


def show_bar(steps: Iterable[T], title: str, total: int, unit: str) -> Iterable[T]:
    return tqdm(steps, title, total, unit=unit, leave=False, disable=None, delay=2, smoothing=0)


def _show_nothing(steps: Iterable[T], *_: object) -> Iterable[T]:
    return steps


def fit(
    task: Decide,
    rows: Pairs,
    to_certify: Pairs | None,
    promise: Promise,
    show: ShowProgress = show_bar,
    min_recall: MinRecall | None = None,
) -> Decider:
    library("sklearn.linear_model")  # Before any row is read.
    recalls = recalls_of(min_recall, {name: it.options for name, it in task.questions.items()})
    shared = promise.shared_by(len(task.questions))
    fitting, held_out, new = split(task, rows, to_certify, shared)
    check_enough(len(fitting) + len(new) if to_certify is None else len(fitting))
    for name in task.questions:
        warn_of_rare_classes(name, [_without_signals(task, name, each) for each in fitting])

    learnt, states = _train_heads(task, fitting, show)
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
    test = _familiarity_test(task, kept, states) if states else None
    fitted_task = FittedDecide(task, kept, scored, test)

    certifying = list(show(_predicted(fitted_task, held_out), "certifying", len(held_out), "row"))
    labelled = len(rows if to_certify is None else to_certify)
    both = Split([Row(*each) for each in fitted.items()], certifying, new, labelled)
    fitted_task.calibration = certify("decision", parts, both, promise, recalls, task.origin)
    asked = {name: _asked(task, name) for name in kept}
    texts = {each.row: without_marks(each.text, "[picture]") for each in held_out}
    return Decider(fitted_task, asked, texts)


def _familiarity_test(
    task: Decide, kept: Mapping[str, Head], states: Mapping[Feature, np.ndarray]
) -> FamiliarityTest:
    """It reads three of the layers that run anyway. The first is too sensitive to punctuation.

    The mean over a text shows its topic, and the end of the question what kind of text it is.
    """
    depth = max([head.depth for head in kept.values()] or [it.layer for it in states])
    layers = sorted({feature.layer for feature in states if feature.layer <= depth})
    ended = (name for name, head in kept.items() if any(it.suffix for it in head.features))
    asked = _asked(task, next(ended, next(iter(task.questions))))
    features = tuple(
        feature
        for layer in sorted({layers[len(layers) // 3], layers[2 * len(layers) // 3], layers[-1]})
        for feature in (Feature(layer, "mean"), Feature(layer, "last", task.prompts.suffix(asked)))
    )
    vectors = np.stack([states[feature] for feature in features], axis=1)
    return FamiliarityTest(Familiarity.fitted(vectors), features, asked)


def _asked(task: Decide, name: str) -> str:
    return asked_for_head(task.questions[name], task.wording)


def _without_signals(task: Decide, name: str, example: Example) -> Labelled:
    item = item_with(name, task.questions[name], None, None)
    return Labelled(example.row, item, example.truths[name])


def _train_heads(
    task: Decide, rows: Sequence[Example], show: ShowProgress
) -> tuple[dict[str, _Learnt], dict[Feature, np.ndarray]]:
    """A head for each question, and the hidden states of the rows."""
    depth = task.model._engine.network.depth
    features = {name: _candidate_features(task, name, depth) for name in task.questions}
    everything = dict.fromkeys(itertools.chain(*features.values()))
    try:
        if not depth:
            raise ValueError("it has no list of layers")
        first = _extract(task, rows[:1], everything, _show_nothing)
    except OutlinesMLXError:
        raise
    except Exception as error:  # From the code of an architecture, which may raise anything.
        warn(f"no head can be fitted on this network ({error}); its label scores are calibrated")
        return {}, {}
    if (size := len(rows) * sum(it.size for it in first.values()) * 2) > host.physical_memory() / 4:
        raise OutOfMemoryError(
            f"the hidden states of these rows would take {size / 1e9:.1f} GB; "
            "fit fewer questions at a time, or on fewer rows"
        )

    states = _extract(task, rows, everything, show)
    learnt = {
        name: _train_head(task, name, rows, {it: states[it] for it in features[name]})
        for name in show(task.questions, "fitting", len(task.questions), "question")
    }
    return learnt, states


def _candidate_features(task: Decide, name: str, depth: int) -> list[Feature]:
    layers = sorted({-(-depth * step // _LAYERS_TRIED) for step in range(1, _LAYERS_TRIED + 1)})
    suffix = task.prompts.suffix(_asked(task, name))
    return [
        feature
        for n in layers
        for feature in (Feature(n, "mean"), Feature(n, "max"), Feature(n, "last", suffix))
    ]


def _train_head(
    task: Decide, name: str, rows: Sequence[Example], states: Mapping[Feature, np.ndarray]
) -> _Learnt:
    if hints := list(_hints(task, name)):
        of_hints = _extract(task, hints, states, _show_nothing)
        states = {it: np.concatenate([of_hints[it], states[it]]) for it in states}
    right = targets([_without_signals(task, name, each) for each in (*hints, *rows)])
    question = task.questions[name]
    classes = 2 if question.kind == "tags" else len(question.options)
    return _Learnt(*heads.train(states, right, classes, len(hints)))


def _hints(task: Decide, name: str) -> Iterator[Example]:
    """Rows that come with the question: its examples, and each option as a text of its own."""
    question = task.questions[name]
    pairs = list(question.examples)
    if question.kind in ("choice", "tags"):
        pairs += [
            (about or label_of(option), [option] if question.kind == "tags" else option)
            for option, about in question.options.items()
        ]
    return (Example(-1, text, task.encode(text), {name: value}) for text, value in pairs)


def _extract(
    task: Decide, rows: Sequence[Example], features: Iterable[Feature], show: ShowProgress
) -> dict[Feature, np.ndarray]:
    """[rows, D] for each feature, in float16 to save memory."""
    stacks: dict[Feature, np.ndarray] = {}
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index].tokens))  # Less padding.
    extraction = _Extract(task, features)
    results = _results(extraction, extraction.policy, [rows[index] for index in order])
    for index, hidden in zip(order, show(results, "reading", len(rows), "row"), strict=True):
        for feature, vector in hidden.items():
            if feature not in stacks:
                stacks[feature] = np.empty((len(rows), len(vector)), np.float16)
            stacks[feature][index] = vector
    return stacks


def _score_while_useful(
    task: Decide,
    rows: Sequence[Example],
    learnt: Mapping[str, _Learnt],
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
        results = _results(scoring, scoring.policy, unscored)
        decisions += show(results, "scoring labels", len(unscored), "row")
        # Once the next round would go past the budget, any lead of the head will do.
        level = (
            0.5 if 2 * sum(it.usage.prompt_tokens for it in decisions) > budget else _SIGNIFICANCE
        )
        names = [
            name
            for name in names
            if not (learnt and _is_beaten(_rows(task, name, rows, learnt[name], decisions), level))
        ]
    return [Decision({name: each[name] for name in names}, each.usage) for each in decisions]


def _rows(
    task: Decide,
    name: str,
    rows: Sequence[Example],
    learnt: _Learnt | None,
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
    learnt: _Learnt | None,
    decisions: Sequence[Decision],
) -> list[Labelled]:
    """The fitting rows with the head, the label scores or both: whichever predicts them best."""
    scores_alone = name in decisions[0] and _rows(task, name, rows, None, decisions)
    if not (learnt and scores_alone):
        return scores_alone or _rows(task, name, rows, learnt, None)
    both = _rows(task, name, rows, learnt, decisions)
    of_head, of_scores = _losses(both, "head"), _losses(both, "scores")
    # Both cost more than either, so they must gain more than a standard error.
    gains = min(of_head, of_scores, key=np.sum) - _losses(both, "head", "scores")
    if gains.mean() > gains.std() / len(gains) ** 0.5:
        return both
    is_head_better = of_head.sum() < of_scores.sum()
    return _rows(task, name, rows, learnt, None) if is_head_better else scores_alone


def _predicted(task: FittedDecide, rows: Sequence[Example]) -> Iterator[Row]:
    for each, (items, _) in zip(rows, _results(task, task.predict, rows), strict=True):
        yield Row(each.row, [Labelled(each.row, it, each.truths[it.name]) for it in items])


def _results(
    task: Task[Any], policy: Callable[[list[int], Progress], Policy[T]], rows: Iterable[Example]
) -> Iterator[T]:
    """The rows are tokenised already. The first error is raised."""
    requests = (functools.partial(policy, each.tokens) for each in rows)
    return (only([outcome]) for outcome in run_requests(task, requests))
