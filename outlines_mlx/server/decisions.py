"""`/v1/decisions`, OpenAI's format for typed questions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..questions import Choice, Predicate, Question, Score
from ..results import Answer, Decision
from . import limits
from .bodies import Body, Unused
from .deciding import QuestionsBody
from .figures import Json, verdict
from .items import Item, Text


class Option(Body):
    value: str | bool
    description: str = ""


class Level(Body):
    label: str
    description: str = ""


class DecisionsQuestion(Body):
    type: Literal["predicate", "choice", "score"]
    instructions: Text
    name: str | None = None
    choices: list[Option] | None = Field(None, max_length=limits.DECISION_CHOICES, fail_fast=True)
    levels: list[Level] | None = Field(None, max_length=limits.DECISION_CHOICES, fail_fast=True)

    def question(self) -> Question:
        for kind, field in [("choice", "choices"), ("score", "levels")]:
            if (self.type == kind) != (getattr(self, field) is not None):
                raise ValueError(f"the type {kind!r} and the field {field} go together")
        pairs: list[tuple[Any, str]] = [(it.value, it.description) for it in self.choices or ()]
        pairs += [(it.label, it.description) for it in self.levels or ()]
        if len(dict(pairs)) < len(pairs):
            raise ValueError("two options are the same")
        if self.type == "predicate":
            return Predicate(self.instructions)
        return (Choice if self.type == "choice" else Score)(self.instructions, dict(pairs))

    def answer(self, answer: Answer) -> Json:
        fields: Json = {
            "type": self.type,
            "name": self.name,
            "coverage": answer.coverage,
        } | verdict(answer)
        if self.type == "predicate":
            return fields | {"probability": answer.probabilities[True]}
        shares = list(answer.probabilities.items())
        if self.type == "choice":
            fields["choice"] = answer.value
            listed = [{"value": value, "probability": share} for value, share in shares]
        else:
            fields["score"] = answer.expected
            listed = [
                {"value": level, "label": label, "probability": share}
                for level, (label, share) in enumerate(shares)
            ]
        return fields | {"confidence": answer.confidence, "probabilities": listed}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class DecisionsBody(QuestionsBody):
    input_param = "input"

    input: Annotated[list[Item], BeforeValidator(_as_items)] = Field(
        min_length=1, max_length=limits.MESSAGES, fail_fast=True
    )
    questions: list[DecisionsQuestion] = Field(
        min_length=1, max_length=limits.QUESTIONS, fail_fast=True
    )
    prompt_cache_key: Unused = None
    prompt_cache_options: Unused = None
    safety_identifier: Unused = None

    def subject(self) -> object:
        messages = [item.message(f"input[{index}]") for index, item in enumerate(self.input)]
        return messages[0]["content"] if [m["role"] for m in messages] == ["user"] else messages

    def asked(self) -> dict[str, Any]:
        return {f"questions[{index}]": each for index, each in enumerate(self.questions)}

    def name_at(self, param: str) -> str | None:
        return self.questions[int(param.removeprefix("questions[")[:-1])].name

    def reply(self, decision: Decision) -> Json:
        usage = decision.usage
        return {
            "answers": [each.answer(decision[param]) for param, each in self.asked().items()],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens,
            },
        }
