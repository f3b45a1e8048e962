"""How a model spells the arguments of a tool call: as JSON, or in a syntax of its own.

`chat` reads these off a template, and `constraints` turns them into a grammar.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple


class Delimiters(NamedTuple):
    """What stands around a string. Without `escapes`, the string is written as it is."""

    opening: str
    closing: str
    escapes: bool = False

    @property
    def mark(self) -> str:
        """What ends a string without escapes, and so cannot be in it."""
        return self.closing.lstrip()

    def escaped(self, text: str) -> str:
        if not self.escapes:
            return text
        text = json.dumps(text, ensure_ascii=False)[1:-1]
        return text if self == DOUBLE else text.replace('\\"', '"').replace("'", "\\'")


DOUBLE, SINGLE = Delimiters('"', '"', escapes=True), Delimiters("'", "'", escapes=True)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Notation(NamedTuple):
    """How values are spelled. The default is JSON."""

    quotes: tuple[Delimiters, ...] = (DOUBLE,)
    takes_python_words: bool = False
    has_bare_keys: bool = False


class Members(NamedTuple):
    """Arguments that are no JSON object: `first key colon value between key colon value last`.

    `empty` stands for all of that if there are none. A string is in one of the `quotes`, and any
    other value between the two texts of `around`.
    """

    first: str
    colon: str
    between: str
    last: str
    empty: str
    quotes: tuple[Delimiters, ...]
    around: tuple[str, str]


class Syntax(NamedTuple):
    """The arguments of a call. Arrays and objects within them are in the notation `nested`."""

    nested: Notation = Notation()
    members: Members | None = None
    is_compact: bool = False
    # The template sorts keys, so the model cannot be held to the order of a schema.
    is_sorted: bool = False
    # Plain text that can follow the arguments, and so may share a token with their end.
    sequels: tuple[str, ...] = ()

    def markup(self) -> Iterator[str]:
        quotes = self.nested.quotes
        if members := self.members:
            yield from (members.first, members.colon, members.between, members.last)
            yield from (members.empty, *members.around)
            quotes += members.quotes
        for quote in quotes:
            yield from (quote.opening, quote.closing)
