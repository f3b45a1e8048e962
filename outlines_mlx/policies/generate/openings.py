"""Noticing, in free text, that the model has opened a call."""

import bisect
import math
from typing import NamedTuple

import regex

from ...chat.tools import ToolFormat
from ..context import RequestContext
from .free import FreeWriter


class OpenedCall(NamedTuple):
    """The call is to be written as `opening` after `context`. `probability` is of the model's."""

    context: list[int]
    opening: str
    probability: float


class CallDetectingWriter(FreeWriter):
    """Its text ends where a call opens, without the whitespace before that."""

    def __init__(self, ctx: RequestContext, limit: int) -> None:
        super().__init__(ctx, limit)
        self.opened: OpenedCall | None = None
        self._format = ctx.encoder.format.calls
        self._pattern = _pattern(self._format)
        self._text = ""
        self._clear = 0  # No call opens before this character.

    def _is_interrupted(self) -> bool:
        return super()._is_interrupted() or self._has_opened_call()

    def _has_opened_call(self) -> bool:
        tokens = self.speller.tokens
        if self.opened or not tokens or self.speller.stop_string is not None:
            return bool(self.opened)
        self._text = self._text[: tokens[-1].offset] + tokens[-1].text
        if not (found := self._pattern.search(self._text, self._clear)):
            begun = self._pattern.search(self._text, self._clear, partial=True)
            self._clear = begun.start() if begun else len(self._text)
            return False

        # The model keeps its own tokens up to the mark. From there on, the template's are used.
        mark = found.start("mark")
        first = bisect.bisect_right(tokens, mark, key=lambda token: token.offset) - 1
        context = self.context[: len(self.context) - len(tokens) + first]
        opening = self._text[tokens[first].offset : mark] + self._format.opening.lstrip()
        deciding = (t for t in tokens if t.offset >= min(found.start(), tokens[first].offset))
        self.opened = OpenedCall(context, opening, math.exp(sum(t.logprob or 0 for t in deciding)))
        self.speller.cut(found.start())
        return True

    def _settled(self) -> int:
        tokens = self.speller.tokens
        clear = bisect.bisect_right(
            tokens, self._clear, key=lambda t: t.offset + len(t.text or " ")
        )
        return min(super()._settled(), clear)


def _pattern(format: ToolFormat) -> regex.Pattern[str]:
    """Other JSON can start as a bare call does, so that is only believed after its name."""

    def loosely(markup: str) -> str:
        return r"\s*".join(map(regex.escape, regex.findall(r"\w+|\S", markup)))

    mark = regex.escape(format.tag)
    if not mark:
        mark = rf"{loosely(format.opening)}[\w .-]{{1,64}}{loosely(format.middle[0])}"
    return regex.compile(rf"\s*(?P<mark>{mark})")
