"""Typed questions about each input."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from ..engine.protocol import Policy, Progress, Request
from ..origins import LAYOUT_FIELDS, Settings, of_row
from ..policies.decide import QuestionSet
from ..questions import Input, Question, Wording, check_questions, question_to_dict, settled
from ..results import Decision
from ..results.decision import NUMBERING, digest
from ..runtime import Runtime
from .base import Task


class Decide(Task[Decision]):
    def __init__(
        self,
        model: Runtime,
        questions: Mapping[str, Question],
        wording: Wording | None = None,
        **given: Any,
    ) -> None:
        super().__init__(model, **given)
        if not isinstance(wording, Wording | None):
            raise TypeError(f"wording must be a questions.Wording, not {type(wording).__name__}")
        self.questions, self.wording = check_questions(questions), settled(wording or Wording())
        self.prompts = QuestionSet(model._branch_cache, self.questions, self.wording, self.options)
        self._numbering = {name: _numbering(it) for name, it in self.questions.items()}

    @property
    def settings(self) -> Settings:
        questions = {name: question_to_dict(it) for name, it in self.questions.items()}
        fields = dataclasses.asdict(self.wording)
        wording = {name: it for name, it in fields.items() if it or name not in LAYOUT_FIELDS}
        return super().settings | {"questions": questions, "wording": wording}

    @property
    def origin(self) -> Settings:
        """Each question has an entry of its own, since each is calibrated alone."""
        return self.prompts.origin

    def setup(self) -> list[Request]:
        return self.prompts.prior_requests()

    def encode(self, row: Input) -> list[int]:
        return self.prompts.context(row)

    def policy(self, context: list[int], progress: Progress, /) -> Policy[Decision]:
        decision, own = (yield from self.prompts.decide(context, progress)), of_row(context)
        answers = {
            name: dataclasses.replace(it, _origin={**it._origin, **own, **self._numbering[name]})
            for name, it in decision.items()
        }
        return Decision(answers, decision.usage)


def _numbering(question: Question) -> Settings:
    """The model knows an Enum's member by its name, and a stored answer by its number."""
    members = [each for each in question.options if isinstance(each, enum.Enum)]
    numbers = sorted((it.name, repr(it.value)) for it in members if not isinstance(it.value, str))
    return {NUMBERING: digest(numbers)} if numbers else {}
