"""Multiples of a step, for the steps that llguidance can afford.

It visits every remainder of a step, outside all its budgets: 86400000 takes it many minutes and
gigabytes. Past 2**32 / 10 its masks are wrong, too.
"""

import json
from decimal import Decimal

_MOST_REMAINDERS = 100_000
# One digit and then zeros leaves few remainders that differ, unless a far bound tells them apart.
_LARGEST_ROUND = 100_000_000
_LARGEST_EXACT = 2**53  # It counts in doubles.
_MOST_PLACES = 9
# A float keeps this many digits as they were written, so multiples end there. Large whole steps
# go without that bound, which would exhaust the lexer.
_MOST_BOUNDED = 10_000
_KEPT_DIGITS = 15


def multiples(step: Decimal, low: Decimal, high: Decimal) -> str | None:
    """Lark for the multiples from `low` to `high`, which are multiples or infinite."""
    whole, _, fraction = format(step, "f").partition(".")
    digits = int(whole + fraction)
    if fraction or digits <= _MOST_BOUNDED:
        largest = 10 ** (_KEPT_DIGITS - len(fraction)) // step * step
        low, high = max(low, -largest), min(high, largest)
    bounds = {key: b for key, b in (("minimum", low), ("maximum", high)) if b.is_finite()}
    reach = max(-bounds.get("minimum", 0), bounds.get("maximum", 0))
    is_round = len(str(digits).rstrip("0")) == 1 and digits <= _LARGEST_ROUND
    is_cheap = digits <= _MOST_REMAINDERS or (is_round and reach <= _MOST_REMAINDERS)
    is_exact = all(abs(each) <= _LARGEST_EXACT for each in bounds.values())
    if not (is_cheap and is_exact) or len(fraction) > _MOST_PLACES or low > high:
        return None
    numbers = {key: float(each) for key, each in (bounds | {"multipleOf": step}).items()}
    schema = {"type": "number" if fraction else "integer", **numbers}
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
