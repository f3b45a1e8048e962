"""Where the values of a JSON text are. The text is well-formed, but may stop anywhere."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*(?P<closed>")?|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)


class Span(NamedTuple):
    """A value's JSON Pointer and characters. `end` is `None` if the text stops before it does."""

    pointer: str
    start: int
    end: int | None


@dataclass
class _Container:
    pointer: str
    start: int
    key: str | int | None  # The index in an array; in an object, None while a key is awaited.


def pointer_to(path: Iterator[str | int] | list[str | int]) -> str:
    return "".join("/" + str(part).replace("~", "~0").replace("/", "~1") for part in path)


def spans(text: str) -> list[Span]:
    """Every value that has begun or is due next, in document order."""
    found = []
    stack: list[_Container] = []
    value_is_due = True

    def here() -> str:
        if not stack:
            return ""
        assert stack[-1].key is not None
        return stack[-1].pointer + pointer_to([stack[-1].key])

    for match in _LEXEME.finditer(text):
        lexeme = match[0]
        if lexeme in ("{", "["):
            stack.append(_Container(here(), match.start(), 0 if lexeme == "[" else None))
        elif lexeme in ("}", "]"):
            closed = stack.pop()
            found.append(Span(closed.pointer, closed.start, match.end()))
        elif lexeme == ",":
            stack[-1].key = stack[-1].key + 1 if isinstance(stack[-1].key, int) else None
        elif lexeme == ":":
            pass
        elif stack and stack[-1].key is None:
            if not match["closed"]:
                value_is_due = False
                break
            stack[-1].key = json.loads(lexeme, strict=False)
        elif lexeme[0] == '"' and not match["closed"]:
            found.append(Span(here(), match.start(), None))
            value_is_due = False
            break
        else:
            ended = lexeme[0] == '"' or lexeme in ("true", "false", "null")
            ended = ended or match.end() < len(text)
            found.append(Span(here(), match.start(), match.end() if ended else None))
        value_is_due = lexeme in (":", "[", ",") and stack[-1].key is not None

    if value_is_due:
        found.append(Span(here(), len(text), None))
    found += [Span(each.pointer, each.start, None) for each in stack]
    return sorted(found, key=lambda span: span.start)


def is_number(value_text: str) -> bool:
    """A number is the one kind of value that only the character after it closes."""
    return value_text[:1] in tuple("-0123456789")
