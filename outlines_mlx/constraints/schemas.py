"""JSON Schemas as languages: a mask for what can be masked, and a check for the rest."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pydantic
import regex
from llguidance import LLMatcher

from .. import limits
from ..errors import ConstraintError
from ..results.json_spans import pointer_to
from . import regexes
from .constraint import Violation
from .guidance import problem_with
from .relaxing import Keys, Relaxation
from .validation import Validator

# Keywords that llguidance takes in some uses only, by a phrase in its complaint.
_SOMETIMES_MASKABLE = {
    "oneOf": {"oneOf"},
    "min/maxProperties": {"minProperties", "maxProperties"},
    "patternPropert": {"patternProperties"},
    "multipleOf": {"multipleOf"},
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


def compile_schema(
    schema: Any, style: JsonStyle, adapter: pydantic.TypeAdapter[Any] | None = None
) -> CompiledSchema:
    """`adapter`, if given, makes the value, and its validators join the checks."""
    schema = load_schema(schema)
    validator = Validator(schema)
    masked, afterwards = _strongest_mask(schema, validator, style)
    if adapter and _has_validators(adapter.core_schema):
        afterwards.add("validators")

    def parse(text: str) -> Any:
        document = validator.parse(text)
        try:
            return adapter.validate_json(text) if adapter else document
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            pointer = pointer_to(list(first["loc"]))
            where = pointer or "the root"
            raise Violation(f"a validator fails at {where}: {first['msg']}", pointer) from None

    return CompiledSchema(masked, parse, tuple(sorted(afterwards)))


def _strongest_mask(schema: Any, validator: Validator, style: JsonStyle) -> tuple[Any, set[str]]:
    """Give up one keyword after another until llguidance takes the schema."""
    given_up: set[str] = set()
    keys = Keys.OPEN if style.extra_keys else Keys.CLOSED

    def can_mask(keyword: str, value: Any) -> bool:
        return _can_mask_pattern(value) if keyword == "pattern" else keyword not in given_up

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
        blamed = {k for hint, ks in _SOMETIMES_MASKABLE.items() if hint in problem for k in ks}
        if blamed <= given_up:
            if "Unsatisfiable" in problem:
                raise ConstraintError(f"nothing can satisfy the schema: {problem}")
            raise ConstraintError(f"the schema cannot be compiled: {problem}")
        given_up |= blamed


def _can_mask_pattern(pattern: str) -> bool:
    try:
        regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise ConstraintError(f"bad pattern {pattern[:80]!r} in the schema: {error}") from None
    problem = problem_with(LLMatcher.grammar_from_json_schema({"pattern": pattern}))
    return not problem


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
    if isinstance(core_schema, dict):
        kind = core_schema.get("type")
        if (isinstance(kind, str) and kind.startswith("function-")) or core_schema.get("post_init"):
            return True
        return any(_has_validators(v) for k, v in core_schema.items() if k != "serialization")
    return isinstance(core_schema, list | tuple) and any(map(_has_validators, core_schema))
