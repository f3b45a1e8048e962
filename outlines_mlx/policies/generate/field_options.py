"""Finding, while JSON is written, a value with few enough options to rank them."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass

from ...constraints import walks
from ...constraints.constraint import Grammar, State
from ...results.json_spans import Scanner, Span, is_number
from ...results.sources import spellings
from ...tokens.vocabulary import BYTES

_MAX_OPTIONS = 512
_PROBED = 8  # bytes
_WHOLE = re.compile(rb'"(?:[^"\\]|\\.)*"|true|false|null|[-+.\deE]+(?=[\s,\]}])', re.DOTALL)
_WHITESPACE = b" \t\r\n"


@dataclass(frozen=True)
class Option:
    text: str
    # What is still to be written of the value, and the ways in which the JSON can go on from it.
    rest: bytes
    sequels: list[bytes]


@dataclass(frozen=True)
class RankableField:
    pointer: str
    options: list[Option]
    # If the value may also be something that cannot be listed: the bytes due before it.
    lead_of_others: bytes | None
    # The state over bytes at that value.
    state: State


class FieldFinder:
    """Asks the language, not the schema, so `$ref`, `anyOf` and ranges need no special care."""

    def __init__(self, grammar: Grammar) -> None:
        self._state = grammar.start(BYTES)
        self._consumed = 0
        self._scanner = Scanner()
        self._seen: set[str] = set()

    def lookahead(self) -> Callable[[bytes], bool]:
        """Whether `find` would find a field, for texts that may never be written."""
        replacements = {id(self._state): self._state.fork(), id(self._scanner.ended): []}
        twin = copy.deepcopy(self, replacements)
        return lambda written: twin.find(written) is not None

    def find(self, written: bytes) -> RankableField | None:
        """The decision that comes next after `written`, if it is one to rank. Once a value."""
        for byte in written[self._consumed :]:
            self._state.advance(byte)
        self._consumed = len(written)
        lead = self._state.forced_bytes()
        text = (written + lead).decode(errors="ignore")
        if not (value_span := self._value_at_end(text)) or value_span.pointer in self._seen:
            return None
        pointer, start, _ = value_span
        begun = (written + lead)[len(text[:start].encode()) :]
        state = walks.after(self._state, lead)
        legal = walks.next_bytes(state)
        if not begun:
            if ord("]") in legal:  # Whether there is a value at all has to be decided first.
                return None
            if ord(" ") in legal and text.endswith((":", ",")):
                lead, state = lead + b" ", walks.after(state, b" ")
        self._seen.add(pointer)

        values = self._values(state, begun)
        listed = values is not None
        if values is None:
            values = {} if begun else self._null(state)
        # A number at the root is closed by the end token, which is no byte.
        if not values or (not pointer and any(map(is_number, values.values()))):
            return None
        if listed and len(set(values.values())) < 2:
            return None
        options = []
        for spelling, value in values.items():
            rest = spelling[len(begun) :]
            options.append(
                Option(value, lead + rest, self._continuations(walks.after(state, rest)))
            )
        return RankableField(pointer, options, None if listed else lead, state)

    def _value_at_end(self, text: str) -> Span | None:
        return self._scanner.scan(text)

    def _values(self, state: State, begun: bytes) -> dict[bytes, str] | None:
        return list_values(state, begun, first_json_value)

    def _null(self, state: State) -> dict[bytes, str]:
        return {b"null": "null"} if ord("n") in walks.next_bytes(state) else {}

    def _continuations(self, state: State) -> list[bytes]:
        return json_continuations(state)


def is_quote(state: State, source: str) -> bool:
    """Whether the JSON value that is due is a string, and can only go on as `source` does."""
    state, probe = state.fork(), b""
    if not set(walks.next_bytes(state)) <= set(b'"n') or not state.advance(ord('"')):
        return False
    # A free string would be led out of any source by the highest legal bytes.
    while len(probe) < _PROBED and (legal := set(walks.next_bytes(state)) - set(b'"\\')):
        probe += bytes([max(legal)])
        state.advance(probe[-1])
    text = probe.decode(errors="ignore")
    return bool(text) and any(text in each.text for each in spellings(source))


def list_values(
    state: State, begun: bytes, first_value: Callable[[bytes], tuple[bytes, str] | None]
) -> dict[bytes, str] | None:
    """The JSON for each spelling of a scalar that starts with `begun`. None if there are more."""

    def is_whole(data: bytes) -> bool:
        value = begun + data
        return bool(value and (value[0] in b"{[" + _WHITESPACE or first_value(value)))

    # A number is listed once for each character that can close it.
    found = walks.list_strings(state, 2 * _MAX_OPTIONS, is_whole)
    if found is None:
        return None
    matches = [first_value(begun + data) for data in found if (begun + data).strip()]
    values = dict(filter(None, matches))
    return values if all(matches) and len(set(values.values())) <= _MAX_OPTIONS else None


def first_json_value(data: bytes) -> tuple[bytes, str] | None:
    return (found[0], found[0].decode()) if (found := _WHOLE.match(data)) else None


def json_continuations(state: State) -> list[bytes]:
    """The punctuation that can follow a value, as far as it could share a token with it."""

    def is_whole(data: bytes) -> bool:
        return len(data) == 3 or data[-1:] not in b"]}"

    found = walks.list_strings(state, 256, is_whole) or []
    return [
        data + walks.after(state, data).forced_bytes()[:8]
        for data in found
        if data[:1] in b",]}" or data[0] in _WHITESPACE
    ]
