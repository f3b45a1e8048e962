"""The rules of a GBNF grammar as Lark.

llguidance's lexer is greedy and never goes back, and GBNF has no lexer. So a grammar without
recursion becomes one terminal, and in any other each terminal is a single character.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ... import limits
from ..backends.llguidance.depth import depth_of
from .ending import finite_part
from .reading import ROOT, Item, Productions, read

# llguidance builds a terminal by recursion, and writes out each use of another one.
_DEEPEST_TERMINAL, _LARGEST_TERMINAL = 40, 5_000
# In items: the largest rule that is written out where it is used, and all that may be added so.
_LARGEST_INLINED, _MOST_ADDED = 100, 20_000


def to_lark(gbnf: str) -> str:
    rules, names_tokens = read(gbnf)
    rules = finite_part(rules)
    order, recursive = _leaves_first(rules)
    if not (names_tokens or recursive) and _fits_a_terminal(rules, order):
        bodies = {f"R{n}": [_sequence(items, "R") for items in rules[n]] for n in order}
        return _text(f"R{ROOT}", bodies)
    inlined = _worth_inlining(rules, order, recursive)
    lark = _text(f"r{ROOT}", _Automata(rules, order, inlined).bodies)
    if depth_of(lark) <= limits.RULE_CHAIN.most:
        return lark
    # A long run of loops makes a long chain of states. As rules of their own, they make none.
    return _text(f"r{ROOT}", _Automata(rules, order, set()).bodies)


def _text(start: str, bodies: dict[str, list[str]]) -> str:
    lines = (f"{name}: {' | '.join(options)}" for name, options in bodies.items())
    return "\n".join([f"start: {start}", *lines])


def _items(rules: Productions, number: int) -> Iterator[Item]:
    return itertools.chain.from_iterable(rules[number])


def _uses(rules: Productions, number: int) -> Iterator[int]:
    return (item.symbol for item in _items(rules, number) if isinstance(item.symbol, int))


def _leaves_first(rules: Productions) -> tuple[list[int], set[int]]:
    """The rules in use, each after those that it uses; and the ones that close a cycle."""
    done: dict[int, None] = {}
    recursive = set()
    path = {ROOT: _uses(rules, ROOT)}
    while path:
        used = next(path[next(reversed(path))], None)
        if used is None:
            done[path.popitem()[0]] = None
        elif used in path:
            recursive.add(used)
        elif used not in done:
            path[used] = _uses(rules, used)
    return list(done), recursive


def _fits_a_terminal(rules: Productions, order: list[int]) -> bool:
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}
    for number in order:
        depths[number] = 1 + max((depths[each] for each in _uses(rules, number)), default=0)
        symbols = (item.symbol for item in _items(rules, number))
        sizes[number] = sum(sizes[s] if isinstance(s, int) else len(s) for s in symbols)
    return depths[ROOT] <= _DEEPEST_TERMINAL and sizes[ROOT] <= _LARGEST_TERMINAL


def _worth_inlining(rules: Productions, order: list[int], recursive: set[int]) -> set[int]:
    """The small rules that hold a loop."""
    sizes: dict[int, int] = {}
    for number in order:
        items = list(_items(rules, number))
        inner = [sizes[each] for each in _uses(rules, number) if each in sizes]
        has_loop = inner or any(item.most == math.inf for item in items)
        size = len(items) + sum(inner)
        if has_loop and size <= _LARGEST_INLINED and number not in recursive:
            sizes[number] = size
    added = sum(sizes.get(each, 0) for number in order for each in _uses(rules, number))
    return set(sizes) if added <= _MOST_ADDED else set()


class _Automata:
    """Each rule as an automaton over characters and other rules, with the `inlined` ones in it.

    Loops within loops, as in `([a-z]+ " "*)*`, can split a text in many ways, and a parser would
    track them all. So each state is a Lark rule, for all the text that leads to that state.
    """

    def __init__(self, rules: Productions, order: list[int], inlined: set[int]) -> None:
        self.bodies: dict[str, list[str]] = defaultdict(list)
        self._rules = rules
        self._inlined = inlined
        self._states = (f"s{count}" for count in itertools.count())
        for number in order:
            self._add_rule(number, "", f"r{number}")

    def _add_rule(self, number: int, before: str, target: str) -> None:
        """`before` is Lark for the text so far, and `target` is a state."""
        for items in self._rules[number]:
            text = before
            for item in items:
                text = self._after(text, item)
            self.bodies[target].append(text or '""')

    def _after(self, text: str, item: Item) -> str:
        symbol, least, most = item
        if most == math.inf:
            if least > 1:
                text = self._after(text, Item(symbol, least - 1, least - 1))
            loop = self._state(text)
            again = self._state(self._after(loop, Item(symbol)))
            self.bodies[loop].append(again)
            return again if least else loop
        if isinstance(symbol, int) and symbol in self._inlined and most == 1:
            before, target = self._state(text), next(self._states)
            self._add_rule(symbol, before, target)
            self.bodies[target] += [] if least else [before]
            return target
        return f"{text} {_sequence([item], 'r')}"

    def _state(self, text: str) -> str:
        self.bodies[name := next(self._states)].append(text or '""')
        return name


def _sequence(items: Iterable[Item], prefix: str) -> str:
    parts = []
    for symbol, least, most in items:
        text = f"{prefix}{symbol}" if isinstance(symbol, int) else " ".join(symbol)
        if text and most:
            counts = f"{{{least},{'' if most == math.inf else most}}}"
            parts.append(text if least == most == 1 else f"({text}){counts}")
    return " ".join(parts) or '""'
