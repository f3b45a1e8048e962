"""A JSON Schema of any draft, or of OpenAPI, rewritten in one dialect.

The mask and the check are both made from the result, so they cannot disagree on what a keyword
means. The dialect is draft 2020-12 plus `dependencies`, without annotations.
"""

import json
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import referencing
import referencing.exceptions

from ... import limits
from ...errors import ConstraintError
from ...quotes import KEYWORD
from . import patterns
from .deadline import Deadline
from .drafts import draft_of
from .formats import FORMATS
from .quoting import UNITS, Quoting


class Node(dict[str, Any]):
    """A schema's keywords. It is compared by identity, so that it can be the key of a cache."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


Schema: TypeAlias = Node | bool

DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = [
    side + what for side in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
]
_COMBINERS = ("allOf", "anyOf", "oneOf")
_SUBSCHEMAS = {
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
# The meta-schema does not see the keywords of other drafts, nor all that a $ref may lead to.
_VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*_COMBINERS, "prefixItems", "enum", "required"), list),
    **dict.fromkeys(("properties", "patternProperties", *DEPENDENCIES), dict),
    **dict.fromkeys((*_BOUNDS, *_COUNTS, "multipleOf"), int | float),
    "type": str | list,
}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


class SchemaDocument:
    """The rewritten schema is `root`. Each `$ref` in it is a key of `targets`."""

    def __init__(self, schema: Any, deadline: Deadline, source: str | None = None) -> None:
        """Without a `source`, a quote is any string."""
        self.has_quotes = False
        self._quotings = {unit: Quoting(unit, source) for unit in UNITS.values()} if source else {}
        self._deadline = deadline
        self._draft = draft_of(schema)
        self._references: dict[int, str] = {}
        self._pending: list[Any] = []
        self._nodes: list[Node] = []
        self.targets: dict[str, Schema] = {}

        # An empty registry never fetches a remote reference.
        resolver = referencing.Registry().resolver_with_root(self._draft.create_resource(schema))
        self.root = self._rewrite(schema, resolver)
        while self._pending:
            found = self._pending.pop()
            rewritten = self._rewrite(found.contents, found.resolver, is_target=True)
            self.targets[self._references[id(found.contents)]] = rewritten
        counts: dict[Node, int] = {}
        for node in self._nodes:
            self._count_branches(node, counts)

    def beside(self, node: Node) -> Iterator[tuple[str, Node]]:
        """The subschemas that apply to the same value as `node`, each with its keyword."""
        for key, value in node.items():
            children: Any = ()
            if key == "$ref":
                children = [self.targets[value]]
            elif key in ("if", "then", "else", "not"):
                children = [value]
            elif key in _COMBINERS or key in DEPENDENCIES:
                children = value.values() if key in DEPENDENCIES else value
            yield from ((key, child) for child in children if isinstance(child, Node))

    def _rewrite(self, schema: Any, resolver: Any, is_target: bool = False) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ConstraintError(
                f"bad schema: {json.dumps(schema):.60} stands where a schema should"
            )
        identifier = "id" if self._draft.name == "draft-04" else "$id"
        for key, value in schema.items():
            kind = str if key == identifier else _VALUE_TYPES.get(key, object)
            if not isinstance(value, kind) or _is_unusable(key, value):
                raise ConstraintError(f"bad schema: {key} cannot be {json.dumps(value):.60}")
        if identifier in schema and not is_target:
            resolver = resolver.in_subresource(self._draft.create_resource(schema))

        node = Node()
        hides_siblings = "$ref" in schema and self._draft.name.startswith("draft-0")
        for key in ["$ref"] if hides_siblings else schema:
            self._deadline.check()
            node.update(self._keyword(schema, key, resolver))
        if schema.get("nullable") is True:
            node = _or_null(node)
        self._nodes.append(node)
        return node

    def _keyword(self, schema: dict[str, Any], key: str, resolver: Any) -> dict[str, Any]:
        value = schema[key]

        def rewrite(subschema: Any) -> Schema:
            return self._rewrite(subschema, resolver)

        if key in ("$dynamicRef", "$recursiveRef"):
            raise ConstraintError(f"the schema keyword {key} is not supported; use $ref")
        if key == "$ref":
            return {key: self._reference(value, resolver)}
        if key in (*_COMBINERS, "prefixItems") or (key == "items" and isinstance(value, list)):
            return {"prefixItems" if key == "items" else key: list(map(rewrite, value))}
        if key == "additionalItems":
            return {"items": rewrite(value)} if isinstance(schema.get("items"), list) else {}
        if key == "propertyNames":
            return {key: rewrite(self._as_keys(value, resolver))}
        if key in _SUBSCHEMAS:
            return {key: rewrite(value)}
        if key == "properties":
            return {key: {name: rewrite(each) for name, each in value.items()}}
        if key == "patternProperties":
            by_pattern: dict[str, Schema] = {}
            for name, subschema in value.items():
                pattern, each = patterns.for_keys(name), rewrite(subschema)
                is_new = pattern not in by_pattern  # Two patterns may be rewritten alike.
                by_pattern[pattern] = each if is_new else Node(allOf=[by_pattern[pattern], each])
            return {key: by_pattern}
        if key in DEPENDENCIES:
            # A list of names is short for a schema that requires them.
            needs = {k: {"required": v} if isinstance(v, list) else v for k, v in value.items()}
            return {key: {name: rewrite(each) for name, each in needs.items()}}
        if key in _BOUNDS and isinstance(value, bool):  # In draft 4, a flag on the other bound.
            bound = key.removeprefix("exclusive").lower()
            return {key: schema[bound]} if value and bound in schema else {}
        if key in _COUNTS:
            return {key: int(value)}  # To the specification, 24.0 is an integer.
        if key == "pattern":
            patterns.check(value)
        if key == KEYWORD and value:
            if "string" not in schema.get("type", "string"):
                raise ConstraintError(
                    f"{KEYWORD} is for strings, not {json.dumps(schema['type'])}; "
                    "put it on the items or properties that are to be quoted"
                )
            self.has_quotes = True
            return {key: self._quotings.get(UNITS[value])}
        if key == "format":
            return {key: value} if value in FORMATS else {}
        if key == "type":
            return {key: [value] if isinstance(value, str) else value}
        is_kept = key in _VALUE_TYPES or key == "const" or (key == "uniqueItems" and value)
        return {key: value} if is_kept else {}

    def _as_keys(self, schema: Any, resolver: Any) -> Any:
        """Pydantic lists an `IntEnum`'s keys as numbers, which no key is. It reads their text."""
        target = schema
        if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
            self._reference(schema["$ref"], resolver)
            target = resolver.lookup(schema["$ref"]).contents
        match target:
            case {"enum": [*values]} if all(isinstance(each, int | float) for each in values):
                return {"enum": list(map(json.dumps, values))} if values else schema
            case {"const": int() | float() as value}:
                return {"const": json.dumps(value)}
        return schema

    def _reference(self, reference: str, resolver: Any) -> str:
        try:
            found = resolver.lookup(reference)
        except (referencing.exceptions.Unresolvable, ValueError):
            why = "leads nowhere" if reference[:1] == "#" else "is remote, and is never fetched"
            raise ConstraintError(f"the schema's $ref {reference!r} {why}") from None
        if id(found.contents) not in self._references:
            self._references[id(found.contents)] = f"#/$defs/{len(self._references)}"
            self._pending.append(found)
        return self._references[id(found.contents)]

    def _count_branches(self, node: Node, counts: dict[Node, int]) -> int:
        """How many schemas apply to one value. Through `$ref`s, a few lines can make billions."""
        if node not in counts:
            counts[node] = 0
            count = 1 + sum(self._count_branches(child, counts) for _, child in self.beside(node))
            limits.SCHEMA_BRANCHES.check(count)
            counts[node] = count
        if not counts[node]:
            raise ConstraintError("bad schema: a $ref refers to itself for the very same value")
        return counts[node]


def _or_null(node: Node) -> Node:
    """OpenAPI's `nullable`. Authors mean it beside an `enum` or a `$ref` too."""
    if not node.keys().isdisjoint(("$ref", "const", "not", "if", *_COMBINERS)):
        return Node(anyOf=[node, Node(type=["null"])])
    for key, null in (("type", "null"), ("enum", None)):
        if key in node and null not in node[key]:
            node[key] = [*node[key], null]
    return node


def _is_unusable(key: str, value: Any) -> bool:
    if key == "type":
        return any(name not in _TYPES for name in (value if isinstance(value, list) else [value]))
    if key == KEYWORD:
        return not isinstance(value, bool | str) or value not in (False, *UNITS)
    if key == "required":
        return not all(isinstance(name, str) for name in value)
    # Python reads NaN and Infinity in a schema's text.
    if key == "multipleOf":
        return isinstance(value, bool) or not 0 < value < math.inf
    if key in _COUNTS:
        return not 0 <= value < math.inf
    is_flag = key in ("minimum", "maximum") and isinstance(value, bool)
    return is_flag or (key in _BOUNDS and value != value)
