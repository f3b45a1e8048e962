"""JSON numbers as Lark: within their bounds, and with no more digits than a float can tell."""

import functools
import itertools
import math
from decimal import Decimal, localcontext
from fractions import Fraction

from ..backends.llguidance.matcher import probe_terminal
from ..backends.llguidance.multiples import multiples
from .cases import Case, kind_of, listed_in

# No two floats need more digits than this to be told apart.
_DIGITS = 17
# Zeros between the point and the first digit, unless a bound needs more.
_LEADING_ZEROS = 20
_PRECISION = 1_000  # Digits enough to count exactly with any two floats.
_MOST_LISTED = 1_000
_ENDLESS = Decimal("Infinity")
# Stands for "above zero": the float next to zero would take 324 digits to write.
_ABOVE_ZERO = Decimal("5e-324")

_WHOLE = "[1-9][0-9]{0,307}"
_FROM_ONE = "|".join(
    rf"[1-9][0-9]{{{size - 1}}}\.[0-9]{{1,{_DIGITS - size}}}" for size in range(1, _DIGITS)
)
_WITH_EXPONENT = (
    r"(?:[1-9][0-9]{0,16}(?:\.[0-9]{1,16})?|0\.0{0,16}[1-9][0-9]{0,16})[eE][+-]?0?[0-9]{1,2}"
    r"|[1-9](?:\.[0-9]{1,16})?[eE](?:[+-]?(?:[12][0-9]{2}|30[0-7])|-3(?:[01][0-9]|2[0-3]))"
)


def _positive(zeros: int) -> str:
    """Positive numbers without an exponent."""
    return rf"{_WHOLE}|{_FROM_ONE}|0\.0{{0,{zeros}}}[1-9][0-9]{{0,{_DIGITS - 1}}}"


_ZERO = rf"0(?:\.0{{1,{_DIGITS}}})?"
# Any finite float, without its sign.
MAGNITUDE = f"{_ZERO}(?:[eE][+-]?0{{1,2}})?|{_positive(_LEADING_ZEROS)}|{_WITH_EXPONENT}"


class Numbers:
    """The numbers of a case. `options` are Lark expressions; `unmasked` is what they overlook."""

    def __init__(self, case: Case) -> None:
        self.options: list[str] = []
        self.unmasked: set[str] = set()
        self._is_whole = "fraction" not in case.kinds
        self._is_fraction = "integer" not in case.kinds
        steps = [Fraction(str(each)) for each in case.all("multipleOf")]
        step = _common_multiple([*steps, Fraction(1)] if self._is_whole else steps)
        with localcontext(prec=_PRECISION):
            self._step = _decimal(step) if step else None
            self._ranges = _ranges(case, step)
            for low, high in self._ranges:
                self.options += self._between(low, high)

    def listed(self, most: int) -> list[float] | None:
        """All the numbers, if there are at most that many."""
        step = self._step
        with localcontext(prec=_PRECISION):
            if not step or sum((high - low) / step + 1 for low, high in self._ranges) > most:
                return None
            found = (
                each for low, high in self._ranges for each in self._multiples(low, high, step)
            )
            return [float(each) if each % 1 else int(each) for each in found]

    def _multiples(self, low: Decimal, high: Decimal, step: Decimal) -> list[Decimal]:
        found = (low + count * step for count in range(int((high - low) / step) + 1))
        return [each for each in found if each % 1 or not self._is_fraction]

    def _between(self, low: Decimal, high: Decimal) -> list[str]:
        step = self._step
        if not step or (self._is_whole and step == 1):
            return self._signed(low, high, None)
        places = 0 if self._is_whole else max(len(_split(step)[1]), 1)
        if step == Decimal(10) ** -places:
            return self._signed(low, high, rf"[0-9]+(?:\.[0-9]{{1,{places}}})?")
        if not 1 % step and 1 / step <= _MOST_LISTED:
            endings = (_ending(count * step, places) for count in range(int(1 / step)))
            return self._signed(low, high, f"[0-9]+(?:{'|'.join(endings)})")
        if (high - low) / step < _MOST_LISTED:
            found = self._multiples(low, high, step)
            texts = [_whole_part(each) + _ending(each, places) for each in found]
            return [f"/{'|'.join(texts)}/"] if texts else []
        lark = None if self._is_fraction else multiples(step, low, high)
        if lark and probe_terminal(lark) == "fine":
            return [lark]
        self.unmasked.add("multipleOf")
        return self._signed(low, high, None)

    def _signed(self, low: Decimal, high: Decimal, form: str | None) -> list[str]:
        options = []
        if high >= 0:
            options.append(self._magnitudes(max(low, Decimal(0)), high, form))
        if low < 0:
            least = max(-high, self._step or Decimal(0))  # Only a float without a step may be -0.
            options.append(f'"-" ({self._magnitudes(least, -low, form)})')
        may_be_empty = form or self._is_fraction
        return [each for each in options if not may_be_empty or probe_terminal(each) != "empty"]

    def _magnitudes(self, low: Decimal, high: Decimal, form: str | None) -> str:
        """A terminal for the numbers without a sign, which also match the regex `form`."""
        bounds = [each for each in (low, high) if _ABOVE_ZERO < each < _ENDLESS]
        if self._is_whole:
            digits = f"0|{_WHOLE}"
        elif not (bounds or form or self._is_fraction) and high == _ENDLESS:
            return f"/{_positive(_LEADING_ZEROS)}|{_WITH_EXPONENT}/" if low else f"/{MAGNITUDE}/"
        else:
            digits = _positive(max([_LEADING_ZEROS, *(-each.adjusted() for each in bounds)]))
            digits += "" if low else f"|{_ZERO}"
        factors = [f"/{digits}/", *([f"/{form}/"] if form else [])]
        if self._is_fraction:
            factors.append(r"/[0-9]+\.[0-9]*[1-9][0-9]*/")
        if form or self._is_fraction:  # Past 15 digits, a float may not keep a fraction as written.
            factors.append(r"/[0-9]+|(?:0\.0*)?.{0,15}|[1-9].{0,15}/")
        if low > _ABOVE_ZERO:
            factors.append(f"/{_above(low)}|{_equal(low)}/")
        if high < _ENDLESS:
            factors.append(f"~/{_above(high)}/")
        return " & ".join(factors)


def _ranges(case: Case, step: Fraction | None) -> list[tuple[Decimal, Decimal]]:
    """Closed ranges, between the numbers that the case excludes. Their ends are multiples."""

    def least(bound: float, is_open: bool) -> Decimal:
        """The least number from `bound` on."""
        if abs(bound) >= 1e308:
            return _ENDLESS if bound > 0 else -_ENDLESS
        if step:
            count = Fraction(_exact(bound)) / step
            return _decimal((math.floor(count) + 1 if is_open else math.ceil(count)) * step)
        # Text that is merely near the bound would be read as the bound itself.
        return _exact(math.nextafter(bound, math.inf) if is_open else bound)

    def start(sign: int, closed: str, opened: str) -> Decimal:
        bounds = (least(sign * b, key == opened) for key in (closed, opened) for b in case.all(key))
        return max(bounds, default=-_ENDLESS)

    low, high = start(1, "minimum", "exclusiveMinimum"), -start(-1, "maximum", "exclusiveMaximum")
    excluded = (each for rule in case.all("not") for each in listed_in(rule))
    gaps = sorted({each for each in excluded if kind_of(each) in ("integer", "fraction")})
    lows = [low, *(max(low, least(gap, True)) for gap in gaps)]
    highs = [*(min(high, -least(-gap, True)) for gap in gaps), high]
    pairs = zip(lows, highs, strict=True)
    return [(a, b) for a, b in pairs if a <= b and a < _ENDLESS and b > -_ENDLESS]


def _exact(number: float) -> Decimal:
    """Large whole numbers are read as integers, and so compare with the float's true value."""
    return Decimal(number if abs(number) >= 2**53 else str(number))


def _decimal(fraction: Fraction) -> Decimal:
    return Decimal(fraction.numerator) / fraction.denominator


def _common_multiple(steps: list[Fraction]) -> Fraction | None:
    numerator = math.lcm(*(each.numerator for each in steps))
    return Fraction(numerator, math.gcd(*(each.denominator for each in steps))) if steps else None


def _whole_part(number: Decimal) -> str:
    whole, _ = _split(number)
    return f"-{whole}" if number < 0 else whole


def _ending(number: Decimal, places: int) -> str:
    """A regex for what follows the whole part of `number`, with zeros up to that many places."""
    if fraction := _split(number)[1]:
        return rf"\.{fraction}0{{0,{places - len(fraction)}}}"
    return rf"(?:\.0{{1,{places}}})?" if places else ""


def _split(number: Decimal) -> tuple[str, str]:
    whole, _, fraction = format(abs(number), "f").partition(".")
    return whole, fraction.rstrip("0")


def _equal(number: Decimal) -> str:
    whole, fraction = _split(number)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0*)?"


@functools.lru_cache(256)
def _above(number: Decimal) -> str:
    """A regex that, of the numbers without sign or exponent, matches the greater ones."""
    whole, fraction = _split(number)
    options = [rf"[0-9]{{{len(whole) + 1}}}.*", rf"{whole}\.{_runs(fraction)}0*[1-9].*"]
    for index, digit in enumerate(whole + fraction):
        if digit == "9":
            continue
        greater = f"[{int(digit) + 1}-9]"
        if (place := index - len(whole)) < 0:
            options.append(f"{_runs(whole[:index])}{greater}[0-9]{{{-place - 1}}}.*")
        else:
            options.append(rf"{whole}\.{_runs(fraction[:place])}{greater}.*")
    return "|".join(options)


def _runs(digits: str) -> str:
    """`digits` as a regex that stays short when a bound has hundreds of zeros."""
    runs = ((digit, len(list(run))) for digit, run in itertools.groupby(digits))
    return "".join(f"{digit}{{{size}}}" if size > 4 else digit * size for digit, size in runs)
