"""GBNF, the grammars of llama.cpp, rewritten as Lark that derives the same strings.

llguidance's lexer is greedy and never goes back, and GBNF has no lexer. So a grammar without
recursion becomes one terminal, and in any other each terminal is a single character.
"""

import graphlib
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from .. import limits
from ..errors import ConstraintError
from . import regexes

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
# llguidance builds a terminal by recursion, and writes out each use of another one.
_DEEPEST_TERMINAL, _LARGEST_TERMINAL = 40, 5_000

# A rule's alternatives. Each is a list of Lark items, in which @7 refers to rule 7.
_Options = list[list[str]]
_REFERENCE = re.compile(r"@(\d+)")


def to_lark(gbnf: str) -> str:
    reader = _Reader(gbnf)
    bodies = {
        number: " | ".join(" ".join(items) or '""' for items in options)
        for number, options in _finite_part(reader.rules).items()
    }
    prefix = "r" if reader.names_tokens or not _fits_a_terminal(bodies) else "R"
    lines = ["start: @0", *(f"@{number}: {body}" for number, body in bodies.items())]
    return _REFERENCE.sub(rf"{prefix}\1", "\n".join(lines))


def _finite_part(rules: dict[int, _Options]) -> dict[int, _Options]:
    """Without the rules that can never end, which a mask would lead into."""
    shortest = _shortest(rules)
    if 0 not in shortest:
        raise ConstraintError("nothing can satisfy the grammar: its root can never end")

    def ends(item: str) -> bool:
        return not (reference := _REFERENCE.match(item)) or int(reference[1]) in shortest

    return {
        number: [
            list(filter(ends, items))
            for items in rules[number]
            if all(ends(item) or not _least_count(item) for item in items)
        ]
        for number in shortest
    }


def _shortest(rules: dict[int, _Options]) -> dict[int, int]:
    """The length of the shortest text of each rule that has one, by Dijkstra's method."""
    options = [(number, items) for number, each in rules.items() for items in each]
    lengths = [0] * len(options)
    # How often each alternative needs the rules whose lengths are not in `lengths` yet.
    needs = [Counter[int]() for _ in options]
    users: dict[int, set[int]] = defaultdict(set)
    for index, (_, items) in enumerate(options):
        for item in filter(_least_count, items):
            if reference := _REFERENCE.match(item):
                needs[index][int(reference[1])] += _least_count(item)
                users[int(reference[1])].add(index)
            else:
                lengths[index] += _least_count(item) * (item.count("/") // 2)

    shortest: dict[int, int] = {}
    ready = sorted((lengths[i], options[i][0]) for i in range(len(options)) if not needs[i])
    while ready:
        length, number = heapq.heappop(ready)
        if number in shortest:
            continue
        limits.SHORTEST_DERIVATION.check(length)  # Nested repetitions multiply.
        shortest[number] = length
        for index in users[number]:
            lengths[index] += needs[index].pop(number) * length
            if not needs[index]:
                heapq.heappush(ready, (lengths[index], options[index][0]))
    return shortest


def _least_count(item: str) -> int:
    """How often `item` stands at least, by the operator at its end."""
    if item[-1] == "}":
        return int(item.rpartition("{")[2][:-1].partition(",")[0])
    return 0 if item[-1] in "*?" else 1


def _fits_a_terminal(bodies: dict[int, str]) -> bool:
    uses = {number: [*map(int, _REFERENCE.findall(body))] for number, body in bodies.items()}
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}
    try:
        for number in graphlib.TopologicalSorter(uses).static_order():
            depths[number] = 1 + max((depths[each] for each in uses[number]), default=0)
            sizes[number] = bodies[number].count("/") // 2 + sum(sizes[n] for n in uses[number])
    except graphlib.CycleError:
        return False
    return depths[0] <= _DEEPEST_TERMINAL and sizes[0] <= _LARGEST_TERMINAL


class _Reader:
    """`rules` holds the rules and the groups in them by number. The root is number 0."""

    def __init__(self, gbnf: str) -> None:
        self.rules: dict[int, _Options] = {}
        self.names_tokens = False
        self._numbers: dict[str | int, int] = {"root": 0}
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

    def _item(self, kind: str, text: str) -> str:
        if kind == "name":
            return f"@{self._number(text)}"
        if kind == "text":
            codes = map(_code, _CHARACTER.findall(text))
            return " ".join(_terminal(((code, code),)) for code in codes) or '""'
        if kind == "class":
            return _terminal(_class(text))
        if kind == "token":
            self.names_tokens = True
            return text.replace("!<[", "<[^")
        if kind == "repeat":
            return self._repeat("".join(text.split()))
        if text == ".":
            return _terminal(regexes.ANY)
        if not self._open[1:]:
            raise ValueError("a ) closes nothing")
        return self._group(self._open.pop())

    def _repeat(self, operator: str) -> str:
        if not self._open[-1][-1]:
            raise ValueError(f"nothing stands before {operator}")
        item = self._open[-1][-1].pop()
        counts = [int(each) for each in re.findall(r"\d+", operator)]
        limits.GRAMMAR_REPETITIONS.check(max(counts, default=0))
        if counts != sorted(counts):
            raise ValueError(f"the counts in {operator} are in the wrong order")
        if counts[-1:] == [0] and not operator.endswith(",}"):
            return '""'
        is_single = " " not in item and item[-1] not in "*+?}"
        return (item if is_single else self._group([[item]])) + operator

    def _group(self, options: _Options) -> str:
        """Lark's groups nest only so deep, so each becomes a rule."""
        number = self._number(len(self._numbers))
        self.rules[number] = options
        return f"@{number}"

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
