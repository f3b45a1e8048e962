"""Noticing, in free text, that the model has opened a call."""

import bisect
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import regex

from ...chat.tools import ToolFormat
from ..context import RequestContext
from .free import FreeWriter


class OpenedCall(NamedTuple):
    """The call is to be written as `opening` after `context`.

    The model set out on it with `token`, after `before`, and got this far with `probability`.
    That is 0 if it has opened a list of calls only to leave it empty.
    """

    context: list[int]
    opening: str
    before: list[int]
    token: int
    probability: float


class CallDetectingWriter(FreeWriter):
    """Its text ends where a call opens, without the whitespace before that.

    It does not start with any of the tokens `avoided`.
    """

    def __init__(self, ctx: RequestContext, limit: int, avoided: Collection[int]) -> None:
        super().__init__(ctx, limit)
        self.opened: OpenedCall | None = None
        self._avoided = avoided
        self._format: ToolFormat = ctx.options.tools[0].format
        self._pattern = _pattern(self._format)
        self._text = ""
        self._clear = 0  # No call opens before this character.

    def _bias(self) -> dict[Any, float]:
        avoided = () if self.speller.tokens else self._avoided
        return super()._bias() | dict.fromkeys(avoided, -math.inf)

    def _may_draft(self) -> bool:
        is_avoiding = self._avoided and not self.speller.tokens
        return super()._may_draft() and not is_avoiding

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
        deciding = [t for t in tokens if t.offset >= min(found.start(), tokens[first].offset)]
        is_empty = found["mark"].endswith("]") and self._format.is_list
        probability = 0.0 if is_empty else math.exp(sum(t.logprob or 0 for t in deciding))
        before = self.context[: -len(deciding)]
        self.opened = OpenedCall(context, opening, before, deciding[0].id, probability)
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
        mark = rf"{loosely(format.opening)}[\w .-]{{1,128}}{loosely(format.middle[0])}"
    elif format.is_list:
        mark += r"[\s\[]*[^\s\[]"
    return regex.compile(rf"\s*(?P<mark>{mark})")
