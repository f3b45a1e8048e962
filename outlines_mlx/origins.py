"""What made a result: those of its task's settings that decide its probabilities."""

import math
from collections.abc import Mapping
from typing import Any

from .options import OPTIONS
from .results.decision import digest

Settings = dict[str, Any]

# An origin with this key names every setting that is not at its default. Others name only some.
COMPLETE = "settings"
# A result shows these itself, and its choices may be its row's own.
_SHOWN = ("task", "choice")
_ANNOTATIONS = {"$schema", "$comment", "title", "description", "default", "examples"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LONGEST_WORD = 16


def origin_from(settings: Mapping[str, Any]) -> Settings:
    """Numbers and words stay as they are, so that they can be applied again. Texts are digested."""
    origin: Settings = {COMPLETE: 1}
    for name, value in settings.items():
        if name in _SHOWN or (name in OPTIONS and OPTIONS[name].affects != "odds"):
            continue
        is_word = isinstance(value, str) and len(value) <= _LONGEST_WORD
        is_plain = is_word or isinstance(value, int | float) or name in ("prior", "logit_bias")
        origin[name] = (
            value if is_plain else digest(_rules_of(value) if name == "schema" else value)
        )
    return origin


def difference(made_with: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """The name of the first setting that both speak of, and that is not the same."""
    if COMPLETE in made_with and COMPLETE in now:
        names = [*made_with, *now]
    else:
        names = [name for name in made_with if name in now]
    return next((name for name in names if not _is_same(made_with.get(name), now.get(name))), None)


def _is_same(first: object, second: object) -> bool:
    """A prior that is estimated again differs by rounding."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, abs_tol=1e-3)
    return first == second


def _rules_of(schema: Any) -> Any:
    """A schema without what changes no mask, which clients add and drop as they send it."""
    if isinstance(schema, list):
        return list(map(_rules_of, schema))
    if not isinstance(schema, dict):
        return schema
    rules = {}
    for key, value in sorted(schema.items()):
        if key in _BY_NAME and isinstance(value, dict):
            rules[key] = {name: _rules_of(each) for name, each in value.items()}
        elif key not in _ANNOTATIONS and (key, value) != ("additionalProperties", False):
            rules[key] = value if key in ("enum", "const") else _rules_of(value)
    return rules
