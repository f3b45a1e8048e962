"""What the wire formats for typed questions share: a request's jobs, and their one reply."""

import abc
import functools
from typing import Any, ClassVar

from ..calibration import reasons
from ..engine.protocol import Policy, Progress, Request
from ..engine.worker import PAUSE
from ..questions import Question, Wording
from ..results import Decision
from ..tasks import Decide
from . import limits
from .backend import Backend
from .bodies import Body
from .errors import ApiError, blaming
from .figures import Json
from .learnt import as_asked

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
    def name_at(self, param: str) -> str | None:
        """What the client calls the question at this place."""

    @abc.abstractmethod
    def reply(self, decision: Decision) -> Json: ...


class DecisionReply:
    """Making one tokenises. Run its `setup`, and then its `requests`."""

    def __init__(self, backend: Backend, body: QuestionsBody) -> None:
        self._body, self._name, self._learnt = body, backend.name, backend.learnt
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
        names = {p: self._learnt.fitted_name(it, body.name_at(p), p) for p, it in questions.items()}
        self._questions, self._fitted = (
            questions,
            {p: it for p, it in names.items() if it is not None},
        )
        others: dict[Wording, dict[str, Question]] = {}
        for param, question in questions.items():
            if param not in self._fitted:
                others.setdefault(self._learnt.wording_for(question), {})[param] = question
        with blaming("questions"):
            tasks = [Decide(backend.model, own, wording) for wording, own in others.items()]
        if self._fitted and (decider := self._learnt.decider):
            tasks.insert(0, decider._task)  # First, so that the others can reuse its KV cache.
        with blaming(body.input_param):
            self.requests: list[Request] = [
                functools.partial(task.policy, task.encode(body.subject())) for task in tasks
            ]
        self.setup = [request for task in tasks for request in task.setup()]
        if options > _MANY_OPTIONS:
            self.setup = [functools.partial(_after_pause, each) for each in self.setup]
            self.requests = [functools.partial(_after_pause, each) for each in self.requests]

    def whole(self, decisions: list[Decision]) -> Json:
        decided, usage = decisions[0], decisions[-1].usage
        asked = {param: answer for each in decisions for param, answer in each.items()}
        answers, calibration, items = {}, self._learnt.calibration, []
        for param, question in self._questions.items():
            if param in self._fitted:
                answers[param] = as_asked(decided[self._fitted[param]], question)
                continue
            answers[param] = answer = asked[param]
            name = self._learnt.calibrated_name(answer, self._body.name_at(param), param)
            if name is not None:
                item, answers[param] = self._learnt.calibrated(answer, name, param)
                items.append(item)
        reply = {"model": self._name, **self._body.reply(Decision(answers, usage))}
        if self._fitted and self._learnt.provenance:
            reply["labels"] = self._learnt.provenance
        if not (self._fitted or items):
            return reply
        # Whole rows were certified for the questions that were learnt together, and no others.
        names = [item.name for item in items]
        reason: str | None = reasons.UNCERTIFIED
        if len(answers) == 1:
            reason = next(iter(answers.values())).reason
        elif len(self._fitted) == len(answers):
            reason = decided.reason
        elif (
            calibration
            and len(names) == len(answers)
            and sorted(names) == sorted(calibration._parts)
        ):
            reason = calibration._decision(items, usage).reason
        return reply | {"accepted": reason is None, "reason": reason}


def _after_pause(request: Request, progress: Progress) -> Policy[object]:
    yield PAUSE
    return (yield from request(progress))
