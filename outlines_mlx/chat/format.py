"""A model's chat format, read off its own template by rendering sample chats."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..tokens.vocabulary import shared_length
from .reasoning import TAG, Markers, Reasoning, Switch, between, read_reasoning, read_switch
from .template import ANSWER, ANSWERED, ASKED, QUESTION, ChatTemplate, Variables

_FUNCTION, _KEY, _VALUE, _ABOUT = "sample_function", "sample_key", "sample value", "A sample tool"


class ToolFormat(NamedTuple):
    """A call is `opening`, the function's name, `middle`, the arguments and `closing`.

    Unless `is_json`, arguments have a syntax of the template's own, and the three texts reach up
    to the first key and from the last value.
    """

    opening: str
    middle: str
    closing: str
    is_json: bool
    # Whether the template describes the functions in its `tools` variable to the model.
    lists_tools: bool


@dataclass(frozen=True)
class Format:
    switch: Switch
    reasoning: Reasoning | None
    tools: ToolFormat | None
    # A short finished chat.
    sample: str
    # The generation prompt with reasoning off and on.
    endings: tuple[str, str]
    # What stands between the generation prompt and an answer that has no reasoning.
    header: str
    # What follows an answer: at the end of a chat, and before another question.
    footers: tuple[str, str]

    @classmethod
    def read(cls, template: ChatTemplate, known: Markers | None, given: Markers | None) -> "Format":
        """`known` are the tokenizer's reasoning markers, and `given` the user's."""
        switch = read_switch(template)
        sample = template.sample([ASKED, ANSWERED], switch.off, closed=True)
        turn = between(template.sample([ASKED], switch.off), QUESTION)
        answered = between(sample, QUESTION, ANSWER)
        longer = template.sample([ASKED, ANSWERED, ASKED], switch.off)
        return cls(
            switch,
            read_reasoning(template, switch, known, given),
            _read_tools(template, switch.off),
            sample,
            (_ending(template, switch.off), _ending(template, switch.on)),
            header=answered.removeprefix(turn) if answered.startswith(turn) else "",
            footers=(between(sample, ANSWER), between(longer, ANSWER, QUESTION)),
        )

    def before_answer(self, text: str) -> str:
        """`text` ends in a generation prompt. Go on to where the answer starts."""
        if text.endswith(self.endings[0]):
            text += self.header
        if self.reasoning and text.rstrip().endswith(self.reasoning.start):
            return self.reasoning.closed(text)
        return text


def _ending(template: ChatTemplate, variables: Variables) -> str:
    opened, closed = (template.sample([ASKED], variables, closed) for closed in (False, True))
    # Some templates open the assistant's turn after every question.
    added = opened[shared_length(opened, closed) :]
    return added or between(opened, QUESTION).lstrip()


def _read_tools(template: ChatTemplate, variables: Variables) -> ToolFormat | None:
    parameters = {"type": "object", "properties": {_KEY: {"type": "string", "description": ""}}}
    function = {"name": _FUNCTION, "description": _ABOUT, "parameters": parameters}
    variables = {**variables, "tools": [{"type": "function", "function": function}]}
    prompt = template.sample([ASKED], variables)
    for arguments in ({_KEY: _VALUE}, json.dumps({_KEY: _VALUE})):
        called = {"name": _FUNCTION, "arguments": arguments}
        call = {"id": "sample123", "type": "function", "function": called}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = between(template.sample([ASKED, message], variables, closed=True), QUESTION)
        text = text.removeprefix(between(prompt, QUESTION))
        as_json = rf'\{{\s*"{_KEY}":\s*"{_VALUE}"\s*\}}'
        if parts := re.fullmatch(
            rf"(.*?){_FUNCTION}(.*?)({as_json}|{_KEY}.*{_VALUE})(.*)", text, re.S
        ):
            is_json = parts[3].startswith("{")
            return ToolFormat(parts[1], parts[2], parts[4], is_json, _ABOUT in prompt)
    return None


def leading_tag(text: str) -> str:
    found = re.match(TAG, text.lstrip())
    return found[0] if found else ""
