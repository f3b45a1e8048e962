"""JSON objects as Lark rules. Required keys keep their order; any other key may come anywhere."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ... import limits
from .cases import Case, Schemas, Simplifier
from .dialects import Node
from .negation import ORIGIN
from .rules import BITS, Rules, all_of
from .strings import MOST_REPEATS, Strings

if TYPE_CHECKING:
    from .grammar import SchemaGrammar

REPEATED_KEYS = "repeated keys"
# Each set of `patternProperties` that one key can match at once needs a rule.
_MOST_PATTERN_SETS = 32


class Objects:
    """The objects of a case. With `extra_keys`, as the specification has it, any key may join."""

    def __init__(self, case: Case, simplifier: Simplifier, extra_keys: bool) -> None:
        self.unmasked: set[str] = set()
        self.has_free_keys = False
        self._case = case
        self._deadline = simplifier.deadline
        self._extra_keys = extra_keys
        least, most = case.size("Properties")
        # From here on, only the keys that are not required are counted.
        self._least = max(0, least - len(case.required))
        self._most = math.inf if most > MOST_REPEATS else most - len(case.required)

        name_rules = case.all("propertyNames")
        key_cases = [each for each in simplifier.cases(name_rules) if "string" in each.kinds]
        listed = [
            v for each in key_cases for v in (each.values or {}).values() if isinstance(v, str)
        ]
        mentioned = [name for each in case.all("properties") for name in each]
        is_closed = bool(case.names) and not extra_keys and not _invites_keys(case)
        # Such as `{"a": 1, "b": null}`, which fails the branch of a `oneOf` where `b` is a string.
        self.is_contrived = is_closed and not case.required.keys() <= {*case.names, *case.asked}
        names = dict.fromkeys(
            [*case.names, *case.required, *listed, *(() if is_closed else mentioned)]
        )
        limits.OPTIONAL_KEYS.check(len(names) - len(case.required))
        self._members: dict[str, Schemas] = {}
        for name in names:
            self._deadline.check()
            is_allowed = all(simplifier.allows(rule, name) for rule in name_rules)
            self._members[name] = case.member(name) if is_allowed else (False,)
        # Other keys, and the schemas of their values.
        self._others: list[tuple[Strings, Schemas]] = []
        taken = Node({"not": Node(enum=[*dict.fromkeys([*names, *mentioned])])})
        for each in key_cases:
            if each.values is None:
                self._add_others(replace(each, parts=(*each.parts, taken)), is_closed)

    def _add_others(self, keys: Case, is_closed: bool) -> None:
        """Split the `keys` by the patterns that they match."""
        parts = self._case.parts
        groups: list[tuple[Case, frozenset[str]]] = [(keys, frozenset())]
        for pattern in dict.fromkeys(key for part in parts for key in _by_pattern(part)):
            self._deadline.check()
            match = Node(pattern=pattern)
            miss = Node({"not": match, ORIGIN: "patternProperties"})
            split = [
                (replace(group, parts=(*group.parts, rule)), matched | more)
                for group, matched in groups
                for rule, more in ((match, {pattern}), (miss, set()))
            ]
            groups = [each for each in split if Strings(each[0]).terminal]
            if len(groups) > _MOST_PATTERN_SETS:
                self.unmasked.add("patternProperties")
                groups, parts, is_closed = [(keys, frozenset())], (), False
                break
        for group, matched in groups:
            schemas = []
            for part in parts:
                own = [each for key, each in _by_pattern(part).items() if key in matched]
                schemas += own or [part.get("additionalProperties", True)]
            if False in schemas or (is_closed and not matched):
                continue
            strings = Strings(group)
            if strings.unmasked or group.unmasked:
                self.unmasked.add(
                    "patternProperties" if self._case.all("patternProperties") else "propertyNames"
                )
            if strings.terminal:
                self._others.append((strings, tuple(schemas)))

    def is_possible(self, has_values: Callable[[Schemas], bool]) -> bool:
        if self._least > min(self._most, MOST_REPEATS):
            return False
        if not all(has_values(self._members[name]) for name in self._case.required):
            return False
        if not self._least or any(has_values(schemas) for _, schemas in self._others):
            return True
        return len(self._optional(has_values)) >= self._least

    def _optional(self, has_values: Callable[[Schemas], bool]) -> list[str]:
        names = (name for name in self._members if name not in self._case.required)
        return [name for name in names if self._most and has_values(self._members[name])]

    def write(self, grammar: SchemaGrammar) -> list[str]:
        """The alternatives of a rule for these objects."""
        return self.write_with(grammar.rules, grammar.value, grammar.has_values)

    def write_with(
        self, rules: Rules, value: Callable[[Schemas], str], has_values: Callable[[Schemas], bool]
    ) -> list[str]:
        case = self._case
        opening, closing, empty = rules.brackets("object")

        def member(name: str) -> str:
            key = rules.required_key(name) if name in case.required else rules.key(name)
            return f"{key} {rules.colon} {value(self._members[name])}"

        required = [name for name in self._members if name in case.required]
        in_order = () if rules.is_any_order else case.ordered
        unordered = [name for name in required if name not in in_order][: BITS // 2]
        ordered = [member(name) for name in required if name not in unordered]
        optional = [member(name) for name in self._optional(has_values)]
        others = [
            f"{rules.other_keys(keys)} {rules.colon} {value(schemas)}"
            for keys, schemas in self._others
            if self._most and has_values(schemas)
        ]
        self.has_free_keys |= bool(others)

        options = [] if required or self._least else [empty]
        if not (unordered or optional or others):
            members = f" {rules.comma} ".join(ordered)
            return options or [f"{opening} {members} {closing}"]
        if not (required or optional) and self._most == math.inf and self._least <= 1:
            other = rules.rule(*others)
            return [*options, f"{opening} {other} ({rules.comma} {other})* {closing}"]
        orders = [ordered]
        # `required` may list its keys in another order than `properties`. Where the specification
        # is followed, and the model chooses each key anyway, that order is the schema's too.
        as_required = [member(name) for name in case.required if name not in unordered]
        if self._extra_keys and as_required != ordered:
            orders.append(as_required)
        flagged = [member(name) for name in unordered]
        for order in orders:
            starts = self._in_any_order(rules, order, flagged, optional, others)
            options += [f"{opening} {start}" for start in starts]
        return options

    def _in_any_order(
        self,
        rules: Rules,
        ordered: list[str],
        unordered: list[str],
        optional: list[str],
        others: list[str],
    ) -> list[str]:
        """Rules from the first member to the closing brace, whose number holds what was written.

        From its lowest bit: how many of the `ordered` members, how many that are not required,
        and a flag for each of the `unordered` and `optional` ones.
        """
        count_from = len(ordered).bit_length()
        highest_count = self._least if self._most == math.inf else int(self._most)
        flags_from = count_from + highest_count.bit_length()
        optional_from = flags_from + len(unordered)
        place, count = f"[0:{count_from}]", f"[{count_from}:{flags_from}]"
        if overflow := optional[BITS - optional_from :]:
            self.unmasked.add(REPEATED_KEYS)
            optional, others = optional[: BITS - optional_from], others + overflow
        if others and self._least > 1:  # The mask cannot tell if one of these is written twice.
            self.unmasked.add("minProperties")
        rest = rules.name()  # What follows a member.

        def once(members: list[str], first_bit: int) -> list[str]:
            numbered = enumerate(members, first_bit)
            return [f"{each} {rest}::set_bit({i}) %if bit_clear({i})" for i, each in numbered]

        starts, sequels, is_done = [], [], []
        if ordered or unordered:
            in_turn = (
                f"{m} {rest}::incr({place}) %if eq({place}, {i})" for i, m in enumerate(ordered)
            )
            required = rules.numbered([*in_turn, *once(unordered, flags_from)])
            is_done += [f"eq({place}, {len(ordered)})"] if ordered else []
            is_done += [f"is_ones([{flags_from}:{optional_from}])"] if unordered else []
            starts.append(f"{required}::0x0")
            sequels.append(f"{rules.comma} {required}::_ %if not({all_of(is_done)})")
        if optional or others:
            any_other = [f"{rules.rule(*others)} {rest}::_"] if others else []
            free = rules.numbered([*once(optional, optional_from), *any_other])
            flags = f"[{optional_from}:{optional_from + len(optional)}]"
            is_open = [] if others else [f"not(is_ones({flags}))"]
            is_open += [f"lt({count}, {self._most})"] if self._most < math.inf else []
            is_done += [f"ge({count}, {self._least})"] if self._least else []
            first, counted = (1 << count_from, f"incr({count})") if highest_count else (0, "_")
            starts.append(f"{free}::{first:#x}")
            sequels.append(f"{rules.comma} {free}::{counted} %if {all_of(is_open)}")
        closing = f"{rules.brackets('object')[1]} %if {all_of(is_done)}"
        rules.define(f"{rest}::_", [closing, *sequels])
        return starts


def _by_pattern(part: Node) -> dict[str, Node | bool]:
    return part.get("patternProperties", {})


def _invites_keys(case: Case) -> bool:
    """Whether the schema itself speaks of keys that it does not list."""
    rules = case.all("additionalProperties")
    rules += [rule.get("unevaluatedProperties", False) for _, rule in case.unmasked]
    listed = len({*case.names, *case.required})
    return any(each is not False for each in rules) or case.size("Properties")[0] > listed
