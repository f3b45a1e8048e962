"""From texts to the signals of a decider's questions: by its heads, by label scores, or by both."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..calibration import reasons
from ..calibration.items import Item, held_back
from ..engine.hidden import States, Tap
from ..engine.protocol import Progress
from ..results import Decision, Usage
from .familiarity import Familiarity
from .heads import Head
from .reading import Reader, finite

# Texts that are also scored wait in the prefix cache, which holds only so many.
_SCORED_AT_ONCE = 32


class Prediction(NamedTuple):
    items: list[Item]
    usage: Usage


class Watch(NamedTuple):
    """The test for unfamiliar texts, with the states that it reads and the words that they end."""

    familiarity: Familiarity
    taps: tuple[Tap, ...]
    asked: str


class Predictor:
    """`scored` names the questions whose label scores are used."""

    def __init__(
        self,
        reader: Reader,
        heads: Mapping[str, Head],
        scored: Collection[str],
        watch: Watch | None = None,
    ) -> None:
        self.reader, self.heads, self.watch = reader, heads, watch
        self._survey = reader.survey(scored) if scored else None
        taps = dict.fromkeys(tap for head in heads.values() for tap in head.taps)
        taps |= dict.fromkeys(watch.taps if watch else ())
        self._hidden = reader.hidden(taps, for_scheduler=bool(scored)) if taps else None
        self._asked = sum(map(len, {tap.ending for tap in taps}))

    @property
    def rows_at_once(self) -> int:
        """Rows are sorted by length among so many, which saves padding."""
        is_both = self._survey and self._hidden
        return _SCORED_AT_ONCE if is_both else 4 * self.reader.engine.max_batch_size

    def predict(self, texts: Sequence[list[int]]) -> list[Prediction | Exception]:
        hidden: dict[int, tuple[States | Exception, Progress]] = {}
        if self._hidden:
            hidden = {index: (it, cost) for index, it, cost in finite(self._hidden.read(texts))}
        decisions = self._survey and self.reader.decisions(self._survey, texts)
        predictions: list[Prediction | Exception] = []
        for index, text in enumerate(texts):
            states, cost = hidden.get(index, ({}, Progress()))
            decision = next(decisions) if decisions else None
            if isinstance(states, Exception):
                predictions.append(states)
            elif isinstance(decision, Exception):
                predictions.append(decision)
            else:
                predictions.append(self._prediction(len(text), states, cost, decision))
        return predictions

    def _prediction(
        self, length: int, states: States, cost: Progress, decision: Decision | None
    ) -> Prediction:
        items = [
            self.reader.item(
                name,
                decision.get(name) if decision else None,
                self.heads[name].scores(states) if name in self.heads else None,
            )
            for name in self.reader.questions
        ]
        watch = self.watch
        if watch and not watch.familiarity.knows(np.array([states[tap] for tap in watch.taps])):
            items = [held_back(item, reasons.UNFAMILIAR) for item in items]
        scored = decision.usage if decision else Usage(length, 0, 0, 0, 1)
        cached = cost.cached_tokens if states else scored.cached_tokens
        passes = scored.forward_passes + cost.forward_passes
        return Prediction(items, Usage(scored.prompt_tokens + self._asked, cached, 0, passes, 1))
