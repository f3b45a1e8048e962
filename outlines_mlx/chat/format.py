"""A model's chat format, read off its own template by rendering sample chats."""

import re
from dataclasses import dataclass, replace

from ..tokens.vocabulary import shared_length
from .reasoning import (
    TAG,
    Markers,
    Reasoning,
    Switch,
    answer_header,
    between,
    read_reasoning,
    read_switch,
)
from .template import ANSWER, ANSWERED, ASKED, QUESTION, ChatTemplate, Variables
from .tool_prompts import known_format
from .tools import ToolFormat, read_tools


@dataclass(frozen=True)
class Format:
    switch: Switch
    reasoning: Reasoning | None
    # The template's or the user's. Without one, `Toolbox` asks the model.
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
    def read(
        cls,
        template: ChatTemplate,
        known: Markers | None,
        given: Markers | None,
        tool_format: str | None = None,
    ) -> "Format":
        """`known` are the tokenizer's reasoning markers, and `given` the user's."""
        switch = read_switch(template)
        sample = template.sample([ASKED, ANSWERED], switch.off, closed=True)
        turn = between(template.sample([ASKED], switch.off), QUESTION)
        answered = between(sample, QUESTION, ANSWER)
        longer = template.sample([ASKED, ANSWERED, ASKED], switch.off)
        if tool_format is None:
            tools = _after(turn, read_tools(template, switch.off))
        else:
            tools = known_format(tool_format)
        return cls(
            switch,
            read_reasoning(template, switch, known, given),
            tools,
            sample,
            (_ending(template, switch.off), _ending(template, switch.on)),
            header=answer_header(turn, answered),
            footers=(between(sample, ANSWER), between(longer, ANSWER, QUESTION)),
        )

    def before_answer(self, text: str) -> str:
        """`text` ends in a generation prompt. Go on to where the answer starts."""
        header = self.header if text.endswith(self.endings[0]) else ""
        reasoning = self.reasoning
        if reasoning and text.rstrip().endswith(reasoning.start) and reasoning.stop not in header:
            return reasoning.closed(text)  # That ends in the header, if there is one.
        return text + header


def _after(turn: str, tools: ToolFormat | None) -> ToolFormat | None:
    """A call does not repeat an empty think block with which the generation prompt `turn` ends."""
    block = tools and re.match(rf"(?:(?:{TAG})\s*){{2}}", tools.opening)
    if tools and block and turn.endswith(block[0]):
        return replace(tools, opening=tools.opening.removeprefix(block[0]))
    return tools


def _ending(template: ChatTemplate, variables: Variables) -> str:
    opened, closed = (template.sample([ASKED], variables, closed) for closed in (False, True))
    # Some templates open the assistant's turn after every question.
    added = opened[shared_length(opened, closed) :]
    return added or between(opened, QUESTION).lstrip()


def leading_tag(text: str) -> str:
    found = re.match(TAG, text.lstrip())
    return found[0] if found else ""
