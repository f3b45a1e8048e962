"""A simplified schema as a Lark grammar for llguidance."""

import functools
import json
from dataclasses import replace
from typing import Any

from ...errors import ConstraintError
from ...quotes import KEYWORD
from ...results.json_spans import pointer_to
from .arrays import Arrays
from .cases import Case, Schemas, Simplifier, identity, kind_of, listed_in
from .negation import ORIGIN
from .numbers import Numbers
from .objects import Objects
from .rules import Rules
from .strings import Strings

_MOST_LISTED = 1_000
_CONSTANTS = (None, True, False)
_UNEVALUATED = {"unevaluatedProperties": "object", "unevaluatedItems": "array"}


class SchemaGrammar:
    """Writes into `rules`. No rule leads into a value that cannot be finished.

    `unmasked` gathers the keywords that the rules do not enforce, and `patterns` those of strings.
    """

    def __init__(self, simplifier: Simplifier, rules: Rules, extra_keys: bool) -> None:
        self.rules = rules
        self.unmasked: set[str] = set()
        self.patterns: dict[str, None] = {}
        self.has_free_keys = False
        self._simplifier = simplifier
        self._extra_keys = extra_keys
        self._names: dict[Schemas | Objects | Arrays, str] = {}
        self._pending: list[Objects | Arrays] = []
        self._is_possible: dict[Schemas, bool] = {}
        self._numbers, self._strings = functools.cache(Numbers), functools.cache(Strings)
        self._container = functools.cache(self._container)  # type: ignore[method-assign]
        # The cases of a large union all carry its check. `typed` keeps true apart from 1.
        self._allows = functools.lru_cache(maxsize=None, typed=True)(simplifier.allows)

    def write(self, schemas: Schemas) -> str:
        """The name of the rule for a whole document."""
        if not self.has_values(schemas):
            raise ConstraintError(f"nothing can satisfy the schema: {self._why_not(schemas)}")
        start = self.value(schemas)
        self._write_pending()
        return start

    def _write_pending(self) -> None:
        while self._pending:
            container = self._pending.pop()
            self.rules.define(self._names[container], container.write(self))
            self.unmasked |= container.unmasked
            self.has_free_keys |= isinstance(container, Objects) and container.has_free_keys

    def _why_not(self, schemas: Schemas) -> str:
        """Follows required keys to the place where no value fits."""
        path: list[str] = []
        seen = set()
        while (schemas := self._simplifier.canonical(schemas)) not in seen:
            seen.add(schemas)
            cases = self._simplifier.cases(schemas)
            members = ((name, case.member(name)) for case in cases for name in case.required)
            if not (found := next((m for m in members if not self.has_values(m[1])), None)):
                shown = " and ".join(map(json.dumps, schemas))
                where = " in the source" if f'"{KEYWORD}"' in shown else ""
                return f"at {pointer_to(path) or 'the root'}, no value passes {shown:.300}{where}"
            path.append(found[0])
            schemas = found[1]
        return f"it requires itself at {pointer_to(path)}, without end"

    def value(self, schemas: Schemas) -> str:
        """The name of the rule for a value that passes `schemas`, of which there must be some."""
        schemas = self._simplifier.canonical(schemas)
        if schemas not in self._names:
            self._names[schemas] = self.one_of(self._simplifier.cases(schemas), self.rules)
        return self._names[schemas]

    def one_of(self, cases: list[Case], rules: Rules) -> str:
        """The name of a rule for the values of `cases`, or "". `rules` spells the scalars."""
        terminals: list[str] = []
        options: list[str] = []
        for case in cases:
            for value in self._constants(case):
                is_scalar = not isinstance(value, list | dict)
                (terminals if is_scalar else options).append(rules.constant(value))
            if numbers := self._numbers_of(case):
                for each in numbers.options:
                    (options if each.startswith("%json") else terminals).append(each)
                self._note(case, "number", numbers.unmasked)
            if (strings := self._strings_of(case)) and strings.terminal:
                options.append(rules.string(strings))
                self.patterns |= dict.fromkeys(strings.patterns)
                self._note(case, "string", strings.unmasked)
        for case, kind, container in self._containers_to_write(cases):
            if container not in self._names:
                self._names[container] = self.rules.name()
                self._pending.append(container)
            options.append(self._names[container])
            self._note(case, kind, set())
        if terminals:
            options.append(self.rules.terminal(" | ".join(dict.fromkeys(terminals))))
        options = [self.rules.rule(each) if each[0] == "%" else each for each in options]
        return self.rules.rule(*dict.fromkeys(options)) if options else ""

    def _containers_to_write(self, cases: list[Case]) -> list[tuple[Case, str, Objects | Arrays]]:
        """Those that have values. Contrived objects count only if there are no other objects."""
        found = [
            (case, kind, container)
            for case in cases
            for kind, container in self._containers(case)
            if container.is_possible(self.has_values)
        ]
        objects = [each for _, _, each in found if isinstance(each, Objects)]
        contrived = {each for each in objects if each.is_contrived}
        if contrived.issuperset(objects):
            return found
        return [(case, kind, each) for case, kind, each in found if each not in contrived]

    def _note(self, case: Case, kind: str, unmasked: set[str]) -> None:
        self.unmasked |= unmasked
        self.unmasked.update(key for key, _ in case.unmasked if _UNEVALUATED.get(key, kind) == kind)
        for part in case.parts if kind in ("array", "object") else ():
            if any(kind_of(value) == kind for value in listed_in(part.get("not", {}))):
                self.unmasked.add(part[ORIGIN])

    def has_values(self, schemas: Schemas) -> bool:
        """Whether some finite value passes. A schema that needs itself, and no more, has none."""
        schemas = self._simplifier.canonical(schemas)
        while schemas not in self._is_possible:
            known, tried = len(self._is_possible), set[Schemas]()
            # What failed only for needing a schema that was still being tried gets another round.
            if not self._find_value(schemas, tried) and len(self._is_possible) == known:
                self._is_possible |= dict.fromkeys(tried, False)
        return self._is_possible[schemas]

    def _find_value(self, schemas: Schemas, tried: set[Schemas]) -> bool:
        schemas = self._simplifier.canonical(schemas)
        if schemas in self._is_possible or schemas in tried:
            return self._is_possible.get(schemas, False)
        tried.add(schemas)
        has_values = functools.partial(self._find_value, tried=tried)
        for case in self._simplifier.cases(schemas):
            if self._has_scalars(case) or any(
                container.is_possible(has_values) for _, container in self._containers(case)
            ):
                self._is_possible[schemas] = True
                return True
        return False

    def _has_scalars(self, case: Case) -> bool:
        if self._constants(case) or self._numbers_of(case):
            return True
        return bool((strings := self._strings_of(case)) and strings.terminal)

    def _listed(self, schemas: Schemas) -> list[Any] | None:
        """All the values that pass `schemas`, if they are few."""
        values = []
        for case in self._simplifier.cases(schemas):
            values += self._constants(case)
            if case.values is None and not case.kinds.isdisjoint(("string", "array", "object")):
                return None
            if numbers := self._numbers_of(case):
                if (found := numbers.listed(_MOST_LISTED)) is None:
                    return None
                values += self._passing(case, found)
        distinct = list({identity(value): value for value in values}.values())
        return distinct if len(distinct) <= _MOST_LISTED else None

    def _constants(self, case: Case) -> list[Any]:
        self._simplifier.deadline.check()
        if case.values is not None:
            return list(case.values.values())
        return self._passing(case, [each for each in _CONSTANTS if kind_of(each) in case.kinds])

    def _passing(self, case: Case, values: list[Any]) -> list[Any]:
        checks = [*(part for part in case.parts if "not" in part), *(r for _, r in case.unmasked)]
        return [value for value in values if all(self._allows(rule, value) for rule in checks)]

    def _numbers_of(self, case: Case) -> Numbers | None:
        if case.values is not None or case.kinds.isdisjoint(("integer", "fraction")):
            return None
        return numbers if (numbers := self._numbers(case)).options else None

    def _strings_of(self, case: Case) -> Strings | None:
        return self._strings(case) if case.values is None and "string" in case.kinds else None

    def _containers(self, case: Case) -> list[tuple[str, Objects | Arrays]]:
        kinds = [kind for kind in ("object", "array") if kind in case.kinds and case.values is None]
        # Cases that differ only in their other kinds share the rule.
        return [(kind, self._container(replace(case, kinds=frozenset([kind])))) for kind in kinds]

    def _container(self, case: Case) -> Objects | Arrays:
        if "array" in case.kinds:
            return Arrays(case, self._listed)
        return Objects(case, self._simplifier, self._extra_keys)
