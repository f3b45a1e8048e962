"""Where a value stands in the text that it was taken from."""

import functools
import itertools
import re
from collections.abc import Iterator

import regex

CharRange = tuple[int, int]

# These scripts put no spaces between words, so any of their characters may start one.
_UNSPACED = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED_CLASS = "".join(rf"\p{{scx={script}}}" for script in _UNSPACED) + r"--\p{sc=Inherited}"
_WORD = regex.compile(rf"(?V1)[\w\xad--[[{_UNSPACED_CLASS}]--[\x00-\u02ff]]]+|\X")
_NUMBER = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[.,'’]\d+)*(?:[eE][-+]?\d+)?")
# A space may group thousands, or may part two numbers, so both readings count.
_SPACED = re.compile(r"(?<![\d.,])\d{1,3}(?:[ \xa0\u202f]\d{3}(?!\d))+(?:[.,]\d+)?")
# Thousands in threes, or as in India in twos; then a fraction after the other mark.
_GROUPED = re.compile(r"(?!0)(\d{1,3}([.,'’ \xa0\u202f])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")
# What makes a number negative: -$5, 5- as in ledgers, or (5) as in accounts. Not 3-5.
_CURRENCY = r"(?:\p{Sc}\s?|[A-Z]{3}\s)?"
_MINUS = regex.compile(rf"(?r)(?<!\w)[-\u2212\u2013]{_CURRENCY}")
_BRACKET = regex.compile(rf"(?r)\({_CURRENCY}")
_TRAILING_MINUS = regex.compile(r"-(?!\w)")


def units(source: str) -> list[str]:
    """The words of `source`, and each character between them. A quote is a run of these."""
    return _WORD.findall(source)


def spans_of(value: object, source: str) -> tuple[CharRange, ...]:
    """As whole words, or if a string is only inside words, there. Empty for other values."""
    if isinstance(value, str):
        return word_spans(value, source) or tuple(_occurrences(value, source))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return ()
    found = _numbers(source).get(abs(value), [])
    if value < 0:
        return tuple(filter(None, (_with_sign(source, *span) for span in found)))
    return tuple(found)


def word_spans(text: str, source: str) -> tuple[CharRange, ...]:
    edges = _edges(source)
    return tuple(span for span in _occurrences(text, source) if edges.issuperset(span))


def _occurrences(text: str, source: str) -> Iterator[CharRange]:
    start = -1
    while text and (start := source.find(text, start + 1)) >= 0:
        yield start, start + len(text)


@functools.lru_cache(4)
def _edges(source: str) -> frozenset[int]:
    return frozenset(itertools.accumulate(map(len, units(source)), initial=0))


@functools.lru_cache(4)
def _numbers(source: str) -> dict[float, list[CharRange]]:
    """Where each number stands, whatever its sign."""
    places: dict[float, list[CharRange]] = {}
    written = (found for each in (_NUMBER, _SPACED) for found in each.finditer(source))
    for found in sorted(written, key=lambda found: found.span()):
        for start, text in _parted(found.start(), found[0], ",."):
            for reading in set(_readings(text)):
                places.setdefault(reading, []).append((start, start + len(text)))
    return places


def _parted(start: int, text: str, marks: str) -> Iterator[tuple[int, str]]:
    """What is no one number is several, as in the row 2,19.99 or the date 3.4.2024."""
    if not marks or list(_readings(text)):
        yield start, text
        return
    for part in text.split(marks[0]):
        yield from _parted(start, part, marks[1:])
        start += len(part) + 1


def _with_sign(source: str, start: int, end: int) -> CharRange | None:
    if minus := _MINUS.match(source, endpos=start):
        return minus.start(), end
    if source.startswith(")", end) and (bracket := _BRACKET.match(source, endpos=start)):
        return bracket.start(), end + 1
    return (start, end + 1) if _TRAILING_MINUS.match(source, end) else None


def _readings(text: str) -> Iterator[float]:
    """1,250 is a thousand and more, or one and a quarter, depending on who wrote it."""
    if grouped := _GROUPED.fullmatch(text):
        yield float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    if text.isdecimal() and len(text) < 400:  # A long one would be rounded as a float.
        yield int(text)
    elif re.fullmatch(r"(\d+([.,]\d+)?|\.\d+)([eE].*)?", text):
        yield float(text.replace(",", "."))
