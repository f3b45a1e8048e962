"""Sizes past which a constraint is refused instead of compiled."""

from typing import NamedTuple

from .errors import ConstraintError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, size: float) -> None:
        if size > self.most:
            raise ConstraintError(f"past the limit of {self.most:,} {self.unit}")


CHOICES = Limit(100_000, "choices")
QUESTIONS = Limit(400, "questions")
OPTIONS = Limit(10_000, "options for one question")
REGEX_SIZE = Limit(200_000, "characters in a regex")
EXPANDED_REGEX_SIZE = Limit(2_000_000, "characters in a regex with its classes written out")
REGEX_DEPTH = Limit(50, "nested groups in a regex")
REPETITIONS = Limit(100_000, "repetitions in a regex")
SHORTEST_MATCH = Limit(1_000_000, "characters in the shortest match of a regex")
GRAMMAR_SIZE = Limit(500_000, "characters in a grammar")
GRAMMAR_REPETITIONS = Limit(100_000, "repetitions in a GBNF grammar")
SHORTEST_DERIVATION = Limit(100_000, "characters in the shortest text of a GBNF rule")
RULE_CHAIN = Limit(1_000, "rules or subschemas in a chain, each used by the one before")
SCHEMA_SIZE = Limit(500_000, "characters in a schema")
SCHEMA_DEPTH = Limit(100, "nested objects and arrays in a schema")
SCHEMA_BRANCHES = Limit(10_000, "subschemas for one value, with $refs written out")
SCHEMA_SECONDS = Limit(5, "seconds of work on one schema")
TOOLS = Limit(128, "tools")
TOOL_SECONDS = Limit(10, "seconds of work on the schemas of all tools")
OPTIONAL_KEYS = Limit(5_000, "optional properties in an object")
SOURCE_SIZE = Limit(2_000_000, "characters in the source of a quote")
FSM_STATES = Limit(10_000, "states in an FSM")
FSM_BYTE_STATES = Limit(50_000, "states in an FSM once its characters are spelled as bytes")
