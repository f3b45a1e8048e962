"""Where the values of a JSON text are. The text is well-formed, but may stop anywhere."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*(?P<closed>")?|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)
_MARK = re.compile(r"\S")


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


def pointer_to(path: Iterable[str | int]) -> str:
    return "".join("/" + str(part).replace("~", "~0").replace("/", "~1") for part in path)


class Scanner:
    """Follows a text that grows, and reads each part of it once."""

    def __init__(self) -> None:
        self.ended: list[Span] = []
        self.stack: list[_Container] = []
        self._value_is_due = True
        self._position = 0

    def scan(self, text: str) -> Span | None:
        """Read on in `text`. Returns the value that is due next, or the scalar that has begun."""
        stack = self.stack
        for match in _LEXEME.finditer(text, self._position):
            lexeme = match[0]
            if not stack and lexeme in ("}", "]", ","):
                return None  # The last token of a call's arguments may run on past them.
            if lexeme in ("{", "["):
                stack.append(_Container(self._here(), match.start(), 0 if lexeme == "[" else None))
            elif lexeme in ("}", "]"):
                closed = stack.pop()
                self.ended.append(Span(closed.pointer, closed.start, match.end()))
            elif lexeme == ",":
                stack[-1].key = stack[-1].key + 1 if isinstance(stack[-1].key, int) else None
            elif lexeme == ":":
                pass
            elif stack and stack[-1].key is None:
                if not match["closed"]:
                    return None
                stack[-1].key = json.loads(lexeme, strict=False)
            elif _has_ended(match):
                self.ended.append(Span(self._here(), match.start(), match.end()))
            else:
                return Span(self._here(), match.start(), None)
            self._value_is_due = lexeme in (":", "[", ",") and stack[-1].key is not None
            self._position = match.end()
        return Span(self._here(), len(text), None) if self._value_is_due else None

    def _here(self) -> str:
        if not self.stack:
            return ""
        assert self.stack[-1].key is not None
        return self.stack[-1].pointer + pointer_to([self.stack[-1].key])


def _has_ended(scalar: re.Match[str]) -> bool:
    if scalar[0][0] == '"':
        return bool(scalar["closed"])
    return scalar[0] in ("true", "false", "null") or scalar.end() < len(scalar.string)


def spans(text: str) -> list[Span]:
    """Every value that has begun or is due next, in document order."""
    scanner = Scanner()
    last = scanner.scan(text)
    unclosed = [Span(each.pointer, each.start, None) for each in scanner.stack]
    return sorted([*scanner.ended, *filter(None, [last]), *unclosed], key=lambda span: span.start)


def parent_of(pointer: str) -> str:
    return pointer.rpartition("/")[0]


def following_mark(text: str, end: int) -> int:
    """Where the comma or bracket after a value stands; the text's length if it has none yet."""
    found = _MARK.search(text, end)
    return found.start() if found else len(text)


def is_number(value_text: str) -> bool:
    """A number is the one kind of value that only the character after it closes."""
    return value_text[:1] in tuple("-0123456789")
