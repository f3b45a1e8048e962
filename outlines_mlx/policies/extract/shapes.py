"""A schema as a tree of records, lists and single values, each with its description."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import referencing
import referencing.jsonschema

from ...constraints.constraint import Violation
from ...constraints.python_types.json_types import DECIMAL, LOCAL_DATE_TIME, JsonType, json_type
from ...constraints.schema.compiling import CompiledSchema, JsonStyle, load_schema
from ...errors import ConstraintError
from ...limits import Limit
from ...quotes import KEYWORD
from ...results.json_spans import pointer_to

Keys = tuple[str, ...]
Schema = dict[str, Any]
Kind = Literal["quote", "free", "label", "number", "integer", "date", "date-time", "time"]

MOMENTS = ("date", "date-time", "time")
_FIELDS = Limit(2_000, "fields to extract, with $refs written out")
_WIDEST_FIRST: tuple[Kind, ...] = ("free", "quote", "number")
_NOT_FOR_BRANCHES = ("anyOf", "oneOf", "allOf", "$ref", "$defs", "definitions", "$id", "nullable")


@dataclass(frozen=True, eq=False, kw_only=True)
class Shape:
    description: str
    is_nullable: bool
    is_required: bool

    @property
    def may_be_absent(self) -> bool:
        return self.is_nullable or not self.is_required


@dataclass(frozen=True, eq=False, kw_only=True)
class Leaf(Shape):
    kind: Kind
    schema: Schema  # Without null.
    labels: tuple[Any, ...] = ()
    # Pydantic's Decimal, which keeps its digits only if it is given as text.
    is_decimal: bool = False

    def allows(self, value: object) -> bool:
        with contextlib.suppress(Violation):
            self._check.parse(json.dumps(value, default=float))
            return True
        return False

    @functools.cached_property
    def _check(self) -> CompiledSchema:
        return CompiledSchema(JsonType(_without_zones(self.schema)), JsonStyle())


@dataclass(frozen=True, eq=False, kw_only=True)
class Record(Shape):
    members: dict[str, Shape]


@dataclass(frozen=True, eq=False, kw_only=True)
class List(Shape):
    item: Shape
    least: int
    most: float
    is_unique: bool

    @property
    def is_set(self) -> bool:
        """The same words elsewhere are another mention, but the same amount is another item."""
        return self.is_unique or all(it.kind in ("quote", "free", "label") for it in leaves(self))


class RecordType:
    """`root` is a record. Any other type is asked for as its one member, and `is_wrapped`."""

    def __init__(self, output_type: Any) -> None:
        kind = json_type(output_type) or json_type(Annotated[output_type, "as one schema"])
        assert kind is not None
        self.schema = load_schema(kind.schema)
        # The shapes steer the reading. This check, of the whole schema, has the last word.
        lenient = kind._replace(schema=_without_zones(self.schema))
        self.parse = CompiledSchema(lenient, JsonStyle()).parse
        resource = referencing.jsonschema.DRAFT202012.create_resource(self.schema)
        self._resolver = referencing.Registry().resolver_with_root(resource)
        self._count = itertools.count(1)
        root = self._shape(self.schema, (), True, ())
        self.is_wrapped = not isinstance(root, Record)
        if not isinstance(root, Record):
            members = {"items" if isinstance(root, List) else "value": root}
            root = Record(description="", is_nullable=False, is_required=True, members=members)
        self.root = root

    def _shape(self, schema: Any, keys: Keys, is_required: bool, within: tuple[int, ...]) -> Shape:
        _FIELDS.check(next(self._count))
        every = list(self._branches(schema))
        branches = [each for each in every if each.get("type") != "null"]
        common: dict[str, Any] = {
            "description": " ".join(str(every[0].get("description", "")).split()) if every else "",
            "is_nullable": len(branches) < len(every),
            "is_required": is_required,
        }
        types = {_type_of(each) for each in branches}
        if types.isdisjoint(("object", "array")):
            return _leaf(branches or every, common)
        if len(branches) > 1:
            raise _refusal(keys, "is a union with objects or lists; give each a field of its own")
        (branch,) = branches
        inner = branch.get("properties" if types == {"object"} else "items", {})
        if id(inner) in within:
            raise _refusal(keys, "holds itself; write out the levels that you want")
        within = (*within, id(inner))

        def shape_of(schema: Any, key: str, is_required: bool) -> Shape:
            if branch.get(KEYWORD) is False and isinstance(schema, dict):
                schema = {KEYWORD: False} | schema
            return self._shape(schema, (*keys, key), is_required, within)

        if types == {"array"}:
            if "prefixItems" in branch or isinstance(inner, list):
                raise _refusal(keys, "is a tuple; use an object, whose keys say what to look for")
            return List(
                item=shape_of(inner, "*", True),
                least=int(branch.get("minItems", 0)),
                most=branch.get("maxItems", float("inf")),
                is_unique=bool(branch.get("uniqueItems")),
                **common,
            )
        if not inner:
            raise _refusal(keys, "names no properties; for free keys use a list of objects")
        required = branch.get("required", ())
        members = {
            name: shape_of(each, name, name in required)
            for name, each in (inner | {it: {} for it in required if it not in inner}).items()
            if each is not False
        }
        return Record(members=members, **common)

    def _branches(self, schema: Any) -> Iterator[Schema]:
        """Schemas of one type each, without references. Outer keywords go into each."""
        if not isinstance(schema, dict):
            yield from [{}] if schema else []
            return
        own = {key: it for key, it in schema.items() if key not in _NOT_FOR_BRANCHES}
        choices = [[each] for each in schema.get("allOf", ())]
        choices += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            choices.append([self._resolver.lookup(schema["$ref"]).contents])
        branches = [own]
        for choice in choices:
            options = [branch for each in choice for branch in self._branches(each)]
            if not ("properties" in own and len(options) > 1):  # Those are rules between members.
                branches = [_merged(option, branch) for branch in branches for option in options]
        for branch in branches:
            types = branch.get("type")
            if isinstance(types, list):
                yield from (branch | {"type": each} for each in types)
            else:
                yield branch
        if schema.get("nullable") is True or None in schema.get("enum", ()):
            yield {"type": "null"}


def slots(record: Record, keys: Keys = ()) -> Iterator[tuple[Keys, Leaf | List]]:
    """The lists and the single values outside lists. Each is asked for by itself."""
    for name, member in record.members.items():
        if isinstance(member, Record):
            yield from slots(member, (*keys, name))
        else:
            assert isinstance(member, Leaf | List)
            yield (*keys, name), member


def leaves(shape: Shape) -> list[Leaf]:
    if isinstance(shape, Record):
        return [leaf for member in shape.members.values() for leaf in leaves(member)]
    if isinstance(shape, List):
        return leaves(shape.item)
    assert isinstance(shape, Leaf)
    return [shape]


def _leaf(branches: list[Schema], common: dict[str, Any]) -> Leaf:
    listed = [_labels(each) for each in branches]
    if all(listed):
        labels = tuple(label for each in listed for label in each)
        return Leaf(kind="label", schema={"anyOf": branches}, labels=labels, **common)
    is_decimal = any(each.get("pattern") == DECIMAL for each in branches)
    branches = [each for each in branches if each.get("pattern") != DECIMAL] or branches
    kinds = [_kind(each) for each in branches]
    # Of a union, the kind that can hold the most.
    kind = next((each for each in _WIDEST_FIRST if each in kinds), kinds[0])
    branches = [each for each, own in zip(branches, kinds, strict=True) if own == kind]
    if kind == "quote":
        branches = [{KEYWORD: True} | each | {"type": "string"} for each in branches]
    return Leaf(kind=kind, schema={"anyOf": branches}, is_decimal=is_decimal, **common)


def _labels(branch: Schema) -> list[Any]:
    if branch.get("type") == "null":
        return [None]
    if "const" in branch:
        return [branch["const"]]
    booleans = [False, True] if branch.get("type") == "boolean" else []
    return [each for each in branch.get("enum", booleans) if each is not None]


def _kind(branch: Schema) -> Any:
    if branch.get(KEYWORD) is False or branch.get("format") == "duration":
        return "free"
    if branch.get("type") in ("number", "integer"):
        return branch["type"]
    if branch.get("pattern") == LOCAL_DATE_TIME:
        return "date-time"
    return branch["format"] if branch.get("format") in MOMENTS else "quote"


def _type_of(branch: Schema) -> str | None:
    implied = "object" if "properties" in branch else "array" if "items" in branch else None
    return branch.get("type", implied)


def _merged(inner: Schema, outer: Schema) -> Schema:
    merged = inner | outer
    if "properties" in inner and "properties" in outer:
        merged["properties"] = outer["properties"] | inner["properties"]
    if "required" in inner and "required" in outer:
        merged["required"] = [*inner["required"], *outer["required"]]
    return merged


def _without_zones(schema: Any) -> Any:
    """The formats of times demand a zone. Few documents name one, and none is made up."""
    if isinstance(schema, list):
        return list(map(_without_zones, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_zones(value)
        for key, value in schema.items()
        if not (key == "format" and value in ("date-time", "time"))
    }


def _refusal(keys: Keys, why: str) -> ConstraintError:
    return ConstraintError(f"extract cannot fill {pointer_to(keys) or 'the schema'}: it {why}")
