"""Where a value stands in the text that it was taken from."""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

CharRange = tuple[int, int]

# These scripts put no spaces between words, or as Korean none before particles, so any of their
# characters may start one.
_UNSPACED = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED_CLASS = "".join(rf"\p{{scx={script}}}" for script in _UNSPACED) + r"--\p{sc=Inherited}"
_WORD = regex.compile(rf"(?V1)[\w\xad--[[{_UNSPACED_CLASS}]--[\x00-\u02ff]]]+|\X")
_UNITS = {"words": _WORD, "characters": regex.compile(r"\X")}
# Any gap but a lone space. A word that is broken over two lines has none.
_GAP = regex.compile(
    r"(?P<broken>(?<=\p{L}[-\u2010\xad])[^\S\n]*\n\s*(?=\p{L}))|\s{2,}|[^\S ]",
)
_HYPHENATION = regex.compile(r"(?<=\p{L})[-\u2010](?=[^\S\n]*\n\s*\p{Ll})")
_LETTER_FORMS = regex.compile(r"[^\p{No}]+")
_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("‘’‚‛‹›′´ʼ", "'")
    | dict.fromkeys("“”„‟«»″", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys("\xad\u200b\u2060\ufeff", "")
)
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


class Spelling(NamedTuple):
    """One way to write a source. `offsets[i]` in `text` is where `edges[i]` is in the source."""

    chunks: list[str]
    text: str
    offsets: list[int]
    edges: list[int]

    def spans(self, quote: str) -> Iterator[CharRange]:
        for start, end in _occurrences(quote, self.text):
            # Where units are left out, several edges have one offset.
            first = bisect.bisect_right(self.offsets, start) - 1
            last = bisect.bisect_left(self.offsets, end)
            if (self.offsets[first], self.offsets[last]) == (start, end):
                yield self.edges[first], self.edges[last]


class Number(NamedTuple):
    """Without its sign. It has two `readings` if it depends on which mark is the decimal one."""

    span: CharRange
    readings: tuple[Decimal, ...]


@functools.lru_cache(16)
def spellings(source: str, unit: str = "words") -> list[Spelling]:
    """As it is typeset, on one line, and in plain characters. A quote is a run of chunks of one."""
    units = _UNITS[unit].findall(source)
    edges = list(itertools.accumulate(map(len, units), initial=0))
    unwrapped = list(units)
    for gap in _GAP.finditer(source):
        first, last = (bisect.bisect_left(edges, at) for at in gap.span())
        if first < last and (edges[first], edges[last]) == gap.span():
            unwrapped[first:last] = ["" if gap["broken"] else " ", *[""] * (last - first - 1)]
    plain_units = {each: plain(each) for each in set(unwrapped)}
    plainest = [plain_units[each] for each in unwrapped]
    for hyphen in _HYPHENATION.finditer(source):
        plainest[bisect.bisect_left(edges, hyphen.start())] = ""
    found = {}
    for own in units, unwrapped, plainest:
        if (text := "".join(own)) not in found:
            offsets = list(itertools.accumulate(map(len, own), initial=0))
            found[text] = Spelling(list(filter(None, own)), text, offsets, edges)
    return list(found.values())


def plain(text: str) -> str:
    """With the spaces, quotes, hyphens and letters of a keyboard. 10² stays as it is."""
    text = text.translate(_PLAIN_MARKS)
    text = _LETTER_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return re.sub(r"\s+", " ", text)


def quote_spans(text: str, source: str, unit: str = "words") -> tuple[CharRange, ...]:
    """Where `text` stands as whole units, however either is typeset."""
    forms = {text, plain(text)}
    found = {at for each in spellings(source, unit) for form in forms for at in each.spans(form)}
    return tuple(sorted(found))


def spans_of(value: object, source: str) -> tuple[CharRange, ...]:
    """As whole words, or if a string is only inside words, there. Empty for other values."""
    if isinstance(value, str):
        return quote_spans(value, source) or quote_spans(value, source, "characters")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return ()
    found = _number_spans(source).get(Decimal(repr(abs(value))), [])
    if value < 0:
        return tuple(filter(None, (with_sign(source, *span) for span in found)))
    return tuple(found)


def numbers_in(source: str) -> Iterator[Number]:
    written = (found for each in (_NUMBER, _SPACED) for found in each.finditer(source))
    for found in sorted(written, key=lambda found: found.span()):
        for start, text in _parted(found.start(), found[0], ",."):
            yield Number((start, start + len(text)), tuple(dict.fromkeys(_readings(text))))


def _occurrences(text: str, source: str) -> Iterator[CharRange]:
    start = -1
    while text and (start := source.find(text, start + 1)) >= 0:
        yield start, start + len(text)


@functools.lru_cache(4)
def _number_spans(source: str) -> dict[Decimal, list[CharRange]]:
    places: dict[Decimal, list[CharRange]] = {}
    for span, readings in numbers_in(source):
        for reading in readings:
            places.setdefault(reading, []).append(span)
    return places


def _parted(start: int, text: str, marks: str) -> Iterator[tuple[int, str]]:
    """What is no one number is several, as in the row 2,19.99 or the date 3.4.2024."""
    if not marks or list(_readings(text)):
        yield start, text
        return
    for part in text.split(marks[0]):
        yield from _parted(start, part, marks[1:])
        start += len(part) + 1


def with_sign(source: str, start: int, end: int) -> CharRange | None:
    """The span of a number with what makes it negative, if anything does."""
    if minus := _MINUS.match(source, endpos=start):
        return minus.start(), end
    if source.startswith(")", end) and (bracket := _BRACKET.match(source, endpos=start)):
        return bracket.start(), end + 1
    return (start, end + 1) if _TRAILING_MINUS.match(source, end) else None


def _readings(text: str) -> Iterator[Decimal]:
    """1,250 is a thousand and more, or one and a quarter, depending on who wrote it."""
    if grouped := _GROUPED.fullmatch(text):
        yield Decimal(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or ''}")
    if re.fullmatch(r"(\d+([.,]\d+)?|\.\d+)([eE][-+]?\d{1,3})?", text):
        yield Decimal(text.replace(",", "."))
