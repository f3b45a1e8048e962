"""A loop of tools for a model that has learnt to turn one request into calls, and no more.

Shown a result as a message, it repeats its call or apologises. So it is asked for calls with the
results as facts before the request, and for the answer without tools, after its own notes on them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .messages import arguments_of, calls_as_text, function_of
from .template import Message
from .tools import ToolFormat

# After "Answer:" the model refuses on an error, and after "In plain words:" it may deny a result.
_AFTER_NOTES = "\nWhat this tells us, in a sentence or two: "


class Step(NamedTuple):
    name: str
    arguments: Mapping[str, object]
    result: str

    @property
    def as_fact(self) -> str:
        """The tool's name would lead the model to call it again."""
        about = ", ".join(map(str, self.arguments.values())) or self.name
        return f"{about}: {self.result}"

    @property
    def as_note(self) -> str:
        given = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in self.arguments.items())
        return f"I looked up {self.name}({', '.join(given)}) and got: {self.result}\n"


class Exchange(NamedTuple):
    """A message, and the calls that followed it, with what the model `said` beside them."""

    request: Message
    steps: list[Step]
    said: list[str]

    @property
    def with_facts(self) -> Message:
        if not (facts := [*self.said, *(step.as_fact for step in self.steps)]):
            return self.request
        return {
            **self.request,
            "content": f"Known: {'; '.join(facts)}\n\n{self.request['content']}",
        }


class Loop:
    """`messages`, of which the last exchange is the one under way."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        self._exchanges: list[Exchange] = []
        self._start = 0
        calls: dict[object, Message] = {}
        for index, message in enumerate(messages):
            if not (message.get("tool_calls") or message["role"] == "tool"):
                self._exchanges.append(Exchange(message, [], []))
                self._start = index
                continue
            if not self._exchanges or self._exchanges[-1].request["role"] != "user":
                self._exchanges.append(Exchange({"role": "user", "content": ""}, [], []))
                self._start = index
            _, steps, said = self._exchanges[-1]
            if message["role"] == "tool":
                called = calls.get(message.get("tool_call_id"), {"name": "a tool", **message})
                steps.append(Step(called["name"], arguments_of(called), message["content"]))
            else:
                calls |= {call.get("id"): function_of(call) for call in message["tool_calls"]}
                said += filter(None, [message["content"]])

    @property
    def steps(self) -> list[Step]:
        """The calls that have had their results since the user spoke."""
        return self._exchanges[-1].steps

    def to_call(self, format: ToolFormat) -> list[Message]:
        earlier = calls_as_text(self._messages[: self._start], format)
        return [*earlier, self._exchanges[-1].with_facts]

    def to_answer(self) -> tuple[list[Message], str]:
        """The messages, and what the model's turn has before the answer."""
        *earlier, (request, steps, said) = self._exchanges
        notes = "".join([*(f"{text}\n" for text in said), *(step.as_note for step in steps)])
        messages = [*(each.with_facts for each in earlier), request]
        return messages, notes + _AFTER_NOTES if notes else ""
