"""What a model makes of a text: its hidden states, and the label scores that `decide` gives."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ..calibration.items import Item, item_of
from ..engine.engine import Engine
from ..engine.hidden import HiddenReader, States, Tap
from ..engine.protocol import Progress
from ..errors import NumericalError
from ..options import Options
from ..policies.decide import QuestionSet
from ..policies.decide.variants import fill, variants_of
from ..questions import Input, Question, Wording
from ..results import Answer, Decision
from ..running import run_requests
from ..tasks import Decide

# A head reads the question without a longer list than this, which is most of its speed.
_MOST_LISTED = 6


@dataclasses.dataclass(frozen=True)
class Reader:
    """A model, with the questions that it is asked."""

    task: Decide

    @property
    def engine(self) -> Engine:
        return self.task.model._engine

    @property
    def questions(self) -> Mapping[str, Question]:
        return self.task.questions

    @property
    def wording(self) -> Wording:
        return self.task.wording

    @property
    def options(self) -> Options:
        return self.task.options

    @property
    def whole(self) -> QuestionSet:
        return self.task.prompts

    def survey(self, names: Collection[str]) -> Decide:
        asked = {name: question for name, question in self.questions.items() if name in names}
        given = {"chat": self.options.chat, "template_kwargs": self.options.template_kwargs}
        return Decide(self.task.model, asked, self.wording, **given)

    def tokens(self, given: Input) -> list[int]:
        return self.whole.context(given)

    def asked(self, name: str) -> str:
        """The words after the text, at whose end a head may read. Labels replace the examples."""
        question = copy.copy(self.questions[name])
        question.examples = ()
        if question.kind == "tags" or len(question.options) > _MOST_LISTED:
            return fill(self.wording.open, question=question.text)
        return variants_of(question, self.wording)[0].text

    def hidden(self, taps: Collection[Tap], for_scheduler: bool = False) -> HiddenReader:
        return HiddenReader(self.engine, self.whole.beginning(), taps, for_scheduler)

    def decisions(self, task: Decide, texts: Sequence[list[int]]) -> Iterator[Decision | Exception]:
        return run_requests(task, (functools.partial(task.policy, text) for text in texts))

    def item(self, name: str, scored: Answer | None, by_head: np.ndarray | None) -> Item:
        """A head gives all its probability to the options, so alone its coverage is 1."""
        question = self.questions[name]
        even = dict.fromkeys(question.options, 1 / len(question.options))
        item = item_of(name, scored or Answer(question.kind, even, 1.0))
        signals = {**(item.signals if scored else {})}
        return item._replace(signals=signals if by_head is None else signals | {"head": by_head})


def finite(
    readings: Iterator[tuple[int, States, Progress]],
) -> Iterator[tuple[int, States | NumericalError, Progress]]:
    for index, states, progress in readings:
        if all(np.isfinite(each).all() for each in states.values()):
            yield index, states, progress
        else:
            problem = "the network's hidden states hold NaN or infinity; try dtype='bfloat16'"
            yield index, NumericalError(problem), progress
