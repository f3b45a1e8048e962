"""What a served decider or calibration makes of answers. It leaves all others as they are."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping

from ..calibration import Calibration
from ..calibration.items import item_of
from ..fitting import Decider
from ..origins import difference
from ..policies.decide.question_set import question_digest
from ..questions import Question, label_of
from ..results import Answer, Completion, Ranking
from ..results.decision import named_origins
from .errors import ApiError


class Learnt:
    """A request's question is known by its text and its options, since names are optional."""

    def __init__(
        self, decider: Decider | None, calibration: Calibration | None, origin: Mapping[str, str]
    ) -> None:
        if calibration and (other := difference(calibration._made_with, origin)):
            raise ValueError(f"the calibration was made with another {other}")
        if decider and (other := difference(decider._calibration._made_with, origin)):
            raise ValueError(f"the decider was fitted with another {other}")
        self.decider, self._calibration = decider, calibration
        fitted = decider.questions if decider else {}
        self._fitted = {_without_examples(question): name for name, question in fitted.items()}

    def fitted_name(self, question: Question, name: str | None, param: str) -> str | None:
        """The decider's name for this question, if it has learnt it."""
        found = self._fitted.get(_without_examples(question))
        if found is None and name in self._fitted.values():
            raise ApiError(f"{param}: the decider was fitted on another question {name!r}", param)
        return found

    def calibrated(self, answer: Answer, name: str | None, param: str) -> Answer:
        if not (calibration := self._calibration) or calibration._type == "record":
            return answer
        for own, part in calibration._parts.items():
            origin = named_origins({own: answer._origin}) if own else answer._origin
            other = difference(calibration._made_with, origin)
            if not other and origin.keys() <= calibration._made_with.keys():
                return part.apply(item_of(own, answer))
            if own == name:
                raise ApiError(
                    f"{param}: the calibration was made with another {other or 'question'}", param
                )
        return answer

    def verdicts(self, result: Ranking | Completion) -> dict[str, Answer]:
        """By JSON Pointer, or for a ranking under "". Empty if the calibration is for others."""
        with contextlib.suppress(ValueError):
            if self._calibration and "question" not in self._calibration._made_with:
                applied = self._calibration.apply(result)
                return applied if isinstance(applied, dict) else {"": applied}
        return {}


def as_asked(answer: Answer, question: Question) -> Answer:
    """A decider's answer with the request's own values, in its order."""
    shares = {label_of(value): share for value, share in answer.probabilities.items()}
    kept = {label_of(value) for value in answer.plausible or ()}
    return dataclasses.replace(
        answer,
        probabilities={value: shares[label_of(value)] for value in question.options},
        plausible=tuple(value for value in question.options if label_of(value) in kept),
    )


def _without_examples(question: Question) -> str:
    """No wire format has a place for them."""
    bare = copy.copy(question)
    bare.examples = ()
    return question_digest(bare)
