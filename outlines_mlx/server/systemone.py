"""`/v1/systemone`, TypeSafe's format for typed questions."""

from typing import Any, Literal

from pydantic import Field

from ..questions import Choice, Predicate, Question, Score, input_text
from ..results import Answer, Decision
from . import limits
from .bodies import Body
from .deciding import QuestionsBody
from .figures import Json, verdict

# The format lets a question consist of its criteria alone.
_WITHOUT_INSTRUCTIONS = {
    "noul": "Which is the case?",
    "choice": "Which option fits best?",
    "score": "Which level fits best?",
}


def _text(content: object) -> str:
    return input_text(content) if content and str(content).strip() else ""


class SystemOneQuestion(Body):
    type: Literal["noul", "choice", "score"]
    instructions: Any = None
    criteria: Any = None

    def question(self) -> Question:
        criteria = self.criteria
        text = _text(self.instructions) or (_WITHOUT_INSTRUCTIONS[self.type] if criteria else "")
        match self.type, criteria or {}:
            case "noul", dict(given) if given.keys() <= {"true", "false"}:
                return Predicate(text, {key == "true": _text(it) for key, it in given.items()})
            case "choice", dict(given):
                return Choice(text, {name: _text(about) for name, about in given.items()})
            case "score", list(given):
                return Score(text, [_text(level) for level in given])
        shape = {"noul": "an object with true and false", "choice": "an object", "score": "a list"}
        raise ValueError(f"the criteria of a {self.type} must be {shape[self.type]}")

    def answer(self, answer: Answer) -> Json:
        fields: Json = {"type": self.type, "coverage": answer.coverage} | verdict(answer)
        if self.type == "noul":
            return fields | {"noul": answer.probabilities[True]}
        fields["confidence"] = _peakedness(answer)
        if self.type == "choice":
            return fields | {"choice": answer.value, "probabilities": answer.probabilities}
        return fields | {
            "score": answer.expected,
            "legend": dict(enumerate(self.criteria)),
            "probabilities": dict(enumerate(answer.probabilities.values())),
        }


def _peakedness(answer: Answer) -> float:
    """This format's confidence is no probability: it is 0 for an even spread, and 1 for none."""
    shares = list(answer.probabilities.values())
    count, best = len(shares), shares.index(answer.confidence)
    if answer.kind == "choice":
        spread, even = 1 - answer.confidence, 1 - 1 / count
    else:  # On a scale, a near miss counts less: the mean distance from the likeliest level.
        spread = sum(share * abs(level - best) for level, share in enumerate(shares))
        even = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - spread / even)


class SystemOneBody(QuestionsBody):
    input_param = "state"

    state: Any
    questions: dict[str, SystemOneQuestion] = Field(
        min_length=1, max_length=limits.QUESTIONS, fail_fast=True
    )

    def subject(self) -> object:
        return self.state

    def asked(self) -> dict[str, Any]:
        return {f"questions.{name}": each for name, each in self.questions.items()}

    def name_at(self, param: str) -> str:
        return param.removeprefix("questions.")

    def reply(self, decision: Decision) -> Json:
        pairs = zip(self.questions.items(), decision.values(), strict=True)
        return {
            "answers": {name: asked.answer(answer) for (name, asked), answer in pairs},
            "usage": {"input_tokens": decision.usage.prompt_tokens, "output_tokens": 0},
        }
