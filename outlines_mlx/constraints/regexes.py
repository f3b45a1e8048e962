"""Python regexes, rewritten for the Rust engines that build the masks.

The dialects look alike and differ quietly, so a pattern is parsed by Python itself and every
character class is written out in full. `\\d` is ASCII; all else means what it does to `re`.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np
import regex

from .. import limits
from ..errors import ConstraintError

CodePoints = tuple[tuple[int, int], ...]  # Ranges, with both ends included.
_Items = list[tuple[Any, Any]]  # A part of a parsed pattern: `re`'s opcodes and their arguments.

ANY: CodePoints = ((0, 0xD7FF), (0xE000, 0x10FFFF))
JSON_WHITESPACE: CodePoints = ((9, 10), (13, 13), (32, 32))
NOTHING = r"[^\x{0}-\x{10FFFF}]"
_MOST_SAMPLES, _LONGEST_SAMPLE = 16, 64
_REFUSED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a negative lookahead or lookbehind",
    "FAILURE": "a negative lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT_BOUNDARY": r"a word boundary (\b)",
    "AT_NON_BOUNDARY": r"a word boundary (\B)",
    "AT_BEGINNING": "an anchor (^) away from the start",
    "AT_BEGINNING_STRING": r"an anchor (\A) away from the start",
    "AT_END": "an anchor ($) away from the end",
    "AT_END_STRING": r"an anchor (\Z) away from the end",
}
_PIECE = re.compile(r"\\[pP](?:\{[^}]*\}|\w)|\\.|\[:\^?\w+:\]|\[\^?\]?|\(\?<(?=\w)|.", re.DOTALL)


def to_rust(pattern: str, within: CodePoints = ANY) -> str:
    """A Rust regex for the strings that `pattern` matches in full, of characters `within`."""
    tree = _parse(pattern)
    translator = _Translator(lambda characters: rust_class(without(characters, complement(within))))
    text = translator.sequence(tree, tree.state.flags, first=True, last=True)
    limits.SHORTEST_MATCH.check(tree.getwidth()[0])  # Nested repetitions multiply.
    return text or "(?:)"


def literal(text: str) -> str:
    return "".join(_char(ord(char)) for char in text)


def literal_alternatives(pattern: str) -> list[str] | None:
    """The strings of a pattern that is nothing but one or more literals, such as `(yes|no)`."""
    if not isinstance(pattern, str):
        return None
    limits.REGEX_SIZE.check(len(pattern))
    shape = re.sub(r"\\[^A-Za-z0-9]|\\[nrtfv]|\\x\w\w|\\u\w{4}", "x", pattern, flags=re.DOTALL)
    shape = re.sub(r"(?<=\()\?(:|P?<\w+>)|[$^]|\\[AZz]", "", shape)
    if re.search(r"[\\\[{*+?.]|[^(|]\(|\)[^)|]", shape):
        return None
    to_rust(pattern)  # Refuses a misplaced anchor.
    return list(dict.fromkeys(_strings(_parse(pattern))))


def _strings(items: _parser.SubPattern) -> list[str]:
    parts = []
    for op, argument in items:
        if op.name == "LITERAL":
            parts.append([chr(argument)])
        elif op.name == "IN":
            parts.append([chr(code) for _, code in argument])
        elif op.name == "SUBPATTERN":
            parts.append(_strings(argument[-1]))
        elif op.name == "BRANCH":
            parts.append([text for branch in argument[1] for text in _strings(branch)])
    return ["".join(texts) for texts in itertools.product(*parts)]


def samples(pattern: str) -> list[str]:
    """A few short strings that the pattern is likely to match, through different branches."""
    try:
        return _samples(_parse(pattern))
    except ConstraintError:
        return []


def _samples(items: _parser.SubPattern) -> list[str]:
    texts = [""]
    for op, argument in items:
        options = [""]
        if op.name in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
            ranges = _characters(op.name, _frozen(argument), 0)
            plain = (c for c in "0a" if any(low <= ord(c) <= high for low, high in ranges))
            options = [next(plain, chr(ranges[-1][0]) if ranges else "")]
        elif op.name == "SUBPATTERN":
            options = _samples(argument[-1])
        elif op.name == "BRANCH":
            options = [text for branch in argument[1] for text in _samples(branch)]
        elif op.name in ("MAX_REPEAT", "MIN_REPEAT"):
            options = [text * min(argument[0], _LONGEST_SAMPLE) for text in _samples(argument[2])]
        joined = ((text + option)[-_LONGEST_SAMPLE:] for text in texts for option in options)
        texts = list(dict.fromkeys(joined))[:_MOST_SAMPLES]
    return texts


def _parse(pattern: str) -> _parser.SubPattern:
    if not isinstance(pattern, str):
        raise ConstraintError(f"a regex must be a str, not {type(pattern).__name__}")
    limits.REGEX_SIZE.check(len(pattern))
    try:
        return _parser.parse(to_python(pattern))
    except (re.error, OverflowError) as error:
        raise ConstraintError(f"bad regex {pattern[:80]!r}: {error}") from None


def pieces(pattern: str) -> Iterator[tuple[str, bool]]:
    """The characters and escapes of `pattern`, each with whether it is inside a class."""
    in_class = False
    for piece in _PIECE.findall(pattern):
        yield piece, in_class
        if piece[0] != "\\" and not piece.startswith("[:"):
            in_class = piece[-1] != "]" if in_class else piece[0] == "["


def to_python(pattern: str) -> str:
    r"""Admit what Outlines 1.x users write and `re` lacks: `\p{L}`, `\z`, `(?<name>...)`."""
    parts, depth, size = [], 0, 0
    for piece, in_class in pieces(pattern):
        if piece[:2] in (r"\p", r"\P"):
            listed = members(_property(piece))
            piece = listed if in_class else f"[{listed}]"
        elif in_class:
            if piece.startswith("[:"):
                raise ConstraintError(f"the POSIX class {piece} is not supported in a regex")
            piece = "\\" + piece if piece[0] == "[" else piece
        else:
            depth += (piece[0] == "(") - (piece == ")")
            limits.REGEX_DEPTH.check(depth)
            piece = {r"\z": r"\Z", "(?<": "(?P<"}.get(piece, piece)
        parts.append(piece)
        size += len(piece)
        limits.EXPANDED_REGEX_SIZE.check(size)
    return "".join(parts)


def to_rust_search(pattern: str, spell: Callable[[CodePoints], str]) -> str:
    """A Rust regex for the strings in which `pattern` is found. `spell` writes each class."""
    tree = _parse(pattern)
    items = _unanchored(_unanchored(list(tree), at_start=True), at_start=False)
    return _Translator(spell).sequence(items, tree.state.flags, first=True, last=True)


def _unanchored(items: _Items, at_start: bool) -> _Items:
    """`items` with any text at one end, in each branch that has no anchor there."""
    anchor = "AT_BEGINNING" if at_start else "AT_END"
    edge, rest = (items[:1], items[1:]) if at_start else (items[-1:], items[:-1])
    if not _has_anchor(edge, anchor):
        anything = list(_parse("(?s:.*)"))
        return anything + items if at_start else items + anything
    ((op, argument),) = edge
    if op.name == "SUBPATTERN":
        edge = [(op, (*argument[:3], _unanchored(list(argument[3]), at_start)))]
    elif op.name != "AT":
        branches = [_unanchored(each, at_start) for each in _branches(op.name, argument)]
        edge = [(_parser.BRANCH, (None, branches))]
    return edge + rest if at_start else rest + edge


def _has_anchor(items: _Items, anchor: str) -> bool:
    return any(
        argument.name.startswith(anchor)
        if op.name == "AT"
        else any(_has_anchor(each, anchor) for each in _branches(op.name, argument))
        for op, argument in items
    )


def _branches(op: str, argument: Any) -> list[_Items]:
    """The alternatives of a group that matches at most once. Other items have none."""
    if op == "SUBPATTERN":
        return [list(argument[3])]
    if op == "BRANCH":
        return [list(each) for each in argument[1]]
    is_optional = op in ("MAX_REPEAT", "MIN_REPEAT") and argument[:2] == (0, 1)
    return [list(argument[2]), []] if is_optional else []


class _Translator:
    """`spell` writes a class of characters."""

    def __init__(self, spell: Callable[[CodePoints], str]) -> None:
        self._spell = spell
        self._size = 0

    def sequence(self, items: _Items, flags: int, first: bool, last: bool) -> str:
        """`first` and `last`: nothing can be matched before, or after, these items."""
        solid = [index for index, (op, _) in enumerate(items) if op.name != "AT"] or [-1]
        head = solid[0] if solid[0] >= 0 else len(items)
        return "".join(
            self._item(op.name, argument, flags, first and i <= head, last and i >= solid[-1])
            for i, (op, argument) in enumerate(items)
        )

    def _item(self, op: str, argument: Any, flags: int, first: bool, last: bool) -> str:
        if op == "SUBPATTERN":
            _, added, removed, inner = argument
            if added & re.UNICODE:
                removed |= re.ASCII
            return self.sequence(inner, (flags | added) & ~removed, first, last)
        if op == "BRANCH":
            return f"(?:{'|'.join(self.sequence(b, flags, first, last) for b in argument[1])})"
        if op in ("MAX_REPEAT", "MIN_REPEAT"):  # Laziness does not change what matches in full.
            least, most, inner = argument
            endless = most == _parser.MAXREPEAT
            limits.REPETITIONS.check(least if endless else most)
            body = self.sequence(inner, flags, first and most <= 1, last and most <= 1)
            return f"(?:{body}){{{least},{'' if endless else most}}}"
        if op == "AT":
            op = argument.name
            if (first and op.startswith("AT_BEGINNING")) or (last and op.startswith("AT_END")):
                return ""
        if op in _REFUSED:
            raise ConstraintError(f"the regex has {_REFUSED[op]}, which no mask can honour exactly")
        text = self._spell(_characters(op, _frozen(argument), flags))
        self._size += len(text)
        limits.EXPANDED_REGEX_SIZE.check(self._size)
        return text


def _frozen(argument: Any) -> Any:
    return tuple(argument) if isinstance(argument, list) else argument


def code_points(character_class: str) -> CodePoints:
    ((op, argument),) = _parse(character_class)
    return _characters(op.name, _frozen(argument), 0)


@functools.lru_cache(1024)
def _characters(op: str, argument: Any, flags: int) -> CodePoints:
    """What an item that matches one character matches."""
    listed: CodePoints
    if op == "ANY":
        negated, listed = True, () if flags & re.DOTALL else ((10, 10),)
    elif op == "IN":
        negated = argument[0][0].name == "NEGATE"
        listed = _union(r for kind, item in argument[negated:] for r in _ranges(kind, item, flags))
    else:
        negated, listed = op == "NOT_LITERAL", ((argument, argument),)
    if flags & re.IGNORECASE and listed:
        matcher = re.compile(f"[{members(listed)}]", flags & (re.IGNORECASE | re.ASCII))
        listed = _union([*listed, *((ord(c), ord(c)) for c in matcher.findall(_cased()))])
    return without(ANY, listed if negated else complement(listed))


@functools.lru_cache(1024)
def rust_class(ranges: CodePoints) -> str:
    if not ranges:
        return NOTHING
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _char(ranges[0][0])
    return "[" + "".join(f"{_char(low)}-{_char(high)}" for low, high in ranges) + "]"


def _ranges(kind: Any, item: Any, flags: int) -> CodePoints:
    if kind.name == "LITERAL":
        return ((item, item),)
    if kind.name == "RANGE":
        return (item,)
    letter = item.name.split("_")[-1][0].lower()  # DIGIT, SPACE or WORD
    ranges = _category(letter, letter == "d" or bool(flags & re.ASCII))
    return complement(ranges) if "NOT" in item.name else ranges


@functools.cache
def _category(letter: str, ascii_only: bool) -> CodePoints:
    return _scan(re.compile(rf"\{letter}+", re.ASCII if ascii_only else 0))


@functools.lru_cache(64)
def _property(escape: str) -> CodePoints:
    try:
        return _scan(regex.compile(escape + "+"))
    except regex.error:
        raise ConstraintError(f"bad regex: unknown Unicode property {escape}") from None


def _scan(matcher: re.Pattern[str]) -> CodePoints:
    return tuple((run.start(), run.end() - 1) for run in matcher.finditer(_all_characters()))


def _all_characters() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def _cased() -> str:
    return "".join(c for c in _all_characters()[:0x20000] if c.lower() != c or c.upper() != c)


def _union(ranges: Iterable[tuple[int, int]]) -> CodePoints:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


@functools.lru_cache(1024)
def without(ranges: CodePoints, banned: CodePoints) -> CodePoints:
    return complement(_union([*complement(ranges), *banned]))


def complement(ranges: CodePoints) -> CodePoints:
    gaps = itertools.pairwise([(-1, -1), *ranges, (0x110000, 0x110000)])
    return tuple((left + 1, right - 1) for (_, left), (right, _) in gaps if right - left > 1)


def members(ranges: CodePoints) -> str:
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)


def _char(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"
