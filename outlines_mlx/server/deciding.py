"""What the wire formats for typed questions share: a request's jobs, and their one reply."""

import abc
import functools
from typing import Any, ClassVar

from ..engine.protocol import Policy, Progress, Request
from ..engine.worker import PAUSE, Feed
from ..questions import Question
from ..results import Decision
from . import limits
from .backend import Backend
from .bodies import Body
from .errors import ApiError, blaming
from .figures import Json

_MANY_OPTIONS = 1000


class QuestionsBody(Body, abc.ABC):
    input_param: ClassVar[str]

    model: str | None = None

    @abc.abstractmethod
    def subject(self) -> object:
        """What the questions are about."""

    @abc.abstractmethod
    def asked(self) -> dict[str, Any]:
        """Each question as it was sent, by its place in the body. It has a method `question`."""

    @abc.abstractmethod
    def reply(self, decision: Decision) -> Json: ...


class DecisionReply:
    """Making one tokenises. Run its `requests`, and `wait` for their feed."""

    def __init__(self, backend: Backend, body: QuestionsBody) -> None:
        self._body, self._name = body, backend.name
        questions: dict[str, Question] = {}
        for param, asked in body.asked().items():
            try:
                questions[param] = asked.question()
            except ValueError as error:
                raise ApiError(f"{param}: {error}", param) from None
        options = sum(len(each.options) for each in questions.values())
        if options > limits.DECISION_OPTIONS:
            message = f"questions: past the limit of {limits.DECISION_OPTIONS:,} options in all"
            raise ApiError(message, "questions")
        with blaming("questions"):
            self._survey = backend.survey(questions)
        with blaming(body.input_param):
            context = self._survey.context(body.subject())
        self.requests = [self._survey.request(lambda: context), *self._survey.prior_requests()]
        if options > _MANY_OPTIONS:
            self.requests = [functools.partial(_after_pause, each) for each in self.requests]

    async def wait(self, feed: Feed) -> None:
        finished = dict([await feed.get() for _ in self.requests])
        self._scores = finished[0].result

    def whole(self) -> Json:
        return {"model": self._name, **self._body.reply(self._survey.decision(self._scores))}


def _after_pause(request: Request, progress: Progress) -> Policy[object]:
    yield PAUSE
    return (yield from request(progress))
