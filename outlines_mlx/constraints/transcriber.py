"""Turning the arguments of a call into JSON, while they are being written."""

from __future__ import annotations

import json
import re
from collections.abc import Generator
from typing import Protocol, TypeVar

from ..tokens.notation import PYTHON_WORDS, Delimiters, Syntax

T = TypeVar("T")
# A step yields whenever it needs more text.
Step = Generator[None, None, T]

_WORD = re.compile(r"[\w.+-]+(?=[^\w.+-])|[^\w.+-]")


class ArgumentTypes(Protocol):
    """Some formats write the string "12" as they write the number. The schema then decides."""

    def kinds(self, key: str) -> frozenset[str]: ...

    def allows(self, key: str, value: object) -> bool: ...


class Transcriber:
    """Reads text that the grammar of the arguments allows, and stops at their end.

    `pieces` has the JSON for each character that has been read, so every token keeps its place.
    """

    def __init__(self, syntax: Syntax, parameters: ArgumentTypes) -> None:
        self.text = ""
        self.pieces: list[str] = []
        self.is_done = False
        # Where the latest value starts in `text`, and its key if it is an argument itself.
        self.value_start = 0
        self.argument: str | None = None
        self.syntax = syntax
        self._parameters = parameters
        self._pending = ""  # JSON for markup of no length, which goes to the next character.
        self._steps = self._members() if syntax.members else self._value()

    def feed(self, text: str) -> None:
        self.text += text
        self.is_done = next(self._steps, True) is True

    def preview(self, text: str) -> tuple[str, int] | None:
        """If `text` stood at `value_start`: its first value as JSON, and the length of that."""
        return self._first_value(text, self.argument)

    def _first_value(self, text: str, argument: str | None) -> tuple[str, int] | None:
        other = Transcriber(self.syntax, self._parameters)
        other._steps = other._value() if argument is None else other._argument(argument)
        other.feed(text)
        return ("".join(other.pieces), len(other.pieces)) if other.is_done else None

    def _members(self) -> Step[None]:
        members = self.syntax.members
        assert members is not None
        if (yield from self._peek(members.empty)):
            return (yield from self._consume(members.empty, "{}"))
        yield from self._consume(members.first, '{"')
        while True:
            key = yield from self._verbatim(members.colon)
            yield from self._consume(members.colon, last='": ')
            yield from self._argument(key)
            if (yield from self._peek(members.last)):
                return (yield from self._consume(members.last, "}"))
            yield from self._consume(members.between, ', "')

    def _argument(self, key: str) -> Step[None]:
        members = self.syntax.members
        assert members is not None
        self.value_start, self.argument = len(self.pieces), key
        opening, closing = members.around
        for quote in members.quotes:
            if (yield from self._peek(quote.opening)) and (
                quote.opening != opening or (yield from self._is_string(key, quote))
            ):
                return (yield from self._string(quote))
        yield from self._consume(opening)
        yield from self._value()
        if not (yield from self._peek(closing)):
            closing = closing.lstrip()
        return (yield from self._consume(closing))

    def _is_string(self, key: str, quote: Delimiters) -> Step[bool]:
        kinds = self._parameters.kinds(key)
        if "string" not in kinds or len(kinds) == 1:
            return "string" in kinds
        start = len(self.pieces) + len(quote.opening)
        while (end := self.text.find(quote.mark, start)) < 0:
            yield
        text = self.text[start:end].removesuffix(quote.closing.removesuffix(quote.mark))
        written, length = self._first_value(text + " ", None) or ("", 0)
        try:
            value = json.loads(written, parse_constant=str)
        except (ValueError, RecursionError):
            return True
        is_other = length == len(text) and not isinstance(value, str)
        return not (is_other and self._parameters.allows(key, value))

    def _value(self) -> Step[None]:
        notation = self.syntax.nested
        open_brackets: list[str] = []
        lexeme = ""
        while True:
            if open_brackets:
                self.value_start, self.argument = len(self.pieces), None
            is_at_key = open_brackets[-1:] == ["{"] and lexeme in ("{", ",")
            if notation.has_bare_keys and is_at_key and not (yield from self._peek("}")):
                self._pending = '"'
                yield from self._verbatim(":")
                self._pending += '"'
            lexeme = yield from self._lexeme()
            if lexeme in ("{", "["):
                open_brackets.append(lexeme)
            elif lexeme in ("}", "]"):
                del open_brackets[-1:]
            if not open_brackets:
                return

    def _lexeme(self) -> Step[str]:
        """A string, a word or a mark of punctuation. Only the last two are returned."""
        for quote in self.syntax.nested.quotes:
            if (yield from self._peek(quote.opening)):
                yield from self._string(quote)
                return ""
        while not (found := _WORD.match(self.text, len(self.pieces))):
            yield
        lexeme = found[0]
        self._write(*PYTHON_WORDS.get(lexeme, lexeme))  # Each is as long as its JSON.
        return lexeme

    def _string(self, quote: Delimiters) -> Step[None]:
        yield from self._consume(quote.opening, last='"')
        if not quote.escapes:
            yield from self._verbatim(quote.closing, quote.mark)
            closing = quote.closing if (yield from self._peek(quote.closing)) else quote.mark
            return (yield from self._consume(closing, '"'))
        while not (yield from self._peek(quote.closing)):
            if (yield from self._peek("\\'")):
                self._write("", "'")
            elif (char := self.text[len(self.pieces)]) == "\\":
                self._write(char, self.text[len(self.pieces) + 1])
            else:
                self._write('\\"' if char == '"' else char)
        return self._write('"')

    def _verbatim(self, *endings: str) -> Step[str]:
        """Text without escapes, up to one of the `endings`."""
        start = len(self.pieces)
        while True:
            for ending in endings:
                if (yield from self._peek(ending)):
                    return self.text[start : len(self.pieces)]
            self._write(json.dumps(self.text[len(self.pieces)], ensure_ascii=False)[1:-1])

    def _peek(self, text: str) -> Step[bool]:
        """Whether `text` comes next."""
        start = len(self.pieces)
        while (found := self.text[start : start + len(text)]) != text and text.startswith(found):
            yield
        return found == text

    def _consume(self, markup: str, first: str = "", last: str = "") -> Step[None]:
        """Read `markup`, with JSON for its first and its last character."""
        self._pending += first
        while len(self.text) < len(self.pieces) + len(markup):
            yield
        self._write(*[""] * (len(markup) - 1))
        self._pending += last
        if markup:
            self._write("")

    def _write(self, *pieces: str) -> None:
        for piece in pieces:
            self.pieces.append(self._pending + piece)
            self._pending = ""
