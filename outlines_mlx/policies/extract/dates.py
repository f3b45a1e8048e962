"""The dates and times that a text has, in ISO 8601. Its other dates say whether days come first."""

import bisect
import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterator

from ...results.sources import CharRange, plain
from .mentions import Mention
from .placing import Taken

_LANGUAGES = [
    *("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "nb"),
    *("fi", "pl", "cs", "ro", "el", "ru", "uk", "tr", "id"),
]
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|º|°)?"
_NAME = r"(?P<name>[^\W\d_]{3,12})"
_MONTH = rf"{_NAME}\.?"
_YEAR = r"(?P<year>(?:1[5-9]|2[01])\d\d)"
_ANY_YEAR = r"['’]?(?P<year>(?:1[5-9]|2[01])\d\d|\d\d(?![:.,]\d))"
_MARK = r"[-/.\u2010-\u2013]"
_GAP = r"[-/.,\s]{0,3}"
_DATES = [
    re.compile(rf"(?<!\d)(?<!\d[-/.]){pattern}(?!\d)", re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}(?P<mark>{_MARK}|)(?P<month>\d\d)(?P=mark)(?P<day>\d\d)",
        rf"{_YEAR}\s?[-/.年년]\s?(?P<month>\d\d?)\s?[-/.月월]\s?(?P<day>\d\d?)[日일]?",
        rf"(?P<day>\d\d?) ?(?P<mark>{_MARK}) ?(?P<either>\d\d?) ?(?P=mark) ?{_ANY_YEAR}",
        rf"{_DAY}{_GAP}(?:(?:day\s+of|of|de)\s+)?{_MONTH}{_GAP}(?:de\s+)?{_ANY_YEAR}",
        rf"\b{_MONTH}{_GAP}(?:the\s+)?{_DAY}\s?[-/,\s]\s*{_YEAR}",
        rf"{_YEAR}[-/ ]{_MONTH}[-/ ]{_DAY}",
    )
]
_YEARLESS = [
    re.compile(rf"\b{_DAY}\.? (?:of |de )?{_NAME}\b"),
    re.compile(rf"\b{_MONTH} {_DAY}\b"),
]
_TIME = re.compile(
    r"(?<![\d:])(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d{1,6})?))?"
    r"|(?=\s?[ap]\.?m\b))(?!\d)(?:\s?(?P<half>[ap])(?:m\b|\.m\.))?"
    r"(?:\s?(?P<utc>Z|UTC|GMT)\b)?(?P<offset>(?(utc)|(?(second)|(?!)))\s?[-+]\d\d:?\d\d(?![:\d]))?",
    re.IGNORECASE,
)
# The most characters between a date and its time, as in "3 May 2024 TIME: 14:31".
_NEAR = 12


def dates(text: str, day_first: bool | None) -> list[Mention]:
    """Models copy a date together with the time beside it, so that is a way to write it too."""
    return [
        date._replace(loose_spellings=moment.spellings if moment.span != date.span else ())
        for date, moment in _with_times(text, day_first)
    ]


def date_times(text: str, day_first: bool | None) -> Iterator[Mention]:
    for date, moment in _with_times(text, day_first):
        yield moment._replace(loose_spellings=date.spellings)


def times(text: str) -> Iterator[Mention]:
    for match in _TIME.finditer(text):
        hour = int(match["hour"])
        if match["half"] and hour <= 12:
            hour = hour % 12 + (12 if match["half"] in "pP" else 0)
        zone = (match["offset"] or "").strip() or ("Z" if match["utc"] else "")
        with contextlib.suppress(ValueError):
            time = f"{hour:02}:{match['minute'] or '00'}:{match['second'] or '00'}{zone}"
            yield _mention(text, match.span(), {datetime.time.fromisoformat(time).isoformat(): 1.0})


def _days(text: str, day_first: bool | None) -> list[Mention]:
    found = {}
    for match in (match for pattern in _DATES for match in pattern.finditer(text)):
        if readings := _readings(match):
            found[match.span()] = readings
    if day_first is None:
        day_first = _order(list(found.values()))
    mentions = []
    for span, readings in sorted(found.items()):
        if len(readings) > 1 and day_first is not None:
            readings = {day_first: readings[day_first]}
        values = dict.fromkeys(readings.values())
        mentions.append(_mention(text, span, dict.fromkeys(values, 1 / len(values))))
    return [*mentions, *_without_years(text, mentions)]


def _with_times(text: str, day_first: bool | None) -> Iterator[tuple[Mention, Mention]]:
    """Each date with the time after or before it. Without one it is midnight, which is a guess."""
    clock = list(times(text))
    for date in _days(text, day_first):
        start, end = date.span
        after = bisect.bisect_left(clock, end, key=lambda time: time.span[0])
        near = [it for it in clock[after : after + 1] if it.span[0] - end <= _NEAR]
        near += [it for it in clock[after - 1 : after] if 0 <= start - it.span[1] <= _NEAR]
        time, odds = "00:00:00", 0.5
        if near:
            (time,), odds = near[0].readings, 1.0
            start, end = min(start, near[0].span[0]), max(end, near[0].span[1])
        readings = {f"{day}T{time}": share * odds for day, share in date.readings.items()}
        yield date, _mention(text, (start, end), readings)


def _mention(text: str, span: CharRange, readings: dict[str, float]) -> Mention:
    spellings = plain(text[slice(*span)]), *readings
    return Mention(span, readings, tuple(json.dumps(it, ensure_ascii=False) for it in spellings))


def _readings(match: re.Match[str]) -> dict[bool | None, str]:
    """By whether the day comes first; by None, if the date's own form says which is the month."""
    parts = match.groupdict()
    year, day = int(parts["year"]), int(parts["day"])
    if len(parts["year"]) == 2:
        year += 2000 if year < 69 else 1900  # As POSIX has it.
    orders: dict[bool | None, tuple[int, int]]
    if "either" not in parts:
        orders = {None: (int(parts["month"]) if "month" in parts else _month(parts["name"]), day)}
    else:
        orders = {True: (int(parts["either"]), day), False: (day, int(parts["either"]))}
    readings = {}
    for order, month_and_day in orders.items():
        with contextlib.suppress(ValueError):
            readings[order] = datetime.date(year, *month_and_day).isoformat()
    return readings


def _order(found: list[dict[bool | None, str]]) -> bool | None:
    """Whether days come first, if the dates that can be read in one way alone agree on it."""
    certain = {day for readings in found if len(readings) == 1 for day in readings.values()}
    shown = set()
    for readings in found:
        orders = [order for order, day in readings.items() if day in certain]
        if len(orders) == 1 and orders[0] is not None:
            shown.add(orders[0])
    return shown.pop() if len(shown) == 1 else None


def _without_years(text: str, dated: list[Mention]) -> Iterator[Mention]:
    """3 March is taken to be in the year of the last date before it, which is a guess."""
    starts, taken = [it.span[0] for it in dated], Taken()
    taken.take(it.span for it in dated)
    for match in (match for pattern in _YEARLESS for match in pattern.finditer(text)):
        if dated and not taken.overlaps(match.span()):
            near, *_ = dated[max(0, bisect.bisect(starts, match.start()) - 1)].readings
            with contextlib.suppress(ValueError):
                day = datetime.date(int(near[:4]), _month(match["name"]), int(match["day"]))
                yield _mention(text, match.span(), {day.isoformat(): 0.5})


def _month(word: str) -> int:
    """The number of the month that has this name in some language, or 0."""
    return _months().get(word.lower(), 0)


@functools.cache
def _months() -> dict[str, int]:
    from dateparser.languages import default_loader  # Slow to import.

    return {
        name.lower().rstrip("."): number
        for language in reversed(_LANGUAGES)
        for number, month in enumerate(_MONTHS, 1)
        for name in default_loader.get_locale(language).info[month]
    }
