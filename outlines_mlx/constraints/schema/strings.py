"""Strings as Lark terminals."""

import json
import math
from collections.abc import Callable

from ...quotes import KEYWORD
from ...tokens.notation import DOUBLE, Delimiters
from .. import regexes
from ..backends.llguidance.matcher import has_matches, probe_terminal
from . import patterns
from .cases import Case, listed_in
from .formats import FORMATS
from .negation import ORIGIN
from .quoting import TRIMMED, Quoting

# llguidance counts repetitions in 32 bits. No context holds that many characters or items.
MOST_REPEATS = 10**9


class Strings:
    """The strings of a case, but for what is `unmasked`.

    `terminal` has them as JSON writes them, and is None if there are none.
    """

    def __init__(self, case: Case) -> None:
        self.unmasked: set[str] = set()
        self.patterns: list[str] = []
        # A sign and a pattern, with the keyword that they stand for.
        self._factors: dict[tuple[str, str], str] = {}
        self._excluded: list[str] = []
        self._quoting: Quoting | None = None
        for part in case.parts:
            for rule, sign in ((part, ""), (part.get("not", {}), "~")):
                for key in ("pattern", "format"):
                    if key not in rule:
                        continue
                    pattern = FORMATS[rule[key]] if key == "format" else rule[key]
                    origin = part[ORIGIN] if sign else key
                    if patterns.terminal(pattern):
                        self._factors[sign, pattern] = origin
                        self.patterns += [] if sign else [pattern]
                    else:
                        self.unmasked.add(origin)
            self._excluded += [it for it in listed_in(part.get("not", {})) if isinstance(it, str)]

        self._least, self._most = case.size("Length")
        self.terminal = None
        if self._least > min(self._most, MOST_REPEATS):
            return
        # A few names cannot use up the strings of an open length.
        is_certain = not self._factors and (self._most == math.inf or not self._excluded)
        verdict = "fine" if is_certain else probe_terminal(self.within(DOUBLE))
        most = self._most
        if verdict == "too complex" and most < math.inf:
            self.unmasked.add("maxLength")
            self._most = math.inf
            verdict = probe_terminal(self.within(DOUBLE))
        if verdict == "too complex":
            self.unmasked.update(self._factors.values())
            self._factors, self._most = {}, most
        if verdict != "empty" and self._has_quotes([*filter(None, case.all(KEYWORD))]):
            self.terminal = self.within(DOUBLE)

    def _has_quotes(self, quotings: list[Quoting]) -> bool:
        """From now on hold the strings to their source. False if it has none that fits."""
        if not quotings:
            return True
        self._quoting = max(quotings)  # Words, if both units are asked for.
        is_plain = not (self._factors or self._excluded) and self._least <= 1
        self._factors["", TRIMMED] = KEYWORD
        if is_plain:
            return any(0 < len(it.strip()) <= self._most for it in self._quoting.chunks)
        return has_matches(self.within(DOUBLE), len(self._quoting.source))

    def within(self, quote: Delimiters, named: Callable[[str], str] = str) -> str:
        """A terminal for the strings in their quotes. What is `named` is compiled only once."""
        least, most = self._least, self._most if self._most < MOST_REPEATS else ""
        factors = [f"{sign}{patterns.terminal(each, quote)}" for sign, each in self._factors]
        is_free = not (factors or least or self._excluded)
        if least or most != "" or all(each.startswith("~") for each in factors):
            anything = f"{patterns.char_regex(regexes.ANY, quote)}{{{least},{most}}}"
            factors.insert(0, patterns.quoted(anything, quote))
        if excluded := [patterns.literal(each, quote) for each in self._excluded]:
            factors.append(f"~({' | '.join(excluded)})")
        if self._quoting:
            spans = named(self._quoting.terminal(quote))
            marks = json.dumps(quote.opening), json.dumps(quote.closing)
            factors.insert(0, f"({marks[0]} {spans} {marks[1]})" if quote.escapes else spans)
        if quote.escapes or not quote.closing:
            return " & ".join(factors)
        factors.append(f"~/(?s:.*){regexes.literal(quote.mark)}(?s:.*)/")
        # A model may leave out the line break before a closing tag, and must not be trapped then.
        closings = dict.fromkeys([quote.closing, quote.mark if is_free else quote.closing])
        closing = " | ".join(map(json.dumps, closings))
        return f"{json.dumps(quote.opening)} ({' & '.join(factors)}) ({closing})"


def constant(text: str, quote: Delimiters) -> str:
    """`text` in its quotes."""
    return quote.opening + quote.escaped(text) + quote.closing
