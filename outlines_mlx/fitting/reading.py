"""What a model makes of a text: its hidden states, and the label scores that `decide` gives."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from .. import batches
from ..calibration.items import Item, item_of
from ..engine.engine import Engine
from ..engine.hidden import HiddenReader, States, Tap
from ..engine.protocol import Progress
from ..errors import NumericalError
from ..options import Options
from ..policies.decide import BranchCache, Survey
from ..policies.decide.views import fill, views_of
from ..questions import Input, Question, Wording
from ..results import Answer, Decision

# A head reads the question without a longer list than this, which is most of its speed.
_MOST_LISTED = 6


@dataclasses.dataclass(frozen=True)
class Reader:
    """A model, with the questions that it is asked."""

    engine: Engine
    branches: BranchCache
    questions: Mapping[str, Question]
    wording: Wording
    options: Options

    def survey(self, names: Collection[str]) -> Survey:
        asked = {name: question for name, question in self.questions.items() if name in names}
        return Survey(self.branches, asked, self.wording, self.options)

    @functools.cached_property
    def whole(self) -> Survey:
        return self.survey(self.questions)

    def tokens(self, given: Input) -> list[int]:
        return self.whole.context(given)

    def asked(self, name: str) -> str:
        """The words after the text, at whose end a head may read. Labels replace the examples."""
        question = copy.copy(self.questions[name])
        question.examples = ()
        if question.kind == "tags" or len(question.options) > _MOST_LISTED:
            return fill(self.wording.open, question=question.text)
        return views_of(question, self.wording)[0].text

    def hidden(self, taps: Collection[Tap], for_scheduler: bool = False) -> HiddenReader:
        return HiddenReader(self.engine, self.whole.beginning(), taps, for_scheduler)

    def decisions(
        self, survey: Survey, texts: Sequence[list[int]]
    ) -> Iterator[Decision | Exception]:
        return decisions(self.engine, survey, (text.copy for text in texts))

    def item(self, name: str, scored: Answer | None, by_head: np.ndarray | None) -> Item:
        """A head gives all its probability to the options, so alone its coverage is 1."""
        question = self.questions[name]
        even = dict.fromkeys(question.options, 1 / len(question.options))
        item = item_of(name, scored or Answer(question.kind, even, 1.0))
        signals = {**(item.signals if scored else {})}
        return item._replace(signals=signals if by_head is None else signals | {"head": by_head})


def decisions(
    engine: Engine, survey: Survey, contexts: Iterable[Callable[[], list[int]]]
) -> Iterator[Decision | Exception]:
    for outcome in batches.in_order(engine, survey.prior_requests()):
        batches.only([outcome])
    for outcome in batches.in_order(engine, map(survey.request, contexts)):
        yield outcome if isinstance(outcome, Exception) else survey.decision(outcome)


def finite(
    readings: Iterator[tuple[int, States, Progress]],
) -> Iterator[tuple[int, States | NumericalError, Progress]]:
    for index, states, progress in readings:
        if all(np.isfinite(each).all() for each in states.values()):
            yield index, states, progress
        else:
            problem = "the network's hidden states hold NaN or infinity; try dtype='bfloat16'"
            yield index, NumericalError(problem), progress
