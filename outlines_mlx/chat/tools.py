"""How a model calls tools, read off its template by rendering sample calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..tokens.notation import DOUBLE, SINGLE, Delimiters, Members, Notation, Syntax
from .reasoning import TAG, between, common_prefix, first_marker
from .template import ANSWER, ANSWERED, ASKED, QUESTION, ChatTemplate, Message, Variables

# A tool as templates take it: `{"type": "function", "function": {"name": ...}}`.
Definition = Mapping[str, object]
Arguments = Mapping[str, object]
# Those of one turn: each one's name, and the text of its arguments.
Calls = tuple[tuple[str, str], ...]

_NAME, _NEXT_NAME = "sample_function", "sample_sequel"
_KEY, _NEXT_KEY, _TEXT, _NUMBER = "sample_key", "sample_last", "sample value", "8641"
LIST_START = '[{"'
# Markup is cut only between these, never inside a tag.
_PIECE = r"<[^<>]*>|\[[^\[\]\s]+\]|\w+|."


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opening`, the function's name, `middle` and the arguments.

    Then comes `more` and the name in the next call, or else `ending`.
    """

    opening: str
    # Cut where the name is repeated.
    middle: tuple[str, ...]
    syntax: Syntax
    more: str | None  # None if a turn has one call at most.
    ending: str
    # The end of what precedes an answer, if a call stands in its place and not after it.
    header: str = ""
    # Whether the template describes the functions in its `tools` variable to the model.
    lists_tools: bool = False
    # It is not the template's own, so the prompt describes it, and its calls are ordinary text.
    is_prompted: bool = False
    # Its models have learnt first calls alone, and have never seen a result.
    is_single_turn: bool = False

    @property
    def tag(self) -> str:
        """What opens a call and nothing else. Empty if a call starts as other text might."""
        marker = first_marker(self.opening)
        return marker if re.fullmatch(rf"{TAG}|<[^<>]+>", marker) else ""

    @property
    def is_list(self) -> bool:
        """Whether a JSON list of calls follows the tag. A model declines by leaving that empty."""
        return bool(self.tag) and self.opening.partition(self.tag)[2].startswith(LIST_START)

    def written(self, calls: Calls) -> str:
        texts = (name + name.join(self.middle) + arguments for name, arguments in calls)
        return self.opening + (self.more or "").join(texts) + self.ending

    def after_name(self, name: str) -> list[str]:
        """The ways in which a call can go on from its name."""
        members, middle = self.syntax.members, name.join(self.middle)
        return [middle + it for it in ((members.first, members.empty) if members else "{")]


# For a model that knows no format. It is cut where tokenizers cut, so that the model meets each
# piece as it has in training.
PLAIN = ToolFormat(
    '{"name": "', ('", "arguments":',), Syntax(), '}\n{"name": "', "}", is_prompted=True
)


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """`messages` with `text` at the end of their system message."""
    system = [each["content"] for each in messages[:1] if each["role"] in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join([*system, text])}, *messages[len(system) :]]


def read_tools(template: ChatTemplate, variables: Variables) -> ToolFormat | None:
    """None if the template shows no calls, or none in which the values can be told apart."""
    if not template.may_read("tool_calls"):
        return None
    formats = (
        _Samples(template, variables, content, as_text).read()
        for as_text in (False, True)
        for content in (None, "")
    )
    return next(filter(None, formats), None)


class _Samples:
    """Templates differ in how they want the content beside a call, and its arguments."""

    def __init__(
        self, template: ChatTemplate, variables: Variables, content: str | None, as_text: bool
    ) -> None:
        properties = {_KEY: {"type": "string", "description": ""}}
        about = {"description": "", "parameters": {"type": "object", "properties": properties}}
        tools = [{"type": "function", "function": {"name": _NAME, **about}}]
        self._template, self._variables = template, {**variables, "tools": tools}
        self._content, self._as_text = content, as_text

    def read(self) -> ToolFormat | None:
        text = self._turn({_KEY: _TEXT})
        before, found, rest = text.partition(_NAME)
        if not found or "None" in text or _TEXT not in rest:
            return None
        if as_json := re.search(rf'\{{"{_KEY}":( ?)"{_TEXT}"\}}', rest):
            middle, ending = rest[: as_json.start()], rest[as_json.end() :]
            syntax = Syntax(is_compact=not as_json[1])
        elif own := self._own_syntax():
            middle, syntax, ending = own
        else:
            return None
        unsorted = self._turn({_NEXT_KEY: _TEXT, _KEY: _TEXT})
        syntax = syntax._replace(is_sorted=_NEXT_KEY in between(unsorted, _KEY))

        call = rest.removesuffix(ending)
        more = between(self._turn({_KEY: _TEXT}, {}), _NAME + call, _NEXT_NAME) or None
        chat = self._template.sample([ASKED, ANSWERED], self._variables, closed=True)
        answered = between(chat, QUESTION, ANSWER)
        shared = common_prefix(before, answered, _PIECE)
        opening, header = before.removeprefix(shared), answered.removeprefix(shared)
        if not (opening.strip() or header.strip()):
            return None
        is_listed = _NAME in self._template.sample([ASKED], self._variables)
        header = header if header.strip() else ""
        return ToolFormat(
            opening, tuple(middle.split(_NAME)), syntax, more, ending, header, is_listed
        )

    def _own_syntax(self) -> tuple[str, Syntax, str] | None:
        """The middle, the syntax and the ending of calls whose arguments are no JSON object."""
        of_texts = self._around(_TEXT)
        of_numbers = self._around(int(_NUMBER))
        if not (of_texts and of_numbers):
            return None
        to_key, to_text, text_to_key, text_to_end = of_texts
        _, to_number, number_to_key, number_to_end = of_numbers

        colon = common_prefix(to_text, to_number, r"\w+|.")
        if text_to_end == number_to_end:
            closing = other_closing = _leading(text_to_end)
        else:
            closing, other_closing = text_to_end.removesuffix(number_to_end), ""
        last = _leading(number_to_end.removeprefix(other_closing))
        ending = number_to_end.removeprefix(other_closing + last)
        separator = number_to_key.removeprefix(other_closing)
        if not (colon and closing and last and separator) or text_to_key != closing + separator:
            return None

        to_end = between(self._turn({}), _NAME).removesuffix(ending)
        middle = common_prefix(to_key, to_end, _PIECE)
        quote = Delimiters(to_text.removeprefix(colon), closing)
        quotes = {'"': (DOUBLE,), "'": (SINGLE, DOUBLE)}.get(closing, (quote,))
        first, empty = to_key.removeprefix(middle), to_end.removeprefix(middle)
        around = to_number.removeprefix(colon), other_closing
        members = Members(first, colon, separator, last, empty, quotes, around)

        # Templates print what is nested as JSON or as Python does, often one beside the other.
        nested = self._turn({_KEY: {_NEXT_KEY: [_TEXT, _TEXT]}})
        if f"{{{_NEXT_KEY}:[{quote.opening}{_TEXT}" in nested:
            notation = Notation(quotes, takes_python_words=True, has_bare_keys=True)
        else:
            notation = Notation((DOUBLE, SINGLE), takes_python_words=True)
        is_compact = " " not in between(nested, _TEXT, _TEXT)
        return (middle, Syntax(notation, members, is_compact), ending) if empty else None

    def _around(self, value: object) -> tuple[str, ...] | None:
        """In a call with `value` twice: what leads to a key, a value, the next key, the end."""
        text = between(self._turn({_KEY: value, _NEXT_KEY: value}), _NAME)
        pattern = rf"(.*?){_KEY}(.*?){value}(.*?){_NEXT_KEY}(?:\2){value}(.*)"
        found = re.fullmatch(pattern, text, re.S)
        return found.groups() if found else None

    def _turn(self, *calls: Arguments) -> str:
        """What follows the question if the model makes calls with these arguments."""
        functions = [
            {"name": name, "arguments": json.dumps(arguments) if self._as_text else arguments}
            for name, arguments in zip((_NAME, _NEXT_NAME), calls, strict=False)
        ]
        made = [{"id": "sample123", "type": "function", "function": each} for each in functions]
        message = {"role": "assistant", "content": self._content, "tool_calls": made}
        chat = self._template.sample([ASKED, message], self._variables, closed=True)
        return between(chat, QUESTION)


def _leading(markup: str) -> str:
    found = re.match(rf"\s*(?:{_PIECE})", markup)
    return found[0] if found else ""
