"""The arguments of a tool call as a Lark grammar, in the syntax that the model has learnt."""

import functools
import json
from collections.abc import Iterable
from dataclasses import replace

from ...errors import ConstraintError
from ...tokens.notation import Members, Notation, Syntax
from .cases import Case, Schemas, Simplifier, kind_of
from .grammar import SchemaGrammar
from .objects import Objects
from .rules import Rules
from .validation import Validator

# Few tokens reach further than this past the end of the arguments.
_LONGEST_OVERSHOOT = 8


class ArgumentsGrammar(SchemaGrammar):
    """Nothing need follow the arguments, but their last token may go on into a sequel."""

    def __init__(self, simplifier: Simplifier, syntax: Syntax) -> None:
        whitespace = "" if syntax.is_compact else None
        nested = Rules("json", whitespace, syntax.nested, syntax.is_sorted)
        super().__init__(simplifier, nested, extra_keys=False)
        self._syntax = syntax

    def write(self, schemas: Schemas) -> str:
        start = super().write(schemas)
        if members := self._syntax.members:
            start = self._write_members(self._simplifier.cases(schemas), members)
        sequels = (each[:_LONGEST_OVERSHOOT] for each in self._syntax.sequels)
        begun = {each[:end] for each in sequels for end in range(1, len(each) + 1)}
        if not begun:
            return start
        return f"{start} {self.rules.terminal(' | '.join(map(_text, sorted(begun))))}?"

    def _write_members(self, cases: list[Case], members: Members) -> str:
        if any(case.values is not None for case in cases):
            raise ConstraintError(
                "in this model's format, the arguments cannot be an enum or const"
            )
        rules = _MemberRules(self.rules, members)

        @functools.cache
        def value(schemas: Schemas) -> str:
            cases = self._simplifier.cases(schemas)
            strings, others = (
                self.one_of([_only(case, is_string) for case in cases], rules)
                for is_string in (True, False)
            )
            opening, closing = map(_text, members.around)
            return rules.rule(*filter(None, [strings, others and f"{opening} {others} {closing}"]))

        options: list[str] = []
        for _, _, container in self._containers_to_write(cases):
            if isinstance(container, Objects):
                options += container.write_with(rules, value, self.has_values)
        self._write_pending()
        return rules.rule(*options)


class _MemberRules(Rules):
    """The punctuation of `members` in place of that of a JSON object."""

    def __init__(self, nested: Rules, members: Members) -> None:
        notation = Notation(members.quotes, takes_python_words=True, has_bare_keys=True)
        super().__init__("arguments", None, notation, nested.is_any_order)
        self.join(nested)
        self._nested = nested
        self.comma, self.colon = _text(members.between), _text(members.colon)
        self._brackets["object"] = tuple(map(_text, (members.first, members.last, members.empty)))

    def constant(self, value: object) -> str:
        is_nested = isinstance(value, list | dict)
        return self._nested.constant(value) if is_nested else super().constant(value)


class Parameters:
    """What a schema allows for each argument, for a `Transcriber` to ask."""

    def __init__(self, cases: list[Case], simplifier: Simplifier, validator: Validator) -> None:
        self._cases, self._validator = cases, validator
        # Now, as the simplifier's time runs out. Any other key may have any kind of value.
        self._kinds = {
            name: frozenset(
                kind
                for case in cases
                for each in simplifier.cases(case.member(name))
                for kind in _kinds_of(each)
            )
            for name in {name for case in cases for name in case.names}
        }

    def kinds(self, key: str) -> frozenset[str]:
        return self._kinds.get(key, Case().kinds)

    def allows(self, key: str, value: object) -> bool:
        members = (case.member(key) for case in self._cases)
        return any(all(self._validator.allows(each, value) for each in it) for it in members)


def _kinds_of(case: Case) -> Iterable[str]:
    return case.kinds if case.values is None else map(kind_of, case.values.values())


def _only(case: Case, is_string: bool) -> Case:
    """The strings of `case`, or all its other values."""
    kinds = frozenset(kind for kind in case.kinds if (kind == "string") == is_string)
    values = case.values and {k: v for k, v in case.values.items() if kind_of(v) in kinds}
    return replace(case, kinds=kinds, values=values)


def _text(markup: str) -> str:
    return json.dumps(markup) if markup else ""
