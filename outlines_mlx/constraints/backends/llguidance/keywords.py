"""Which uses of a schema's keywords llguidance masks rightly, and within its budgets."""

from collections.abc import Iterable
from typing import Any

import regex
from llguidance import LLMatcher

from ....errors import ConstraintError
from ....tokens.vocabulary import BYTES
from ...walks import next_bytes
from .matcher import Grammar, TooComplexError, problem_with
from .multiples import Multiples
from .ranges import BOUNDS, LARGEST_EXACT, SMALLEST_BOUND

FORMATS = frozenset(
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"]
)

# Formats that llguidance lacks, and its dates, which have 29 February every year and a year 0.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DATE = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_UUID = "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
FORMAT_PATTERNS = {f"uuid{version}": _UUID.replace("V", version) for version in "1345678"}
FORMAT_PATTERNS |= {"date": _DATE, "date-time": _DATE}
FORMAT_PATTERNS["uri-template"] = r"^([^{}<> ]|\{[^{}<> ]+\})*$"

NUMERIC = {
    *BOUNDS,
    "multipleOf",
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
# Keywords that llguidance takes in some uses only, by a phrase in its complaint.
_SOMETIMES_MASKABLE = {
    "oneOf": {"oneOf"},
    "min/maxProperties": {"minProperties", "maxProperties"},
    "patternPropert": {"patternProperties"},
    "multipleOf": {"multipleOf"},
    "multiple of": {"multipleOf"},
}

_TRIAL_BYTES = 16


class Maskable:
    """Called with one of a schema's `nodes` and a keyword in it, says whether to mask that."""

    def __init__(self, nodes: Iterable[dict[str, Any]]) -> None:
        self.given_up: set[str] = set()
        self._multiples = Multiples(nodes)

    def give_up_on(self, problem: str) -> bool:
        """Stop masking the keywords that llguidance complains of. False if there are none left."""
        blamed = {k for hint, ks in _SOMETIMES_MASKABLE.items() if hint in problem for k in ks}
        is_news = not blamed <= self.given_up
        self.given_up |= blamed
        return is_news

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


def _is_huge(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_huge, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > LARGEST_EXACT
