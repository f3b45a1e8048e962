"""JSON Schemas as languages: a mask for what can be masked, and a check for the rest."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pydantic
from llguidance import LLMatcher

from ... import limits
from ...errors import ConstraintError, warn
from ...results.json_spans import pointer_to
from .. import regexes
from ..backends.llguidance.keywords import Maskable
from ..backends.llguidance.matcher import Grammar, problem_with
from ..constraint import Violation
from ..python_types.json_types import JsonType
from .relaxing import ExtraKeys, Relaxation
from .validation import KEYWORDS, Validator

_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description"}
# The parts of Pydantic that check no more than their JSON Schema says.
_SCHEMA_SAYS_ALL = {
    *("any", "bool", "enum", "float", "int", "literal", "none", "str"),
    *("dict", "frozenset", "list", "set", "tuple", "typed-dict", "typed-dict-field"),
    *("default", "definition-ref", "definitions", "nullable", "tagged-union", "union"),
    *("dataclass", "dataclass-args", "dataclass-field", "model", "model-field", "model-fields"),
}


@dataclass(frozen=True)
class JsonStyle:
    extra_keys: bool = False
    whitespace_pattern: str | None = None


@dataclass(frozen=True)
class CompiledSchema:
    # What llguidance is to enforce, with its options inside.
    masked: dict[str, Any]
    parse: Callable[[str], Any]
    checked_afterwards: tuple[str, ...]

    def choices(self) -> dict[str, Any]:
        """Text to value, if the whole document is one of an `enum` of scalars."""
        root = self.masked
        while "$ref" in root and isinstance(target := self._definition(root["$ref"]), dict):
            root = target
        members = root.get("enum", ())
        choices = {}
        if not any(isinstance(member, dict | list) for member in members):
            for text in (json.dumps(member, ensure_ascii=False) for member in members):
                with contextlib.suppress(Violation):
                    choices[text] = self.parse(text)
        return choices

    @functools.cached_property
    def grammar(self) -> Grammar:
        return Grammar(LLMatcher.grammar_from_json_schema(self.masked), "schema", self.samples)

    def _definition(self, reference: str) -> Any:
        return self.masked["$defs"][reference.rpartition("/")[2]]

    def samples(self) -> list[str]:
        """Strings that match the schema's patterns, as JSON writes them between quotes."""
        patterns = (node.get("pattern") for node in _objects_in(self.masked))
        texts = (
            text for each in patterns if isinstance(each, str) for text in regexes.samples(each)
        )
        return [json.dumps(text, ensure_ascii=False)[1:-1] for text in texts]


def load_schema(schema: Any) -> Any:
    """A schema given as JSON text or as data, as a private copy within the limits."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        limits.SCHEMA_SIZE.check(len(text))
        loaded = json.loads(text)
    except RecursionError:
        limits.SCHEMA_DEPTH.check(limits.SCHEMA_DEPTH.most + 1)
    except ConstraintError:
        raise
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"the schema is not JSON: {error}") from None
    level, depth = [loaded], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        limits.SCHEMA_DEPTH.check(depth)
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return loaded


def compile_schema(kind: JsonType, style: JsonStyle) -> CompiledSchema:
    schema, adapter = load_schema(kind.schema), kind.adapter
    validator = Validator(schema)
    if isinstance(schema, dict) and KEYWORDS.isdisjoint(schema) and schema.keys() - _ANNOTATIONS:
        warn(
            "the schema has no keyword such as type or properties, so it allows any JSON; "
            'of a tool or a response format, pass the "parameters" or the "schema"'
        )
    masked, afterwards = _strongest_mask(schema, validator, style)
    if adapter and _has_validators(adapter.core_schema):
        afterwards.add("validators")

    def parse(text: str) -> Any:
        document = validator.parse(text)
        try:
            value = adapter.validate_json(text) if adapter else document
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            pointer = pointer_to(first["loc"])
            where = pointer or "the root"
            raise Violation(f"a validator fails at {where}: {first['msg']}", pointer) from None
        return value if kind.makes_value else document

    return CompiledSchema(masked, parse, tuple(sorted(afterwards)))


def _strongest_mask(schema: Any, validator: Validator, style: JsonStyle) -> tuple[Any, set[str]]:
    """Give up one keyword after another until llguidance takes the schema."""
    can_mask = Maskable(_objects_in(schema))
    given_up = can_mask.given_up
    keys = ExtraKeys.OPEN if style.extra_keys else ExtraKeys.CLOSED

    while True:
        try:
            relaxed = Relaxation(schema, validator.specification, keys, can_mask)
        except RecursionError:
            raise ConstraintError("the schema's $ref chain is too long") from None
        if relaxed.schema is False:
            raise ConstraintError("nothing can satisfy the schema false")
        options = _layout(style.whitespace_pattern) | {"coerce_one_of": "oneOf" in given_up}
        masked = ({} if relaxed.schema is True else relaxed.schema) | {"x-guidance": options}
        problem = problem_with(LLMatcher.grammar_from_json_schema(masked))
        if not problem:
            return masked, relaxed.dropped | (given_up & {"oneOf"})
        if not can_mask.give_up_on(problem):
            if "Unsatisfiable" in problem:
                raise ConstraintError(f"nothing can satisfy the schema: {problem}")
            raise ConstraintError(f"the schema cannot be compiled: {problem}")


def _layout(whitespace_pattern: str | None) -> dict[str, Any]:
    if whitespace_pattern is None:
        return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if not whitespace_pattern:
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": whitespace_regex(whitespace_pattern)}


def whitespace_regex(pattern: str) -> str:
    rust = regexes.to_rust(pattern, within=regexes.JSON_WHITESPACE)
    if regexes.NOTHING in rust:
        raise ConstraintError(f"whitespace_pattern {pattern!r} matches more than JSON whitespace")
    return rust


def _has_validators(core_schema: Any) -> bool:
    """Whether Pydantic may refuse a document that passes its schema."""
    return any(
        node["type"] not in _SCHEMA_SAYS_ALL
        or node.get("post_init")
        or node.get("custom_init")
        or node.get("keys_schema", {"type": "str"})["type"] not in ("str", "any")
        for node in _objects_in(core_schema, skip=("serialization", "metadata"))
        if isinstance(node.get("type"), str)
    )


def _objects_in(tree: Any, skip: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        is_node = isinstance(tree.get("type"), str)
        tree = [value for key, value in tree.items() if not (is_node and key in skip)]
    if isinstance(tree, list | tuple):
        for child in tree:
            yield from _objects_in(child, skip)
