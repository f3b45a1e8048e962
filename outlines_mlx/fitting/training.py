"""`fit`: splitting the labelled rows, and finding for each question what answers it best."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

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
from ..engine.hidden import Tap
from ..errors import OutOfMemoryError, warn
from ..pictures import without_marks
from ..questions import label_of
from ..results import Decision
from . import heads
from .decider import Decider
from .examples import Example, split
from .familiarity import Familiarity
from .heads import Head
from .predictor import Predictor, Watch
from .reading import Reader, finite

T = TypeVar("T")
# Wraps the steps of a stage, given its title, their number and what each step is.
ShowProgress = Callable[[Iterable[T], str, int, str], Iterable[T]]

_LAYERS_TRIED = 10
# Label scores can cost many times what a head does, so they are read for this many rows in turn,
# and given up for a question as soon as its head is clearly better.
_ROUNDS = (16, 32, 64, 128, 256)
_CLEARLY = 0.02  # The level of a paired t-test.
_SCORING_SHARE = 0.4  # The budget of the rounds, as a share of the rows' own tokens.


class _Learnt(NamedTuple):
    head: Head
    held_out: np.ndarray


def show_bar(steps: Iterable[T], title: str, total: int, unit: str) -> Iterable[T]:
    return tqdm(steps, title, total, unit=unit, leave=False, disable=None, delay=2, smoothing=0)


def fit(
    reader: Reader,
    rows: Pairs,
    to_certify: Pairs | None,
    promise: Promise,
    show: ShowProgress = show_bar,
    min_recall: MinRecall | None = None,
) -> Decider:
    library("sklearn.linear_model")  # Before any row is read.
    recalls = recalls_of(min_recall, {name: it.options for name, it in reader.questions.items()})
    shared = promise.shared_by(len(reader.questions))
    fitting, held_out, new = split(reader, rows, to_certify, shared)
    check_enough(len(fitting) + len(new) if to_certify is None else len(fitting))
    for name in reader.questions:
        warn_of_rare_classes(name, [_unread(reader, name, each) for each in fitting])

    learnt, states = _train_heads(reader, fitting, show)
    # Scoring reads a text again. It is done for at most half of the rows, if there are heads.
    most = (len(fitting) + len(held_out)) // 2 if learnt else len(fitting)
    budget = _SCORING_SHARE * sum(len(each.tokens) for each in (*fitting, *held_out))
    decisions = _score_while_useful(reader, fitting[: max(most, _ROUNDS[0])], learnt, budget, show)
    parts, fitted = {}, dict[int, list[Labelled]]()
    for name in reader.questions:
        best = _best_signals(reader, name, fitting, learnt.get(name), decisions)
        parts[name] = Calibrator.raw(best[0].item, best[0].item.options).fitted(best)
        for each in best:
            fitted.setdefault(each.row, []).append(each)
    kept = {name: each.head for name, each in learnt.items() if "head" in parts[name].signals}
    scored = [name for name, part in parts.items() if "scores" in part.signals]
    predictor = Predictor(reader, kept, scored, _watch(reader, kept, states) if states else None)

    certifying = list(show(_predicted(predictor, held_out), "certifying", len(held_out), "row"))
    labelled = len(rows if to_certify is None else to_certify)
    both = Split([Row(*each) for each in fitted.items()], certifying, new, labelled)
    calibration = certify("decision", parts, both, promise, recalls, reader.whole.origin)
    asked = {name: reader.asked(name) for name in kept}
    texts = {each.row: without_marks(each.text, "[picture]") for each in held_out}
    return Decider(predictor, calibration, asked, texts)


def _watch(reader: Reader, kept: Mapping[str, Head], states: Mapping[Tap, np.ndarray]) -> Watch:
    """It reads three of the layers that are run anyway. The first would mind a full stop.

    The mean over a text shows its topic, and the end of the question what kind of text it is.
    """
    used = [tap for head in kept.values() for tap in head.taps]
    depth = max(tap.layer for tap in used or states)
    layers = sorted({tap.layer for tap in states if tap.layer <= depth})
    ended = (name for name, head in kept.items() if any(tap.ending for tap in head.taps))
    asked = reader.asked(next(ended, next(iter(reader.questions))))
    taps = tuple(
        tap
        for layer in sorted({layers[len(layers) // 3], layers[2 * len(layers) // 3], layers[-1]})
        for tap in (Tap(layer, "mean"), Tap(layer, "last", reader.whole.ending(asked)))
    )
    return Watch(Familiarity.fitted(np.stack([states[tap] for tap in taps], axis=1)), taps, asked)


def _unread(reader: Reader, name: str, example: Example) -> Labelled:
    return Labelled(example.row, reader.item(name, None, None), example.truths[name])


def _train_heads(
    reader: Reader, rows: Sequence[Example], show: ShowProgress
) -> tuple[dict[str, _Learnt], dict[Tap, np.ndarray]]:
    """A head for each question, and the hidden states of the rows."""
    depth = reader.engine.network.depth
    layers = sorted({-(-depth * step // _LAYERS_TRIED) for step in range(1, _LAYERS_TRIED + 1)})
    taps = {
        name: [
            tap
            for layer in layers
            for tap in (Tap(layer, "mean"), Tap(layer, "max"), Tap(layer, "last", ending))
        ]
        for name in reader.questions
        for ending in [reader.whole.ending(reader.asked(name))]
    }
    everything = dict.fromkeys(itertools.chain(*taps.values()))
    try:
        if not depth:
            raise ValueError("it has no list of layers")
        (_, first, _), *_ = reader.hidden(everything).read([rows[0].tokens])
    except Exception as error:  # From the code of an architecture, which may raise anything.
        warn(f"no head can be fitted on this network ({error}); its label scores are calibrated")
        return {}, {}
    if (size := len(rows) * sum(it.size for it in first.values()) * 2) > host.physical_memory() / 4:
        raise OutOfMemoryError(
            f"the hidden states of these rows would take {size / 1e9:.1f} GB; "
            "fit fewer questions at a time, or on fewer rows"
        )

    states = _read(reader, [each.tokens for each in rows], everything, show)
    learnt = {
        name: _train_head(reader, name, rows, {tap: states[tap] for tap in taps[name]})
        for name in show(reader.questions, "fitting", len(reader.questions), "question")
    }
    return learnt, states


def _train_head(
    reader: Reader, name: str, rows: Sequence[Example], states: Mapping[Tap, np.ndarray]
) -> _Learnt:
    if hints := list(_hints(reader, name)):
        of_hints = _read(reader, [each.tokens for each in hints], states, lambda steps, *_: steps)
        states = {tap: np.concatenate([of_hints[tap], states[tap]]) for tap in states}
    right = targets([_unread(reader, name, each) for each in (*hints, *rows)])
    question = reader.questions[name]
    classes = 2 if question.kind == "tags" else len(question.options)
    return _Learnt(*heads.train(states, right, classes, len(hints)))


def _hints(reader: Reader, name: str) -> Iterator[Example]:
    """Rows that come with the question: its examples, and each option as a text of its own."""
    question = reader.questions[name]
    pairs = list(question.examples)
    if question.kind in ("choice", "tags"):
        pairs += [
            (about or label_of(option), [option] if question.kind == "tags" else option)
            for option, about in question.options.items()
        ]
    return (Example(-1, text, reader.tokens(text), {name: value}) for text, value in pairs)


def _read(
    reader: Reader, texts: list[list[int]], taps: Iterable[Tap], show: ShowProgress
) -> dict[Tap, np.ndarray]:
    """[rows, D] for each tap, in float16 to save memory."""
    stacks: dict[Tap, np.ndarray] = {}
    readings = finite(reader.hidden(list(taps)).read(texts))
    for index, states, _ in show(readings, "reading", len(texts), "row"):
        for tap, vector in only([states]).items():
            if tap not in stacks:
                stacks[tap] = np.empty((len(texts), len(vector)), np.float16)
            stacks[tap][index] = vector
    return stacks


def _score_while_useful(
    reader: Reader,
    rows: Sequence[Example],
    learnt: Mapping[str, _Learnt],
    budget: float,
    show: ShowProgress,
) -> list[Decision]:
    """The decisions about the first rows, with the questions whose scores may be of use."""
    decisions: list[Decision] = []
    names = list(reader.questions)
    for count in _ROUNDS if learnt else [len(rows)]:
        if not names or not (texts := [each.tokens for each in rows[len(decisions) : count]]):
            break
        outcomes = reader.decisions(reader.survey(names), texts)
        decisions += [only([it]) for it in show(outcomes, "scoring labels", len(texts), "row")]
        # Once the next round would go past the budget, any lead of the head will do.
        level = 0.5 if 2 * sum(it.usage.prompt_tokens for it in decisions) > budget else _CLEARLY
        names = [
            name
            for name in names
            if not (
                learnt and _is_beaten(_rows(reader, name, rows, learnt[name], decisions), level)
            )
        ]
    return [Decision({name: each[name] for name in names}, each.usage) for each in decisions]


def _rows(
    reader: Reader,
    name: str,
    rows: Sequence[Example],
    learnt: _Learnt | None,
    decisions: Sequence[Decision] | None,
) -> list[Labelled]:
    """The fitting rows with the signals given. With `decisions`, only the rows that have one."""
    return [
        Labelled(
            each.row,
            reader.item(
                name,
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
    reader: Reader,
    name: str,
    rows: Sequence[Example],
    learnt: _Learnt | None,
    decisions: Sequence[Decision],
) -> list[Labelled]:
    """The fitting rows with the head, the label scores or both: whichever predicts them best."""
    scores_alone = name in decisions[0] and _rows(reader, name, rows, None, decisions)
    if not (learnt and scores_alone):
        return scores_alone or _rows(reader, name, rows, learnt, None)
    both = _rows(reader, name, rows, learnt, decisions)
    of_head, of_scores = _losses(both, "head"), _losses(both, "scores")
    # Both cost more than either, so they must gain more than a standard error.
    gains = min(of_head, of_scores, key=np.sum) - _losses(both, "head", "scores")
    if gains.mean() > gains.std() / len(gains) ** 0.5:
        return both
    is_head_better = of_head.sum() < of_scores.sum()
    return _rows(reader, name, rows, learnt, None) if is_head_better else scores_alone


def _predicted(predictor: Predictor, rows: Sequence[Example]) -> Iterator[Row]:
    for start in range(0, len(rows), predictor.rows_at_once):
        chunk = rows[start : start + predictor.rows_at_once]
        for each, outcome in zip(
            chunk, predictor.predict([it.tokens for it in chunk]), strict=True
        ):
            items = only([outcome]).items
            yield Row(each.row, [Labelled(each.row, it, each.truths[it.name]) for it in items])
