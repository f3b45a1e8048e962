"""The numbers that a text has: with their signs, and read as its other numbers are written."""

import re
from collections.abc import Iterator
from decimal import Decimal

import regex

from ...results import sources
from .mentions import Mention

_UNIT_BEFORE = regex.compile(r"(?r)(?:\b[A-Z]{0,3}\p{Sc}|\p{Sc}|\b[A-Z]{2,3}) ?")
_UNIT_AFTER = regex.compile(r" ?(?:%|\p{Sc}|[A-Z]{3}\b)")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES |= {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9}
_SCALE = re.compile(r"\s(?i:(thousand|million|billion|trillion))\b|(k|K|M|B|bn)\b")
_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_IN_WORDS = re.compile(
    rf"\b(?:({'|'.join(_TENS)})(?:[- ]({'|'.join(_SMALL[1:10])}))?|({'|'.join(_SMALL)}))\b",
    re.IGNORECASE | re.ASCII,
)
# How likely a lone mark before three digits is to group thousands, if nothing else tells.
_GROUPS_THOUSANDS = {",": 0.95, ".": 0.45}
_END_OF_CELL = regex.compile(r" *(?:$|[\t\r\n|(\d\p{Sc}-])|  ")
# How likely an amount in brackets at the end of a cell is to be positive after all.
_ASIDE_IN_TABLE = 0.2
_LONGEST = 40  # digits


def numbers(text: str) -> Iterator[Mention]:
    found = [it for it in sources.numbers_in(text) if it.readings and _is_usable(it.readings[0])]
    marks = {_decimal_mark(text[slice(*it.span)], it.readings) for it in found} - {None}
    for (start, end), readings in found:
        odds = {readings[0]: 1.0}
        if len(readings) > 1:
            mark = text[end - 4]
            grouped = float(mark not in marks) if len(marks) == 1 else _GROUPS_THOUSANDS[mark]
            odds = dict(zip(readings, (grouped, 1 - grouped), strict=True))
        yield from _signed(text, start, end, odds)
        if scale := _SCALE.match(text, end):
            factor = 10 ** _SCALES[scale[2] or scale[1].lower()]
            scaled = {Decimal(f"{(it * factor).normalize():f}"): odds[it] for it in odds}
            yield from _signed(text, start, scale.end(), scaled)
    for words in _IN_WORDS.finditer(text):
        tens, units = (words[1] or "").lower(), (words[2] or words[3] or "zero").lower()
        value = _SMALL.index(units) + (10 * (_TENS.index(tens) + 2) if tens else 0)
        yield Mention(words.span(), {Decimal(value): 1.0}, (f'"{words[0]}"', str(value)))


def _signed(text: str, start: int, end: int, odds: dict[Decimal, float]) -> Iterator[Mention]:
    """Models write an amount as it is printed, with its unit, or as JSON does."""
    before, after = _UNIT_BEFORE.match(text, endpos=start), _UNIT_AFTER.match(text, end)
    printed = [text[start:end]]
    printed += [before[0] + printed[0]] if before else []
    printed += [printed[0] + after[0]] if after else []
    bare = [form for it in odds for form in (f"{it:f}", f"{it.normalize():f}")]
    bare += [f"{it:.1f}" for it in odds if it == int(it) and f"{it:f}" != f"{it:.0f}"]
    bare += printed[:1] if re.fullmatch(r"[\d.]+,[\d.,]+", printed[0]) else []
    unsigned = (*(f'"{sources.plain(each)}"' for each in printed), *bare)
    span = sources.with_sign(text, start, end) if any(odds) else None
    # Brackets make an amount negative in a table, but not in "ten dollars ($10) a day".
    in_brackets = span is not None and text[span[0]] == "("
    is_aside = span is not None and in_brackets and not _END_OF_CELL.match(text, span[1])
    if is_aside or not span:
        yield Mention((start, end), odds, unsigned)
    if span:
        signed = (f'"{sources.plain(text[slice(*span)])}"', *(f"-{each}" for each in bare))
        # A field that cannot be negative takes the magnitude.
        doubt = _ASIDE_IN_TABLE if in_brackets and not is_aside else 0.0
        readings = {value: doubt * odds[value] for value in odds}
        readings |= {-value: (1 - doubt) * odds[value] for value in odds}
        yield Mention(span, readings, signed, () if is_aside else unsigned)


def _is_usable(number: Decimal) -> bool:
    return abs(number.adjusted()) < _LONGEST


def _decimal_mark(printed: str, readings: tuple[Decimal, ...]) -> str | None:
    """What an amount such as 12,50 or 1.250,5 shows. A lone 3.1 may as well number a section."""
    shown = re.fullmatch(r"\d+([.,])\d\d|\d+[.,' ][\d.,' ]*([.,])\d\d?", printed)
    return (shown[1] or shown[2]) if shown and len(readings) == 1 else None
