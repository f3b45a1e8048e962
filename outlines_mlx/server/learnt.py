"""What a served decider or calibration makes of answers. It leaves all others as they are."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..calibration import Calibration
from ..calibration.items import Item, item_of, key_of
from ..constraints.constraint import Language
from ..fitting import Decider
from ..options import Options
from ..origins import COMPLETE, INPUT, difference, layout_in, origin_from
from ..policies.decide.question_set import question_digest
from ..questions import Question, Wording, label_of
from ..results import Answer, Completion, Ranking
from ..results.decision import named_origins
from .errors import ApiError

_TYPES = ("schema", "output type")


class Verdict(NamedTuple):
    """The calibrated answers by JSON Pointer, or a ranking's under "", and the whole's `reason`."""

    answers: Mapping[str, Answer]
    reason: str | None


class Learnt:
    """A request's question is known by its text and its options, since names are optional."""

    def __init__(
        self, decider: Decider | None, calibration: Calibration | None, origin: Mapping[str, str]
    ) -> None:
        if calibration and (other := difference(calibration._made_with, origin)):
            raise ValueError(f"the calibration was made with another {other}")
        if decider and (other := difference(decider._calibration._made_with, origin)):
            raise ValueError(f"the decider was fitted with another {other}")
        self.decider, self.calibration = decider, calibration
        self.provenance = decider.report._provenance if decider else None
        fitted = decider.questions if decider else {}
        self._fitted = {_without_examples(question): name for name, question in fitted.items()}

    def fitted_name(self, question: Question, name: str | None, param: str) -> str | None:
        """The decider's name for this question, if it has learnt it."""
        found = self._fitted.get(_without_examples(question))
        if found is None and name in self._fitted.values():
            raise ApiError(f"{param}: the decider was fitted on another question {name!r}", param)
        return found

    def wording_for(self, question: Question) -> Wording:
        """A calibrated question is put as it was for the calibration."""
        made_with = self.calibration._made_with if self.calibration else {}
        is_calibrated = question_digest(question) in made_with.values()
        return Wording(**layout_in(made_with)) if is_calibrated else Wording()

    def calibrated_name(self, answer: Answer, name: str | None, param: str) -> str | None:
        """The calibration's name for the question that `answer` is to, if it has one."""
        if not (calibration := self.calibration) or calibration._type == "record":
            return None
        for own in calibration._parts:
            origin = named_origins({own: answer._origin}) if own else answer._origin
            other = difference(calibration._made_with, origin)
            if not other and origin.keys() - {INPUT} <= calibration._made_with.keys():
                return own
            if own == name:
                raise ApiError(
                    f"{param}: the calibration was made with another {other or 'question'}", param
                )
        return None

    def calibrated(self, answer: Answer, name: str, param: str) -> tuple[Item, Answer]:
        """The answer by the calibration's own options, and its verdict by the request's.

        A request has the names of an Enum's members, where the calibration has their numbers.
        """
        assert self.calibration is not None
        part = self.calibration._parts[name]
        keys = {member.lower().replace("_", " "): key for member, key in part.members.items()}
        keys |= {key.strip(): key for key in part.options}
        asked = {keys.get(label_of(it), key_of(it)): it for it in answer.probabilities}
        if part.options and asked.keys() != set(part.options):
            message = f"{param}: the calibration was made with other values for these options"
            raise ApiError(message, param)
        shares = dict(zip(asked, answer.probabilities.values(), strict=True))
        item = item_of(name, dataclasses.replace(answer, probabilities=shares))
        judged = part.apply(item)
        return item, dataclasses.replace(
            judged,
            probabilities={asked[key]: share for key, share in judged.probabilities.items()},
            plausible=tuple(asked[key] for key in judged.plausible or ()),
        )

    def options_for(self, language: Language | None) -> dict[str, Any] | None:
        """The calibrated options, if the calibration was made for this output type."""
        calibration = self.calibration
        if not (calibration and language) or "question" in calibration._made_with:
            return None
        if calibration._type == "answer":
            (part,) = calibration._parts.values()
            keys = tuple(sorted(map(key_of, language.choices.values())))
            is_calibrated = bool(keys) and part.options in ((), keys)
        else:
            own = origin_from(language.settings)
            known = {name: calibration._made_with.get(name) for name in own if name in _TYPES}
            has_type = COMPLETE in calibration._made_with
            is_same = known.items() <= own.items() or not has_type
            is_calibrated = calibration._type == "record" and language.is_json and is_same
        return {"temperature": 0.0} | calibration._options if is_calibrated else None

    def verdict(self, result: Ranking | Completion, options: Options) -> Verdict:
        """For a result of the calibrated output type."""
        assert self.calibration is not None
        try:
            if options.temperature and "temperature" not in self.calibration._made_with:
                raise ValueError("it was made with another temperature")
            applied = self.calibration.apply(result)
        except ValueError as error:
            return Verdict({}, str(error))
        return Verdict(applied if isinstance(applied, dict) else {"": applied}, applied.reason)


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
