"""A Lark grammar in the making, and JSON's punctuation in it."""

import functools
import json
from collections.abc import Iterable

from ...tokens.notation import PYTHON_WORDS, Delimiters, Notation
from .. import regexes
from ..closing import HINT
from . import strings
from .strings import Strings

# llguidance lets a rule carry one number of this many bits, and pick alternatives by it.
BITS = 64
_JSON = Notation()


class Rules:
    """Every name starts with `prefix`, so that several grammars can be joined.

    `whitespace` is a Rust regex for what may stand between two JSON tokens. With None, there is
    one space after a comma or a colon, and none elsewhere. With `is_any_order`, required keys do
    not keep theirs.
    """

    def __init__(
        self,
        prefix: str,
        whitespace: str | None,
        notation: Notation = _JSON,
        is_any_order: bool = False,
    ) -> None:
        self.is_any_order = is_any_order
        self._notation = notation
        self._bodies: dict[str, str] = {}
        self._required_keys: dict[str, str] = {}  # By the name of their terminal.
        self._prefix = prefix
        self._names: dict[tuple[str, bool], str] = {}
        self._count = 0
        # The lexer is greedy, so whitespace is part of the punctuation beside it.
        gap = f"(?:{whitespace})?" if whitespace else ""
        space = " " if whitespace is None else gap
        self.comma, self.colon = (self.terminal(f"/{gap}{mark}{space}/") for mark in ",:")
        self._brackets = {
            kind: tuple(self.terminal(f"/{each}/") for each in (a + gap, gap + b, a + gap + b))
            for kind, a, b in (("array", r"\[", r"\]"), ("object", r"\{", r"\}"))
        }

    def join(self, other: "Rules") -> None:
        """From now on, define rules among those of `other`."""
        self._bodies = other._bodies | self._bodies
        other._bodies = self._bodies

    def brackets(self, kind: str) -> tuple[str, ...]:
        """The opening and the closing bracket of an "array" or an "object", and an empty one."""
        return self._brackets[kind]

    def name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, name: str, options: Iterable[str]) -> None:
        self._bodies[name] = "\n  | ".join(options)

    def text(self, hinted: bool) -> str:
        """All the rules. If `hinted`, a required key may hold one `HINT` between its quotes."""
        hints = {name: _hinted(key) for name, key in self._required_keys.items() if hinted}
        return "\n".join(f"{name}: {body}" for name, body in (self._bodies | hints).items())

    def required_key(self, key: str) -> str:
        self._required_keys[name := self.terminal(self.key(key))] = key
        return name

    def key(self, key: str) -> str:
        return json.dumps(key) if self._notation.has_bare_keys else self.constant(key)

    def other_keys(self, keys: Strings) -> str:
        if self._notation.has_bare_keys:
            return self.terminal(f"{keys.within(Delimiters('', ''))} & /[A-Za-z0-9_.-]+/")
        return self.string(keys)

    def string(self, values: Strings) -> str:
        return self.terminal(
            _either(values.within(each, self.terminal) for each in self._notation.quotes)
        )

    def numbered(self, options: Iterable[str]) -> str:
        """A new rule that carries a number. Its `options` may be guarded by conditions on it."""
        self.define(f"{(name := self.name())}::_", options)
        return name

    def rule(self, *options: str) -> str:
        return self._named(" | ".join(options), is_terminal=False)

    def terminal(self, expression: str) -> str:
        return self._named(expression, is_terminal=True)

    def _named(self, expression: str, is_terminal: bool) -> str:
        if (key := (expression, is_terminal)) not in self._names:
            self._names[key] = self.name().upper() if is_terminal else self.name()
            self.define(self._names[key], [expression])
        return self._names[key]

    def constant(self, value: object) -> str:
        """An expression for just this value."""
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
            return f'("{int(value)}" | "{value}")'
        if isinstance(value, str):
            return _either(json.dumps(strings.constant(value, q)) for q in self._notation.quotes)
        if not isinstance(value, list | dict):
            words = PYTHON_WORDS.items() if self._notation.takes_python_words else ()
            text = json.dumps(value)
            return _either(map(json.dumps, [text, *(word for word, it in words if it == text)]))
        opening, closing, empty = self.brackets("array" if isinstance(value, list) else "object")
        if isinstance(value, dict):
            parts = [f"{self.key(k)} {self.colon} {self.constant(v)}" for k, v in value.items()]
        else:
            parts = [self.constant(each) for each in value]
        return f"{opening} {f' {self.comma} '.join(parts)} {closing}" if parts else empty


def _either(options: Iterable[str]) -> str:
    first, *others = options
    return f"({' | '.join(f'({each})' for each in (first, *others))})" if others else first


def _hinted(key: str) -> str:
    hint = regexes.literal(HINT.decode())
    anywhere = f"{hint}?".join(map(regexes.literal, json.dumps(key, ensure_ascii=False)))
    return f"/{anywhere}/ & /[^{hint}]*{hint}?[^{hint}]*/"


def all_of(conditions: list[str]) -> str:
    return functools.reduce("and({}, {})".format, conditions) if conditions else "true"
