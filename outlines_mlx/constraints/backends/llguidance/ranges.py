"""Ranges of numbers, restated so that llguidance's masks for them are right.

Left to itself it refuses 0.9 under a maximum of 0.95, 1.0 under 1.05 and 0.50 above an exclusive 0,
which forces another digit on the model. And it admits 0 between an exclusive 0 and 0.5.
"""

from collections.abc import Iterator
from decimal import ROUND_DOWN, Decimal
from typing import Any, NamedTuple

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# llguidance counts in doubles.
LARGEST_EXACT = 2**53
# Its regex for a bound nests once for each decimal place, and only so deep.
SMALLEST_BOUND = 1e-60
_PLACES = 9
_STEP = Decimal(10) ** -_PLACES


class _Bound(NamedTuple):
    value: Decimal
    is_open: bool

    def __neg__(self) -> "_Bound":
        return _Bound(-self.value, self.is_open)


_ENDLESS = _Bound(Decimal("Infinity"), True)


class _Range(NamedTuple):
    low: _Bound
    high: _Bound
    unit: Decimal | None = None

    def __neg__(self) -> "_Range":
        return _Range(-self.high, -self.low, self.unit)

    def schema(self) -> dict[str, Any]:
        named = {
            "exclusiveMinimum" if self.low.is_open else "minimum": self.low.value,
            "exclusiveMaximum" if self.high.is_open else "maximum": self.high.value,
            "multipleOf": self.unit,
        }
        given = {k: float(v) for k, v in named.items() if v is not None and v.is_finite()}
        return {"type": "number", **given}


def restate_range(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema` with its bounds as alternatives, if it is one of numbers and needs them."""
    kinds = schema.get("type")
    kinds = kinds if isinstance(kinds, list) else [kinds]
    if "number" not in kinds or not schema.keys().isdisjoint(("anyOf", "enum", "const")):
        return schema
    low, high = _tightest(schema, "minimum", 1), -_tightest(schema, "maximum", -1)
    if low.value >= high.value or (low, high) == (-_ENDLESS, _ENDLESS):
        return schema
    missed = [*_missed(low, high), *(-each for each in _missed(-high, -low))]
    if not missed:
        return schema
    whole = [] if _admits_bound(low, high) or _admits_bound(-high, -low) else [_Range(low, high)]
    options = [each.schema() for each in (*missed, *whole)]
    if others := [kind for kind in kinds if kind not in ("number", "integer")]:
        options.append({"type": others})
    return {key: value for key, value in schema.items() if key not in BOUNDS} | {"anyOf": options}


def _tightest(schema: dict[str, Any], closed: str, sign: int) -> _Bound:
    """The lower bound of the numbers times `sign`."""
    keys = (closed, f"exclusive{closed.title()}")
    given = (_Bound(sign * Decimal(str(schema[k])), k != closed) for k in keys if k in schema)
    return max(given, default=-_ENDLESS)


def _missed(low: _Bound, high: _Bound) -> Iterator[_Range]:
    """What llguidance would miss of the positive numbers in the range, as ranges that it gets."""
    if low.is_open or low.value <= 0:
        start = max(low.value, Decimal(0))
        step = min(_STEP, (high.value - start) / 10)
        if step > 0 and float(start + step) > start:
            yield _Range(_Bound(start + step, False), high)
    if not 0 < high.value < _ENDLESS.value:
        return
    for places in range(1, -int(high.value.as_tuple().exponent)):
        unit = Decimal(10) ** -places
        cut = _Bound(high.value.quantize(unit, ROUND_DOWN), False)
        if cut.value == high.value or cut < low:
            continue
        if cut.value.as_tuple().digits[-1]:
            yield _Range(cut, cut)
        elif places <= _PLACES:
            # A single number cannot end in a zero, but the only multiple in a range can.
            yield _Range(cut, _Bound(cut.value + unit, True), unit)


def _admits_bound(low: _Bound, high: _Bound) -> bool:
    return low.is_open and 0 <= low.value == int(low.value) and high.value < low.value + 1
