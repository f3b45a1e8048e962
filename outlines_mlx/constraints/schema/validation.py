"""Checking a value against all of a schema."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing

from ...quotes import KEYWORD
from ...results.json_spans import pointer_to
from ..constraint import Violation
from ..distinct_keys import without_repeats
from . import patterns
from .dialects import DEPENDENCIES, Schema, SchemaDocument
from .formats import FORMATS
from .quoting import Quoting


class Validator:
    def __init__(self, document: SchemaDocument) -> None:
        definitions = {key.rpartition("/")[2]: each for key, each in document.targets.items()}
        schema = {"allOf": [document.root], "$defs": definitions}
        self._validator = _Dialect(schema, registry=referencing.Registry())

    def allows(self, schema: Schema, value: object) -> bool:
        """Whether `value` passes `schema`, which is a part of the document."""
        return self._validator.evolve(schema=schema).is_valid(value)

    def parse(self, text: str) -> Any:
        try:
            document = json.loads(text, parse_float=_finite, object_pairs_hook=without_repeats)
        except (ValueError, RecursionError) as unreadable:
            raise Violation(f"the output cannot be read as JSON: {unreadable}") from None
        try:
            error = next(self._validator.iter_errors(document), None)
        except RecursionError:
            raise Violation("the output is nested too deeply to be checked") from None
        if error is None:
            return document
        path = list(error.absolute_path)
        message = f"{error.validator} fails at {pointer_to(path) or 'the root'}: {error.message}"
        if error.validator == "uniqueItems":
            items = error.instance
            path.append(next(i for i, item in enumerate(items) if item in items[:i]))
        raise Violation(message[:400], pointer_to(path))


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large for a float")
    return number


def _pattern(validator: object, pattern: str, value: object, _: object) -> Iterator[Exception]:
    if isinstance(value, str) and not patterns.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _format(validator: object, name: str, value: object, _: object) -> Iterator[Exception]:
    if isinstance(value, str) and not patterns.search(FORMATS[name], value):
        yield jsonschema.ValidationError(f"{value!r} is not a {name!r}")


def _quote(
    validator: object, quoting: Quoting | None, value: object, _: object
) -> Iterator[Exception]:
    if quoting and isinstance(value, str) and not quoting.holds(value):
        yield jsonschema.ValidationError(f"{value!r} is not in the source")


def _multiple_of(validator: Any, step: float, value: Any, _: object) -> Iterator[Exception]:
    """In decimal, as the mask counts: in binary, 0.07 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step!r}")


_Dialect = jsonschema.validators.extend(
    jsonschema.Draft202012Validator,
    {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of, KEYWORD: _quote}
    | dict.fromkeys(DEPENDENCIES, jsonschema.Draft202012Validator.VALIDATORS["dependentSchemas"]),
)
