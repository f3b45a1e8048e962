"""Simplifying schemas to a list of cases, each without `$ref`, `not` or any other combiner.

A value passes the schemas if it fits one of the cases. What cannot be simplified stays in a case
as a rule that is not masked.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from . import patterns
from .deadline import Deadline
from .dialects import DEPENDENCIES, Node, Schema, SchemaDocument
from .negation import FAILS, ORIGIN, negate
from .validation import Validator

# Schemas that all apply to one value.
Schemas = tuple[Schema, ...]

# The types of JSON, made disjoint: a number is an integer or a fraction.
KINDS = frozenset(["null", "boolean", "integer", "fraction", "string", "array", "object"])
# Choices multiply. One that would make more cases than this is left to the check.
_MOST_CASES = 64
# A `oneOf` is left to the check if more pairs of its branches than this would have to be compared.
_MOST_PAIRS = 5_000
_CHOICES = ("anyOf", "oneOf", "not", "if", *DEPENDENCIES)
_UNEVALUATED = {"unevaluatedProperties", "unevaluatedItems"}
_NOT_PLAIN = {
    *("type", "enum", "const", "$ref", "allOf", "then", "else", FAILS, ORIGIN),
    *(*_CHOICES, *_UNEVALUATED),
}


@dataclass(frozen=True)
class Case:
    kinds: frozenset[str] = KINDS
    # Schemas of plain keywords. A `not` in one holds just an enum, const, pattern or format.
    parts: tuple[Node, ...] = ()
    # The keywords that no mask will enforce, each with a schema that checks it.
    unmasked: tuple[tuple[str, Node], ...] = ()
    # The keys that schemas list, as opposed to those that a negation mentions.
    names: tuple[str, ...] = ()
    # The required keys that keep their order. One that only a condition requires does not.
    ordered: frozenset[str] = frozenset()
    # The required keys that a schema asks for. Others are required only so as to fail a schema.
    asked: frozenset[str] = frozenset()
    # All the values of the case by `identity`, if an enum lists them. They pass every part.
    values: dict[Hashable, Any] | None = field(default=None, compare=False)

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def size(self, what: str) -> tuple[int, float]:
        """The bounds on its "Length", "Items" or "Properties"."""
        return max([0, *self.all("min" + what)]), min([float("inf"), *self.all("max" + what)])

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.all("required") for name in names)

    def member(self, name: str) -> Schemas:
        """The schemas for the value of the key `name`."""
        found = []
        for part in self.parts:
            by_pattern = part.get("patternProperties", {})
            own = [each for key, each in by_pattern.items() if patterns.search(key, name)]
            if name in part.get("properties", ()):
                own.append(part["properties"][name])
            found += own or [part.get("additionalProperties", True)]
        return tuple(each for each in found if each is not True)


class Simplifier:
    def __init__(self, document: SchemaDocument, validator: Validator, deadline: Deadline) -> None:
        self.deadline = deadline
        self._validator = validator
        self._document = document
        self._cases = functools.cache(self._cases)  # type: ignore[method-assign]
        self._plain = functools.cache(self._plain)  # type: ignore[method-assign]
        self._negate = functools.cache(lambda schema, origin: negate(schema, document, origin))

    def allows(self, schema: Schema, value: object) -> bool:
        self.deadline.check()
        return self._validator.allows(schema, value)

    def canonical(self, schemas: Iterable[Schema]) -> Schemas:
        """The same schemas, with bare references followed, so that equal ones compare equal."""
        found = []
        for schema in schemas:
            while isinstance(schema, Node) and schema.keys() == {"$ref"}:
                schema = self._document.targets[schema["$ref"]]
            if schema or schema is False:
                found.append(schema)
        return tuple(each for each in dict.fromkeys(found) if each is not True)

    def cases(self, schemas: Iterable[Schema], inside: bool = True) -> list[Case]:
        """`inside` also drops the cases with a required key that no value fits.

        It looks one level deep, which tells the branches of a tagged union apart.
        """
        self.deadline.check()
        return self._cases(self.canonical(schemas), inside)

    def _cases(self, schemas: Schemas, inside: bool) -> list[Case]:
        nodes = list(dict.fromkeys(each for schema in schemas for each in self._flatten(schema)))
        cases = [Case()]
        for node in nodes:
            cases = self._product(cases, self._plain(node), False)
        for node in nodes:
            for keyword in _CHOICES:
                if isinstance(node, Node) and keyword in node:
                    cases = self._choose(cases, node, keyword, inside)
        return cases

    def _flatten(self, schema: Schema) -> Iterator[Schema]:
        """`schema` and all that it includes, in the order in which they list their keys."""
        if not isinstance(schema, Node):
            yield schema
            return
        for key, value in schema.items():
            if key == "properties":
                yield schema
            elif key in ("$ref", "allOf"):
                for each in value if key == "allOf" else [self._document.targets[value]]:
                    yield from self._flatten(each)
        yield schema

    def _plain(self, node: Schema) -> list[Case]:
        """The case, if any, of the keywords of `node` that involve no choice."""
        if isinstance(node, bool):
            return [Case()] if node else []
        kinds = _kinds(node["type"]) if "type" in node else KINDS
        part = Node({key: value for key, value in node.items() if key not in _NOT_PLAIN})
        unmasked = [(key, node) for key in _UNEVALUATED if node.get(key, True) is not True]
        if rule := node.get(FAILS):
            if rule.keys() == {"type"}:
                kinds -= _kinds(rule["type"])
            elif rule.keys() <= {"enum", "const", "pattern", "format"}:
                part.update({"not": rule, ORIGIN: node[ORIGIN]})
            else:
                unmasked.append((node[ORIGIN], Node({"not": rule})))
        names = tuple(node.get("properties", ()))
        required = frozenset(node.get("required", ()))
        cases = [Case(kinds, (part,) if part else (), tuple(unmasked), names, required, required)]
        for key in ("enum", "const"):
            if key in node:
                values = {identity(each): each for each in listed_in(Node({key: node[key]}))}
                cases = self._product(cases, [Case(values=values)], False)
        return cases

    def _choose(self, cases: list[Case], node: Node, keyword: str, inside: bool) -> list[Case]:
        """`cases`, narrowed by one of the keywords that leave a choice."""
        origin, value = node.get(ORIGIN, keyword), node[keyword]
        rule = Node({key: node[key] for key in (keyword, "then", "else") if key in node})
        as_they_are = [Case(unmasked=((origin, rule),))]
        if all(case.values is not None for case in cases):  # Each value can just be checked.
            return self._product(cases, as_they_are, False)

        # Keys of other branches stay allowed in an object that this node describes itself.
        if keyword != "not" and not node.keys().isdisjoint(("properties", "required", "if")):
            cases = self._product(cases, [Case(names=self._names(rule))], False)

        def branch(*schemas: Schema) -> list[Case]:
            return self._branch(schemas, inside)

        choices: Iterable[list[Case]]
        if keyword == "not":
            choices = [self._failing(value, origin, inside)]
        elif keyword == "if":
            met = branch(value, node.get("then", True))
            failing = self._failing(value, origin, inside)
            unmet = self._product(failing, branch(node.get("else", True)), inside)
            choices = [[replace(case, ordered=frozenset()) for case in met + unmet]]
        elif keyword in DEPENDENCIES:
            choices = (self._dependency(name, each, inside) for name, each in value.items())
        else:
            choices = [[case for each in value for case in branch(each)]]

        narrowed = cases
        for options in choices:
            if (wider := self._bounded_product(narrowed, options, inside)) is None:
                return self._product(narrowed, as_they_are, False)
            narrowed = wider
        if keyword != "oneOf":
            return narrowed
        exclusive = self._exactly_one(cases, value) if inside else None
        return self._product(narrowed, as_they_are, False) if exclusive is None else exclusive

    def _branch(self, schemas: Schemas, inside: bool) -> list[Case]:
        """A key keeps its order only if the branch that requires it also lists it."""
        found = self.cases(schemas, inside)
        return [replace(case, ordered=case.ordered.intersection(case.names)) for case in found]

    def _failing(self, schema: Schema, origin: str, inside: bool) -> list[Case]:
        found = self.cases([self._negate(schema, origin)], inside)
        return [replace(case, names=(), ordered=frozenset(), asked=frozenset()) for case in found]

    def _dependency(self, name: str, schema: Schema, inside: bool) -> list[Case]:
        """Either the key `name` is absent, or it is present and the object passes `schema`."""
        absent = Case(parts=(Node(properties={name: False}),))
        present = Case(frozenset(["object"]), (Node(required=[name]),))
        found = self._product([present], self.cases([schema], inside), inside)
        return [absent, *(replace(case, ordered=frozenset()) for case in found)]

    def _exactly_one(self, cases: list[Case], schemas: list[Schema]) -> list[Case] | None:
        """Each branch of a `oneOf`, less the others that overlap it. None if no mask says that."""
        branches = [self._product(cases, self._branch((each,), True), True) for each in schemas]
        if self._are_tagged(branches):
            return [case for branch in branches for case in branch]
        listed = [{key for case in each for key in case.values or ()} for each in branches]
        counts = Counter(key for keys in listed for key in keys)
        unlisted = [i for i, each in enumerate(branches) if any(c.values is None for c in each)]
        overlapping = sum(any(counts[key] > 1 for key in keys) for keys in listed)
        if (len(unlisted) + overlapping) * len(branches) > _MOST_PAIRS:
            return None
        found: list[Case] = []
        for index, branch in enumerate(branches):
            shared = any(counts[key] > 1 for key in listed[index])
            for other in range(len(branches)) if shared or index in unlisted else unlisted:
                if other == index or not self._product(branch, branches[other], True):
                    continue
                failing = self._failing(schemas[other], "oneOf", True)
                rest = self._bounded_product(branch, failing, True)
                if rest is None or any(key == "oneOf" for c in rest for key, _ in c.unmasked):
                    return None
                branch = rest
            found += branch
        return found if len(found) <= max(_MOST_CASES, sum(map(len, branches))) else None

    def _are_tagged(self, branches: list[list[Case]]) -> bool:
        """Whether all are objects that one required key tells apart by its listed values."""
        cases = [(index, case) for index, branch in enumerate(branches) for case in branch]

        def is_tag(name: str) -> bool:
            owners: dict[Hashable, int] = {}
            for index, case in cases:
                if case.kinds != {"object"} or name not in case.required:
                    return False
                for tag in self.cases(case.member(name), False):
                    if not tag.values or any(
                        owners.setdefault(v, index) != index for v in tag.values
                    ):
                        return False
            return True

        return bool(cases) and any(map(is_tag, cases[0][1].required))

    def _bounded_product(
        self, left: list[Case], right: list[Case], inside: bool
    ) -> list[Case] | None:
        most = max(_MOST_CASES, len(left), len(right))
        if len(left) * len(right) > 16 * most:  # Too few of so many would turn out impossible.
            return None
        found = self._product(left, right, inside)
        return found if len(found) <= most else None

    def _names(self, node: Node) -> tuple[str, ...]:
        inner = (self._names(child) for key, child in self._document.beside(node) if key != "not")
        return (*node.get("properties", ()), *(name for names in inner for name in names))

    def _product(self, left: list[Case], right: list[Case], inside: bool) -> list[Case]:
        """The cases of the values that fit both lists."""
        merged = (self._merge(one, other, inside) for one in left for other in right)
        return [case for case in merged if case]

    def _merge(self, one: Case, other: Case, inside: bool) -> Case | None:
        self.deadline.check()
        kinds = one.kinds & other.kinds
        if one.values is None and other.values is not None:
            one, other = other, one
        if one.values is not None:
            rules = [*other.parts, *(rule for _, rule in other.unmasked)]
            values = {
                key: value
                for key, value in one.values.items()
                if kind_of(value) in kinds
                and (other.values is None or key in other.values)
                and all(self.allows(rule, value) for rule in rules)
            }
            return Case(kinds, values=values) if values else None
        case = Case(
            kinds,
            tuple(dict.fromkeys(one.parts + other.parts)),
            one.unmasked + other.unmasked,
            tuple(dict.fromkeys(one.names + other.names)),
            one.ordered | other.ordered,
            one.asked | other.asked,
        )
        is_joint = inside and "object" in kinds and one.parts and other.parts
        if is_joint and not all(self.cases(case.member(name), False) for name in case.required):
            case = replace(case, kinds=kinds - {"object"})
        return case if case.kinds else None


def _kinds(types: list[str]) -> frozenset[str]:
    return KINDS.intersection([*types, "integer", "fraction"] if "number" in types else types)


def kind_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    if isinstance(value, list):
        return ("array", *map(identity, value))
    return ("boolean", value) if isinstance(value, bool) else value


def listed_in(rule: Node) -> list[Any]:
    """The values in the `enum` or `const` of `rule`."""
    return [rule["const"]] if "const" in rule else rule.get("enum", [])
