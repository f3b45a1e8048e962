"""Checking a schema, and a finished document against all of it."""

import functools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import referencing.jsonschema
import regex
from llguidance import LLMatcher

from ...errors import ConstraintError
from ...results.json_spans import pointer_to
from ..backends.llguidance.keywords import FORMATS
from ..backends.llguidance.matcher import Grammar
from ..constraint import Violation, matches

# For a schema that names no draft: the newest under which it is well-formed.
_DRAFTS = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)
KEYWORDS = frozenset(name for draft in _DRAFTS for name in draft.VALIDATORS)
_PATTERN_TIMEOUT_S = 1.0


class Validator:
    def __init__(self, schema: Any) -> None:
        draft = _draft_of(schema)
        self.specification = referencing.jsonschema.specification_with(
            draft.ID_OF(draft.META_SCHEMA)
        )
        if isinstance(schema, dict):
            # With `$schema` left in, a `$ref` to the root would switch back to the stock class.
            schema = {key: value for key, value in schema.items() if key != "$schema"}
        # An empty registry, because the default one fetches remote references.
        self._validator = _exact(draft)(
            schema, registry=referencing.Registry(), format_checker=_FORMAT_CHECKER
        )

    def parse(self, text: str) -> Any:
        try:
            document = json.loads(text)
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


def _draft_of(schema: Any) -> Any:
    declared = None
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        declared = jsonschema.validators.validator_for(schema, default=None)
    if declared is jsonschema.Draft3Validator:
        raise ConstraintError("the schema's $schema is draft 3; use draft 4 or later")
    errors = []
    for draft in dict.fromkeys(filter(None, (declared, *_DRAFTS))):
        error = next(draft(draft.META_SCHEMA).iter_errors(schema), None)
        if error is None:
            return draft
        errors.append(jsonschema.exceptions.best_match([error]))
    where = pointer_to(errors[0].absolute_path) or "the root"
    raise ConstraintError(f"bad schema at {where}: {errors[0].message[:300]}")


@functools.cache
def _exact(draft: Any) -> Any:
    return jsonschema.validators.extend(draft, {"pattern": _pattern, "multipleOf": _multiple_of})


def _pattern(validator: object, pattern: str, value: object, schema: object) -> Iterator[Exception]:
    r"""Schemas use `\p{L}`, which `re` lacks; and `re` cannot be stopped when it backtracks."""
    try:
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_TIMEOUT_S):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
    except TimeoutError:
        raise ConstraintError(f"the pattern {pattern!r} takes too long to check") from None


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """In decimal, as the mask counts: in binary, 0.07 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step!r}")


def _has_format(grammar: Grammar, value: object) -> bool:
    """Ask the mask engine, so that both sides agree on what a format means."""
    if not isinstance(value, str):
        return True
    return matches(grammar, json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def _format_checker() -> jsonschema.FormatChecker:
    checker = jsonschema.FormatChecker(formats=())
    for name in FORMATS:
        text = LLMatcher.grammar_from_json_schema({"type": "string", "format": name})
        checker.checks(name)(functools.partial(_has_format, Grammar(text, "format")))
    return checker


_FORMAT_CHECKER = _format_checker()
