"""The `pattern` of a schema: as Python checks it, and as a regex for a string in its quotes."""

import functools
import json
import re

import regex

from ... import limits
from ...errors import ConstraintError
from ...tokens.notation import DOUBLE, Delimiters
from .. import regexes
from ..regexes import CodePoints

_TIMEOUT_S = 1.0
_SPACE = r" \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\t-\r"
_MEMBERS = {"d": "0-9", "w": "0-9A-Z_a-z", "s": _SPACE}
# Pydantic's patterns may have these.
_POSIX = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:ascii:]": r"\x00-\x7f",
    "[:blank:]": r"\t -\x20",
    "[:cntrl:]": r"\x7f\x00-\x1f",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r" \t-\r",
    "[:upper:]": "A-Z",
    "[:word:]": "0-9A-Z_a-z",
    "[:xdigit:]": "0-9A-Fa-f",
}
_OUTSIDE_CLASSES = {"$": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}


@functools.lru_cache(128)
def _to_python(pattern: str) -> str:
    r"""In a schema, `\d`, `\w` and `\b` are ASCII, and `$` does not match before a line break."""
    parts: list[str] = []
    for piece, in_class in regexes.pieces(pattern):
        if not (members := _members(piece)):
            parts.append(piece if in_class else _OUTSIDE_CLASSES.get(piece, piece))
        elif in_class:
            if parts[-1] == "-":  # Beside a class, a hyphen makes no range.
                parts[-1] = r"\-"
            parts.append(members)
        else:
            parts.append(f"[{members}]")
    limits.EXPANDED_REGEX_SIZE.check(sum(map(len, parts)))
    return "".join(parts)


def _members(piece: str) -> str | None:
    r"""The characters of a named class such as `\w`, written for use in brackets.

    Each ends in a range, so that a hyphen after it is literal.
    """
    if piece[0] != "\\" or piece[1:].lower() not in _MEMBERS:
        return _POSIX.get(piece)
    return _all_but(_MEMBERS[piece[1].lower()]) if piece[1].isupper() else _MEMBERS[piece[1]]


@functools.cache
def _all_but(members: str) -> str:
    return regexes.members(regexes.code_points(f"[^{members}]"))


def check(pattern: str) -> None:
    if not terminal(pattern):
        try:
            regex.compile(_to_python(pattern))
        except (regex.error, RecursionError) as error:
            raise ConstraintError(f"bad pattern {pattern[:80]!r} in the schema: {error}") from None


def for_keys(pattern: str) -> str:
    """A key of `patternProperties` in the syntax of `re`, which jsonschema matches keys with."""
    try:
        return re.compile(regexes.to_python(_to_python(pattern))).pattern
    except (re.error, OverflowError) as error:
        raise ConstraintError(f"bad patternProperties {pattern!r}: {error}") from None


def search(pattern: str, text: str) -> bool:
    r"""Schemas use `\p{L}`, which `re` lacks; and `re` cannot be stopped when it backtracks."""
    try:
        return bool(regex.search(_to_python(pattern), text, timeout=_TIMEOUT_S))
    except TimeoutError:
        raise ConstraintError(f"the pattern {pattern!r} takes too long to check") from None


@functools.lru_cache(128)
def terminal(pattern: str, quote: Delimiters = DOUBLE) -> str | None:
    """Lark for the strings in which `pattern` is found. None if no mask can follow it."""
    spell = functools.partial(char_regex, quote=quote)
    try:
        body = regexes.to_rust_search(_to_python(pattern), spell)
    except ConstraintError:
        return None
    return quoted(body, quote)


def quoted(body: str, quote: Delimiters) -> str:
    """Lark for the regex `body` within `quote`, as far as that is one character with escapes."""
    return f"/{quote.opening}{body}{quote.closing}/" if quote.escapes else f"/(?:{body})/"


def literal(text: str, quote: Delimiters = DOUBLE) -> str:
    """As `quoted`, for every spelling of `text`."""
    if text.isprintable() and quote == DOUBLE:
        return json.dumps(json.dumps(text, ensure_ascii=False))
    return quoted("".join(char_regex(((ord(char), ord(char)),), quote) for char in text), quote)


@functools.lru_cache(1024)
def char_regex(characters: CodePoints, quote: Delimiters) -> str:
    """A regex for one of the `characters`. Only what cannot stand as itself is an escape."""
    if not quote.escapes:
        return regexes.rust_class(characters)
    mark = quote.closing
    if characters == regexes.ANY:
        return rf"(?:[^{mark}\\\x00-\x1F]|\\(?:[{mark}\\bfnrt]|u00[01][0-9a-fA-F]))"
    escaped = ((0, 0x1F), (ord(mark), ord(mark)), (ord("\\"), ord("\\")))
    options = [regexes.rust_class(regexes.without(characters, escaped))]
    for low, high in regexes.without(characters, regexes.complement(escaped)):
        for code in range(low, high + 1):
            short = "\\" + mark if code == ord(mark) else json.dumps(chr(code))[1:-1]
            if len(short) == 2:
                options.append(regexes.literal(short))
            if code < 0x20:
                options.append(rf"\\u00{code >> 4}[{code & 15:x}{code & 15:X}]")
    return f"(?:{'|'.join(options)})" if options[1:] else options[0]
