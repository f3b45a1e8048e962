"""`/v1/decisions`, OpenAI's format for typed questions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..questions import Choice, Predicate, Question, Score, input_text
from ..results import Answer, Decision
from . import limits
from .bodies import Body, Unused
from .deciding import QuestionsBody
from .errors import ApiError
from .replies import Json

_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def _joined(content: object) -> object:
    """Parts of text and of JSON, as one text."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "input_json", "data": dict() | list() as data}:
                texts.append(input_text(data) if data else str(data))
            case {"type": str(kind)} if isinstance(part.get(_TEXT_KEYS.get(kind)), str):
                texts.append(part[_TEXT_KEYS[kind]])
            case {"type": "input_image"}:
                raise ValueError("parts of type 'input_image' are not supported")
            case _:
                raise ValueError(
                    f"expected a part of type input_text or input_json, not {part!r:.60}"
                )
    return "\n".join(texts)


Text = Annotated[str, BeforeValidator(_joined)]


class Item(Body):
    """A message, a tool call or its output."""

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Text | None = None
    name: str | None = None
    namespace: str | None = None
    call_id: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Text | None = None
    id: Unused = None
    phase: Unused = None
    status: Unused = None

    def message(self, param: str) -> dict[str, str]:
        if self.type == "message":
            role, needed = str(self.role), "content" if self.role else "role"
        elif self.type.endswith("_output"):
            role, needed = f"result of call {self.call_id}", "output"
        else:
            name = ".".join(filter(None, [self.namespace, self.name]))
            role = f"assistant's call {self.call_id} of {name}"
            needed = "arguments" if self.type == "function_call" else "input"
        if getattr(self, needed) is None:
            raise ApiError(f"{param}: an item of type {self.type!r} needs {needed}", param)
        return {"role": role, "content": getattr(self, needed)}


class Option(Body):
    value: str | bool
    description: str = ""


class Level(Body):
    label: str
    description: str = ""


class Asked(Body):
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
        fields: Json = {"type": self.type, "name": self.name, "coverage": answer.coverage}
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
    questions: list[Asked] = Field(min_length=1, max_length=limits.QUESTIONS, fail_fast=True)
    prompt_cache_key: Unused = None
    prompt_cache_options: Unused = None
    safety_identifier: Unused = None

    def subject(self) -> object:
        messages = [item.message(f"input[{index}]") for index, item in enumerate(self.input)]
        return messages[0]["content"] if [m["role"] for m in messages] == ["user"] else messages

    def asked(self) -> dict[str, Any]:
        return {f"questions[{index}]": each for index, each in enumerate(self.questions)}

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
