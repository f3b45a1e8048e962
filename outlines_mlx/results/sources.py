"""Where a value stands in the text that it was taken from."""

import functools
import itertools
import re
from collections.abc import Iterator

import regex

Span = tuple[int, int]

# These scripts put no spaces between words, so any of their characters may start one.
_UNSPACED = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED_CLASS = "".join(rf"\p{{scx={script}}}" for script in _UNSPACED) + r"--\p{sc=Inherited}"
_WORD = regex.compile(rf"(?V1)[\w--[[{_UNSPACED_CLASS}]--[\x00-\u02ff]]]+|\X")
_NUMBER = re.compile(r"\d+(?:[.,'’\u202f]\d+)*(?:[eE][-+]?\d+)?")
# Thousands in threes, or as in India in twos; then a fraction after the other mark.
_GROUPED = re.compile(r"(?!0)(\d{1,3}([.,'’\u202f])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")


def units(source: str) -> list[str]:
    """The words of `source`, and each character between them. A quote is a run of these."""
    return _WORD.findall(source)


def spans_of(value: object, source: str) -> tuple[Span, ...]:
    """As whole words, or if a string is only inside words, there. Empty for other values."""
    if isinstance(value, str):
        return word_spans(value, source) or tuple(_occurrences(value, source))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return ()
    found = []
    for number in _NUMBER.finditer(source):
        if abs(value) in _readings(number[0]):
            start, end = number.span()
            if value >= 0:
                found.append((start, end))
            elif source[start - 1 : start] in ("-", "−"):
                found.append((start - 1, end))
    return tuple(found)


def word_spans(text: str, source: str) -> tuple[Span, ...]:
    edges = _edges(source)
    return tuple(span for span in _occurrences(text, source) if edges.issuperset(span))


def _occurrences(text: str, source: str) -> Iterator[Span]:
    start = -1
    while text and (start := source.find(text, start + 1)) >= 0:
        yield start, start + len(text)


@functools.lru_cache(4)
def _edges(source: str) -> frozenset[int]:
    return frozenset(itertools.accumulate(map(len, units(source)), initial=0))


def _readings(text: str) -> Iterator[float]:
    """1,250 is a thousand and more, or one and a quarter, depending on who wrote it."""
    if grouped := _GROUPED.fullmatch(text):
        yield float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    if text.isdecimal() and len(text) < 400:  # A long one would be rounded as a float.
        yield int(text)
    elif re.fullmatch(r"\d+([.,]\d+)?([eE].*)?", text):
        yield float(text.replace(",", "."))
