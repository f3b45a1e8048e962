"""Reading back the text that Outlines defines for Python types, such as `[1, 2]` or `None`.

It is neither JSON nor Python: dates are bare, strings have no escapes, and JSON objects sit
beside `True`. So the type leads the reading.
"""

import datetime
import enum
import json
import re
import typing
from collections.abc import Callable
from typing import Any

from outlines import types
from outlines.types import utils

from ..constraint import Violation
from ..distinct_keys import without_repeats

# Reads a value at an index of a text, and returns it with the index after it.
Reader = Callable[[str, int], tuple[Any, int]]
# The parser for a member that is written as JSON, or None if it is not.
JsonParser = Callable[[Any], Callable[[str], Any] | None]

_SCALARS: list[tuple[Callable[[Any], bool], types.Regex, Callable[[str], Any]]] = [
    (utils.is_int, types.integer, int),
    (utils.is_float, types.number, float),
    (utils.is_bool, types.boolean, "True".__eq__),
    (utils.is_str, types.string, lambda text: text[1:-1]),
    (utils.is_date, types.date, datetime.date.fromisoformat),
    (utils.is_time, types.time, datetime.time.fromisoformat),
    (utils.is_datetime, types.datetime, datetime.datetime.fromisoformat),
]


class Parser:
    """Called with a text of the type's language, returns its value or raises `Violation`."""

    def __init__(self, python_type: object, json_parser: JsonParser) -> None:
        self.has_dates = self.has_dicts = False
        # Not if the type holds a regex or a grammar, whose text has no other value than itself.
        self.is_readable = True
        self._json_parser = json_parser
        self._read = self._reader(python_type, nested=False)

    def __call__(self, text: str) -> Any:
        return self._read(text, 0)[0]

    def _reader(self, kind: Any, nested: bool) -> Reader:
        for is_kind, term, convert in _SCALARS:
            if is_kind(kind):
                self.has_dates |= term in (types.date, types.datetime)
                return _scalar(term.pattern, convert)
        if parse := self._json_parser(kind):
            return _json(parse)
        if kind is None or kind is type(None):
            return _constant("None", None)
        if isinstance(kind, enum.EnumMeta):
            functions = [each for each in vars(kind).values() if _is_member_function(kind, each)]
            members = [member.value for member in kind] + functions  # type: ignore[var-annotated]
            return _longest([self._reader(member, nested) for member in members])
        if isinstance(kind, str | int | float):
            return _constant(f'"{kind}"' if nested and isinstance(kind, str) else str(kind), kind)

        arguments = typing.get_args(kind)
        if utils.is_union(kind) or utils.is_literal(kind):
            return _longest([self._reader(each, nested) for each in arguments])
        if utils.is_typing_list(kind):
            return _items([self._reader(arguments[0], nested=True)], "]", list)
        if utils.is_typing_tuple(kind):
            members = [each for each in arguments if each is not ... and each != ()]
            return _items([self._reader(each, nested=True) for each in members], ")", tuple)
        if utils.is_typing_dict(kind):
            key, value = (self._reader(each, nested=True) for each in arguments)
            self.has_dicts = True
            return _items([_entry(key, value)], "}", without_repeats)
        self.is_readable = False
        return _longest([])


def _is_member_function(kind: enum.EnumMeta, attribute: object) -> bool:
    """Python makes no member of a plain function in an Enum, but Outlines counts it as one."""
    name = getattr(attribute, "__qualname__", "")
    is_method = name.startswith((f"{kind.__qualname__}.", "Enum.", "StrEnum.", "Flag."))
    return isinstance(attribute, type(_is_member_function)) and not is_method


def _scalar(pattern: str, convert: Callable[[str], Any]) -> Reader:
    matcher = re.compile(pattern)

    def read(text: str, at: int) -> tuple[Any, int]:
        match = matcher.match(text, at)
        if not match:
            raise Violation(f"unexpected text at character {at}")
        try:
            return convert(match[0]), match.end()
        except ValueError as error:
            raise Violation(f"{match[0][:40]!r} is no valid value: {error}") from None

    return read


def _constant(spelling: str, value: object) -> Reader:
    return _scalar(re.escape(spelling), lambda _: value)


def _json(parse: Callable[[str], Any]) -> Reader:
    def read(text: str, at: int) -> tuple[Any, int]:
        try:
            _, end = json.JSONDecoder().raw_decode(text, at)
        except ValueError as error:
            raise Violation(f"the output cannot be read as JSON: {error}") from None
        return parse(text[at:end]), end

    return read


def _longest(readers: list[Reader]) -> Reader:
    def read(text: str, at: int) -> tuple[Any, int]:
        readings, reasons = [], []
        for reader in readers:
            try:
                value, end = reader(text, at)
            except Violation as violation:
                reasons.append(str(violation))
                continue
            # An integer also reads the start of a date, so the value must end at a delimiter.
            if text[end : end + 1] in ',:])}"':
                readings.append((value, end))
        if not readings:
            raise Violation("; ".join(dict.fromkeys(reasons)))
        return max(readings, key=lambda reading: reading[1])

    return read


def _entry(read_key: Reader, read_value: Reader) -> Reader:
    def read(text: str, at: int) -> tuple[Any, int]:
        try:
            key, at = read_key(text, at)
        except Violation:  # A key that is no string is put in quotes.
            key, at = read_key(text, at + 1)
            at += 1
        value, at = read_value(text, at + len(":"))
        return (key, value), at

    return read


def _items(readers: list[Reader], closer: str, collect: Callable[[list[Any]], Any]) -> Reader:
    """One reader for each place, or one for all."""

    def read(text: str, at: int) -> tuple[Any, int]:
        items: list[Any] = []
        at += 1
        while readers and not text.startswith(closer, at):
            if items:
                at += len(", ")
            item, at = readers[len(items) % len(readers)](text, at)
            items.append(item)
        return collect(items), at + 1

    return read
