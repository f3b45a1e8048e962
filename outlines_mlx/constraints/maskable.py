"""Which uses of a schema's keywords llguidance masks rightly, and within its budgets."""

from collections.abc import Iterable
from typing import Any

import regex
from llguidance import LLMatcher

from ..errors import ConstraintError
from ..text.vocabulary import BYTES
from .guidance import Grammar, TooComplexError, problem_with
from .multiples import Multiples
from .ranges import BOUNDS, LARGEST_EXACT, SMALLEST_BOUND
from .relaxing import NUMERIC
from .walks import next_bytes

_TRIAL_BYTES = 16


class Maskable:
    """The judge for one schema, which consists of `nodes`."""

    def __init__(self, nodes: Iterable[dict[str, Any]]) -> None:
        self.given_up: set[str] = set()
        self._multiples = Multiples(nodes)

    def __call__(self, node: dict[str, Any], keyword: str) -> bool:
        value = node[keyword]
        if keyword in ("const", "enum") and _is_huge(value):
            raise ConstraintError(f"an integer beyond 2**53 in {keyword} cannot be masked exactly")
        if keyword in self.given_up or (keyword in NUMERIC and abs(value) > LARGEST_EXACT):
            return False
        if keyword in BOUNDS:
            return not 0 < abs(value) < SMALLEST_BOUND
        if keyword == "multipleOf":
            return self._multiples.admit(value)
        if keyword == "maxLength" and "pattern" in node:
            return not _is_too_complex({"pattern": node["pattern"], "maxLength": int(value)})
        return keyword != "pattern" or _can_mask_pattern(value)


def _can_mask_pattern(pattern: str) -> bool:
    try:
        regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise ConstraintError(f"bad pattern {pattern[:80]!r} in the schema: {error}") from None
    return not problem_with(LLMatcher.grammar_from_json_schema({"pattern": pattern}))


def _is_too_complex(rules: dict[str, Any]) -> bool:
    """Whether the start of such a string exhausts llguidance, which compiling does not show."""
    grammar = Grammar(LLMatcher.grammar_from_json_schema({"type": "string", **rules}), "schema")
    try:
        state = grammar.start(BYTES)
        for _ in range(_TRIAL_BYTES):
            if options := next_bytes(state):
                state.advance(max(options, key=lambda byte: bytes([byte]).isalnum()))
    except ConstraintError as error:
        # Any other fault is the whole schema's, and is reported there.
        return isinstance(error, TooComplexError)
    return False


def _is_huge(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_huge, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > LARGEST_EXACT
