"""A JSON Schema, rewritten as the part of it that a mask can enforce."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import referencing
import referencing.exceptions

from ... import limits
from ...errors import ConstraintError
from ..backends.llguidance.keywords import FORMAT_PATTERNS, FORMATS, NUMERIC
from ..backends.llguidance.multiples import list_multiples
from ..backends.llguidance.ranges import restate_range

_PLAIN = {"type", "enum", "const", "required", "pattern", *NUMERIC}
_COMBINERS = ("allOf", "anyOf", "oneOf")
_UNMASKABLE_SCHEMAS = {
    *("contains", "not", "if", "propertyNames"),
    *("unevaluatedProperties", "unevaluatedItems"),
}
_UNMASKABLE = {
    *_UNMASKABLE_SCHEMAS,
    *("uniqueItems", "dependencies", "dependentRequired", "dependentSchemas"),
}
# The meta-schema does not see the keywords of other drafts, nor all that a $ref may lead to.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*_COMBINERS, "prefixItems", "enum", "required"), list),
    **dict.fromkeys(("properties", "patternProperties", "dependencies"), dict),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), dict),
    **dict.fromkeys(NUMERIC, int | float),
}


class ExtraKeys(Enum):
    """Whether an object that lists its properties may have others."""

    CLOSED = auto()
    # The schema is one part of an object's description, so the whole is closed instead.
    OPEN_HERE = auto()
    OPEN = auto()


class Relaxation:
    """`schema` is self-contained, in the newest draft, and admits all that the original does
    (extra keys aside). `dropped` names the keywords whose meaning it has lost.
    """

    def __init__(
        self,
        root: Any,
        specification: referencing.Specification[Any],
        keys: ExtraKeys,
        can_mask: Callable[[dict[str, Any], str], bool],
    ) -> None:
        self.dropped: set[str] = set()
        self._specification = specification
        self._ref_hides_siblings = specification.name.startswith("draft-0")
        self._can_mask = can_mask
        self._names: dict[tuple[int, ExtraKeys], str] = {}
        self._branch_counts: dict[int, int] = {}
        self._pending: list[tuple[str, Any, Any, ExtraKeys]] = []

        resolver = referencing.Registry().resolver_with_root(specification.create_resource(root))
        converted = self._convert(root, resolver, keys)
        definitions = {}
        while self._pending:
            name, target, resolver, keys = self._pending.pop()
            definitions[name] = self._convert(target, resolver, keys, entered=True)
        self.schema = {**converted, "$defs": definitions} if definitions else converted

    def _convert(self, node: Any, resolver: Any, keys: ExtraKeys, entered: bool = False) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ConstraintError(
                f"bad schema: {json.dumps(node):.60} stands where a schema should"
            )
        self._count_branches(node, resolver, entered)
        node, resolver = self._enter(node, resolver, entered)
        node = list_multiples(node)

        sources = [key for key in ("$ref", *_COMBINERS) if key in node]
        delegates = len(sources) == 1 and len(node.get("allOf", ())) <= 1
        delegates = delegates and not node.keys() & {"properties", "required", "if"}
        parts = (
            [] if delegates or keys is ExtraKeys.OPEN else list(self._parts(node, resolver, set()))
        )
        # Closing each of two descriptions of one nested object would rule out both.
        nested = Counter(
            name
            for part in parts
            for name, value in part.get("properties", {}).items()
            if isinstance(value, dict) and value.keys() & {"properties", "items", "$ref"}
        )
        below = (
            ExtraKeys.OPEN
            if keys is ExtraKeys.OPEN or max(nested.values(), default=0) > 1
            else None
        )
        beside = keys if delegates else below or ExtraKeys.OPEN_HERE

        out: dict[str, Any] = {}
        for key, value in node.items():
            if key == "$ref":
                out[key] = self._reference(value, resolver, beside)
            elif key in _COMBINERS:
                out[key] = [self._convert(each, resolver, beside) for each in value]
            else:
                out |= self._keyword(node, key, resolver, below or ExtraKeys.CLOSED)
        if "patternProperties" in node and "patternProperties" not in out:
            out.pop("additionalProperties", None)
        elif keys is ExtraKeys.CLOSED:
            _close(out, parts)
        return restate_range(out)

    def _keyword(
        self, node: dict[str, Any], key: str, resolver: Any, keys: ExtraKeys
    ) -> dict[str, Any]:
        value = node[key]

        def convert(schema: Any) -> Any:
            return self._convert(schema, resolver, keys)

        if key in ("$dynamicRef", "$recursiveRef"):
            raise ConstraintError(f"the schema keyword {key} is not supported; use $ref")
        # These are converted only so that a bad $ref in them is refused now.
        if key in _UNMASKABLE_SCHEMAS or key in ("then", "else"):
            convert(value)
        elif key in ("dependencies", "dependentSchemas"):
            for each in value.values():
                if isinstance(each, dict):
                    convert(each)
        elif key == "patternProperties":
            for pattern in value:
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise ConstraintError(f"bad patternProperties {pattern!r}: {error}") from None

        if key in _UNMASKABLE or not self._can_mask(node, key):
            if (key, value) != ("uniqueItems", False):
                self.dropped.add(key)
            return {}
        if key in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool):
            bound = key.removeprefix("exclusive").lower()
            is_masked = value and bound in node and self._can_mask(node, bound)
            return {key: node[bound]} if is_masked else {}
        if key.endswith(("Length", "Items", "Properties")) and isinstance(value, float):
            value = int(value)  # To the specification, 24.0 is an integer.
        if key in _PLAIN:
            return {key: value}
        if key == "format":
            known = {key: value} if value in FORMATS else {}
            has_pattern = value in FORMAT_PATTERNS and "pattern" not in node
            return known | ({"pattern": FORMAT_PATTERNS[value]} if has_pattern else {})
        if key in ("properties", "patternProperties"):
            return {key: {name: convert(each) for name, each in value.items()}}
        if key == "prefixItems" or (key == "items" and isinstance(value, list)):
            return {"prefixItems": [convert(each) for each in value]}
        if key == "items" or (key == "additionalItems" and isinstance(node.get("items"), list)):
            return {"items": convert(value)}
        return {key: convert(value)} if key == "additionalProperties" else {}

    def _enter(self, node: dict[str, Any], resolver: Any, entered: bool) -> tuple[Any, Any]:
        identifier = "id" if self._specification.name == "draft-04" else "$id"
        for key, value in node.items():
            kind = str if key == identifier else _KINDS.get(key, object)
            if not isinstance(value, kind) or _is_unusable_number(key, value):
                raise ConstraintError(f"bad schema: {key} cannot be {json.dumps(value):.60}")
        if not entered:
            resolver = resolver.in_subresource(self._specification.create_resource(node))
        if "$ref" in node and self._ref_hides_siblings:
            node = {"$ref": node["$ref"]}
        return node, resolver

    def _reference(self, reference: str, resolver: Any, keys: ExtraKeys) -> str:
        target = _look_up(reference, resolver)
        identity = (id(target.contents), keys)
        if identity not in self._names:
            self._names[identity] = f"d{len(self._names)}"
            self._pending.append((self._names[identity], target.contents, target.resolver, keys))
        return f"#/$defs/{self._names[identity]}"

    def _parts(self, node: Any, resolver: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
        """`node` and every schema that adds to its description of a value."""
        yield node
        for key, child, scope in self._beside(node, resolver):
            if key != "not" and id(child) not in seen:
                seen.add(id(child))
                yield from self._parts(*self._enter(child, scope, key == "$ref"), seen)

    def _count_branches(self, original: dict[str, Any], resolver: Any, entered: bool) -> int:
        """How many schemas apply to one value. Through `$ref`s, a few lines can make billions."""
        if id(original) not in self._branch_counts:
            self._branch_counts[id(original)] = 0
            children = self._beside(*self._enter(original, resolver, entered))
            count = 1 + sum(
                self._count_branches(c, scope, key == "$ref") for key, c, scope in children
            )
            limits.SCHEMA_BRANCHES.check(count)
            self._branch_counts[id(original)] = count
        if not self._branch_counts[id(original)]:
            raise ConstraintError("bad schema: a $ref refers to itself for the very same value")
        return self._branch_counts[id(original)]

    def _beside(self, node: Any, resolver: Any) -> Iterator[tuple[str, dict[str, Any], Any]]:
        """The schemas that apply to the same value as `node`: keyword, schema and resolver."""
        for key, value in node.items():
            scope, children = resolver, []
            if key == "$ref":
                target = _look_up(value, resolver)
                scope, children = target.resolver, [target.contents]
            elif key in _COMBINERS:
                children = value
            elif key in ("if", "then", "else", "not"):
                children = [value]
            elif key in ("dependencies", "dependentSchemas"):
                children = list(value.values())
            yield from ((key, child, scope) for child in children if isinstance(child, dict))


def _is_unusable_number(key: str, value: Any) -> bool:
    """Python reads NaN and Infinity in a schema's text."""
    if key == "multipleOf":
        return isinstance(value, bool) or not 0 < value < math.inf
    return key in NUMERIC and isinstance(value, float) and math.isnan(value)


def _close(out: dict[str, Any], parts: list[dict[str, Any]]) -> None:
    """Allow only the keys that some part names, unless the schema itself speaks of others."""
    names = [name for part in parts for name in part.get("properties", ())]
    speaks = any(
        part.get("additionalProperties", False) is not False
        or part.get("unevaluatedProperties", False) is not False
        or (index and "patternProperties" in part)
        or part.get("minProperties", 0) > len(names)
        for index, part in enumerate(parts)
    )
    if names and not speaks and "additionalProperties" not in out:
        for part in parts:
            needs = [
                *part.get("dependencies", {}).values(),
                *part.get("dependentRequired", {}).values(),
            ]
            for listed in (part.get("required"), *needs):
                names += listed if isinstance(listed, list) else []
        out["properties"] = dict.fromkeys(names, True) | out.get("properties", {})
        out["additionalProperties"] = False


def _look_up(reference: str, resolver: Any) -> Any:
    try:
        return resolver.lookup(reference)
    except (referencing.exceptions.Unresolvable, ValueError):
        why = "leads nowhere" if reference.startswith("#") else "is remote, and is never fetched"
        raise ConstraintError(f"the schema's $ref {reference!r} {why}") from None
