"""Ranges of numbers, restated so that llguidance's masks for them are right.

Left to itself it refuses 0.9 under a maximum of 0.95 and 0.50 above an exclusive 0, which forces
another digit on the model. And it admits 0 between an exclusive 0 and 0.5.
"""

import math
from collections.abc import Iterator
from decimal import ROUND_DOWN, Decimal
from typing import Any, NamedTuple

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_STEP = Decimal("1e-9")


class _Bound(NamedTuple):
    value: Decimal
    is_open: bool

    def __neg__(self) -> "_Bound":
        return _Bound(-self.value, self.is_open)


_ENDLESS = _Bound(Decimal("Infinity"), True)


def restate_range(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema` with its bounds as alternatives, if it is one of numbers and needs them."""
    kinds = schema.get("type")
    kinds = kinds if isinstance(kinds, list) else [kinds]
    if "number" not in kinds or not schema.keys().isdisjoint(("anyOf", "enum", "const")):
        return schema
    low, high = _tightest(schema, "minimum", 1), -_tightest(schema, "maximum", -1)
    if low.value >= high.value or (low, high) == (-_ENDLESS, _ENDLESS):
        return schema
    ranges = [*_outwards(low, high), *((-b, -a) for a, b in _outwards(-high, -low))]
    if not ranges:
        return schema
    if not (_admits_bound(low, high) or _admits_bound(-high, -low)):
        ranges.append((low, high))
    options = [{"type": "number", **_keywords(*each)} for each in ranges]
    if others := [kind for kind in kinds if kind not in ("number", "integer")]:
        options.append({"type": others})
    return {key: value for key, value in schema.items() if key not in BOUNDS} | {"anyOf": options}


def _tightest(schema: dict[str, Any], closed: str, sign: int) -> _Bound:
    """The lower bound of the numbers times `sign`."""
    keys = (closed, f"exclusive{closed.title()}")
    given = (_Bound(sign * Decimal(str(schema[k])), k != closed) for k in keys if k in schema)
    return max(given, default=-_ENDLESS)


def _outwards(low: _Bound, high: _Bound) -> Iterator[tuple[_Bound, _Bound]]:
    """What llguidance would miss of the positive numbers in the range, as ranges that it gets."""
    if low.is_open or low.value <= 0:
        start = max(low.value, Decimal(0))
        step = min(_STEP, (high.value - start) / 10)
        if step > 0 and float(start + step) > start:
            yield _Bound(start + step, False), high
    if high.value.is_finite():
        for places in range(1, -int(high.value.as_tuple().exponent)):
            cut = high.value.quantize(Decimal(10) ** -places, ROUND_DOWN)
            if 0 < cut < high.value and (cut, False) >= low:
                yield _Bound(cut, False), _Bound(cut, False)


def _admits_bound(low: _Bound, high: _Bound) -> bool:
    return low.is_open and 0 <= low.value == int(low.value) and high.value < low.value + 1


def _keywords(low: _Bound, high: _Bound) -> dict[str, float]:
    named = {
        "exclusiveMinimum" if low.is_open else "minimum": float(low.value),
        "exclusiveMaximum" if high.is_open else "maximum": float(high.value),
    }
    return {key: value for key, value in named.items() if math.isfinite(value)}
