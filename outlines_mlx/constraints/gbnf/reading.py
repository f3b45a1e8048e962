"""Reading the text of a GBNF grammar."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ... import limits
from ...errors import ConstraintError
from .. import regexes

_PIECE = re.compile(
    r"""(?P<space> \s+ | \#[^\r\n]* )
      | (?P<head> [\w-]+ ) [ \t]* ::=
      | (?P<name> [\w-]+ )
      | " (?P<text> (?:[^"\\]|\\.)* ) "
      | \[ (?P<class> (?:[^\]\\]|\\.)* ) \]
      | (?P<token> <[^<>\s]+> | !<\[\d+\]> )
      | (?P<repeat> [*+?] | \{ \s* \d{1,9} \s* (?: , \s* \d{0,9} \s* )? \} )
      | (?P<mark> [()|.] )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {each: each for each in '\\"[]-'}
_OPERATORS = {"?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}


class Item(NamedTuple):
    """A rule's number, or a Lark terminal for each of some characters; and how often it stands."""

    symbol: int | tuple[str, ...]
    least: int = 1
    most: float = 1


_Options = list[list[Item]]
# The alternatives of each rule, by its number. Each group is a rule too.
Productions = dict[int, _Options]
ROOT = 0


def read(gbnf: str) -> tuple[Productions, bool]:
    """The rules, and whether they name tokens."""
    reader = _Reader(gbnf)
    return reader.rules, reader.names_tokens


class _Reader:
    def __init__(self, gbnf: str) -> None:
        self.rules: Productions = {}
        self.names_tokens = False
        self._numbers: dict[str | int, int] = {"root": ROOT}
        self._open: list[_Options] = []  # The rule that is being read, and its open groups.
        for kind, text, at in _pieces(gbnf):
            try:
                self._read(kind, text)
            except ValueError as error:
                raise _bad(gbnf, at, str(error)) from None
        if self._open[1:]:
            raise _bad(gbnf, len(gbnf), "a ) is missing")
        for name, number in self._numbers.items():
            if number not in self.rules:
                raise ConstraintError(f"bad GBNF grammar: the rule {name!r} is not defined")

    def _read(self, kind: str, text: str) -> None:
        if kind == "head":
            if self._open[1:]:
                raise ValueError("a ) is missing")
            self._open = [[[]]]
            self.rules[self._number(text)] = self._open[0]
        elif not self._open:
            raise ValueError("a rule must start with a name and ::=")
        elif (kind, text) == ("mark", "("):
            self._open.append([[]])
        elif (kind, text) == ("mark", "|"):
            self._open[-1].append([])
        else:
            item = self._item(kind, text)
            self._open[-1][-1].append(item)

    def _item(self, kind: str, text: str) -> Item:
        if kind == "name":
            return Item(self._number(text))
        if kind == "text":
            codes = map(_code, _CHARACTER.findall(text))
            return Item(tuple(_terminal(((code, code),)) for code in codes))
        if kind == "class":
            return Item((_terminal(_class(text)),))
        if kind == "token":
            self.names_tokens = True
            return Item((text.replace("!<[", "<[^"),))
        if kind == "repeat":
            return self._repeat("".join(text.split()))
        if text == ".":
            return Item((_terminal(regexes.ANY),))
        if not self._open[1:]:
            raise ValueError("a ) closes nothing")
        return Item(self._group(self._open.pop()))

    def _repeat(self, operator: str) -> Item:
        if not self._open[-1][-1]:
            raise ValueError(f"nothing stands before {operator}")
        item = self._open[-1][-1].pop()
        symbol = item.symbol if item.least == item.most == 1 else self._group([[item]])
        if operator in _OPERATORS:
            return Item(symbol, *_OPERATORS[operator])
        counts = [int(each) for each in re.findall(r"\d+", operator)]
        limits.GRAMMAR_REPETITIONS.check(max(counts))
        if counts != sorted(counts):
            raise ValueError(f"the counts in {operator} are in the wrong order")
        return Item(symbol, counts[0], math.inf if operator.endswith(",}") else counts[-1])

    def _group(self, options: _Options) -> int:
        number = self._number(len(self._numbers))
        self.rules[number] = options
        return number

    def _number(self, name: str | int) -> int:
        return self._numbers.setdefault(name, len(self._numbers))


def _pieces(gbnf: str) -> Iterator[tuple[str, str, int]]:
    at = 0
    while at < len(gbnf):
        if not (match := _PIECE.match(gbnf, at)):
            raise _bad(gbnf, at, f"cannot read {gbnf[at : at + 20]!r}")
        if (kind := match.lastgroup) and kind != "space":
            yield kind, match[kind], at
        at = match.end()


def _class(text: str) -> regexes.CodePoints:
    pieces = _CHARACTER.findall(text.removeprefix("^"))[::-1]
    ranges = []
    while pieces:
        low = high = _code(pieces.pop())
        if len(pieces) > 1 and pieces[-1] == "-":
            pieces.pop()
            high = _code(pieces.pop())
        ranges += [(low, high)] if low <= high else []
    others = regexes.without(regexes.ANY, tuple(ranges))
    return others if text.startswith("^") else regexes.without(regexes.ANY, others)


def _code(piece: str) -> int:
    if len(piece) > 2:
        return min(int(piece[2:], 16), 0x110000)
    if piece[1:] and piece[1] not in _ESCAPES:
        raise ValueError(f"unknown escape {piece}")
    return ord(_ESCAPES[piece[1]] if piece[1:] else piece)


def _terminal(characters: regexes.CodePoints) -> str:
    if not (valid := regexes.without(characters, regexes.complement(regexes.ANY))):
        raise ValueError("no character matches this")
    return f"/{regexes.rust_class(valid)}/"


def _bad(gbnf: str, at: int, why: str) -> ConstraintError:
    line = gbnf.count("\n", 0, at) + 1
    return ConstraintError(f"bad GBNF grammar, in line {line}: {why}")
