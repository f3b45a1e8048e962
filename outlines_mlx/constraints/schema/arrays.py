"""JSON arrays as Lark rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .cases import Case, Schemas
from .rules import BITS, Rules, all_of
from .strings import MOST_REPEATS

if TYPE_CHECKING:
    from .grammar import SchemaGrammar


class Arrays:
    """The arrays of a case. `listed` gives all the values of some schemas, if there are few."""

    def __init__(self, case: Case, listed: Callable[[Schemas], list[Any] | None]) -> None:
        self.unmasked: set[str] = set()
        self._least, most = case.size("Items")
        self._most = math.inf if most > MOST_REPEATS else most
        size = max(map(len, case.all("prefixItems")), default=0)
        # The schemas for each place. The last ones hold for all further places.
        self._places = [_schemas_at(case, index) for index in range(size + 1)]

        self._distinct = None
        if case.all("uniqueItems") and self._most > 1:
            self._distinct = None if size else listed(self._places[0])
            if self._distinct is None:
                self.unmasked.add("uniqueItems")

        self._wanted: Schemas | None = None
        wants = [part for part in case.parts if "contains" in part]
        wants = [part for part in wants if part.get("minContains", 1) or "maxContains" in part]
        is_plain = not size and self._distinct is None and self._least <= 1 and most == math.inf
        counts = [(part.get("minContains", 1), part.get("maxContains")) for part in wants]
        if is_plain and counts == [(1, None)]:
            self._wanted = (*self._places[0], wants[0]["contains"])
        elif wants:
            self.unmasked.add("contains")

    def is_possible(self, has_values: Callable[[Schemas], bool]) -> bool:
        most = min(self._most, MOST_REPEATS if self._distinct is None else len(self._distinct))
        needed = [self._wanted] if self._wanted else self._places[: self._least]
        return self._least <= most and all(map(has_values, needed))

    def write(self, grammar: SchemaGrammar) -> list[str]:
        """The alternatives of a rule for these arrays."""
        rules = grammar.rules
        opening, closing, empty = rules.brackets("array")
        if self._wanted:
            item, wanted = grammar.value(self._places[0]), grammar.value(self._wanted)
            # Left recursion keeps the parser's work the same for each item.
            found, comma = rules.name(), rules.comma
            rules.define(found, [f"({item} {comma})* {wanted}", f"{found} {comma} {item}"])
            return [f"{opening} {found} {closing}"]

        impossible = (
            i for i, schemas in enumerate(self._places) if not grammar.has_values(schemas)
        )
        most = min(self._most, next(impossible, math.inf))
        options = [] if self._least else [empty]
        if not most or self._distinct == []:
            return options
        if self._distinct:
            values = [rules.constant(each) for each in self._distinct]
            most = min(most, len(values))
            write = self._set if len(values) <= BITS else self._large_set
            return [*options, f"{opening} {write(rules, values, int(most))}"]

        # Written from the end: `rest` is what may follow the item at `index`.
        last = int(min(len(self._places), most)) - 1
        item = grammar.value(self._places[last])
        rest = _repeat(f"({rules.comma} {item})", self._least - last - 1, most - last - 1)
        for index in reversed(range(last)):
            following = f"{rules.comma} {item} {rest}"
            rest = following if index + 1 < self._least else f"{rules.rule(following)}?"
            item = grammar.value(self._places[index])
        return [*options, f"{opening} {item} {rest} {closing}"]

    def _set(self, rules: Rules, values: list[str], most: int) -> str:
        """Rules from the first item to the bracket. Their number has a flag for each value."""
        rest = rules.name()
        items = rules.numbered(
            f"{value} {rest}::set_bit({i}) %if bit_clear({i})" for i, value in enumerate(values)
        )
        closing = f"{rules.brackets('array')[1]} %if bit_count_gt(_, {max(self._least - 1, 0)})"
        more = f"{rules.comma} {items}::_ %if bit_count_le(_, {most - 1})"
        rules.define(f"{rest}::_", [closing, more])
        return f"{items}::0x0"

    def _large_set(self, rules: Rules, values: list[str], most: int) -> str:
        """With too many values for flags, the number holds which ones the first few items were.

        Later items differ from those, but only the check tells if they differ from each other.
        """
        width = len(values).bit_length()
        kept = min(BITS // width, most - 1)
        if most > kept + 1:
            self.unmasked.add("uniqueItems")

        def is_new(index: int, count: int) -> str:
            slots = (f"[{slot * width}:{(slot + 1) * width}]" for slot in range(count))
            return all_of([f"ne({slot}, {index})" for slot in slots])

        # Written from the end: `items` goes on from the item at `count`.
        later = rules.numbered(f"{v} %if {is_new(i, kept)}" for i, v in enumerate(values, 1))
        more = _repeat(f"({rules.comma} {later}::_)", self._least - kept - 1, most - kept - 1)
        closing = rules.brackets("array")[1]
        items = rules.numbered([f"{later}::_ {more} {closing}"])
        for count in reversed(range(kept)):
            may_end = [closing] if count + 1 >= self._least else []
            rest = rules.numbered([f"{rules.comma} {items}::_", *may_end])
            items = rules.numbered(
                f"{value} {rest}::bit_or({index << count * width:#x}) %if {is_new(index, count)}"
                for index, value in enumerate(values, 1)
            )
        return f"{items}::0x0"


def _schemas_at(case: Case, index: int) -> Schemas:
    return tuple(
        prefix[index]
        if index < len(prefix := part.get("prefixItems", ()))
        else part.get("items", True)
        for part in case.parts
    )


def _repeat(expression: str, least: int, most: float) -> str:
    bounds = f"{max(least, 0)},{'' if most == math.inf else int(most)}"
    return f"{expression}{{{bounds}}}" if most else ""
