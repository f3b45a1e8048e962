"""Which rules of a grammar can end, and how soon."""

import heapq
from collections import Counter, defaultdict

from ... import limits
from ...errors import ConstraintError
from .reading import ROOT, Item, Productions


def finite_part(rules: Productions) -> Productions:
    """Without the rules that can never end, which a mask would lead into."""
    shortest = _shortest(rules)
    if ROOT not in shortest:
        raise ConstraintError("nothing can satisfy the grammar: its root can never end")

    def ends(item: Item) -> bool:
        return not isinstance(item.symbol, int) or item.symbol in shortest

    return {
        number: [
            list(filter(ends, items))
            for items in rules[number]
            if all(ends(item) or not item.least for item in items)
        ]
        for number in shortest
    }


def _shortest(rules: Productions) -> dict[int, int]:
    """The length of the shortest text of each rule that has one, by Dijkstra's method."""
    options = [(number, items) for number, each in rules.items() for items in each]
    lengths = [0] * len(options)
    # How often each alternative needs the rules whose lengths are not in `lengths` yet.
    needs = [Counter[int]() for _ in options]
    users: dict[int, set[int]] = defaultdict(set)
    for index, (_, items) in enumerate(options):
        for symbol, least, _most in items:
            if not isinstance(symbol, int):
                lengths[index] += least * len(symbol)
            elif least:
                needs[index][symbol] += least
                users[symbol].add(index)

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
