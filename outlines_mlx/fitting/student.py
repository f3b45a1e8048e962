"""What the teaching rows of a labelling have taught so far, and which rows would teach most."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..calibration import reasons
from ..calibration.calibrator import Calibrator
from ..calibration.items import held_back, key_of
from ..calibration.truths import Labelled, Row, targets
from ..engine.pooler import unit
from ..engine.protocol import Feature
from .encoder import EMBEDDING
from .examples import Example
from .familiarity import Familiarity
from .ledger import Taught, Truths
from .pool import Pool
from .reading import rows_in
from .task import FamiliarityTest, item_with
from .training import train_head, with_signals

_SCORED_AT_ONCE = 1024
# A batch is picked from so many times as many doubtful rows.
_SHORTLIST = 2
# A label with fewer teaching rows is looked for, with up to this share of a batch.
_ENOUGH_ROWS, _SEARCH_SHARE = 3, 0.25


class Student:
    """A head for each question. It has seen no label of the random sample."""

    def __init__(
        self,
        pool: Pool,
        taught: Taught,
        fit_familiarity: Callable[[tuple[Feature, ...]], Familiarity],
    ) -> None:
        self._pool, self.taught, self._fit_familiarity = pool, taught, fit_familiarity
        self._questions = pool.reader.task.questions
        rows = [Example(row, pool.texts[row], [], truths) for row, truths in taught.items()]
        self.heads, self.parts, self.held_out = {}, dict[str, Calibrator](), {}
        for name, features in pool.reader.features.items():
            states = rows_in(pool.states, features, pool.hint_places[name] + pool.places(taught))
            learnt = train_head(pool.reader.task, name, pool.hints[name], rows, states)
            self.held_out[name] = own = with_signals(pool.reader.task, name, rows, learnt, None)
            self.heads[name] = learnt.head
            self.parts[name] = Calibrator.raw(own[0].item, own[0].item.options).fitted(own)

    @functools.cached_property
    def familiarity_test(self) -> FamiliarityTest:
        features, asked = self._pool.reader.for_familiarity(self.heads, scores_labels=False)
        return FamiliarityTest(self._fit_familiarity(features), asked)

    def probabilities(self, name: str, rows: Sequence[int]) -> np.ndarray:
        """[rows, groups, classes]."""
        scaling = self.parts[name].scaling
        assert scaling is not None
        return np.exp(scaling.logprobs({"head": self._scores(name, rows)}))

    def _scores(self, name: str, rows: Sequence[int]) -> np.ndarray:
        head, places = self.heads[name], np.array(self._pool.places(rows), int)
        chunks = np.split(places, range(_SCORED_AT_ONCE, len(places), _SCORED_AT_ONCE))
        states = (rows_in(self._pool.states, head.features, chunk) for chunk in chunks)
        return np.concatenate([head.scores(each) for each in states])

    def answers(self, rows: Sequence[int]) -> tuple[list[dict[str, Any]], np.ndarray]:
        """Each row's values by question name, and the confidence that all are right."""
        values, confidences = {}, np.ones(len(rows))
        for name, question in self._questions.items():
            shares = self.probabilities(name, rows)
            confidences *= shares.max(axis=-1).prod(axis=-1)
            options, best = sorted(question.options, key=key_of), shares.argmax(axis=-1)
            if question.kind == "tags":
                places = {tag: options.index(tag) for tag in question.options}
                values[name] = [[tag for tag in places if own[places[tag]]] for own in best]
            else:
                values[name] = [options[own] for own in best[:, 0]]
        return [{name: values[name][n] for name in values} for n in range(len(rows))], confidences

    def rows(self, truths: Mapping[int, Truths]) -> list[Row]:
        """With the signals that a decider would have for them."""
        familiarity, numbers = self.familiarity_test.familiarity, list(truths)
        known = familiarity.knows(
            rows_in(self._pool.states, familiarity.features, self._pool.places(numbers))
        )
        scores = {name: self._scores(name, numbers) for name in self.heads}
        rows = []
        for index, (row, truth) in enumerate(truths.items()):
            items = [item_with(n, it, None, scores[n][index]) for n, it in self._questions.items()]
            if not known[index]:
                items = [held_back(item, reasons.UNFAMILIAR) for item in items]
            rows.append(Row(row, [Labelled(row, it, truth and truth[it.name]) for it in items]))
        return rows

    def pick(self, candidates: Sequence[int], count: int) -> list[int]:
        """Rows that may have a scarce label, and then doubtful ones that differ from each other."""
        margins, wanted = np.ones(len(candidates)), []
        for name in self.heads:
            shares = self.probabilities(name, candidates)
            second, best = np.moveaxis(np.sort(shares)[..., -2:], -1, 0)
            margins = np.minimum(margins, (best - second).min(axis=-1))
            is_class = targets(self.held_out[name])[..., None] == np.arange(shares.shape[-1])
            seen = is_class.sum(axis=0)
            wanted += [(seen[*at], shares[:, *at]) for at in np.argwhere(seen < _ENOUGH_ROWS)]

        # Ties go by the number of labels so far, so that one that never comes cannot block others.
        turns = np.random.default_rng(len(self.taught)).permutation(len(wanted))
        scarcest = sorted(turns, key=lambda at: wanted[at][0])[: round(_SEARCH_SHARE * count)]
        picked = list(dict.fromkeys(int(wanted[at][1].argmax()) for at in scarcest))
        # A head that has seen only one answer doubts no row more than another.
        size = _SHORTLIST * count if np.ptp(margins) > 1e-6 else _SCORED_AT_ONCE
        shortlist = [it for it in np.argsort(margins, kind="stable")[:size] if it not in picked]
        rows = [candidates[it] for it in picked]
        return rows + self._far_apart([candidates[it] for it in shortlist], count - len(rows))

    def _far_apart(self, rows: list[int], count: int) -> list[int]:
        """Each in turn is the least like any that has taught or is picked."""
        states = self._pool.states
        means = [feature for feature in states if feature.pooling == "mean"]
        space = states[EMBEDDING if EMBEDDING in states else means[len(means) // 2]]
        own, taught = (space[self._pool.places(it)].astype("f4") for it in (rows, self.taught))
        own, taught = (unit(it - taught.mean(axis=0)) for it in (own, taught))
        likeness, picked = (own @ taught.T).max(axis=1), []
        for _ in range(min(count, len(rows))):
            picked.append(rows[best := likeness.argmin()])
            likeness = np.maximum(likeness, own @ own[best])
            likeness[best] = np.inf
        return picked
