"""Which values of `multipleOf` a mask can afford.

llguidance visits every remainder of a step, outside all its budgets: 86400000 takes it many minutes
and gigabytes. Past 2**32 / 10 its masks are wrong, too.
"""

import functools
import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from .ranges import LARGEST_EXACT

_MOST_REMAINDERS = 100_000
# One digit and then zeros leaves few remainders that differ, unless a far bound tells them apart.
_LARGEST_ROUND = 100_000_000
_SMALLEST_LISTED = 10_000
_MOST_LISTED = 1_000


class Multiples:
    """The steps of one schema. They may meet each other and any bound in one value."""

    def __init__(self, nodes: Iterable[dict[str, Any]]) -> None:
        self._common: Fraction | None = None
        self._nodes = nodes

    def admit(self, value: float) -> bool:
        step = Fraction(str(value))
        other = self._common or step
        common = Fraction(
            math.lcm(step.numerator, other.numerator), math.gcd(step.denominator, other.denominator)
        )
        if not (self._is_cheap(step) and self._is_cheap(common)):
            return False
        self._common = common
        return True

    def _is_cheap(self, step: Fraction) -> bool:
        digits = format(Decimal(step.numerator) / step.denominator, "f").replace(".", "")
        if int(digits) <= _MOST_REMAINDERS:
            return True
        is_round = len(digits.strip("0")) == 1
        return is_round and int(digits) <= _LARGEST_ROUND and not self._has_far_bound

    @functools.cached_property
    def _has_far_bound(self) -> bool:
        return any(
            sign * bound > _MOST_REMAINDERS
            for node in self._nodes
            for sign, side in ((-1, "minimum"), (1, "maximum"))
            for bound in _bounds(node, side)
        )


def list_multiples(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema` with a large step replaced by its multiples, if its bounds leave few of them."""
    step = schema.get("multipleOf", 0)
    is_number = schema.get("type") in ("integer", "number") and "anyOf" not in schema
    if not (is_number and step >= _SMALLEST_LISTED and step % 1 == 0):
        return schema
    step = int(step)
    low = max(_bounds(schema, "minimum"), default=-math.inf)
    high = min(_bounds(schema, "maximum"), default=math.inf)
    if max(-low, high) > LARGEST_EXACT or high - low > _MOST_LISTED * step:
        return schema
    # The bounds stay, and rule out an end that is exclusive.
    listed = range(-(-math.ceil(low) // step) * step, math.floor(high) + 1, step)
    rest = {key: value for key, value in schema.items() if key != "multipleOf"}
    return rest | {"anyOf": [{"enum": list(listed)}]}


def _bounds(node: dict[str, Any], side: str) -> list[float]:
    given = (node.get(key) for key in (side, f"exclusive{side.title()}"))
    return [each for each in given if isinstance(each, int | float) and not isinstance(each, bool)]
